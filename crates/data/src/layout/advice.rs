//! The flags to suggest for rows that cannot be read. A guess is offered only after it has read the first rows.

use std::collections::HashSet;

use serde_json::Value;
use tokenmill_record::{ASSISTANT, Record, SYSTEM, USER, quoted, shell_word};

use super::columns::at_path;
use super::detect::{Detector, is_id, text_bytes};
use super::messages::{is_bare_message, looks_like_messages};
use super::spellings::{PROMPTS, Precedence, SPELLINGS, is_layout_column};
use super::values::{is_among, is_blank, look_up, same_name, unpacked};
use super::{Layout, Mapping, Reader};
use crate::Fields;
use crate::fields::column_names;

/// How many objects deep, and in how many places, a conversation is looked for.
const MAX_DEPTH: usize = 3;
const MAX_PATHS: usize = 200;

// Words that hint at a name's meaning. They are too loose to act on without the user.
const ASKS: &[&str] = &[
    "q",
    "question",
    "ask",
    "prompt",
    "query",
    "instruction",
    "request",
    "input",
    "problem",
    "user",
    "human",
    "customer",
    "client",
    "caller",
    "patient",
    "student",
    "seeker",
];
const ANSWERS: &[&str] = &[
    "a",
    "answer",
    "reply",
    "response",
    "output",
    "completion",
    "solution",
    "assistant",
    "bot",
    "ai",
    "agent",
    "support",
    "supporter",
    "doctor",
    "teacher",
    "tutor",
];
const COLUMN_HINTS: &[(&str, &[&str])] = &[
    ("chosen", &["chosen", "good", "better", "best", "winner", "positive", "accepted", "preferred"]),
    ("rejected", &["rejected", "reject", "bad", "worse", "worst", "loser", "negative", "dispreferred"]),
    ("prompt", ASKS),
    ("response", ANSWERS),
    ("text", &["body", "content", "document", "doc", "article", "passage", "code", "sentence", "story"]),
];
const FIELD_HINTS: &[(&str, &[&str])] = &[
    ("role", &["role", "from", "speaker", "author", "sender", "who", "actor", "participant"]),
    ("content", &["content", "value", "text", "message", "msg", "utterance", "body", "says", "said", "line"]),
    (USER, ASKS),
    (ASSISTANT, ANSWERS),
];
const ROLE_HINTS: &[(&str, &[&str])] = &[(USER, ASKS), (ASSISTANT, ANSWERS), (SYSTEM, &["sys", "instructions"])];

/// The keys under which one object holds a whole dataset's rows.
const ROW_LISTS: &[&str] =
    &["data", "instances", "examples", "samples", "rows", "records", "items", "train", "validation", "test"];

type Assignments = Vec<(String, String)>;

/// A sentence on how to read the sample as one of `layouts`, mostly with flags.
pub(super) fn working_flags(sample: &[Fields], mapping: Mapping, layouts: &[Layout]) -> Option<String> {
    // They would read as documents, without their roles.
    if sample.iter().all(is_bare_message) {
        return Some("Each row is a single message. Put a conversation's messages in one row, as `messages`".into());
    }
    let places = places(sample);
    let mut conversations: Vec<_> = places.iter().filter_map(|place| conversation_guess(place, sample)).collect();
    // Of several, one may be the side that has lost.
    if conversations.len() > 1 {
        conversations.clear();
    }
    let objects = places.iter().filter(|place| place.value.is_object()).map(|place| nested_guess(place, sample));
    let names = column_names(sample);
    let is_free = |name: &&String| !is_layout_column(name) && !is_id(name) && !has_numbered_twin(name, &names);
    let flat = hinted(names.iter().copied().filter(is_free), COLUMN_HINTS);
    let guesses = objects.chain(conversations).chain([document_as_response(&flat), flat]);
    let mut flags =
        guesses.filter(|guess| !guess.is_empty()).filter_map(|guess| try_out(guess, sample, mapping, layouts));
    flags.next().map(|flags| format!("These flags would probably read it: `{flags}`"))
}

