//! `convert`: the rows in TRL's layouts.

use serde::Serialize;
use serde_json::{Value, json};
use tokenmill_data::{Fields, InputOptions, Layout, Message, Record};

use crate::input::{Chunk, Input, JsonColumns, Pass};
use crate::output::{Destination, Output, Plan, ResultTable};
use crate::{Context, Finished, KeepOptions, OutputOptions, Result};

#[derive(Clone, Debug, clap::Args, Serialize)]
pub struct Convert {
    #[command(flatten)]
    #[serde(skip)]
    pub input: InputOptions,
    /// A system prompt, for the conversations that have none
    #[arg(long, value_name = "TEXT")]
    pub system: Option<String>,
    #[command(flatten)]
    #[serde(skip)]
    pub output: OutputOptions,
    #[command(flatten)]
    pub keep: KeepOptions,
}

impl Convert {
    pub fn run(&self, context: &Context) -> Result<Finished> {
        let destination = Destination::claim(&self.output, self.input.shard)?;
        let mut input = Input::open(&self.input, context)?;
        let reader = input.reader(&Layout::ALL)?;
        let convert = |fields| {
            let mut record = reader.read(fields)?;
            if let (Record::Chat(chat), Some(system)) = (&mut record, &self.system) {
                chat.default_system(system);
            }
            Ok(trl_fields(record, reader.layout))
        };
        let own = JsonColumns::survey(&input, convert)?;
        let table = ResultTable::new(
            destination.format,
            "row",
            own.fields(None).collect(),
            JsonColumns::kept(&input, &self.keep)?,
            &input,
        )?;
        Output::begin(destination, Plan::new("convert", self, &input)?, &table.table, Some(&input))?.fill(|output| {
            let pass = Pass { skip: output.tally().rows_read, keep: Some(&table.keep), ..input.pass("converting") };
            let row = |fields, _: &mut _| convert(fields).map(|fields| own.take(fields));
            input.process(pass, row, |outcomes| table.json_part(Chunk::from_iter(outcomes)), |part| output.write(part))
        })
    }
}

pub(super) fn trl_fields(record: Record, layout: Layout) -> Fields {
    let named = |columns: Vec<(&str, Value)>| columns.into_iter().map(|(name, value)| (name.into(), value)).collect();
    let chat = match record {
        Record::Document(text) => return named(vec![("text", text.into())]),
        Record::Completion { prompt, completion } => {
            return named(vec![("prompt", prompt.into()), ("completion", completion.into())]);
        }
        Record::Chat(chat) => chat,
    };
    let list = |messages: &[Message]| Value::from_iter(messages.iter().map(Message::to_json));
    let response = |index: usize| list(&chat.responses[index]);
    let mut columns = match layout {
        Layout::Pair | Layout::AlpacaFarm => {
            vec![("prompt", list(&chat.prompt)), ("chosen", response(0)), ("rejected", response(1))]
        }
        Layout::Ranked => {
            let ranks = chat.ranks.iter().any(Option::is_some).then(|| ("ranks", json!(chat.ranks)));
            [("prompt", list(&chat.prompt)), ("responses", (0..chat.responses.len()).map(response).collect())]
                .into_iter()
                .chain(ranks)
                .collect()
        }
        Layout::Completion => {
            // This layout learns nothing of its prompt, and needs no weights to say so.
            let prompt: Vec<_> =
                chat.prompt.iter().map(|message| Message { learned: true, ..message.clone() }).collect();
            vec![("prompt", list(&prompt)), ("completion", response(0))]
        }
        _ => vec![("messages", chat.conversations().flatten().map(Message::to_json).collect())],
    };
    columns.extend((!chat.tools.is_empty()).then(|| ("tools", chat.tools.into())));
    columns.extend((!chat.template_args.is_empty()).then(|| ("chat_template_kwargs", chat.template_args.into())));
    named(columns)
}
