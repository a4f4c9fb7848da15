//! Each of the decoder's operations as a product and a kernel or two.
//!
//! The contract of every launch below rests on two facts. [`Gpu::begin`] sizes each buffer for the batch's nodes, which
//! the rows never exceed. And each matrix and norm has the geometry's sizes, which the checkpoint has verified.

use std::sync::Arc;

use tokenmill_kernels::{
    Activation, Attention, Backend, Branch, Error, Geometry, HeadSteps, MatrixId, Norm, NormId, Path, Precision,
    Projected, Result, Trie, Weights,
};

use crate::Card;
use crate::blas::{Blas, Product};
use crate::driver::{Buffer, Context};
use crate::program::{Argument, Program, arguments};
use crate::weights::{DeviceNorm, Matrix, bytes_of};

/// The widest head whose tiles fit a block's shared memory and whose sums fit its registers.
const MAX_HEAD: usize = 256;
/// The queries of one of attention's tasks, and the threads of its block, as attention.cu has them.
const TASK_QUERIES: usize = 64;
const THREADS: usize = 128;
/// The rows whose logits are held at once.
const LOGIT_ROWS: usize = 512;

pub(crate) struct Gpu {
    geometry: Geometry,
    /// The head size, padded to whole tensor-core tiles.
    head: usize,
    precision: Precision,
    context: Arc<Context>,
    program: Program,
    blas: Blas,
    matrices: Vec<Matrix>,
    norms: Vec<DeviceNorm>,

    paths: Vec<Path>,
    host_positions: Vec<u32>,
    task_count: usize,
    tasks: Buffer,
    /// Every path's nodes, end to end.
    path_nodes: Buffer,
    positions: Buffer,
    rotations: Buffer,
    /// The rows or picks that a kernel is to visit.
    listed: Buffer,
    read_out: Buffer,

    stream: Buffer,
    /// As large as the stream.
    spare: Buffer,
    normed: Buffer,
    /// A product's output, until the kernel after it has read it.
    sums: Buffer,
    queries: Buffer,
    keys_and_values: Buffer,
    mixed: Buffer,
    expanded: Buffer,
}

impl Gpu {
    pub fn new(card: &Card, geometry: Geometry, precision: Precision) -> Result<Self> {
        let (head, context) = (geometry.head_dim.next_multiple_of(16), Context::new(card)?);
        if head > MAX_HEAD {
            return Err(Error::Device(format!(
                "head_dim is {}, over the GPU's limit of {MAX_HEAD}. Pass `--device cpu`",
                geometry.head_dim
            )));
        }
        let empty = || Buffer::empty(&context);
        Ok(Self {
            geometry,
            head,
            precision,
            program: Program::new(card, &context, head, precision)?,
            blas: Blas::new(&context, precision)?,
            matrices: Vec::new(),
            norms: Vec::new(),
            paths: Vec::new(),
            host_positions: Vec::new(),
            task_count: 0,
            tasks: empty(),
            path_nodes: empty(),
            positions: empty(),
            rotations: empty(),
            listed: empty(),
            read_out: empty(),
            stream: empty(),
            spare: empty(),
            normed: empty(),
            sums: empty(),
            queries: empty(),
            keys_and_values: empty(),
            mixed: empty(),
            expanded: empty(),
            context,
        })
    }

    fn rows(&self) -> usize {
        self.host_positions.len()
    }

    /// The bytes that one node takes in each buffer that [`Gpu::begin`] sizes.
    fn node_bytes(&self) -> [usize; 8] {
        let (Geometry { hidden, intermediate, heads, kv_heads, head_dim, .. }, value) =
            (self.geometry, bytes_of(self.precision));
        let sums = (4 * (heads + 2 * kv_heads) * head_dim).max(2 * intermediate * value);
        let [queries, keys_and_values] = [heads, 2 * kv_heads].map(|count| count * self.head * value);
        [
            4 * hidden,
            4 * hidden,
            hidden * value,
            sums,
            queries,
            keys_and_values,
            heads * head_dim * value,
            intermediate * value,
        ]
    }

