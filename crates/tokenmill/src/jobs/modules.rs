//! `modules`: a checkpoint's modules, from its headers alone.

use serde_json::json;

use super::model::open_checkpoint;
use crate::statistics::grouped;
use crate::{Context, Finished, Result, Summary};

#[derive(Clone, Debug, clap::Args)]
#[command(group(clap::ArgGroup::new("which").required(true).args(["name", "model"])))]
pub struct Modules {
    /// A Hub id or a folder
    #[arg(value_name = "MODEL")]
    pub name: Option<String>,
    /// The same, as the other commands take it
    #[arg(long, short)]
    pub model: Option<String>,
    /// The model's branch, tag or commit on the Hub
    #[arg(long, value_name = "REV")]
    pub model_revision: Option<String>,
    /// Where config.json is, for a checkpoint that was published without one
    #[arg(long, value_name = "MODEL")]
    pub model_config: Option<String>,
    #[arg(long, value_enum, default_value_t)]
    pub format: Listing,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Listing {
    /// Names, shapes and parameter counts
    #[default]
    Table,
    /// What kronfluence's `Analyzer.get_module_summary` returns
    Kronfluence,
}

impl Modules {
    pub fn run(&self, context: &Context) -> Result<Finished> {
        let name = self.name.as_deref().or(self.model.as_deref());
        let checkpoint = open_checkpoint(name, self.model_revision.as_deref(), self.model_config.as_deref(), context)?;
        let modules = checkpoint.modules();
        let total: u64 =
            modules.iter().filter(|module| checkpoint.stores(module)).map(|module| module.parameters()).sum();
        let width = modules.iter().map(|module| module.name.len()).max().unwrap_or(0);
        let lines = modules.iter().map(|module| match self.format {
            Listing::Kronfluence => {
                // transformers gives GPT-NeoX's head the usual name as it loads it.
                let name = if module.name == "embed_out" { "lm_head" } else { &module.name };
                format!("Module Name: `{name}`, Module: {}\n", module.repr(&checkpoint.config))
            }
            Listing::Table => {
                let shape = format!("{:?}{}", module.shape, if module.bias { " + bias" } else { "" });
                let parameters = if checkpoint.stores(module) { grouped(module.parameters()) } else { "tied".into() };
                format!("{:width$}  {shape:<22} {parameters:>14}\n", module.name)
            }
        });
        let text = match self.format {
            Listing::Kronfluence => format!("==Model Summary==\n{}", lines.collect::<String>()),
            Listing::Table => format!(
                "{}\n{} parameters ({})\n",
                lines.collect::<String>(),
                grouped(total),
                checkpoint.config.model_type
            ),
        };
        let listed = modules
            .iter()
            .map(|module| json!({"name": module.name, "shape": module.shape, "parameters": module.parameters()}));
        let details = [("modules".into(), listed.collect()), ("parameters".into(), total.into())].into_iter().collect();
        let summary = Summary { command: "modules".into(), details, ..Summary::default() };
        Ok(Finished { summary, text: Some(crate::summary::printable(&text)), ..Finished::default() })
    }
}
