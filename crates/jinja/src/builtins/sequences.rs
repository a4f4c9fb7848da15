//! The filters that go through items. Where Jinja2 gives a generator, these give a list.

use std::rc::Rc;

use super::markup::text_within;
use super::{Test, apply, filter, test};
use crate::operators::Arithmetic;
use crate::value::List;
use crate::{Arguments, Budget, Error, Result, Value};

/// Each may be `map` again, which takes the stack.
const MAX_MAP_ARGUMENTS: usize = 16;

pub(super) fn list<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    arguments.bind([])?;
    let list = value.iterate(budget)?;
    if list.is_tuple() { Value::list(value.all_items(budget)?.items.clone()) } else { Ok(Value::List(list)) }
}

pub(super) fn items<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    arguments.bind([])?;
    Value::list(if value.is_undefined() { Vec::new() } else { value.to_dict()?.pairs(budget)? })
}

/// The item at `index`, which is 0 or -1.
pub(super) fn end<'a>(value: &Value<'a>, index: i64, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    arguments.bind([])?;
    match value {
        Value::None => Err(value.is_not("a value that is iterable")),
        _ if value.as_str().is_some() => value.item(&Value::Int(index), budget),
        _ => Value::List(value.iterate(budget)?).item(&Value::Int(index), budget),
    }
}

pub(super) fn reverse<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    arguments.bind([])?;
    match value {
        Value::None => Err(value.is_not("a value that is iterable")),
        _ if let Some(text) = value.as_str() => Ok(value.substring(&String::from_iter(text.chars().rev()))),
        _ => Value::list(value.all_items(budget)?.items.iter().rev().cloned().collect()),
    }
}

pub(super) fn join<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [separator, attribute] = arguments.bind(["d", "attribute"])?;
    joined(value, &separator.unmarked(), attribute, budget)
}

pub(super) fn joined<'a>(
    value: &Value<'a>,
    separator: &Value<'a>,
    attribute: &Value<'a>,
    budget: &Budget,
) -> Result<Value<'a>> {
    let list = value.all_items(budget)?;
    let between = separator.text(budget)?;
    budget.new_bytes(between.len().saturating_mul(list.items.len()))?;
    let mut joined = String::new();
    for (index, item) in list.items.iter().enumerate() {
        let item = item.at_path(attribute, budget)?;
        let text = text_within(separator, &item, budget)?;
        budget.new_bytes(text.len())?;
        joined.extend([if index > 0 { &between } else { "" }, &text]);
    }
    Ok(separator.substring(&joined))
}

/// What is undefined is left out.
pub(super) fn sum<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [attribute, start] = arguments.bind(["attribute", "start"])?;
    let start = if start.is_absent() { Value::Int(0) } else { start.clone() };
    value.all_items(budget)?.items.iter().try_fold(start, |sum, item| match item.at_path(attribute, budget)? {
        Value::Undefined => Ok(sum),
        term => Arithmetic::Add.apply(&sum, &term, budget),
    })
}

/// For `map` and `select`, Jinja2 takes any false value for an empty one.
fn items_if_true<'a>(value: &Value<'a>, budget: &Budget) -> Result<Rc<List<'a>>> {
    if value.is_true() { value } else { &Value::None }.all_items(budget)
}

pub(super) fn map<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    if arguments.values().count() > MAX_MAP_ARGUMENTS {
        return Err(Error::invalid(format!("`map` is over the limit of {MAX_MAP_ARGUMENTS} arguments")));
    }
    let list = items_if_true(value, budget)?;
    if let Some(name) = arguments.positional.first() {
        let filter = filter(name.to_str()?)?;
        let arguments = arguments.after(1);
        return Value::try_list(list.items.iter().map(|item| apply(filter, item, &arguments, budget)));
    }
    let [attribute, default] = arguments.bind(["attribute", "default"])?;
    if attribute.is_absent() {
        return Err(Error::invalid("`map` takes a filter's name, or an `attribute`"));
    }
    Value::try_list(list.items.iter().map(|item| attribute_or(item, attribute, default, budget)))
}

pub(super) fn attribute_or<'a>(
    item: &Value<'a>,
    attribute: &Value<'a>,
    default: &Value<'a>,
    budget: &Budget,
) -> Result<Value<'a>> {
    let found = item.at_path(attribute, budget)?;
    Ok(if found.is_undefined() && !default.is_none() { default.clone() } else { found })
}

pub(super) fn select<'a, const KEEPS: bool>(
    value: &Value<'a>,
    arguments: &Arguments<'a>,
    budget: &Budget,
) -> Result<Value<'a>> {
    selected(value, &Value::Undefined, arguments, KEEPS, budget)
}

pub(super) fn select_by_attribute<'a, const KEEPS: bool>(
    value: &Value<'a>,
    arguments: &Arguments<'a>,
    budget: &Budget,
) -> Result<Value<'a>> {
    let attribute = arguments.positional.first().ok_or_else(|| Error::invalid("there is no attribute to select by"))?;
    selected(value, attribute, &arguments.after(1), KEEPS, budget)
}

/// `arguments` are a test's name and its own arguments, or none for an item's truth.
fn selected<'a>(
    value: &Value<'a>,
    attribute: &Value<'a>,
    arguments: &Arguments<'a>,
    wanted: bool,
    budget: &Budget,
) -> Result<Value<'a>> {
    let test = match arguments.positional.first() {
        Some(name) => test(name.to_str()?)?,
        None => Test::Plain(|value| value.is_true()),
    };
    let arguments = arguments.after(1);
    let mut kept = Vec::new();
    for item in &items_if_true(value, budget)?.items {
        if test.holds(&item.at_path(attribute, budget)?, &arguments, budget)? == wanted {
            kept.push(item.clone());
        }
    }
    Value::list(kept)
}

pub(super) fn batch<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [size, filler] = arguments.bind(["linecount", "fill_with"])?;
    let size = usize::try_from(size.to_i64()?).ok().filter(|&size| size > 0);
    let size = size.ok_or_else(|| Error::invalid("a batch must have at least one item"))?;
    Value::try_list(value.all_items(budget)?.items.chunks(size).map(|items| {
        let mut batch = items.to_vec();
        budget.steps(1)?;
        if arguments.values().count() > 1 && !filler.is_none() {
            budget.items(size)?;
            batch.resize(size, filler.clone());
        }
        Value::list(batch)
    }))
}
