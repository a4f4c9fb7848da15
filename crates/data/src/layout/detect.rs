//! Choosing the spelling that a dataset's columns fit.

use std::collections::{BTreeSet, HashSet};

use serde_json::Value;
use tokenmill_record::{KNOWN_ROLES, Record, Warnings, json, quoted, shell_word};

use super::columns::{Bound, Renames, at_path};
use super::messages::{Dialect, MESSAGE_FIELDS, looks_like_messages, unknown_fields};
use super::spellings::{
    self, AMBIGUOUS, LABEL, Precedence, SCORES, SPELLINGS, Shape, Spelling, is_layout_column, media_tag, standard_names,
};
use super::values::{is_among, is_blank, is_text, unpacked};
use super::{Layout, Mapping, Reader, advice};
use crate::fields::column_names;
use crate::{Error, Fields, Result, as_number};

/// A spelling whose columns are all there.
#[derive(Clone)]
struct Fit {
    spelling: &'static Spelling,
    columns: Vec<Bound>,
}

/// Why no layout was chosen.
pub(super) enum Miss {
    NoneFits,
    Clash(Vec<Layout>),
}

/// A dataset's first rows, and what the user has said about them.
pub(super) struct Detector<'a> {
    pub sample: &'a [Fields],
    pub renames: Renames,
    dialect: Dialect,
    is_csv: bool,
}

impl Reader {
    /// `sample` is the first rows of the source `name`, and `accepted` the layouts that the job can use.
    pub fn detect(name: &str, sample: &[Fields], mapping: Mapping, accepted: &[Layout]) -> Result<Self> {
        let found = quoted(column_names(sample));
        let refuse = |cause: String| Error::input(name, format!("{cause}. Found: {found}"));
        check_names(mapping, accepted)?;
        let detector = Detector::new(sample, mapping);
        for (ours, theirs) in &detector.renames.0 {
            if !theirs.is_empty() && !sample.iter().any(|row| at_path(row, theirs).is_some()) {
                return Err(refuse(format!("`--column {ours}={theirs}`: there is no such column")));
            }
        }

        if mapping.columns.is_empty() && mapping.layout.is_none() {
            advice::refuse_rows_as_one_row(sample).map_err(refuse)?;
        }

        let layouts = mapping.layout.as_ref().map_or(accepted, std::slice::from_ref);
        match detector.choose(layouts) {
            Ok(mut reader) => {
                reader.survey(sample);
                reader.notes.extend(advice::note_on_unused_prompt(&reader, sample, mapping, layouts));
                if !reader.reads_any(sample) {
                    advice::refuse_columns_as_one_row(sample).map_err(refuse)?;
                    reader.advice = advice::working_flags(sample, mapping, layouts);
                }
                Ok(reader)
            }
            Err(Miss::Clash(layouts)) => {
                Err(refuse(format!("its columns fit the layouts {}. Choose with `--layout`", quoted(layouts))))
            }
            Err(Miss::NoneFits) => match detector.choose(&Layout::ALL) {
                Ok(Self { layout, .. }) if mapping.layout.is_none() && layout != Layout::Text => Err(refuse(format!(
                    "its layout is `{layout}`, and this job takes {}. `--column chosen=YOURS` maps a column",
                    quoted(accepted)
                ))),
                _ => {
                    advice::refuse_columns_as_one_row(sample).map_err(refuse)?;
                    let advice = advice::working_flags(sample, mapping, layouts).or_else(|| advice::unwrapping(sample));
                    let advice = advice.unwrap_or_else(|| advice::flags_to_fill_in(&detector, layouts));
                    let blank = advice::note_on_blank_columns(sample).unwrap_or_default();
                    Err(refuse(format!("no layout fits its columns{blank}. {advice}")))
                }
            },
        }
    }

    /// The records of those of `rows` that have one.
    pub fn records(&self, rows: &[Fields]) -> impl Iterator<Item = Record> {
        rows.iter().filter_map(|row| self.read(row.clone(), &mut Warnings::default()).ok())
    }

