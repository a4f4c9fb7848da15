//! An adapter's low-rank updates, which are added to the base's weights as those are read.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use tokenmill_kernels::{Float, StoredRows};

use super::adapter::Update;
use super::adapter_config::CONFIG_FILE;
use super::{Rows, Share, WeightSource};
use crate::Result;
use crate::spec::{LinearSpec, RowSlice};

/// The `lora_B` that was read last, with its name. All experts of a stack have their values spread through one.
#[derive(Default)]
pub(super) struct LastRead(Mutex<Option<(String, Arc<[f32]>)>>);

impl LastRead {
    fn read(&self, source: &WeightSource, name: &str, shape: &[usize]) -> Result<Arc<[f32]>> {
        source.check(name, shape)?;
        let mut last = self.0.lock().expect("no reader has panicked");
        if let Some((last_name, values)) = &*last
            && last_name == name
        {
            return Ok(values.clone());
        }
        let values: Arc<[f32]> = source.values(name, shape)?.into();
        *last = Some((name.into(), values.clone()));
        Ok(values)
    }
}

impl WeightSource {
    pub(super) fn adapted_linear(&self, spec: &LinearSpec, base: Rows) -> Result<Rows> {
        let spec = if self.is_adapted(&spec.weight_name()) { spec } else { spec.as_loaded() };
        let shape = [spec.stored_outputs(), spec.inputs];
        let Some(factors) = self.factors(&spec.weight_name(), ["A", "B"], shape, Share::of(spec))? else {
            return Ok(base);
        };
        let Factors { a, b, rank, magnitudes } = factors;
        let lengths = magnitudes.map_or(Lengths::Kept, Lengths::OfRows);
        Ok(Box::new(Adapted {
            base,
            slice: spec.slice,
            width: spec.inputs,
            rank,
            coefficients: b,
            directions: a,
            lengths,
        }))
    }

    /// PEFT takes a table for a linear layer from tokens to states, so its factors are transposed here.
    pub(super) fn adapted_table(&self, name: &str, [rows, width]: [usize; 2], base: Rows) -> Result<Rows> {
        let Some(factors) = self.factors(name, ["embedding_A", "embedding_B"], [width, rows], Share::WHOLE)? else {
            return Ok(base);
        };
        let Factors { a, b, rank, magnitudes } = factors;
        let coefficients = transposed(&a, rows);
        let directions = transposed(&b, rank);
        let mut adapted = Adapted { base, slice: None, width, rank, coefficients, directions, lengths: Lengths::Kept };
        if let Some(magnitudes) = magnitudes {
            let mut squares = vec![0.0; width];
            let mut values = vec![0.0; width];
            for row in 0..rows {
                adapted.read_f32(row..row + 1, &mut values).map_err(tokenmill_kernels::Error::from)?;
                squares.iter_mut().zip(&values).for_each(|(sum, &value)| *sum += f64::from(value).powi(2));
            }
            let factors = magnitudes.iter().zip(squares).map(|(magnitude, squares)| magnitude / squares.sqrt() as f32);
            adapted.lengths = Lengths::ColumnFactors(factors.collect());
        }
        Ok(Box::new(adapted))
    }

    /// `share` says which matrix of a stack they are for.
    fn factors(
        &self,
        weight: &str,
        [a, b]: [&str; 2],
        [outputs, inputs]: [usize; 2],
        share: Share,
    ) -> Result<Option<Factors>> {
        let Some(adapter) = &self.adapter else { return Ok(None) };
        let Some(Update { target, tensors }) = adapter.updates.get(weight) else { return Ok(None) };
        let magnitude = adapter.config.is_dora.then_some("magnitude_vector");
        if !tensors.keys().map(String::as_str).eq([a, b].into_iter().chain(magnitude)) {
            let found = Vec::from_iter(tensors.keys().map(|kind| format!("`lora_{kind}`"))).join(", ");
            return Err(self.files[adapter.file]
                .fault(format!("`{target}` has {found}, which is not what {CONFIG_FILE} implies")));
        }
        let rank = self.shape(&tensors[a]).and_then(<[_]>::first).map_or(1, |&rows| (rows / share.count).max(1));
        self.check(&tensors[a], &[share.count * rank, inputs])?;
        // In `lora_A` the stack's matrices follow one another, and in `lora_B` they take turns.
        let all_of_b = adapter.last_b.read(self, &tensors[b], &[outputs, rank * share.count])?;
        let scale = adapter.config.scale(target, rank);
        Ok(Some(Factors {
            a: self.matrix(&tensors[a], share, rank, inputs)?.to_f32()?,
            b: all_of_b[share.index..].iter().step_by(share.count).map(|value| scale * value).collect(),
            rank,
            magnitudes: magnitude.map(|kind| self.values(&tensors[kind], &[outputs])).transpose()?,
        }))
    }
}

/// The update is `b · a`, with the adapter's scale in `b`.
struct Factors {
    a: Vec<f32>,
    b: Vec<f32>,
    rank: usize,
    /// DoRA's.
    magnitudes: Option<Vec<f32>>,
}

fn transposed(matrix: &[f32], width: usize) -> Vec<f32> {
    (0..width).flat_map(|column| matrix[column..].iter().step_by(width).copied()).collect()
}

/// Each row is the base's, plus a combination of `rank` directions.
struct Adapted {
    base: Rows,
    slice: Option<RowSlice>,
    width: usize,
    rank: usize,
    coefficients: Vec<f32>,
    directions: Vec<f32>,
    lengths: Lengths,
}

enum Lengths {
    Kept,
    /// Each row is scaled to its length here.
    OfRows(Vec<f32>),
    ColumnFactors(Vec<f32>),
}

impl StoredRows for Adapted {
    fn float(&self) -> Float {
        Float::F32
    }

    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()> {
        let mut values = vec![0.0; rows.len() * self.width];
        self.base.read_f32(rows.clone(), &mut values)?;
        for (row, values) in rows.zip(values.chunks_mut(self.width)) {
            let row = self.slice.map_or(row, |slice| slice.stored_row(row));
            for (coefficient, direction) in
                self.coefficients[row * self.rank..].iter().zip(self.directions.chunks(self.width))
            {
                values.iter_mut().zip(direction).for_each(|(value, step)| *value += coefficient * step);
            }
            match &self.lengths {
                Lengths::Kept => {}
                Lengths::OfRows(lengths) => {
                    let length = values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
                    values.iter_mut().for_each(|value| *value *= lengths[row] / length as f32);
                }
                Lengths::ColumnFactors(factors) => {
                    values.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor)
                }
            }
        }
        bytes.copy_from_slice(bytemuck::cast_slice(&values));
        Ok(())
    }
}
