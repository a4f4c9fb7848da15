//! Lists and tuples. The sandbox lets nothing change them.

use std::rc::Rc;

use super::{Extent, Value};
use crate::Result;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ListKind {
    List,
    Tuple,
    /// The pair that `groupby` gives, whose halves are also `grouper` and `list`.
    Group,
}

pub struct List<'a> {
    pub(crate) kind: ListKind,
    pub(crate) items: Vec<Value<'a>>,
    pub(super) extent: Extent,
}

impl<'a> List<'a> {
    pub(crate) fn new(kind: ListKind, items: Vec<Value<'a>>) -> Result<Self> {
        Ok(Self { kind, extent: Extent::of(items.iter())?, items })
    }

    pub(crate) fn is_tuple(&self) -> bool {
        self.kind != ListKind::List
    }

    /// A list or a tuple, as this one is.
    pub(crate) fn with_items(&self, items: Vec<Value<'a>>) -> Result<Value<'a>> {
        if self.is_tuple() { Value::tuple(items) } else { Value::list(items) }
    }
}

impl<'a> From<List<'a>> for Value<'a> {
    fn from(list: List<'a>) -> Self {
        Self::List(Rc::new(list))
    }
}
