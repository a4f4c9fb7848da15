//! Text that is safe for HTML, as MarkupSafe has it, and the filters that differ within `{% autoescape true %}`.

use std::borrow::Cow;

use super::filters::replace_in;
use super::sequences;
use crate::{Arguments, Budget, Result, Value};

pub(crate) fn safe<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    arguments.bind([])?;
    Ok(Value::Markup(value.text(budget)?.into()))
}

pub(crate) fn escape<'a>(value: &Value<'a>, _: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    to_markup(value, budget)
}

fn to_markup<'a>(value: &Value, budget: &Budget) -> Result<Value<'a>> {
    Ok(Value::Markup(escaped(value, budget)?.into()))
}

/// A value's text for HTML. Markup is that already.
pub(crate) fn escaped(value: &Value, budget: &Budget) -> Result<String> {
    const ENTITIES: [(&str, &str); 5] = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\"", "&#34;"), ("'", "&#39;")];
    let text = value.text(budget)?;
    if value.is_markup() {
        return Ok(text.into());
    }
    budget.spell(&Value::Str(&text))?;
    Ok(ENTITIES.into_iter().fold(text.into(), |text, (character, entity)| text.replace(character, entity)))
}

/// A value's text as it goes into `host`, which escapes it if it is markup.
pub(super) fn text_within<'v>(host: &Value, value: &'v Value, budget: &Budget) -> Result<Cow<'v, str>> {
    if host.is_markup() { escaped(value, budget).map(Cow::Owned) } else { value.text(budget) }
}

/// One part that is markup makes the whole so. `~` does the same.
pub(crate) fn join<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let [separator, attribute] = arguments.bind(["d", "attribute"])?;
    let list = value.all_items(budget)?;
    let parts = list.items.iter().map(|item| item.at_path(attribute, budget)).collect::<Result<Vec<_>>>()?;
    let has_markup = parts.iter().any(Value::is_markup);
    let separator = if has_markup { to_markup(separator, budget)? } else { separator.clone() };
    sequences::joined(&Value::list(parts)?, &separator, &Value::Undefined, budget)
}

pub(super) fn replace<'a>(value: &Value<'a>, arguments: &Arguments<'a>, budget: &Budget) -> Result<Value<'a>> {
    let has_markup = arguments.values().any(Value::is_markup);
    let host = if has_markup { to_markup(value, budget)? } else { value.clone() };
    replace_in(&host, arguments, budget)
}
