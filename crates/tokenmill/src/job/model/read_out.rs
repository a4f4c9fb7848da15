//! What a model job is to the pipeline.

use tokenmill_data::Fields;
use tokenmill_model::{Head, Readings, Sequence};
use tokenmill_record::{Rejection, Warnings};

use super::columns::{Cell, Column};
use super::setup::Setup;
use crate::account::Tally;

pub(super) trait ReadOut: Sync {
    /// The name of the column of source rows.
    fn index_column(&self) -> &'static str {
        "row"
    }

    fn head(&self) -> Head<'_> {
        Head::None
    }

    fn columns(&self) -> Vec<Column>;

    fn prepare(&self, setup: &Setup, fields: Fields, warnings: &mut Warnings) -> Result<Prepared<'_>, Rejection>;
}

/// From the readings of a row's sequences to its cell in each column.
type Finish<'a> = Box<dyn FnOnce(Readings, &mut Tally) -> Vec<Cell> + Send + 'a>;

/// A row that is ready for the model.
pub(super) struct Prepared<'a> {
    pub sequences: Vec<Sequence>,
    /// How many of the first sequences are the row's own texts, which the summary counts.
    pub texts: usize,
    pub finish: Finish<'a>,
}

impl<'a> Prepared<'a> {
    pub fn new(sequences: Vec<Sequence>, finish: impl FnOnce(Readings, &mut Tally) -> Vec<Cell> + Send + 'a) -> Self {
        Self { texts: sequences.len(), sequences, finish: Box::new(finish) }
    }

    /// One that has the sequences and then the cells of both.
    pub fn and(mut self, other: Self) -> Self {
        let own_count = self.sequences.len();
        self.sequences.extend(other.sequences);
        let finish = move |mut readings: Readings, tally: &mut Tally| {
            let others = readings.split_off(own_count);
            let mut cells = (self.finish)(readings, tally);
            cells.extend((other.finish)(others, tally));
            cells
        };
        Self { sequences: self.sequences, texts: self.texts, finish: Box::new(finish) }
    }
}

/// `max_length`, where 0 is no limit.
pub(super) fn length_limit(max_length: usize) -> usize {
    if max_length == 0 { usize::MAX } else { max_length }
}
