//! RMSNorm and LayerNorm of one row.

use crate::Norm;
use crate::isa::{Element, Isa, PANEL, vectors, vectors_mut};

/// A [`Norm`] whose weight and bias are padded with zeros to whole panels, so that its output's padding is zero too.
pub(super) struct PaddedNorm {
    pub width: usize,
    centered: bool,
    epsilon: f32,
    weight: Vec<f32>,
    bias: Vec<f32>,
}

impl From<Norm> for PaddedNorm {
    fn from(Norm { centered, epsilon, mut weight, bias }: Norm) -> Self {
        let (width, mut bias) = (weight.len(), bias.unwrap_or_default());
        weight.resize(width.next_multiple_of(PANEL), 0.0);
        bias.resize(weight.len(), 0.0);
        Self { width, centered, epsilon, weight, bias }
    }
}

impl PaddedNorm {
    /// Both rows reach to the end of the padding.
    #[inline(always)]
    pub fn apply<S: Isa, E: Element>(&self, isa: S, row: &[f32], normed: &mut [E]) {
        let (whole, rest) = row[..self.width].as_chunks();
        let mut mean = 0.0;
        if self.centered {
            let mut sum = isa.splat(0.0);
            for values in whole {
                sum = isa.add(sum, isa.load(values));
            }
            mean = (isa.sum_lanes(sum) + rest.iter().sum::<f32>()) / self.width as f32;
        }
        let mut squares = isa.splat(0.0);
        for values in whole {
            let deviation = isa.sub(isa.load(values), isa.splat(mean));
            squares = isa.mul_add(deviation, deviation, squares);
        }
        let squares = isa.sum_lanes(squares) + rest.iter().map(|value| (value - mean) * (value - mean)).sum::<f32>();
        let scale = isa.splat(1.0 / (squares / self.width as f32 + self.epsilon).sqrt());

        let affine = vectors(&self.weight).iter().zip(vectors(&self.bias));
        for ((normed, values), (weight, bias)) in vectors_mut(normed).iter_mut().zip(vectors(row)).zip(affine) {
            let unit = isa.mul(isa.sub(isa.load(values), isa.splat(mean)), scale);
            E::store(isa, isa.mul_add(unit, isa.load(weight), isa.load(bias)), normed);
        }
    }
}
