//! The ids of the words that one thread has met. Nearly every word of a text is among them.
//!
//! Entries lie in the order in which their words first came. So the common words are close together, in few cache lines.

use std::ops::Range;

use bitcannon::Span;
use bytemuck::{Pod, Zeroable};
use prefetch_index::prefetch_index;
use xxhash_rust::xxh3::xxh3_64;

const SLOT_BITS: u32 = 18;
const SLOTS: usize = 1 << SLOT_BITS;
/// The cache starts afresh when it has this many words, or this many bytes outside their entries.
const MOST_WORDS: usize = SLOTS / 2;
const MOST_SPILLED_BYTES: usize = 4 << 20;
/// Words that want the same slots cost no more than this many looks each.
const MOST_PROBES: usize = 16;

const KEY_BYTES: usize = size_of::<u128>();
/// Such a word is its own key, with its length in the last byte.
const SHORT_WORD_BYTES: usize = KEY_BYTES - 1;
/// A longer word hardly ever comes again.
const LONGEST_WORD_BYTES: usize = 128;
const INLINE_IDS: usize = 3;
const VALUE_WORDS: usize = size_of::<Value>() / size_of::<u32>();
/// So many words are looked up together.
const GATHERED: usize = 128;

/// For each length, a mask for the word's bytes and the byte for its length. A longer word gets a key that no entry has.
const KEY_FORMS: [(u128, u128); KEY_BYTES + 1] = {
    let mut forms = [(0, u128::MAX); KEY_BYTES + 1];
    let mut length = 0;
    while length <= SHORT_WORD_BYTES {
        forms[length] = ((1 << (8 * length)) - 1, length_byte(length));
        length += 1;
    }
    forms
};

pub(super) struct WordCache {
    /// Each is an entry's number, or 0. A word has the first that was free, from the one that its hash names.
    slots: Box<[u32; SLOTS]>,
    /// The first matches no word.
    entries: Vec<Entry>,
    spilled_ids: Vec<u32>,
    long_words: Vec<u8>,
    /// The text at hand, with room to read a whole key at its end.
    padded: Vec<u8>,
    gathered: Box<Gathered>,
}

#[derive(Clone, Copy, Default)]
#[repr(align(32))]
struct Entry {
    key: u128,
    value: Value,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Value {
    /// A short word's few ids. For any other word, where it starts in `spilled_ids` and in `long_words`.
    ids: [u32; INLINE_IDS],
    count: u32,
}

/// The keys of some words, and the entries in their first slots.
#[derive(Clone, Copy, Zeroable)]
struct Gathered {
    keys: [u128; GATHERED],
    entries: [u32; GATHERED],
    ids: [u32; GATHERED * VALUE_WORDS],
}

impl Default for WordCache {
    fn default() -> Self {
        let mut entries = Vec::with_capacity(MOST_WORDS);
        entries.push(Entry::default());
        Self {
            slots: vec![0; SLOTS].try_into().expect("it has that length"),
            entries,
            spilled_ids: Vec::new(),
            long_words: Vec::new(),
            padded: Vec::new(),
            gathered: bytemuck::zeroed_box(),
        }
    }
}

impl WordCache {
    /// Appends the ids of some words of `text`. `encode_word` appends those of a word that is not cached, or fails.
    pub fn encode(
        &mut self,
        text: &str,
        words: &[Span],
        ids: &mut Vec<u32>,
        mut encode_word: impl FnMut(&str, &mut Vec<u32>) -> Option<()>,
    ) -> Option<()> {
        self.padded.clear();
        self.padded.extend(text.as_bytes());
        self.padded.extend([0; KEY_BYTES]);
        for words in words.chunks(GATHERED) {
            self.make_room();
            self.gather(words);
            let mut index = self.append_gathered(0..words.len(), ids);
            while let Some(word) = words.get(index) {
                self.encode_one(&text[word.range()], self.gathered.keys[index], ids, &mut encode_word)?;
                index = self.append_gathered(index + 1..words.len(), ids);
            }
        }
        Some(())
    }

    /// The tables are larger than the fast caches, so each read of them is asked for one loop ahead.
    #[inline(never)]
    fn gather(&mut self, words: &[Span]) {
        let Gathered { keys, entries, .. } = &mut *self.gathered;
        let padded = &self.padded[..];
        let slots = &*self.slots;
        let all_entries = &self.entries[..];
        let first_slots = &mut [0; GATHERED][..words.len()];
        for ((key, slot), word) in keys.iter_mut().zip(&mut *first_slots).zip(words) {
            let bytes = padded[word.start as usize..].first_chunk().expect("the text is padded");
            let (mask, length) = KEY_FORMS[((word.end - word.start) as usize).min(KEY_BYTES)];
            *key = u128::from_le_bytes(*bytes) & mask | length;
            *slot = first_slot(*key) as u32;
            prefetch_index(slots, *slot as usize);
        }
        for (entry, &slot) in entries.iter_mut().zip(&*first_slots) {
            *entry = slots[slot as usize % SLOTS];
            prefetch_index(all_entries, *entry as usize);
        }
    }

