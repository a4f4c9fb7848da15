//! A number's digits, without its sign.

use super::spec::Spec;
use crate::value::float_text;
use crate::{Budget, Error, Result};

/// No float has more decimals that are not zero.
const MAX_PRECISION: usize = 1074;
const USUAL_PRECISION: usize = 6;

pub(super) fn of_integer(integer: i128, kind: Option<char>) -> String {
    let size = integer.unsigned_abs();
    match kind {
        Some('b') => format!("{size:b}"),
        Some('o') => format!("{size:o}"),
        Some('x') => format!("{size:x}"),
        Some('X') => format!("{size:X}"),
        _ => size.to_string(),
    }
}

pub(super) fn of_float(size: f64, spec: Spec, budget: &Budget) -> Result<String> {
    let precision = spec.precision.unwrap_or(USUAL_PRECISION);
    if precision > MAX_PRECISION {
        return Err(Error::invalid(format!("a format is over the limit of {MAX_PRECISION} decimals")));
    }
    let size = if spec.kind == Some('%') { size * 100.0 } else { size };
    let mut digits = match spec.kind {
        _ if !size.is_finite() => float_text(size),
        Some('e' | 'E') => scientific(size, precision),
        Some('f' | 'F' | '%') => format!("{size:.precision$}"),
        None if spec.precision.is_none() => float_text(size),
        _ => general(size, precision.max(1), spec),
    };
    // Exact digits take long arithmetic.
    budget.steps(precision + digits.len())?;
    if spec.is_alternate && size.is_finite() && !digits.contains('.') {
        digits.insert(digits.find('e').unwrap_or(digits.len()), '.');
    }
    Ok(match spec.kind {
        Some('%') => digits + "%",
        Some('E' | 'F' | 'G') => digits.to_uppercase(),
        _ => digits,
    })
}

fn scientific(size: f64, decimals: usize) -> String {
    let (mantissa, exponent) = mantissa_and_exponent(size, decimals);
    format!("{mantissa}e{exponent:+03}")
}

fn mantissa_and_exponent(size: f64, decimals: usize) -> (String, i64) {
    let text = format!("{size:.decimals$e}");
    let (mantissa, exponent) = text.split_once('e').expect("the number is finite");
    (mantissa.into(), exponent.parse().expect("an exponent is an integer"))
}

/// `g` has an exponent only where that is shorter. A field with no kind is alike, but always looks like a float.
fn general(size: f64, significant: usize, spec: Spec) -> String {
    let trimmed = |digits: String| {
        let keeps_zeros = spec.is_alternate || !digits.contains('.');
        if keeps_zeros { digits } else { digits.trim_end_matches('0').trim_end_matches('.').into() }
    };
    let (mantissa, exponent) = mantissa_and_exponent(size, significant - 1);
    let decimals = significant as i64 - 1 - exponent;
    let least_decimals = i64::from(spec.kind.is_none());
    if exponent < -4 || decimals < least_decimals {
        return format!("{}e{exponent:+03}", trimmed(mantissa));
    }
    let digits = trimmed(format!("{size:.*}", decimals as usize));
    if spec.kind.is_none() && !digits.contains('.') { digits + ".0" } else { digits }
}

/// Puts `separator` between groups, counted from the right. Zeros lead until there are `least_length` characters.
pub(super) fn grouped(digits: &str, separator: char, group: usize, least_length: usize) -> String {
    let mut digits = digits.chars().rev().peekable();
    let mut reversed = String::new();
    while digits.peek().is_some() || reversed.len() < least_length {
        if reversed.len() % (group + 1) == group {
            reversed.push(separator);
        }
        reversed.push(digits.next().unwrap_or('0'));
    }
    reversed.chars().rev().collect()
}
