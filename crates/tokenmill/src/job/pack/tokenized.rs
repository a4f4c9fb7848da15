//! Rows that have their ids already.

use serde_json::Value;
use tokenmill_data::{Fields, Layout, column_names, unpacked};
use tokenmill_record::{Fault, Rejection, Warning, Warnings, quoted};
use tokenmill_text::{IGNORE, Tokenizer, Tokens, TrainOn};

use super::rows::Texts;
use super::table::SEQ_LENGTHS;
use crate::input::Input;
use crate::job::encoding::Encoding;
use crate::options::Responses;
use crate::output::TokenOrigins;
use crate::{Error, Result};

/// `row` and `text` are among them, since they add nothing to the ids.
const USED_COLUMNS: [&str; 7] = ["input_ids", "attention_mask", "labels", SEQ_LENGTHS, "dropped", "row", "text"];
/// TRL's names for a mask that is 0 where a token is not learned.
const LEARNED_MASKS: [&str; 2] = ["completion_mask", "assistant_masks"];
const NO_RANKS: &str =
    "tokenized rows do not say which response is the best. Pack their source, or pass `--responses all`";

/// A column's numbers, for each of a row's responses.
type Lists = Vec<Vec<i32>>;

/// What is known of rows that have `input_ids`.
pub(super) struct Tokenized {
    /// The layout that they were all tokenized from, where `tokenize` has recorded it.
    pub layout: Option<Layout>,
    /// Whether some rows are known to have several responses, of which only the first is packed.
    pub takes_first_response: bool,
    /// Whether the rows get new labels, or are taken apart.
    pub are_reworked: bool,
    responses: Responses,
    learns_all: bool,
}

impl Tokenized {
    pub fn fits(input: &Input) -> bool {
        input.options.layout.is_none() && input.dataset.sample[0].contains_key("input_ids")
    }

    /// Another tokenizer's ids are refused.
    pub fn open(input: &mut Input, encoding: &Encoding, train_on: TrainOn, responses: Responses) -> Result<Self> {
        let origins = TokenOrigins::of(input)?;
        for (path, origin) in &origins.recorded {
            if origin.tokenizer_fingerprint.is_some_and(|theirs| theirs != encoding.tokenizer.fingerprint()) {
                return Err(Error::at(path, origin.mismatch()));
            }
        }
        let sample = &input.dataset.sample;
        input.notes.push("the rows have `input_ids`, so nothing was tokenized".into());
        if train_on == TrainOn::Last {
            input.notes.push("`--train-on last` had no effect, since ids do not show their turns".into());
        }
        input.notes.extend(note_on_unused_columns(sample));

        let layout = origins.layout();
        let most_responses = sample.iter().map(response_count).max().unwrap_or(0);
        let has_responses = most_responses > 0 || origins.layouts().flatten().any(Layout::has_responses);
        let takes_first_response = has_responses && responses == Responses::Best;
        // Ids carry no ranks, so only of a pair is the best response known.
        if takes_first_response && (layout == Some(Layout::Ranked) || most_responses > 2) {
            return Err(Error::Usage(NO_RANKS.into()));
        }

        let first = &sample[0];
        let has_masks_for_labels =
            LEARNED_MASKS.iter().any(|name| first.contains_key(*name)) && !first.contains_key("labels");
        let learns_all = train_on == TrainOn::All;
        let are_reworked = is_packed(first) || has_masks_for_labels || learns_all && layout != Some(Layout::Text);
        Ok(Self { layout, takes_first_response, are_reworked, responses, learns_all })
    }

    pub fn texts(&self, fields: &Fields, tokenizer: &Tokenizer, warnings: &mut Warnings) -> Result<Texts, Rejection> {
        let mut sequences = read(fields)?;
        if sequences.iter().flat_map(|text| &text.ids).max().is_some_and(|&highest| !tokenizer.has_id(highest)) {
            warnings.add(Warning::ForeignId);
        }
        let were_packed = is_packed(fields);
        if self.responses == Responses::Best && !were_packed && sequences.len() > 1 {
            if sequences.len() > 2 {
                return Err(Fault::new(NO_RANKS).within("input_ids").into());
            }
            if !self.takes_first_response {
                warnings.add(Warning::LatePair);
            }
            sequences.truncate(1);
        }
        // Without a recorded layout, only its labels can show that.
        let is_document = |text| self.layout.map_or_else(|| is_all_learned(text), |layout| layout == Layout::Text);
        let are_documents = sequences.iter().map(is_document).collect();
        if self.learns_all {
            sequences = sequences.into_iter().map(|text| Tokens::all_learned(text.ids)).collect();
        }
        Ok(Texts { sequences, are_documents, were_packed })
    }
}

/// 0 for a row whose ids are one list.
fn response_count(fields: &Fields) -> usize {
    match fields.get("input_ids").map(unpacked).as_deref() {
        Some(ids @ Value::Array(responses)) if ids[0].is_array() => responses.len(),
        _ => 0,
    }
}

fn is_packed(fields: &Fields) -> bool {
    fields.get(SEQ_LENGTHS).is_some_and(|lengths| unpacked(lengths).is_array())
}

