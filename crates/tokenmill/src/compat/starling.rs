//! Starling's script, whose hard-coded values are flags here.

use std::path::PathBuf;

use serde_json::{Map, Value};
use tokenmill_data::sink::{Format, reread_rows};

use super::{Words, spelled};
use crate::output::{beside, write_whole};
use crate::{Context, Dtype, Error, Finished, Result};

/// The script scores this many prompts at a time, and saves one dict for each such batch.
const PROMPTS: usize = 2;
const FAMILIES: [(&str, &str); 3] = [("Llama", "starling-llama"), ("Yi", "starling-yi"), ("Qwen", "starling-qwen")];

#[derive(Clone, Debug, clap::Args)]
#[command(rename_all = "snake_case")]
pub struct Starling {
    /// Ranked rows in Nectar's layout
    #[arg(long, default_value = "evanfrick/random_pre")]
    pub dataset: String,
    #[arg(long, default_value = "val", value_parser = ["train", "pretrain", "val", "debug_train", "debug_val"])]
    pub split: String,
    /// The share of the rows that the split `train` takes
    #[arg(long, default_value_t = 100)]
    pub percentage: u8,
    /// Its tokenizer is used, and `Llama`, `Yi` or `Qwen` in its name picks the format
    #[arg(long, default_value = "meta-llama/Llama-2-7b-chat-hf")]
    pub model_name: String,
    #[arg(long, default_value = "Nexusflow/Starling-RM-7B-regularized")]
    pub reward_model: String,
    /// Where config.json is, if the reward model has none
    #[arg(long)]
    pub model_config: Option<String>,
    /// Longer texts lose their start
    #[arg(long, default_value_t = 2048)]
    pub max_length: usize,
    #[arg(long, default_value = "pretrain_rewards.json")]
    pub out: PathBuf,
    #[arg(long, value_enum, default_value_t)]
    pub dtype: Dtype,
}

impl Starling {
    pub fn run(&self, context: &Context) -> Result<Finished> {
        let Some((_, template)) = FAMILIES.iter().find(|(family, _)| self.model_name.contains(family)) else {
            return Err(Error::Usage(format!("`--model_name {}` names none of Llama, Yi and Qwen", self.model_name)));
        };
        let slice = match self.split.as_str() {
            "train" if self.percentage == 100 => ":-2000".into(),
            "train" => format!(":{}%", self.percentage),
            "pretrain" => "-2000:-1000".into(),
            "val" => "-1000:".into(),
            "debug_train" => ":640".into(),
            _ => "-640:".into(),
        };
        crate::output::refuse_inputs(&self.out, &[self.dataset.clone().into()])?;
        let scores = beside(&self.out, "parquet");
        let words = Words::new("score", &self.dataset, &self.reward_model, scores.display())
            .with("split", format!("train[{slice}]"))
            .with("tokenizer", &self.model_name)
            .maybe("model-config", self.model_config.as_ref())
            .with("chat-template", template)
            .with("bos", "add")
            .with("layers", "all")
            .with("max-length", self.max_length)
            .with("dtype", spelled(self.dtype));
        let mut finished = words.run(context, |_| ())?;

        let (mut batches, mut rows) = (Vec::<Map<String, Value>>::new(), 0);
        reread_rows(&scores, Format::Parquet, |fields| {
            batches.resize_with(rows / PROMPTS + 1, Map::new);
            let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
            for (layer, score) in
                items(&fields["layer_scores"]).iter().flat_map(|text| items(text).into_iter().enumerate())
            {
                let scores =
                    batches[rows / PROMPTS].entry(format!("layer_{layer}")).or_insert(Value::Array(Vec::new()));
                scores.as_array_mut().expect("it was made a list").push(score);
            }
            rows += 1;
            Ok::<_, Error>(())
        })?;
        write_whole(&self.out, &Value::from(batches).to_string())?;
        finished.summary.output = Some(self.out.clone());
        Ok(finished)
    }
}
