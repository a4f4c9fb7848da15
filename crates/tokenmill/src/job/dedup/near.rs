//! Near copies. MinHash bands propose earlier rows, and the exact Jaccard similarity of the word 5-grams decides.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicBool, Ordering};

use rayon::prelude::*;
use tokenmill_data::{Spill, SpillWriter};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::crowd::Crowd;
use super::words::hash_of_run;
use crate::{Context, Error, Result};

const SHINGLE_WORDS: usize = 5;
const HASHES: usize = 128;
/// How often a pair whose similarity is just the threshold may share no band.
const MISS_RATE: f64 = 0.002;
/// Rows that are made from one template all share bands, without being copies. These two keep the work linear.
const CANDIDATES_PER_BAND: usize = 16;
const CANDIDATES_COMPARED: usize = 8;
/// Five times the largest standard deviation of a similarity that the hashes estimate.
const ESTIMATE_SLACK: f64 = 0.22;
const NO_ROW: u32 = u32::MAX;

pub(super) struct MinHash {
    threshold: f64,
    hashes_per_band: usize,
    /// Hash `i` of `x` is `multipliers[i] * x + offsets[i]`, in 32 bits.
    multipliers: [i32; HASHES],
    offsets: [i32; HASHES],
}

/// One row's part in the search.
pub(super) struct Sketch {
    /// The hashes of its 5-grams, sorted, each once.
    shingles: Vec<u64>,
    /// A byte of each least hash, which is enough to estimate a similarity.
    signature: [u8; HASHES],
    band_keys: Vec<u32>,
}

impl MinHash {
    pub fn new(threshold: f64) -> Self {
        let miss_rate = |width: usize| (1.0 - threshold.powi(width as i32)).powi((HASHES / width) as i32);
        let draws = |seed| std::array::from_fn(|index| xxh3_64_with_seed(&[index as u8], seed) as i32 | 1);
        Self {
            threshold,
            hashes_per_band: (1..=HASHES).rfind(|&width| miss_rate(width) <= MISS_RATE).unwrap_or(1),
            multipliers: draws(1),
            offsets: draws(2),
        }
    }

    /// `None` for too few words to have a 5-gram.
    pub fn sketch(&self, words: &[u64]) -> Option<Sketch> {
        let mut shingles = Vec::from_iter(words.windows(SHINGLE_WORDS).map(hash_of_run));
        shingles.sort_unstable();
        shingles.dedup();
        if shingles.is_empty() {
            return None;
        }
        let mut least = [i32::MAX; HASHES];
        for &shingle in &shingles {
            for ((least, multiplier), offset) in least.iter_mut().zip(&self.multipliers).zip(&self.offsets) {
                *least = multiplier.wrapping_mul(shingle as i32).wrapping_add(*offset).min(*least);
            }
        }
        let bands = least.chunks_exact(self.hashes_per_band);
        let band_keys = bands.map(|band| xxh3_64(bytemuck::cast_slice(band)) as u32).collect();
        Some(Sketch { shingles, signature: least.map(|hash| hash as u8), band_keys })
    }
}

/// The sketches of the rows, numbered in the order in which they are added. Their shingles wait on the disk.
pub(super) struct Sketches {
    threshold: f64,
    shingles: SpillWriter,
    signatures: Vec<[u8; HASHES]>,
    /// For each band, each row's key.
    bands: Vec<Vec<u32>>,
}

pub(super) struct NearCopy {
    pub number: usize,
    pub of: usize,
    pub similarity: f64,
}

pub(super) struct NearCopies {
    /// In no order.
    pub found: Vec<NearCopy>,
    /// How many other rows had likely originals that they were not compared with.
    pub unsure_rows: u64,
}

impl Sketches {
    pub fn new(min_hash: &MinHash, shingles: SpillWriter) -> Self {
        let bands = vec![Vec::new(); HASHES / min_hash.hashes_per_band];
        Self { threshold: min_hash.threshold, shingles, signatures: Vec::new(), bands }
    }

    pub fn push(&mut self, sketch: Sketch) -> Result<()> {
        if self.shingles.push(bytemuck::cast_slice(&sketch.shingles))? >= NO_ROW as usize {
            return Err(Error::Failed(format!("`--near` is over its limit of {NO_ROW} rows")));
        }
        self.signatures.push(sketch.signature);
        self.bands.iter_mut().zip(sketch.band_keys).for_each(|(band, key)| band.push(key));
        Ok(())
    }

    pub fn near_copies(self, context: &Context) -> Result<NearCopies> {
        let Self { threshold, shingles, signatures, mut bands } = self;
        let shingles = shingles.finish()?;
        context.pool()?.install(|| {
            bands.par_iter_mut().for_each(|band| link_equal_keys(band));
            let flags = || Vec::from_iter(signatures.iter().map(|_| AtomicBool::new(false)));
            Index { threshold, shingles, bands, is_unsure: flags(), in_crowd: flags(), signatures }.search(context)
        })
    }
}

