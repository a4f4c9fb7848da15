//! Attention over a trie, by Hopper's kernel where that applies and else by the one for every card.

use tokenmill_kernels::{Attention, HeadsShape, Precision, Result, ScoreTerms, TensorShape, check};

use crate::Cuda;
use crate::blas::{Element, Product, ProductShape};
use crate::device::{RUN, THREADS, WARP};
use crate::memory::{Heads, Tensor, blocks_per_task, padded_head};
use crate::nodes::UploadedNodes;
use crate::program::{Kernels, arguments};
use crate::tasks::Deal;

/// The queries of a task and the keys of a tile, as hopper/attention.cu has them.
const HOPPER_TASK_QUERIES: usize = 128;

fn hopper_tile_keys(head_dim: usize) -> usize {
    if head_dim > 128 { 64 } else { 128 }
}

pub(crate) fn run(
    device: &mut Cuda,
    nodes: &UploadedNodes,
    heads: [&Heads; 3],
    terms: ScoreTerms<'_, Cuda>,
    attention: Attention,
) -> Result<Tensor> {
    let output = device.memory.tensor(check::attention(device, nodes, heads, &terms, attention)?)?;
    let checked = Checked { nodes, heads, terms, attention, output };
    let may_be_hopper = device.gpu.has_hopper_kernels(device.precision) && checked.terms.relative.is_none();
    match Kernels::hopper_attention(heads[0].as_ref().head_dim) {
        Some(kernels) if may_be_hopper => checked.on_hopper(device, kernels)?,
        _ => checked.on_any_card(device)?,
    }
    Ok(checked.output)
}

/// The dot product of each head with the same head of each of the table's rows: `[rows, heads * table rows]`, in f32.
///
/// # Safety
/// Both have the same heads, and differ at most in their rows.
unsafe fn head_products(device: &mut Cuda, heads: &Heads, table: &Heads) -> Result<Tensor> {
    let HeadsShape { rows, heads: side_by_side, head_dim, precision, .. } = *heads.as_ref();
    let depth = padded_head(head_dim);
    let columns = table.as_ref().rows;
    let output =
        device.memory.tensor(TensorShape { rows, width: side_by_side * columns, precision: Precision::F32 })?;
    let shape =
        ProductShape { rows, depth, columns, input_type: precision.into(), output_type: Element::F32, side_by_side };
    for head in 0..side_by_side {
        let [input, weight] = [heads, table].map(|heads| heads.buffer.at(head * depth * precision.bytes()));
        let output = output.buffer.at(head * columns * size_of::<f32>());
        // SAFETY: by the caller's contract, all three have these heads side by side. Padding is zeros.
        unsafe { device.blas.multiply(Product { input, weight, output, shape, scale: 1.0, accumulate: false })? };
    }
    Ok(output)
}

/// Arguments that have passed their check. So the keys have a row for each node of the trie, whose tasks cover the queries.
struct Checked<'a> {
    nodes: &'a UploadedNodes,
    /// The queries, the keys and the values.
    heads: [&'a Heads; 3],
    terms: ScoreTerms<'a, Cuda>,
    attention: Attention,
    output: Tensor,
}