    /// Cuts the stream, whose rows are `nodes`, into attention's tasks: `struct Task`, the costliest first.
    fn plan(&mut self, nodes: &[u32]) -> Result<()> {
        let (group, mut tasks, mut path_start) = (self.geometry.group(), Vec::new(), 0);
        for path in &self.paths {
            let rows = path.own_rows(nodes);
            let task = |first: usize| {
                [first, TASK_QUERIES.min(rows.end * group - first), path_start].map(|number| number as u32)
            };
            tasks.extend((rows.start * group..rows.end * group).step_by(TASK_QUERIES).map(task));
            path_start += path.nodes.len();
        }
        tasks.sort_by_key(|&[first, ..]| std::cmp::Reverse(self.host_positions[first as usize / group]));
        self.task_count = tasks.len();
        self.tasks.upload(&tasks)?;
        self.positions.upload(&self.host_positions)
    }

    /// Runs a kernel that has a block for each of `rows`, and that goes along a row of `width`.
    ///
    /// # Safety
    /// As for [`Program::launch`].
    unsafe fn along_rows(
        &mut self,
        kernel: &'static str,
        rows: usize,
        width: usize,
        arguments: Vec<Argument>,
    ) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { self.program.launch(kernel, (rows, 1), (width / 16).next_multiple_of(32).clamp(64, 256), arguments) }
    }

    fn norm(&self, norm: impl Into<Option<NormId>>) -> Argument {
        DeviceNorm::argument(norm.into().map(|norm| &self.norms[norm.0]))
    }

    fn norm_stream(&mut self, norm: NormId) -> Result<()> {
        let hidden = self.geometry.hidden;
        // SAFETY: the module's contract.
        unsafe {
            self.along_rows(
                "norm_rows",
                self.rows(),
                hidden,
                arguments![&self.stream, hidden, self.norm(norm), &self.normed],
            )
        }
    }

    /// The product of every row of `input` and all of a matrix, into `sums` as f32.
    fn product(&self, input: &Buffer, matrix: MatrixId) -> Product {
        let Matrix { ref values, outputs, depth, .. } = self.matrices[matrix.0];
        let (input, weight, output) = (input.at(0), values.at(0), self.sums.at(0));
        Product {
            input,
            weight,
            output,
            rows: self.rows(),
            depth,
            columns: outputs,
            output_type: Precision::F32,
            accumulate: false,
        }
    }
}

impl Backend for Gpu {
    fn batch_nodes(&self) -> usize {
        let per_node: usize = self.node_bytes().iter().sum();
        let held = self.stream.bytes / (4 * self.geometry.hidden);
        // Half of what is free is left for a row that is longer than a batch, and for logits.
        (held + self.context.free_memory().unwrap_or(0) / 2 / per_node).clamp(256, 16_384)
    }

    fn load_matrix(&mut self, weights: Weights<'_>) -> Result<MatrixId> {
        self.matrices.push(Matrix::load(&self.context, weights, self.precision)?);
        Ok(MatrixId(self.matrices.len() - 1))
    }

    fn load_norm(&mut self, norm: Norm) -> Result<NormId> {
        self.norms.push(DeviceNorm::load(&self.context, norm)?);
        Ok(NormId(self.norms.len() - 1))
    }

    fn begin(&mut self, trie: &Trie, embeddings: &[f32], rotations: &[f32]) -> Result<()> {
        let (nodes, node_bytes) = (trie.tokens.len(), self.node_bytes());
        let Self { stream, spare, normed, sums, queries, keys_and_values, mixed, expanded, .. } = self;
        for (buffer, bytes) in
            [stream, spare, normed, sums, queries, keys_and_values, mixed, expanded].into_iter().zip(node_bytes)
        {
            buffer.reserve(nodes * bytes)?;
        }
        self.paths.clone_from(&trie.paths);
        self.host_positions.clone_from(&trie.positions);
        self.stream.write(0, embeddings)?;
        self.rotations.upload(rotations)?;
        self.path_nodes.upload(&Vec::from_iter(trie.paths.iter().flat_map(|path| &path.nodes).copied()))?;
        self.plan(&Vec::from_iter(0..nodes as u32))
    }

