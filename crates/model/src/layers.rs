//! A layer's weights on a device.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tokenmill_kernels::{Activation, Attention, DeltaRule, Device, HeadSteps, Input, Nodes, Routing, Trie, Weights};

use crate::error::check_stop;
use crate::rope::Rope;
use crate::spec::{
    self, AttentionSpec, DeltaNetSpec, ExpertsSpec, KeySource, LayerInputSpec, LinearSpec, MlpSpec, NormSpec,
    RelativeSpec, RowSlice,
};
use crate::{Checkpoint, Result};

/// Of several layers, or of one projection of several experts. Pickled and transposed weights are first copied whole.
const VALUES_LOADED_AT_ONCE: usize = 1 << 25;

/// A [`spec::LayerSpec`] with its weights. Dropping it frees them.
pub(crate) struct Layer<D: Device> {
    pub mixer: Sublayer<D, Mixer<D>>,
    pub feed_forward: Vec<Sublayer<D, FeedForward<D>>>,
    pub feed_forward_norm: Option<D::Norm>,
    pub is_parallel: bool,
    pub layer_input: Option<Sublayer<D, LayerInput<D>>>,
    pub output_scale: f32,
}

pub(crate) struct Sublayer<D: Device, T> {
    pub pre_norm: Option<D::Norm>,
    pub body: T,
    pub post_norm: Option<D::Norm>,
    pub residual_scale: f32,
    pub sum_norm: Option<D::Norm>,
}

pub(crate) enum Mixer<D: Device> {
    Attention(Box<SelfAttention<D>>),
    DeltaNet(Box<DeltaNet<D>>),
}

pub(crate) struct SelfAttention<D: Device> {
    /// The queries' projection, joined with those of the keys and values if the layer has its own.
    pub projections: D::Matrix,
    /// One for each of those.
    pub norms: Vec<Option<D::Norm>>,
    pub key_source: KeySource,
    pub clip: Option<f32>,
    pub rope: Option<Rope>,
    pub sinks: Option<D::Tensor>,
    pub relative: Option<Relative<D>>,
    pub scores: Attention,
    pub output_gate: Option<D::Matrix>,
    pub output: D::Matrix,
}

/// A [`RelativeSpec`] whose table has been projected.
pub(crate) struct Relative<D: Device> {
    pub spec: RelativeSpec,
    pub keys: Option<D::Heads>,
    pub queries: Option<D::Heads>,
}

pub(crate) struct DeltaNet<D: Device> {
    /// The query, key, value, beta and time step.
    pub projections: Vec<D::Matrix>,
    pub rule: D::DeltaRule,
    pub gate: D::Matrix,
    pub output: D::Matrix,
}

/// One MLP, or one for each expert.
pub(crate) struct FeedForward<D: Device> {
    pub router: Option<Router<D>>,
    /// Each up projection is joined with its gate, if there is one.
    pub ups: Vec<D::Matrix>,
    pub activation: Activation,
    pub downs: Vec<D::Matrix>,
}

pub(crate) struct Router<D: Device> {
    pub norm: Option<D::Norm>,
    pub matrix: D::Matrix,
    pub routing: Routing,
    pub choice_bias: Option<D::Tensor>,
    pub expert_scales: Option<D::Tensor>,
}

/// A [`LayerInputSpec`], with the layer's share of [`spec::LayerEmbeddingsSpec`].
pub(crate) struct LayerInput<D: Device> {
    pub projection: D::Matrix,
    pub projection_norm: D::Norm,
    pub projection_scale: f32,
    pub gate: D::Matrix,
    pub activation: Activation,
    pub output: D::Matrix,
}

/// Loads the tensors whose names start with `prefix`.
pub(crate) struct Loader<'a, D> {
    pub device: &'a mut D,
    pub checkpoint: &'a Checkpoint,
    pub prefix: &'a str,
}

impl<D: Device> Layer<D> {
    /// Small layers are loaded several at a time.
    pub fn load_all(
        device: &mut D,
        checkpoint: &Checkpoint,
        indices: Range<usize>,
        stop: &AtomicBool,
    ) -> Result<Vec<Self>> {
        let mut layers = Vec::new();
        if indices.is_empty() {
            return Ok(layers);
        }
        let sizes = checkpoint.layer_matrices().map(|(_, spec)| spec.weight_shape().iter().product::<usize>());
        let values: usize = sizes.sum();
        let at_once = (VALUES_LOADED_AT_ONCE * checkpoint.spec().layer_count()).div_ceil(values.max(1));
        for first in indices.clone().step_by(at_once) {
            check_stop(stop)?;
            let together = first..indices.end.min(first + at_once);
            layers.extend(device.load_each(together, |device, index| Self::load(device, checkpoint, index))?);
        }
        Ok(layers)
    }

