//! What an operator may be given.
//!
//! A column's text may spell a number, a switch or a time. And a row with one response has a list of one score, which
//! stands for that score.

use std::cmp::Ordering;

use tokenmill_jinja::operators::{Arithmetic, Comparison};
use tokenmill_jinja::{Budget, Error, Filter, Number, Result, Value};

use super::MISSING_VALUE_WORDS;
use super::times::{Time, is_year_or_month};

pub(super) const SCALAR: &str = "__tokenmill_scalar";
pub(super) const NO_LIST: &str = "__tokenmill_no_list";
pub(super) const IS_IN: &str = "__tokenmill_is_in";
pub(super) const ORDER: &str = "__tokenmill_order";
pub(super) const TEXT_ORDER: &str = "__tokenmill_text_order";
pub(super) const EQUALS: &str = "__tokenmill_equals";
pub(super) const TRUTH: &str = "__tokenmill_truth";
pub(super) const BY_ITEM: &str = "__tokenmill_by_item";

const A_LIST: &str = "a list. Take one of its values with `[0]`, `|min` or `|max`";

/// Those that can go through lists item by item.
pub(super) const ARITHMETIC: [&str; 6] = ["+", "-", "*", "/", "//", "**"];

pub(super) const FILTERS: [(&str, Filter); 8] = [
    (SCALAR, |value, _, _| Ok(scalar(value).clone())),
    (NO_LIST, |value, _, _| no_list(value).cloned()),
    (IS_IN, |item, arguments, budget| is_in(item, arguments.bind(["container"])?[0], budget).map(Value::Bool)),
    (ORDER, |left, arguments, _| order(left, arguments.bind(["right"])?[0]).map(sign)),
    (TEXT_ORDER, |left, arguments, _| text_order(left, arguments.bind(["right"])?[0]).map(sign)),
    (EQUALS, |left, arguments, budget| equals(left, arguments.bind(["right"])?[0], budget).map(Value::Bool)),
    (TRUTH, |value, _, _| check_truth(value).map(|()| value.clone())),
    (BY_ITEM, |left, arguments, budget| {
        let [sign, right] = arguments.bind(["sign", "right"])?;
        let operator = Arithmetic::ALL.into_iter().find(|operator| sign.as_str() == Some(operator.sign()));
        by_item(left, operator.ok_or_else(|| Error::invalid("there is no such operator"))?, right, budget)
    }),
];

/// The number, switch or null in a list of one. Any other value stays as it is.
fn scalar<'v, 'a>(value: &'v Value<'a>) -> &'v Value<'a> {
    match value.as_list() {
        Some([item])
            if let item = scalar(item)
                && (item.is_none() || item.as_number().is_some()) =>
        {
            item
        }
        _ => value,
    }
}

/// `|float` would make 0 of a list, and `|min` would put it above any number.
fn no_list<'v, 'a>(value: &'v Value<'a>) -> Result<&'v Value<'a>> {
    match scalar(value) {
        Value::List(_) => Err(Error::invalid(format!("expected a number, and found {A_LIST}"))),
        other => Ok(other),
    }
}

fn sign<'a>(order: Ordering) -> Value<'a> {
    Value::Int(order as i64)
}

/// That of two numbers or two times.
fn order(left: &Value, right: &Value) -> Result<Ordering> {
    match time_order(left, right) {
        Some(order) => Ok(order),
        None => number(left)?.compare(number(right)?).ok_or_else(|| Error::invalid("NaN counts as none")),
    }
}

fn time_order(left: &Value, right: &Value) -> Option<Ordering> {
    Some(Time::parse(left.as_str()?)?.compare(&Time::parse(right.as_str()?)?))
}

fn number(value: &Value) -> Result<Number> {
    value.as_number().ok_or_else(|| {
        let found = match value {
            Value::List(_) => A_LIST,
            _ if value.as_str().is_some() => "text. `|float` makes a number of it",
            other => other.kind(),
        };
        Error::invalid(format!("`<` and `>` need a number, and found {found}"))
    })
}

