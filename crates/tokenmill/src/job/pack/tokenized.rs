//! Rows that have their ids already.

use std::path::Path;

use serde_json::Value;
use tokenmill_data::{Fields, Layout};
use tokenmill_record::{Fault, Rejection};
use tokenmill_text::{IGNORE, Tokens};

use crate::input::Input;
use crate::job::encoding::Encoding;
use crate::output::Meta;
use crate::{Error, Result};

/// The layout that rows were tokenized from, where `tokenize` has recorded it. Another tokenizer's ids are refused.
pub(super) fn layout(input: &Input, encoding: &Encoding) -> Result<Option<Layout>> {
    let mut layout = None;
    for path in input.options.data.iter().map(Path::new).filter(|path| path.exists()) {
        let Some(Meta { plan, .. }) = Meta::read(path)? else { continue };
        if plan.settings.tokenizer.is_some_and(|theirs| theirs != encoding.tokenizer.fingerprint()) {
            return Err(Error::at(
                path,
                format!("it was tokenized for {:?}. Pass that as `--model`", plan.model.tokenizer.unwrap_or_default()),
            ));
        }
        layout = plan.layout;
    }
    Ok(layout)
}

pub(super) fn has_responses(fields: &Fields) -> bool {
    fields.get("input_ids").is_some_and(|ids| ids[0].is_array())
}

/// Ids carry no ranks, so only of a pair is the best response known.
pub(super) fn require_best_first(layout: Option<Layout>, sample: &[Fields]) -> Result<()> {
    let has_more_than_two = |fields: &Fields| fields.get("input_ids").is_some_and(|ids| ids[2].is_array());
    if layout == Some(Layout::Ranked) || sample.iter().any(has_more_than_two) {
        let cause =
            "tokenized rows do not say which response is the best. Pack their source, or pass `--responses all`";
        return Err(Error::Usage(cause.into()));
    }
    Ok(())
}

/// The texts of a row that `tokenize` wrote, and whether they are documents, as far as their labels show.
pub(super) fn read(fields: &Fields) -> Result<(Vec<Tokens>, bool), Rejection> {
    let lists = |name: &str| -> Result<Option<Vec<Vec<i32>>>, Fault> {
        let Some(value) = fields.get(name).filter(|value| !value.is_null()) else { return Ok(None) };
        let numbers =
            |list: &Value| list.as_array()?.iter().map(|number| i32::try_from(number.as_i64()?).ok()).collect();
        let texts = if value[0].is_array() {
            value.as_array().map_or(&[][..], Vec::as_slice)
        } else {
            std::slice::from_ref(value)
        };
        let texts: Option<Vec<_>> = texts.iter().map(numbers).collect();
        texts.map(Some).ok_or_else(|| Fault::expected("a list of whole numbers", value).within(name))
    };
    if fields.get("dropped").is_some_and(Value::is_string) {
        return Err(Rejection::Dropped("dropped by an earlier stage"));
    }
    let ids = lists("input_ids")?.ok_or_else(|| Fault::new("it is missing").within("input_ids"))?;
    let [labels, masks] = ["labels", "attention_mask"].map(|name| match lists(name)? {
        Some(other) if !other.iter().map(Vec::len).eq(ids.iter().map(Vec::len)) => {
            Err(Fault::new("its length is not that of `input_ids`").within(name))
        }
        other => Ok(other),
    });
    let labels = labels?;
    let masks = masks?;
    let mut texts = vec![Tokens::default(); ids.len()];
    for (text, (tokens, ids)) in texts.iter_mut().zip(&ids).enumerate() {
        for (position, &id) in ids.iter().enumerate() {
            let is_padding = masks.as_ref().is_some_and(|masks| masks[text][position] == 0);
            if is_padding {
                continue;
            }
            match labels.as_ref().map_or(id, |labels| labels[text][position]) {
                IGNORE => {}
                label if label == id => match tokens.learned.last_mut() {
                    Some(run) if run.end == tokens.ids.len() => run.end += 1,
                    _ => tokens.learned.push(tokens.ids.len()..tokens.ids.len() + 1),
                },
                _ => {
                    return Err(Fault::new("a label is neither its token nor -100. Are they shifted?")
                        .within("labels")
                        .into());
                }
            }
            tokens
                .ids
                .push(id.try_into().map_err(|_| Fault::new(format!("{id} is not a token id")).within("input_ids"))?);
        }
    }
    let are_documents = texts.iter().all(|tokens| tokens.learned_count() == tokens.ids.len());
    Ok((texts, are_documents))
}
