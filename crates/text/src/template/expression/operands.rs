//! What an operator may be given.
//!
//! minijinja puts any two values in an order, so a null would be below every number and a list above. Here, as in Python,
//! that is an error. And a row with one response has a list of one score, which stands for that score.

use std::cmp::Ordering;
use std::sync::LazyLock;

use minijinja::value::ValueKind;
use minijinja::{Environment, Error, Expression, Value, context};

use super::MISSING_VALUE_WORDS;
use super::times::{Time, is_year_or_month};
use crate::template::python::{Digits, invalid};

pub(super) const SCALAR: &str = "__tokenmill_scalar";
pub(super) const IS_IN: &str = "__tokenmill_is_in";
pub(super) const ORDER: &str = "__tokenmill_order";
pub(super) const TEXT_ORDER: &str = "__tokenmill_text_order";
pub(super) const EQUALS: &str = "__tokenmill_equals";
pub(super) const TRUTH: &str = "__tokenmill_truth";
pub(super) const BY_ITEM: &str = "__tokenmill_by_item";

/// Those that can go through lists item by item.
pub(super) const ARITHMETIC: [&str; 6] = ["+", "-", "*", "/", "//", "**"];

/// minijinja applies an operator only within an expression.
static OPERATIONS: LazyLock<Vec<(&str, Expression<'static, 'static>)>> = LazyLock::new(|| {
    static PLAIN: LazyLock<Environment<'static>> = LazyLock::new(Environment::empty);
    let compile = |sign| PLAIN.compile_expression_owned(format!("left {sign} right")).expect("it is an operator");
    ARITHMETIC.into_iter().chain(["in"]).map(|sign| (sign, compile(sign))).collect()
});

pub(super) fn add_to(environment: &mut Environment) {
    environment.add_filter(SCALAR, scalar);
    environment.add_filter(IS_IN, is_in);
    environment.add_filter(ORDER, order);
    environment.add_filter(TEXT_ORDER, text_order);
    environment.add_filter(EQUALS, equals);
    environment.add_filter(TRUTH, truth);
    environment.add_filter(BY_ITEM, by_item);
}

fn is_list(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable)
}

/// The number, switch or null in a list of one. Any other value stays as it is.
fn scalar(value: Value) -> Value {
    if is_list(&value)
        && value.len() == Some(1)
        && let Ok(item) = value.get_item_by_index(0).map(scalar)
        && matches!(item.kind(), ValueKind::Number | ValueKind::Bool | ValueKind::None)
    {
        return item;
    }
    value
}

/// -1, 0 or 1, for two numbers or two times.
fn order(left: Value, right: Value) -> Result<i8, Error> {
    match time_order(&left, &right) {
        Some(order) => Ok(order as i8),
        None => Ok(number(left)?.cmp(&number(right)?) as i8),
    }
}

fn time_order(left: &Value, right: &Value) -> Option<Ordering> {
    Some(Time::parse(left.as_str()?)?.compare(&Time::parse(right.as_str()?)?))
}

fn number(value: Value) -> Result<Value, Error> {
    if let Some(digits) = value.downcast_object_ref::<Digits>() {
        return Ok(digits.rounded().into());
    }
    let found = match value.kind() {
        ValueKind::Number | ValueKind::Bool => return Ok(value),
        ValueKind::Seq | ValueKind::Iterable => "a list. Take one of its values with `[0]`, `|min` or `|max`".into(),
        ValueKind::String => "text. `|float` makes a number of it".into(),
        other => other.to_string(),
    };
    Err(invalid(format!("`<` and `>` need a number, and found {found}")))
}

/// [`order`], beside a quoted string.
fn text_order(left: Value, right: Value) -> Result<i8, Error> {
    let (left, right) = (string(&left)?, string(&right)?);
    match (Time::parse(left), Time::parse(right)) {
        (Some(left), Some(right)) => Ok(left.compare(&right) as i8),
        (Some(_), None) if !is_year_or_month(right) => Err(not_a_time(right)),
        (None, Some(_)) if !is_year_or_month(left) => Err(not_a_time(left)),
        _ => Ok(left.cmp(right) as i8),
    }
}

fn string(value: &Value) -> Result<&str, Error> {
    let refusal = || invalid(format!("beside a quoted string, `<` and `>` need text, and found {}", value.kind()));
    value.as_str().ok_or_else(refusal)
}

fn not_a_time(text: &str) -> Error {
    invalid(format!("a time is compared with '{text:.80}', which is not spelled like '2024-03-01 12:00'"))
}

/// Any text but the empty one is true, so a condition would hold for every row of a column whose switches are text.
fn truth(value: Value) -> Result<Value, Error> {
    let Some(text) = value.as_str().map(str::trim) else { return Ok(value) };
    if text.eq_ignore_ascii_case("false") || text.parse() == Ok(0.0) || MISSING_VALUE_WORDS.contains(&text) {
        let remedy = "Compare it with a quoted string, as in `== 'True'` or `!= ''`";
        return Err(invalid(format!("the text {value:?} is taken for a condition, and would count as true. {remedy}")));
    }
    Ok(value)
}

/// Text equals the switch or the time that it spells. Beside the number that it spells it is refused, as it may be an id.
fn equals(left: Value, right: Value) -> Result<bool, Error> {
    for (spelled, other) in [(&left, &right), (&right, &left)] {
        let Some(text) = spelled.as_str() else { continue };
        if other.kind() == ValueKind::Bool {
            return Ok(text.eq_ignore_ascii_case(if other.is_true() { "true" } else { "false" }));
        }
        if other.is_number() && text.parse::<f64>().is_ok_and(|number| *other == Value::from(number)) {
            let remedy = "`|float` makes a number of text, and `|string` text of a number";
            return Err(invalid(format!("the text {spelled:?} is compared with the number {other}. {remedy}")));
        }
    }
    Ok(left == right || time_order(&left, &right) == Some(Ordering::Equal))
}

fn is_in(item: Value, container: Value) -> Result<bool, Error> {
    if !is_list(&container) {
        return Ok(apply("in", item, container)?.is_true());
    }
    let mut refusal = None;
    for other in container.try_iter()? {
        match equals(item.clone(), scalar(other)) {
            Ok(true) => return Ok(true),
            Ok(false) => {}
            // The list may still have it in its own spelling, as `[1, '1']` has.
            Err(error) => refusal = Some(error),
        }
    }
    refusal.map_or(Ok(false), Err)
}

fn by_item(left: Value, sign: &str, right: Value) -> Result<Value, Error> {
    let length = |value: &Value| if is_list(value) { value.len() } else { None };
    let count = match (length(&left), length(&right)) {
        (None, None) => return apply(sign, left, right),
        (Some(own), Some(other)) if own != other => return Err(invalid("its lists differ in length")),
        (Some(count), _) | (_, Some(count)) => count,
    };
    let item = |value: &Value, index| if is_list(value) { value.get_item_by_index(index) } else { Ok(value.clone()) };
    (0..count).map(|index| by_item(item(&left, index)?, sign, item(&right, index)?)).collect()
}

fn apply(sign: &str, left: Value, right: Value) -> Result<Value, Error> {
    let (_, operation) = OPERATIONS.iter().find(|(own, _)| *own == sign).expect("only those are rewritten");
    operation.eval(context! { left, right })
}
