//! Deciding where one batch of rows ends and the next begins.
//!
//! A prefix is computed again in each batch that has it, so large batches share more. But a kill loses the batch that
//! is under way. So the rows ahead are looked at first, and a batch outgrows its target only where that saves work.

use foldhash::{HashMap, HashSet};
use tokenmill_model::{PartLimits, Sequence, computed_nodes};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Prefixes are compared in blocks of this many tokens, so a branch counts up to this many nodes too many.
const BLOCK: usize = 16;
/// How many times its target a batch may be. The last is as far as we look ahead.
const GROWTHS: [usize; 5] = [1, 2, 4, 8, 16];
/// Smaller batches are chosen while they compute at most this many times the nodes of the largest.
const TOLERATED_COST: f64 = 1.03;

/// Dropped rows cost no tokens, but a batch of them must still end.
const MAX_ROWS: usize = 4096;
/// Shared tokens cost no arithmetic, but each row holds its own copy.
const MAX_TOKENS: usize = 1 << 22;
/// Of the reads, which are f64.
const MAX_VALUES: usize = 1 << 24;
const MAX_KEPT_BYTES: usize = 16 << 20;

pub(super) trait Row {
    fn sequences(&self) -> &[Sequence];

    fn kept_bytes(&self) -> usize;
}

/// What a row adds to a batch.
struct RowSize {
    /// The nodes of each distinct block. A block is known by the hash of all the tokens up to its end.
    blocks: HashMap<u64, usize>,
    /// An encoder's texts share no prefix.
    unshared_nodes: usize,
    tokens: usize,
    values: usize,
    kept_bytes: usize,
}

impl RowSize {
    fn new(row: &impl Row, hidden: usize) -> Self {
        let kept_bytes = row.kept_bytes();
        let mut size = Self { blocks: HashMap::default(), unshared_nodes: 0, tokens: 0, values: 0, kept_bytes };
        for sequence in row.sequences() {
            size.tokens += sequence.tokens.len();
            size.values += sequence.value_count(hidden);
            if sequence.token_types.is_some() {
                size.unshared_nodes += sequence.tokens.len();
                continue;
            }
            let mut hash = 0;
            for block in sequence.computed_tokens().chunks(BLOCK) {
                hash = xxh3_64_with_seed(bytemuck::cast_slice(block), hash);
                size.blocks.insert(hash, block.len());
            }
        }
        size
    }

    fn nodes_beyond(&self, known_blocks: &HashSet<u64>) -> usize {
        let new_blocks = self.blocks.iter().filter(|(hash, _)| !known_blocks.contains(hash));
        self.unshared_nodes + new_blocks.map(|(_, nodes)| nodes).sum::<usize>()
    }

    fn nodes(&self) -> usize {
        self.unshared_nodes + self.blocks.values().sum::<usize>()
    }
}

#[derive(Default)]
struct BatchSize {
    blocks: HashSet<u64>,
    rows: usize,
    nodes: usize,
    largest_row_nodes: usize,
    tokens: usize,
    values: usize,
    kept_bytes: usize,
}

impl BatchSize {
    /// The first row always fits. One that is larger than the target takes the target's place.
    fn has_room(&self, row: &RowSize, target_nodes: usize, growth: usize) -> bool {
        let most_nodes = growth * target_nodes.max(self.largest_row_nodes).max(row.nodes());
        let is_within_limits = self.rows < MAX_ROWS
            && self.nodes + row.nodes_beyond(&self.blocks) <= most_nodes
            && self.tokens + row.tokens <= MAX_TOKENS
            && self.values + row.values <= MAX_VALUES
            && self.kept_bytes + row.kept_bytes <= MAX_KEPT_BYTES;
        self.rows == 0 || is_within_limits
    }

    fn add(&mut self, row: &RowSize) {
        self.rows += 1;
        self.nodes += row.nodes_beyond(&self.blocks);
        self.largest_row_nodes = self.largest_row_nodes.max(row.nodes());
        self.tokens += row.tokens;
        self.values += row.values;
        self.kept_bytes += row.kept_bytes;
        self.blocks.extend(row.blocks.keys());
    }
}

/// How many of the rows each batch takes, if each is filled in turn.
fn batch_lengths(rows: &[RowSize], target_nodes: usize, growth: usize) -> Vec<usize> {
    let mut lengths = Vec::new();
    let mut batch = BatchSize::default();
    for row in rows {
        if !batch.has_room(row, target_nodes, growth) {
            lengths.push(std::mem::take(&mut batch).rows);
        }
        batch.add(row);
    }
    lengths.push(batch.rows);
    lengths
}

/// Gathers rows into batches, in their order.
pub(super) struct Batcher<T> {
    target_nodes: usize,
    part_limits: PartLimits,
    hidden: usize,
    /// The rows that are in no batch yet, their sizes, and their size as one batch.
    waiting: Vec<T>,
    sizes: Vec<RowSize>,
    together: BatchSize,
}

impl<T: Row> Batcher<T> {
    pub fn new(target_nodes: usize, part_limits: PartLimits, hidden: usize) -> Self {
        Self {
            target_nodes,
            part_limits,
            hidden,
            waiting: Vec::new(),
            sizes: Vec::new(),
            together: BatchSize::default(),
        }
    }