/// [`order`], beside a quoted string.
fn text_order(left: &Value, right: &Value) -> Result<Ordering> {
    let (left, right) = (string(left)?, string(right)?);
    match (Time::parse(left), Time::parse(right)) {
        (Some(left), Some(right)) => Ok(left.compare(&right)),
        (Some(_), None) if !is_year_or_month(right) => Err(not_a_time(right)),
        (None, Some(_)) if !is_year_or_month(left) => Err(not_a_time(left)),
        _ => Ok(left.cmp(right)),
    }
}

fn string<'v>(value: &'v Value) -> Result<&'v str> {
    let refusal =
        || Error::invalid(format!("beside a quoted string, `<` and `>` need text, and found {}", value.kind()));
    value.as_str().ok_or_else(refusal)
}

fn not_a_time(text: &str) -> Error {
    Error::invalid(format!("a time is compared with '{text:.80}', which is not spelled like '2024-03-01 12:00'"))
}

/// Any text but the empty one is true, so a condition would hold for every row of a column whose switches are text.
fn check_truth(value: &Value) -> Result<()> {
    let Some(text) = value.as_str().map(str::trim) else { return Ok(()) };
    if text.eq_ignore_ascii_case("false") || text.parse() == Ok(0.0) || MISSING_VALUE_WORDS.contains(&text) {
        let remedy = "Compare it with a quoted string, as in `== 'True'` or `!= ''`";
        return Err(Error::invalid(format!(
            "the text {value:?} is taken for a condition, and would count as true. {remedy}"
        )));
    }
    Ok(())
}

/// Text equals the switch or the time that it spells. Beside the number that it spells it is refused, as it may be an id.
fn equals<'a>(left: &Value<'a>, right: &Value<'a>, budget: &Budget) -> Result<bool> {
    for (spelled, other) in [(left, right), (right, left)] {
        let Some(text) = spelled.as_str() else { continue };
        if let &Value::Bool(switch) = other {
            return Ok(text.eq_ignore_ascii_case(if switch { "true" } else { "false" }));
        }
        if other.as_number().is_some_and(|number| {
            text.parse().is_ok_and(|float| number.compare(Number::Float(float)) == Some(Ordering::Equal))
        }) {
            let remedy = "`|float` makes a number of text, and `|string` text of a number";
            return Err(Error::invalid(format!("the text {spelled:?} is compared with the number {other}. {remedy}")));
        }
    }
    Ok(left.equals(right, budget)? || time_order(left, right) == Some(Ordering::Equal))
}

fn is_in<'a>(item: &Value<'a>, container: &Value<'a>, budget: &Budget) -> Result<bool> {
    let Some(others) = container.as_list() else { return Comparison::In.holds(item, container, budget) };
    budget.steps(others.len())?;
    let mut refusal = None;
    for other in others {
        match equals(item, scalar(other), budget) {
            Ok(true) => return Ok(true),
            Ok(false) => {}
            // The list may still have it in its own spelling, as `[1, '1']` has.
            Err(error) => refusal = Some(error),
        }
    }
    refusal.map_or(Ok(false), Err)
}

fn by_item<'a>(left: &Value<'a>, operator: Arithmetic, right: &Value<'a>, budget: &Budget) -> Result<Value<'a>> {
    let apply = |left, right| by_item(left, operator, right, budget);
    match (left.as_list(), right.as_list()) {
        (None, None) => operator.apply(left, right, budget),
        (Some(own), None) => Value::try_list(own.iter().map(|own| apply(own, right))),
        (None, Some(other)) => Value::try_list(other.iter().map(|other| apply(left, other))),
        (Some(own), Some(other)) if own.len() != other.len() => Err(Error::invalid("its lists differ in length")),
        (Some(own), Some(other)) => Value::try_list(own.iter().zip(other).map(|(own, other)| apply(own, other))),
    }
}
