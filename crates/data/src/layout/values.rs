//! Reading a JSON value as what a layout needs it to be.

use std::borrow::Cow;

use serde_json::Value;
use tokenmill_record::{Fault, json};

use crate::fields::parse_json;
use crate::{Fields, as_number};

/// Whether two names differ only as `toolUse`, `tool_use` and `Tool-Use` do.
pub(super) fn same_name(ours: &str, theirs: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        name.bytes().filter(|byte| !b"_- ".contains(byte)).map(|byte| byte.to_ascii_lowercase())
    }
    ours == theirs || letters(ours).eq(letters(theirs))
}

pub(super) fn is_among(ours: &[impl AsRef<str>], theirs: &str) -> bool {
    ours.iter().any(|name| same_name(name.as_ref(), theirs))
}

/// What a table of names gives for `name`.
pub(super) fn look_up<T: Copy>(table: &[(T, &[&str])], name: &str) -> Option<T> {
    let row = table.iter().find(|(_, names)| is_among(names, name));
    row.map(|&(meaning, _)| meaning)
}

/// The first of `names` that is not null in `fields`.
pub(super) fn find<'a>(fields: &'a Fields, names: &[impl AsRef<str>]) -> Option<(&'a String, &'a Value)> {
    let named = |name: &str| fields.iter().find(|(key, value)| same_name(name, key) && !value.is_null());
    names.iter().find_map(|name| named(name.as_ref()))
}

/// Removes the first of `names` that is not null in `fields`, and reads it.
pub(super) fn take<T>(
    fields: &mut Fields,
    names: &[impl AsRef<str>],
    read: impl FnOnce(Value) -> Result<T, Fault>,
) -> Result<Option<T>, Fault> {
    let Some(key) = find(fields, names).map(|(key, _)| key.clone()) else { return Ok(None) };
    let value = fields.shift_remove(&key).unwrap_or_default();
    read(value).map(Some).map_err(|fault| fault.within(key))
}

/// The same, where an empty string counts only if no other name holds anything. A table may pad each row with those.
pub(super) fn take_filled<T>(
    fields: &mut Fields,
    names: &[impl AsRef<str>],
    read: impl FnOnce(Value) -> Result<T, Fault>,
) -> Result<Option<T>, Fault> {
    if find(fields, names).is_some_and(|(_, first)| first == "")
        && fields.iter().any(|(key, value)| is_among(names, key) && !is_blank(value))
    {
        fields.retain(|key, value| !is_among(names, key) || value != "");
    }
    take(fields, names, read)
}

/// Whether a value says nothing. A table has such cells wherever a row lacks a column.
pub(super) fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

pub(super) fn is_python_repr(text: &str) -> bool {
    ["[{'", "['", "[['", "[('", "{'"].iter().any(|opening| text.starts_with(opening))
}

/// A value that has structure, which some files hold as a string of JSON.
pub(super) fn unpack(value: Value) -> Result<Value, Fault> {
    match value {
        Value::String(text) if text.trim().is_empty() => Ok(Value::Null),
        Value::String(text) if is_python_repr(&text) => {
            Err(Fault::new("this is Python's repr of a list or dict, not JSON; write it with json.dumps"))
        }
        Value::String(text) if text.trim_start().starts_with(['[', '{']) || text == "null" => parse_json(&text),
        other => Ok(other),
    }
}

/// The structure that a string of JSON holds, or else the value itself.
pub fn unpacked(value: &Value) -> Cow<'_, Value> {
    let packed = value.as_str().filter(|text| text.starts_with(['[', '{']));
    packed.and_then(|text| json::parse(text).ok()).map_or(Cow::Borrowed(value), Cow::Owned)
}

/// A CSV file makes a string of a result's `row` too.
pub(super) fn is_text(column: &str, value: &Value) -> bool {
    let is_row_index = column == "row" && as_number(value).is_some();
    value.is_string() && !is_row_index
}

pub(super) fn string(value: Value) -> Result<String, Fault> {
    if let Value::String(text) = value { Ok(text) } else { Err(Fault::expected("a string", &value)) }
}

pub(super) fn number(value: Value) -> Result<f64, Fault> {
    as_number(&value).ok_or_else(|| Fault::expected("a number", &value))
}

/// A boolean, also where a CSV file has made it a string.
pub fn as_boolean(value: &Value) -> Option<bool> {
    value.as_bool().or_else(|| value.as_str()?.trim().to_lowercase().parse().ok())
}

/// A boolean, or a weight, which is off only at 0.
pub(super) fn flag(value: Value) -> Result<bool, Fault> {
    let is_on = as_boolean(&value).or_else(|| Some(as_number(&value)? != 0.0));
    is_on.ok_or_else(|| Fault::expected("true, false or a number", &value))
}

/// An object's fields, or else the value back. An integer over 64 bits only looks like an object.
pub(super) fn into_fields(value: Value) -> Result<Fields, Value> {
    match value {
        number if json::big_integer(&number).is_some() => Err(number),
        Value::Object(fields) => Ok(fields),
        other => Err(other),
    }
}

pub(super) fn object(value: Value) -> Result<Fields, Fault> {
    match unpack(value)? {
        Value::Null => Ok(Fields::new()),
        other => into_fields(other).map_err(|other| Fault::expected("an object", &other)),
    }
}

/// Reads each item of a list that is not empty.
pub(super) fn each<T>(
    value: Value,
    wanted: &str,
    mut read: impl FnMut(Value) -> Result<T, Fault>,
) -> Result<Vec<T>, Fault> {
    match value {
        Value::Array(items) if !items.is_empty() => items
            .into_iter()
            .enumerate()
            .map(|(index, item)| read(item).map_err(|fault| fault.within(format!("[{index}]"))))
            .collect(),
        other => Err(Fault::expected(wanted, &other)),
    }
}

/// Reads each item of a list that may be empty, absent, or one object in place of a list of one.
pub(super) fn list<T>(
    value: Value,
    wanted: &str,
    mut read: impl FnMut(Value) -> Result<T, Fault>,
) -> Result<Vec<T>, Fault> {
    match unpack(value)? {
        blank if is_blank(&blank) => Ok(Vec::new()),
        one @ Value::Object(_) => Ok(vec![read(one)?]),
        other => each(other, wanted, read),
    }
}