    /// Appends the ids of gathered words, and returns the index of the first whose entry does not hold them.
    #[inline(never)]
    fn append_gathered(&mut self, words: Range<usize>, ids: &mut Vec<u32>) -> usize {
        let Gathered { keys, entries, ids: appended } = &mut *self.gathered;
        let all_entries = &self.entries[..];
        let mut index = words.start;
        let mut length = 0;
        for (key, &entry) in keys[words.clone()].iter().zip(&entries[words]) {
            let Entry { key: cached_key, value } = &all_entries[entry as usize];
            if cached_key != key || value.count as usize > INLINE_IDS {
                break;
            }
            // The count cannot be predicted. So each value is copied whole, and the next is written over its spare part.
            appended[length..length + VALUE_WORDS].copy_from_slice(bytemuck::cast_ref::<_, [u32; VALUE_WORDS]>(value));
            length += value.count as usize;
            index += 1;
        }
        ids.extend(&appended[..length]);
        index
    }

    #[inline(never)]
    fn encode_one(
        &mut self,
        word: &str,
        short_key: u128,
        ids: &mut Vec<u32>,
        encode_word: &mut impl FnMut(&str, &mut Vec<u32>) -> Option<()>,
    ) -> Option<()> {
        let key = match word.len() {
            length if length <= SHORT_WORD_BYTES => short_key,
            length if length <= LONGEST_WORD_BYTES => u128::from(xxh3_64(word.as_bytes())) | length_byte(length),
            _ => return encode_word(word, ids),
        };
        for slot in (first_slot(key)..).take(MOST_PROBES).map(|slot| slot % SLOTS) {
            if self.slots[slot] == 0 {
                let start = ids.len();
                encode_word(word, ids)?;
                self.insert(slot, key, word, &ids[start..]);
                return Some(());
            }
            if let Some(cached) = self.ids_in(slot, key, word) {
                ids.extend(cached);
                return Some(());
            }
        }
        encode_word(word, ids)
    }

    fn ids_in(&self, slot: usize, key: u128, word: &str) -> Option<&[u32]> {
        let entry = &self.entries[self.slots[slot] as usize];
        if entry.key != key {
            return None;
        }
        let count = entry.value.count as usize;
        if is_inline(word, count) {
            return Some(&entry.value.ids[..count]);
        }
        let [ids_start, word_start, _] = entry.value.ids.map(|start| start as usize);
        // A long word's key is only its hash.
        let is_same = word.len() <= SHORT_WORD_BYTES || self.long_words[word_start..].starts_with(word.as_bytes());
        is_same.then(|| &self.spilled_ids[ids_start..][..count])
    }

    fn insert(&mut self, slot: usize, key: u128, word: &str, ids: &[u32]) {
        let mut value = Value { ids: [0; _], count: ids.len() as u32 };
        if is_inline(word, ids.len()) {
            value.ids[..ids.len()].copy_from_slice(ids);
        } else {
            value.ids = [self.spilled_ids.len() as u32, self.long_words.len() as u32, 0];
            self.spilled_ids.extend(ids);
        }
        if word.len() > SHORT_WORD_BYTES {
            self.long_words.extend(word.as_bytes());
        }
        self.slots[slot] = self.entries.len() as u32;
        self.entries.push(Entry { key, value });
    }

    /// For the words of one gathering.
    fn make_room(&mut self) {
        let spilled_bytes = size_of_val(&self.spilled_ids[..]) + self.long_words.len();
        if self.entries.len() + GATHERED > MOST_WORDS || spilled_bytes > MOST_SPILLED_BYTES {
            self.slots.fill(0);
            self.entries.truncate(1);
            self.spilled_ids.clear();
            self.long_words.clear();
        }
    }
}

fn is_inline(word: &str, id_count: usize) -> bool {
    word.len() <= SHORT_WORD_BYTES && id_count <= INLINE_IDS
}

const fn length_byte(length: usize) -> u128 {
    (length as u128) << (8 * SHORT_WORD_BYTES)
}

#[inline(always)]
fn first_slot(key: u128) -> usize {
    let low = (key as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let high = ((key >> 64) as u64).wrapping_mul(0xc2b2_ae3d_27d4_eb4f);
    ((low ^ high) >> (64 - SLOT_BITS)) as usize
}