    pub fn load(device: &mut D, checkpoint: &Checkpoint, index: usize) -> Result<Self> {
        let spec = &checkpoint.spec().layers[index];
        let mut loader = Loader { device, checkpoint, prefix: &checkpoint.layer_prefix(index) };
        let mixer = loader.sublayer(&spec.mixer, |loader, mixer| match mixer {
            spec::Mixer::Attention(attention) => Ok(Mixer::Attention(loader.attention(attention)?.into())),
            spec::Mixer::DeltaNet(delta_net) => Ok(Mixer::DeltaNet(loader.delta_net(delta_net)?.into())),
        })?;
        let mut feed_forward = Vec::new();
        for branch in &spec.feed_forward {
            feed_forward.push(loader.sublayer(branch, |loader, body| match body {
                spec::FeedForward::Dense(mlp) => loader.mlps(std::slice::from_ref(mlp)),
                spec::FeedForward::Experts(experts) => loader.experts(experts),
            })?);
        }
        let mut layer_input = None;
        if let Some(sublayer) = &spec.layer_input {
            layer_input = Some(loader.sublayer(sublayer, |loader, body| loader.layer_input(body, index))?);
        }
        let output_scale = match spec.output_scale {
            Some(name) => loader.values(name, &[1])?[0],
            None => 1.0,
        };
        let feed_forward_norm = loader.optional_norm(&spec.feed_forward_norm)?;
        Ok(Self { mixer, feed_forward, feed_forward_norm, is_parallel: spec.is_parallel, layer_input, output_scale })
    }
}

