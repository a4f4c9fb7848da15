//! `mix`: several datasets as one, by weight, with a held-out part.

mod draw;
mod form;
mod kept;
mod part;
mod pool;

use std::path::{Path, PathBuf};

use draw::Contribution;
use form::Form;
use part::MixWriter;
use pool::Pool;
use serde_json::json;
use tokenmill_data::sink::Format;
use tokenmill_data::{InputOptions, Layout, Reader, splits_by_name};
use tokenmill_record::quoted;
use tokenmill_text::{Bos, TextOptions};

use super::encoding::Encoding;
use crate::account::Tally;
use crate::account::wording::counted;
use crate::input::Input;
use crate::options::{Amount, JobSettings, MixSize, OutputOptions};
use crate::output::{Destination, Meta, Plan, ResultTable, TokenOrigins, shard_path};
use crate::{Context, DroppedRow, Error, Finished, Result};

/// Several datasets as one shuffled table in one layout.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Mix {
    pub sources: Vec<MixSource>,
    /// One for each source. By default, each weighs as much as it has.
    pub weights: Vec<f64>,
    pub size: MixSize,
    /// It is written to `OUT-validation`, and is also [`Finished::validation`].
    pub holdout: Option<Amount>,
    pub seed: u64,
    /// The tokenizer and template that count [`MixSize::Tokens`], and a system prompt for the chats that have none.
    pub text: TextOptions,
    pub output: OutputOptions,
    /// Source columns to copy to the result, or `all`.
    pub keep: Vec<String>,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MixSource {
    /// What its rows have in the column `source`.
    pub name: String,
    pub input: InputOptions,
}

impl MixSource {
    /// Its name is that of its data.
    pub fn new(input: InputOptions) -> Self {
        Self { name: input.data.join(", "), input }
    }

    /// A source for each name in `input.data`, all read with those options.
    pub fn each_of(input: &InputOptions) -> Vec<Self> {
        let source = |name: &String| {
            let mut own = input.clone();
            own.data = vec![name.clone()];
            Self::new(own)
        };
        input.data.iter().map(source).collect()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Neither,
    Training,
    Validation,
}

impl Mix {
    pub fn new(sources: impl IntoIterator<Item = MixSource>) -> Self {
        Self {
            sources: sources.into_iter().collect(),
            weights: Vec::new(),
            size: MixSize::All,
            holdout: None,
            seed: 0,
            text: TextOptions::default(),
            output: OutputOptions::default(),
            keep: Vec::new(),
        }
    }

