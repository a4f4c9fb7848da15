//! The flags that several commands have.

use std::path::PathBuf;

use chrono::NaiveDate;
use tokenmill::job::{
    Bos, DeviceChoice, Dtype, EngineChoice, EngineOptions, InputOptions, LabelOptions, Layout, ModelJob, OutputOptions,
    Overflow, Shard, Split, TextOptions, TrainOn,
};

use super::values::{BOS, DTYPES, ENGINES, MODEL_JOBS, OVERFLOW, TRAIN_ON, assignment, layout, one_of};

#[derive(clap::Args)]
#[command(next_help_heading = "Input")]
pub struct InputFlags {
    /// Files, folders or globs, `-` for JSON Lines on standard input, or a Hub dataset id
    #[arg(value_name = "DATA", required = true)]
    data: Vec<String>,
    /// The dataset's config, or a folder or file in one that has no configs
    #[arg(long, value_name = "NAME")]
    config: Option<String>,
    /// A split, sliced as in `datasets`: 'train[-2000:-1000]', 'test[:5%]'
    #[arg(long)]
    split: Option<Split>,
    /// The dataset's branch, tag or commit on the Hub
    #[arg(long, value_name = "REV")]
    revision: Option<String>,
    /// Force a layout, where the column names fit several or none
    #[arg(long, value_parser = layout())]
    layout: Option<Layout>,
    /// Map a column or a message's field to yours: prompt=question, messages=data.turns, role=speaker. `prompt=` says
    /// that there is none
    #[arg(long, value_name = "NAME=YOURS", value_parser = assignment)]
    column: Vec<(String, String)>,
    /// Say what one of your roles means, as in agent=assistant
    #[arg(long, value_name = "YOURS=ROLE", value_parser = assignment)]
    role: Vec<(String, String)>,
    /// Keep rows whose column equals the value, or is a list that holds it
    #[arg(long = "where", value_name = "COLUMN=VALUE", value_parser = assignment)]
    filters: Vec<(String, String)>,
    /// Take the rows that this file lists, in its order
    #[arg(long, value_name = "FILE")]
    indices: Option<PathBuf>,
    /// Take N rows at random: those that torch.randperm draws
    #[arg(long, value_name = "N")]
    sample: Option<u64>,
    /// The seed of --sample, of a mix, and of the order of best-fit rows
    #[arg(long, default_value_t = 0, value_name = "S")]
    seed: u64,
    /// Take the first N rows
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
    /// Take part I of N, counted from 1
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
    /// Drop and list malformed rows, instead of stopping at the first
    #[arg(long)]
    skip_bad_rows: bool,
    /// The largest row that is read
    #[arg(long, value_name = "BYTES", default_value_t = InputOptions::DEFAULT_MAX_ROW_BYTES)]
    max_row_bytes: usize,
}

