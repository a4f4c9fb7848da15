//! Exact, fast dataset preparation and scoring for LLM post-training.
//!
//! A job is a [`Command`], which has the options of the command line, run in a [`Context`]:
//!
//! ```no_run
//! use tokenmill::{Command, Context};
//!
//! let words = "similarity pairs.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --out ches.parquet".split(' ');
//! let finished = Command::from_words(words)?.run(&Context::default())?;
//! println!("{}", finished.summary);
//! # Ok::<(), tokenmill::Error>(())
//! ```

mod arrays;
mod command;
pub mod compat;
mod context;
mod error;
mod input;
pub mod jobs;
mod ordered;
mod output;
mod peak;
mod report;
mod statistics;
mod stored;
mod summary;
mod tally;

pub use command::Command;
pub use context::{Context, Loaded, Progress};
pub use error::{Error, Result};
pub use input::KeepOptions;
pub use output::{Finished, OutputOptions};
pub use peak::Peak;
pub use report::Report;
pub use statistics::Statistics;
pub use summary::Summary;
pub use tally::{Agreement, Count, DroppedRow};
pub use tokenmill_data::{InputOptions, Layout, Memory};
pub use tokenmill_hub::Hub;
pub use tokenmill_model::{Device, Dtype, Profile};
pub use tokenmill_text::{Bos, LabelOptions, Overflow, TextOptions, TrainOn};
