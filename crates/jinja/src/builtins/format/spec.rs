//! How one field is written: Python's format specification, such as `>8.2f`.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::{digits, repr};
use crate::builtins::markup::text_within;
use crate::builtins::strings::{Side, pad};
use crate::{Budget, Error, Number, Result, Value};

static SPEC: LazyLock<Regex> = LazyLock::new(|| {
    let layout = r"(?:(?<fill>.)?(?<align>[<>=^]))?(?<sign>[-+ ])?(?<alternate>#)?(?<zeros>0)?(?<width>[0-9]+)?";
    let digits = r"(?<separator>[,_])?(?:\.(?<precision>[0-9]+))?(?<kind>[a-zA-Z%])?";
    Regex::new(&format!("(?s)^{layout}{digits}$")).expect("the pattern is valid")
});

#[derive(Clone, Copy)]
pub(super) struct Spec {
    fill: Option<char>,
    align: Option<char>,
    sign: Option<char>,
    /// `#`: a base has its prefix, and a float keeps its point.
    pub is_alternate: bool,
    /// `0`: zeros fill the width, after a number's sign.
    has_zeros: bool,
    width: usize,
    /// What stands between groups of digits.
    separator: Option<char>,
    pub precision: Option<usize>,
    pub kind: Option<char>,
}

impl Spec {
    pub fn of_braces(text: &str) -> Result<Self> {
        let parts = SPEC.captures(text).ok_or_else(|| Error::invalid(format!("`{text:.80}` is no format")))?;
        let character = |name| parts.name(name).and_then(|part| part.as_str().chars().next());
        let number = |name| parts.name(name).map(|part| size(part.as_str()));
        Ok(Self {
            fill: character("fill"),
            align: character("align"),
            sign: character("sign"),
            is_alternate: character("alternate").is_some(),
            has_zeros: character("zeros").is_some(),
            width: number("width").unwrap_or(0),
            separator: character("separator"),
            precision: number("precision"),
            kind: character("kind"),
        })
    }

    /// `starred` gives a width or a precision that is written as `*`.
    pub fn of_percent(field: &Captures, mut starred: impl FnMut() -> Result<i64>) -> Result<Self> {
        let flags = &field["flags"];
        let mut number = |name| match field.name(name).map(|part| part.as_str()) {
            Some("*") => starred().map(Some),
            written => Ok(written.map(|digits| size(digits) as i64)),
        };
        let width = number("width")?.unwrap_or(0);
        let precision = number("precision")?;
        let is_left = flags.contains('-') || width < 0;
        Ok(Self {
            fill: None,
            align: is_left.then_some('<'),
            sign: ['+', ' '].into_iter().find(|&sign| flags.contains(sign)),
            is_alternate: flags.contains('#'),
            has_zeros: flags.contains('0') && !is_left,
            width: width.saturating_abs() as usize,
            separator: None,
            precision: precision.map(|precision| precision.max(0) as usize),
            kind: field.name("kind").and_then(|kind| kind.as_str().chars().next()),
        })
    }

    /// As `str.format` does.
    pub fn write(self, value: &Value, budget: &Budget) -> Result<String> {
        match (self.kind, value.as_number()) {
            (None | Some('s'), None) => self.write_text(&value.text(budget)?, '<', budget),
            (Some('c'), _) => self.write_text(&character(value)?, '>', budget),
            (None | Some('d' | 'n' | 'b' | 'o' | 'x' | 'X'), Some(Number::Int(integer))) => {
                self.write_number(integer < 0, &digits::of_integer(integer, self.kind), budget)
            }
            (None | Some('e' | 'E' | 'f' | 'F' | 'g' | 'G' | 'n' | '%'), Some(number)) => {
                let float = number.to_f64();
                let is_negative = float.is_sign_negative() && !float.is_nan();
                self.write_number(is_negative, &digits::of_float(float.abs(), self, budget)?, budget)
            }
            _ => Err(self.refusal(value)),
        }
    }

