//! Python's values, as far as a template can reach them.

mod access;
mod dict;
mod list;
mod number;
mod object;
mod order;
mod text;

use std::rc::Rc;

pub(crate) use access::{byte_range, clamped};
pub use dict::Dict;
pub(crate) use list::{List, ListKind};
pub use number::Number;
pub(crate) use object::{Closure, Loop, Object, Passes};
use serde_json::Value as Json;
pub(crate) use text::float_text;
use tokenmill_record::json::big_integer;

use crate::budget::ITEM;
use crate::builtins::{Function, Global};
use crate::{Error, Result};

/// Values are compared, written and dropped on the stack.
const MAX_DEPTH: usize = 256;

// With a tag of one byte, a value is moved in odd pieces, which the processor cannot forward from store to load.
#[repr(u64)]
#[derive(Clone, Default)]
pub enum Value<'a> {
    #[default]
    Undefined,
    None,
    Bool(bool),
    Int(i64),
    /// The digits of an integer over 64 bits, with its sign.
    BigInt(Rc<str>),
    Float(f64),
    Str(&'a str),
    String(Rc<str>),
    /// What `safe` and `escape` give. Text that is added to it is escaped.
    Markup(Rc<str>),
    List(Rc<List<'a>>),
    Dict(Rc<Dict<'a>>),
    Object(Rc<Object<'a>>),
    Macro(Closure<'a>),
    Global(Global),
    Function(&'a Function),
}

/// How much there is of a collection, with all that it holds. What it holds twice counts twice.
#[derive(Clone, Copy)]
struct Extent {
    weight: usize,
    depth: usize,
}

impl Extent {
    fn of<'v, 'a: 'v>(values: impl Iterator<Item = &'v Value<'a>>) -> Result<Self> {
        let mut extent = Self { weight: ITEM, depth: 1 };
        for value in values {
            extent.weight = extent.weight.saturating_add(value.weight()).saturating_add(ITEM);
            extent.depth = extent.depth.max(value.depth() + 1);
        }
        if extent.depth > MAX_DEPTH {
            return Err(Error::invalid(format!("a value is over the limit of {MAX_DEPTH} levels")));
        }
        Ok(extent)
    }
}

impl<'a> Value<'a> {
    pub fn borrowing(json: &'a Json) -> Result<Self> {
        Self::of_json(json, Self::Str)
    }

    pub fn copying(json: &Json) -> Result<Self> {
        Self::of_json(json, Self::copied_text)
    }

    fn of_json<'j>(json: &'j Json, text: impl Fn(&'j str) -> Self + Copy) -> Result<Self> {
        Ok(match json {
            Json::Null => Self::None,
            &Json::Bool(flag) => Self::Bool(flag),
            Json::Number(number) => match number.as_i128() {
                Some(integer) => integer.into(),
                None => Self::Float(number.as_f64().expect("it is no integer")),
            },
            Json::String(string) => text(string),
            Json::Array(items) => Self::try_list(items.iter().map(|item| Self::of_json(item, text)))?,
            Json::Object(_) if let Some(digits) = big_integer(json) => Self::BigInt(digits.into()),
            Json::Object(fields) => {
                let mut entries = Vec::with_capacity(fields.len());
                for (key, value) in fields {
                    entries.push((text(key), Self::of_json(value, text)?));
                }
                Dict::of_distinct(entries)?.into()
            }
        })
    }

    pub fn copied_text(text: &str) -> Self {
        if text.is_empty() { Self::Str("") } else { Self::String(text.into()) }
    }

    pub fn list(items: Vec<Self>) -> Result<Self> {
        Ok(List::new(ListKind::List, items)?.into())
    }

    pub fn try_list(items: impl Iterator<Item = Result<Self>>) -> Result<Self> {
        let mut list = Vec::with_capacity(items.size_hint().0);
        for item in items {
            list.push(item?);
        }
        Self::list(list)
    }

    pub(crate) fn tuple(items: Vec<Self>) -> Result<Self> {
        Ok(List::new(ListKind::Tuple, items)?.into())
    }

    /// Its name in messages.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Undefined => "undefined",
            Self::None => "none",
            Self::Bool(_) => "bool",
            Self::Int(_) | Self::BigInt(_) | Self::Float(_) => "number",
            Self::Str(_) | Self::String(_) | Self::Markup(_) => "string",
            Self::List(list) if list.kind == ListKind::List => "list",
            Self::List(_) => "tuple",
            Self::Dict(_) => "dict",
            Self::Object(object) => object.kind(),
            Self::Macro(_) => "macro",
            Self::Global(_) | Self::Function(_) => "function",
        }
    }

    #[inline]
    pub fn is_true(&self) -> bool {
        match self {
            Self::Undefined | Self::None => false,
            &Self::Bool(flag) => flag,
            &Self::Int(integer) => integer != 0,
            &Self::Float(float) => float != 0.0,
            Self::Str(text) => !text.is_empty(),
            Self::String(text) | Self::Markup(text) => !text.is_empty(),
            Self::List(list) => !list.items.is_empty(),
            Self::Dict(dict) => !dict.entries().is_empty(),
            _ => true,
        }
    }

    pub fn is_undefined(&self) -> bool {
        matches!(self, Self::Undefined)
    }

    pub fn is_none(&self) -> bool {
        matches!(self, Self::None)
    }

    pub(crate) fn is_markup(&self) -> bool {
        matches!(self, Self::Markup(_))
    }

    /// Whether an optional argument is left to its default.
    pub(crate) fn is_absent(&self) -> bool {
        matches!(self, Self::Undefined | Self::None)
    }

    #[inline]
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Str(text) => Some(text),
            Self::String(text) | Self::Markup(text) => Some(text),
            _ => None,
        }
    }

    /// Whether it is this text.
    #[inline]
    pub(crate) fn is_text(&self, text: &str) -> bool {
        self.as_str().is_some_and(|own| own.len() == text.len() && has_same_bytes(own.as_bytes(), text.as_bytes()))
    }

    pub fn as_list(&self) -> Option<&[Self]> {
        if let Self::List(list) = self { Some(&list.items) } else { None }
    }

    #[inline]
    pub fn to_str(&self) -> Result<&str> {
        self.as_str().ok_or_else(|| self.is_not("a string"))
    }

    pub(crate) fn to_dict(&self) -> Result<&Dict<'a>> {
        if let Self::Dict(dict) = self { Ok(dict) } else { Err(self.is_not("a dict")) }
    }

    pub(crate) fn optional_str(&self) -> Result<Option<&str>> {
        if self.is_absent() { Ok(None) } else { self.to_str().map(Some) }
    }

    #[cold]
    pub(crate) fn is_not(&self, expected: &str) -> Error {
        Error::invalid(format!("expected {expected}, and found {}", self.kind()))
    }

    /// The bytes of all its text, and a few for each item. That is what a walk through it costs.
    #[inline]
    pub fn weight(&self) -> usize {
        match self {
            Self::Str(text) => text.len(),
            Self::String(text) | Self::Markup(text) | Self::BigInt(text) => text.len(),
            Self::List(list) => list.extent.weight,
            Self::Dict(dict) => dict.extent.weight,
            _ => 0,
        }
    }

    #[inline]
    pub(crate) fn depth(&self) -> usize {
        match self {
            Self::List(list) => list.extent.depth,
            Self::Dict(dict) => dict.extent.depth,
            Self::Object(object) => object.depth(),
            _ => 0,
        }
    }
}

/// For two of one length. Keys and roles are so short that their two ends cover them, which saves a call of `memcmp`.
#[inline]
fn has_same_bytes(one: &[u8], other: &[u8]) -> bool {
    fn has_same_ends<const N: usize>(one: &[u8], other: &[u8]) -> bool {
        one.first_chunk::<N>() == other.first_chunk() && one.last_chunk::<N>() == other.last_chunk()
    }
    match one.len() {
        4..8 => has_same_ends::<4>(one, other),
        8..=16 => has_same_ends::<8>(one, other),
        _ => one == other,
    }
}

impl From<String> for Value<'_> {
    fn from(text: String) -> Self {
        Self::copied_text(&text)
    }
}

impl From<bool> for Value<'_> {
    fn from(flag: bool) -> Self {
        Self::Bool(flag)
    }
}
