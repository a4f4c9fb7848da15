//! Huginn's packing script. It packs each batch alone and pads chats before it packs them, which `pack` never does,
//! so it has its own way through the same reader, encoder, packers and sink.

use std::num::NonZeroU64;

use clap::ArgAction::Set;
use clap::builder::BoolishValueParser;
use serde::Serialize;
use tokenmill_data::sink::Table;
use tokenmill_data::{Fields, InputOptions, Layout, Shard};
use tokenmill_jinja::is_space;
use tokenmill_record::{Chat, Fault, Message, Rejection, SYSTEM, USER, Warnings};
use tokenmill_text::pack::{PackedRows, Padding, Sequences, best_fit, wrap};
use tokenmill_text::{Overflow, TextOptions, Tokens, TrainOn};

use super::command_line::note_native_command;
use super::shared::replacing;
use crate::input::{Chunk, Input, Outcome, Pass};
use crate::job::{Encoding, Job, Pack, Strategy, Tokenize, pack};
use crate::options::{HuginnSettings, JobSettings, PackSettings};
use crate::output::{Destination, Output, Plan};
use crate::{Context, Count, Error, Finished, Result};

const SYSTEM_PROMPT: &str = "You are a helpful assistant that can assist users with mathematical reasoning.";

#[derive(Clone, Debug, clap::Args, Serialize)]
#[command(rename_all = "snake_case")]
pub struct Huginn {
    #[arg(long, default_value = "smcleish/Recurrent-Llama-3.2-untrained")]
    pub tokenizer_name: String,
    /// A name for this run, within the output's path
    #[arg(long, default_value = "del")]
    pub out_path: String,
    /// A `save_to_disk` folder, or any other source
    #[arg(long, default_value = "/p/vast/$USER/datasets/fineweb_edu")]
    pub dataset_location: String,
    /// `text` for documents, or else the column of questions
    #[arg(long, default_value = "text")]
    pub q_col: String,
    #[arg(long, default_value = "answer")]
    pub a_col: String,
    /// Has no effect, as in the script
    #[arg(long, default_value = "main")]
    pub dataset_config: String,
    /// Rows are one token longer than this
    #[arg(long, default_value_t = 1024, value_parser = clap::value_parser!(u32).range(..1 << 24))]
    pub max_length: u32,
    #[arg(long)]
    pub max_samples: Option<u64>,
    /// Has no effect, as in the script
    #[arg(long, default_value_t = false, action = Set, value_parser = BoolishValueParser::new())]
    pub take_loss_over_all_tokens: bool,
    /// How many parts the rows are cut into before they are cut into batches. --threads sets the threads
    #[arg(long, default_value = "96")]
    pub num_proc: NonZeroU64,
    #[arg(long, default_value_t = true, action = Set, value_parser = BoolishValueParser::new())]
    pub pack: bool,
    /// How many rows are packed together
    #[arg(long, default_value = "1024")]
    pub batch_size: NonZeroU64,
    #[arg(long, default_value_t = true, action = Set, value_parser = BoolishValueParser::new())]
    pub wrapped_packing: bool,
    /// Has no effect: nothing is cached
    #[arg(long, default_value = "/p/lustre/$USER")]
    pub cache_path: String,
    #[arg(long, default_value = "/p/vast/$USER")]
    pub save_path: String,
}

impl Huginn {
    pub fn run(&self, context: &Context) -> Result<Finished> {
        let packing = match (self.pack, self.wrapped_packing) {
            (true, true) => "_packed_wrapped",
            (true, false) => "_packed",
            (false, false) => "",
            (false, true) => return Err(Error::Usage("`--pack false` needs `--wrapped_packing false`".into())),
        };
        let out = format!(
            "{}/llama_huginn_preprocessed_data{packing}/{}/{}/dataset",
            self.save_path, self.tokenizer_name, self.out_path
        );
        let destination = Destination::claim(&replacing(&out), None, context)?;
        let options = self.input();
        let input = Input::open(&options, context)?;
        let mut columns = vec![input.column_key("--q_col", &self.q_col)?];
        if self.is_chat() {
            columns.push(input.column_key("--a_col", &self.a_col)?);
        }
        let text = TextOptions::new(&self.tokenizer_name);
        let mut encoding = Encoding::load(&text, context)?;

        let mut names = vec!["input_ids", "attention_mask"];
        if self.pack && !self.wrapped_packing {
            names.push("seq_lengths");
        }
        let table = pack::table(destination.format, &names);
        let table = Table { folder_format: self.pack.then_some("torch"), ..table };
        let mut plan = Plan::new(self.settings(), &input)?;
        plan.settings.seq_len = Some(self.length());
        encoding.describe(&mut plan);
        if self.is_chat() {
            let settings = &encoding.tokenizer.settings;
            plan.settings.later.left_sides = Some([settings.pads_left, settings.cuts_left]);
        }
        let total = input.dataset.source.count()?.min(self.max_samples.unwrap_or(u64::MAX));
        let count = self.num_proc.get().min(total);
        let part_ends: Vec<u64> = (1..=count).map(|index| Shard { index, count }.of(total).end).collect();
        let is_full =
            |position, rows, _| rows as u64 == self.batch_size.get() || part_ends.binary_search(&position).is_ok();

        let mut finished = Output::begin(destination, plan, &table, Some(&input))?.fill(|output| {
            encoding.use_start_date(output);
            let pad = encoding.pad_id(None)?;
            let part = |outcomes: Vec<Outcome<(Tokens, usize)>>| {
                let Chunk { mut ledger, values, .. } = Chunk::from_iter(outcomes);
                let mut sequences = Sequences::default();
                for (tokens, cut) in &values {
                    ledger.tally.count_text(tokens.ids.len());
                    ledger.tally.count(Count::TokensCut, *cut);
                    sequences.push(tokens);
                }
                pack::part(
                    &table,
                    self.length(),
                    ledger,
                    self.rows(&sequences, pad, encoding.tokenizer.settings.pads_left),
                )
            };
            let pass = Pass { skip: output.tally().rows_read, is_full: &is_full, ..input.pass("packing") };
            input.process(
                pass,
                |fields, warnings| self.tokens(&encoding, &columns, &fields, warnings),
                part,
                |part| output.write(part),
            )
        })?;
        note_native_command(&self.nearest_native_job(&out), &mut finished);
        Ok(finished)
    }

