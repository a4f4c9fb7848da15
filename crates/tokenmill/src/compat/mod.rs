//! The research scripts' own flags and files. Each script becomes a native command line, which is run and shown.

mod armorm;
mod ches;
mod huginn;
mod starling;

pub use armorm::Armorm;
pub use ches::Ches;
pub use huginn::Huginn;
pub use starling::Starling;

use crate::{Command, Context, Finished, Result};

#[derive(Clone, Debug, clap::Args)]
pub struct Compat {
    #[command(subcommand)]
    pub script: Script,
}

#[derive(Clone, Debug, clap::Subcommand)]
#[command(infer_long_args = true)]
pub enum Script {
    /// ArmoRM's stage-2_prepare.py: embeddings of preference pairs
    Armorm(Armorm),
    /// The CHES paper's compute_preference_similarity.py
    Ches(Ches),
    /// Huginn's preprocess_data_packing.py
    Huginn(Huginn),
    /// Starling's data.py: every layer's reward for ranked answers
    Starling(Starling),
}

impl Compat {
    pub fn run(&self, context: &Context) -> Result<Finished> {
        match &self.script {
            Script::Armorm(script) => script.run(context),
            Script::Ches(script) => script.run(context),
            Script::Huginn(script) => script.run(context),
            Script::Starling(script) => script.run(context),
        }
    }
}

/// A native command line.
struct Words(Vec<String>);

impl Words {
    fn new(command: &str, data: &str, model: &str, out: impl ToString) -> Self {
        let words = Self(vec![command.into(), data.into()]).with("model", model).with("out", out);
        // The scripts replace what they find.
        words.switch("overwrite", true)
    }

    fn with(mut self, flag: &str, value: impl ToString) -> Self {
        self.0.push(format!("--{flag}={}", value.to_string()));
        self
    }

    fn maybe(self, flag: &str, value: Option<impl ToString>) -> Self {
        value.into_iter().fold(self, |words, value| words.with(flag, value))
    }

    fn switch(mut self, flag: &str, is_on: bool) -> Self {
        self.0.extend(is_on.then(|| format!("--{flag}")));
        self
    }

    /// A GPU by its index where there are any, as the scripts choose.
    fn device(self, index: Option<usize>) -> Self {
        self.with(
            "device",
            index.filter(|_| tokenmill_model::has_gpu()).map_or("cpu".into(), |index| format!("cuda:{index}")),
        )
    }

    /// Runs it, once `adjust` has set what no flag does.
    fn run(&self, context: &Context, adjust: impl FnOnce(&mut Command)) -> Result<Finished> {
        let mut command = Command::from_words(&self.0)?;
        adjust(&mut command);
        Ok(self.shown_in(command.run(context)?))
    }

    fn shown_in(&self, mut finished: Finished) -> Finished {
        let quote = |word: &str| shlex::try_quote(word).unwrap_or_default().into_owned();
        let word = |word: &String| match word.split_once('=').filter(|_| word.starts_with("--")) {
            Some((flag, value)) => format!("{flag}{}{}", if value.starts_with('-') { '=' } else { ' ' }, quote(value)),
            None => quote(word),
        };
        let line = self.0.iter().map(word).collect::<Vec<_>>().join(" ");
        finished.summary.notes.push(format!("the native command is: tokenmill {line}"));
        finished
    }
}

/// What follows the last `/`.
fn last_part(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}

/// The name of a value on the command line.
fn spelled(value: impl clap::ValueEnum) -> String {
    value.to_possible_value().expect("no value is hidden").get_name().into()
}
