//! The Jinja that transformers gives a template: its settings, its own functions, and what it takes from Python.

mod filters;
mod json;
mod methods;
mod operators;
mod text;
mod values;

use std::fmt::Write;

use chrono::NaiveDateTime;
pub use methods::strip;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
pub(super) use operators::{tokens, with_python_operators, with_whole_list};
pub(super) use values::Digits;
pub use values::jinja_value;

/// The widest text that padding may make.
const MAX_WIDTH: usize = 1 << 20;

pub(super) fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_syntax(
        SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().expect("the syntax is valid"),
    );
    environment.set_debug(false);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(methods::call);
    environment.set_formatter(|out, state, value| match text::unlike_minijinjas(value) {
        Some(text) => Ok(out.write_str(&text)?),
        None => minijinja::escape_formatter(out, state, value),
    });
    filters::add_to(&mut environment);
    operators::add_to(&mut environment);
    environment.add_filter("tojson", json::to_json);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        [ValueKind::Seq, ValueKind::String, ValueKind::Map].contains(&value.kind())
    });
    environment.add_function("raise_exception", |message: &Value| Err::<Value, _>(invalid(message)));
    environment
        .add_function("cycler", |items: minijinja::value::Rest<Value>| minijinja_contrib::globals::cycler(items.0));
    environment.add_function("joiner", minijinja_contrib::globals::joiner);
    environment
}

pub(super) fn invalid(detail: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, detail.to_string())
}

pub(super) fn strftime(now: NaiveDateTime, format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", now.format(format)).map_err(|_| invalid(format!("`{format}` is not a date format")))?;
    Ok(text)
}