/// Of `response_1` and `response_2`, either may be the side that has lost.
fn has_numbered_twin(name: &str, names: &[&String]) -> bool {
    let stem = name.trim_end_matches(|character: char| character.is_ascii_digit());
    let is_number = |rest: &str| rest.parse::<u32>().is_ok();
    names.iter().any(|&other| other != name && other.strip_prefix(stem).is_some_and(is_number))
}

/// A reranker's `query` and `text` read as documents, which leaves the query out.
pub(super) fn note_on_unused_prompt(
    reader: &Reader,
    sample: &[Fields],
    mapping: Mapping,
    layouts: &[Layout],
) -> Option<String> {
    if reader.layout != Layout::Text || !mapping.columns.is_empty() || mapping.layout.is_some() {
        return None;
    }
    let holds_text = |name: &String| sample.iter().any(|row| row.get(name).is_some_and(Value::is_string));
    let is_prompt = |name: &String| is_among(PROMPTS, name) && holds_text(name);
    let prompt = reader.unused_in_order().into_iter().find(is_prompt)?;
    let document = &reader.uses.iter().find(|each| each.meaning.is_some())?.column;
    let flags = try_out(vec![("response".into(), document.clone())], sample, mapping, layouts)?;
    Some(format!("if `{document}` is the response to `{prompt}`, pass `{flags}`"))
}

/// pandas' `to_json` and a dict of lists hold a whole table in one object, which reads as a single row.
pub(super) fn refuse_columns_as_one_row(sample: &[Fields]) -> Result<(), String> {
    let [row] = sample else { return Ok(()) };
    let is_numbered = |fields: &Fields| !fields.is_empty() && fields.keys().all(|key| key.parse::<i64>().is_ok());
    let is_by_column = row.values().all(|value| value.as_object().is_some_and(is_numbered));
    let is_split = row.contains_key("data") && (row.contains_key("columns") || row.contains_key("schema"));
    let is_list_of_values =
        |value: &Value| value.as_array().is_some_and(|items| items.iter().all(|item| !item.is_object()));
    let is_dict_of_lists = row.keys().any(|key| is_layout_column(key)) && row.values().all(is_list_of_values);
    if !row.is_empty() && (is_by_column || is_numbered(row) || is_split || is_dict_of_lists) {
        return Err(
            "it is one object that holds a whole table, as pandas' `to_json` writes by default. Write one row \
                    on each line, with `to_json(path, orient=\"records\", lines=True)`"
                .into(),
        );
    }
    Ok(())
}

/// `{"data": [rows]}` reads as a single row. Its rows would pass for turns, or its `version` for the document.
pub(super) fn refuse_rows_as_one_row(sample: &[Fields]) -> Result<(), String> {
    let [row] = sample else { return Ok(()) };
    if row.keys().any(|key| is_layout_column(key)) {
        return Ok(());
    }
    let all_bytes: usize = row.values().map(text_bytes).sum();
    let holds_rows = |name: &&&str| {
        let Some(list) = row.get(**name) else { return false };
        let has_columns = list[0].as_object().is_some_and(|first| first.keys().any(|key| is_layout_column(key)));
        // A lone real row may have such a list too, but as a small part of its text.
        has_columns && !looks_like_messages(list) && 3 * text_bytes(list) > all_bytes
    };
    ROW_LISTS.iter().find(holds_rows).map_or(Ok(()), |name| Err(how_to_unwrap(name)))
}

/// For `{"data": [rows]}` whose rows have no column that a layout knows.
pub(super) fn unwrapping(sample: &[Fields]) -> Option<String> {
    let [row] = sample else { return None };
    let name = ROW_LISTS.iter().find(|name| row.get(**name).is_some_and(|list| list[0].is_object()))?;
    Some(format!("Perhaps {}", how_to_unwrap(name)))
}

fn how_to_unwrap(name: &str) -> String {
    format!("it is one object with its rows under `{name}`. Write one row on each line, as `jq -c '.{name}[]'` does")
}

