//! Values as Python's `str` writes them. minijinja differs in floats that are very large or small, and in the
//! characters that it escapes within a list or a dict.

use std::sync::LazyLock;

use minijinja::Value;
use minijinja::value::ValueKind;
use regex::{Captures, Regex};

const MAX_DEPTH: usize = 128;

/// What `str.isprintable` refuses.
static UNPRINTABLE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"[[\p{C}\p{Z}]--[ ]]").expect("it is a sound pattern"));

pub(super) fn of(value: &Value) -> String {
    unlike_minijinjas(value).unwrap_or_else(|| value.to_string())
}

/// Python's text of a value, where minijinja's may be another.
pub(super) fn unlike_minijinjas(value: &Value) -> Option<String> {
    let odd_text = has_odd_float(value, 0).then(|| repr(value));
    if !matches!(value.kind(), ValueKind::Seq | ValueKind::Map) {
        return odd_text;
    }
    Some(UNPRINTABLE.replace_all(&odd_text.unwrap_or_else(|| value.to_string()), escape).into_owned())
}

fn escape(found: &Captures) -> String {
    match found[0].chars().next().map_or(0, u32::from) {
        code @ ..=0xff => format!("\\x{code:02x}"),
        code @ ..=0xffff => format!("\\u{code:04x}"),
        code => format!("\\U{code:08x}"),
    }
}

/// Rust and Python switch to an exponent at the same sizes, but Python signs it and gives it two digits.
pub(super) fn float(number: f64) -> String {
    let text = format!("{number:?}").to_lowercase();
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

fn as_float(value: &Value) -> Option<f64> {
    if value.kind() == ValueKind::Number && !value.is_integer() { value.clone().try_into().ok() } else { None }
}

fn items(value: &Value) -> impl Iterator<Item = Value> {
    value.try_iter().into_iter().flatten()
}

fn has_odd_float(value: &Value, depth: usize) -> bool {
    let is_within = |item: Value| depth < MAX_DEPTH && has_odd_float(&item, depth + 1);
    match value.kind() {
        ValueKind::Number => {
            as_float(value).is_some_and(|number| number != 0.0 && !(1e-4..1e16).contains(&number.abs()))
        }
        ValueKind::Seq => items(value).any(is_within),
        ValueKind::Map => items(value).filter_map(|key| value.get_item(&key).ok()).any(is_within),
        _ => false,
    }
}

fn repr(value: &Value) -> String {
    fn within(value: &Value, depth: usize) -> String {
        let inner = |item: &Value| within(item, depth + 1);
        match value.kind() {
            _ if !has_odd_float(value, depth) => format!("{value:?}"),
            ValueKind::Seq => format!("[{}]", Vec::from_iter(items(value).map(|item| inner(&item))).join(", ")),
            ValueKind::Map => {
                let entry = |key: Value| format!("{key:?}: {}", inner(&value.get_item(&key).unwrap_or_default()));
                format!("{{{}}}", Vec::from_iter(items(value).map(entry)).join(", "))
            }
            _ => as_float(value).map(float).unwrap_or_default(),
        }
    }
    within(value, 0)
}
