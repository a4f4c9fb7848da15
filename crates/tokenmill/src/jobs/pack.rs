//! `pack`: rows of one length.

use std::os::unix::fs::FileExt;
use std::path::Path;

use arrow_array::types::{Int8Type, Int32Type};
use arrow_schema::{DataType, Schema};
use serde::Serialize;
use serde_json::Value;
use tokenmill_data::sink::{Column, Format, Table};
use tokenmill_data::{Fault, Fields, InputOptions, Layout, Record, Rejection};
use tokenmill_text::pack::{Rows, Sequences, best_fit, wrap};
use tokenmill_text::{IGNORE, LabelOptions, TextOptions, Tokens, Warnings};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::encoding::{Encoding, require_labels};
use crate::arrays::{field, flat, nest};
use crate::input::{Chunk, Input, Outcome, Pass, Worked};
use crate::output::{Destination, Meta, Output, Part, Plan};
use crate::tally::Ledger;
use crate::{Context, Count, Error, Finished, OutputOptions, Progress, Result, ordered};

pub(crate) const COLUMNS: [&str; 4] = ["input_ids", "attention_mask", "labels", "seq_lengths"];
const CHUNK_TOKENS: usize = 1 << 17;

#[derive(Clone, Debug, clap::Args, Serialize)]
pub struct Pack {
    #[command(flatten)]
    #[serde(skip)]
    pub input: InputOptions,
    #[command(flatten)]
    #[serde(skip)]
    pub text: TextOptions,
    #[command(flatten)]
    pub labels: LabelOptions,
    /// The tokens in each row
    #[arg(long, value_name = "L", value_parser = clap::value_parser!(u32).range(1..=1 << 24))]
    #[serde(skip)]
    pub seq_len: u32,
    /// How rows are filled [default: wrapped for documents, else bfd]
    #[arg(long)]
    #[serde(skip)]
    pub strategy: Option<Strategy>,
    /// Leave rows short, as TRL's padding-free collator needs them
    #[arg(long)]
    pub no_pad: bool,
    /// The token to pad with [default: the tokenizer's pad token, else EOS]
    #[arg(long, value_name = "TOKEN")]
    pub pad_token: Option<String>,
    #[command(flatten)]
    #[serde(skip)]
    pub output: OutputOptions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Strategy {
    /// End to end, cut every L tokens
    Wrapped,
    /// Best fit, longest first. Only a document over L is split
    Bfd,
}

/// A chunk's sequences, before they are placed in rows.
struct Unplaced {
    ledger: Ledger,
    sequences: Sequences,
}

impl Worked for Unplaced {
    fn tokens(&self) -> u64 {
        self.sequences.tokens.len() as u64
    }
}

impl Pack {
    pub fn run(&self, context: &Context) -> Result<Finished> {
        let destination = Destination::claim(&self.output, self.input.shard)?;
        let mut input = Input::open(&self.input, context)?;
        let is_tokenized = self.input.layout.is_none() && input.dataset.sample[0].contains_key("input_ids");
        let reader = (!is_tokenized).then(|| input.reader(&Layout::ALL)).transpose()?;
        let mut encoding = Encoding::load(&self.text, false, context)?;
        reader.iter().try_for_each(|reader| encoding.require_template(reader.layout))?;
        let layout = if is_tokenized { tokenized_layout(&input, &encoding)? } else { input.layout };
        let strategy =
            self.strategy.unwrap_or(if layout == Some(Layout::Text) { Strategy::Wrapped } else { Strategy::Bfd });
        if strategy == Strategy::Wrapped && layout.is_some_and(|layout| layout != Layout::Text) {
            input
                .notes
                .push("`wrapped` parts answers from their prompts where a row ends, which `bfd` never does".into());
        }
        let length = self.seq_len as usize;
        let padding =
            (!self.no_pad).then(|| encoding.pad_id(self.pad_token.as_deref()).map(|id| (length, id))).transpose()?;

        let (table, mut plan) = (table(destination.format, &COLUMNS), Plan::new("pack", self, &input)?);
        plan.set("seq_len", length);
        plan.set("strategy", strategy);
        plan.notes.extend(is_tokenized.then(|| "the rows have `input_ids`, which were packed as they are".into()));
        encoding.describe(&mut plan);

        Output::begin(destination, plan, &table, Some(&input))?.fill(|output| {
            encoding.follow(output);
            let row = |fields: Fields, warnings: &mut Warnings| {
                let (mut sequences, may_split) = match &reader {
                    Some(reader) => {
                        let record = encoding.record(reader, fields)?;
                        let is_document = matches!(record, Record::Document(_));
                        (encoding.tokens(record, self.labels.train_on, warnings)?, is_document)
                    }
                    None => read_tokenized(&fields)?,
                };
                let (limit, mut cut) =
                    (if may_split || strategy == Strategy::Wrapped { usize::MAX } else { length }, 0);
                for tokens in &mut sequences {
                    cut += tokens.fit(limit, self.labels.overflow, encoding.tokenizer.bos, warnings)?.len();
                    require_labels(tokens)?;
                }
                Ok((sequences, cut))
            };
            let pass = Pass { skip: output.tally().rows_read, ..input.pass("tokenizing") };
            input.process(pass, row, unplaced, |Unplaced { mut ledger, sequences }| match strategy {
                Strategy::Wrapped => {
                    let (rows, splits) = wrap(output.carry(), &sequences, length);
                    ledger.tally.count(Count::Splits, splits as usize);
                    output.write(part(&table, length, ledger, rows)?)
                }
                Strategy::Bfd => self.spool(output, ledger, &sequences),
            })?;
            match strategy {
                Strategy::Wrapped => {
                    let last = last_row(std::mem::take(output.carry()), Rows::default(), padding);
                    output.write(part(&table, length, Ledger::default(), last)?)
                }
                Strategy::Bfd => self.place(output, &table, padding, context),
            }
        })
    }

