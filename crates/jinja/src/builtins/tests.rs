//! What may follow `is`.

use std::rc::Rc;

use super::filter;
use super::strings::{is_lower, is_upper};
use crate::operators::{Arithmetic, Comparison};
use crate::value::Object;
use crate::{Arguments, Budget, Error, Result, Value};

#[derive(Clone, Copy)]
pub(crate) enum Test {
    /// It has no argument, and takes no time.
    Plain(fn(&Value) -> bool),
    Comparison(Comparison),
    /// The second value is its argument, if it has one.
    Other(for<'a> fn(&Value<'a>, &Value<'a>, &Budget) -> Result<bool>),
}

impl Test {
    pub fn holds<'a>(self, value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<bool> {
        match self {
            Self::Plain(test) => arguments.bind([]).map(|_| test(value)),
            // One null in a list does not keep `select` from the other items.
            Self::Comparison(comparison) if comparison.is_order() && value.is_absent() => Ok(false),
            Self::Comparison(comparison) => comparison.holds(value, arguments.bind(["other"])?[0], budget),
            Self::Other(test) => {
                budget.new_bytes(value.as_str().map_or(0, str::len))?;
                test(value, arguments.bind(["other"])?[0], budget)
            }
        }
    }
}

pub(crate) fn test(name: &str) -> Result<Test> {
    use Test::{Other, Plain};
    Ok(match name {
        "defined" => Plain(|value| !value.is_undefined()),
        "undefined" => Plain(|value| value.is_undefined()),
        "none" => Plain(|value| value.is_none()),
        "true" => Plain(|value| matches!(value, Value::Bool(true))),
        "false" => Plain(|value| matches!(value, Value::Bool(false))),
        "boolean" => Plain(|value| matches!(value, Value::Bool(_))),
        "integer" | "int" => Plain(|value| value.is_integer()),
        "float" => Plain(|value| matches!(value, Value::Float(_))),
        "number" => Plain(|value| value.is_integer() || matches!(value, Value::Bool(_) | Value::Float(_))),
        "string" => Plain(|value| value.as_str().is_some()),
        "escaped" | "safe" => Plain(|value| value.is_markup()),
        "mapping" => Plain(|value| matches!(value, Value::Dict(_))),
        "sequence" => Plain(is_sequence),
        "iterable" => Plain(|value| is_sequence(value) || is_loop(value)),
        "callable" => Plain(is_callable),
        "filter" => Plain(|value| value.as_str().is_some_and(|name| filter(name).is_ok())),
        "test" => Plain(|value| value.as_str().is_some_and(|name| test(name).is_ok())),

        "eq" | "equalto" | "==" => Test::Comparison(Comparison::Equal),
        "ne" | "!=" => Test::Comparison(Comparison::NotEqual),
        "lt" | "lessthan" | "<" => Test::Comparison(Comparison::Less),
        "le" | "<=" => Test::Comparison(Comparison::LessOrEqual),
        "gt" | "greaterthan" | ">" => Test::Comparison(Comparison::Greater),
        "ge" | ">=" => Test::Comparison(Comparison::GreaterOrEqual),
        "in" => Test::Comparison(Comparison::In),

        "sameas" => Other(is_same),
        "even" => Other(|value, _, budget| leaves(0, value, &Value::Int(2), budget)),
        "odd" => Other(|value, _, budget| leaves(1, value, &Value::Int(2), budget)),
        "divisibleby" => Other(|value, divisor, budget| leaves(0, value, divisor, budget)),
        "lower" => Other(|value, _, budget| Ok(is_lower(&value.text(budget)?))),
        "upper" => Other(|value, _, budget| Ok(is_upper(&value.text(budget)?))),
        "startingwith" => Other(|value, start, budget| Ok(value.text(budget)?.starts_with(&*start.text(budget)?))),
        "endingwith" => Other(|value, end, budget| Ok(value.text(budget)?.ends_with(&*end.text(budget)?))),
        _ => return Err(Error::invalid(format!("the test `{name}` is unknown"))),
    })
}

/// Jinja2's undefined acts as an empty one.
fn is_sequence(value: &Value) -> bool {
    value.as_str().is_some() || matches!(value, Value::List(_) | Value::Dict(_) | Value::Undefined)
}

fn is_loop(value: &Value) -> bool {
    matches!(value, Value::Object(object) if matches!(**object, Object::Loop(_)))
}

fn is_callable(value: &Value) -> bool {
    match value {
        Value::Object(object) => matches!(**object, Object::Loop(_) | Object::Joiner { .. }),
        _ => matches!(value, Value::Macro(_) | Value::Global(_) | Value::Function(_) | Value::Undefined),
    }
}

fn is_same<'a>(value: &Value<'a>, other: &Value<'a>, budget: &Budget) -> Result<bool> {
    match (value, other) {
        (Value::List(own), Value::List(other)) => Ok(Rc::ptr_eq(own, other)),
        (Value::Dict(own), Value::Dict(other)) => Ok(Rc::ptr_eq(own, other)),
        _ => Ok(value.kind() == other.kind()
            && value.is_integer() == other.is_integer()
            && value.equals(other, budget)?),
    }
}

/// What is no number leaves no remainder at all.
fn leaves<'a>(remainder: i64, value: &Value<'a>, divisor: &Value<'a>, budget: &Budget) -> Result<bool> {
    Ok(value.as_number().is_some() && Arithmetic::Remainder.apply(value, divisor, budget)?.as_i64() == Some(remainder))
}
