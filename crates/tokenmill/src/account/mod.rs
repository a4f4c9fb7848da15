//! The account of a job: what it counts as it runs, and what it tells its user at the end.

mod layout;
mod statistics;
mod summary;
mod tally;
pub(crate) mod wording;

pub use layout::Layout;
pub use statistics::Statistics;
pub(crate) use statistics::quantile;
pub use summary::Summary;
pub(crate) use summary::TOKEN_LENGTHS;
pub use tally::{Agreement, Count, DroppedRow};
pub(crate) use tally::{Ledger, Likelihood, Tally, margins};
