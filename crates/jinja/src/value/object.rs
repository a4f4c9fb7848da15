//! The values that change as a template runs.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::{List, Value};
use crate::tree::Macro;

pub enum Object<'a> {
    Namespace(RefCell<Vec<(Value<'a>, Value<'a>)>>),
    Loop(Loop<'a>),
    Cycler { items: Rc<List<'a>>, position: Cell<usize> },
    Joiner { separator: Rc<str>, is_used: Cell<bool> },
}

/// A macro, with the call whose variables it sees.
#[derive(Clone, Copy)]
pub struct Closure<'a> {
    pub(crate) definition: &'a Macro,
    pub(crate) call: u32,
}

/// The variable `loop`.
pub struct Loop<'a> {
    pub(crate) passes: Passes<'a>,
    pub(crate) index: Cell<usize>,
    /// What `loop.changed` was last given.
    pub(crate) watched: RefCell<Value<'a>>,
    /// What `loop(…)` calls, in a recursive loop.
    pub(crate) recursion: Option<Closure<'a>>,
    pub(crate) depth: i64,
}

/// What a loop goes through. A range is not made a list, since many loops leave it early.
#[derive(Clone)]
pub(crate) enum Passes<'a> {
    Items(Rc<List<'a>>),
    Range { start: i64, step: i64, count: usize },
}

impl<'a> Passes<'a> {
    #[inline]
    pub fn count(&self) -> usize {
        match self {
            Self::Items(list) => list.items.len(),
            Self::Range { count, .. } => *count,
        }
    }

    #[inline]
    pub fn item(&self, index: usize) -> Value<'a> {
        match self {
            _ if index >= self.count() => Value::Undefined,
            Self::Items(list) => list.items[index].clone(),
            // The sum lies within the range, even where the product alone would overflow.
            Self::Range { start, step, .. } => Value::Int(start.wrapping_add(step.wrapping_mul(index as i64))),
        }
    }
}

impl<'a> Object<'a> {
    pub(super) fn kind(&self) -> &'static str {
        match self {
            Self::Namespace(_) => "namespace",
            Self::Loop(_) => "loop",
            Self::Cycler { .. } => "cycler",
            Self::Joiner { .. } => "joiner",
        }
    }

    /// What [`Object::clear`] drops does not count.
    pub(super) fn depth(&self) -> usize {
        match self {
            Self::Loop(Loop { passes: Passes::Items(items), .. }) | Self::Cycler { items, .. } => {
                items.extent.depth + 1
            }
            _ => 0,
        }
    }

    /// Drops what it has been given since it was made. That may hold the object itself, or a long chain of others.
    pub(crate) fn clear(&self) {
        match self {
            Self::Namespace(attributes) => drop(attributes.take()),
            Self::Loop(state) => drop(state.watched.take()),
            Self::Cycler { .. } | Self::Joiner { .. } => {}
        }
    }

    pub(super) fn attribute(&self, name: &str) -> Value<'a> {
        match self {
            Self::Namespace(attributes) => {
                let attributes = attributes.borrow();
                let found = attributes.iter().find(|(own, _)| own.is_text(name));
                found.map(|(_, value)| value.clone()).unwrap_or_default()
            }
            Self::Loop(state) => state.attribute(name),
            Self::Cycler { items, position } if name == "current" => items.items[position.get()].clone(),
            Self::Cycler { .. } | Self::Joiner { .. } => Value::Undefined,
        }
    }
}

impl<'a> Loop<'a> {
    /// The attributes that need no item but the present one.
    pub(crate) const NEARSIGHTED: [&'static str; 7] =
        ["index0", "index", "first", "depth0", "depth", "cycle", "changed"];

    fn attribute(&self, name: &str) -> Value<'a> {
        let index = self.index.get();
        let count = self.passes.count();
        match name {
            "index0" => index.into(),
            "index" => (index + 1).into(),
            "first" => (index == 0).into(),
            "last" => (index + 1 == count).into(),
            "length" => count.into(),
            "revindex0" => (count - index - 1).into(),
            "revindex" => (count - index).into(),
            "previtem" if index > 0 => self.passes.item(index - 1),
            "nextitem" => self.passes.item(index + 1),
            "depth0" => Value::Int(self.depth),
            "depth" => Value::Int(self.depth + 1),
            _ => Value::Undefined,
        }
    }
}

impl<'a> From<Object<'a>> for Value<'a> {
    fn from(object: Object<'a>) -> Self {
        Self::Object(Rc::new(object))
    }
}
