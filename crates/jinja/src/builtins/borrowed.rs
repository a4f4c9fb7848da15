//! What templates seldom use is left to minijinja, on copies of the values.

use std::sync::LazyLock;

use minijinja::value::{Kwargs, Tuple, ValueKind};
use minijinja::{Environment, Value as Theirs};
use minijinja_contrib::filters as contrib;

use crate::{Arguments, Budget, Dict, MAX_STEPS, Number, Result, Value};

static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = Environment::new();
    environment.set_fuel(Some(MAX_STEPS as u64));
    environment.add_filter("striptags", contrib::striptags);
    environment.add_filter("filesizeformat", contrib::filesizeformat);
    environment
});

pub(super) fn filter<'a>(
    name: &str,
    value: &Value<'a>,
    arguments: &Arguments<'a>,
    budget: &Budget,
) -> Result<Value<'a>> {
    let mut copies = vec![lend(value, budget)?];
    copies.extend(lend_all(arguments, budget)?);
    take_back(&ENVIRONMENT.empty_state().apply_filter(name, &copies)?, budget)
}

fn lend_all(arguments: &Arguments, budget: &Budget) -> Result<Vec<Theirs>> {
    let mut copies = arguments.positional.iter().map(|value| lend(value, budget)).collect::<Result<Vec<_>>>()?;
    if !arguments.named.is_empty() {
        let named = arguments.named.iter().map(|(name, value)| Ok((name.to_str()?, lend(value, budget)?)));
        copies.push(named.collect::<Result<Kwargs>>()?.into());
    }
    Ok(copies)
}

fn lend(value: &Value, budget: &Budget) -> Result<Theirs> {
    budget.steps(1)?;
    budget.spell(value)?;
    Ok(copy(value))
}

fn copy(value: &Value) -> Theirs {
    match value {
        Value::Undefined => Theirs::UNDEFINED,
        Value::None => ().into(),
        &Value::Bool(flag) => flag.into(),
        &Value::Float(float) => float.into(),
        _ if let Some(Number::Int(integer)) = value.as_number() => integer.into(),
        Value::List(list) if list.is_tuple() => Tuple::from(Vec::from_iter(list.items.iter().map(copy))).into(),
        Value::List(list) => list.items.iter().map(copy).collect(),
        Value::Dict(dict) => Theirs::from_pairs(dict.entries().iter().map(|(key, value)| (copy(key), copy(value)))),
        _ => value.to_string().into(),
    }
}

fn take_back<'a>(value: &Theirs, budget: &Budget) -> Result<Value<'a>> {
    budget.steps(1)?;
    Ok(match value.kind() {
        _ if let Some(text) = value.as_str() => {
            budget.new_bytes(text.len())?;
            Value::copied_text(text)
        }
        ValueKind::Undefined => Value::Undefined,
        ValueKind::None => Value::None,
        ValueKind::Bool => value.is_true().into(),
        ValueKind::Number if value.is_integer() => i128::try_from(value.clone())?.into(),
        ValueKind::Number => Value::Float(value.clone().try_into()?),
        ValueKind::Map => {
            let entry = |key: Theirs| Ok((take_back(&key, budget)?, take_back(&value.get_item(&key)?, budget)?));
            Dict::new(value.try_iter()?.map(entry).collect::<Result<_>>()?, budget)?.into()
        }
        _ => {
            let items = value.try_iter()?.map(|item| take_back(&item, budget)).collect::<Result<_>>()?;
            if value.downcast_object_ref::<Tuple>().is_some() { Value::tuple(items)? } else { Value::list(items)? }
        }
    })
}
