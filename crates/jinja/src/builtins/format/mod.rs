//! Python's two ways to put values into a pattern: `pattern % values` and `pattern.format(…)`.

mod digits;
mod spec;

use std::sync::LazyLock;

use regex::{Captures, Regex};
use spec::Spec;

use super::markup::text_within;
use crate::{Arguments, Budget, Dict, Error, Result, Value};

static PERCENT_FIELD: LazyLock<Regex> = LazyLock::new(|| {
    let field = r"(?s)%(?:\((?<key>[^)]*)\))?(?<flags>[-+ #0]*)(?<width>\*|[0-9]+)?(?:\.(?<precision>\*|[0-9]*))?";
    Regex::new(&format!("{field}[hlL]?(?<kind>.)?")).expect("the pattern is valid")
});

/// A field, a doubled brace, or a stray one.
static BRACE_FIELD: LazyLock<Regex> = LazyLock::new(|| {
    let field = r"\{(?<name>[^{}!:]*)(?:!(?<conversion>[rs]))?(?::(?<spec>(?:[^{}]|\{[^{}]*\})*))?\}";
    Regex::new(&format!(r"\{{\{{|\}}\}}|{field}|[{{}}]")).expect("the pattern is valid")
});

/// `pattern % values`
pub(crate) fn percent<'a>(pattern: &Value<'a>, values: &Value<'a>, budget: &Budget) -> Result<Value<'a>> {
    let (positional, may_be_unused) = match values {
        Value::List(list) if list.is_tuple() => (&list.items[..], false),
        _ => (std::slice::from_ref(values), matches!(values, Value::Dict(_) | Value::List(_) | Value::Undefined)),
    };
    let mut positional = positional.iter();
    let text = replace_fields(&PERCENT_FIELD, &pattern.text(budget)?, budget, |field| {
        if &field[0] == "%%" {
            return Ok("%".into());
        }
        let mut next = || positional.next().ok_or_else(|| Error::invalid("the format has more fields than values"));
        let spec = Spec::of_percent(field, || next()?.to_i64())?;
        let value = match field.name("key") {
            Some(key) => values.to_dict()?.field(key.as_str()).ok_or_else(|| no_value(key.as_str()))?,
            None => next()?,
        };
        spec.write_for_percent(pattern, value, budget)
    })?;
    if positional.next().is_some() && !may_be_unused {
        return Err(Error::invalid("the format has fewer fields than values"));
    }
    Ok(pattern.substring(&text))
}

/// `pattern | format(…)`
pub(super) fn filter<'a>(pattern: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let values = match (&arguments.positional[..], &arguments.named[..]) {
        (positional, []) => Value::tuple(positional.into())?,
        ([], named) => Dict::new(named.into(), budget)?.into(),
        _ => return Err(Error::invalid("`format` takes its values by position or by name, and not both")),
    };
    percent(pattern, &values, budget)
}

/// `pattern.format(…)`
pub(super) fn method<'a>(pattern: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    Ok(Braces { pattern, arguments, unnamed_fields: 0, budget }.fill(pattern.to_str()?)?.into())
}

struct Braces<'c, 'a> {
    pattern: &'c Value<'a>,
    arguments: &'c Arguments<'a>,
    /// So far.
    unnamed_fields: usize,
    budget: &'c Budget,
}

impl<'a> Braces<'_, 'a> {
    fn fill(&mut self, pattern: &str) -> Result<String> {
        replace_fields(&BRACE_FIELD, pattern, self.budget, |field| match field.name("name") {
            Some(name) => self.write(name.as_str(), field),
            None if field[0].len() == 2 => Ok(field[0][1..].into()),
            None => Err(Error::invalid(format!("the format has a `{}` that belongs to no field", &field[0]))),
        })
    }

    fn write(&mut self, name: &str, field: &Captures) -> Result<String> {
        let value = self.value(name)?;
        let value = match field.name("conversion").map(|conversion| conversion.as_str()) {
            Some("r") => repr(&value, self.budget)?.into(),
            Some(_) => Value::copied_text(&value.text(self.budget)?),
            None => value,
        };
        // A spec may have fields of its own, as in `{:>{}}`.
        let spec = self.fill(field.name("spec").map_or("", |spec| spec.as_str()))?;
        let written = if spec.is_empty() { value } else { Spec::of_braces(&spec)?.write(&value, self.budget)?.into() };
        Ok(text_within(self.pattern, &written, self.budget)?.into())
    }

    /// That of a name such as `0`, `tool.name` or `parts[1]`.
    fn value(&mut self, name: &str) -> Result<Value<'a>> {
        let mut steps = name.split(['.', '[']).map(|step| step.strip_suffix(']').unwrap_or(step));
        let first = steps.next().unwrap_or_default();
        let Arguments { positional, named } = self.arguments;
        let argument = if first.is_empty() {
            self.unnamed_fields += 1;
            positional.get(self.unnamed_fields - 1)
        } else if let Ok(position) = first.parse::<usize>() {
            positional.get(position)
        } else {
            self.budget.items(named.len())?;
            named.iter().find(|(name, _)| name.is_text(first)).map(|(_, value)| value)
        };
        let argument = argument.ok_or_else(|| no_value(first))?;
        steps.try_fold(argument.clone(), |outer, step| match step.parse() {
            Ok(position) => outer.item(&Value::Int(position), self.budget),
            Err(_) => outer.attribute(step),
        })
    }
}

fn replace_fields(
    fields: &Regex,
    pattern: &str,
    budget: &Budget,
    mut write: impl FnMut(&Captures) -> Result<String>,
) -> Result<String> {
    /// Finding and reading a field takes about as long as this many steps.
    const FIELD_STEPS: usize = 16;
    budget.spell(&Value::Str(pattern))?;
    let mut text = String::new();
    let mut copied = 0;
    for field in fields.captures_iter(pattern) {
        let place = field.get_match().range();
        budget.steps(FIELD_STEPS + place.len())?;
        let written = write(&field)?;
        budget.new_bytes(written.len())?;
        text.extend([&pattern[copied..place.start], &written]);
        copied = place.end;
    }
    Ok(text + &pattern[copied..])
}

fn repr(value: &Value, budget: &Budget) -> Result<String> {
    budget.spell(value)?;
    Ok(format!("{value:?}"))
}

fn no_value(name: &str) -> Error {
    Error::invalid(format!("the format has no value for its field `{name}`"))
}
