//! Showing a script's job as the native command that does the same.

use std::fmt::Display;

use serde::Serialize;
use serde_json::json;
use tokenmill_record::shell_word;

use crate::Finished;
use crate::job::{Bos, EngineOptions, InputOptions, Job, Layers, OutputOptions, TextOptions};

/// Adds the command to the summary's notes. It spells the jobs and options that the scripts use.
pub(super) fn note_native_command(job: &Job, finished: &mut Finished) {
    let line = match job {
        Job::Similarity(job) => Line::new("similarity", &job.input, &job.text, &job.output)
            .flag("max-length", job.max_length)
            .engine(&job.engine),
        Job::Embed(job) => Line::new("embed", &job.input, &job.text, &job.output)
            .flag("max-length", job.max_length)
            .engine(&job.engine),
        Job::Score(job) => Line::new("score", &job.input, &job.text, &job.output)
            .optional("layers", (job.layers != Layers::Last).then(|| name_of(job.layers)))
            .optional("max-length", job.max_length)
            .engine(&job.engine),
        Job::Pack(job) => Line::new("pack", &job.input, &job.text, &job.output)
            .flag("seq-len", job.seq_len)
            .optional("strategy", job.strategy.map(name_of)),
        Job::Tokenize(job) => Line::new("tokenize", &job.input, &job.text, &job.output)
            .optional("max-length", job.max_length)
            .flag("overflow", name_of(job.labels.overflow))
            .switch("pad", job.pad),
        _ => unreachable!("no script becomes another job"),
    };
    finished.summary.notes.push(format!("the native command is: {}", line.0));
    if matches!(job, Job::Embed(job) if job.input.shuffle) {
        finished.summary.notes.push("that command does not shuffle first, so its shards hold other rows".into());
    }
}

struct Line(String);

impl Line {
    fn new(command: &str, input: &InputOptions, text: &TextOptions, output: &OutputOptions) -> Self {
        let data: Vec<String> = input.data.iter().map(|name| shell_word(name)).collect();
        let mut line = Self(format!("tokenmill {command} {}", data.join(" ")))
            .optional("model", text.model.as_ref())
            .optional("out", output.out.as_ref().map(|out| out.display()))
            .switch("overwrite", output.overwrite)
            .optional("config", input.config.as_ref())
            .optional("split", input.split.clone().map(String::from))
            .optional("layout", input.layout);
        for (flag, assignments) in [("column", &input.column), ("where", &input.filters)] {
            for (name, value) in assignments {
                line = line.flag(flag, format!("{name}={value}"));
            }
        }
        if let Some(rows) = input.sample {
            line = line.flag("sample", rows).flag("seed", input.seed);
        }
        line.optional("limit", input.limit)
            .optional("shard", input.shard.map(|shard| format!("{}/{}", shard.index, shard.count)))
            .optional("tokenizer", text.tokenizer.as_ref())
            .optional("chat-template", text.chat_template.as_ref())
            .optional("system", text.system.as_ref())
            .optional("bos", (text.bos != Bos::Auto).then(|| name_of(text.bos)))
    }

    fn engine(self, engine: &EngineOptions) -> Self {
        self.optional("model-config", engine.model_config.as_ref())
            .flag("dtype", engine.dtype)
            .flag("device", String::from(engine.device))
    }

    fn flag(self, name: &str, value: impl Display) -> Self {
        let value = value.to_string();
        // After a space, such a value would be taken for a flag.
        let separator = if value.starts_with('-') { '=' } else { ' ' };
        Self(format!("{} --{name}{separator}{}", self.0, shell_word(&value)))
    }

    fn optional(self, name: &str, value: Option<impl Display>) -> Self {
        match value {
            Some(value) => self.flag(name, value),
            None => self,
        }
    }

    fn switch(self, name: &str, is_on: bool) -> Self {
        if is_on { Self(format!("{} --{name}", self.0)) } else { self }
    }
}

/// A choice has the same name in a flag as in JSON.
fn name_of(choice: impl Serialize) -> String {
    json!(choice).as_str().unwrap_or_default().into()
}
