//! The modules that a spec implies, as transformers names and prints them.

use std::collections::HashSet;

use crate::Result;
use crate::families::Architecture;
use crate::spec::{
    AttentionSpec, DeltaNetSpec, ExpertsSpec, FeedForward, LayerSpec, LinearSpec, Mixer, MlpSpec, NormKind, NormSpec,
    Storage, TableSpec,
};
use crate::weights::WeightSource;

/// A module that has parameters, or a tensor that belongs to no such module.
#[derive(Clone, Debug)]
pub struct Module {
    pub name: String,
    /// The shape of its weight.
    pub shape: Vec<usize>,
    pub has_bias: bool,
    /// What PyTorch prints for it, if it is one of the standard layers.
    pub repr: Option<String>,
    pub(crate) stored: Stored,
}

#[derive(Clone, Debug)]
pub(crate) enum Stored {
    /// With its full name. It may be narrow.
    Linear(LinearSpec),
    /// The names of the weight and of the bias, which has the same shape.
    Plain(Vec<String>),
}

impl Module {
    pub fn parameters(&self) -> u64 {
        let weights: usize = self.shape.iter().product();
        let biases = match &self.stored {
            _ if !self.has_bias => 0,
            Stored::Linear(spec) => spec.bias_shape().iter().product(),
            Stored::Plain(_) => weights,
        };
        (weights + biases) as u64
    }

    /// Checks its tensors, and returns their names.
    pub(crate) fn check(&self, weights: &WeightSource) -> Result<Vec<String>> {
        match &self.stored {
            Stored::Linear(spec) => weights.check_linear(spec),
            Stored::Plain(names) => {
                names.iter().map(|name| weights.check(name, &self.shape).map(|()| name.clone())).collect()
            }
        }
    }

    pub(crate) fn linear(spec: LinearSpec) -> Self {
        let LinearSpec { inputs, has_bias, .. } = spec;
        let outputs = spec.stored_outputs();
        let bias = if has_bias { "True" } else { "False" };
        let repr = match spec.storage {
            Storage::Linear => Some(format!("Linear(in_features={inputs}, out_features={outputs}, bias={bias})")),
            Storage::Conv1d => Some(format!("Conv1D(nf={outputs}, nx={inputs})")),
            Storage::Stacked { .. } => None,
        };
        Self { name: spec.name.clone(), shape: spec.weight_shape(), has_bias, repr, stored: Stored::Linear(spec) }
    }
}

/// The tables, each layer's modules and the final norm.
pub(crate) fn body_modules(architecture: &Architecture, prefix: &str) -> Vec<Module> {
    let spec = &architecture.spec;
    let mut list = List { architecture, prefix: prefix.into(), modules: Vec::new() };
    list.token_table(&spec.embedding);
    if let Some(table) = &spec.positions {
        list.plain_table(table);
    }
    if let Some(table) = &spec.token_types {
        list.plain_table(table);
    }
    list.norms([&spec.embedding_norm]);
    for (index, layer) in spec.layers.iter().enumerate() {
        list.prefix = spec.layer_prefix(prefix, index);
        list.layer(layer);
    }
    list.prefix = prefix.into();
    list.norms([&spec.final_norm]);
    if let Some(relative) = spec.attentions().find_map(|attention| attention.relative.as_ref()) {
        list.plain_table(&relative.table);
        list.norms([&relative.norm]);
    }
    if let Some(embeddings) = &spec.layer_embeddings {
        list.token_table(&embeddings.table);
        list.linear(&embeddings.projection);
        list.norm(&embeddings.norm);
    }
    // Several projections may be slices of one module, and several sublayers may share a norm.
    let mut seen = HashSet::new();
    list.modules.retain(|module| seen.insert(module.name.clone()));
    list.modules
}

struct List<'a> {
    architecture: &'a Architecture,
    prefix: String,
    modules: Vec<Module>,
}

