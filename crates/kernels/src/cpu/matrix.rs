//! Packing weights into panels, once, at load.

use std::io;

use half::bf16;
use rayon::prelude::*;

use super::buffer::Buffer;
use crate::isa::{Element, LANES, PANEL};
use crate::{Float, Linear, Weights};

pub(super) enum Panels {
    Bf16(Buffer<bf16>),
    F32(Buffer<f32>),
}

/// A weight matrix as consecutive panels, with zeros in the padding of both dimensions.
pub(super) struct Matrix {
    pub panels: Panels,
    pub depth: usize,
    pub columns: usize,
    /// The columns before padding, for a plain matrix.
    pub outputs: usize,
    pub bias: Option<Vec<f32>>,
    /// Whether each panel holds 16 gate columns and then their 16 up columns.
    pub gated: bool,
}

/// Up to [`LANES`] consecutive outputs of a layer, which fill half a panel.
struct Run<'a> {
    layer: &'a Linear<'a>,
    first: usize,
    count: usize,
}

/// The outputs `first..first + count` of a layer, padded to a multiple of `multiple`.
fn runs<'a>(layer: &'a Linear<'a>, first: usize, count: usize, multiple: usize) -> impl Iterator<Item = Run<'a>> {
    (0..count.next_multiple_of(multiple)).step_by(LANES).map(move |offset| Run {
        layer,
        first: first + offset,
        count: count.saturating_sub(offset).min(LANES),
    })
}

impl Matrix {
    /// Heads are laid out as keys, values, queries, each padded to whole panels. Weights that are stored as bf16 stay
    /// so even for f32 products, which widen them exactly.
    pub fn pack(weights: &Weights<'_>, head_dim: usize, round_to_bf16: bool) -> io::Result<Self> {
        let whole = |layer, multiple| runs(layer, 0, layer.weight.rows(), multiple);
        let runs: Vec<Run> = match weights {
            Weights::Plain(layer) => whole(layer, PANEL).collect(),
            Weights::Gated { gate, up } => whole(gate, LANES).zip(whole(up, LANES)).flat_map(<[_; 2]>::from).collect(),
            Weights::Heads { query, key, value } => [key, value, query]
                .into_iter()
                .flat_map(|layer| (0..layer.weight.rows()).step_by(head_dim).map(move |first| (layer, first)))
                .flat_map(|(layer, first)| runs(layer, first, head_dim, PANEL))
                .collect(),
        };
        let depth = runs[0].layer.weight.columns().next_multiple_of(PANEL);
        let narrow = round_to_bf16 || runs.iter().all(|run| run.layer.weight.float() == Float::Bf16);
        Ok(Self {
            panels: if narrow { Panels::Bf16(fill(&runs, depth)?) } else { Panels::F32(fill(&runs, depth)?) },
            depth,
            columns: runs.len() * LANES,
            outputs: runs.iter().map(|run| run.count).sum(),
            bias: runs.iter().any(|run| run.layer.bias.is_some()).then(|| runs.iter().flat_map(Run::bias).collect()),
            gated: matches!(weights, Weights::Gated { .. }),
        })
    }
}

impl Run<'_> {
    fn bias(&self) -> [f32; LANES] {
        let bias = self.layer.bias.as_ref();
        std::array::from_fn(|lane| bias.filter(|_| lane < self.count).map_or(0.0, |bias| bias[self.first + lane]))
    }
}

fn fill<E: Element>(runs: &[Run<'_>], depth: usize) -> io::Result<Buffer<E>> {
    let mut panels = Buffer::zeroed(runs.len() * LANES * depth);
    let buffers = || (Buffer::<E>::default(), Buffer::<E>::zeroed(depth));
    let pairs = panels.par_chunks_mut(PANEL * depth).zip(runs.par_chunks(2));
    pairs.try_for_each_init(buffers, |(stored, padded), (panel, runs)| {
        for (half, run) in runs.iter().enumerate().filter(|(_, run)| run.count > 0) {
            let width = run.layer.weight.columns();
            let stored = stored.sized(run.count * width);
            E::read(&*run.layer.weight, run.first..run.first + run.count, stored)?;
            if width == depth {
                set_columns(panel, half * LANES, run.count, |column| &stored[column * width..][..width]);
                continue;
            }
            for (column, values) in stored.chunks(width).enumerate() {
                padded[..width].copy_from_slice(values);
                set_columns(panel, half * LANES + column, 1, |_| &padded[..depth]);
            }
        }
        io::Result::Ok(())
    })?;
    Ok(panels)
}

/// Writes `count` columns of a panel, from column `first` on. Each comes as one word-aligned run of the panel's depth.
#[inline(always)]
pub(super) fn set_columns<'a, E: Element>(
    panel: &mut [E],
    first: usize,
    count: usize,
    values: impl Fn(usize) -> &'a [E],
) {
    // A cache line of each column at a time, so that the part of the panel being written stays in L1.
    let blocks: &mut [[[u32; PANEL]; LANES]] =
        bytemuck::cast_slice_mut::<E, u32>(panel).as_chunks_mut().0.as_chunks_mut().0;
    for (index, block) in blocks.iter_mut().enumerate() {
        for column in 0..count {
            let words = &bytemuck::cast_slice::<E, u32>(values(column))[index * LANES..][..LANES];
            for (row, &word) in block.iter_mut().zip(words) {
                row[(first + column) % PANEL] = word;
            }
        }
    }
}
