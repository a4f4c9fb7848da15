//! Equality and order.

use std::cmp::Ordering;
use std::rc::Rc;

use super::Value;
use crate::{Budget, Error, Result};

impl Value<'_> {
    /// Python's `==`.
    #[inline]
    pub fn equals(&self, other: &Self, budget: &Budget) -> Result<bool> {
        match (self, other) {
            (Self::Int(own), Self::Int(other)) => return Ok(own == other),
            (Self::List(_) | Self::Dict(_), Self::List(_) | Self::Dict(_)) => {
                budget.visit(if self.weight() < other.weight() { self } else { other })?;
            }
            _ => budget.read_bytes(self.weight().min(other.weight()))?,
        }
        Ok(self.is_equal(other))
    }

    fn is_equal(&self, other: &Self) -> bool {
        match (self, other) {
            _ if let Some(own) = self.as_str() => other.as_str() == Some(own),
            (Self::Undefined, Self::Undefined) | (Self::None, Self::None) => true,
            (Self::BigInt(own), Self::BigInt(other)) => own == other,
            (Self::List(own), Self::List(other)) => {
                let is_alike = own.is_tuple() == other.is_tuple() && own.items.len() == other.items.len();
                is_alike && own.items.iter().zip(&other.items).all(|(own, other)| own.is_equal(other))
            }
            (Self::Dict(own), Self::Dict(other)) => {
                let is_shared = |(key, value): &(Self, Self)| other.get(key).is_some_and(|found| value.is_equal(found));
                own.entries().len() == other.entries().len() && own.entries().iter().all(is_shared)
            }
            (Self::Object(own), Self::Object(other)) => Rc::ptr_eq(own, other),
            (Self::Macro(own), Self::Macro(other)) => std::ptr::eq(own.definition, other.definition),
            (Self::Global(own), Self::Global(other)) => own == other,
            _ => self
                .as_number()
                .zip(other.as_number())
                .is_some_and(|(own, other)| own.compare(other) == Some(Ordering::Equal)),
        }
    }

    /// The order of Python's `<`, which only like values have. It is `None` beside NaN.
    pub(crate) fn compare(&self, other: &Self, budget: &Budget) -> Result<Option<Ordering>> {
        if let (Some(own), Some(other)) = (self.as_number(), other.as_number()) {
            return Ok(own.compare(other));
        }
        let are_strings = self.as_str().is_some() && other.as_str().is_some();
        if !are_strings && (self.as_list().is_none() || other.as_list().is_none()) {
            return Err(Error::invalid(format!("there is no order between {} and {}", self.kind(), other.kind())));
        }
        budget.visit(self)?;
        Ok(Some(self.order(other)))
    }

    /// A total order, for sorting. Unlike values go by their kinds.
    pub(crate) fn order(&self, other: &Value) -> Ordering {
        if let (Some(own), Some(other)) = (self.as_str(), other.as_str()) {
            return own.cmp(other);
        }
        if let (Some(own), Some(other)) = (self.as_number(), other.as_number()) {
            return own.order(other);
        }
        match (self, other) {
            (Self::List(own), Value::List(other)) => in_turn(own.items.iter(), other.items.iter()),
            (Self::Dict(own), Value::Dict(other)) => {
                in_turn(keys_and_values(own.entries()), keys_and_values(other.entries()))
            }
            _ => self.rank().cmp(&other.rank()),
        }
    }

    fn rank(&self) -> u8 {
        match self {
            Self::Undefined => 0,
            Self::None => 1,
            Self::Bool(_) | Self::Int(_) | Self::BigInt(_) | Self::Float(_) => 2,
            Self::Str(_) | Self::String(_) | Self::Markup(_) => 3,
            Self::List(_) => 4,
            Self::Dict(_) => 5,
            Self::Object(_) | Self::Macro(_) | Self::Global(_) | Self::Function(_) => 6,
        }
    }
}

fn keys_and_values<T>(entries: &[(T, T)]) -> impl Iterator<Item = &T> {
    entries.iter().flat_map(|(key, value)| [key, value])
}

/// The first difference decides, and else the shorter comes first.
fn in_turn<'v, 'a: 'v, 'b: 'v>(
    mut own: impl Iterator<Item = &'v Value<'a>>,
    mut other: impl Iterator<Item = &'v Value<'b>>,
) -> Ordering {
    loop {
        match (own.next(), other.next()) {
            (Some(own), Some(other)) => match own.order(other) {
                Ordering::Equal => {}
                difference => return difference,
            },
            (own, other) => return own.is_some().cmp(&other.is_some()),
        }
    }
}
