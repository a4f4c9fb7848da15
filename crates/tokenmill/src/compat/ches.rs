//! The CHES paper's script.

use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};

use tokenmill_data::sink::{Format, reread_rows};
use tokenmill_data::{Unread, column_key};

use super::shared::{Dtype, gpu_or_cpu, last_part, parse, read_pairs_as_script, replacing, run_and_show};
use crate::job::{InputOptions, Similarity, TextOptions};
use crate::output::write_whole;
use crate::{Context, Error, Finished, Hub, Result, Statistics, Summary};

/// Each key of the result, its heading in the log, and the sign that the log gives it.
const LOGGED: [(&str, &str, f64); 4] = [
    ("minus_normalized_edit_distances", "Normalized edit distance of preferred and dispreferred outputs", -1.0),
    ("ches_scores", "CHES Scores:", 1.0),
    ("ln_ches_scores", "Length-Normalized CHES Scores:", 1.0),
    ("last_hidden_embedding_inner_prods", "Last Hidden Embedding Inner Products:", 1.0),
];

#[derive(Clone, Debug, clap::Args)]
#[command(rename_all = "snake_case", allow_negative_numbers = true)]
pub struct Ches {
    #[arg(long, default_value = "outputs/pref_similarity")]
    pub output_dir: PathBuf,
    /// The Hub's cache
    #[arg(long)]
    pub cache_dir: Option<PathBuf>,
    /// Show the log, and write no file of it
    #[arg(long)]
    pub dont_save_logs: bool,
    #[arg(long, default_value = "allenai/OLMo-1B-hf")]
    pub model: String,
    /// A Hub id or a JSON file
    #[arg(long, default_value = "tatsu-lab/alpaca_farm")]
    pub dataset: String,
    /// The dataset's name in the output folder's
    #[arg(long, default_value = "")]
    pub custom_dataset_display_name: String,
    /// Below 0, every row
    #[arg(long, default_value_t = -1)]
    pub num_train_samples: i64,
    /// Below 1, a random seed
    #[arg(long, default_value_t = -1)]
    pub train_samples_random_seed: i64,
    /// Below 1, no limit
    #[arg(long, default_value_t = 512)]
    pub max_input_length: i64,
    #[arg(long, default_value = "chosen")]
    pub chat_chosen_field: String,
    #[arg(long, default_value = "rejected")]
    pub chat_rejected_field: String,
    /// Below 0, or with no GPU, the CPU runs it
    #[arg(long, default_value_t = -1)]
    pub gpu_id: i64,
    #[arg(long, value_enum, default_value = "f32")]
    pub dtype: Dtype,
}

impl Ches {
    pub fn run(&self, context: &Context) -> Result<Finished> {
        let shown = Some(self.custom_dataset_display_name.as_str()).filter(|name| !name.is_empty());
        let folder =
            self.output_dir.join(format!("{}_{}", last_part(&self.model), shown.unwrap_or(last_part(&self.dataset))));
        let out = folder.join("results_samples.pt");
        let mut job = Similarity::new(self.input()?, TextOptions::new(&self.model));
        job.output = replacing(&out);
        job.max_length = self.max_input_length.try_into().unwrap_or(0);
        job.as_script = true;
        job.engine.dtype = self.dtype.into();
        job.engine.device = gpu_or_cpu(self.gpu_id.try_into().ok());

        let hub = Hub { cache: self.cache_dir.clone().or(context.hub.cache.clone()), ..context.hub.clone() };
        let context = Context { hub, ..context.clone() };
        let columns = read_pairs_as_script(&mut job.input, &context)?;
        if columns.contains(&"query".into()) && column_key(columns.iter(), "prompt").is_some() {
            job.input.column.push(("prompt".into(), "query".into()));
        }
        let mut finished = run_and_show(job, &context)?;
        let log = self.log(&out, &finished.summary)?;
        if !self.dont_save_logs {
            let time = chrono::Utc::now().format("%Y_%m_%d-%H_%M_%S");
            write_whole(&folder.join(format!("log_samples_{}_{time}.log", self.num_train_samples)), &log)?;
        }
        finished.text = Some(log);
        Ok(finished)
    }

    fn input(&self) -> Result<InputOptions> {
        let mut input = InputOptions::new([&self.dataset]);
        match self.dataset.as_str() {
            "tatsu-lab/alpaca_farm" => input.config = Some("alpaca_human_preference".into()),
            "HuggingFaceH4/ultrafeedback_binarized" => input.split = Some(parse("--dataset", "train_prefs")?),
            _ => {}
        }
        for (ours, theirs) in [("chosen", &self.chat_chosen_field), ("rejected", &self.chat_rejected_field)] {
            if ours != theirs {
                input.column.push((ours.into(), theirs.clone()));
            }
        }
        if let Ok(rows) = u64::try_from(self.num_train_samples) {
            input.sample = Some(rows);
            input.seed = match self.train_samples_random_seed {
                seed @ 1.. => seed as u64,
                _ => RandomState::new().hash_one(0) >> 32,
            };
        }
        Ok(input)
    }

    fn log(&self, result: &Path, summary: &Summary) -> Result<String> {
        let mut columns = LOGGED.map(|_| Vec::new());
        reread_rows(result, Format::Torch, Unread::NONE, |fields| {
            for (values, (key, _, sign)) in columns.iter_mut().zip(LOGGED) {
                // Adding zero turns -0.0 into 0.0.
                values.extend(fields[key].as_f64().map(|value| sign * value + 0.0));
            }
            Ok::<_, Error>(())
        })?;
        let mut log = format!("Model: '{}', Dataset: '{}'\n", self.model, self.dataset);
        log += &format!(
            "Original number of samples: {}\nNumber of samples after filtering: {}\n",
            summary.rows_read, summary.rows_written
        );
        for (mut values, (_, heading, _)) in columns.into_iter().zip(LOGGED) {
            if let Some(Statistics { mean, min, q25, q75, max, .. }) = Statistics::of(&mut values) {
                // PyTorch's median is the lower of the two middle values.
                let figures =
                    [mean, min, q25, values[(values.len() - 1) / 2], q75, max].map(|figure| f64::from(figure as f32));
                let labels = ["Mean", "Min", "25th percentile", "Median", "75th percentile", "Max"];
                let line: Vec<_> =
                    labels.iter().zip(figures).map(|(label, figure)| format!("{label}: {figure:?}")).collect();
                log += &format!("\n{heading}\n{}\n", line.join(" , "));
            }
        }
        Ok(log)
    }
}
