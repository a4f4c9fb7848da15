//! JSON as Python reads and writes it, where an integer may have any size.
//!
//! A [`Value`] would round one over 64 bits to a float. So an object stands in for it, with its digits under one key.

use std::io;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde::Serialize;
use serde_json::{Map, Value, json};

const BIG_INTEGER: &str = "\0integer";

/// A string is matched so that nothing within it is.
static STRING_OR_NUMBER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"(?s)"(?:[^"\\]|\\.)*"|-?[0-9][0-9.eE+-]*"#).expect("the pattern is valid"));
static STRING_OR_NOT_FINITE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?s)"(?:[^"\\]|\\.)*"|(?<not_finite>NaN|-?Infinity)"#).expect("the pattern is valid")
});
static WRITTEN_STAND_IN: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"\{"\\u0000integer": ?"(-?[0-9]+)"\}"#).expect("the pattern is valid"));

pub fn parse(text: &str) -> serde_json::Result<Value> {
    let value = serde_json::from_str(text)?;
    if !may_be_rounded(&value) {
        return Ok(value);
    }
    let with_stand_in = |token: &Captures| match &token[0] {
        digits if is_big_integer(digits) => json!({BIG_INTEGER: digits}).to_string(),
        other => other.to_owned(),
    };
    serde_json::from_str(&STRING_OR_NUMBER.replace_all(text, with_stand_in))
}

/// A file of settings, in which `NaN` and `Infinity` read as null.
pub fn parse_settings(text: &str) -> serde_json::Result<Map<String, Value>> {
    serde_json::from_str(text).or_else(|_| serde_json::from_str(&replace_not_finite(text, |_| "null".into())))
}

/// Python writes `NaN` and `Infinity`, which JSON does not have.
pub fn replace_not_finite(json: &str, stand_in: impl Fn(&str) -> String) -> String {
    let replace =
        |token: &Captures| if token.name("not_finite").is_some() { stand_in(&token[0]) } else { token[0].into() };
    STRING_OR_NOT_FINITE.replace_all(json, replace).into_owned()
}

/// The digits of an integer over 64 bits, with its sign.
pub fn big_integer(value: &Value) -> Option<&str> {
    let fields = value.as_object().filter(|fields| fields.len() == 1)?;
    fields.get(BIG_INTEGER)?.as_str().filter(|digits| is_big_integer(digits))
}

/// JSON with no whitespace.
pub fn compact(value: &Value) -> String {
    without_stand_ins(value.to_string())
}

/// JSON on one line with a space after each `,` and `:`, which is how models have seen Python write it.
pub fn spaced(value: &Value) -> String {
    let mut json = Vec::new();
    value.serialize(&mut serde_json::Serializer::with_formatter(&mut json, Spaced)).expect("a value can be written");
    without_stand_ins(String::from_utf8(json).expect("JSON is UTF-8"))
}

fn may_be_rounded(value: &Value) -> bool {
    match value {
        Value::Number(number) => number.is_f64() && number.as_f64().is_some_and(|float| float.abs() >= i64::MAX as f64),
        Value::Array(items) => items.iter().any(may_be_rounded),
        Value::Object(fields) => fields.values().any(may_be_rounded),
        Value::Null | Value::Bool(_) | Value::String(_) => false,
    }
}

fn is_big_integer(token: &str) -> bool {
    let digits = token.strip_prefix('-').unwrap_or(token);
    let is_integer = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
    is_integer && token.parse::<i64>().is_err() && token.parse::<u64>().is_err()
}

fn without_stand_ins(json: String) -> String {
    if json.contains(r"\u0000") { WRITTEN_STAND_IN.replace_all(&json, "$1").into_owned() } else { json }
}

struct Spaced;

impl serde_json::ser::Formatter for Spaced {
    fn begin_array_value<W: ?Sized + io::Write>(&mut self, out: &mut W, is_first: bool) -> io::Result<()> {
        if is_first { Ok(()) } else { out.write_all(b", ") }
    }

    fn begin_object_key<W: ?Sized + io::Write>(&mut self, out: &mut W, is_first: bool) -> io::Result<()> {
        self.begin_array_value(out, is_first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(b": ")
    }
}
