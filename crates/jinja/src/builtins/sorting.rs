//! The filters that put items in order. Unless they are told otherwise, they ignore the case of text.

use std::cmp::Ordering;

use super::sequences::attribute_or;
use crate::value::{List, ListKind};
use crate::{Arguments, Budget, Error, Result, Value};

struct Keyed<'a> {
    key: Value<'a>,
    position: usize,
}

pub(super) fn sort<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [is_reversed, keeps_case, attribute] = arguments.bind(["reverse", "case_sensitive", "attribute"])?;
    let items = &value.all_items(budget)?.items;
    let key = |item: &Value<'a>, path: &Value<'a>| Ok(folded(item.at_path(path, budget)?, keeps_case));
    let keys = items.iter().map(|item| match attribute.as_str() {
        Some(paths) if paths.contains(',') => {
            Value::try_list(paths.split(',').map(|path| key(item, &attribute.substring(path.trim()))))
        }
        _ => key(item, attribute),
    });
    Value::list(picked(items, &sorted(keys, is_reversed.is_true(), budget)?))
}

pub(super) fn sort_dict<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [keeps_case, by, is_reversed] = arguments.bind(["case_sensitive", "by", "reverse"])?;
    let is_by_value = match by.optional_str()? {
        None | Some("key") => false,
        Some("value") => true,
        Some(_) => return Err(Error::invalid("a dict is sorted by `key` or by `value`")),
    };
    let dict = value.to_dict()?;
    let keys =
        dict.entries().iter().map(|(key, value)| Ok(folded(if is_by_value { value } else { key }.clone(), keeps_case)));
    Value::list(picked(&dict.pairs(budget)?, &sorted(keys, is_reversed.is_true(), budget)?))
}

pub(super) fn min<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    extreme(value, Ordering::Less, arguments, budget)
}

pub(super) fn max<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    extreme(value, Ordering::Greater, arguments, budget)
}

/// Of equals, the first.
fn extreme<'a>(value: &Value<'a>, wanted: Ordering, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [keeps_case, attribute] = arguments.bind(["case_sensitive", "attribute"])?;
    let items = &value.all_items(budget)?.items;
    let mut best: Option<Keyed> = None;
    for (position, item) in items.iter().enumerate() {
        let key = folded(item.at_path(attribute, budget)?, keeps_case);
        budget.visit(&key)?;
        if best.as_ref().is_none_or(|best| key.order(&best.key) == wanted) {
            best = Some(Keyed { key, position });
        }
    }
    Ok(best.map(|best| items[best.position].clone()).unwrap_or_default())
}

pub(super) fn unique<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [keeps_case, attribute] = arguments.bind(["case_sensitive", "attribute"])?;
    let items = &value.all_items(budget)?.items;
    let keys = items.iter().map(|item| Ok(folded(item.at_path(attribute, budget)?, keeps_case)));
    let mut firsts = sorted(keys, false, budget)?;
    firsts.dedup_by(|later, earlier| later.key.order(&earlier.key).is_eq());
    firsts.sort_by_key(|first| first.position);
    Value::list(picked(items, &firsts))
}

pub(super) fn group_by<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [attribute, default, keeps_case] = arguments.bind(["attribute", "default", "case_sensitive"])?;
    let items = &value.all_items(budget)?.items;
    let grouper = |item: &Value<'a>| attribute_or(item, attribute, default, budget);
    let keyed = sorted(items.iter().map(|item| Ok(folded(grouper(item)?, keeps_case))), false, budget)?;
    Value::try_list(keyed.chunk_by(|one, other| one.key.order(&other.key).is_eq()).map(|group| {
        let members = picked(items, group);
        budget.steps(3)?;
        Ok(List::new(ListKind::Group, vec![grouper(&members[0])?, Value::list(members)?])?.into())
    }))
}

fn folded<'a>(key: Value<'a>, keeps_case: &Value) -> Value<'a> {
    let may_change = |text: &str| text.bytes().any(|byte| byte.is_ascii_uppercase() || !byte.is_ascii());
    match key.as_str() {
        Some(text) if !keeps_case.is_true() && may_change(text) => text.to_lowercase().into(),
        _ => key,
    }
}

/// Equals keep their order, also in reverse.
fn sorted<'a>(
    keys: impl ExactSizeIterator<Item = Result<Value<'a>>>,
    is_reversed: bool,
    budget: &Budget,
) -> Result<Vec<Keyed<'a>>> {
    budget.items(keys.len() * keys.len().max(1).ilog2() as usize / 4)?;
    let mut keyed = Vec::with_capacity(keys.len());
    for (position, key) in keys.enumerate() {
        let key = key?;
        budget.spell(&key)?;
        keyed.push(Keyed { key, position });
    }
    keyed.sort_by(|one, other| if is_reversed { other.key.order(&one.key) } else { one.key.order(&other.key) });
    Ok(keyed)
}

fn picked<'a>(items: &[Value<'a>], keyed: &[Keyed]) -> Vec<Value<'a>> {
    keyed.iter().map(|keyed| items[keyed.position].clone()).collect()
}