    pub fn reads_any(&self, rows: &[Fields]) -> bool {
        self.records(rows).next().is_some()
    }

    /// The roles in `rows` that mean nothing to us, in the order in which they first speak.
    pub(super) fn unknown_roles(&self, rows: &[Fields]) -> Vec<String> {
        let mut seen = HashSet::new();
        let mut unknown = Vec::new();
        for record in self.records(rows) {
            let Record::Chat(chat) = record else { continue };
            for message in chat.messages() {
                if !KNOWN_ROLES.contains(&message.role.as_str()) && seen.insert(message.role.clone()) {
                    unknown.push(message.role.clone());
                }
            }
        }
        unknown
    }

    fn unknown_message_fields(&self, rows: &[Fields]) -> BTreeSet<String> {
        let mut fields = BTreeSet::new();
        for record in self.records(rows) {
            if let Record::Chat(chat) = record {
                fields.extend(chat.messages().flat_map(unknown_fields).cloned());
            }
        }
        fields
    }

    /// Finds what becomes of each column of the sample, and notes what the user might not expect.
    fn survey(&mut self, sample: &[Fields]) {
        let uses: Vec<_> = sample.iter().flat_map(|row| self.column_uses(row.clone())).collect();
        let used: HashSet<&String> =
            uses.iter().filter(|each| each.meaning.is_some()).map(|each| &each.column).collect();
        let mut seen = HashSet::new();
        for each in &uses {
            if (each.meaning.is_some() || !used.contains(&each.column)) && seen.insert(&each.column) {
                self.uses.push(each.clone());
            }
        }

        let is_chat = |record| matches!(record, Record::Chat(_));
        if self.layout == Layout::Completion && self.reads_any(sample) && self.records(sample).all(is_chat) {
            self.text_layout = Layout::Chat;
        }

        let unused = self.unused_in_order();
        self.unused_columns = unused.iter().cloned().collect();
        if !unused.is_empty() {
            self.notes.push(format!("the layout does not use {}", quoted(&unused)));
        }
        self.notes.extend(self.note_on_rival_scores());
        self.notes.extend(self.renames.note_on_repeat());
        let is_zero_or_one = |value: Option<&Value>| matches!(value.and_then(as_number), Some(0.0 | 1.0));
        if self.takes_label()
            && !self.renames.is_waived(LABEL.names[0])
            && let Some(name) = unused.iter().find(|name| is_among(LABEL.names, name))
            && sample.iter().all(|row| is_zero_or_one(row.get(name)))
        {
            self.notes.push(format!(
                "`{name}` holds 0 and 1, which may be classes. If 0 marks a bad answer, pass `--column {}`",
                shell_word(&format!("label={name}"))
            ));
        }
        let fields = self.unknown_message_fields(sample);
        if !fields.is_empty() {
            self.notes
                .push(format!("messages also have {}, which count only if the template reads them", quoted(fields)));
        }
        let roles = self.unknown_roles(sample);
        if let Some(first) = roles.first() {
            self.notes.push(format!(
                "these roles are unknown, and are left as they are: {}. `--role {}` maps one to {}",
                quoted(&roles),
                shell_word(&format!("{first}=ROLE")),
                quoted(KNOWN_ROLES)
            ));
        }
    }

    /// The columns that none of the first rows has used.
    pub fn unused_in_order(&self) -> Vec<String> {
        self.uses.iter().filter(|each| each.meaning.is_none()).map(|each| each.column.clone()).collect()
    }

    /// A model's `scores` may have come to lie beside a dataset's own `ratings`.
    fn note_on_rival_scores(&self) -> Option<String> {
        if self.renames.is_mapped(SCORES.names[0]) {
            return None;
        }
        let of_scores = self.uses.iter().filter(|each| is_among(SCORES.names, &each.column));
        let read = &of_scores.clone().find(|each| each.meaning.is_some())?.column;
        let other = &of_scores.clone().find(|each| each.meaning.is_none())?.column;
        let flag = shell_word(&format!("scores={other}"));
        Some(format!("the responses' ranks come from `{read}`. To go by `{other}`, pass `--column {flag}`"))
    }
}

