//! `select`: the source rows that a score picks.

mod choice;

use choice::Scored;
pub use choice::{Amount, Choice};
use serde::Serialize;
use tokenmill_data::{Chat, InputOptions, Layout, Record, Rejection, Selection};
use xxhash_rust::xxh3::xxh3_64;

use super::convert::trl_fields;
use crate::input::{Chunk, Input, JsonColumns, Outcome, Pass};
use crate::output::{Destination, META, Meta, Output, Plan, ResultTable};
use crate::statistics::counted;
use crate::stored::check_origin;
use crate::{Context, Error, Finished, KeepOptions, OutputOptions, Result};

#[derive(Clone, Debug, clap::Args, Serialize)]
pub struct Select {
    #[command(flatten)]
    #[serde(skip)]
    pub input: InputOptions,
    #[command(flatten)]
    pub choice: Choice,
    #[command(flatten)]
    #[serde(skip)]
    pub output: OutputOptions,
    #[command(flatten)]
    pub keep: KeepOptions,
}

impl Select {
    pub fn run(&self, context: &Context) -> Result<Finished> {
        let destination = Destination::claim(&self.output, self.input.shard)?;
        let (meta, scored) = (Meta::read(&self.choice.scores)?, self.choice.read_scores()?);
        let options = meta
            .as_ref()
            .and_then(|meta| meta.plan.input.as_ref())
            .map_or(self.input.clone(), |theirs| self.input.clone().read_like(theirs));
        // Ranks are over all the rows, so a shard is cut from those that are picked.
        let options = InputOptions { shard: None, ..options };
        let mut input = Input::open(&options, context)?;
        match &meta {
            Some(meta) => {
                check_origin(&input, &self.choice.scores, meta, scored.iter().map(|each| each.row).collect())?
            }
            None => input
                .notes
                .push(format!("no .{META} lies beside the scores, so nothing shows that they came from this input")),
        }
        let makes_pairs = scored.first().is_some_and(|first| first.extremes.is_some());
        if self.choice.min_margin.is_some() && !makes_pairs {
            return Err(Error::Usage(format!(
                "`--min-margin` needs a score for each response, and `{}` has one for each row",
                self.choice.by
            )));
        }
        let picked = self.choice.pick(scored, &mut input)?;
        let mut rows: Vec<u64> = picked.keys().copied().collect();
        rows.sort_unstable();
        input.dataset.selection = Selection::of_rows(&input.dataset.source, rows.clone())?;

        let reader =
            makes_pairs.then(|| input.reader(&[Layout::Pair, Layout::AlpacaFarm, Layout::Ranked])).transpose()?;
        let chat = |fields| match reader.as_ref().map(|reader| reader.read(fields)).transpose()? {
            Some(Record::Chat(chat)) => Ok::<_, Rejection>(chat),
            _ => Ok(Chat::default()),
        };
        let every_pair = |fields| {
            chat(fields).map(|chat| {
                trl_fields(Record::Chat(Chat { responses: vec![chat.responses.concat(); 2], ..chat }), Layout::Pair)
            })
        };
        let (own, keep) = match makes_pairs {
            true => (JsonColumns::survey(&input, every_pair)?, JsonColumns::kept(&input, &self.keep)?),
            false if self.keep.keep.is_empty() => (JsonColumns::default(), JsonColumns::survey(&input, Ok)?),
            false => (JsonColumns::default(), JsonColumns::kept(&input, &self.keep)?),
        };
        let table = ResultTable::new(destination.format, "row", own.fields(None).collect(), keep, &input)?;
        let swapped = picked.values().filter(|each| each.value > 0.0 && each.extremes == Some((1, 0))).count();
        if swapped > 0 && input.layout.is_some_and(|layout| Layout::PAIRS.contains(&layout)) {
            input.notes.push(format!("the scores swap chosen and rejected in {}", counted(swapped as u64, "pair")));
        }
        let mut plan = Plan::new("select", self, &input)?;
        plan.set("scores", xxh3_64(bytemuck::cast_slice(&rows)));
        plan.reads.push(self.choice.scores.clone());
        if let Some(shard) = self.input.shard {
            let own = shard.of(rows.len() as u64);
            plan.input.iter_mut().for_each(|input| input.shard = Some(shard));
            input.dataset.selection =
                Selection::of_rows(&input.dataset.source, rows[own.start as usize..own.end as usize].into())?;
        }
        let pair = |outcome: Outcome<Chat>| {
            let Scored { extremes, value, .. } = picked[&outcome.row];
            outcome.and_then(|chat| {
                let Some((best, worst)) = extremes else { return Ok(Vec::new()) };
                if value == 0.0 {
                    return Err("no response scores above another");
                }
                let responses =
                    [best, worst].map(|index| chat.responses.get(index).cloned()).into_iter().collect::<Option<_>>();
                Ok(own.take(trl_fields(
                    Record::Chat(Chat { responses: responses.ok_or("more scores than responses")?, ..chat }),
                    Layout::Pair,
                )))
            })
        };
        Output::begin(destination, plan, &table.table, Some(&input))?.fill(|output| {
            let pass = Pass { skip: output.tally().rows_read, keep: Some(&table.keep), ..input.pass("selecting") };
            let part = |outcomes: Vec<_>| table.json_part(outcomes.into_iter().map(pair).collect::<Chunk<_>>());
            input.process(pass, |fields, _| chat(fields), part, |part| output.write(part))
        })
    }
}