impl List<'_> {
    fn layer(&mut self, layer: &LayerSpec) {
        let lists_norms_first = self.architecture.spec.printing.lists_norms_first;
        if lists_norms_first {
            self.norms_of_layer(layer);
        }
        match &layer.mixer.body {
            Mixer::Attention(attention) => self.attention(attention),
            Mixer::DeltaNet(delta_net) => self.delta_net(delta_net),
        }
        for branch in &layer.feed_forward {
            match &branch.body {
                FeedForward::Dense(mlp) => self.mlp(mlp),
                FeedForward::Experts(experts) => self.experts(experts),
            }
        }
        if !lists_norms_first {
            self.norms_of_layer(layer);
        }
        if let Some(sublayer) = &layer.layer_input {
            self.linear(&sublayer.body.gate);
            self.linear(&sublayer.body.output);
            self.norms([&sublayer.pre_norm, &sublayer.post_norm]);
        }
        if let Some(name) = layer.output_scale {
            self.tensor(name, &[1]);
        }
    }

    fn norms_of_layer(&mut self, layer: &LayerSpec) {
        self.norms([&layer.mixer.pre_norm, &layer.mixer.post_norm, &layer.mixer.sum_norm]);
        self.norms(
            layer.feed_forward.iter().flat_map(|branch| [&branch.pre_norm, &branch.post_norm, &branch.sum_norm]),
        );
        self.norms([&layer.feed_forward_norm]);
    }

    fn attention(&mut self, attention: &AttentionSpec) {
        let projections = attention.projections();
        for linear in projections.iter().map(|(linear, _)| *linear).chain(&attention.output_gate) {
            self.linear(linear);
        }
        for linear in attention.relative.iter().flat_map(|relative| [&relative.key, &relative.query]).flatten() {
            self.linear(linear);
        }
        self.linear(&attention.output);
        self.norms(projections.iter().map(|(_, norm)| *norm));
        if let Some(name) = attention.sinks {
            self.tensor(name, &[attention.heads]);
        }
    }

    fn delta_net(&mut self, delta_net: &DeltaNetSpec) {
        let shape = delta_net.shape;
        self.tensor(delta_net.convolution, &[shape.channels(), 1, shape.taps]);
        self.tensor(delta_net.time_step_bias, &[shape.value_heads]);
        self.tensor(delta_net.log_decay_rates, &[shape.value_heads]);
        self.norm(&delta_net.norm);
        for linear in delta_net.projections.iter().chain([&delta_net.gate, &delta_net.output]) {
            self.linear(linear);
        }
    }

    fn mlp(&mut self, mlp: &MlpSpec) {
        for linear in mlp.gate.iter().chain([&mlp.up, &mlp.down]) {
            self.linear(linear);
        }
    }

    fn experts(&mut self, experts: &ExpertsSpec) {
        // Only a router with a norm of its own has a plain linear layer within it.
        let first = self.modules.len() + usize::from(experts.router_norm.is_some());
        self.linear(&experts.router());
        self.norms([&experts.router_norm]);
        for name in [experts.choice_bias, experts.expert_scales].into_iter().flatten() {
            self.tensor(name, &[experts.count]);
        }
        for index in 0..experts.count {
            self.mlp(&experts.expert(index));
        }
        // However they are stored, transformers holds routed experts and their router in classes of its own.
        if experts.count > 1 {
            self.modules[first..].iter_mut().for_each(|module| module.repr = None);
        }
    }

    fn linear(&mut self, spec: &LinearSpec) {
        self.modules.push(Module::linear(spec.within(&self.prefix)));
    }

    fn norms<'a>(&mut self, specs: impl IntoIterator<Item = &'a Option<NormSpec>>) {
        specs.into_iter().flatten().for_each(|spec| self.norm(spec));
    }

    fn norm(&mut self, spec: &NormSpec) {
        let Some(weight) = spec.weight_name() else { return };
        let width = spec.width;
        let epsilon = python_float(spec.epsilon);
        let repr = match spec.kind {
            NormKind::Layer => format!("LayerNorm(({width},), eps={epsilon}, elementwise_affine=True, bias=True)"),
            NormKind::LayerWithoutBias => {
                format!("LayerNorm(({width},), eps={epsilon}, elementwise_affine=True, bias=False)")
            }
            _ => format!("{}RMSNorm(({width},), eps={epsilon})", self.architecture.class),
        };
        let repr = (spec.kind != NormKind::RmsOverRootWidth).then_some(repr);
        self.plain(spec.name, [weight].into_iter().chain(spec.bias_name()).collect(), &[width], repr);
    }

    fn token_table(&mut self, table: &TableSpec) {
        let printing = &self.architecture.spec.printing;
        let padding = printing.padding_idx.map(|id| format!(", padding_idx={}", id.rem_euclid(table.rows as i64)));
        let TableSpec { rows, width, .. } = table;
        self.table(
            table,
            format!("{}Embedding({rows}, {width}{})", printing.embedding_prefix, padding.unwrap_or_default()),
        );
    }

    fn plain_table(&mut self, table: &TableSpec) {
        self.table(table, format!("Embedding({}, {})", table.rows, table.width));
    }

    fn table(&mut self, table: &TableSpec, repr: String) {
        self.plain(table.name, vec![format!("{}.weight", table.name)], &[table.rows, table.width], Some(repr));
    }

    fn tensor(&mut self, name: &str, shape: &[usize]) {
        self.plain(name, vec![name.into()], shape, None);
    }

    fn plain(&mut self, name: &str, tensors: Vec<String>, shape: &[usize], repr: Option<String>) {
        let prefix = &self.prefix;
        let stored = Stored::Plain(tensors.iter().map(|tensor| format!("{prefix}{tensor}")).collect());
        let has_bias = tensors.len() > 1;
        self.modules.push(Module { name: format!("{prefix}{name}"), shape: shape.into(), has_bias, repr, stored });
    }
}

/// Below 1e-4, Python writes an exponent of at least two digits.
fn python_float(number: f32) -> String {
    match format!("{number:e}").split_once("e-") {
        Some((digits, exponent)) if number < 1e-4 => format!("{digits}e-{exponent:0>2}"),
        _ => number.to_string(),
    }
}
