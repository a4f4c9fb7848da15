//! A value's attributes, items and slices. What is not there is undefined, but undefined itself has none of them.

use std::ops::Range;
use std::rc::Rc;

use super::{List, ListKind, Object, Value};
use crate::{Budget, Error, Result};

impl<'a> Value<'a> {
    #[inline]
    pub(crate) fn attribute(&self, name: &str) -> Result<Self> {
        Ok(match self {
            Self::Dict(dict) => dict.field(name).cloned().unwrap_or_default(),
            Self::Object(object) => object.attribute(name),
            Self::List(group) if group.kind == ListKind::Group && name == "grouper" => group.items[0].clone(),
            Self::List(group) if group.kind == ListKind::Group && name == "list" => group.items[1].clone(),
            Self::Macro(closure) if name == "name" => Self::Str(&closure.definition.name),
            Self::Undefined => return Err(within_undefined(name)),
            _ => Self::Undefined,
        })
    }

    pub(crate) fn item(&self, key: &Self, budget: &Budget) -> Result<Self> {
        let found = match (self, key.as_i64()) {
            (Self::List(list), Some(index)) => position(index, list.items.len()).map(|at| list.items[at].clone()),
            (Self::Dict(dict), _) => {
                budget.visit(key)?;
                dict.get(key).cloned()
            }
            (Self::Undefined, _) => return Err(within_undefined("an item")),
            (_, Some(index)) if let Some(text) = self.as_str() => {
                let mut characters = characters(text);
                let skipped = if index < 0 { !index } else { index } as usize;
                budget.new_bytes(skipped.min(text.len()))?;
                let character = if index < 0 { characters.nth_back(skipped) } else { characters.nth(skipped) };
                character.map(|character| self.substring(character))
            }
            _ => key.as_str().map(|name| self.attribute(name)).transpose()?,
        };
        Ok(found.unwrap_or_default())
    }

    /// What a filter's `attribute` names: a position, or a path such as `function.name` or `parts.0`.
    pub(crate) fn at_path(&self, path: &Self, budget: &Budget) -> Result<Self> {
        let Some(path) = path.as_str() else {
            return if path.is_absent() { Ok(self.clone()) } else { self.item(path, budget) };
        };
        budget.new_bytes(path.len())?;
        path.split('.').try_fold(self.clone(), |outer, step| match step.parse() {
            _ if outer.is_undefined() => Ok(outer),
            Ok(index) => outer.item(&Self::Int(index), budget),
            _ => outer.attribute(step),
        })
    }

    pub(crate) fn slice(
        &self,
        start: Option<i64>,
        stop: Option<i64>,
        step: Option<i64>,
        budget: &Budget,
    ) -> Result<Self> {
        let step = step.unwrap_or(1);
        if step == 0 {
            return Err(Error::invalid("a slice's step is zero"));
        }
        if let Some(text) = self.as_str() {
            budget.new_bytes(text.len())?;
            if step == 1 {
                return Ok(self.substring(&text[byte_range(text, start, stop)]));
            }
            budget.spell(self)?;
            let characters = Vec::from_iter(text.chars());
            let picked = positions(characters.len(), start, stop, step).map(|at| characters[at]);
            return Ok(self.substring(&String::from_iter(picked)));
        }
        match self {
            Self::List(list) => {
                let items =
                    Vec::from_iter(positions(list.items.len(), start, stop, step).map(|at| list.items[at].clone()));
                budget.items(items.len())?;
                list.with_items(items)
            }
            Self::Undefined | Self::None => Self::list(Vec::new()),
            _ => Err(self.is_not("a list or a string to slice")),
        }
    }

    pub(crate) fn length(&self) -> Result<usize> {
        match self {
            _ if let Some(text) = self.as_str() => Ok(text.chars().count()),
            Self::List(list) => Ok(list.items.len()),
            Self::Dict(dict) => Ok(dict.entries().len()),
            Self::Undefined => Ok(0),
            Self::Object(object) if let Object::Loop(state) = &**object => Ok(state.passes.count()),
            _ => Err(self.is_not("a value with a length")),
        }
    }

