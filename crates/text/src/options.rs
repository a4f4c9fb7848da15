//! The options that say how rows become tokens.

use chrono::NaiveDate;
use clap::ValueEnum;
use serde::Serialize;
use tokenmill_data::assignment;

#[derive(Clone, Debug, Default, clap::Args, Serialize)]
#[command(next_help_heading = "Model")]
pub struct TextOptions {
    /// A Hub id or a folder
    #[arg(long, short)]
    #[serde(skip)]
    pub model: Option<String>,
    /// The model's branch, tag or commit on the Hub
    #[arg(long, value_name = "REV")]
    #[serde(skip)]
    pub model_revision: Option<String>,
    /// Another tokenizer than the model's: a Hub id or a folder
    #[arg(long)]
    #[serde(skip)]
    pub tokenizer: Option<String>,
    /// A Jinja file, one of the model's named templates, or: chatml, starling-llama, starling-yi, starling-qwen, none
    #[arg(long, value_name = "TEMPLATE")]
    #[serde(skip)]
    pub chat_template: Option<String>,
    /// A variable for the template, as in enable_thinking=false. A value that is JSON is read as JSON
    #[arg(long, value_name = "NAME=VALUE", value_parser = assignment)]
    pub template_arg: Vec<(String, String)>,
    /// A system prompt, for the conversations that have none
    #[arg(long, value_name = "TEXT")]
    pub system: Option<String>,
    /// Where the beginning-of-sequence token comes from
    #[arg(long, value_enum, default_value_t)]
    pub bos: Bos,
    /// Append no end-of-sequence token to documents and joined strings
    #[arg(long)]
    pub no_eos: bool,
    /// The date that a template takes for today [default: the day that the job starts]
    #[arg(long, value_name = "YYYY-MM-DD")]
    pub date: Option<NaiveDate>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Bos {
    /// The template's for a chat, and the tokenizer's for plain text
    #[default]
    Auto,
    /// The tokenizer's on top of the template's
    Add,
    /// Neither
    None,
}

#[derive(Clone, Debug, Default, clap::Args, Serialize)]
#[command(next_help_heading = "Tokens")]
pub struct LabelOptions {
    /// Which tokens are labelled
    #[arg(long, value_enum, default_value_t)]
    pub train_on: TrainOn,
    /// What becomes of a row that is too long
    #[arg(long, value_enum, default_value_t)]
    pub overflow: Overflow,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum TrainOn {
    /// Every assistant turn
    #[default]
    Assistant,
    /// The last assistant turn
    Last,
    /// Every token
    All,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Overflow {
    /// It is dropped and listed
    #[default]
    Drop,
    /// It loses its end
    Right,
    /// It loses its start, but keeps BOS
    Left,
}