    pub fn run(&self, context: &Context) -> Result<Finished> {
        self.check()?;
        let destination = Destination::claim(&self.output, None, context)?;
        let mut sources = Vec::new();
        for source in &self.sources {
            let mut input = Input::open(&source.input, context)?;
            let reader = input.reader(&Layout::ALL)?;
            sources.push((input, reader));
        }
        let form = Form::common(&sources)?;
        let mut encoding = None;
        if let MixSize::Tokens(_) = self.size {
            encoding.insert(Encoding::load(&self.text, context)?).require_template(form.layout)?;
        }
        let kept = kept::survey(&self.keep, &sources)?;
        let mut pool = Pool::gather(self, &sources, form, encoding.as_ref(), &kept, &destination)?;
        let columns = std::mem::take(&mut pool.columns);
        let table = ResultTable::of_converted(destination.format, columns, kept)?;

        let mut training = draw::draw(&pool.candidates, &self.shares(&pool), self.seed)?;
        let mut plan = self.plan(&sources, form, &pool, &training)?;
        if let Some(encoding) = &encoding {
            encoding.describe(&mut plan);
        }
        let writer = MixWriter { pool: &pool, table: &table, context };
        let mut held_out = None;
        if let Some(amount) = self.holdout {
            let held = draw::hold_out(&mut training, &pool.candidates, amount, self.seed)?;
            let destination = self.claim_validation(destination.format, &plan, context)?;
            destination.spare_inputs(&plan)?;
            let beside = destination.path.as_ref().map(|path| format!(" in {}", path.display())).unwrap_or_default();
            let of_sources =
                self.contributions(&pool, &held).into_iter().map(|own| format!("{} of {}", own.rows, own.name));
            let of_sources = Vec::from_iter(of_sources).join(", ");
            plan.notes.push(format!("held out {}{beside}: {of_sources}", counted(held.len() as u64, "row")));
            plan.notes.extend(destination.path.as_deref().and_then(note_on_split_of));
            plan.details.insert("validation".into(), json!({"rows": held.len(), "output": destination.path}));
            held_out = Some((destination, plan.clone(), held));
        } else if let Some(path) = self.validation_path(destination.format)
            && Meta::read(&path).is_ok_and(|meta| meta.is_some())
        {
            plan.notes.push(format!("{} is from an earlier mix, and its rows may be in this one", path.display()));
        }

        plan.notes.extend(self.note_on_text_options());
        plan.notes.push(format!("the mix has {}", counted(training.len() as u64, "row")));
        plan.details.insert("mixed_rows".into(), training.len().into());
        let mut sides = vec![Side::Neither; pool.candidates.len()];
        training.iter().for_each(|&number| sides[number] = Side::Training);
        held_out.iter().flat_map(|(_, _, held)| held).for_each(|&number| sides[number] = Side::Validation);
        let rows_on = |side| sides.iter().filter(|&&own| own == side).count() as u64;

        let Tally { warnings, first_warned, .. } = pool.tally.clone();
        let account = Tally { rows_read: rows_on(Side::Training), warnings, first_warned, ..Tally::default() };
        let mix = writer.write(destination, plan, &training, account, self.left_out(&pool, &sides))?;
        let Some((destination, plan, held)) = held_out else { return mix.publish() };
        let account = Tally { rows_read: rows_on(Side::Validation), ..Tally::default() };
        let validation = writer.write(destination, plan, &held, account, std::iter::empty())?;
        // In this order, a mix that exists has its own held-out part beside it.
        mix.make_way()?;
        let validation = Some(validation.publish()?.into());
        Ok(Finished { validation, ..mix.publish()? })
    }

    /// The rows that are not in the training part, each with its reason.
    fn left_out(&self, pool: &Pool, sides: &[Side]) -> impl Iterator<Item = DroppedRow> {
        let usable = pool.candidates.iter().zip(sides).filter_map(|(candidate, side)| {
            let reason = match side {
                Side::Training => return None,
                Side::Validation => "held out",
                Side::Neither => "beyond its source's share",
            };
            Some(DroppedRow::new(candidate.row, reason, self.sources[candidate.source].name.clone()))
        });
        pool.unusable.iter().cloned().chain(usable)
    }

    fn check(&self) -> Result<()> {
        let sum: f64 = self.weights.iter().sum();
        let has_model = self.text.model.is_some() || self.text.tokenizer.is_some();
        let cause = if self.sources.is_empty() {
            "name the datasets to mix".into()
        } else if self.sources.iter().any(|source| source.input.shard.is_some()) {
            "`--shard`: a mix is shuffled as a whole, so it has no shards".into()
        } else if !self.weights.is_empty() && self.weights.len() != self.sources.len() {
            let weights = counted(self.weights.len() as u64, "weight");
            format!("`--weights` has {weights} for {}", counted(self.sources.len() as u64, "dataset"))
        } else if !self.weights.is_empty() && (!sum.is_normal() || self.weights.iter().any(|&weight| weight < 0.0)) {
            "`--weights` takes numbers that are not negative, and not all 0".into()
        } else if has_model && !matches!(self.size, MixSize::Tokens(_)) {
            "a mix uses `--model` only to count `--tokens`, which is not given".into()
        } else {
            return Ok(());
        };
        Err(Error::Usage(cause))
    }

    fn note_on_text_options(&self) -> Option<String> {
        let TextOptions { chat_template, template_arg, bos, no_eos, date, .. } = &self.text;
        let has_any =
            chat_template.is_some() || !template_arg.is_empty() || *bos != Bos::Auto || *no_eos || date.is_some();
        let counts_tokens = matches!(self.size, MixSize::Tokens(_));
        (has_any && !counts_tokens).then(|| "the options for templates had no effect without `--tokens`".into())
    }

