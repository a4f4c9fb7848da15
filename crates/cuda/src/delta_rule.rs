//! The gated delta rule: its parameters, and the walks that delta_rule.cu follows.

use tokenmill_kernels::{
    Activation, DeltaInputs, DeltaRule, DeltaShape, Precision, Result, Segment, Trie, Walk, check,
};

use crate::Cuda;
use crate::device::THREADS;
use crate::driver::Buffer;
use crate::memory::Tensor;
use crate::nodes::UploadedNodes;
use crate::program::{Kernels, arguments};
use crate::weights::UploadedNorm;

/// As delta_inputs.cu and delta_rule.cu have them.
const NO_NODE: u32 = u32::MAX;
const NODES_PER_BLOCK: usize = 16;
const GATE_BYTES: usize = 8;
const CHUNK: usize = 16;
const CHUNKS_PER_BLOCK: usize = 4;
const COLUMNS: usize = 64;
const NO_SLOT: u32 = u32::MAX;
const ZEROS: u32 = u32::MAX - 1;
const SOLUTION_BYTES: usize = 2 * CHUNK * CHUNK * 2 + 3 * CHUNK * size_of::<f32>();
/// As `norm_heads` has them.
const HEADS_PER_BLOCK: usize = 8;

/// With 16 heads or more, these fill every GPU several times over.
const MOST_WALKS: usize = 64;

pub struct UploadedDeltaRule {
    shape: DeltaShape,
    activation: Activation,
    /// `[taps, channels]`, with the latest position's first.
    convolution: Buffer,
    /// The decay rates, and then the time steps' biases.
    rates: Buffer,
    norm: UploadedNorm,
}

impl AsRef<DeltaShape> for UploadedDeltaRule {
    fn as_ref(&self) -> &DeltaShape {
        &self.shape
    }
}

/// The sizes of a key and of a value that the kernels are compiled for.
pub(crate) fn padded_sizes(shape: DeltaShape) -> [usize; 2] {
    [shape.key_dim.next_multiple_of(32), shape.value_dim.next_multiple_of(COLUMNS)]
}

pub(crate) fn load(device: &mut Cuda, rule: &DeltaRule) -> Result<UploadedDeltaRule> {
    let shape = check::load_delta_rule(rule)?;
    device.program(Kernels::delta_rule(shape)?)?;
    let of_tap = |tap| rule.convolution.iter().skip(tap).step_by(shape.taps).copied();
    Ok(UploadedDeltaRule {
        shape,
        activation: rule.activation,
        convolution: device.memory.constant(&Vec::from_iter((0..shape.taps).rev().flat_map(of_tap)))?,
        rates: device.memory.constant(&[&rule.decay_rates[..], &rule.time_step_bias].concat())?,
        norm: UploadedNorm::load(&device.memory, &rule.norm)?,
    })
}

