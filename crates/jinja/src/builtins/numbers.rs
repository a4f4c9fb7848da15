//! The filters on numbers.

use crate::operators::negate;
use crate::{Arguments, Budget, Error, Number, Result, Value};

pub(super) fn abs<'a>(value: &Value<'a>, arguments: &Arguments<'a>, _: &Budget) -> Result<Value<'a>> {
    arguments.bind([])?;
    if value.to_f64()?.is_sign_negative() { negate(value) } else { negate(&negate(value)?) }
}

fn parsed(value: &Value) -> Option<f64> {
    match value.as_str() {
        Some(text) => text.trim().replace('_', "").parse().ok(),
        None => value.as_number().map(Number::to_f64),
    }
}

/// What is no number becomes the default.
pub(super) fn int<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [default, base] = arguments.bind(["default", "base"])?;
    if value.is_integer() {
        return Ok(value.clone());
    }
    let base = base.optional_i64()?.unwrap_or(10).clamp(2, 36) as u32;
    let prefix = match base {
        2 => "0b",
        8 => "0o",
        16 => "0x",
        _ => "",
    };
    budget.visit(value)?;
    let digits = value.as_str().unwrap_or_default().trim().to_lowercase();
    if let Ok(integer) = i128::from_str_radix(digits.strip_prefix(prefix).unwrap_or(&digits), base) {
        return Ok(integer.into());
    }
    let unsigned = digits.strip_prefix('-').unwrap_or(&digits);
    if base == 10 && unsigned.starts_with(|first| first != '0') && unsigned.bytes().all(|byte| byte.is_ascii_digit()) {
        return Ok(Value::BigInt(digits.into()));
    }
    match parsed(value).filter(|number| number.is_finite()) {
        Some(number) => whole_part(number, budget),
        None => Ok(given_or(default, Value::Int(0))),
    }
}

fn whole_part<'a>(number: f64, budget: &Budget) -> Result<Value<'a>> {
    if number.abs() < i128::MAX as f64 {
        return Ok((number as i128).into());
    }
    let digits = format!("{number:.0}");
    budget.steps(digits.len())?;
    Ok(Value::BigInt(digits.into()))
}

pub(super) fn float<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [default] = arguments.bind(["default"])?;
    budget.visit(value)?;
    Ok(parsed(value).map_or_else(|| given_or(default, Value::Float(0.0)), Value::Float))
}

fn given_or<'a>(given: &Value<'a>, default: Value<'a>) -> Value<'a> {
    if given.is_undefined() { default } else { given.clone() }
}

pub(super) fn round<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [precision, method] = arguments.bind(["precision", "method"])?;
    let precision = precision.optional_i64()?.unwrap_or(0).clamp(-300, 300) as i32;
    let number = value.to_f64()?;
    // Each digit is worked out.
    budget.steps(precision.unsigned_abs() as usize + number.abs().min(f64::MAX).log10() as usize)?;
    let scale = 10f64.powi(precision);
    let rounded = match method.optional_str()?.unwrap_or("common") {
        "ceil" => return Ok(Value::Float((number * scale).ceil() / scale)),
        "floor" => return Ok(Value::Float((number * scale).floor() / scale)),
        "common" if precision >= 0 && value.is_integer() => return Ok(value.clone()),
        // Like Python, formatting rounds the exact value, and a tie to the even digit.
        "common" if precision >= 0 => format!("{number:.0$}", precision as usize).parse().map_err(Error::invalid)?,
        "common" => (number * scale).round_ties_even() / scale,
        _ => return Err(Error::invalid("the method must be common, ceil or floor")),
    };
    Ok(if value.is_integer() { whole_part(rounded, budget)? } else { Value::Float(rounded) })
}