    /// Returns the batches that are now settled.
    pub fn push(&mut self, row: T) -> Vec<Vec<T>> {
        let size = RowSize::new(&row, self.hidden);
        let mut batches = Vec::new();
        while !self.together.has_room(&size, self.target_nodes, GROWTHS[GROWTHS.len() - 1]) {
            let mut lengths = self.best_lengths();
            if lengths.len() > 1 {
                // The last is not full yet.
                lengths.pop();
            }
            batches.extend(self.take(lengths));
        }
        self.together.add(&size);
        self.sizes.push(size);
        self.waiting.push(row);
        batches
    }

    /// There is at least one batch, which may be empty. The last two become one if that has at most `last_nodes`.
    pub fn finish(mut self, last_nodes: usize) -> Vec<Vec<T>> {
        let mut lengths = self.best_lengths();
        if let [ref earlier @ .., before_last, last] = lengths[..]
            && batch_lengths(&self.sizes[self.sizes.len() - before_last - last..], last_nodes, 1).len() == 1
        {
            lengths = [earlier, &[before_last + last]].concat();
        }
        self.take(lengths)
    }

    /// How many of the waiting rows each batch takes.
    fn best_lengths(&self) -> Vec<usize> {
        let all_in_one = vec![self.waiting.len()];
        let tolerated_nodes = TOLERATED_COST * self.cost(&all_in_one) as f64;
        let mut choices = GROWTHS.iter().map(|&growth| batch_lengths(&self.sizes, self.target_nodes, growth));
        choices.find(|lengths| self.cost(lengths) as f64 <= tolerated_nodes).unwrap_or(all_in_one)
    }

    /// The nodes that batches of these lengths would compute, once they are cut into parts.
    fn cost(&self, lengths: &[usize]) -> usize {
        let mut rows = self.waiting.iter();
        let of_batch = |&length: &usize| {
            computed_nodes(&Vec::from_iter(rows.by_ref().take(length).flat_map(T::sequences)), self.part_limits)
        };
        lengths.iter().map(of_batch).sum()
    }

    fn take(&mut self, lengths: Vec<usize>) -> Vec<Vec<T>> {
        let count: usize = lengths.iter().sum();
        self.sizes.drain(..count);
        self.together = BatchSize::default();
        self.sizes.iter().for_each(|row| self.together.add(row));
        let mut rows = self.waiting.drain(..count);
        lengths.into_iter().map(|length| rows.by_ref().take(length).collect()).collect()
    }
}

#[cfg(test)]
mod tests {
    use tokenmill_model::Read;

    use super::*;

    const TARGET: usize = 2048;

    struct Text {
        index: usize,
        sequence: [Sequence; 1],
        kept_bytes: usize,
    }

    impl Row for Text {
        fn sequences(&self) -> &[Sequence] {
            &self.sequence
        }

        fn kept_bytes(&self) -> usize {
            self.kept_bytes
        }
    }

    /// The batches of 400 rows, each of which has 32 tokens of its own after one of `prompts` prompts.
    fn batches(prompts: usize, prompt_length: usize, kept_bytes: usize) -> Vec<Vec<usize>> {
        batches_within(usize::MAX, prompts, prompt_length, kept_bytes)
    }

    fn batches_within(most_nodes: usize, prompts: usize, prompt_length: usize, kept_bytes: usize) -> Vec<Vec<usize>> {
        let limits = PartLimits { target_nodes: TARGET, grown_nodes: 16 * TARGET, most_nodes };
        let mut batcher = Batcher::new(TARGET, limits, 0);
        let mut batches = Vec::new();
        for index in 0..400 {
            let tokens = [vec![(index % prompts) as u32; prompt_length], vec![1000 + index as u32; 32]].concat();
            let reads = vec![Read::state(tokens.len() - 1)];
            batches.extend(batcher.push(Text { index, sequence: [Sequence::new(tokens, reads)], kept_bytes }));
        }
        batches.extend(batcher.finish(TARGET + 512));
        let batches = Vec::from_iter(batches.iter().map(|batch| Vec::from_iter(batch.iter().map(|text| text.index))));
        assert_eq!(batches.concat(), Vec::from_iter(0..400));
        batches
    }

    fn lengths(batches: Vec<Vec<usize>>) -> Vec<usize> {
        batches.iter().map(Vec::len).collect()
    }

    #[test]
    fn batches_keep_to_the_target_where_larger_ones_would_save_little() {
        // The last batch has room for 16 rows more, but not for 22.
        assert_eq!(lengths(batches(1, 0, 0)), [64, 64, 64, 64, 64, 80]);
        assert_eq!(lengths(batches(1, 32, 0)), [63, 63, 63, 63, 63, 63, 22]);
        assert_eq!(lengths(batches(400, 3000, 0)), [1; 400]);
        // No prompt comes again within sight.
        assert_eq!(lengths(batches(200, 992, 0)), [2; 200]);
        // The device has no room to share the prompt.
        assert_eq!(lengths(batches_within(3040, 1, 3008, 0)), [1; 400]);
    }

    #[test]
    fn long_prompts_are_computed_a_few_times_even_where_they_take_turns() {
        for (prompts, length) in [(1, 1000), (1, 3000), (1, 40_000), (2, 3000), (8, 2000), (4, 10_000)] {
            let nodes = |batch: &Vec<usize>| batch.len().min(prompts) * length + batch.len() * 32;
            let computed: usize = batches(prompts, length, 0).iter().map(nodes).sum();
            let sharing = 400 * (length + 32) / computed;
            assert!(sharing >= 20, "{prompts} prompts of {length} tokens share {sharing} times");
        }
    }

    #[test]
    fn kept_columns_count_towards_a_batch() {
        assert_eq!(lengths(batches(1, 1000, MAX_KEPT_BYTES / 10)), [10; 40]);
    }
}
