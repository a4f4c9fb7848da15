//! The CPU back end, over any instruction set `S`, with products that take in `A`.

mod attention;
mod buffer;
mod epilogues;
mod keys;
mod linear;
mod matrix;
mod norm;
#[cfg(test)]
mod tests;
mod vocabulary;
mod workers;

use attention::{Operands, Span};
use buffer::Table;
use epilogues::{Activate, MAX_HEAD, SplitHeads, Write};
use keys::KeyStore;
use linear::Input;
use matrix::Matrix;
use norm::PaddedNorm;
use rayon::prelude::*;
use workers::Workers;

use crate::isa::{Element, Isa, PANEL};
use crate::{
    Activation, Attention, Backend, Branch, Error, Geometry, HeadSteps, MatrixId, Norm, NormId, Path, Projected,
    Result, Trie, Weights,
};

pub(crate) struct Cpu<S, A> {
    geometry: Geometry,
    workers: Workers<S, A>,
    matrices: Vec<Matrix>,
    norms: Vec<PaddedNorm>,

    paths: Vec<Path>,
    /// The position of each row of the stream.
    positions: Vec<u32>,
    rotations: Vec<f32>,
    spans: Vec<Span>,

    stream: Table<f32>,
    queries: Table<A>,
    keys_and_values: Table<A>,
    keys: KeyStore<A>,
    mixed: Table<A>,
    expanded: Table<A>,
    /// A branch's output, where it is normed before it joins the stream.
    branch: Table<f32>,
}

impl<S: Isa, A: Element> Cpu<S, A> {
    pub fn new(isa: S, geometry: Geometry) -> Self {
        let head_width = geometry.head_dim.next_multiple_of(PANEL);
        Self {
            geometry,
            workers: Workers::new(isa),
            matrices: Vec::new(),
            norms: Vec::new(),
            paths: Vec::new(),
            positions: Vec::new(),
            rotations: Vec::new(),
            spans: Vec::new(),
            stream: Table::new(geometry.hidden),
            queries: Table::new(head_width),
            keys_and_values: Table::new(2 * geometry.kv_heads * head_width),
            keys: KeyStore::new(geometry),
            mixed: Table::new(geometry.heads * geometry.head_dim),
            expanded: Table::new(geometry.intermediate),
            branch: Table::new(geometry.hidden),
        }
    }

    fn add_normed_branch(&mut self, norm: NormId) {
        const TASK_ROWS: usize = 32;
        let (isa, norm, branch, stream) = (self.workers.isa, &self.norms[norm.0], &self.branch, self.stream.shared());
        let width = norm.width.next_multiple_of(PANEL);
        self.workers.run(
            branch.rows.div_ceil(TASK_ROWS),
            #[inline(always)]
            |task, scratch| {
                let normed = scratch.spare.sized(width);
                for row in task * TASK_ROWS..branch.rows.min((task + 1) * TASK_ROWS) {
                    norm.apply(isa, branch.row(row), normed);
                    // SAFETY: each row is in one task.
                    linear::add_to(isa, unsafe { stream.part(row, 0, width) }, normed);
                }
            },
        );
    }
}

impl<S: Isa, A: Element> Backend for Cpu<S, A> {
    fn batch_nodes(&self) -> usize {
        // Enough for every thread to have many tasks in each operation, and few enough to finish in seconds.
        (256 * rayon::current_num_threads()).max(if self.geometry.hidden <= 1024 { 4096 } else { 2048 })
    }

    fn load_matrix(&mut self, weights: Weights<'_>) -> Result<MatrixId> {
        if self.geometry.head_dim > MAX_HEAD {
            return Err(Error::Device(format!("head_dim is {}, over the limit of {MAX_HEAD}", self.geometry.head_dim)));
        }
        self.matrices.push(Matrix::pack(&weights, self.geometry.head_dim, A::PER_WORD == 2)?);
        Ok(MatrixId(self.matrices.len() - 1))
    }

    fn load_norm(&mut self, norm: Norm) -> Result<NormId> {
        self.norms.push(norm.into());
        Ok(NormId(self.norms.len() - 1))
    }

    fn begin(&mut self, trie: &Trie, embeddings: &[f32], rotations: &[f32]) -> Result<()> {
        let (nodes, hidden, stride) = (trie.tokens.len(), self.geometry.hidden, self.stream.stride);
        self.paths.clone_from(&trie.paths);
        self.positions.clone_from(&trie.positions);
        rotations.clone_into(&mut self.rotations);
        self.spans = attention::spans(self.geometry, &self.paths, &Vec::from_iter(0..nodes as u32));
        self.keys.plan(&self.paths);
        self.keys_and_values.resize(nodes);
        self.stream.resize(nodes).par_chunks_mut(stride).zip(embeddings.par_chunks(hidden)).for_each(
            |(row, values)| {
                row[..hidden].copy_from_slice(values);
                row[hidden..].fill(0.0);
            },
        );
        Ok(())
    }

