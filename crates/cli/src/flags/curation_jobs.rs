//! The flags of the jobs that choose, clean and mix rows.

use std::path::PathBuf;

use tokenmill::job::{
    Amount, Choice, Dedup, InputOptions, Mix, MixSize, MixSource, Quantile, Rank, Scores, Select, SelectedResponses,
    Split,
};

use super::groups::{InputFlags, KeepFlags, OutputFlags, TextFlags};
use super::values::{SELECTED_RESPONSES, one_of};

#[derive(clap::Args)]
pub struct SelectFlags {
    #[command(flatten)]
    input: InputFlags,
    #[command(flatten)]
    choice: ChoiceFlags,
    /// Write the results' columns too
    #[arg(long, requires = "scores")]
    with_scores: bool,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    keep: KeepFlags,
}

impl From<SelectFlags> for Select {
    fn from(flags: SelectFlags) -> Self {
        let mut job = Self::new(flags.input.into(), flags.choice.into());
        job.with_scores = flags.with_scores;
        job.keep = flags.keep.keep;
        job.output = flags.output.into();
        job
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Choice")]
#[command(group(clap::ArgGroup::new("rank").args(["lowest", "highest", "around"])))]
struct ChoiceFlags {
    /// A job's result for DATA. Repeatable. NAME.COLUMN names its columns
    #[arg(long, value_name = "[NAME=]FILE")]
    scores: Vec<PathBuf>,
    /// Only rows for which this Jinja expression holds: "perplexities < quantile('perplexities', 0.9)"
    #[arg(long = "if", value_name = "EXPR", allow_hyphen_values = true)]
    condition: Option<String>,
    /// The column or expression to rank by [default: scores]
    #[arg(long, value_name = "EXPR", allow_hyphen_values = true)]
    by: Option<String>,
    /// The rows with the lowest values: a number, or a share such as 5%
    #[arg(long, value_name = "N")]
    lowest: Option<Amount>,
    /// The rows with the highest values
    #[arg(long, value_name = "N")]
    highest: Option<Amount>,
    /// The --count rows around this quantile, from 0 to 1
    #[arg(long, value_name = "QUANTILE", requires = "count")]
    around: Option<Quantile>,
    /// How many rows --around takes
    #[arg(long, value_name = "N", requires = "around")]
    count: Option<Amount>,
    /// Only rows whose value is at least this
    #[arg(long, value_name = "X", allow_hyphen_values = true)]
    min: Option<f64>,
    /// Only rows whose value is at most this
    #[arg(long, value_name = "X", allow_hyphen_values = true)]
    max: Option<f64>,
    /// Only pairs whose best response leads the worst by at least this
    #[arg(long, value_name = "X")]
    min_margin: Option<f64>,
    /// What to write when each response has a score [default: pair]
    #[arg(long, value_parser = one_of(SELECTED_RESPONSES))]
    responses: Option<SelectedResponses>,
    /// The response with the lowest value is the best
    #[arg(long)]
    lower_is_better: bool,
    /// Drop a pair whose rejected response scores best, instead of swapping its sides
    #[arg(long)]
    drop_swapped: bool,
}

impl From<ChoiceFlags> for Choice {
    fn from(flags: ChoiceFlags) -> Self {
        let mut choice = Self::new(flags.scores.iter().map(|word| Scores::parse(word)));
        choice.condition = flags.condition;
        choice.lower_is_better = flags.lower_is_better;
        choice.drop_swapped = flags.drop_swapped;
        choice.rank = match (flags.lowest, flags.highest, flags.around.zip(flags.count)) {
            (Some(amount), _, _) => Rank::Lowest(amount),
            (_, Some(amount), _) => Rank::Highest(amount),
            (_, _, Some((quantile, amount))) => Rank::Around(quantile, amount),
            _ => Rank::All,
        };
        choice.by = flags.by;
        if let Some(responses) = flags.responses {
            choice.pick_responses(responses);
        }
        choice.min = flags.min;
        choice.max = flags.max;
        choice.min_margin = flags.min_margin;
        choice
    }
}

#[derive(clap::Args)]
pub struct DedupFlags {
    #[command(flatten)]
    input: InputFlags,
    /// Also drop near copies: rows whose word 5-grams are this similar to an earlier row's, such as 0.8
    #[arg(long, value_name = "J", help_heading = "Copies")]
    near: Option<f64>,
    /// Also drop rows that share 13 words in a row with a text in this test set. Repeatable
    #[arg(long, value_name = "DATA", help_heading = "Copies")]
    against: Vec<String>,
    /// The test sets' config
    #[arg(long, value_name = "NAME", requires = "against", help_heading = "Copies")]
    against_config: Option<String>,
    /// The test sets' split
    #[arg(long, value_name = "SPLIT", requires = "against", help_heading = "Copies")]
    against_split: Option<Split>,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    keep: KeepFlags,
}

impl From<DedupFlags> for Dedup {
    fn from(flags: DedupFlags) -> Self {
        let mut job = Self::new(flags.input.into());
        job.near = flags.near;
        for data in flags.against {
            let mut test_set = InputOptions::new([data]);
            test_set.config = flags.against_config.clone();
            test_set.split = flags.against_split.clone();
            job.against.push(test_set);
        }
        job.keep = flags.keep.keep;
        job.output = flags.output.into();
        job
    }
}

#[derive(clap::Args)]
pub struct MixFlags {
    #[command(flatten)]
    input: InputFlags,
    /// Each dataset's share, as in 2,1,1 [default: its size]
    #[arg(long, value_name = "W,...", value_delimiter = ',', help_heading = "Mix")]
    weights: Vec<f64>,
    /// The rows in the mix [default: as many as the datasets have]
    #[arg(long, value_name = "N", help_heading = "Mix")]
    rows: Option<u64>,
    /// The tokens in the mix, as --model counts them
    #[arg(long, value_name = "N", conflicts_with = "rows", help_heading = "Mix")]
    tokens: Option<u64>,
    /// Write this many rows, or a share such as 5%, to OUT-validation instead
    #[arg(long, value_name = "N", help_heading = "Mix")]
    holdout: Option<Amount>,
    #[command(flatten)]
    text: TextFlags,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    keep: KeepFlags,
}

impl From<MixFlags> for Mix {
    fn from(flags: MixFlags) -> Self {
        let input = InputOptions::from(flags.input);
        let mut job = Self::new(MixSource::each_of(&input));
        job.seed = input.seed;
        job.weights = flags.weights;
        job.size = flags.rows.map(MixSize::Rows).or(flags.tokens.map(MixSize::Tokens)).unwrap_or_default();
        job.holdout = flags.holdout;
        job.text = flags.text.into();
        job.keep = flags.keep.keep;
        job.output = flags.output.into();
        job
    }
}