impl Checked<'_> {
    /// The kernels add it to a position.
    fn window(&self) -> usize {
        self.attention.window.unwrap_or(usize::MAX).min(i32::MAX as usize)
    }

    fn on_any_card(&self, device: &mut Cuda) -> Result<()> {
        let Self { nodes, terms, attention, output, .. } = self;
        let shape @ HeadsShape { heads, kv_heads, head_dim, .. } = *self.heads[0].as_ref();
        let (tasks, task_count) = nodes.tasks(&device.memory, shape.group())?;
        let relative = terms.relative.as_ref();
        let distances = relative.map(|relative| device.memory.upload(relative.bucket_of_distance)).transpose()?;
        let key_table = relative.and_then(|relative| relative.keys);
        let query_table = relative.and_then(|relative| relative.queries);
        // SAFETY: the type's contract, by which each table has the heads of the queries and of the keys.
        let mut products = |heads, table| unsafe { head_products(device, heads, table) };
        let of_queries = key_table.map(|table| products(self.heads[0], table)).transpose()?;
        let of_keys = query_table.map(|table| products(self.heads[1], table)).transpose()?;
        let key_count = self.heads[1].as_ref().rows * kv_heads;
        let [queries, keys, values] = self.heads.map(|heads| heads.buffer.at(0));
        let arguments = arguments![
            tasks,
            nodes.positions.at(0),
            nodes.path_nodes.at(0),
            queries,
            keys,
            values,
            output,
            heads,
            kv_heads,
            head_dim,
            attention.scale,
            attention.soft_cap.unwrap_or(0.0),
            self.window(),
            attention.is_causal,
            terms.sinks.map(|sinks| sinks.row(0)),
            of_queries.as_ref().map(|products| products.row(0)),
            of_keys.as_ref().map(|products| products.row(0)),
            distances.as_ref().map(|buckets| buckets.at((nodes.as_ref().trie().depth() - 1) * size_of::<u32>())),
            key_table.or(query_table).map_or(0, |table| table.as_ref().rows)
        ];
        let task_blocks = task_count * blocks_per_task(head_dim, device.precision);
        let kernels = device.head_kernels(head_dim)?;
        // SAFETY: the type's contract.
        unsafe {
            let blocks = [key_count.div_ceil(THREADS / WARP), 1];
            kernels.launch("move_faults_to_keys", blocks, THREADS, arguments![key_count, keys, values])?;
            kernels.launch("attend", [task_blocks, kv_heads], THREADS, arguments)
        }
    }

    fn on_hopper(&self, device: &mut Cuda, kernels: Kernels) -> Result<()> {
        let Self { nodes, terms, attention, output, .. } = self;
        let shape @ HeadsShape { heads, kv_heads, head_dim, .. } = *self.heads[0].as_ref();
        let key_shape = *self.heads[1].as_ref();
        let [queries, keys, values] = self.heads.map(|heads| heads.buffer.at(0));
        let key_panels = device.memory.heads(key_shape)?;
        let value_panels = device.memory.heads(key_shape)?;
        let [key_panels, value_panels] = [&key_panels, &value_panels].map(|panels| panels.buffer.at(0));
        let node_positions = nodes.node_positions.at(0);
        let lay_out = arguments![keys, values, key_shape.rows, kv_heads, node_positions, key_panels, value_panels];
        let lay_out_blocks = (key_shape.rows * kv_heads * head_dim).div_ceil(THREADS * RUN);

        let deal = Deal {
            group: shape.group(),
            kv_heads,
            task_queries: HOPPER_TASK_QUERIES,
            tile_keys: hopper_tile_keys(head_dim),
            attention: *attention,
            most_blocks: device.gpu.multiprocessors,
        };
        let schedule = nodes.schedule(&device.memory, deal)?;
        let arguments = arguments![
            schedule.items.at(0),
            schedule.starts.at(0),
            nodes.positions.at(0),
            nodes.path_nodes.at(0),
            queries,
            key_panels,
            value_panels,
            key_shape.rows,
            output,
            heads,
            kv_heads,
            attention.scale,
            attention.soft_cap.unwrap_or(0.0),
            self.window(),
            attention.is_causal,
            terms.sinks.map(|sinks| sinks.row(0))
        ];
        let kernels = device.program(kernels)?;
        // SAFETY: the type's contract. The panels are as large as the keys, and such heads have no padding.
        unsafe {
            kernels.launch("lay_out_keys", [lay_out_blocks, 1], THREADS, lay_out)?;
            kernels.launch_on_hopper("attend_on_hopper", schedule.blocks, arguments)
        }
    }
}
