//! Python's `%` on strings, its floats beside `~`, and its `+` on lists.
//!
//! minijinja's operators cannot be replaced, so a template's code is given filters in their place. A filter binds more
//! tightly than any operator, so an operand within a product is left alone: that is a number.

use std::sync::LazyLock;

use minijinja::formatting::{FormatStyle, format};
use minijinja::value::{Tuple, ValueKind};
use minijinja::{Environment, Error, Value};
use regex::{Match, Regex};

use super::{invalid, text};

const REMAINDER: &str = "__tokenmill_remainder";
const LIST: &str = "__tokenmill_list";
const TEXT: &str = "__tokenmill_text";

static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?s)"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|\d[\d_]*(?:\.\d+)?(?:[eE][-+]?\d+)?|\w+|\S"#;
    Regex::new(pattern).expect("the pattern is valid")
});

pub(super) fn add_to(environment: &mut Environment) {
    environment.add_filter(REMAINDER, remainder);
    environment.add_filter(LIST, list);
    environment.add_filter(TEXT, |value: Value| text::unlike_minijinjas(&value).map_or(value, Value::from));
}

fn list(value: Value) -> Result<Value, Error> {
    let is_lazy_list = value.kind() == ValueKind::Iterable && value.len().is_some();
    Ok(if is_lazy_list { value.try_iter()?.collect() } else { value })
}

fn remainder(left: &Value, right: &Value) -> Result<Value, Error> {
    if let Some(pattern) = left.as_str() {
        let is_tuple = right.downcast_object_ref::<Tuple>().is_some();
        let arguments = if is_tuple { right.try_iter()?.collect() } else { vec![right.clone()] };
        return format(FormatStyle::Printf, pattern, &arguments).map(Value::from);
    }
    // The result has the sign of the divisor.
    if let (true, true, Some(left), Some(right)) =
        (left.is_integer(), right.is_integer(), left.as_i64(), right.as_i64())
    {
        let rest = left.checked_rem(right).ok_or_else(|| invalid("a remainder of a division by zero"))?;
        return Ok(if rest != 0 && (rest < 0) != (right < 0) { rest + right } else { rest }.into());
    }
    let [left, right] = [f64::try_from(left.clone())?, f64::try_from(right.clone())?];
    let rest = left % right;
    Ok(if rest != 0.0 && (rest < 0.0) != (right < 0.0) { rest + right } else { rest }.into())
}

/// The strings, numbers, names and signs in some code.
pub(in crate::template) fn tokens(code: &str) -> impl Iterator<Item = Match<'_>> {
    TOKEN.find_iter(code)
}

/// What follows `set`. minijinja's `list + [item]` only chains the two, so each later `list[-1]` would walk all of it.
pub(in crate::template) fn with_whole_list(assignment: &str) -> String {
    if !assignment.contains('+') {
        return assignment.into();
    }
    let tokens = Vec::from_iter(tokens(assignment).map(|token| token.as_str()));
    let appends = tokens.windows(2).any(|pair| pair == ["+", "["]);
    match assignment.split_once('=') {
        // A block's `set` has no value, but may have filters.
        Some((target, value)) if appends && !target.contains('|') => format!("{target}=({value})|{LIST} "),
        _ => assignment.into(),
    }
}

/// The code of one tag, without its delimiters.
pub(in crate::template) fn with_python_operators(code: &str) -> String {
    if !code.contains(['%', '~']) {
        return code.into();
    }
    let found: Vec<_> = tokens(code).collect();
    let tokens = Tokens(found.iter().map(|token| token.as_str()).collect());
    // What takes each token's place, and what follows that.
    let mut edited: Vec<(String, String)> = tokens.0.iter().map(|&token| (token.into(), String::new())).collect();
    for (at, &token) in tokens.0.iter().enumerate().skip(1) {
        match token {
            "%" if let Some(end) = tokens.lone_operand_after(at) => {
                let is_arithmetic =
                    tokens.0[at + 1].starts_with(|c: char| c.is_ascii_digit()) && !tokens.is_string(at - 1);
                if !is_arithmetic && !tokens.ends_product(at) {
                    edited[at].0 = format!("|{REMAINDER}(");
                    edited[end].1.push(')');
                }
            }
            "~" => {
                let left = (!tokens.ends_product(at)).then_some(at - 1);
                for end in [left, tokens.lone_operand_after(at)].into_iter().flatten() {
                    if !tokens.is_string(end) && !edited[end].1.ends_with(TEXT) {
                        edited[end].1 += &format!("|{TEXT}");
                    }
                }
            }
            _ => {}
        }
    }

    let mut rewritten = String::new();
    let mut copied = 0;
    for (token, (replacement, addition)) in found.iter().zip(&edited) {
        rewritten.extend([&code[copied..token.start()], replacement, addition]);
        copied = token.end();
    }
    rewritten + &code[copied..]
}

struct Tokens<'a>(Vec<&'a str>);

impl Tokens<'_> {
    fn get(&self, at: usize) -> &str {
        self.0.get(at).copied().unwrap_or_default()
    }

    fn is_string(&self, at: usize) -> bool {
        self.get(at).starts_with(['"', '\''])
    }

    fn is_atom(&self, at: usize) -> bool {
        self.is_string(at) || self.get(at).starts_with(|c: char| c.is_alphanumeric() || c == '_')
    }

    /// The last token of the operand after an operator, unless that goes on as a product or a test.
    fn lone_operand_after(&self, operator: usize) -> Option<usize> {
        let mut end = if self.is_atom(operator + 1) { operator + 1 } else { self.closing(operator + 1)? };
        loop {
            end = match self.get(end + 1) {
                "." | "|" if self.is_atom(end + 2) => end + 2,
                "(" | "[" => self.closing(end + 1)?,
                _ if self.is_string(end) && self.is_string(end + 1) => end + 1,
                "*" | "/" | "%" | "is" => return None,
                _ => return Some(end),
            };
        }
    }

    /// The bracket that closes the one at `opening`.
    fn closing(&self, opening: usize) -> Option<usize> {
        let mut depth = 0usize;
        for at in opening..self.0.len() {
            match self.0[at] {
                "(" | "[" | "{" => depth += 1,
                ")" | "]" | "}" if depth == 1 => return Some(at),
                ")" | "]" | "}" => depth = depth.checked_sub(1)?,
                _ if depth == 0 => return None,
                _ => {}
            }
        }
        None
    }

    /// Whether the operand before an operator is the last of a product or of a test.
    fn ends_product(&self, operator: usize) -> bool {
        let mut depth = 0usize;
        for at in (0..operator).rev() {
            match self.0[at] {
                ")" | "]" | "}" => depth += 1,
                "(" | "[" | "{" if depth == 0 => return false,
                "(" | "[" | "{" => depth -= 1,
                _ if depth > 0 => {}
                "*" | "/" | "%" | "is" => return true,
                "if" | "else" | "and" | "or" | "in" => return false,
                "." | "|" => {}
                "-" if at > 0 && ["*", "/", "%"].contains(&self.0[at - 1]) => {}
                _ if self.is_atom(at) => {}
                _ => return false,
            }
        }
        false
    }
}
