//! An adapter's low-rank updates, which are added to the base's weights as those are read.

use std::sync::{Arc, Mutex};

use super::adapter::Update;
use super::adapter_config::CONFIG_FILE;
use super::edited::edited;
use super::{Rows, Share, WeightSource};
use crate::Result;
use crate::spec::LinearSpec;

/// The `lora_B` that was read last, with its name. All experts of a stack have their values spread through one.
#[derive(Default)]
pub(super) struct LastRead(Mutex<Option<(String, Arc<[f32]>)>>);

impl LastRead {
    fn read(&self, source: &WeightSource, name: &str, shape: &[usize]) -> Result<Arc<[f32]>> {
        source.check(name, shape)?;
        // It is not locked during a read, in which this thread may take up another layer's load.
        let last = || self.0.lock().expect("no reader has panicked");
        if let Some((last_name, values)) = &*last()
            && last_name == name
        {
            return Ok(values.clone());
        }
        let values: Arc<[f32]> = source.values(name, shape)?.into();
        *last() = Some((name.into(), values.clone()));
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
        Ok(edited(base, spec.slice, spec.inputs, move |row, values| {
            add_combination(values, &b[row * rank..][..rank], &a);
            if let Some(magnitudes) = &magnitudes {
                let length = values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
                values.iter_mut().for_each(|value| *value *= magnitudes[row] / length as f32);
            }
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
        let adapted = edited(base, None, width, move |row, values| {
            add_combination(values, &coefficients[row * rank..][..rank], &directions);
        });
        let Some(magnitudes) = magnitudes else { return Ok(adapted) };
        let mut squares = vec![0.0; width];
        let mut values = vec![0.0; width];
        for row in 0..rows {
            adapted.read_f32(row..row + 1, &mut values).map_err(tokenmill_kernels::Error::from)?;
            squares.iter_mut().zip(&values).for_each(|(sum, &value)| *sum += f64::from(value).powi(2));
        }
        let factors: Vec<f32> =
            magnitudes.iter().zip(squares).map(|(magnitude, squares)| magnitude / squares.sqrt() as f32).collect();
        Ok(edited(adapted, None, width, move |_, values| {
            values.iter_mut().zip(&factors).for_each(|(value, factor)| *value *= factor);
        }))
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

/// Adds a multiple of each of the `directions`, which are as wide as the row.
fn add_combination(row: &mut [f32], coefficients: &[f32], directions: &[f32]) {
    for (coefficient, direction) in coefficients.iter().zip(directions.chunks(row.len())) {
        row.iter_mut().zip(direction).for_each(|(value, step)| *value += coefficient * step);
    }
}
