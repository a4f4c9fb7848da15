//! The lowest of some ranks that change. Unlike a heap, a tournament has no branch that depends on the ranks.

/// A binary tree in which node `n` holds the lesser of nodes `2n` and `2n + 1`. The second half are its leaves.
#[derive(Default)]
pub(super) struct Tournament(Vec<u64>);

impl Tournament {
    /// The rank of a position that cannot win.
    pub const OUT: u32 = u32::MAX;

    #[inline(always)]
    pub fn start(&mut self, ranks: impl ExactSizeIterator<Item = u32>) {
        let leaves = ranks.len().next_power_of_two();
        let nodes = &mut self.0;
        nodes.clear();
        nodes.resize(2 * leaves, u64::MAX);
        for (position, (leaf, rank)) in nodes[leaves..].iter_mut().zip(ranks).enumerate() {
            *leaf = entry(position, rank);
        }
        for node in (1..leaves).rev() {
            nodes[node] = nodes[2 * node].min(nodes[2 * node + 1]);
        }
    }

    /// The first position that has the lowest rank.
    #[inline(always)]
    pub fn winner(&self) -> Option<usize> {
        let best = self.0[1];
        (best < entry(0, Self::OUT)).then_some(best as u32 as usize)
    }

    #[inline(always)]
    pub fn set(&mut self, position: usize, rank: u32) {
        let nodes = &mut self.0[..];
        let mut node = nodes.len() / 2 + position;
        let mut best = entry(position, rank);
        nodes[node] = best;
        while node > 1 {
            best = best.min(nodes[node ^ 1]);
            node /= 2;
            nodes[node] = best;
        }
    }
}

/// Entries compare by rank, and then by position.
fn entry(position: usize, rank: u32) -> u64 {
    u64::from(rank) << 32 | position as u64
}
