//! Attention over a trie, and the products that its distance terms are made of.

use tokenmill_kernels::{Attention, HeadsShape, Result, ScoreTerms, check};

use crate::Cuda;
use crate::blas::{Element, Product, ProductShape};
use crate::device::{THREADS, WARP};
use crate::memory::{Heads, Tensor, blocks_per_task, padded_head};
use crate::nodes::UploadedNodes;
use crate::program::arguments;

pub(crate) fn run(
    device: &mut Cuda,
    nodes: &UploadedNodes,
    [queries, keys, values]: [&Heads; 3],
    terms: ScoreTerms<'_, Cuda>,
    attention: Attention,
) -> Result<Tensor> {
    let output = device.memory.tensor(check::attention(device, nodes, [queries, keys, values], &terms, attention)?)?;
    let shape @ HeadsShape { heads, kv_heads, head_dim, .. } = *queries.as_ref();
    let (tasks, task_count) = nodes.tasks(&device.memory, shape.group())?;
    let relative = terms.relative.as_ref();
    let distances = relative.map(|relative| device.memory.upload(relative.bucket_of_distance)).transpose()?;
    let key_count = keys.as_ref().rows * kv_heads;
    let [queries, keys, values] = [queries, keys, values].map(|heads| heads.buffer.at(0));
    let arguments = arguments![
        tasks,
        nodes.positions.at(0),
        nodes.path_nodes.at(0),
        queries,
        keys,
        values,
        &output,
        heads,
        kv_heads,
        head_dim,
        attention.scale,
        attention.soft_cap.unwrap_or(0.0),
        attention.window.unwrap_or(usize::MAX).min(i32::MAX as usize),
        attention.is_causal,
        terms.sinks.map(|sinks| sinks.row(0)),
        relative.and_then(|relative| relative.of_queries).map(|products| products.row(0)),
        relative.and_then(|relative| relative.of_keys).map(|products| products.row(0)),
        distances.as_ref().map(|buckets| buckets.at((nodes.as_ref().trie().depth() - 1) * size_of::<u32>())),
        relative.map_or(0, |relative| relative.buckets)
    ];
    let task_blocks = task_count * blocks_per_task(head_dim, device.precision);
    let kernels = device.head_kernels(head_dim)?;
    // SAFETY: the arguments have passed their check, so the keys have a row for each node of the tasks' trie.
    unsafe {
        let blocks = [key_count.div_ceil(THREADS / WARP), 1];
        kernels.launch("move_faults_to_keys", blocks, THREADS, arguments![key_count, keys, values])?;
        kernels.launch("attend", [task_blocks, kv_heads], THREADS, arguments)?;
    }
    Ok(output)
}

pub(crate) fn head_products(device: &mut Cuda, heads: &Heads, table: &Heads) -> Result<Tensor> {
    let output = device.memory.tensor(check::head_products(device, heads, table)?)?;
    let HeadsShape { rows, heads: side_by_side, head_dim, precision, .. } = *heads.as_ref();
    let depth = padded_head(head_dim);
    let columns = table.as_ref().rows;
    let shape =
        ProductShape { rows, depth, columns, input_type: precision.into(), output_type: Element::F32, side_by_side };
    for head in 0..side_by_side {
        let [input, weight] = [heads, table].map(|heads| heads.buffer.at(head * depth * precision.bytes()));
        let output = output.buffer.at(head * columns * size_of::<f32>());
        // SAFETY: the arguments have passed their check, so all three have these heads side by side. Padding is zeros.
        unsafe { device.blas.multiply(Product { input, weight, output, shape, scale: 1.0, accumulate: false })? };
    }
    Ok(output)
}
