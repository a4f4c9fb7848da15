//! Packing sequences into rows of one length.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use crate::{IGNORE, Tokens};

/// Set in the id of a token that is not learned, so that one number carries both.
const MASKED: u32 = 1 << 31;

/// Sequences end to end.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sequences {
    /// Ids, each with its label folded in.
    pub tokens: Vec<u32>,
    pub lengths: Vec<u32>,
}

impl Sequences {
    pub fn push(&mut self, sequence: &Tokens) {
        let mut done = 0;
        for range in &sequence.learned {
            self.tokens.extend(sequence.ids[done..range.start].iter().map(|id| id | MASKED));
            self.tokens.extend(&sequence.ids[range.clone()]);
            done = range.end;
        }
        self.tokens.extend(sequence.ids[done..].iter().map(|id| id | MASKED));
        self.lengths.push(sequence.ids.len() as u32);
    }

    pub fn extend(&mut self, more: &Self) {
        self.tokens.extend(&more.tokens);
        self.lengths.extend(&more.lengths);
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u32]> {
        let mut rest = &self.tokens[..];
        self.lengths.iter().map(move |&length| rest.split_off(..length as usize).expect("the lengths add up"))
    }
}

/// Packed rows, as flat columns.
#[derive(Debug, Default)]
pub struct PackedRows {
    pub ids: Vec<i32>,
    pub mask: Vec<i8>,
    pub labels: Vec<i32>,
    pub widths: Vec<usize>,
    pub seq_lengths: Vec<i32>,
    /// How many sequences each row holds.
    pub counts: Vec<usize>,
    /// How many of the tokens are padding.
    pub padding: usize,
    /// Where the open row starts in `ids`, and in `seq_lengths`.
    open_token: usize,
    open_sequence: usize,
}

/// Rows are filled up to `length` with `token`.
#[derive(Clone, Copy, Debug)]
pub struct Padding {
    pub length: usize,
    pub token: u32,
}

impl PackedRows {
    pub fn with_capacity(tokens: usize) -> Self {
        Self {
            ids: Vec::with_capacity(tokens),
            mask: Vec::with_capacity(tokens),
            labels: Vec::with_capacity(tokens),
            ..Self::default()
        }
    }

    /// Adds a sequence to the open row. Its first token is not learned, since another sequence precedes it.
    pub fn push(&mut self, sequence: &[u32]) {
        let start = self.ids.len();
        self.ids.extend(sequence.iter().map(|&token| (token & !MASKED) as i32));
        self.labels.extend(sequence.iter().map(|&token| if token & MASKED == 0 { token as i32 } else { IGNORE }));
        self.labels[start] = IGNORE;
        self.seq_lengths.push(sequence.len() as i32);
    }

    /// Ends the open row.
    pub fn close(&mut self, padding: Option<Padding>) {
        self.mask.resize(self.ids.len(), 1);
        if let Some(Padding { length, token }) = padding {
            let end = self.open_token + length;
            self.padding += end - self.ids.len();
            self.ids.resize(end, token as i32);
            self.labels.resize(end, IGNORE);
            self.mask.resize(end, 0);
        }
        self.widths.push(self.ids.len() - self.open_token);
        self.counts.push(self.seq_lengths.len() - self.open_sequence);
        self.open_token = self.ids.len();
        self.open_sequence = self.seq_lengths.len();
    }
}

/// Cuts the stream of sequences every `length` tokens. `carry` holds what has not yet filled a row.
///
/// Returns the full rows, and how many times a sequence was split.
pub fn wrap(carry: &mut Sequences, next: &Sequences, length: usize) -> (PackedRows, u64) {
    let total = carry.tokens.len() + next.tokens.len();
    let mut rows = PackedRows::with_capacity(total / length * length);
    let mut splits = 0;
    if total < length {
        carry.extend(next);
        return (rows, splits);
    }
    let before = std::mem::take(carry);
    let mut placed = 0;
    for mut sequence in before.iter().chain(next.iter()) {
        while !sequence.is_empty() {
            let piece = sequence.split_off(..sequence.len().min(length - placed % length)).expect("it is that long");
            splits += u64::from(!sequence.is_empty());
            placed += piece.len();
            if placed > total / length * length {
                carry.tokens.extend(piece);
                carry.lengths.push(piece.len() as u32);
                continue;
            }
            rows.push(piece);
            if placed % length == 0 {
                rows.close(None);
            }
        }
    }
    (rows, splits)
}

