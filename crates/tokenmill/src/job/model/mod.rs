//! The jobs that run a model. Each has a read-out, which says what to read from the states and what columns that makes.

mod batches;
mod columns;
mod embed;
mod forward;
mod groups;
mod logprobs;
mod logprobs_read_out;
mod read_out;
mod read_outs;
mod run;
mod saved_adapter;
mod score;
mod score_read_out;
mod scored_pairs;
mod setup;
mod similarity;
mod whole_texts;

pub use embed::Embed;
pub use logprobs::Logprobs;
pub use score::Score;
pub use scored_pairs::ScoredPairs;
pub use similarity::Similarity;
