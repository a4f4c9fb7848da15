//! Packing weights into panels, at load.

use std::io;
use std::ops::Range;

use half::bf16;
use rayon::prelude::*;
use wide::f32x4;

use super::balance::ColumnBalances;
use super::buffer::Buffer;
use super::narrow::NarrowPanels;
use crate::isa::{Element, LANES, PANEL, Upcoming};
use crate::{Float, Linear, MatrixShape, Pool, Pooled, Precision, Weights};

enum Panels {
    Bf16(Pooled<Buffer<u8>>),
    F32(Pooled<Buffer<u8>>),
    Narrow(NarrowPanels),
}

/// Some depths, in multiples of [`PANEL`], of the panel that starts at `column`.
pub(super) struct PanelPart {
    pub column: usize,
    pub depths: Range<usize>,
}

impl PanelPart {
    #[inline(always)]
    fn beside(&self) -> Self {
        Self { column: self.column + PANEL, depths: self.depths.clone() }
    }
}

/// The weights to multiply by, and the panel beside them.
pub(super) enum Panel<'a> {
    Bf16(&'a [bf16], Option<&'a [bf16]>),
    F32(&'a [f32], Option<&'a [f32]>),
}

/// A weight matrix as consecutive panels, with zeros in the padding of both dimensions.
///
/// Each head is padded to whole panels. Each panel of a gated matrix holds 16 gate columns and then their 16 up columns.
pub struct Matrix {
    shape: MatrixShape,
    panels: Panels,
    pub(super) depth: usize,
    pub(super) columns: usize,
    pub(super) bias: Option<Vec<f32>>,
    /// A matrix that has them is multiplied by Winograd's identity.
    pub(super) balances: Option<ColumnBalances>,
}

impl AsRef<MatrixShape> for Matrix {
    fn as_ref(&self) -> &MatrixShape {
        &self.shape
    }
}

/// Up to [`LANES`] consecutive outputs of a layer, which fill half a panel.
pub(super) struct Run<'a> {
    pub layer: &'a Linear<'a>,
    pub first: usize,
    pub count: usize,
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
    pub(super) fn pack(weights: &Weights<'_>, shape: MatrixShape, memory: &Pool<Buffer<u8>>) -> io::Result<Self> {
        let whole = |layer, multiple| runs(layer, 0, layer.outputs, multiple);
        let runs: Vec<Run> = match weights {
            Weights::Plain(layer) => whole(layer, PANEL).collect(),
            Weights::Gated { gate, up } => whole(gate, LANES).zip(whole(up, LANES)).flat_map(<[_; 2]>::from).collect(),
            Weights::Heads { parts, head_dim, .. } => parts
                .iter()
                .flat_map(|layer| (0..layer.outputs).step_by(*head_dim).map(move |first| (layer, first)))
                .flat_map(|(layer, first)| runs(layer, first, *head_dim, PANEL))
                .collect(),
        };
        let parts = weights.parts();
        let depth = shape.inputs.next_multiple_of(PANEL);
        // Weights that are stored as bf16 stay so even for f32 products, which widen them exactly.
        let is_bf16 = shape.precision == Precision::Bf16 || parts.iter().all(|part| part.weight.float() == Float::Bf16);
        let panels = match weights.narrow() {
            Some(format) => Panels::Narrow(NarrowPanels::pack(format, &runs, depth)?),
            None if is_bf16 => Panels::Bf16(fill::<bf16>(&runs, depth, memory)?),
            None => Panels::F32(fill::<f32>(&runs, depth, memory)?),
        };
        let has_bias = parts.iter().any(|part| part.bias.is_some());
        let bias = has_bias.then(|| runs.iter().flat_map(Run::bias).collect());
        Ok(Self { shape, panels, depth, columns: runs.len() * LANES, bias, balances: None })
    }

    #[inline(always)]
    fn place(&self, PanelPart { column, depths }: &PanelPart) -> Range<usize> {
        column * self.depth + depths.start * PANEL..column * self.depth + depths.end * PANEL
    }

    /// For a product that takes in `A`. Narrow weights are widened into `spare`.
    #[inline(always)]
    pub(super) fn panel<'a, A: Element>(
        &'a self,
        part: PanelPart,
        is_pair: bool,
        spare: &'a mut Buffer<f32>,
    ) -> Panel<'a> {
        let first = self.place(&part);
        let beside = is_pair.then(|| self.place(&part.beside()));
        match &self.panels {
            Panels::Bf16(bytes) => Panel::Bf16(&values(bytes)[first], beside.map(|beside| &values(bytes)[beside])),
            Panels::F32(bytes) => Panel::F32(&values(bytes)[first], beside.map(|beside| &values(bytes)[beside])),
            Panels::Narrow(panels) => {
                let panel_words = first.len() / A::PER_WORD;
                let words = spare.sized(if is_pair { 2 * panel_words } else { panel_words });
                for (part, words) in [&part, &part.beside()].into_iter().zip(words.chunks_mut(panel_words)) {
                    panels.widen::<A>(part, bytemuck::cast_slice_mut(words));
                }
                let (first, beside) = words.split_at(panel_words);
                let beside = is_pair.then_some(beside);
                if A::PER_WORD == 2 {
                    Panel::Bf16(bytemuck::cast_slice(first), beside.map(bytemuck::cast_slice))
                } else {
                    Panel::F32(first, beside)
                }
            }
        }
    }

    /// What follows a part of so many columns, where `columns` are taken in turn for each `part_depth` of the depth.
    #[inline(always)]
    pub(super) fn upcoming(
        &self,
        part: &PanelPart,
        width: usize,
        columns: &Range<usize>,
        part_depth: usize,
    ) -> Upcoming<'_> {
        let (column, start) = if part.column + width < columns.end {
            (part.column + width, part.depths.start)
        } else if part.depths.end < self.depth {
            (columns.start, part.depths.end)
        } else {
            (columns.end, 0)
        };
        // It may lie past the end.
        let part = PanelPart { column, depths: start..self.depth.min(start + part_depth) };
        let stored = |part: &PanelPart| match &self.panels {
            Panels::Bf16(bytes) => {
                bytemuck::cast_slice(values::<bf16>(bytes).get(self.place(part)).unwrap_or_default())
            }
            Panels::F32(bytes) => bytemuck::cast_slice(values::<f32>(bytes).get(self.place(part)).unwrap_or_default()),
            Panels::Narrow(panels) => bytemuck::cast_slice(panels.codes(part)),
        };
        Upcoming([stored(&part), stored(&part.beside())])
    }
}