fn check_names(mapping: Mapping, accepted: &[Layout]) -> Result<()> {
    for (ours, theirs) in mapping.columns {
        if !is_layout_column(ours) && !is_message_field(ours) {
            let names = quoted(BTreeSet::from_iter(standard_names().chain(MESSAGE_FIELDS)));
            return Err(Error::Usage(format!(
                "`--column {ours}={theirs}`: the name before `=` must be a layout's own, such as {names}"
            )));
        }
    }
    if let Some((theirs, ours)) = mapping.roles.iter().find(|(_, ours)| ours.is_empty() || ours == "ROLE") {
        return Err(Error::Usage(format!(
            "`--role {theirs}={ours}`: name a role after `=`, such as {}",
            quoted(KNOWN_ROLES)
        )));
    }
    match mapping.layout {
        Some(layout) if !accepted.contains(&layout) => {
            Err(Error::Usage(format!("this job takes the layouts {}, and not `{layout}`", quoted(accepted))))
        }
        _ => Ok(()),
    }
}

fn is_message_field(name: &str) -> bool {
    MESSAGE_FIELDS.iter().any(|field| field.eq_ignore_ascii_case(name))
}

impl<'a> Detector<'a> {
    pub fn new(sample: &'a [Fields], mapping: Mapping) -> Self {
        let (fields, columns): (Vec<_>, _) =
            mapping.columns.iter().cloned().partition(|(ours, _)| is_message_field(ours));
        Self {
            sample,
            renames: Renames(columns),
            dialect: Dialect::new(&fields, mapping.roles),
            is_csv: mapping.is_csv,
        }
    }

    pub fn choose(&self, layouts: &[Layout]) -> Result<Reader, Miss> {
        let spellings = SPELLINGS.iter().filter(|spelling| layouts.contains(&spelling.layout));
        let fitting =
            |must_be_filled| spellings.clone().filter_map(|spelling| self.fit(spelling, must_be_filled)).collect();
        // A table that was joined from others has all their columns, and most are blank.
        let mut fits: Vec<Fit> = fitting(true);
        if fits.is_empty() {
            fits = fitting(false);
        }
        let Some(chosen) = self.best(fits.clone())? else {
            return if layouts.contains(&Layout::Text) { self.only_string() } else { Err(Miss::NoneFits) };
        };

        let mut reader = self.reader(&chosen);
        // A fallback fits many a part of a larger spelling, which is no news.
        let is_rival = |fit: &&Fit| fit.spelling.precedence == Precedence::Standard || reader.layout == Layout::Text;
        let rivals: Vec<Layout> = fits.iter().filter(is_rival).map(|fit| fit.spelling.layout).collect();
        for other in Layout::ALL.into_iter().filter(|other| rivals.contains(other) && *other != chosen.spelling.layout)
        {
            let is_usable = |fit: &Fit| fit.spelling.layout == other && self.reader(fit).reads_any(self.sample);
            if fits.iter().any(is_usable) {
                reader.notes.push(format!("the columns also fit `{other}`, which `--layout {other}` would choose"));
            }
        }
        Ok(reader)
    }

    fn fit(&self, spelling: &'static Spelling, must_be_filled: bool) -> Option<Fit> {
        let bind = |column: &spellings::Column| {
            Some(Bound { name: self.renames.bind(column, self.sample, must_be_filled)?, meaning: column.meaning })
        };
        let fit = Fit { spelling, columns: spelling.columns.iter().map(bind).collect::<Option<_>>()? };
        (spelling.shape != Shape::ChosenAndRejectedLists || self.holds_lists_of_answers(&fit)).then_some(fit)
    }

