//! Slices and shards lie within the rows.

use tokenmill_data::{Shard, Split};

pub fn check(text: &str) {
    for total in [0, 1, 250, 1 << 40] {
        let slices = text.parse::<Split>().into_iter().flat_map(|split| split.ranges(|| Ok::<_, ()>(total)).unwrap());
        slices.for_each(|rows| assert!(rows.start <= rows.end));
        assert!(text.parse::<Shard>().map_or(true, |shard| shard.of(total).end <= total));
    }
}
