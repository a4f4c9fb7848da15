//! Every filter by its name, and those on text.

use super::strings::{self, Side};
use super::{Filter, borrowed, format, json, markup, methods, numbers, sequences, sorting};
use crate::operators::Arithmetic;
use crate::{Arguments, Budget, Error, Result, Value};

pub(crate) fn filter(name: &str) -> Result<Filter> {
    macro_rules! minijinjas {
        ($name:literal) => {
            |value, arguments, budget| borrowed::filter($name, value, arguments, budget)
        };
    }
    Ok(match name {
        "default" | "d" => default,
        "bool" => |value, arguments, _| arguments.bind([]).map(|_| value.is_true().into()),
        "attr" => |value, arguments, budget| value.item(arguments.bind(["name"])?[0], budget),
        "tojson" => json::to_json,

        "string" => string,
        "safe" => markup::safe,
        "e" | "escape" => markup::escape,
        "forceescape" => |value, arguments, budget| markup::escape(&value.unmarked(), arguments, budget),
        "trim" => trim,
        "lower" => |value, arguments, budget| in_case(value, str::to_lowercase, arguments, budget),
        "upper" => |value, arguments, budget| in_case(value, str::to_uppercase, arguments, budget),
        "replace" => |value, arguments, budget| replace_in(&value.unmarked(), arguments, budget),
        "center" => center,
        "truncate" => truncate,
        "wordcount" => word_count,
        "capitalize" => {
            |value, arguments, budget| Ok(value.marking(borrowed::filter("capitalize", value, arguments, budget)?))
        }
        "title" => minijinjas!("title"),
        "indent" => indent,
        "format" => format::filter,
        "lines" => methods::split_lines,
        "split" => |value, arguments, budget| methods::split(value, Side::Left, arguments, budget),
        "striptags" => minijinjas!("striptags"),
        "filesizeformat" => minijinjas!("filesizeformat"),
        "pprint" => minijinjas!("pprint"),

        "abs" => numbers::abs,
        "int" => numbers::int,
        "float" => numbers::float,
        "round" => numbers::round,

        "length" | "count" => |value, arguments, _| arguments.bind([]).and(value.length()).map(Value::from),
        "list" => sequences::list,
        "items" => sequences::items,
        "first" => |value, arguments, budget| sequences::end(&value.unmarked(), 0, arguments, budget),
        "last" => |value, arguments, budget| sequences::end(value, -1, arguments, budget),
        "reverse" => sequences::reverse,
        "join" => sequences::join,
        "sum" => sequences::sum,
        "map" => sequences::map,
        "select" => sequences::select::<true>,
        "reject" => sequences::select::<false>,
        "selectattr" => sequences::select_by_attribute::<true>,
        "rejectattr" => sequences::select_by_attribute::<false>,
        "batch" => sequences::batch,
        "slice" => minijinjas!("slice"),
        "chain" => minijinjas!("chain"),
        "zip" => minijinjas!("zip"),

        "sort" => sorting::sort,
        "dictsort" => sorting::sort_dict,
        "min" => sorting::min,
        "max" => sorting::max,
        "unique" => sorting::unique,
        "groupby" => sorting::group_by,
        _ => return Err(Error::invalid(format!("the filter `{name}` is unknown"))),
    })
}

/// The same within `{% autoescape true %}`.
pub(crate) fn autoescaping_filter(name: &str) -> Result<Filter> {
    match name {
        "join" => Ok(markup::join),
        "replace" => Ok(markup::replace),
        _ => filter(name),
    }
}

fn default<'a>(value: &Value<'a>, arguments: &Arguments<'a>, _: &Budget) -> Result<Value<'a>> {
    let [default, replaces_false] = arguments.bind(["default_value", "boolean"])?;
    let is_replaced = value.is_undefined() || replaces_false.is_true() && !value.is_true();
    Ok(match is_replaced {
        false => value.clone(),
        true if arguments.positional.is_empty() && default.is_undefined() => Value::Str(""),
        true => default.clone(),
    })
}

fn string<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    arguments.bind([])?;
    Ok(value.substring(&value.text(budget)?))
}

fn trim<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [characters] = arguments.bind(["chars"])?;
    Ok(value.substring(strings::strip(&value.text(budget)?, Side::Both, characters.optional_str()?, budget)?))
}

pub(super) fn replace_in<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [old, new, count] = arguments.bind(["old", "new", "count"])?;
    if arguments.values().count() < 2 {
        return Err(Error::invalid("`replace` takes the old text and the new"));
    }
    let new = markup::text_within(value, new, budget)?;
    let text = value.text(budget)?;
    let replaced = strings::replace(&text, &old.text(budget)?, &new, count.to_limit()?, budget)?;
    Ok(value.substring(&replaced))
}

fn in_case<'a>(
    value: &Value<'a>,
    convert: fn(&str) -> String,
    arguments: &Arguments<'a>,
    budget: &Budget,
) -> Result<Value<'a>> {
    arguments.bind([])?;
    budget.spell(value)?;
    Ok(value.substring(&convert(&value.text(budget)?)))
}

fn indent<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [width, has_first, has_blank] = arguments.bind(["width", "first", "blank"])?;
    let indentation = match width.as_str() {
        Some(text) => text.into(),
        None => strings::pad("", Side::Left, width.optional_i64()?.unwrap_or(4), ' ', budget)?,
    };
    budget.spell(value)?;
    // With one more line ending, a last line that is empty counts too.
    let text = value.text(budget)? + "\n";
    let mut indented = String::new();
    for (index, line) in strings::lines(&text, false).enumerate() {
        let is_indented = if index == 0 { has_first.is_true() } else { has_blank.is_true() || !line.is_empty() };
        budget.new_bytes(indentation.len())?;
        indented.extend([if index > 0 { "\n" } else { "" }, if is_indented { &indentation } else { "" }, line]);
    }
    Ok(value.substring(&indented))
}

fn center<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [width] = arguments.bind(["width"])?;
    let padded = strings::pad(&value.text(budget)?, Side::Both, width.optional_i64()?.unwrap_or(80), ' ', budget)?;
    Ok(value.marking(padded.into()))
}

fn truncate<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [length, cuts_words, end, leeway] = arguments.bind(["length", "killwords", "end", "leeway"])?;
    let size = |given: &Value, default| if given.is_absent() { Ok(default) } else { given.to_limit() };
    let length = size(length, 255)?;
    let end = if end.is_absent() { &Value::Str("...") } else { end };
    let room = length.saturating_sub(end.to_str()?.chars().count());
    let text = value.text(budget)?;
    if text.chars().count() <= length.saturating_add(size(leeway, 5)?) {
        return Ok(value.substring(&text));
    }
    let start: String = text.chars().take(room).collect();
    let whole_words = start.rsplit_once(' ').map_or(&*start, |(words, _)| words);
    let kept = value.substring(if cuts_words.is_true() { &start } else { whole_words });
    Arithmetic::Add.apply(&kept, end, budget)
}

fn word_count<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    arguments.bind([])?;
    budget.spell(value)?;
    let text = value.text(budget)?;
    Ok(text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty()).count().into())
}