    /// A CSV cell may hold a list of answers, or one answer that is a list. Only the first mostly has one chosen.
    fn holds_lists_of_answers(&self, fit: &Fit) -> bool {
        let sides = |bound: &Bound| {
            let path = self.renames.source_name(bound.name).unwrap_or_default();
            self.sample.iter().filter_map(|row| at_path(row, path)).collect::<Vec<_>>()
        };
        let is_list = |value: &Value| spellings::Holds::Strings.accepts(value);
        let chosen = sides(&fit.columns[0]);
        let rejected = sides(&fit.columns[1]);
        if chosen.iter().any(|value| value.is_array()) {
            return chosen.iter().any(|value| is_list(value));
        }
        let is_single = |value: &Value| match unpacked(value).as_array() {
            Some(items) => items.len() == 1,
            None => value.as_str().is_some_and(|repr| !repr.contains("', '")),
        };
        let single = chosen.iter().filter(|value| is_single(value)).count();
        self.is_csv && chosen.iter().chain(&rejected).all(|value| is_list(value)) && 2 * single > chosen.len()
    }

    fn best(&self, mut fits: Vec<Fit>) -> Result<Option<Fit>, Miss> {
        let mapped = |fit: &Fit| fit.columns.iter().filter(|bound| self.renames.is_mapped(bound.name)).count();
        let is_standard = |fit: &Fit| fit.spelling.precedence == Precedence::Standard;
        let is_standard_with_responses = |fit: &Fit| is_standard(fit) && fit.spelling.layout.has_responses();
        // The user has mapped columns for a reason, though for a pair that may be only its prompt.
        let most_mapped = fits.iter().map(mapped).max();
        fits.retain(|fit| Some(mapped(fit)) == most_mapped || is_standard_with_responses(fit));

        let first = |precedence| fits.iter().find(|fit| fit.spelling.precedence == precedence).cloned();
        if !fits.iter().any(is_standard_with_responses)
            && let Some(fit) = first(Precedence::AddsResponse)
        {
            return Ok(Some(fit));
        }
        let fallback = first(Precedence::Fallback);
        fits.retain(is_standard);
        fits.dedup_by_key(|fit| fit.spelling.layout);
        let layouts: Vec<Layout> = fits.iter().map(|fit| fit.spelling.layout).collect();
        fits.retain(|fit| !layouts.iter().any(|&other| outranks(other, fit.spelling.layout)));
        match &fits[..] {
            [] => Ok(fallback),
            [only] => Ok(Some(only.clone())),
            [text, other] if self.is_rendering(text, other) => Ok(Some(other.clone())),
            _ => Err(Miss::Clash(fits.iter().map(|fit| fit.spelling.layout).collect())),
        }
    }

    /// Whether `text` is only the other columns in someone's prompt format, as in Alpaca.
    fn is_rendering(&self, text: &Fit, other: &Fit) -> bool {
        let documents = self.reader(text);
        let other = self.reader(other);
        let repeats = |row: &Fields| {
            let row = std::slice::from_ref(row);
            let Some(Record::Document(text)) = documents.records(row).next() else { return false };
            let holds = |part: &str| text.contains(part.lines().next().unwrap_or_default().trim());
            match other.records(row).next() {
                Some(Record::Chat(chat)) => {
                    let last_of_prompt = chat.prompt.last().into_iter();
                    last_of_prompt.chain(chat.responses[0].last()).all(|message| holds(&message.content))
                }
                Some(Record::Completion { prompt, completion }) => holds(&prompt) && holds(&completion),
                _ => false,
            }
        };
        2 * self.sample.iter().filter(|row| repeats(row)).count() > self.sample.len()
    }