pub(crate) fn run(
    device: &mut Cuda,
    nodes: &UploadedNodes,
    inputs: DeltaInputs<'_, Cuda>,
    rule: &UploadedDeltaRule,
) -> Result<Tensor> {
    let shape = check::delta_rule(nodes, &inputs, rule)?;
    let DeltaShape { key_heads, value_heads, key_dim, value_dim, taps } = rule.shape;
    let [padded_key, padded_value] = padded_sizes(rule.shape);
    let kernels = Kernels::delta_rule(rule.shape)?;
    let trie = nodes.as_ref().trie();

    let all_heads = 2 * key_heads + value_heads;
    let prepared_width = 2 * key_heads * padded_key + value_heads * padded_value;
    let prepared_values = device.memory.take(&[shape.rows, prepared_width, device.precision.bytes()])?;
    let gates = device.memory.take(&[shape.rows, all_heads, GATE_BYTES])?;
    let pointer = |buffer: &Buffer| device.gpu.context.pointer(buffer.at(0));
    let head_counts = bytemuck::cast([key_heads as u32, value_heads as u32]);
    let prepared = &[pointer(&prepared_values)?, pointer(&gates)?, head_counts][..];
    let parents = device.memory.upload(&parents(trie))?;
    let arguments = arguments![
        parents.at(0),
        shape.rows,
        inputs.queries,
        inputs.keys,
        inputs.values,
        inputs.betas,
        inputs.time_steps,
        rule.convolution.at(0),
        taps,
        rule.activation,
        rule.rates.at(0),
        key_dim,
        value_dim,
        DeltaRule::LENGTH_EPSILON,
        prepared
    ];
    let blocks = [shape.rows.div_ceil(NODES_PER_BLOCK), all_heads];
    // SAFETY: the arguments have passed their check, and both outputs have each head of each node.
    unsafe { device.program(kernels)?.launch("prepare_delta_inputs", blocks, THREADS, arguments)? };

    let plan = Plan::new(trie);
    let walks = device.memory.upload(&plan.first_chunks)?;
    let chunks = device.memory.upload(&plan.chunks)?;
    let mut solutions = None;
    if device.precision == Precision::Bf16 {
        let solutions = solutions.insert(device.memory.take(&[plan.chunks.len(), value_heads, SOLUTION_BYTES])?);
        let arguments = arguments![chunks.at(0), plan.chunks.len(), prepared, solutions.at(0)];
        let blocks = [plan.chunks.len().div_ceil(CHUNKS_PER_BLOCK), value_heads];
        // SAFETY: the chunks are of the inputs' trie, and there is a solution for each head of each.
        unsafe { device.program(kernels)?.launch("solve_chunks", blocks, THREADS, arguments)? };
    }

    let saved = device.memory.take(&[plan.slots.max(1), value_heads, padded_value, padded_key, size_of::<f32>()])?;
    let unnormed = device.memory.tensor(shape)?;
    let output = device.memory.tensor(shape)?;
    let threads = if solutions.is_some() { THREADS } else { COLUMNS };
    let solved = solutions.as_ref().map(|solutions| solutions.at(0));
    let arguments = arguments![walks.at(0), chunks.at(0), prepared, solved, saved.at(0), value_dim, &unnormed];
    let blocks = [(plan.first_chunks.len() - 1) * padded_value / COLUMNS, value_heads];
    let head_count = shape.rows * value_heads;
    // SAFETY: the plan is of the inputs' trie, `saved` has each of its slots, and the norm is as wide as a head.
    unsafe {
        device.program(kernels)?.launch("delta_rule", blocks, threads, arguments)?;
        let arguments = arguments![&unnormed, head_count, value_dim, rule.norm.address(), &output];
        device.program(Kernels::Rows)?.launch(
            "norm_heads",
            [head_count.div_ceil(HEADS_PER_BLOCK), 1],
            THREADS,
            arguments,
        )?;
    }
    Ok(output)
}

fn parents(trie: &Trie) -> Vec<u32> {
    let mut parents = Vec::new();
    for path in trie.paths() {
        if path.shared() == 0 {
            parents.push(NO_NODE);
        }
        parents.extend(&path.nodes()[path.shared().saturating_sub(1)..path.nodes().len() - 1]);
    }
    parents
}

/// All walks in one table, with their slots numbered through.
struct Plan {
    /// Where each walk starts, and where the last one ends.
    first_chunks: Vec<u32>,
    /// Each is delta_rule.cu's `struct Chunk`.
    chunks: Vec<[u32; CHUNK + 4]>,
    slots: usize,
}

impl Plan {
    fn new(trie: &Trie) -> Self {
        let mut plan = Self { first_chunks: vec![0], chunks: Vec::new(), slots: 0 };
        for walk in Walk::plan(trie, CHUNK, MOST_WALKS) {
            for segment in walk.segments {
                plan.add(trie, segment);
            }
            plan.first_chunks.push(plan.chunks.len() as u32);
            plan.slots += walk.slots;
        }
        plan
    }

    fn add(&mut self, trie: &Trie, Segment { path, positions, load, save }: Segment) {
        let path = &trie.paths()[path];
        let [load, save] = [load, save].map(|slot| slot.map_or(NO_SLOT, |slot| (self.slots + slot) as u32));
        for start in positions.clone().step_by(CHUNK) {
            let end = positions.end.min(start + CHUNK);
            let load = match start {
                0 => ZEROS,
                _ if start == positions.start => load,
                _ => NO_SLOT,
            };
            let save = if end == positions.end { save } else { NO_SLOT };
            let mut chunk: [u32; CHUNK + 4] = std::array::from_fn(|index| path.nodes()[(start + index).min(end - 1)]);
            chunk[CHUNK..].copy_from_slice(&[
                (end - start) as u32,
                path.shared().saturating_sub(start) as u32,
                load,
                save,
            ]);
            self.chunks.push(chunk);
        }
    }
}
