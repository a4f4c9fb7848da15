//! The rows of an ascending list. Of Parquet, the files, row groups and pages between them are passed over.

use std::iter::{empty, once};

use super::{Format, Row, Rows, Source, Unread, parquet, table};
use crate::{Error, Result};

impl Source {
    /// Reading stops at the last of them.
    pub(crate) fn listed<'a>(&'a self, wanted: &'a [u64], unread: &Unread) -> Rows<'a> {
        let mut rows = if self.parts.iter().all(|part| matches!(part.format, Format::Parquet)) {
            self.listed_in_parquet(wanted, unread.clone())
        } else {
            self.rows(wanted.first().copied().unwrap_or(0), unread)
        };
        Box::new(wanted.iter().map(move |&index| {
            let found = rows.find(|row| row.as_ref().map_or(true, |row| row.index == index));
            found.unwrap_or_else(|| Err(Error::input(&self.name, format!("it has no row {index}"))))
        }))
    }

    fn listed_in_parquet<'a>(&'a self, mut wanted: &'a [u64], unread: Unread) -> Rows<'a> {
        let mut end = 0;
        let mut rows_of_part = move |position: usize| {
            let start = end;
            end += self.count_part(&self.parts[position])?;
            let (within, later) = wanted.split_at(wanted.partition_point(|&index| index < end));
            wanted = later;
            self.listed_in_part(position, start, within, &unread)
        };
        let rows = (0..self.parts.len())
            .flat_map(move |position| rows_of_part(position).unwrap_or_else(|error| Box::new(once(Err(error)))));
        Box::new(rows)
    }

    /// `start` is the index of the part's first row.
    fn listed_in_part<'a>(&self, position: usize, start: u64, wanted: &'a [u64], unread: &Unread) -> Result<Rows<'a>> {
        if wanted.is_empty() {
            return Ok(Box::new(empty()));
        }
        self.begin_part(position);
        let part = &self.parts[position];
        let runs = wanted.chunk_by(|index, next| index + 1 == *next);
        let ranges = Vec::from_iter(runs.map(|run| run[0] - start..run[0] - start + run.len() as u64));
        let batches = parquet::batches(&part.path()?, self.reading(part), &ranges, unread, &self.mapped)?;
        let batches = self.checked_for_layout(part, batches);
        let contents = table::rows(batches, self.reading(part), ranges.into_iter().flatten());
        let rows = contents.zip(wanted);
        Ok(Box::new(rows.map(|(content, &index)| content.map(|(place, content)| Row { index, place, content }))))
    }
}
