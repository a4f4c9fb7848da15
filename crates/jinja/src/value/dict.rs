//! Dicts, which keep their keys' order. The sandbox lets nothing change them.

use std::cell::OnceCell;
use std::rc::Rc;

use super::{Extent, Value};
use crate::{Budget, Result};

/// Up to here, a key is found sooner by looking at each.
const MAX_UNSORTED: usize = 16;

type Entry<'a> = (Value<'a>, Value<'a>);

pub struct Dict<'a> {
    entries: Vec<Entry<'a>>,
    /// The entries' positions, in the order of their keys.
    sorted: OnceCell<Box<[usize]>>,
    /// A number by which the caller knows this dict again. A copy has none.
    pub label: Option<usize>,
    pub(super) extent: Extent,
}

impl<'a> Dict<'a> {
    /// No two keys may be equal.
    pub fn of_distinct(entries: Vec<Entry<'a>>) -> Result<Self> {
        let extent = Extent::of(entries.iter().flat_map(|(key, value)| [key, value]))?;
        Ok(Self { entries, sorted: OnceCell::new(), label: None, extent })
    }

    /// A key that repeats keeps its first place, and takes its last value.
    pub(crate) fn new(mut entries: Vec<Entry<'a>>, budget: &Budget) -> Result<Self> {
        for (key, _) in &entries {
            budget.steps(1)?;
            budget.spell(key)?;
        }
        let sorted = sorted_by_key(&entries);
        let has_same_key = |&one: &usize, &other: &usize| entries[one].0.order(&entries[other].0).is_eq();
        let repeats = Vec::from_iter(sorted.chunk_by(has_same_key).filter(|positions| positions.len() > 1));
        if !repeats.is_empty() {
            let mut is_kept = vec![true; entries.len()];
            for positions in repeats {
                entries[positions[0]].1 = entries[positions[positions.len() - 1]].1.clone();
                positions[1..].iter().for_each(|&position| is_kept[position] = false);
            }
            entries =
                entries.into_iter().zip(is_kept).filter_map(|(entry, is_kept)| is_kept.then_some(entry)).collect();
        }
        Self::of_distinct(entries)
    }

    pub fn with_label(self, label: usize) -> Self {
        Self { label: Some(label), ..self }
    }

    pub fn entries(&self) -> &[Entry<'a>] {
        &self.entries
    }

    #[inline]
    pub fn field(&self, name: &str) -> Option<&Value<'a>> {
        if self.entries.len() > MAX_UNSORTED {
            return self.search(&Value::Str(name));
        }
        self.entries.iter().find(|(key, _)| key.is_text(name)).map(|(_, value)| value)
    }

    pub(crate) fn get(&self, key: &Value) -> Option<&Value<'a>> {
        match key.as_str() {
            Some(name) => self.field(name),
            None => self.search(key),
        }
    }

    fn search(&self, key: &Value) -> Option<&Value<'a>> {
        let sorted = self.sorted.get_or_init(|| sorted_by_key(&self.entries));
        let rank = sorted.binary_search_by(|&position| self.entries[position].0.order(key)).ok()?;
        Some(&self.entries[sorted[rank]].1)
    }

    /// Each key with its value, as a tuple.
    pub(crate) fn pairs(&self, budget: &Budget) -> Result<Vec<Value<'a>>> {
        budget.steps(3 * self.entries.len())?;
        self.entries.iter().map(|(key, value)| Value::tuple(vec![key.clone(), value.clone()])).collect()
    }
}

fn sorted_by_key(entries: &[Entry]) -> Box<[usize]> {
    let mut positions = Box::from_iter(0..entries.len());
    positions.sort_by(|&one, &other| entries[one].0.order(&entries[other].0));
    positions
}

impl<'a> From<Dict<'a>> for Value<'a> {
    fn from(dict: Dict<'a>) -> Self {
        Self::Dict(Rc::new(dict))
    }
}