    fn keep(&mut self, nodes: &[u32]) -> Result<()> {
        let hidden = self.geometry.hidden;
        self.host_positions = nodes.iter().map(|&node| self.host_positions[node as usize]).collect();
        self.listed.upload(nodes)?;
        // SAFETY: the module's contract, and the indexing above has shown each node to be a row.
        unsafe {
            self.along_rows(
                "gather_rows",
                nodes.len(),
                hidden,
                arguments![&self.stream, hidden, &self.listed, &self.spare],
            )?
        };
        std::mem::swap(&mut self.stream, &mut self.spare);
        self.plan(nodes)
    }

    fn project(&mut self, norm: NormId, matrix: MatrixId, steps: HeadSteps, part: Projected) -> Result<()> {
        let Geometry { hidden, heads, kv_heads, head_dim, rotary_dim, .. } = self.geometry;
        let (first, count) = match part {
            Projected::All => (0, heads + 2 * kv_heads),
            Projected::KeysAndValues => (heads, 2 * kv_heads),
            Projected::Queries => (0, heads),
        };
        self.norm_stream(norm)?;
        let (Matrix { values, bias, .. }, rows) = (&self.matrices[matrix.0], self.rows());
        let weight = values.at(first * head_dim * hidden * bytes_of(self.precision));
        let sizes =
            arguments![rows, first, count, heads, kv_heads, head_dim, rotary_dim, steps.clip.unwrap_or(f32::INFINITY)];
        let inputs = arguments![
            &self.sums,
            bias,
            self.norm(steps.query_norm),
            self.norm(steps.key_norm),
            &self.positions,
            &self.rotations
        ];
        let all = [sizes, inputs, arguments![&self.queries, &self.keys_and_values]].into_iter().flatten().collect();
        // SAFETY: the module's contract. The heads from `first` on are a run of the matrix's rows.
        unsafe {
            self.blas.multiply(Product { weight, columns: count * head_dim, ..self.product(&self.normed, matrix) })?;
            self.program.launch("split_heads", ((rows * count).div_ceil(THREADS / 32), 1), THREADS, all)
        }
    }

    fn attend(&mut self, Attention { scale, soft_cap, window }: Attention) -> Result<()> {
        let Geometry { heads, kv_heads, head_dim, .. } = self.geometry;
        let window = window.unwrap_or(usize::MAX).min(i32::MAX as usize);
        let buffers = arguments![
            &self.tasks,
            &self.positions,
            &self.path_nodes,
            &self.queries,
            &self.keys_and_values,
            &self.mixed
        ];
        let all = [buffers, arguments![heads, kv_heads, head_dim, scale, soft_cap.unwrap_or(0.0), window]]
            .into_iter()
            .flatten()
            .collect();
        // SAFETY: the module's contract. `plan` has cut the rows into these tasks.
        unsafe { self.program.launch("attend", (self.task_count, kv_heads), THREADS, all) }
    }

    fn expand(&mut self, norm: NormId, matrix: MatrixId, activation: Activation) -> Result<()> {
        self.norm_stream(norm)?;
        let (Matrix { bias, is_gated, .. }, width) = (&self.matrices[matrix.0], self.geometry.intermediate);
        let kind: usize = match activation {
            Activation::Silu => 0,
            Activation::Gelu => 1,
            Activation::GeluTanh => 2,
        };
        let all = arguments![&self.sums, width, usize::from(*is_gated), bias, kind, &self.expanded];
        // SAFETY: the module's contract.
        unsafe {
            self.blas.multiply(Product { output_type: self.precision, ..self.product(&self.normed, matrix) })?;
            self.along_rows("activate", self.rows(), width, all)
        }
    }