    /// A dataset's only string column is its documents, unless it just goes with the text of another.
    fn only_string(&self) -> Result<Reader, Miss> {
        let values = |name: &str| self.sample.iter().filter_map(|row| row.get(name)).collect::<Vec<_>>();
        let (strings, others): (Vec<_>, Vec<_>) = column_names(self.sample)
            .into_iter()
            .partition(|name| values(name).into_iter().any(|value| is_text(name, value)));
        let [only] = strings[..] else { return Err(Miss::NoneFits) };

        let amount = |name: &str| values(name).into_iter().map(text_bytes).sum::<usize>();
        let is_rival =
            |name: &&String| amount(name) > amount(only) || values(name).into_iter().any(looks_like_messages);
        let is_system = is_among(spellings::SYSTEM.names, only);
        let is_packed = values(only).into_iter().all(|value| looks_like_messages(&unpacked(value)));
        // A token takes a byte or more, so the text that ids stand for is not much shorter than they are.
        let is_beside_ids = values("input_ids").into_iter().map(token_count).sum::<usize>() > 2 * amount(only);
        if is_id(only) || is_system || is_packed || is_beside_ids || others.iter().any(is_rival) {
            return Err(Miss::NoneFits);
        }
        let documents = SPELLINGS.iter().find(|spelling| spelling.shape == Shape::Document);
        let spelling = documents.expect("documents have a spelling");
        let column = &spelling.columns[0];
        let bound = Bound { name: column.names[0], meaning: column.meaning };
        let mut reader = self.reader(&Fit { spelling, columns: vec![bound] });
        reader.renames.0.insert(0, (bound.name.into(), only.clone()));
        reader.notes.push(format!("took `{only}`, the only column of text, for the documents"));
        Ok(reader)
    }

    fn reader(&self, fit: &Fit) -> Reader {
        let settle = |column: &spellings::Column| {
            Some(Bound { name: self.renames.bind(column, self.sample, true)?, meaning: column.meaning })
        };
        let names = column_names(self.sample).into_iter();
        let is_filled =
            |name: &&String| self.sample.iter().any(|row| row.get(*name).is_some_and(|value| !is_blank(value)));
        let media_columns = names.filter(|name| media_tag(name).is_some()).filter(is_filled).cloned().collect();
        // Where `input` is the prompt, `context` may still follow it.
        let is_free = |bound: &Bound| fit.columns.iter().all(|required| required.name != bound.name);
        Reader {
            layout: fit.spelling.layout,
            text_layout: fit.spelling.layout,
            shape: fit.spelling.shape,
            required: fit.columns.clone(),
            renames: self.renames.clone(),
            dialect: self.dialect.clone(),
            settled: AMBIGUOUS.into_iter().filter_map(settle).filter(is_free).collect(),
            unused_columns: HashSet::new(),
            media_columns,
            advice: None,
            is_standard: fit.spelling.precedence == Precedence::Standard,
            uses: Vec::new(),
            notes: Vec::new(),
        }
    }
}

fn outranks(winner: Layout, loser: Layout) -> bool {
    match winner {
        Layout::Ranked => matches!(loser, Layout::Pair | Layout::AlpacaFarm | Layout::Chat),
        _ => winner.has_responses() && loser == Layout::Chat,
    }
}

pub(super) fn is_id(name: &str) -> bool {
    let lowercase = name.trim().to_lowercase();
    let last_word = lowercase.rsplit(['_', '-', ' ']).next().unwrap_or_default();
    ["id", "uid", "uuid", "guid", "idx", "index", "hash"].contains(&last_word) || name.ends_with("Id")
}

/// Of one list of ids, or of several. A run of one id counts once, since it is likely padding.
fn token_count(ids: &Value) -> usize {
    match ids.as_array() {
        Some(texts) if ids[0].is_array() => texts.iter().map(token_count).sum(),
        Some(ids) => ids.chunk_by(PartialEq::eq).count(),
        None => 0,
    }
}

/// The length of all the strings in a value.
pub(super) fn text_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(text_bytes).sum(),
        Value::Object(fields) if json::big_integer(value).is_none() => fields.values().map(text_bytes).sum(),
        _ => 0,
    }
}
