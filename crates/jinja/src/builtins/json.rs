//! `tojson`, which transformers hands to Python's `json.dumps`.

use std::fmt::Write;

use crate::value::float_text;
use crate::{Arguments, Budget, Error, Result, Value};

const MAX_INDENT: usize = 256;

/// The settings of `json.dumps`, and what it has written.
struct Dumps<'s> {
    ensure_ascii: bool,
    indent: Option<String>,
    item_separator: &'s str,
    key_separator: &'s str,
    sort_keys: bool,
    budget: &'s Budget,
    json: String,
}

pub(super) fn to_json<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [ensure_ascii, indent, separators, sort_keys] =
        arguments.bind(["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = match indent.as_str() {
        Some(text) => Some(text.into()),
        None => indent.optional_i64()?.map(|width| " ".repeat(MAX_INDENT.min(width.max(0) as usize))),
    };
    let (item_separator, key_separator) = match separators.as_list() {
        Some([item, key]) => (item.to_str()?, key.to_str()?),
        _ => (if indent.is_some() { "," } else { ", " }, ": "),
    };
    budget.spell(value)?;
    let mut dumps = Dumps {
        ensure_ascii: ensure_ascii.is_true(),
        indent,
        item_separator,
        key_separator,
        sort_keys: sort_keys.is_true(),
        budget,
        json: String::with_capacity(value.weight() + 2),
    };
    dumps.write(value, 0)?;
    Ok(dumps.json.into())
}

impl Dumps<'_> {
    fn write(&mut self, value: &Value, depth: usize) -> Result<()> {
        match value {
            _ if let Some(text) = value.as_str() => self.string(text),
            Value::List(list) => {
                self.json.push('[');
                for (index, item) in list.items.iter().enumerate() {
                    self.begin_item(index, depth + 1)?;
                    self.write(item, depth + 1)?;
                }
                self.close(']', list.items.len(), depth)?;
            }
            Value::Dict(dict) if self.sort_keys => {
                let mut entries = dict.entries().to_vec();
                entries.sort_by(|(one, _), (other, _)| one.order(other));
                self.object(&entries, depth)?;
            }
            Value::Dict(dict) => self.object(dict.entries(), depth)?,
            _ => self.json += &scalar(value)?,
        }
        Ok(())
    }

    fn object(&mut self, entries: &[(Value, Value)], depth: usize) -> Result<()> {
        self.json.push('{');
        for (index, (key, value)) in entries.iter().enumerate() {
            self.begin_item(index, depth + 1)?;
            match key.as_str() {
                Some(key) => self.string(key),
                None => self.string(&scalar(key)?),
            }
            self.json += self.key_separator;
            self.write(value, depth + 1)?;
        }
        self.close('}', entries.len(), depth)
    }

    fn begin_item(&mut self, index: usize, depth: usize) -> Result<()> {
        self.budget.new_bytes(self.item_separator.len() + self.key_separator.len())?;
        if index > 0 {
            self.json += self.item_separator;
        }
        self.new_line(depth)
    }

    fn close(&mut self, bracket: char, items: usize, depth: usize) -> Result<()> {
        if items > 0 {
            self.new_line(depth)?;
        }
        self.json.push(bracket);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) -> Result<()> {
        if let Some(indent) = &self.indent {
            self.budget.new_bytes(indent.len() * depth)?;
            self.json.push('\n');
            self.json.extend(std::iter::repeat_n(indent.as_str(), depth));
        }
        Ok(())
    }

    fn string(&mut self, mut rest: &str) {
        let last_plain = if self.ensure_ascii { b'~' } else { u8::MAX };
        let is_escaped = |byte: u8| byte < b' ' || byte == b'"' || byte == b'\\' || byte > last_plain;
        self.json.push('"');
        while let Some(at) = rest.bytes().position(is_escaped) {
            self.json += &rest[..at];
            let mut characters = rest[at..].chars();
            self.escape(characters.next().expect("one was found"));
            rest = characters.as_str();
        }
        self.json += rest;
        self.json.push('"');
    }

    fn escape(&mut self, character: char) {
        self.json += match character {
            '"' => r#"\""#,
            '\\' => r"\\",
            '\n' => r"\n",
            '\r' => r"\r",
            '\t' => r"\t",
            '\x08' => r"\b",
            '\x0c' => r"\f",
            _ => {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    write!(self.json, r"\u{unit:04x}").expect("a string takes any text");
                }
                return;
            }
        };
    }
}

fn scalar(value: &Value) -> Result<String> {
    Ok(match *value {
        Value::None => "null".into(),
        Value::Bool(flag) => flag.to_string(),
        Value::Int(_) | Value::BigInt(_) => value.to_string(),
        Value::Float(float) if float.is_finite() => float_text(float),
        Value::Float(float) => float.to_string().replace("inf", "Infinity"),
        _ => return Err(Error::invalid(format!("`tojson` cannot write a value that is {}", value.kind()))),
    })
}