/// Which pieces share a row. The rows are in the order in which they were opened.
pub struct Placement {
    /// Their indices, row by row.
    pieces: Vec<u32>,
    /// Where each row ends among those.
    ends: Vec<u32>,
}

impl Placement {
    pub fn rows(&self) -> usize {
        self.ends.len()
    }

    pub fn pieces_of(&self, row: usize) -> impl Iterator<Item = usize> {
        let start = row.checked_sub(1).map_or(0, |before| self.ends[before]);
        self.pieces[start as usize..self.ends[row] as usize].iter().map(|&piece| piece as usize)
    }
}

/// Best fit, longest first. Of the rows with the least room that suffices, the first to come to that room is taken.
pub fn best_fit(lengths: &[u32], capacity: u32) -> Placement {
    let mut order: Vec<u32> = (0..lengths.len() as u32).collect();
    order.sort_unstable_by_key(|&piece| (std::cmp::Reverse(lengths[piece as usize]), piece));
    let mut by_room: BTreeMap<u32, VecDeque<u32>> = BTreeMap::new();
    let mut row_of = vec![0; lengths.len()];
    let mut ends = Vec::new();
    for &piece in &order {
        let length = lengths[piece as usize];
        let tightest =
            by_room.range_mut(length..).next().map(|(&room, rows)| (room, rows.pop_front(), rows.is_empty()));
        let (room, row) = match tightest {
            Some((room, Some(row), is_last)) => {
                if is_last {
                    by_room.remove(&room);
                }
                (room, row)
            }
            _ => {
                ends.push(0);
                (capacity, ends.len() as u32 - 1)
            }
        };
        row_of[piece as usize] = row;
        ends[row as usize] += 1;
        if room > length {
            by_room.entry(room - length).or_default().push_back(row);
        }
    }
    order.sort_by_key(|&piece| row_of[piece as usize]);
    for row in 1..ends.len() {
        ends[row] += ends[row - 1];
    }
    Placement { pieces: order, ends }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrapping_loses_no_token_however_the_stream_is_chunked() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..300 {
            let length = random.usize(1..12);
            let mut carry = Sequences::default();
            let mut next_id = 0;
            let mut written = Vec::new();
            for _ in 0..random.usize(1..8) {
                let mut chunk = Sequences::default();
                for _ in 0..random.usize(0..4) {
                    let count = random.u32(1..20);
                    chunk.push(&Tokens::all_learned((next_id..next_id + count).collect()));
                    next_id += count;
                }
                let (rows, _) = wrap(&mut carry, &chunk, length);
                assert!(rows.widths.iter().all(|&width| width == length));
                assert_eq!(rows.seq_lengths.iter().sum::<i32>() as usize, rows.ids.len());
                assert_eq!(rows.labels.iter().filter(|&&label| label == IGNORE).count(), rows.seq_lengths.len());
                written.extend(rows.ids.iter().map(|&id| id as u32));
            }
            assert!(carry.tokens.len() < length);
            assert_eq!([written, carry.tokens].concat(), Vec::from_iter(0..next_id));
        }
    }

    #[test]
    fn best_fit_places_each_piece_once_and_leaves_at_most_one_row_half_empty() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..300 {
            let lengths: Vec<u32> = (0..random.usize(1..60)).map(|_| random.u32(1..=32)).collect();
            let placement = best_fit(&lengths, 32);
            let rows = (0..placement.rows()).map(|row| placement.pieces_of(row));
            let fills: Vec<u32> = rows.clone().map(|pieces| pieces.map(|piece| lengths[piece]).sum()).collect();
            let mut order = Vec::from_iter(rows.flatten());
            assert!(fills.iter().all(|&fill| fill <= 32) && fills.iter().filter(|&&fill| fill <= 16).count() <= 1);
            order.sort_unstable();
            assert_eq!(order, Vec::from_iter(0..lengths.len()));
        }
    }
}