impl<D: Device> Loader<'_, D> {
    pub fn linear(&mut self, spec: &LinearSpec) -> Result<D::Matrix> {
        Ok(self.device.load_matrix(&Weights::Plain(self.stored(spec)?))?)
    }

    pub fn sensitive_linear(&mut self, spec: &LinearSpec) -> Result<D::Matrix> {
        Ok(self.device.load_sensitive_matrix(&Weights::Plain(self.stored(spec)?))?)
    }

    pub fn norm(&mut self, spec: &NormSpec) -> Result<D::Norm> {
        Ok(self.device.load_norm(&self.checkpoint.weights.norm(self.prefix, spec)?)?)
    }

    pub fn optional_norm(&mut self, spec: &Option<NormSpec>) -> Result<Option<D::Norm>> {
        spec.as_ref().map(|spec| self.norm(spec)).transpose()
    }

    fn stored(&self, spec: &LinearSpec) -> Result<tokenmill_kernels::Linear<'static>> {
        self.checkpoint.weights.linear(&spec.within(self.prefix))
    }

    fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.checkpoint.weights.values(&format!("{}{name}", self.prefix), shape)
    }

    fn optional_row(&mut self, name: Option<&str>, width: usize) -> Result<Option<D::Tensor>> {
        let Some(name) = name else { return Ok(None) };
        Ok(Some(self.device.upload(&self.values(name, &[width])?, width)?))
    }

    fn sublayer<S, T>(
        &mut self,
        spec: &spec::Sublayer<S>,
        body: impl FnOnce(&mut Self, &S) -> Result<T>,
    ) -> Result<Sublayer<D, T>> {
        Ok(Sublayer {
            pre_norm: self.optional_norm(&spec.pre_norm)?,
            body: body(self, &spec.body)?,
            post_norm: self.optional_norm(&spec.post_norm)?,
            residual_scale: spec.residual_scale,
            sum_norm: self.optional_norm(&spec.sum_norm)?,
        })
    }

    fn attention(&mut self, spec: &AttentionSpec) -> Result<SelfAttention<D>> {
        let mut parts = Vec::new();
        let mut norms = Vec::new();
        for (linear, norm) in spec.projections() {
            parts.push(self.stored(linear)?);
            norms.push(self.optional_norm(norm)?);
        }
        Ok(SelfAttention {
            projections: self.device.load_matrix(&Weights::Heads {
                parts,
                kv_heads: spec.kv_heads,
                head_dim: spec.head_dim,
            })?,
            norms,
            key_source: spec.key_source,
            clip: spec.clip,
            rope: spec.rope.clone(),
            sinks: self.optional_row(spec.sinks, spec.heads)?,
            relative: spec.relative.as_ref().map(|relative| self.relative(spec, relative)).transpose()?,
            scores: spec.scores,
            output_gate: spec.output_gate.as_ref().map(|gate| self.linear(gate)).transpose()?,
            output: self.linear(&spec.output)?,
        })
    }

    fn relative(&mut self, attention: &AttentionSpec, spec: &RelativeSpec) -> Result<Relative<D>> {
        let checkpoint = self.checkpoint;
        let mut of_body = Loader { device: &mut *self.device, checkpoint, prefix: &checkpoint.prefix };
        let norm = of_body.optional_norm(&spec.norm)?;
        let values = of_body.values(&format!("{}.weight", spec.table.name), &[spec.table.rows, spec.table.width])?;
        let table = self.device.upload(&values, spec.table.width)?;
        let rows = self.device.upload_nodes(Nodes::all(&Arc::new(Trie::new(&[&vec![0; spec.table.rows]])?)))?;
        let mut project = |linear: &LinearSpec| -> Result<D::Heads> {
            let weights = Weights::Heads {
                parts: vec![self.stored(linear)?],
                kv_heads: attention.heads,
                head_dim: attention.head_dim,
            };
            let matrix = self.device.load_matrix(&weights)?;
            let input = Input { tensor: &table, norm: norm.as_ref() };
            let steps = [HeadSteps { norm: None, clip: None, rope: None }];
            Ok(self.device.linear_heads(input, &matrix, &rows, 0, &steps)?.remove(0))
        };
        let keys = spec.key.as_ref().map(&mut project).transpose()?;
        let queries = spec.query.as_ref().map(project).transpose()?;
        Ok(Relative { spec: spec.clone(), keys, queries })
    }

    fn delta_net(&mut self, spec: &DeltaNetSpec) -> Result<DeltaNet<D>> {
        let shape = spec.shape;
        let rule = DeltaRule {
            shape,
            convolution: self.values(spec.convolution, &[shape.channels(), 1, shape.taps])?,
            activation: spec.activation,
            decay_rates: self.values(spec.log_decay_rates, &[shape.value_heads])?.into_iter().map(f32::exp).collect(),
            time_step_bias: self.values(spec.time_step_bias, &[shape.value_heads])?,
            norm: self.checkpoint.weights.norm(self.prefix, &spec.norm)?,
        };
        Ok(DeltaNet {
            projections: spec.projections.iter().map(|linear| self.linear(linear)).collect::<Result<_>>()?,
            rule: self.device.load_delta_rule(&rule)?,
            gate: self.linear(&spec.gate)?,
            output: self.linear(&spec.output)?,
        })
    }

    fn mlps(&mut self, specs: &[MlpSpec]) -> Result<FeedForward<D>> {
        let MlpSpec { activation, up, .. } = &specs[0];
        let mut mlps = FeedForward { router: None, ups: Vec::new(), activation: *activation, downs: Vec::new() };
        let at_once = VALUES_LOADED_AT_ONCE.div_ceil(up.inputs * up.outputs);
        for specs in specs.chunks(at_once) {
            let ups: Result<Vec<_>> = specs.iter().map(|spec| self.joined_up(spec)).collect();
            mlps.ups.extend(self.device.load_matrices(&ups?)?);
            let downs: Result<Vec<_>> = specs.iter().map(|spec| self.stored(&spec.down).map(Weights::Plain)).collect();
            mlps.downs.extend(self.device.load_matrices(&downs?)?);
        }
        Ok(mlps)
    }

    fn joined_up(&self, spec: &MlpSpec) -> Result<Weights<'static>> {
        let up = self.stored(&spec.up)?;
        Ok(match &spec.gate {
            Some(gate) => Weights::Gated { gate: self.stored(gate)?, up },
            None => Weights::Plain(up),
        })
    }

    fn experts(&mut self, spec: &ExpertsSpec) -> Result<FeedForward<D>> {
        let router = Router {
            norm: self.optional_norm(&spec.router_norm)?,
            matrix: self.sensitive_linear(&spec.router())?,
            routing: spec.routing,
            choice_bias: self.optional_row(spec.choice_bias, spec.count)?,
            expert_scales: self.optional_row(spec.expert_scales, spec.count)?,
        };
        let experts: Vec<MlpSpec> = (0..spec.count).map(|index| spec.expert(index)).collect();
        Ok(FeedForward { router: Some(router), ..self.mlps(&experts)? })
    }

    fn layer_input(&mut self, spec: &LayerInputSpec, index: usize) -> Result<LayerInput<D>> {
        let checkpoint = self.checkpoint;
        let embeddings = checkpoint.spec().layer_embeddings.as_ref().expect("a layer that takes an input has them");
        let width = embeddings.norm.width;
        let stored_rows = embeddings.projection.outputs;
        let slice = RowSlice { stored_rows, first: index * width, run: width, stride: stored_rows };
        let projection = LinearSpec { outputs: width, slice: Some(slice), ..embeddings.projection.clone() };
        let mut of_body = Loader { device: &mut *self.device, checkpoint, prefix: &checkpoint.prefix };
        Ok(LayerInput {
            projection: of_body.linear(&projection)?,
            projection_norm: of_body.norm(&embeddings.norm)?,
            projection_scale: embeddings.scale,
            gate: self.linear(&spec.gate)?,
            activation: spec.activation,
            output: self.linear(&spec.output)?,
        })
    }
}