/// A sentence for where no guess works. It leaves the choice of columns to the user.
pub(super) fn flags_to_fill_in(detector: &Detector, layouts: &[Layout]) -> String {
    let places = places(detector.sample);
    if let Some(place) = places.iter().find(|place| place.value[0].is_object()) {
        let mapping = shell_word(&format!("messages={}", place.path));
        if looks_like_messages(&place.value) {
            return format!("If `{}` holds the conversation, pass `--column {mapping}`", place.path);
        }
        let fields = quoted(column_names(&items(place, detector.sample)));
        return format!(
            "If `{path}` holds turns, name their fields, which are {fields}. A message for each turn takes \
             `--column {mapping} --column role=FIELD --column content=FIELD`, and a question with its answer \
             takes `--column user=FIELD --column assistant=FIELD` in place of the last two",
            path = place.path,
        );
    }
    let standard = SPELLINGS.iter().filter(|spelling| spelling.precedence == Precedence::Standard);
    let options = standard.filter(|spelling| layouts.contains(&spelling.layout)).map(|spelling| {
        let (present, missing): (Vec<_>, Vec<_>) =
            spelling.columns.iter().partition(|column| detector.renames.bind(column, detector.sample, false).is_some());
        let flags: Vec<_> = missing.iter().map(|column| format!("--column {}=YOURS", column.names[0])).collect();
        (present.len(), spelling.layout, flags.join(" "))
    });
    let mut options: Vec<_> = options.collect();
    let most_present = options.iter().map(|(present, ..)| *present).max();
    options.retain(|(present, ..)| Some(*present) == most_present);
    let mut seen = HashSet::new();
    let options = options.iter().filter(|(_, layout, flags)| !flags.is_empty() && seen.insert(layout.to_string()));
    let options: Vec<_> = options.map(|(_, layout, flags)| format!("`{flags}` for `{layout}`")).collect();
    if options.is_empty() {
        return "They have a layout's names, but other kinds of values than it takes".into();
    }
    format!("Map yours with {}", options.join(", or "))
}

/// A list or an object in the sample, with its path.
struct Place {
    path: String,
    value: Value,
}

fn places(sample: &[Fields]) -> Vec<Place> {
    fn visit(path: String, value: &Value, depth: usize, places: &mut Vec<Place>) {
        let value = unpacked(value);
        let is_structure = value.is_object() || value[0].is_object();
        if !is_structure || places.len() >= MAX_PATHS {
            return;
        }
        if places.iter().all(|place| place.path != path) {
            places.push(Place { path: path.clone(), value: value.as_ref().clone() });
        }
        if depth < MAX_DEPTH {
            for (key, inner) in value.as_object().into_iter().flatten() {
                visit(format!("{path}.{key}"), inner, depth + 1, places);
            }
        }
    }
    let mut places = Vec::new();
    for (key, value) in sample.iter().flatten() {
        visit(key.clone(), value, 1, &mut places);
    }
    places
}

/// The object at a place, or the objects in the list there, from every row.
fn items(place: &Place, sample: &[Fields]) -> Vec<Fields> {
    let mut items = Vec::new();
    for value in sample.iter().filter_map(|row| at_path(row, &place.path)) {
        match unpacked(&value).into_owned() {
            Value::Array(list) => items.extend(list.iter().filter_map(|item| item.as_object().cloned())),
            Value::Object(fields) => items.push(fields),
            _ => {}
        }
    }
    items
}

fn conversation_guess(place: &Place, sample: &[Fields]) -> Option<Assignments> {
    place.value.as_array()?;
    let mut guess = Assignments::new();
    if !is_layout_column(&place.path) {
        guess.push(("messages".into(), place.path.clone()));
    }
    if !looks_like_messages(&place.value) {
        let fields = hinted(column_names(&items(place, sample)), FIELD_HINTS);
        let has = |name: &str| fields.iter().any(|(ours, _)| ours == name);
        let wanted =
            [["role", "content"], [USER, ASSISTANT]].into_iter().find(|names| names.iter().all(|name| has(name)))?;
        guess.extend(fields.iter().filter(|(ours, theirs)| wanted.contains(&ours.as_str()) && ours != theirs).cloned());
    }
    Some(guess)
}

