//! The script that prepares embeddings for ArmoRM's gating network.

use super::shared::{Dtype, gpu_or_cpu, last_part, parse, read_pairs_as_script, replacing, run_and_show};
use crate::job::{Bos, Embed, InputOptions, TextOptions};
use crate::{Context, Error, Finished, Result};

#[derive(Clone, Debug, clap::Args)]
#[command(rename_all = "snake_case")]
pub struct Armorm {
    /// A Hub id or a folder
    #[arg(long, default_value = "sfairXC/FsfairX-LLaMA3-RM-v0.1")]
    pub model_path: String,
    /// Has no effect: the gating token is found from the template
    #[arg(long, default_value = "llama3")]
    pub model_family: String,
    /// A Hub id or a folder
    #[arg(long, default_value = "RLHFlow/UltraFeedback-preference-standard")]
    pub dataset_path: String,
    /// Keep the rows whose `source` is this
    #[arg(long)]
    pub source: Option<String>,
    #[arg(long, default_value = "train")]
    pub dataset_split: String,
    #[arg(long, default_value_t = 1)]
    pub n_shards: u64,
    /// Counted from 1
    #[arg(long, default_value_t = 1)]
    pub shard_idx: u64,
    /// The GPU's index. With no GPU, the CPU runs it
    #[arg(long, default_value_t = 0)]
    pub device: usize,
    /// Longer pairs are dropped and listed
    #[arg(long, default_value_t = 8192)]
    pub seq_len: usize,
    #[arg(long, value_enum, default_value = "bf16")]
    pub dtype: Dtype,
}

impl Armorm {
    pub fn run(&self, context: &Context) -> Result<Finished> {
        let home = std::env::home_dir().ok_or_else(|| Error::Failed("HOME is not set".into()))?;
        let name = [Some(last_part(&self.dataset_path)), self.source.as_deref(), Some(&self.dataset_split)];
        let name = name.into_iter().flatten().collect::<Vec<_>>().join("-");
        let out =
            format!("{}/data/ArmoRM/embeddings/{}/{name}.safetensors", home.display(), last_part(&self.model_path));
        let mut job = Embed::new(InputOptions::new([&self.dataset_path]), TextOptions::new(&self.model_path));
        job.output = replacing(out);
        job.input.split = Some(parse("--dataset_split", &self.dataset_split)?);
        if let Some(source) = &self.source {
            job.input.filters.push(("source".into(), source.clone()));
        }
        if self.n_shards > 1 {
            job.input.shuffle = true;
            job.input.shard =
                Some(parse("--shard_idx and --n_shards", &format!("{}/{}", self.shard_idx, self.n_shards))?);
        }
        if !self.model_path.ends_with("FsfairX-LLaMA3-RM-v0.1") {
            job.text.bos = Bos::Add;
        }
        job.max_length = self.seq_len;
        job.engine.dtype = self.dtype.into();
        job.engine.device = gpu_or_cpu(Some(self.device));
        read_pairs_as_script(&mut job.input, context)?;
        run_and_show(job, context)
    }
}
