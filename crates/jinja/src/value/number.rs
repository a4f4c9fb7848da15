//! Numbers. As in Python, a bool is one too.

use std::cmp::Ordering;

use super::Value;
use crate::Result;

#[derive(Clone, Copy)]
pub enum Number {
    Int(i128),
    Float(f64),
}

impl Number {
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Int(integer) => integer as f64,
            Self::Float(float) => float,
        }
    }

    /// A total order, in which NaN comes last.
    pub(crate) fn order(self, other: Self) -> Ordering {
        self.compare(other).unwrap_or_else(|| self.to_f64().is_nan().cmp(&other.to_f64().is_nan()))
    }

    /// It is exact, also between an integer and a float. NaN has no order.
    pub fn compare(self, other: Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Int(own), Self::Int(other)) => Some(own.cmp(&other)),
            (Self::Float(own), Self::Float(other)) => own.partial_cmp(&other),
            (Self::Int(own), Self::Float(other)) => {
                Some((own as f64).partial_cmp(&other)?.then(own.cmp(&(other as i128))))
            }
            (Self::Float(_), Self::Int(_)) => other.compare(self).map(Ordering::reverse),
        }
    }
}

impl Value<'_> {
    /// An integer over 128 bits is rounded.
    #[inline]
    pub fn as_number(&self) -> Option<Number> {
        match self {
            &Self::Bool(flag) => Some(Number::Int(flag.into())),
            &Self::Int(integer) => Some(Number::Int(integer.into())),
            &Self::Float(float) => Some(Number::Float(float)),
            Self::BigInt(digits) => digits.parse().map(Number::Int).or_else(|_| digits.parse().map(Number::Float)).ok(),
            _ => None,
        }
    }

    pub fn to_f64(&self) -> Result<f64> {
        Ok(self.as_number().ok_or_else(|| self.is_not("a number"))?.to_f64())
    }

    pub(crate) fn is_integer(&self) -> bool {
        matches!(self, Self::Int(_) | Self::BigInt(_))
    }

    /// A float counts if it is whole, so that `length / 2` may be a position.
    #[inline]
    pub(crate) fn as_i64(&self) -> Option<i64> {
        match *self {
            Self::Int(integer) => Some(integer),
            Self::Bool(flag) => Some(flag.into()),
            Self::Float(float) if float as i64 as f64 == float => Some(float as i64),
            _ => None,
        }
    }

    pub(crate) fn to_i64(&self) -> Result<i64> {
        self.as_i64().ok_or_else(|| self.is_not("an integer"))
    }

    pub(crate) fn optional_i64(&self) -> Result<Option<i64>> {
        if self.is_absent() { Ok(None) } else { self.to_i64().map(Some) }
    }

    /// A negative one stands for no limit.
    pub(crate) fn to_limit(&self) -> Result<usize> {
        Ok(self.optional_i64()?.and_then(|limit| usize::try_from(limit).ok()).unwrap_or(usize::MAX))
    }
}

impl From<i128> for Value<'_> {
    #[inline]
    fn from(integer: i128) -> Self {
        i64::try_from(integer).map_or_else(|_| Self::BigInt(integer.to_string().into()), Self::Int)
    }
}

impl From<usize> for Value<'_> {
    #[inline]
    fn from(count: usize) -> Self {
        (count as i128).into()
    }
}