/// Beside a query, a passage is its response. As a document it would leave the query out.
fn document_as_response(guess: &Assignments) -> Assignments {
    if guess.iter().any(|(ours, _)| ours == "response") {
        return Assignments::new();
    }
    let renamed = |ours: &String| if ours == "text" { "response".into() } else { ours.clone() };
    guess.iter().map(|(ours, theirs)| (renamed(ours), theirs.clone())).collect()
}

/// An object whose own keys are a layout's columns.
fn nested_guess(place: &Place, sample: &[Fields]) -> Assignments {
    let items = items(place, sample);
    let known = column_names(&items).into_iter().filter(|key| is_layout_column(key));
    known.map(|key| (key.to_lowercase(), format!("{}.{key}", place.path))).collect()
}

/// Each meaning that exactly one of `names` hints at, with that name.
fn hinted<'a>(names: impl IntoIterator<Item = &'a String>, hints: &[(&'static str, &[&str])]) -> Assignments {
    let meaning_of = |name: &str| {
        let words: Vec<&str> = name.split(['_', '-', ' ']).collect();
        // In `answer_a`, the letter is no hint.
        let is_word =
            |hint: &&str| words.iter().any(|word| same_name(hint, word) && (words.len() == 1 || word.len() > 1));
        hints.iter().find(|(_, hints)| hints.iter().any(is_word)).map(|&(meaning, _)| meaning)
    };
    let found: Vec<_> = names.into_iter().filter_map(|name| Some((meaning_of(name)?, name))).collect();
    let is_alone = |meaning: &str| found.iter().filter(|(other, _)| *other == meaning).count() == 1;
    let alone = found.iter().filter(|(meaning, _)| is_alone(meaning));
    alone.map(|&(meaning, name)| (meaning.into(), name.clone())).collect()
}

/// The guess as flags, with the roles that it needs, if it then reads most of the sample.
fn try_out(guess: Assignments, sample: &[Fields], given: Mapping, layouts: &[Layout]) -> Option<String> {
    let columns = [given.columns, &guess].concat();
    let reader = Detector::new(sample, Mapping { columns: &columns, ..given }).choose(layouts).ok()?;
    let has_answer = |record: &Record| match record {
        Record::Chat(chat) => chat.messages().any(|message| message.role != USER && !message.is_system()),
        _ => true,
    };
    if 2 * reader.records(sample).filter(has_answer).count() <= sample.len() {
        return None;
    }
    let taken: Vec<_> = sample.iter().flat_map(|row| reader.column_uses(row.clone())).collect();
    let is_left_out = |theirs: &str| {
        let mut uses = taken.iter().filter(|each| each.column == theirs).peekable();
        uses.peek().is_some() && uses.all(|each| each.meaning.is_none())
    };
    // A guess that leaves out a part of what it has recognised has not understood the rows.
    if guess.iter().any(|(ours, theirs)| is_layout_column(ours) && is_left_out(theirs)) {
        return None;
    }

    let flag = |flag: &str, name: &str, value: &str| format!("--{flag} {}", shell_word(&format!("{name}={value}")));
    let mut flags: Vec<String> = guess.iter().map(|(ours, theirs)| flag("column", ours, theirs)).collect();
    for role in reader.unknown_roles(sample) {
        // Speakers are often called A and B.
        let meaning = if role.len() > 1 { look_up(ROLE_HINTS, &role) } else { None };
        flags.push(flag("role", &role, meaning.unwrap_or("ROLE")));
    }
    Some(flags.join(" "))
}

/// Most names count only where their column holds something.
pub(super) fn note_on_blank_columns(sample: &[Fields]) -> Option<String> {
    let is_always_blank = |name: &&String| sample.iter().filter_map(|row| row.get(*name)).all(is_blank);
    let blank = Vec::from_iter(column_names(sample).into_iter().filter(is_always_blank));
    (!blank.is_empty()).then(|| format!(", and its first rows have nothing in {}", quoted(blank)))
}