    /// As `%` does. Its text lies to the right, and its integers may have a least number of digits.
    pub fn write_for_percent(self, pattern: &Value, value: &Value, budget: &Budget) -> Result<String> {
        let for_text = Self { has_zeros: false, ..self };
        let (is_negative, digits) = match (self.kind, value.as_number()) {
            (Some('s'), _) => return for_text.write_text(&text_within(pattern, value, budget)?, '>', budget),
            (Some('r'), _) => {
                return for_text.write_text(&text_within(pattern, &repr(value, budget)?.into(), budget)?, '>', budget);
            }
            (Some('c'), _) => return Self { precision: None, ..for_text }.write_text(&character(value)?, '>', budget),
            (Some('e' | 'E' | 'f' | 'F' | 'g' | 'G'), _) => return self.write(value, budget),
            (Some('d' | 'i' | 'u' | 'o' | 'x' | 'X'), Some(Number::Int(integer))) => {
                (integer < 0, digits::of_integer(integer, self.kind))
            }
            (Some('d' | 'i' | 'u'), Some(Number::Float(float))) if float.is_finite() => {
                let whole = Self { kind: Some('f'), precision: Some(0), is_alternate: false, ..self };
                (float <= -1.0, digits::of_float(float.abs().trunc(), whole, budget)?)
            }
            _ => return Err(self.refusal(value)),
        };
        let digits = pad(&digits, Side::Left, self.precision.unwrap_or(0) as i64, '0', budget)?;
        self.write_number(is_negative, &digits, budget)
    }

    fn write_text(self, text: &str, usual_align: char, budget: &Budget) -> Result<String> {
        budget.new_bytes(text.len())?;
        let end = self.precision.and_then(|count| text.char_indices().nth(count)).map_or(text.len(), |(at, _)| at);
        self.aligned("", &text[..end], self.align.unwrap_or(usual_align), budget)
    }

    fn write_number(self, is_negative: bool, digits: &str, budget: &Budget) -> Result<String> {
        let sign = if is_negative { Some('-') } else { self.sign.filter(|&sign| sign != '-') };
        let base = self.kind.filter(|kind| matches!(kind, 'b' | 'o' | 'x' | 'X'));
        let mut prefix = String::from_iter(sign);
        if let (Some(base), true) = (base, self.is_alternate) {
            prefix.extend(['0', base]);
        }
        let align = self.align.unwrap_or(if self.has_zeros { '=' } else { '>' });
        let Some(separator) = self.separator else { return self.aligned(&prefix, digits, align, budget) };

        let whole_length = digits.find(|digit: char| base.is_none() && !digit.is_ascii_digit());
        let (whole, rest) = digits.split_at(whole_length.unwrap_or(digits.len()));
        // Zeros that fill the width are in groups too.
        let fills_with_zeros = align == '=' && self.fill() == '0' && !whole.is_empty();
        let least_length = if fills_with_zeros { self.width.saturating_sub(prefix.len() + rest.len()) } else { 0 };
        budget.items(least_length)?;
        let whole = digits::grouped(whole, separator, if base.is_some() { 4 } else { 3 }, least_length);
        self.aligned(&prefix, &(whole + rest), align, budget)
    }

    /// With `=`, the fill lies between the prefix and the text.
    fn aligned(self, prefix: &str, text: &str, align: char, budget: &Budget) -> Result<String> {
        let margin = self.width.saturating_sub(prefix.len() + text.chars().count());
        budget.new_bytes(margin.saturating_mul(self.fill().len_utf8()))?;
        let fill = |count| self.fill().to_string().repeat(count);
        Ok(match align {
            '<' => [prefix, text, &fill(margin)].concat(),
            '^' => [&fill(margin / 2), prefix, text, &fill(margin - margin / 2)].concat(),
            '=' => [prefix, &fill(margin), text].concat(),
            _ => [&fill(margin), prefix, text].concat(),
        })
    }

    fn fill(self) -> char {
        self.fill.unwrap_or(if self.has_zeros { '0' } else { ' ' })
    }

    fn refusal(self, value: &Value) -> Error {
        match self.kind {
            Some(kind) => Error::invalid(format!("the format `{kind}` cannot write this {}", value.kind())),
            None => Error::invalid("the format ends within a field"),
        }
    }
}

/// No digits are 0. Too many are more than any budget.
fn size(digits: &str) -> usize {
    if digits.is_empty() { 0 } else { digits.parse::<u32>().unwrap_or(u32::MAX) as usize }
}

/// A lone character, or that of a code.
fn character(value: &Value) -> Result<String> {
    if let Some(text) = value.as_str().filter(|text| text.chars().take(2).count() == 1) {
        return Ok(text.into());
    }
    let character = u32::try_from(value.to_i64()?).ok().and_then(char::from_u32);
    character.map(String::from).ok_or_else(|| Error::invalid(format!("no character has the code {value}")))
}