impl Run<'_> {
    fn bias(&self) -> [f32; LANES] {
        std::array::from_fn(|lane| match &self.layer.bias {
            Some(bias) if lane < self.count => bias[self.first + lane],
            _ => 0.0,
        })
    }
}

#[inline(always)]
fn values<E: Element>(bytes: &[u8]) -> &[E] {
    bytemuck::cast_slice(bytes)
}

fn fill<E: Element>(runs: &[Run<'_>], depth: usize, memory: &Pool<Buffer<u8>>) -> io::Result<Pooled<Buffer<u8>>> {
    let bytes = runs.len() * LANES * depth * size_of::<E>();
    let mut filled = memory.take_exactly(bytes, || Buffer::zeroed(bytes));
    let panels: &mut [E] = bytemuck::cast_slice_mut(&mut filled);
    let buffers = || (Buffer::<E>::default(), Buffer::<E>::zeroed(depth));
    let pairs = panels.par_chunks_mut(PANEL * depth).zip(runs.par_chunks(2));
    pairs.try_for_each_init(buffers, |(stored, padded), (panel, runs)| {
        // Another matrix may have left values where this one has padding.
        if runs.iter().any(|run| run.count < LANES) {
            panel.fill(E::zeroed());
        }
        for (half, run) in runs.iter().enumerate().filter(|(_, run)| run.count > 0) {
            let width = run.layer.inputs;
            let stored = stored.sized(run.count * width);
            E::read(&*run.layer.weight, run.first..run.first + run.count, stored)?;
            if width == depth {
                set_columns(panel, half * LANES, run.count, |column| &stored[column * width..][..width]);
                continue;
            }
            for (column, row) in stored.chunks(width).enumerate() {
                padded[..width].copy_from_slice(row);
                set_columns(panel, half * LANES + column, 1, |_| &padded[..depth]);
            }
        }
        io::Result::Ok(())
    })?;
    Ok(filled)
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
    let blocks: &mut [[[f32; PANEL]; LANES]] = bytemuck::cast_slice_mut(panel).as_chunks_mut().0.as_chunks_mut().0;
    for (index, block) in blocks.iter_mut().enumerate() {
        let words = |column: usize| -> &[f32; LANES] { &bytemuck::cast_slice(values(column)).as_chunks().0[index] };
        let in_fours = count / 4 * 4;
        for column in (0..in_fours).step_by(4) {
            let [a, b, c, d] = [words(column), words(column + 1), words(column + 2), words(column + 3)];
            for (four, rows) in block.chunks_exact_mut(4).enumerate() {
                let part = |words: &[f32; LANES]| f32x4::from_array(words.as_chunks().0[four]);
                for (row, words) in rows.iter_mut().zip(f32x4::transpose([part(a), part(b), part(c), part(d)])) {
                    row[first + column..][..4].copy_from_slice(&words.to_array());
                }
            }
        }
        for column in in_fours..count {
            for (row, &word) in block.iter_mut().zip(words(column)) {
                row[(first + column) % PANEL] = word;
            }
        }
    }
}
