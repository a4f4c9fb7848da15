//! What fits a device: which weights it holds, and how large its batches are.

use std::collections::HashSet;

use bytesize::ByteSize;
use tokenmill_kernels::{BatchLimits, Device, Float, Precision};

use crate::spec::{FeedForward, KeySource, LayerSpec, LinearSpec, Mixer, ModelSpec};
use crate::{Checkpoint, Error, Placement, Result};

const F32: usize = size_of::<f32>();
/// A batch should give each expert about this many rows, or its products wait for their weights.
const EXPERT_ROWS: usize = 256;
/// How far a sweep may outgrow its target where that spares another, which would load each streamed layer again.
const LONE_SWEEP_GROWTH: f64 = 1.25;

/// How many times its target a part may grow to share a prefix: always, and where memory is to spare.
pub(crate) const LEAST_GROWTH: usize = 4;
const MOST_GROWTH: usize = 16;

/// The weights that stay on a device. The rest are streamed: loaded for each sweep, one layer at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Residency {
    /// From the first on.
    pub layers: usize,
    pub lm_head: bool,
    pub embedding: bool,
    pub is_streaming: bool,
    /// The layers and the LM head are streamed for this many sweeps, and held only if there are more.
    pub after_sweeps: usize,
}

impl Residency {
    pub const NOTHING: Self = Self { layers: 0, lm_head: false, embedding: false, is_streaming: true, after_sweeps: 0 };
}

/// The bytes that a device needs for a job's weights, and those that it has.
pub(crate) struct WeightBudget {
    layers: Vec<u64>,
    /// 0 if the job does not use it.
    lm_head: u64,
    /// 0 if the device leaves it in its file anyway.
    embedding: u64,
    cap: Option<u64>,
    /// Before any weights were loaded.
    free: u64,
}

impl WeightBudget {
    pub fn new(checkpoint: &Checkpoint, placement: &Placement, with_lm_head: bool, free: u64) -> Result<Self> {
        let held_as = |spec: &LinearSpec| {
            // The CPU keeps bf16 weights as they are, and widens them in its registers.
            let is_bf16 = checkpoint.weights.float(&spec.weight_name()) == Some(Float::Bf16);
            if placement.gpus.is_empty() && is_bf16 { Precision::Bf16 } else { placement.precision }
        };
        let matrices = || checkpoint.layer_matrices().map(|(_, spec)| spec);
        let changed: HashSet<_> = matrices().filter(|spec| checkpoint.weights.is_changed(spec)).map(join_key).collect();
        let bytes = |spec: &LinearSpec| {
            let values = spec.weight_shape().iter().fold(1, |values, &size| values * size as u64);
            if checkpoint.weights.is_changed(spec) || changed.contains(&join_key(spec)) {
                return values * placement.precision.bytes() as u64;
            }
            checkpoint.weights.narrow_bytes(spec).unwrap_or(values * held_as(spec).bytes() as u64)
        };
        let mut layers = vec![0; checkpoint.spec().layer_count()];
        for (layer, spec) in checkpoint.layer_matrices() {
            let values: usize = spec.weight_shape().iter().product();
            layers[layer] += if placement.has_fp8_products { bytes(spec).min(values as u64) } else { bytes(spec) };
        }
        let lm_head = if with_lm_head { bytes(&checkpoint.lm_head()?) } else { 0 };
        let table = &checkpoint.spec().embedding;
        let table_bytes = table.rows * table.width * if checkpoint.is_bf16() { 2 } else { F32 };
        let embedding = if placement.gpus.is_empty() { 0 } else { table_bytes as u64 };
        let budget = Self { layers, lm_head, embedding, cap: placement.weight_memory, free };
        if budget.largest() <= free {
            return Ok(budget);
        }
        let remedy = if placement.precision == Precision::Bf16 || placement.gpus.is_empty() && checkpoint.is_bf16() {
            "Use a `--device` with more, or a smaller model"
        } else {
            "`--dtype bf16` halves that"
        };
        let precision = placement.dtype().to_string();
        let place = placement.memory_name();
        Err(Error::Memory { model: checkpoint.name().into(), precision, needed: budget.largest(), free, place, remedy })
    }

    /// The most that is streamed at once.
    fn largest(&self) -> u64 {
        self.layers.iter().copied().fold(self.lm_head, u64::max)
    }

    pub fn residency(&self) -> Residency {
        let cap = self.cap.unwrap_or(u64::MAX);
        // An eighth of the memory is left for the batches, and half of it for the larger ones of streaming.
        if let Some(spare) = cap.min(self.free / 8 * 7).checked_sub(self.layers.iter().sum::<u64>() + self.lm_head) {
            return Residency {
                layers: self.layers.len(),
                lm_head: self.lm_head > 0,
                embedding: self.embedding <= spare,
                is_streaming: false,
                after_sweeps: 0,
            };
        }
        let mut room = cap.min(self.free / 2).saturating_sub(self.largest());
        let mut layers = 0;
        while let Some(left) = self.layers.get(layers).and_then(|&bytes| room.checked_sub(bytes)) {
            room = left;
            layers += 1;
        }
        Residency { layers, ..Residency::NOTHING }
    }

    /// Leaves out the layers that a job never reaches.
    pub fn stop_after(&mut self, layers: usize) {
        self.layers.truncate(layers);
    }