    /// Each source's rows or tokens.
    fn shares(&self, pool: &Pool) -> Vec<u64> {
        let mut sizes = vec![0; self.sources.len()];
        for candidate in &pool.candidates {
            sizes[candidate.source] += candidate.size;
        }
        let total = match self.size {
            MixSize::All => sizes.iter().sum(),
            MixSize::Rows(total) | MixSize::Tokens(total) => total,
        };
        let own_weights = Vec::from_iter(sizes.iter().map(|&size| size as f64));
        draw::shares(if self.weights.is_empty() { &own_weights } else { &self.weights }, total)
    }

    fn contributions(&self, pool: &Pool, drawn: &[usize]) -> Vec<Contribution> {
        let tokens = matches!(self.size, MixSize::Tokens(_)).then_some(0);
        let empty =
            |source: &MixSource| Contribution { name: source.name.clone(), available: 0, rows: 0, tokens, epochs: 0.0 };
        let mut all = Vec::from_iter(self.sources.iter().map(empty));
        for candidate in &pool.candidates {
            all[candidate.source].available += 1;
        }
        for candidate in drawn.iter().map(|&number| pool.candidates[number]) {
            let own = &mut all[candidate.source];
            own.rows += 1;
            own.tokens = own.tokens.map(|tokens| tokens + candidate.size);
            own.epochs = own.rows as f64 / own.available as f64;
        }
        all
    }

    fn plan(&self, sources: &[(Input, Reader)], form: Form, pool: &Pool, drawn: &[usize]) -> Result<Plan> {
        let Self { sources: named, weights, size, holdout, seed, text, output: _, keep } = self.clone();
        let mut settings = Vec::new();
        let mut notes = Vec::new();
        let mut reads = Vec::new();
        for (index, ((input, reader), MixSource { name, .. })) in sources.iter().zip(named).enumerate() {
            notes.extend(input.notes.iter().map(|note| format!("{name}: {note}")));
            if reader.layout.has_responses() && !form.layout.has_responses() {
                notes.push(format!("{name}: each row gives only its chosen or best response"));
            }
            reads.extend(input.dataset.source.local_paths().chain(input.options.indices.clone()));
            settings.push((name, input.settings()?, weights.get(index).copied()));
        }
        if form.has_labels && form.written_layout() == Layout::Chat {
            notes.push("TRL's `KTOTrainer` takes no `messages`, and one of the datasets has whole chats".into());
        }
        let contributions = self.contributions(pool, drawn);
        notes.extend(contributions.iter().map(Contribution::describe));
        let data = pool.tally.digest;
        let job = JobSettings::Mix {
            sources: settings,
            data,
            size,
            holdout,
            seed,
            system: text.system,
            keep: (&keep).into(),
        };
        let details = [("sources".into(), json!(contributions))].into_iter().collect();
        Ok(Plan {
            input: None,
            input_commit: None,
            layout: Some(form.written_layout()),
            token_origin: TokenOrigins::passed_on(sources.iter().map(|(input, _)| input))?,
            notes,
            details,
            reads,
            ..Plan::new(job, &sources[0].0)?
        })
    }

    fn validation_path(&self, format: Format) -> Option<PathBuf> {
        Some(shard_path(self.output.out.as_ref()?, format, Some("validation")))
    }

    /// One that this very job wrote before it was killed is replaced without being asked.
    fn claim_validation(&self, format: Format, plan: &Plan, context: &Context) -> Result<Destination> {
        let mut options = self.output.clone();
        options.out = self.validation_path(format);
        if let Some(path) = &options.out
            && path.exists()
        {
            options.overwrite |= Meta::read(path)?.is_some_and(|meta| meta.plan.settings == plan.settings);
        }
        Destination::claim(&options, None, context)
    }
}

fn note_on_split_of(validation: &Path) -> Option<String> {
    let name = validation.file_name()?.to_str()?;
    let splits = splits_by_name(name);
    (splits.len() > 1).then(|| {
        format!("a reader of the folder would put `{name}` in each of the splits {}, so name the files", quoted(splits))
    })
}
