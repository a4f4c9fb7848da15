//! The methods of Python's strings, lists and dicts that change nothing. The sandbox refuses the others.

use super::filters::replace_in;
use super::sequences::joined;
use super::strings::{self, Side, is_cased, is_space};
use super::{Filter, borrowed, format, from_keys};
use crate::operators::find;
use crate::value::{byte_range, clamped};
use crate::{Arguments, Budget, Error, Result, Value};

#[derive(Clone, Copy)]
pub(crate) struct Method {
    pub code: Filter,
    /// A dict that lacks the method may have a macro under that key.
    pub is_of_dicts: bool,
}

pub(crate) fn method(name: &str) -> Option<Method> {
    let of_dicts = of_dicts(name).map(|code| Method { code, is_of_dicts: true });
    of_dicts.or_else(|| of_sequences(name).map(|code| Method { code, is_of_dicts: false }))
}

fn of_dicts(name: &str) -> Option<Filter> {
    Some(match name {
        "get" => get,
        "items" => |value, arguments, budget| arguments.bind([]).and(Value::list(value.to_dict()?.pairs(budget)?)),
        "keys" => |value, arguments, budget| halves(value, arguments, budget, |(key, _)| key),
        "values" => |value, arguments, budget| halves(value, arguments, budget, |(_, value)| value),
        "fromkeys" => from_keys,
        "copy" => copy,
        _ => return None,
    })
}

fn of_sequences(name: &str) -> Option<Filter> {
    /// One that takes no argument, and reads all of a string.
    macro_rules! of_text {
        ($function:expr) => {
            |value, arguments, budget| of_text(value, arguments, budget, $function)
        };
    }
    Some(match name {
        "count" => count,
        "index" => index,

        "strip" => |value, arguments, budget| strip(value, Side::Both, arguments, budget),
        "lstrip" => |value, arguments, budget| strip(value, Side::Left, arguments, budget),
        "rstrip" => |value, arguments, budget| strip(value, Side::Right, arguments, budget),
        "split" => |value, arguments, budget| split(value, Side::Left, arguments, budget),
        "rsplit" => |value, arguments, budget| split(value, Side::Right, arguments, budget),
        "splitlines" => split_lines,
        "partition" => |value, arguments, budget| partition(value, Side::Left, arguments, budget),
        "rpartition" => |value, arguments, budget| partition(value, Side::Right, arguments, budget),
        "startswith" => |value, arguments, budget| has_affix(value, Side::Left, arguments, budget),
        "endswith" => |value, arguments, budget| has_affix(value, Side::Right, arguments, budget),
        "removeprefix" => |value, arguments, _| without_affix(value, Side::Left, arguments),
        "removesuffix" => |value, arguments, _| without_affix(value, Side::Right, arguments),
        "find" => {
            |value, arguments, budget| Ok(search(value, Side::Left, arguments, budget)?.unwrap_or(Value::Int(-1)))
        }
        "rfind" => {
            |value, arguments, budget| Ok(search(value, Side::Right, arguments, budget)?.unwrap_or(Value::Int(-1)))
        }
        "rindex" => |value, arguments, budget| search(value, Side::Right, arguments, budget)?.ok_or_else(not_found),
        "replace" => replace,
        "join" => join,
        "format" => format::method,
        "center" => |value, arguments, budget| pad(value, Side::Both, arguments, budget),
        "ljust" => |value, arguments, budget| pad(value, Side::Right, arguments, budget),
        "rjust" => |value, arguments, budget| pad(value, Side::Left, arguments, budget),
        "zfill" => zero_fill,
        "expandtabs" => expand_tabs,

        "lower" => of_text!(str::to_lowercase),
        "upper" => of_text!(str::to_uppercase),
        "casefold" => of_text!(|text| String::from_iter(text.to_uppercase().chars().flat_map(char::to_lowercase))),
        "swapcase" => of_text!(strings::swap_case),
        "title" => of_text!(strings::title),
        "capitalize" => {
            |value, arguments, budget| value.to_str().and(borrowed::filter("capitalize", value, arguments, budget))
        }
        "islower" => of_text!(strings::is_lower),
        "isupper" => of_text!(strings::is_upper),
        "istitle" => of_text!(|text| text.chars().any(is_cased) && strings::title(text) == text),
        "isspace" => of_text!(|text| is_all(text, is_space)),
        "isdecimal" => of_text!(|text| is_all(text, |c| c.is_ascii_digit())),
        "isdigit" | "isnumeric" => of_text!(|text| is_all(text, char::is_numeric)),
        "isalpha" => of_text!(|text| is_all(text, char::is_alphabetic)),
        "isalnum" => of_text!(|text| is_all(text, char::is_alphanumeric)),
        "isascii" => of_text!(str::is_ascii),
        "isidentifier" => {
            of_text!(|text| is_all(text, |c| c.is_alphanumeric() || c == '_') && !text.starts_with(char::is_numeric))
        }
        "isprintable" => of_text!(|text| text.chars().all(|c| c == ' ' || !c.is_control() && !c.is_whitespace())),
        _ => return None,
    })
}

