//! Values as Python writes them. `Display` is its `str`, and `Debug` its `repr`.

use std::borrow::Cow;
use std::fmt::{self, Debug, Display, Formatter, Write};
use std::sync::LazyLock;

use regex::Regex;

use super::Value;
use crate::{Budget, Result};

/// What `str.isprintable` refuses beyond ASCII.
static UNPRINTABLE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"[\p{C}\p{Z}]").expect("the pattern is valid"));

impl Value<'_> {
    #[inline]
    pub(crate) fn text(&self, budget: &Budget) -> Result<Cow<'_, str>> {
        if let Some(text) = self.as_str() {
            return Ok(text.into());
        }
        budget.spell(self)?;
        Ok(self.to_string().into())
    }
}

impl Display for Value<'_> {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        match self {
            Self::Undefined => Ok(()),
            _ if let Some(text) = self.as_str() => out.write_str(text),
            _ => Debug::fmt(self, out),
        }
    }
}

impl Debug for Value<'_> {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        match self {
            Self::Undefined => out.write_str("Undefined"),
            Self::None => out.write_str("None"),
            &Self::Bool(flag) => out.write_str(if flag { "True" } else { "False" }),
            Self::Int(integer) => write!(out, "{integer}"),
            Self::BigInt(digits) => out.write_str(digits),
            &Self::Float(float) => out.write_str(&float_text(float)),
            Self::Str(text) => write_quoted(text, out),
            Self::String(text) => write_quoted(text, out),
            Self::Markup(text) => write!(out, "Markup({:?})", Value::Str(text)),
            Self::List(list) => {
                out.write_char(if list.is_tuple() { '(' } else { '[' })?;
                for (index, item) in list.items.iter().enumerate() {
                    write!(out, "{}{item:?}", separator_before(index))?;
                }
                out.write_str(match list.items.len() {
                    _ if !list.is_tuple() => "]",
                    1 => ",)",
                    _ => ")",
                })
            }
            Self::Dict(dict) => {
                out.write_char('{')?;
                for (index, (key, value)) in dict.entries().iter().enumerate() {
                    write!(out, "{}{key:?}: {value:?}", separator_before(index))?;
                }
                out.write_char('}')
            }
            Self::Object(_) | Self::Macro(_) | Self::Global(_) | Self::Function(_) => write!(out, "<{}>", self.kind()),
        }
    }
}

fn separator_before(index: usize) -> &'static str {
    if index > 0 { ", " } else { "" }
}

fn write_quoted(text: &str, out: &mut Formatter) -> fmt::Result {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    out.write_char(quote)?;
    for character in text.chars() {
        match character {
            '\n' => out.write_str(r"\n"),
            '\r' => out.write_str(r"\r"),
            '\t' => out.write_str(r"\t"),
            _ if character == quote || character == '\\' => write!(out, r"\{character}"),
            ' '..='~' => out.write_char(character),
            _ if !UNPRINTABLE.is_match(character.encode_utf8(&mut [0; 4])) => out.write_char(character),
            ..='\u{ff}' => write!(out, r"\x{:02x}", u32::from(character)),
            '\u{100}'..='\u{ffff}' => write!(out, r"\u{:04x}", u32::from(character)),
            _ => write!(out, r"\U{:08x}", u32::from(character)),
        }?;
    }
    out.write_char(quote)
}

/// Rust and Python switch to an exponent at the same sizes, but Python signs it and gives it two digits.
pub(crate) fn float_text(float: f64) -> String {
    let text = format!("{float:?}").to_lowercase();
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