    fn keep(&mut self, nodes: &[u32]) -> Result<()> {
        let stride = self.stream.stride;
        for (row, &node) in nodes.iter().enumerate() {
            self.stream.values.copy_within(node as usize * stride..(node as usize + 1) * stride, row * stride);
            self.positions[row] = self.positions[node as usize];
        }
        self.stream.rows = nodes.len();
        self.positions.truncate(nodes.len());
        self.spans = attention::spans(self.geometry, &self.paths, nodes);
        Ok(())
    }

    fn project(&mut self, norm: NormId, matrix: MatrixId, steps: HeadSteps, part: Projected) -> Result<()> {
        let (geometry, matrix) = (self.geometry, &self.matrices[matrix.0]);
        let first_query = 2 * geometry.kv_heads * geometry.head_dim.next_multiple_of(PANEL);
        let columns = match part {
            Projected::All => 0..matrix.columns,
            Projected::KeysAndValues => 0..first_query,
            Projected::Queries => first_query..matrix.columns,
        };
        self.queries.resize(self.stream.rows * geometry.heads);
        let epilogue = SplitHeads {
            geometry,
            clip: steps.clip,
            query_norm: steps.query_norm.map(|norm| &self.norms[norm.0]),
            key_norm: steps.key_norm.map(|norm| &self.norms[norm.0]),
            positions: &self.positions,
            rotations: &self.rotations,
            keys_and_values: self.keys_and_values.shared(),
            queries: self.queries.shared(),
        };
        linear::multiply(
            &mut self.workers,
            Input::Normed(&self.stream, &self.norms[norm.0]),
            matrix,
            columns,
            &epilogue,
        );
        Ok(())
    }

    fn attend(&mut self, attention: Attention) -> Result<()> {
        self.keys.gather(&mut self.workers, &self.paths, &self.keys_and_values);
        let Self { geometry, spans, positions, queries, keys, .. } = self;
        let operands = Operands { geometry: *geometry, spans, positions, queries, keys };
        attention::attend(&mut self.workers, operands, attention, &mut self.mixed);
        Ok(())
    }

    fn expand(&mut self, norm: NormId, matrix: MatrixId, activation: Activation) -> Result<()> {
        let (matrix, input) = (&self.matrices[matrix.0], Input::Normed(&self.stream, &self.norms[norm.0]));
        self.expanded.resize(self.stream.rows);
        let epilogue = Activate { expanded: self.expanded.shared(), activation, gated: matrix.gated };
        linear::multiply(&mut self.workers, input, matrix, 0..matrix.columns, &epilogue);
        Ok(())
    }

    fn merge(&mut self, branch: Branch, matrix: MatrixId, norm: Option<NormId>) -> Result<()> {
        let input = Input::Ready(if branch == Branch::Attention { &self.mixed } else { &self.expanded });
        let matrix = &self.matrices[matrix.0];
        let epilogue = if norm.is_some() {
            self.branch.resize(self.stream.rows);
            Write { table: self.branch.shared(), add: false }
        } else {
            Write { table: self.stream.shared(), add: true }
        };
        linear::multiply(&mut self.workers, input, matrix, 0..matrix.columns, &epilogue);
        if let Some(norm) = norm {
            self.add_normed_branch(norm);
        }
        Ok(())
    }

    fn sums(&mut self, norm: NormId, lists: &[Vec<u32>]) -> Result<Vec<Vec<f64>>> {
        let (isa, norm, stream) = (self.workers.isa, &self.norms[norm.0], &self.stream);
        let sum_of = |rows: &Vec<u32>| {
            let (mut sum, mut normed) = (vec![0.0; norm.width], vec![0.0f32; stream.stride]);
            isa.enter(
                #[inline(always)]
                || {
                    for &row in rows {
                        norm.apply(isa, stream.row(row as usize), &mut normed);
                        sum.iter_mut().zip(&normed).for_each(|(sum, &value)| *sum += f64::from(value));
                    }
                },
            );
            sum
        };
        Ok(lists.par_iter().map(sum_of).collect())
    }

    fn log_probs(&mut self, norm: NormId, head: MatrixId, cap: Option<f32>, picks: &[(u32, u32)]) -> Result<Vec<f64>> {
        let input = Input::Normed(&self.stream, &self.norms[norm.0]);
        Ok(vocabulary::log_probs(&mut self.workers, input, &self.matrices[head.0], cap, picks))
    }
}