fn get<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [key, default] = arguments.bind(["key", "default"])?;
    let default = if arguments.values().count() < 2 { &Value::None } else { default };
    budget.visit(key)?;
    Ok(value.to_dict()?.get(key).unwrap_or(default).clone())
}

fn halves<'a>(
    value: &Value<'a>,
    arguments: &Arguments<'a>,
    budget: &Budget,
    half: fn((Value<'a>, Value<'a>)) -> Value<'a>,
) -> Result<Value<'a>> {
    arguments.bind([])?;
    let entries = value.to_dict()?.entries();
    budget.items(entries.len())?;
    Value::list(entries.iter().cloned().map(half).collect())
}

/// Nothing can change a value, so it is its own copy.
fn copy<'a>(value: &Value<'a>, arguments: &Arguments<'a>, _: &Budget) -> Result<Value<'a>> {
    arguments.bind([])?;
    if matches!(value, Value::List(_) | Value::Dict(_)) {
        Ok(value.clone())
    } else {
        Err(value.is_not("a list or a dict"))
    }
}

fn count<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [sought, start, end] = arguments.bind(["sub", "start", "end"])?;
    let Some(items) = value.as_list() else {
        budget.visit(value)?;
        return Ok(within(value.to_str()?, start, end)?.1.matches(sought.to_str()?).count().into());
    };
    budget.items(items.len())?;
    items.iter().try_fold(0, |count, item| Ok(count + usize::from(item.equals(sought, budget)?))).map(Value::from)
}

fn index<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let Some(items) = value.as_list() else {
        return search(value, Side::Left, arguments, budget)?.ok_or_else(not_found);
    };
    let [sought, start, end] = arguments.bind(["value", "start", "stop"])?;
    let bound =
        |given: &Value, default| given.optional_i64().map(|bound| bound.map_or(default, |at| clamped(at, items.len())));
    for (position, item) in items.iter().enumerate().take(bound(end, items.len())?).skip(bound(start, 0)?) {
        budget.items(1)?;
        if item.equals(sought, budget)? {
            return Ok(position.into());
        }
    }
    Err(Error::invalid("the item is not in the list"))
}

fn of_text<'a, T: Into<Value<'a>>>(
    value: &Value<'a>,
    arguments: &Arguments<'a>,
    budget: &Budget,
    function: impl Fn(&str) -> T,
) -> Result<Value<'a>> {
    arguments.bind([])?;
    budget.spell(value)?;
    Ok(function(value.to_str()?).into())
}

fn is_all(text: &str, holds: fn(char) -> bool) -> bool {
    !text.is_empty() && text.chars().all(holds)
}

fn strip<'a>(value: &Value<'a>, side: Side, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [characters] = arguments.bind(["chars"])?;
    Ok(value.substring(strings::strip(value.to_str()?, side, characters.optional_str()?, budget)?))
}

pub(super) fn split<'a>(
    value: &Value<'a>,
    from: Side,
    arguments: &Arguments<'a>,
    budget: &Budget,
) -> Result<Value<'a>> {
    let [separator, limit] = arguments.bind(["sep", "maxsplit"])?;
    let mut pieces = strings::split(value.to_str()?, separator.optional_str()?, limit.to_limit()?, from)?;
    let mut pieces = substrings(value, &mut pieces, budget)?;
    if from == Side::Right {
        pieces.reverse();
    }
    Value::list(pieces)
}

pub(super) fn split_lines<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [keeps_ends] = arguments.bind(["keepends"])?;
    Value::list(substrings(value, &mut strings::lines(value.to_str()?, keeps_ends.is_true()), budget)?)
}