    /// What the summary says of streaming.
    pub fn note(&self) -> Option<String> {
        let residency = self.residency();
        if !residency.is_streaming {
            return None;
        }
        let total = ByteSize(self.layers.iter().sum::<u64>() + self.lm_head);
        let count = self.layers.len();
        let mut note = format!(
            "the weights take {total}, so {} of {count} layers were read again for each batch",
            count - residency.layers
        );
        if self.cap.is_some_and(|cap| cap < self.largest()) {
            note +=
                &format!(". One at a time still takes {}, which is over `--weight-memory`", ByteSize(self.largest()));
        }
        Some(note)
    }
}

/// The matrices of one module that have one input may be joined, as gate and up are. They are then held in one type.
fn join_key(spec: &LinearSpec) -> (&str, usize) {
    (spec.name.rsplit_once('.').map_or("", |(module, _)| module), spec.inputs)
}

pub(crate) fn batch_limits(device: &impl Device, spec: &ModelSpec) -> BatchLimits {
    let value_bytes = device.precision().bytes();
    let carried_bytes = carried_node_bytes(spec, value_bytes);
    let node_bytes = node_bytes(spec, value_bytes);
    let limits = device.batch_limits(spec.hidden, node_bytes);
    let for_experts = spec.mixtures().map(|experts| EXPERT_ROWS * experts.count / experts.routing.top_k).max();
    let target_nodes = limits.target_nodes.max(for_experts.unwrap_or(0)).min(limits.most_nodes);
    // Streaming also reads the experts that a row does not use. It may fill half of the room with waiting parts.
    let sparsity = spec.mixtures().map(|experts| experts.count / experts.routing.top_k).max().unwrap_or(1);
    let room = limits.most_nodes.saturating_mul(node_bytes) / 2 / carried_bytes;
    let largest_target = (room as f64 / LONE_SWEEP_GROWTH) as usize;
    let streaming_nodes = (limits.streaming_nodes * sparsity.div_ceil(4)).min(largest_target).max(target_nodes);
    BatchLimits { target_nodes, most_nodes: limits.most_nodes, streaming_nodes }
}

/// The most nodes that a batch may have and still be one sweep.
pub(crate) fn lone_sweep_nodes(sweep_nodes: usize) -> usize {
    (sweep_nodes as f64 * LONE_SWEEP_GROWTH) as usize
}

/// [`crate::PartLimits::grown_nodes`] for the CPU, whose target is small beside a long prompt.
pub(crate) fn grown_nodes(spec: &ModelSpec, precision: Precision, target_nodes: usize, free: u64) -> usize {
    // Other shards on this machine see the same memory.
    let room = free / 2 / node_bytes(spec, precision.bytes()) as u64;
    room.clamp((LEAST_GROWTH * target_nodes) as u64, (MOST_GROWTH * target_nodes) as u64) as usize
}

/// An upper bound on the memory that each node takes.
fn node_bytes(spec: &ModelSpec, value_bytes: usize) -> usize {
    let within_layers = spec.layers.iter().map(|layer| layer_node_bytes(spec, layer, value_bytes));
    carried_node_bytes(spec, value_bytes) + within_layers.max().unwrap_or(0)
}

/// The memory that each node takes between layers.
fn carried_node_bytes(spec: &ModelSpec, value_bytes: usize) -> usize {
    let keeping = spec.attentions().filter(|attention| attention.key_source == KeySource::OwnAndKept);
    let kept_values: usize = keeping.map(|attention| 2 * attention.kv_heads * attention.head_dim).sum();
    spec.hidden * F32 * (1 + usize::from(spec.layer_embeddings.is_some())) + kept_values * value_bytes
}

/// An upper bound on what it takes besides within a layer, if products take in values of `value_bytes`.
fn layer_node_bytes(spec: &ModelSpec, layer: &LayerSpec, value_bytes: usize) -> usize {
    let mixer = match &layer.mixer.body {
        Mixer::Attention(attention) => {
            let head_values = (attention.heads + 2 * attention.kv_heads) * attention.head_dim;
            let distances = attention.relative.as_ref().map_or(0, |relative| 2 * attention.heads * relative.table.rows);
            head_values * (F32 + value_bytes) + 2 * attention.output.inputs * value_bytes + distances * F32
        }
        Mixer::DeltaNet(delta_net) => {
            delta_net.shape.channels() * (F32 + value_bytes) + 3 * delta_net.shape.value_width() * F32
        }
    };
    let of_branch = |body: &FeedForward| match body {
        FeedForward::Dense(mlp) => 3 * mlp.up.outputs * value_bytes,
        FeedForward::Experts(experts) => {
            experts.routing.top_k * (3 * experts.intermediate * value_bytes + spec.hidden * (F32 + value_bytes))
        }
    };
    let feed_forward: usize = layer.feed_forward.iter().map(|branch| of_branch(&branch.body)).sum();
    spec.hidden * (F32 + value_bytes) + mixer + feed_forward
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_held_and_one_streamed_layer_stay_within_the_cap() {
        let held = |cap, free| {
            let residency = WeightBudget { layers: vec![10; 8], lm_head: 25, embedding: 0, cap, free }.residency();
            (residency.layers, residency.lm_head)
        };
        assert_eq!(held(None, 1000), (8, true));
        assert_eq!(held(Some(105), 1000), (8, true));
        assert_eq!(held(Some(104), 1000), (7, false));
        assert_eq!(held(Some(1), 1000), (0, false));
        assert_eq!(held(None, 100), (2, false));
    }
}
