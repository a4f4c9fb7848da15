//! Every job, under its name.

use std::ffi::OsString;

use clap::{FromArgMatches, Subcommand};

use crate::compat::Compat;
use crate::jobs::*;
use crate::{Context, Error, Finished, OutputOptions, Report, Result};

macro_rules! commands {
    ($($(#[$help:meta])* $name:ident,)*) => {
        #[derive(Clone, Debug, Subcommand)]
        #[non_exhaustive]
        pub enum Command {
            $($(#[$help])* $name($name),)*
        }

        impl Command {
            pub fn run(&self, context: &Context) -> Result<Finished> {
                match self {
                    $(Self::$name(job) => job.run(context),)*
                }
            }
        }
    };
}

commands! {
    /// CHES and other similarity scores for each preference pair
    #[command(after_help = "Example:\n  tokenmill similarity pairs.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --out ches.parquet")]
    Similarity,
    /// The hidden states of each conversation's last token and gating token
    #[command(after_help = "Example:\n  tokenmill embed pairs.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --out states.safetensors")]
    Embed,
    /// A reward model's score for each response
    #[command(after_help = "Example:\n  tokenmill score pairs.jsonl --model RLHFlow/ArmoRM-Llama3-8B-v0.1 --group-by subset --out rewards.parquet")]
    Score,
    /// The log-probability of each response, as DPO's reference model gives it
    #[command(after_help = "Example:\n  tokenmill logprobs pairs.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --out reference.parquet")]
    Logprobs,
    /// Token ids, masks and labels for each row
    #[command(after_help = "Example:\n  tokenmill tokenize chats.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --max-length 4096 --out tokens")]
    Tokenize,
    /// Rows of one length, packed from documents or chats
    #[command(after_help = "Example:\n  tokenmill pack 'corpus/*.jsonl.gz' --model HuggingFaceTB/SmolLM2-135M-Instruct --seq-len 2048 --out packed")]
    Pack,
    /// The source rows that a score picks
    #[command(after_help = "Example:\n  tokenmill select pairs.jsonl --scores ches.parquet --by ln_ches --lowest 5% --out distinct.jsonl")]
    Select,
    /// A dataset's layout, counts, bad rows and duplicates, and with a model its token lengths
    #[command(after_help = "Example:\n  tokenmill inspect chats.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct")]
    Inspect,
    /// The rows in TRL's layouts
    #[command(after_help = "Example:\n  tokenmill convert sharegpt.json --out chats.parquet")]
    Convert,
    /// A few rows as the model will see them
    #[command(after_help = "Example:\n  tokenmill preview chats.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --limit 1")]
    Preview,
    /// One HTML page about a result
    #[command(after_help = "Example:\n  tokenmill report ches.parquet --out ches.html")]
    Report,
    /// A checkpoint's modules and shapes, from its headers alone
    #[command(after_help = "Example:\n  tokenmill modules EleutherAI/pythia-70m --format kronfluence")]
    Modules,
    /// One result from its shards
    #[command(after_help = "Example:\n  tokenmill merge ches-*-of-00004.parquet --out ches.parquet")]
    Merge,
    /// A research script's job, with its own flags and files
    #[command(after_help = "Example:\n  tokenmill compat ches --model allenai/OLMo-1B-hf --dataset pairs.json --output_dir outputs")]
    Compat,
}

impl Command {
    /// The options of a command whose result can also be had in memory.
    pub fn output(&self) -> Option<&OutputOptions> {
        Some(match self {
            Self::Similarity(Similarity { job, .. })
            | Self::Embed(Embed { job, .. })
            | Self::Score(Score { job, .. })
            | Self::Logprobs(Logprobs { job, .. }) => &job.output,
            Self::Tokenize(Tokenize { output, .. })
            | Self::Pack(Pack { output, .. })
            | Self::Select(Select { output, .. })
            | Self::Convert(Convert { output, .. })
            | Self::Merge(Merge { output, .. }) => output,
            _ => return None,
        })
    }

    /// Reads a command line, without the program's name.
    pub fn from_words(words: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> Result<Self> {
        let parser =
            Self::augment_subcommands(clap::Command::new("tokenmill").no_binary_name(true).subcommand_required(true));
        let parsed = parser.try_get_matches_from(words).and_then(|matches| Self::from_arg_matches(&matches));
        parsed.map_err(|error| {
            let message = error.to_string();
            Error::Usage(
                message.split("\n\nUsage:").next().unwrap_or_default().trim_start_matches("error: ").trim_end().into(),
            )
        })
    }
}