    /// Best fit needs every length before it can place anything, so the tokens wait on the disk.
    fn spool(&self, output: &mut Output, mut ledger: Ledger, sequences: &Sequences) -> Result<()> {
        let pieces = sequences.iter().flat_map(|sequence| sequence.chunks(self.seq_len as usize));
        let lengths: Vec<u32> = pieces.map(|piece| piece.len() as u32).collect();
        ledger.tally.count(Count::Splits, lengths.len() - sequences.lengths.len());
        output.scratch("spooled-tokens").append(bytemuck::cast_slice(&sequences.tokens))?;
        output.scratch("spooled-lengths").append(bytemuck::cast_slice(&lengths))?;
        output.write(Part { ledger, rows: None })
    }

    fn place(
        &self,
        output: &mut Output,
        table: &Table,
        padding: Option<(usize, u32)>,
        context: &Context,
    ) -> Result<()> {
        let (lengths, spool) = (output.read_numbers::<u32>("spooled-lengths")?, output.read_scratch("spooled-tokens")?);
        let (pieces, ends) = best_fit(&lengths, self.seq_len);
        let starts: Vec<u64> =
            lengths.iter().scan(0, |end, &length| Some(std::mem::replace(end, *end + u64::from(length)))).collect();
        // The longest pieces open the first rows, which would be a curriculum that nobody asked for.
        let mut order: Vec<u32> = (0..ends.len() as u32).collect();
        order.sort_by_cached_key(|row| xxh3_64_with_seed(&row.to_le_bytes(), self.input.seed));

        let fill = |chunk: &[u32]| {
            context.check_stop()?;
            let (mut rows, mut tokens) = (Rows::with_capacity(chunk.len() * self.seq_len as usize), Vec::new());
            for &row in chunk {
                let first = row.checked_sub(1).map_or(0, |before| ends[before as usize]);
                for &piece in &pieces[first as usize..ends[row as usize] as usize] {
                    tokens.resize(lengths[piece as usize] as usize, 0u32);
                    let read = spool.read_exact_at(bytemuck::cast_slice_mut(&mut tokens), 4 * starts[piece as usize]);
                    read.map_err(|error| Error::Failed(format!("the spooled tokens cannot be read back: {error}")))?;
                    rows.push(&tokens);
                }
                rows.close(padding);
            }
            part(table, self.seq_len as usize, Ledger::default(), rows)
        };
        let chunks = order[output.tally().result_rows as usize..].chunks(CHUNK_TOKENS.div_ceil(self.seq_len as usize));
        ordered::map(context.threads(), chunks, fill, |part| {
            let rows = output.tally().result_rows;
            context.report(Progress { stage: "packing", share: rows as f64 / order.len() as f64, rows, tokens: 0 });
            output.write(part)
        })
    }
}

/// The layout that rows were tokenized from, where `tokenize` has recorded it. Another tokenizer's ids are refused.
fn tokenized_layout(input: &Input, encoding: &Encoding) -> Result<Option<Layout>> {
    let mut layout = None;
    for path in input.options.data.iter().map(Path::new).filter(|path| path.exists()) {
        let Some(Meta { plan, .. }) = Meta::read(path)? else { continue };
        if plan.settings.get("tokenizer").is_some_and(|theirs| *theirs != encoding.tokenizer.fingerprint()) {
            return Err(Error::at(
                path,
                format!("its ids are those of {}. Name that with `--model`", plan.model["tokenizer"]),
            ));
        }
        layout = plan.layout;
    }
    Ok(layout)
}

fn unplaced(outcomes: Vec<Outcome<(Vec<Tokens>, usize)>>) -> Result<Unplaced> {
    let Chunk { mut ledger, values, .. } = Chunk::from_iter(outcomes);
    let total = values.iter().flat_map(|(texts, _)| texts).map(|tokens| tokens.ids.len()).sum();
    let mut sequences = Sequences { tokens: Vec::with_capacity(total), lengths: Vec::new() };
    for (texts, cut) in values {
        for tokens in texts {
            ledger.tally.count_text(tokens.ids.len());
            sequences.push(&tokens);
        }
        if cut > 0 {
            ledger.tally.count(Count::TokensCut, cut);
        }
    }
    Ok(Unplaced { ledger, sequences })
}

/// Adds what is left of a wrapped stream to `rows`.
pub(crate) fn last_row(carry: Sequences, mut rows: Rows, padding: Option<(usize, u32)>) -> Rows {
    if !carry.tokens.is_empty() {
        carry.iter().for_each(|sequence| rows.push(sequence));
        rows.close(padding);
    }
    rows
}

/// A table of some of [`COLUMNS`].
pub(crate) fn table(format: Format, columns: &[&str]) -> Table {
    let field = |name: &&str| field(name, if *name == "attention_mask" { DataType::Int8 } else { DataType::Int32 }, 1);
    Table { format, schema: Schema::new(columns.iter().map(field).collect::<Vec<_>>()).into(), folder_format: None }
}

pub(crate) fn part(table: &Table, length: usize, mut ledger: Ledger, mut rows: Rows) -> Result<Part> {
    let mut lengths = rows.seq_lengths.iter().map(|&length| length as usize);
    for &count in &rows.counts {
        let tokens: usize = lengths.by_ref().take(count).sum();
        *ledger.tally.fills.entry((100 * tokens / length) as u32).or_default() += 1;
    }
    ledger.tally.count(Count::PackedRows, rows.widths.len());
    ledger.tally.count(Count::Padding, rows.mask.iter().filter(|&&on| on == 0).count());
    // Rows differ in how many sequences they hold, so a tensor of `seq_lengths` is padded with zeros.
    if table.format.is_tensors() {
        let mut lengths = rows.seq_lengths.into_iter();
        let padded =
            |(&count, &width)| Vec::from_iter(lengths.by_ref().take(count).chain(std::iter::repeat(0)).take(width));
        (rows.seq_lengths, rows.counts) =
            (rows.counts.iter().zip(&rows.widths).flat_map(padded).collect(), rows.widths.clone());
    }
    let columns = [
        nest(flat::<Int32Type>(rows.ids), rows.widths.iter().copied()),
        nest(flat::<Int8Type>(rows.mask), rows.widths.iter().copied()),
        nest(flat::<Int32Type>(rows.labels), rows.widths.iter().copied()),
        nest(flat::<Int32Type>(rows.seq_lengths), rows.counts),
    ];
    let wanted = COLUMNS.iter().zip(columns).filter(|(name, _)| table.schema.field_with_name(name).is_ok());
    Part::new(table, ledger, rows.widths.len(), wanted.map(|(_, column)| Column::Typed(column)).collect())
}

/// The texts of a row that `tokenize` wrote, and whether they are documents, as far as their labels show.
fn read_tokenized(fields: &Fields) -> Result<(Vec<Tokens>, bool), Rejection> {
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
    let (labels, masks, mut texts) = (labels?, masks?, vec![Tokens::default(); ids.len()]);
    for (text, (tokens, ids)) in texts.iter_mut().zip(&ids).enumerate() {
        for (position, &id) in ids
            .iter()
            .enumerate()
            .filter(|(position, _)| masks.as_ref().is_none_or(|masks| masks[text][*position] != 0))
        {
            match labels.as_ref().map_or(id, |labels| labels[text][position]) {
                IGNORE => {}
                label if label == id => tokens.learned.push(tokens.ids.len()..tokens.ids.len() + 1),
                _ => {
                    return Err(Fault::new("a label is neither its token nor -100. Are they shifted?")
                        .within("labels")
                        .into());
                }
            }
            tokens.ids.push(id.try_into().map_err(|_| Fault::new(format!("{id} is no token id")).within("input_ids"))?);
        }
    }
    let are_documents = texts.iter().all(|tokens| tokens.learned_count() == tokens.ids.len());
    Ok((texts, are_documents))
}