/// Replaces each row's key with the last row before it that has the same key.
fn link_equal_keys(band: &mut [u32]) {
    let mut sorted = Vec::from_iter(band.iter().copied().zip(0u32..));
    sorted.sort_unstable();
    band.fill(NO_ROW);
    for &[(key, earlier), (next_key, row)] in sorted.array_windows() {
        if key == next_key {
            band[row as usize] = earlier;
        }
    }
}

struct Index {
    threshold: f64,
    shingles: Spill,
    signatures: Vec<[u8; HASHES]>,
    /// For each band and row, the last earlier row that shares the band.
    bands: Vec<Vec<u32>>,
    /// Whether a row has more candidates than it is compared with, and none of those is its original.
    is_unsure: Vec<AtomicBool>,
    /// Whether it is such a row, or a candidate of one.
    in_crowd: Vec<AtomicBool>,
}

impl Index {
    fn search(&self, context: &Context) -> Result<NearCopies> {
        let search = |number| context.check_stop().and_then(|()| self.search_bands(number)).transpose();
        let mut found: Vec<_> = (0..self.signatures.len()).into_par_iter().filter_map(search).collect::<Result<_>>()?;
        let unsure_rows = self.is_unsure.iter().filter(|flag| flag.load(Ordering::Relaxed)).count();
        let found_in_crowd = self.search_crowd(context)?;
        let unsure_rows = (unsure_rows - found_in_crowd.len()) as u64;
        found.extend(found_in_crowd);
        Ok(NearCopies { found, unsure_rows })
    }

    fn search_bands(&self, number: usize) -> Result<Option<NearCopy>> {
        let candidates = self.candidates(number);
        let copy = self.compare(number, &candidates)?;
        if copy.is_none() && candidates.len() > CANDIDATES_COMPARED {
            self.is_unsure[number].store(true, Ordering::Relaxed);
            for row in candidates.into_iter().chain([number]) {
                self.in_crowd[row].store(true, Ordering::Relaxed);
            }
        }
        Ok(copy)
    }

    /// The copies among the rows that the bands have left unsure.
    fn search_crowd(&self, context: &Context) -> Result<Vec<NearCopy>> {
        let mut crowd = Crowd::default();
        let numbers = (0..self.in_crowd.len()).filter(|&number| self.in_crowd[number].load(Ordering::Relaxed));
        let added = numbers.map(|number| {
            context.check_stop()?;
            Ok((number, crowd.add(number, &self.shingles.read(number)?)))
        });
        let search = |added: Result<(usize, Vec<usize>)>| {
            let (number, candidates) = added?;
            if self.is_unsure[number].load(Ordering::Relaxed) { self.compare(number, &candidates) } else { Ok(None) }
        };
        // The bridge takes its items one at a time, so rows join the crowd in order.
        added.par_bridge().map(search).filter_map(Result::transpose).collect()
    }

    fn compare(&self, number: usize, candidates: &[usize]) -> Result<Option<NearCopy>> {
        if candidates.is_empty() {
            return Ok(None);
        }
        let shingles = self.shingles.read(number)?;
        for &of in candidates.iter().take(CANDIDATES_COMPARED) {
            let similarity = jaccard(&shingles, &self.shingles.read(of)?);
            if similarity >= self.threshold {
                return Ok(Some(NearCopy { number, of, similarity }));
            }
        }
        Ok(None)
    }

    /// The likeliest first.
    fn candidates(&self, number: usize) -> Vec<usize> {
        let mut rows = Vec::new();
        for band in &self.bands {
            let earlier = |&row: &usize| (band[row] != NO_ROW).then_some(band[row] as usize);
            rows.extend(std::iter::successors(earlier(&number), earlier).take(CANDIDATES_PER_BAND));
        }
        rows.sort_unstable();
        rows.dedup();
        let agreeing = |row: usize| {
            let pairs = self.signatures[number].iter().zip(&self.signatures[row]);
            pairs.map(|(ours, theirs)| u8::from(ours == theirs)).sum::<u8>()
        };
        let least = (self.threshold - ESTIMATE_SLACK) * HASHES as f64;
        let mut likely = Vec::from_iter(rows.into_iter().map(|row| (Reverse(agreeing(row)), row)));
        likely.retain(|&(Reverse(count), _)| f64::from(count) >= least);
        likely.sort_unstable();
        likely.into_iter().map(|(_, row)| row).collect()
    }
}

/// Of two sorted sets.
fn jaccard(ours: &[u64], theirs: &[u64]) -> f64 {
    let mut our_place = 0;
    let mut their_place = 0;
    let mut shared = 0;
    while let (Some(our), Some(their)) = (ours.get(our_place), theirs.get(their_place)) {
        shared += usize::from(our == their);
        our_place += usize::from(our <= their);
        their_place += usize::from(their <= our);
    }
    shared as f64 / (ours.len() + theirs.len() - shared) as f64
}