    fn input(&self) -> InputOptions {
        let mut input = InputOptions::new([&self.dataset_location]);
        input.limit = self.max_samples;
        input
    }

    /// The flags that decide values, apart from those that are stored with the input, the tokenizer and the length.
    fn settings(&self) -> JobSettings {
        JobSettings::Pack(PackSettings::Huginn(HuginnSettings {
            q_col: self.q_col.clone(),
            a_col: self.a_col.clone(),
            num_proc: self.num_proc.get(),
            pack: self.pack,
            batch_size: self.batch_size.get(),
            wrapped_packing: self.wrapped_packing,
        }))
    }

    fn is_chat(&self) -> bool {
        self.q_col != "text"
    }

    fn length(&self) -> usize {
        self.max_length as usize + 1
    }

    /// A row's tokens, and how many were cut off.
    fn tokens(
        &self,
        encoding: &Encoding,
        columns: &[String],
        fields: &Fields,
        warnings: &mut Warnings,
    ) -> Result<(Tokens, usize), Rejection> {
        let stripped = |name: &String| {
            let value = fields.get(name).unwrap_or_default();
            value
                .as_str()
                .map(|text| text.trim_matches(is_space).to_owned())
                .ok_or_else(|| Fault::expected("a string", value).within(name))
        };
        let tokenizer = &encoding.tokenizer;
        let first = stripped(&columns[0])?;
        let mut tokens = if self.is_chat() {
            let prompt = vec![Message::new(SYSTEM, SYSTEM_PROMPT), Message::new(USER, first)];
            let chat = Chat {
                prompt,
                responses: vec![vec![Message::new("Huginn", stripped(&columns[1])?)]],
                ..Chat::default()
            };
            encoding.encode(&encoding.conversations(&chat, TrainOn::All, warnings)?[0], warnings)?
        } else {
            Tokens::all_learned(
                tokenizer.encode_wrapped(&(first + tokenizer.settings.token("eos_token").unwrap_or_default()))?,
            )
        };
        let limit = if self.wrapped_packing && !self.is_chat() { usize::MAX } else { self.length() };
        let overflow = if self.is_chat() && tokenizer.settings.cuts_left { Overflow::Left } else { Overflow::Right };
        let cut = tokens.fit(limit, overflow, None, warnings)?.len();
        if tokens.ids.is_empty() { Err(Rejection::Dropped("a text of no tokens")) } else { Ok((tokens, cut)) }
    }

    /// Packs one batch.
    fn rows(&self, sequences: &Sequences, pad: u32, pads_left: bool) -> PackedRows {
        let length = self.length();
        let texts = Vec::from_iter(sequences.iter());
        let mut rows = PackedRows::default();
        let padding = Some(Padding { length, token: pad });
        if self.is_chat() || !self.pack {
            for text in texts {
                rows.push(text);
                rows.close(padding);
                if pads_left && self.is_chat() {
                    let start = rows.ids.len() - length;
                    rows.ids[start..].rotate_left(text.len());
                    rows.mask[start..].rotate_left(text.len());
                }
            }
            if self.pack {
                // The script pads a chat before it packs it, so the padding counts as part of the sequence.
                rows.seq_lengths.fill(length as i32);
            }
        } else if self.wrapped_packing {
            let mut carry = Sequences::default();
            (rows, _) = wrap(&mut carry, sequences, length);
            rows = pack::last_row(carry, rows, padding);
        } else {
            let placement = best_fit(&sequences.lengths, length as u32);
            for row in 0..placement.rows() {
                placement.pieces_of(row).for_each(|piece| rows.push(texts[piece]));
                rows.close(padding);
            }
        }
        rows
    }

    fn nearest_native_job(&self, out: &str) -> Job {
        let mut input = self.input();
        let mut text = TextOptions::new(&self.tokenizer_name);
        if self.is_chat() {
            input.column = vec![("instruction".into(), self.q_col.clone()), ("output".into(), self.a_col.clone())];
            text.system = Some(SYSTEM_PROMPT.into());
        } else {
            input.layout = Some(Layout::Text);
        }
        let length = self.length() as u32;
        if self.pack {
            let mut job = Pack::new(input, text, length);
            job.output = replacing(out);
            job.strategy = Some(if self.wrapped_packing { Strategy::Wrapped } else { Strategy::Bfd });
            job.into()
        } else {
            let mut job = Tokenize::new(input, text);
            job.output = replacing(out);
            job.max_length = Some(length);
            job.labels.overflow = Overflow::Right;
            job.pad = true;
            job.into()
        }
    }
}