/// No trainer learns a text's first token, so its label says nothing.
fn is_all_learned(text: &Tokens) -> bool {
    text.ids.len() == 1 || matches!(&text.learned[..], [run] if run.start <= 1 && run.end == text.ids.len())
}

fn note_on_unused_columns(sample: &[Fields]) -> Option<String> {
    let is_used = |name: &str| USED_COLUMNS.contains(&name) || LEARNED_MASKS.contains(&name);
    let unused = Vec::from_iter(column_names(sample).into_iter().filter(|name| !is_used(name)));
    (!unused.is_empty()).then(|| format!("the ids are packed without {}", quoted(unused)))
}

/// A row's texts, without their padding: one for each response, or for each sequence that was packed into it.
fn read(fields: &Fields) -> Result<Vec<Tokens>, Rejection> {
    if fields.get("dropped").and_then(Value::as_str).is_some_and(|reason| !reason.is_empty()) {
        return Err(Rejection::Dropped("dropped by an earlier stage"));
    }
    let ids = lists(fields, "input_ids")?.ok_or_else(|| Fault::new("it is missing").within("input_ids"))?;
    let labels = labels(fields, &ids)?;
    let masks = for_each_token(fields, "attention_mask", &ids)?;
    let mut texts = Vec::new();
    for (text, (ids, labels)) in ids.iter().zip(labels).enumerate() {
        let is_padding = |position: usize| masks.as_ref().is_some_and(|masks| masks[text][position] == 0);
        let positions = (0..ids.len()).filter(|&position| !is_padding(position));
        let mut labelled = positions.clone().map(|position| (ids[position], labels[position]));
        for length in sequence_lengths(fields, positions.count())? {
            texts.push(tokens(labelled.by_ref().take(length))?);
        }
    }
    Ok(texts)
}

/// As in TRL's `SFTTrainer`, masks count only where there are no labels.
fn labels(fields: &Fields, ids: &Lists) -> Result<Lists, Fault> {
    if let Some(labels) = for_each_token(fields, "labels", ids)? {
        return Ok(labels);
    }
    let mut labels = ids.clone();
    for name in LEARNED_MASKS {
        let masks = for_each_token(fields, name, ids)?.unwrap_or_default();
        for (label, &flag) in labels.iter_mut().flatten().zip(masks.iter().flatten()) {
            if flag == 0 {
                *label = IGNORE;
            }
        }
    }
    Ok(labels)
}

fn sequence_lengths(fields: &Fields, token_count: usize) -> Result<Vec<usize>, Fault> {
    if !is_packed(fields) {
        return Ok(vec![token_count]);
    }
    // A tensor of lengths is padded with zeros.
    let lengths = lists(fields, SEQ_LENGTHS)?.into_iter().flatten().flatten().filter(|&length| length > 0);
    let lengths = Vec::from_iter(lengths.map(|length| length as usize));
    if lengths.iter().sum::<usize>() != token_count {
        return Err(Fault::new(format!("they do not add up to the row's {token_count} tokens")).within(SEQ_LENGTHS));
    }
    Ok(lengths)
}

fn tokens(ids_and_labels: impl Iterator<Item = (i32, i32)>) -> Result<Tokens, Fault> {
    let mut tokens = Tokens::default();
    for (position, (id, label)) in ids_and_labels.enumerate() {
        if label == id {
            match tokens.learned.last_mut() {
                Some(run) if run.end == position => run.end += 1,
                _ => tokens.learned.push(position..position + 1),
            }
        } else if label != IGNORE {
            return Err(Fault::new("a label is neither its token nor -100. Are they shifted?").within("labels"));
        }
        let not_an_id = |_| Fault::new(format!("{id} is not a token id")).within("input_ids");
        tokens.ids.push(id.try_into().map_err(not_an_id)?);
    }
    Ok(tokens)
}

/// A column that has a number for each of the `ids`.
fn for_each_token(fields: &Fields, name: &str, ids: &Lists) -> Result<Option<Lists>, Fault> {
    match lists(fields, name)? {
        Some(lists) if !lists.iter().map(Vec::len).eq(ids.iter().map(Vec::len)) => {
            Err(Fault::new("its length is not that of `input_ids`").within(name))
        }
        lists => Ok(lists),
    }
}

/// A CSV file holds a list as JSON, and a null as an empty cell.
fn lists(fields: &Fields, name: &str) -> Result<Option<Lists>, Fault> {
    let Some(value) = fields.get(name).filter(|value| !value.is_null() && *value != "") else { return Ok(None) };
    let value = &*unpacked(value);
    let texts = match value {
        Value::Array(texts) if value[0].is_array() => texts,
        text => std::slice::from_ref(text),
    };
    let number = |item: &Value| i32::try_from(item.as_i64().or(item.as_bool().map(i64::from))?).ok();
    let lists: Option<Lists> = texts.iter().map(|text| text.as_array()?.iter().map(number).collect()).collect();
    lists.map(Some).ok_or_else(|| Fault::expected("a list of whole numbers", value).within(name))
}