    fn merge(&mut self, branch: Branch, matrix: MatrixId, norm: Option<NormId>) -> Result<()> {
        let (input, hidden) =
            (if branch == Branch::Attention { &self.mixed } else { &self.expanded }, self.geometry.hidden);
        let (output, bias) = (if norm.is_some() { &self.spare } else { &self.stream }, &self.matrices[matrix.0].bias);
        let biased = (bias.bytes > 0).then(|| arguments![output, hidden, bias]);
        // SAFETY: the module's contract.
        unsafe {
            self.blas.multiply(Product {
                output: output.at(0),
                accumulate: norm.is_none(),
                ..self.product(input, matrix)
            })?;
            biased.map_or(Ok(()), |all| self.along_rows("add_bias", self.rows(), hidden, all))?;
            let normed = norm.map(|norm| arguments![&self.spare, hidden, self.norm(norm), &self.stream]);
            normed.map_or(Ok(()), |all| self.along_rows("add_normed_rows", self.rows(), hidden, all))
        }
    }

    fn sums(&mut self, norm: NormId, lists: &[Vec<u32>]) -> Result<Vec<Vec<f64>>> {
        let (hidden, rows) = (self.geometry.hidden, lists.concat());
        assert!(rows.iter().all(|&row| (row as usize) < self.rows()));
        let starts =
            lists.iter().scan(lists.len() + 1, |end, list| Some(std::mem::replace(end, *end + list.len()) as u32));
        self.listed.upload(&Vec::from_iter(starts.chain([(lists.len() + 1 + rows.len()) as u32]).chain(rows)))?;
        self.read_out.reserve(8 * lists.len() * hidden)?;
        // SAFETY: the module's contract, and every listed row is one of the stream's.
        unsafe {
            self.along_rows(
                "norm_rows_wide",
                self.rows(),
                hidden,
                arguments![&self.stream, hidden, self.norm(norm), &self.spare],
            )?;
            let all = arguments![&self.spare, hidden, &self.listed, &self.read_out];
            self.program.launch("sum_rows", (lists.len(), hidden.div_ceil(THREADS)), THREADS, all)?;
        }
        Ok(self.read_out.download(lists.len() * hidden)?.chunks(hidden).map(Vec::from).collect())
    }

    fn log_probs(&mut self, norm: NormId, head: MatrixId, cap: Option<f32>, picks: &[(u32, u32)]) -> Result<Vec<f64>> {
        let (vocabulary, hidden, all_rows) = (self.matrices[head.0].outputs, self.geometry.hidden, self.rows());
        assert!(
            picks.is_sorted()
                && picks.iter().all(|&(row, token)| (row as usize) < all_rows && (token as usize) < vocabulary)
        );
        self.listed.upload(&Vec::from_iter(picks.iter().map(|&(row, token)| [row, token])))?;
        self.read_out.reserve(8 * picks.len())?;
        self.sums.reserve(4 * LOGIT_ROWS.min(all_rows) * vocabulary)?;
        self.norm_stream(norm)?;
        for first_row in (0..all_rows).step_by(LOGIT_ROWS) {
            let rows = LOGIT_ROWS.min(all_rows - first_row);
            let [first, end] =
                [first_row, first_row + rows].map(|row| picks.partition_point(|pick| (pick.0 as usize) < row));
            let input = self.normed.at(first_row * hidden * bytes_of(self.precision));
            let (listed, out) = (Argument(self.listed.at(8 * first)), Argument(self.read_out.at(8 * first)));
            let all = arguments![&self.sums, vocabulary, first_row, cap.unwrap_or(0.0), listed, out];
            if first < end {
                // SAFETY: `sums` has room for these rows' logits, and the picks from `first` to `end` lie within them.
                unsafe {
                    self.blas.multiply(Product { input, rows, ..self.product(&self.normed, head) })?;
                    self.along_rows("log_probs", end - first, vocabulary, all)?;
                }
            }
        }
        self.read_out.download(picks.len())
    }
}
