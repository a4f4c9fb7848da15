//! The embedding tables on a device, and the rows that a batch takes from them.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use tokenmill_kernels::{self as kernels, Device, Float, Nodes, Precision, StoredRows, TensorShape};

use crate::spec::TableSpec;
use crate::{Checkpoint, Error, Result};

pub(crate) struct Embedding<D: Device> {
    /// The tokens that a job has added, and whether the device has room for the tables.
    pub loaded_for: (Vec<u32>, bool),
    tokens: Table<D>,
    stand_ins: Vec<(u32, u32)>,
    positions: Option<Table<D>>,
    unpositioned_token: Option<u32>,
    token_types: Option<Table<D>>,
    layer_inputs: Option<Table<D>>,
}

impl<D: Device> Embedding<D> {
    pub fn load(device: &mut D, checkpoint: &Checkpoint, added_tokens: &[u32], has_room: bool) -> Result<Self> {
        let spec = checkpoint.spec();
        let mut load =
            |table: &TableSpec, parts, added, has_room| Table::load(device, checkpoint, table, parts, added, has_room);
        let layer_inputs = spec.layer_embeddings.as_ref().map(|embeddings| &embeddings.table);
        Ok(Self {
            loaded_for: (added_tokens.into(), has_room),
            tokens: load(&spec.embedding, 1, added_tokens, has_room)?,
            stand_ins: spec.stand_ins.clone(),
            positions: spec.positions.as_ref().map(|table| load(table, 1, &[], has_room)).transpose()?,
            unpositioned_token: spec.unpositioned_token,
            token_types: spec.token_types.as_ref().map(|table| load(table, 1, &[], has_room)).transpose()?,
            // It may be as large as all the layers together.
            layer_inputs: layer_inputs.map(|table| load(table, spec.layer_count(), added_tokens, false)).transpose()?,
        })
    }

    /// `[nodes, hidden]`. An encoder's nodes each have a token type.
    pub fn look_up(&self, device: &mut D, nodes: &Nodes, token_types: &[u32]) -> Result<D::Tensor> {
        let mut states = self.tokens.look_up(device, self.token_rows(nodes), 0, None)?;
        if let Some(table) = &self.token_types {
            // A model that knows one type gives it to both texts of a pair.
            let known = token_types.iter().map(|&own| if table.rows == 1 { 0 } else { own });
            states = table.look_up(device, known, 0, Some(states))?;
        }
        if let Some(table) = &self.positions {
            states = table.look_up(device, self.position_rows(nodes), 0, Some(states))?;
        }
        Ok(states)
    }

    fn token_rows(&self, nodes: &Nodes) -> impl Iterator<Item = u32> {
        let stand_in = |token| self.stand_ins.iter().find(|&&(own, _)| own == token).map(|&(_, other)| other);
        nodes.tokens().map(move |token| stand_in(token).unwrap_or(token))
    }

    fn position_rows(&self, nodes: &Nodes) -> Vec<u32> {
        let Some(unpositioned) = self.unpositioned_token else { return nodes.positions().to_vec() };
        // Such a model is an encoder, so the nodes are its texts, end to end.
        let mut last_row = unpositioned;
        let row = |(token, &position): (u32, &u32)| {
            if position == 0 {
                last_row = unpositioned;
            }
            last_row += u32::from(token != unpositioned);
            if token == unpositioned { unpositioned } else { last_row }
        };
        nodes.tokens().zip(nodes.positions()).map(row).collect()
    }

    /// One layer's share of the table of layer inputs.
    pub fn look_up_layer_input(&self, device: &mut D, nodes: &Nodes, layer: usize) -> Result<D::Tensor> {
        let table = self.layer_inputs.as_ref().expect("a layer that takes an input has a table of them");
        table.look_up(device, self.token_rows(nodes), layer, None)
    }
}

/// Each of its rows has `parts` equal parts, which the device has as rows of their own.
struct Table<D: Device> {
    on_device: D::Table,
    rows: usize,
    parts: usize,
    scale: f32,
    /// Tokens that the job has added beyond the table. They take the mean row, which then follows the last.
    added: Vec<u32>,
}

impl<D: Device> Table<D> {
    fn load(
        device: &mut D,
        checkpoint: &Checkpoint,
        spec: &TableSpec,
        parts: usize,
        added: &[u32],
        has_room: bool,
    ) -> Result<Self> {
        let name = format!("{}{}.weight", checkpoint.prefix, spec.name);
        let width = spec.width / parts;
        let stored = checkpoint.weights.table(&name, [spec.rows, spec.width], width)?.into();
        let shape = TensorShape { rows: spec.rows * parts, width, precision: Precision::F32 };
        let mut table = kernels::Table { shape, stored };
        let added = Vec::from_iter(added.iter().copied().filter(|&token| token as usize >= spec.rows));
        if !added.is_empty() {
            let stored = Arc::new(WithMeanRow::new(table, parts).map_err(kernels::Error::from)?);
            table = kernels::Table { shape: TensorShape { rows: shape.rows + parts, ..shape }, stored };
        }
        Ok(Self { on_device: device.load_table(table, has_room)?, rows: spec.rows, parts, scale: spec.scale, added })
    }

    fn look_up(
        &self,
        device: &mut D,
        tokens: impl IntoIterator<Item = u32>,
        part: usize,
        sum: Option<D::Tensor>,
    ) -> Result<D::Tensor> {
        let vocabulary = self.rows;
        let row_of = |token: u32| {
            if token as usize >= vocabulary && !self.added.contains(&token) {
                return Err(Error::Token { token, vocabulary });
            }
            Ok((vocabulary.min(token as usize) * self.parts + part) as u32)
        };
        let rows: Vec<u32> = tokens.into_iter().map(row_of).collect::<Result<_>>()?;
        Ok(device.look_up(&self.on_device, &rows, self.scale, sum)?)
    }
}

struct WithMeanRow {
    table: kernels::Table,
    mean: Vec<f32>,
}

impl WithMeanRow {
    fn new(table: kernels::Table, parts: usize) -> io::Result<Self> {
        let mut sum = vec![0.0; parts * table.shape.width];
        let mut row = vec![0.0; sum.len()];
        for first in (0..table.shape.rows).step_by(parts) {
            table.stored.read_f32(first..first + parts, &mut row)?;
            sum.iter_mut().zip(&row).for_each(|(sum, &value)| *sum += f64::from(value));
        }
        let count = (table.shape.rows / parts) as f64;
        Ok(Self { mean: sum.iter().map(|sum| (sum / count) as f32).collect(), table })
    }
}

impl StoredRows for WithMeanRow {
    fn float(&self) -> Float {
        Float::F32
    }

    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()> {
        let TensorShape { rows: stored_rows, width, .. } = self.table.shape;
        let own = rows.start.min(stored_rows)..rows.end.min(stored_rows);
        let (own_values, rest) = bytemuck::cast_slice_mut(bytes).split_at_mut(own.len() * width);
        if !own.is_empty() {
            self.table.stored.read_f32(own, own_values)?;
        }
        rest.copy_from_slice(&self.mean[rows.start.saturating_sub(stored_rows) * width..][..rest.len()]);
        Ok(())
    }
}
