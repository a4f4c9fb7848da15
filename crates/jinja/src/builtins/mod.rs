//! Jinja2's filters, tests and functions, and the methods of Python's values.

mod borrowed;
mod filters;
mod format;
mod globals;
mod json;
pub(crate) mod markup;
mod methods;
mod numbers;
mod sequences;
mod sorting;
mod strings;
mod tests;

pub(crate) use filters::{autoescaping_filter, filter};
pub(crate) use format::percent as percent_format;
pub use globals::{Global, is_global};
pub(crate) use globals::{from_keys, range};
pub(crate) use methods::{Method, method};
pub use strings::is_space;
pub(crate) use tests::{Test, test};

use crate::{Arguments, Budget, Result, Value};

/// A method has this form too.
pub type Filter = for<'a> fn(&Value<'a>, &Arguments<'a>, &Budget) -> Result<Value<'a>>;

/// One that the caller gives a template as a variable.
pub type Function = dyn for<'a> Fn(&Arguments<'a>) -> Result<Value<'a>> + Send + Sync;

/// Pays for reading the text that a filter is given, and for the text that it makes.
#[inline]
pub(crate) fn apply<'a>(
    filter: Filter,
    subject: &Value<'a>,
    arguments: &Arguments<'a>,
    budget: &Budget,
) -> Result<Value<'a>> {
    let bytes = |value: &Value| value.as_str().map_or(0, str::len);
    budget.read_bytes(bytes(subject) + arguments.values().map(bytes).sum::<usize>())?;
    let result = filter(subject, arguments, budget)?;
    if let Value::String(text) | Value::Markup(text) = &result
        && std::rc::Rc::strong_count(text) == 1
    {
        budget.new_bytes(text.len())?;
    }
    Ok(result)
}
