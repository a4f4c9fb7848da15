//! Python's operators.

use std::cmp::Ordering;

use memchr::memmem;

use crate::builtins::markup::escaped;
use crate::builtins::percent_format;
use crate::{Budget, Error, Number, Result, Value};

#[derive(Clone, Copy, PartialEq)]
pub enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    FloorDivide,
    Remainder,
    Power,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    In,
    NotIn,
}

impl Comparison {
    pub(crate) fn is_order(self) -> bool {
        matches!(self, Self::Less | Self::LessOrEqual | Self::Greater | Self::GreaterOrEqual)
    }

    pub fn holds<'a>(self, left: &Value<'a>, right: &Value<'a>, budget: &Budget) -> Result<bool> {
        let is_ordered = |wanted: fn(Ordering) -> bool| Ok(left.compare(right, budget)?.is_some_and(wanted));
        match self {
            Self::Equal => left.equals(right, budget),
            Self::NotEqual => Ok(!left.equals(right, budget)?),
            Self::Less => is_ordered(Ordering::is_lt),
            Self::LessOrEqual => is_ordered(Ordering::is_le),
            Self::Greater => is_ordered(Ordering::is_gt),
            Self::GreaterOrEqual => is_ordered(Ordering::is_ge),
            Self::In => contains(right, left, budget),
            Self::NotIn => Ok(!contains(right, left, budget)?),
        }
    }
}

fn contains<'a>(container: &Value<'a>, item: &Value<'a>, budget: &Budget) -> Result<bool> {
    match container {
        Value::Dict(dict) => {
            budget.visit(item)?;
            Ok(dict.get(item).is_some())
        }
        Value::List(list) => {
            for other in &list.items {
                budget.items(1)?;
                if item.equals(other, budget)? {
                    return Ok(true);
                }
            }
            Ok(false)
        }
        Value::Undefined => Ok(false),
        _ => {
            let text = container.as_str().ok_or_else(|| container.is_not("a container after `in`"))?;
            budget.read_bytes(text.len())?;
            Ok(find(text, &item.text(budget)?).is_some())
        }
    }
}

/// Most texts lack even the first byte of a tag such as `</think>`, and then no searcher need be built.
pub(crate) fn find(text: &str, sought: &str) -> Option<usize> {
    let Some(&first) = sought.as_bytes().first() else { return Some(0) };
    let start = memchr::memchr(first, text.as_bytes())?;
    Some(start + memmem::find(&text.as_bytes()[start..], sought.as_bytes())?)
}

impl Arithmetic {
    pub const ALL: [Self; 7] =
        [Self::Add, Self::Subtract, Self::Multiply, Self::Divide, Self::FloorDivide, Self::Remainder, Self::Power];

