//! One Jinja expression, with a chat template's filters and its limit on steps.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, Value};
use regex::{Captures, Regex};

use super::{MAX_STEPS, python};

const NUMBER: &str = "__tokenmill_number";

static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = python::environment();
    environment.set_fuel(Some(MAX_STEPS));
    environment.add_filter(NUMBER, number);
    environment
});

/// A string with any comparison that it is part of, or else a comparison of order.
static STRING_OR_COMPARISON: LazyLock<Regex> = LazyLock::new(|| {
    let string = r#"(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"#;
    Regex::new(&format!(r"(?s)(?:[<>]=?\s*)?{string}(?:\s*[<>]=?)?|(?<comparison>[<>]=?)"))
        .expect("the pattern is valid")
});

/// Names, numbers, parentheses and operators, with no position, filter or call. A name may have a quoted key.
static ARITHMETIC: LazyLock<Regex> = LazyLock::new(|| {
    let attribute = r#"\.[^\W\d]\w*|\[\s*(?:'[^']*'|"[^"]*")\s*\]"#;
    let operand = format!(r"[-+(\s]*(?:\d[\w.]*|\w+(?:{attribute})*)[)\s]*");
    Regex::new(&format!(r"^{operand}(?:[-+*/]+{operand})*$")).expect("the pattern is valid")
});

static ITEM: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^\s*[\w.]+\[\s*-?\d+\s*\]\s*$").expect("the pattern is valid"));

pub struct Expression {
    compiled: minijinja::Expression<'static, 'static>,
    /// The variables that it reads, each with the attributes that follow it: `policy.logprobs`.
    pub variables: BTreeSet<String>,
    pub is_only_arithmetic: bool,
    /// Whether it is only a variable and a position: `scores[1]`.
    pub is_item: bool,
}

impl Expression {
    /// minijinja puts any two values in an order, so a null would be below every number and a list above. Here, as in
    /// Python, that is an error.
    pub fn new(source: &str) -> Result<Self, String> {
        let compile = |code: String| ENVIRONMENT.compile_expression_owned(code).map_err(|error| explain(&error));
        compile(source.into())?;
        let variables = compile(without_slices(source))?.undeclared_variables(true).into_iter().collect();
        let of_numbers = |found: &Captures| match found.name("comparison") {
            Some(comparison) => format!("|{NUMBER} {} 0 + ", comparison.as_str()),
            None => found[0].to_owned(),
        };
        let strict = STRING_OR_COMPARISON.replace_all(&python::with_python_operators(source), of_numbers).into_owned();
        Ok(Self {
            compiled: compile(strict)?,
            variables,
            is_only_arithmetic: ARITHMETIC.is_match(source),
            is_item: ITEM.is_match(source),
        })
    }

    /// Whether Jinja has a function of this name.
    pub fn is_built_in(name: &str) -> bool {
        ENVIRONMENT.globals().any(|(own, _)| own == name)
    }

    /// Whether a cause from [`Expression::evaluate`] is a null or a missing field. minijinja names the operands' kinds.
    pub fn failed_on_null(cause: &str) -> bool {
        cause.split_whitespace().any(|word| word == "none" || word == "undefined")
    }

    pub fn evaluate(&self, variables: Value) -> Result<Value, String> {
        self.compiled.eval(variables).map_err(|error| explain(&error))
    }
}

/// Writes `text[1:]` as `text[1][none]`, since minijinja's list of variables leaves out one that is sliced.
fn without_slices(code: &str) -> String {
    let mut rewritten = String::new();
    let mut open_brackets = Vec::new();
    let mut tokens = python::tokens(code).peekable();
    let mut copied = 0;
    while let Some(token) = tokens.next() {
        match token.as_str() {
            "(" | "[" | "{" => open_brackets.push(token.as_str()),
            ")" | "]" | "}" => _ = open_brackets.pop(),
            ":" if open_brackets.last() == Some(&"[") => {
                rewritten += &code[copied..token.start()];
                copied = token.end();
                let lacks_start = rewritten.trim_end().ends_with('[');
                let lacks_end = tokens.peek().is_some_and(|next| next.as_str() == "]");
                rewritten += if lacks_start { "none][" } else { "][" };
                rewritten += if lacks_end { "none" } else { "" };
            }
            _ => {}
        }
    }
    rewritten + &code[copied..]
}

/// A row with one response has a list of one score, which stands for that score.
fn number(value: Value) -> Result<Value, Error> {
    if let Some(digits) = value.downcast_object_ref::<python::Digits>() {
        return Ok(digits.rounded().into());
    }
    let found = match value.kind() {
        ValueKind::Number | ValueKind::Bool => return Ok(value),
        ValueKind::Seq if value.len() == Some(1) => return number(value.get_item_by_index(0)?),
        ValueKind::Seq => "a list. Take one of its values with `[0]`, `|min` or `|max`".into(),
        ValueKind::String => "text. `|float` makes a number of it".into(),
        other => other.to_string(),
    };
    Err(Error::new(ErrorKind::InvalidOperation, format!("`<` and `>` need a number, and found {found}")))
}

fn explain(error: &Error) -> String {
    match error.kind() {
        ErrorKind::OutOfFuel => format!("it is over the limit of {MAX_STEPS} steps for one row"),
        kind => error.detail().map_or_else(|| kind.to_string(), str::to_owned),
    }
}
