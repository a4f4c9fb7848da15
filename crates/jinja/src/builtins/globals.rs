//! The functions that every template has.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use crate::value::{List, ListKind, Object, Passes};
use crate::{Arguments, Budget, Dict, Error, Result, Value};

/// That of Jinja2's sandbox.
const MAX_RANGE: usize = 100_000;
/// They are found by looking at each.
const MAX_ATTRIBUTES: usize = 256;
const STEPS_FOR_AN_OBJECT: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Global {
    Range,
    Dict,
    Namespace,
    Cycler,
    Joiner,
    RaiseException,
}

pub fn is_global(name: &str) -> bool {
    Global::named(name).is_some()
}

impl Global {
    pub(crate) fn named(name: &str) -> Option<Self> {
        Some(match name {
            "range" => Self::Range,
            "dict" => Self::Dict,
            "namespace" => Self::Namespace,
            "cycler" => Self::Cycler,
            "joiner" => Self::Joiner,
            "raise_exception" => Self::RaiseException,
            _ => return None,
        })
    }

    pub(crate) fn call<'a>(self, arguments: Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
        budget.steps(STEPS_FOR_AN_OBJECT)?;
        match self {
            Self::Range => {
                let range = range(&arguments)?;
                budget.items(range.count())?;
                Value::list((0..range.count()).map(|index| range.item(index)).collect())
            }
            Self::Dict => Ok(Dict::new(entries(arguments, budget)?, budget)?.into()),
            Self::Namespace => namespace(arguments, budget),
            Self::Cycler if arguments.positional.is_empty() => Err(Error::invalid("there is nothing to cycle through")),
            Self::Cycler => {
                let items = Rc::new(List::new(ListKind::Tuple, arguments.positional.into_vec())?);
                Ok(Object::Cycler { items, position: Cell::new(0) }.into())
            }
            Self::Joiner => {
                let separator = arguments.bind(["sep"])?[0].optional_str()?.unwrap_or(", ");
                budget.new_bytes(separator.len())?;
                Ok(Object::Joiner { separator: separator.into(), is_used: Cell::new(false) }.into())
            }
            Self::RaiseException => Err(Error::invalid(arguments.bind(["message"])?[0].text(budget)?)),
        }
    }
}

pub(crate) fn range<'a>(arguments: &Arguments) -> Result<Passes<'a>> {
    let [first, second, step] = arguments.bind(["start", "stop", "step"])?;
    let (start, stop) = match second.optional_i64()? {
        Some(stop) => (first.to_i64()?, stop),
        None => (0, first.to_i64()?),
    };
    let step = step.optional_i64()?.unwrap_or(1);
    if step == 0 {
        return Err(Error::invalid("a range's step is zero"));
    }
    let distance = if (start < stop) == (step > 0) { start.abs_diff(stop) } else { 0 };
    let count = distance.div_ceil(step.unsigned_abs()) as usize;
    if count > MAX_RANGE {
        return Err(Error::invalid(format!("a range is over the limit of {MAX_RANGE} numbers")));
    }
    Ok(Passes::Range { start, step, count })
}

fn namespace<'a>(arguments: Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let mut attributes = entries(arguments, budget)?;
    if attributes.len() > MAX_ATTRIBUTES {
        return Err(Error::invalid(format!("a namespace is over the limit of {MAX_ATTRIBUTES} attributes")));
    }
    budget.steps(attributes.len())?;
    // The first of a name is the one that is found, and the last is the one that counts.
    attributes.reverse();
    Ok(Object::Namespace(RefCell::new(attributes)).into())
}

/// What Python's `dict` makes of its arguments. Keys may repeat.
fn entries<'a>(arguments: Arguments<'a>, budget: &Budget) -> Result<Vec<(Value<'a>, Value<'a>)>> {
    let pair = |item: &Value<'a>| match item.as_list() {
        Some([key, value]) => Ok((key.clone(), value.clone())),
        _ => Err(item.is_not("a key with its value")),
    };
    let mut entries = match &arguments.positional[..] {
        [] => return Ok(arguments.named),
        [Value::Dict(dict)] => dict.entries().to_vec(),
        [pairs] => pairs.all_items(budget)?.items.iter().map(pair).collect::<Result<_>>()?,
        _ => return Err(Error::invalid("there are too many arguments")),
    };
    entries.extend(arguments.named);
    Ok(entries)
}

pub(crate) fn from_keys<'a>(_: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [keys, value] = arguments.bind(["iterable", "value"])?;
    let value = if value.is_undefined() { &Value::None } else { value };
    let entries = keys.all_items(budget)?.items.iter().map(|key| (key.clone(), value.clone())).collect();
    Ok(Dict::new(entries, budget)?.into())
}
