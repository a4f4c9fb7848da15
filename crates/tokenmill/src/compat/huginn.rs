//! Huginn's packing script. It packs each batch alone and pads chats before it packs them, which `pack` never does,
//! so it has its own way through the same reader, encoder, packers and sink.

use std::num::NonZeroU64;

use clap::ArgAction::Set;
use clap::builder::BoolishValueParser;
use serde::Serialize;
use tokenmill_data::sink::Table;
use tokenmill_data::{Chat, Fault, Fields, InputOptions, Message, Rejection, SYSTEM, Shard, USER};
use tokenmill_text::pack::{Rows, Sequences, best_fit, wrap};
use tokenmill_text::{Overflow, TextOptions, Tokens, TrainOn, Warnings, strip};

use super::Words;
use crate::input::{Chunk, Input, Outcome, Pass};
use crate::jobs::{Encoding, pack};
use crate::output::{Destination, Output, Plan};
use crate::{Context, Count, Error, Finished, OutputOptions, Result};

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
        let destination = Destination::claim(&OutputOptions { out: Some(out.clone().into()), overwrite: true }, None)?;
        let options = InputOptions { limit: self.max_samples, ..InputOptions::new([&self.dataset_location]) };
        let input = Input::open(&options, context)?;
        let columns = [("--q_col", &self.q_col), ("--a_col", &self.a_col)];
        let columns =
            columns[..1 + usize::from(self.is_chat())].iter().map(|(flag, name)| input.column_key(flag, name));
        let columns: Vec<String> = columns.collect::<Result<_>>()?;
        let text = TextOptions { model: Some(self.tokenizer_name.clone()), ..TextOptions::default() };
        let mut encoding = Encoding::load(&text, false, context)?;

        let names = ["input_ids", "attention_mask", "seq_lengths"];
        let table = pack::table(destination.format, &names[..2 + usize::from(self.pack && !self.wrapped_packing)]);
        let table = Table { folder_format: self.pack.then_some("torch"), ..table };
        let mut plan = Plan::new("pack", self, &input)?;
        plan.set("seq_len", self.length());
        encoding.describe(&mut plan);
        let total = input.dataset.source.count()?.min(self.max_samples.unwrap_or(u64::MAX));
        let count = self.num_proc.get().min(total);
        let part_ends: Vec<u64> = (1..=count).map(|index| Shard { index, count }.of(total).end).collect();
        let is_full =
            |position, rows, _| rows as u64 == self.batch_size.get() || part_ends.binary_search(&position).is_ok();

        let finished = Output::begin(destination, plan, &table, Some(&input))?.fill(|output| {
            encoding.follow(output);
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
        Ok(self.native(&out).shown_in(finished))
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
                .map(|text| strip(text, "strip", None))
                .ok_or_else(|| Fault::expected("a string", value).within(name))
        };
        let (tokenizer, first) = (&encoding.tokenizer, stripped(&columns[0])?);
        let mut tokens = if self.is_chat() {
            let prompt = vec![Message::new(SYSTEM, SYSTEM_PROMPT), Message::new(USER, first)];
            let chat = Chat {
                prompt,
                responses: vec![vec![Message::new("Huginn", stripped(&columns[1])?)]],
                ..Chat::default()
            };
            encoding.encode(&encoding.conversations(&chat, TrainOn::All, warnings)?[0])?
        } else {
            Tokens::all_learned(
                tokenizer.encode_wrapped(&(first + tokenizer.settings.token("eos_token").unwrap_or_default()), true)?,
            )
        };
        let limit = if self.wrapped_packing && !self.is_chat() { usize::MAX } else { self.length() };
        let overflow = if self.is_chat() && tokenizer.settings.cuts_left { Overflow::Left } else { Overflow::Right };
        let cut = tokens.fit(limit, overflow, None, warnings)?.len();
        if tokens.ids.is_empty() { Err(Rejection::Dropped("a text of no tokens")) } else { Ok((tokens, cut)) }
    }

    /// Packs one batch.
    fn rows(&self, sequences: &Sequences, pad: u32, pads_left: bool) -> Rows {
        let (length, texts, mut rows) = (self.length(), Vec::from_iter(sequences.iter()), Rows::default());
        let padding = Some((length, pad));
        if self.is_chat() || !self.pack {
            for text in texts {
                rows.push(text);
                rows.close(padding);
                let (start, shift) =
                    (rows.ids.len() - length, if pads_left && self.is_chat() { text.len() } else { 0 });
                rows.ids[start..].rotate_left(shift);
                rows.mask[start..].rotate_left(shift);
            }
            rows.seq_lengths.iter_mut().filter(|_| self.pack).for_each(|padded| *padded = length as i32);
        } else if self.wrapped_packing {
            let mut carry = Sequences::default();
            (rows, _) = wrap(&mut carry, sequences, length);
            rows = pack::last_row(carry, rows, padding);
        } else {
            let ((pieces, ends), mut start) = (best_fit(&sequences.lengths, length as u32), 0);
            for end in ends.into_iter().map(|end| end as usize) {
                pieces[std::mem::replace(&mut start, end)..end]
                    .iter()
                    .for_each(|&piece| rows.push(texts[piece as usize]));
                rows.close(padding);
            }
        }
        rows
    }

    fn native(&self, out: &str) -> Words {
        let words =
            Words::new(if self.pack { "pack" } else { "tokenize" }, &self.dataset_location, &self.tokenizer_name, out)
                .maybe("limit", self.max_samples)
                .maybe("column", self.is_chat().then(|| format!("instruction={}", self.q_col)))
                .maybe("column", self.is_chat().then(|| format!("output={}", self.a_col)))
                .maybe("system", self.is_chat().then_some(SYSTEM_PROMPT));
        match self.pack {
            true => words
                .with("seq-len", self.length())
                .with("strategy", if self.wrapped_packing { "wrapped" } else { "bfd" }),
            false => words.with("max-length", self.length()).with("overflow", "right").switch("pad", true),
        }
    }
}