    /// What a loop goes through: items, keys or characters. Only a new list is paid for.
    pub(crate) fn iterate(&self, budget: &Budget) -> Result<Rc<List<'a>>> {
        let items = match self {
            Self::List(list) => return Ok(list.clone()),
            Self::Dict(dict) => {
                budget.items(dict.entries().len())?;
                dict.entries().iter().map(|(key, _)| key.clone()).collect()
            }
            Self::Undefined | Self::None => Vec::new(),
            _ => {
                let text = self.as_str().ok_or_else(|| self.is_not("a value that is iterable"))?;
                budget.steps(text.len())?;
                let plain = self.unmarked();
                characters(text).map(|character| plain.substring(character)).collect()
            }
        };
        Ok(Rc::new(List::new(ListKind::List, items)?))
    }

    /// [`Value::iterate`], for a caller that looks at every item.
    pub(crate) fn all_items(&self, budget: &Budget) -> Result<Rc<List<'a>>> {
        let list = self.iterate(budget)?;
        budget.steps(list.items.len())?;
        Ok(list)
    }

    /// Markup as a plain string. Any other value stays as it is.
    pub(crate) fn unmarked(&self) -> Self {
        if let Self::Markup(text) = self { Self::String(text.clone()) } else { self.clone() }
    }

    /// Text that was made from this value is markup if this value is.
    #[inline]
    pub(crate) fn marking(&self, made: Self) -> Self {
        match (self, made.as_str()) {
            (Self::Markup(_), Some(text)) => Self::Markup(text.into()),
            _ => made,
        }
    }

    /// `part` as a value, which is markup if this one is.
    /// It is not copied if it lies in text that this one borrows, or is all of this one.
    pub(crate) fn substring(&self, part: &str) -> Self {
        match self {
            Self::Str(whole) if whole.as_bytes().as_ptr_range().contains(&part.as_ptr()) => {
                let start = part.as_ptr().addr() - whole.as_ptr().addr();
                Self::Str(&whole[start..start + part.len()])
            }
            Self::String(whole) if std::ptr::eq(&**whole, part) => self.clone(),
            Self::Markup(_) => Self::Markup(part.into()),
            _ => Self::copied_text(part),
        }
    }
}

#[cold]
fn within_undefined(name: &str) -> Error {
    Error::invalid(format!("`{name}` is looked up in a value that is undefined"))
}

fn characters(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.char_indices().map(|(at, character)| &text[at..at + character.len_utf8()])
}

/// A negative index counts from the end.
fn position(index: i64, length: usize) -> Option<usize> {
    let position = if index < 0 { length.checked_add_signed(index as isize)? } else { index as usize };
    (position < length).then_some(position)
}

/// A slice's bound, where the step is positive.
pub(crate) fn clamped(bound: i64, length: usize) -> usize {
    if bound < 0 { length.saturating_add_signed(bound as isize) } else { length.min(bound as usize) }
}

/// The bytes of `text[start:stop]`.
pub(crate) fn byte_range(text: &str, start: Option<i64>, stop: Option<i64>) -> Range<usize> {
    let start = start.map_or(0, |start| byte_at(text, start));
    let stop = stop.map_or(text.len(), |stop| byte_at(text, stop));
    start..stop.max(start)
}

/// [`clamped`], from characters to bytes.
fn byte_at(text: &str, bound: i64) -> usize {
    let mut starts = text.char_indices().map(|(at, _)| at);
    if bound < 0 {
        starts.nth_back(!bound as usize).unwrap_or(0)
    } else {
        starts.nth(bound as usize).unwrap_or(text.len())
    }
}

fn positions(length: usize, start: Option<i64>, stop: Option<i64>, step: i64) -> impl Iterator<Item = usize> {
    let span = if step > 0 {
        start.map_or(0, |start| clamped(start, length))..stop.map_or(length, |stop| clamped(stop, length))
    } else {
        let after = |bound: i64| if bound == -1 { length } else { clamped(bound.saturating_add(1), length) };
        stop.map_or(0, after)..start.map_or(length, after)
    };
    let offsets = (0..span.len()).step_by(step.unsigned_abs() as usize);
    offsets.map(move |offset| if step > 0 { span.start + offset } else { span.end - 1 - offset })
}