fn substrings<'a>(
    value: &Value<'a>,
    pieces: &mut dyn Iterator<Item = &str>,
    budget: &Budget,
) -> Result<Vec<Value<'a>>> {
    budget.visit(value)?;
    pieces.map(|piece| budget.steps(1).map(|()| value.substring(piece))).collect()
}

fn partition<'a>(value: &Value<'a>, from: Side, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    budget.visit(value)?;
    let text = value.to_str()?;
    let separator = arguments.bind(["sep"])?[0].to_str()?;
    let parts = match if from == Side::Left { text.split_once(separator) } else { text.rsplit_once(separator) } {
        Some((before, after)) => [before, separator, after],
        None if from == Side::Left => [text, "", ""],
        None => ["", "", text],
    };
    Value::tuple(parts.map(|part| value.substring(part)).into())
}

fn has_affix<'a>(value: &Value<'a>, side: Side, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [affixes, start, end] = arguments.bind(["affix", "start", "end"])?;
    let (_, text) = within(value.to_str()?, start, end)?;
    budget.visit(affixes)?;
    for affix in affixes.as_list().unwrap_or(std::slice::from_ref(affixes)) {
        let affix = affix.to_str()?;
        if if side == Side::Left { text.starts_with(affix) } else { text.ends_with(affix) } {
            return Ok(true.into());
        }
    }
    Ok(false.into())
}

fn without_affix<'a>(value: &Value<'a>, side: Side, arguments: &Arguments<'a>) -> Result<Value<'a>> {
    let text = value.to_str()?;
    let affix = arguments.bind(["affix"])?[0].to_str()?;
    let rest = if side == Side::Left { text.strip_prefix(affix) } else { text.strip_suffix(affix) };
    Ok(value.substring(rest.unwrap_or(text)))
}

/// The text between an optional start and end, with its offset in bytes.
fn within<'t>(text: &'t str, start: &Value, end: &Value) -> Result<(usize, &'t str)> {
    let bytes = byte_range(text, start.optional_i64()?, end.optional_i64()?);
    Ok((bytes.start, &text[bytes]))
}

/// Python's positions count characters.
fn search<'a>(value: &Value<'a>, from: Side, arguments: &Arguments<'a>, budget: &Budget) -> Result<Option<Value<'a>>> {
    let [sought, start, end] = arguments.bind(["sub", "start", "end"])?;
    let text = value.to_str()?;
    let sought = sought.to_str()?;
    budget.visit(value)?;
    let (offset, stretch) = within(text, start, end)?;
    let found = if from == Side::Left { find(stretch, sought) } else { stretch.rfind(sought) };
    Ok(found.map(|at| text[..offset + at].chars().count().into()))
}

fn not_found() -> Error {
    Error::invalid("the substring is not found")
}

fn replace<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [old, new, _] = arguments.bind(["old", "new", "count"])?;
    require_strings(&[value, old, new])?;
    replace_in(value, arguments, budget)
}

fn join<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    require_strings(&[value])?;
    joined(arguments.bind(["iterable"])?[0], value, &Value::Undefined, budget)
}

/// A filter would take any value as its text, and a method does not.
fn require_strings(values: &[&Value]) -> Result<()> {
    values.iter().try_for_each(|value| value.to_str().map(drop))
}

fn pad<'a>(value: &Value<'a>, side: Side, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [width, fill] = arguments.bind(["width", "fillchar"])?;
    let fill =
        fill.optional_str()?.unwrap_or(" ").parse().map_err(|_| Error::invalid("the fill is not one character"))?;
    Ok(strings::pad(value.to_str()?, side, width.to_i64()?, fill, budget)?.into())
}

fn zero_fill<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [width] = arguments.bind(["width"])?;
    let text = value.to_str()?;
    let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
    let width = width.to_i64()?.saturating_sub(sign.len() as i64);
    Ok((sign.to_owned() + &strings::pad(digits, Side::Left, width, '0', budget)?).into())
}

fn expand_tabs<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [tab] = arguments.bind(["tabsize"])?;
    let tab = usize::try_from(tab.optional_i64()?.unwrap_or(8)).unwrap_or(0);
    let text = value.to_str()?;
    budget.new_bytes(text.matches('\t').count().saturating_mul(tab))?;
    Ok(strings::expand_tabs(text, tab).into())
}