impl From<InputFlags> for InputOptions {
    fn from(flags: InputFlags) -> Self {
        let mut options = Self::new(flags.data);
        options.config = flags.config;
        options.split = flags.split;
        options.revision = flags.revision;
        options.layout = flags.layout;
        options.column = flags.column;
        options.role = flags.role;
        options.filters = flags.filters;
        options.indices = flags.indices;
        options.sample = flags.sample;
        options.seed = flags.seed;
        options.limit = flags.limit;
        options.shard = flags.shard;
        options.skip_bad_rows = flags.skip_bad_rows;
        options.max_row_bytes = flags.max_row_bytes;
        options
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct TextFlags {
    /// A Hub id or a folder
    #[arg(long, short)]
    model: Option<String>,
    /// The model's branch, tag or commit on the Hub
    #[arg(long, value_name = "REV")]
    model_revision: Option<String>,
    /// Another tokenizer than the model's: a Hub id or a folder
    #[arg(long)]
    tokenizer: Option<String>,
    /// A Jinja file, one of the model's named templates, or: chatml, transcript, starling-llama, starling-yi,
    /// starling-qwen, none
    #[arg(long, value_name = "TEMPLATE")]
    chat_template: Option<String>,
    /// A variable for the template, as in enable_thinking=false. A value that is JSON is read as JSON
    #[arg(long, value_name = "NAME=VALUE", value_parser = assignment)]
    template_arg: Vec<(String, String)>,
    /// A system prompt, for the conversations that have none
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// Where the beginning-of-sequence token comes from
    #[arg(long, value_parser = one_of(BOS), default_value = "auto")]
    bos: Bos,
    /// Append no end-of-sequence token to documents and joined strings
    #[arg(long)]
    no_eos: bool,
    /// The date that a template takes for today [default: the day that the job starts]
    #[arg(long, value_name = "YYYY-MM-DD")]
    date: Option<NaiveDate>,
}

impl From<TextFlags> for TextOptions {
    fn from(flags: TextFlags) -> Self {
        let mut options = Self::default();
        options.model = flags.model;
        options.model_revision = flags.model_revision;
        options.tokenizer = flags.tokenizer;
        options.chat_template = flags.chat_template;
        options.template_arg = flags.template_arg;
        options.system = flags.system;
        options.bos = flags.bos;
        options.no_eos = flags.no_eos;
        options.date = flags.date;
        options
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Tokens")]
pub struct LabelFlags {
    /// Which tokens are labelled
    #[arg(long, value_parser = one_of(TRAIN_ON), default_value = "assistant")]
    train_on: TrainOn,
    /// What to do with a row that is too long
    #[arg(long, value_parser = one_of(OVERFLOW), default_value = "drop")]
    overflow: Overflow,
}

impl From<LabelFlags> for LabelOptions {
    fn from(flags: LabelFlags) -> Self {
        let mut options = Self::default();
        options.train_on = flags.train_on;
        options.overflow = flags.overflow;
        options
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct EngineFlags {
    /// Add another job's columns, from the same pass. Repeatable
    #[arg(long, value_name = "JOB", value_parser = one_of(MODEL_JOBS), value_delimiter = ',')]
    also: Vec<ModelJob>,
    /// What runs the forward pass
    #[arg(long, value_parser = one_of(ENGINES), default_value = "native")]
    engine: EngineChoice,
    /// Where config.json is, for a checkpoint that was published without one
    #[arg(long, value_name = "MODEL")]
    model_config: Option<String>,
    /// The input type of matrix products. Sums, norms and the residual stream are f32 or wider
    #[arg(long, value_parser = one_of(DTYPES), default_value = "auto")]
    dtype: Dtype,
    /// auto, cpu, cuda, cuda:N, or cuda:all for a copy of the model on each card. In transformers, also mps and xpu
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// Hold at most this much of the weights, such as 20GB, and read the rest again for each batch [default: what is free]
    #[arg(long, value_name = "SIZE")]
    weight_memory: Option<bytesize::ByteSize>,
}

impl From<EngineFlags> for EngineOptions {
    fn from(flags: EngineFlags) -> Self {
        let mut options = Self::default();
        options.also = flags.also;
        options.engine = flags.engine;
        options.model_config = flags.model_config;
        options.dtype = flags.dtype;
        options.device = flags.device;
        options.weight_memory = flags.weight_memory.map(|size| size.as_u64());
        options
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub struct OutputFlags {
    /// The result: .parquet, .jsonl, .csv, .safetensors, .pt, .bin, or no extension for a `datasets` folder
    #[arg(long, short, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Replace a result that exists, or unfinished work with other settings
    #[arg(long)]
    overwrite: bool,
}

impl From<OutputFlags> for OutputOptions {
    fn from(flags: OutputFlags) -> Self {
        let mut options = Self::default();
        options.out = flags.out;
        options.overwrite = flags.overwrite;
        options
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub struct KeepFlags {
    /// Source columns to copy to the result, or `all`
    #[arg(long, value_name = "COLUMN,...", value_delimiter = ',')]
    pub keep: Vec<String>,
}