    pub fn sign(self) -> &'static str {
        match self {
            Self::Add => "+",
            Self::Subtract => "-",
            Self::Multiply => "*",
            Self::Divide => "/",
            Self::FloorDivide => "//",
            Self::Remainder => "%",
            Self::Power => "**",
        }
    }

    pub fn apply<'a>(self, left: &Value<'a>, right: &Value<'a>, budget: &Budget) -> Result<Value<'a>> {
        if let (Some(own), Some(other)) = (left.as_number(), right.as_number()) {
            return match (own, other) {
                (Number::Int(own), Number::Int(other)) => self.on_integers(own, other),
                _ if left.is_integer() && right.is_integer() => Err(overflow()),
                _ => self.on_floats(own.to_f64(), other.to_f64()).map(Value::Float),
            };
        }
        let is_sequence = |value: &Value| value.as_str().is_some() || value.as_list().is_some();
        match (self, left, right) {
            (Self::Add, Value::List(own), Value::List(other)) => {
                budget.items(own.items.len() + other.items.len())?;
                own.with_items([&own.items[..], &other.items[..]].concat())
            }
            (Self::Add, ..) if let (Some(own), Some(other)) = (left.as_str(), right.as_str()) => {
                budget.new_bytes(own.len() + other.len())?;
                if left.is_markup() || right.is_markup() {
                    return Ok(Value::Markup((escaped(left, budget)? + &escaped(right, budget)?).into()));
                }
                Ok([own, other].concat().into())
            }
            (Self::Multiply, ..)
                if is_sequence(left)
                    && let Some(count) = right.as_i64() =>
            {
                repeat(left, count, budget)
            }
            (Self::Multiply, ..)
                if is_sequence(right)
                    && let Some(count) = left.as_i64() =>
            {
                repeat(right, count, budget)
            }
            (Self::Remainder, ..) if left.as_str().is_some() => percent_format(left, right, budget),
            _ => Err(Error::invalid(format!("`{}` cannot take {} and {}", self.sign(), left.kind(), right.kind()))),
        }
    }

    fn on_integers<'a>(self, left: i128, right: i128) -> Result<Value<'a>> {
        // Python rounds a quotient down, so that a remainder has the sign of the divisor.
        let is_rounded_up = |rest: i128| rest != 0 && (rest < 0) != (right < 0);
        let result = match self {
            Self::Add => left.checked_add(right),
            Self::Subtract => left.checked_sub(right),
            Self::Multiply => left.checked_mul(right),
            Self::FloorDivide | Self::Remainder if right == 0 => return Err(division_by_zero()),
            Self::FloorDivide => left.checked_rem(right).map(|rest| left / right - i128::from(is_rounded_up(rest))),
            Self::Remainder => {
                left.checked_rem(right).map(|rest| if is_rounded_up(rest) { rest + right } else { rest })
            }
            Self::Power if right >= 0 => u32::try_from(right).ok().and_then(|exponent| left.checked_pow(exponent)),
            Self::Power | Self::Divide => return self.on_floats(left as f64, right as f64).map(Value::Float),
        };
        result.map(Value::from).ok_or_else(overflow)
    }

    fn on_floats(self, left: f64, right: f64) -> Result<f64> {
        let remainder = || match left % right {
            0.0 => 0f64.copysign(right),
            rest if (rest < 0.0) != (right < 0.0) => rest + right,
            rest => rest,
        };
        Ok(match self {
            Self::Add => left + right,
            Self::Subtract => left - right,
            Self::Multiply => left * right,
            Self::Power if left == 0.0 && right < 0.0 => return Err(division_by_zero()),
            Self::Power => left.powf(right),
            _ if right == 0.0 => return Err(division_by_zero()),
            Self::Divide => left / right,
            Self::FloorDivide => ((left - remainder()) / right).round(),
            Self::Remainder => remainder(),
        })
    }
}

pub(crate) fn negate<'a>(value: &Value<'a>) -> Result<Value<'a>> {
    match value.as_number() {
        _ if let Value::BigInt(digits) = value
            && digits.parse::<i128>().is_err() =>
        {
            Err(overflow())
        }
        Some(Number::Int(integer)) => integer.checked_neg().map(Value::from).ok_or_else(overflow),
        Some(Number::Float(float)) => Ok(Value::Float(-float)),
        None => Err(value.is_not("a number after `-`")),
    }
}

fn repeat<'a>(sequence: &Value<'a>, count: i64, budget: &Budget) -> Result<Value<'a>> {
    let count = usize::try_from(count).unwrap_or(0);
    if let Value::List(list) = sequence {
        let length = list.items.len().saturating_mul(count);
        budget.items(length)?;
        return list.with_items(list.items.iter().cycle().take(length).cloned().collect());
    }
    let text = sequence.to_str()?;
    budget.new_bytes(text.len().saturating_mul(count))?;
    Ok(sequence.substring(&text.repeat(count)))
}

fn overflow() -> Error {
    Error::invalid("an integer is over the limit of 128 bits for arithmetic")
}

fn division_by_zero() -> Error {
    Error::invalid("a number is divided by zero")
}
