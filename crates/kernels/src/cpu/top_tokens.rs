//! A row's largest logits. The order of tokens is total, so the result does not depend on the order of the blocks.

use crate::isa::LANES;

pub(super) struct TopTokens {
    count: usize,
    /// No lower logit can be among the largest.
    threshold: f32,
    candidates: Vec<(f32, u32)>,
}

impl TopTokens {
    pub fn new(count: usize) -> Self {
        Self { count, threshold: f32::NEG_INFINITY, candidates: Vec::with_capacity(2 * count + LANES) }
    }

    /// `max` is the largest of the logits, the first of which is that of `first_token`.
    #[inline(always)]
    pub fn offer(&mut self, logits: &[f32], max: f32, first_token: usize) {
        if max < self.threshold {
            return;
        }
        for (first, run) in (first_token as u32..).step_by(LANES).zip(logits.chunks(LANES)) {
            // It has no early exit, so that the compiler turns it into one comparison of vectors.
            if run.iter().fold(false, |is_reached, &logit| is_reached | (logit >= self.threshold)) {
                self.take(run, first);
            }
        }
    }

    fn take(&mut self, logits: &[f32], first_token: u32) {
        // Adding zero makes the two zeros one.
        let reaching =
            logits.iter().map(|logit| logit + 0.0).zip(first_token..).filter(|(logit, _)| *logit >= self.threshold);
        self.candidates.extend(reaching);
        if self.candidates.len() >= 2 * self.count {
            self.threshold = self.candidates.select_nth_unstable_by(self.count - 1, likeliest_first).1.0;
            self.candidates.truncate(self.count);
        }
    }

    /// Each logit with its token. Where logits were NaN, so are these.
    pub fn finish(&mut self) -> &[(f32, u32)] {
        self.candidates.sort_unstable_by(likeliest_first);
        self.candidates.resize(self.count, (f32::NAN, 0));
        &self.candidates
    }
}

fn likeliest_first(a: &(f32, u32), b: &(f32, u32)) -> std::cmp::Ordering {
    b.0.total_cmp(&a.0).then(a.1.cmp(&b.1))
}
