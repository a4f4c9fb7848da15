//! One layer's work on one part of a batch.

use std::collections::HashMap;

use tokenmill_kernels::{Activation, Device, Input, Nodes, Precision};

use super::rope_tables::RopeTables;
use crate::batch::Part;
use crate::embedding::Embedding;
use crate::layers::{Layer, LayerInput, Mixer, Sublayer};
use crate::profile::{self, Timeline, Work};
use crate::{ModelSpec, Result};

/// What a part carries from one layer to the next.
pub(super) struct State<D: Device> {
    /// The residual stream.
    pub x: D::Tensor,
    pub all: D::Nodes,
    /// The nodes that are read once no layer needs the others any more.
    read_late: D::Nodes,
    /// Whether the layer's output has only those. Of the others, it computes only what later positions need.
    pub is_narrow: bool,
    pub text_length: usize,
    /// The first `x`, where the layers take an input that is made from it.
    embeddings: Option<D::Tensor>,
    /// The keys and values that later layers use, by the layer that made them.
    pub kept_heads: HashMap<usize, Vec<D::Heads>>,
}

impl<D: Device> State<D> {
    pub fn new(
        device: &mut D,
        spec: &ModelSpec,
        embedding: &Embedding<D>,
        norm: Option<&D::Norm>,
        part: &Part,
        read_late: Nodes,
    ) -> Result<Self> {
        let all = Nodes::all(&part.trie);
        let mut x = embedding.look_up(device, &all, &part.token_types)?;
        if norm.is_some() {
            x = device.norm(Input { tensor: &x, norm }, Precision::F32)?;
        }
        Ok(Self {
            embeddings: spec.layer_embeddings.as_ref().map(|_| device.gather(&x, all.ids())).transpose()?,
            x,
            all: device.upload_nodes(all)?,
            read_late: device.upload_nodes(read_late)?,
            is_narrow: false,
            text_length: part.text_length,
            kept_heads: HashMap::new(),
        })
    }

    /// The rows of the layer's output.
    pub fn outputs(&self) -> &D::Nodes {
        if self.is_narrow { &self.read_late } else { &self.all }
    }

    /// Whether the layer's output has fewer rows than `x`.
    pub fn drops_rows(&self) -> bool {
        self.outputs().as_ref().count() < self.x.as_ref().rows
    }

    /// The output's rows of a tensor that has all nodes.
    pub fn output_rows(&self, device: &mut D, tensor: &D::Tensor) -> Result<D::Tensor> {
        Ok(device.gather(tensor, self.outputs().as_ref().ids())?)
    }

    /// Keeps only the output's rows of what the layers carry along.
    pub fn drop_rows(&mut self, device: &mut D) -> Result<()> {
        self.x = self.output_rows(device, &self.x)?;
        self.embeddings = self.embeddings.as_ref().map(|all| self.output_rows(device, all)).transpose()?;
        Ok(())
    }
}

pub(super) struct Pass<'a, D: Device> {
    pub device: &'a mut D,
    pub rope_tables: &'a mut RopeTables<D>,
    pub timeline: &'a mut Timeline,
    pub embedding: &'a Embedding<D>,
    /// The layer's.
    pub index: usize,
}

impl<D: Device> Pass<'_, D> {
    pub fn layer(&mut self, layer: &Layer<D>, state: &mut State<D>) -> Result<()> {
        let pre_norm = layer.mixer.pre_norm.as_ref();
        let (mixed, output) = match &layer.mixer.body {
            Mixer::Attention(attention) => (self.attention(attention, pre_norm, state)?, &attention.output),
            Mixer::DeltaNet(delta_net) => (self.delta_net(delta_net, pre_norm, state)?, &delta_net.output),
        };
        let activations;
        if layer.is_parallel {
            activations = self.up_projections(layer, &state.x)?;
            self.add_residual(Work::Projections, &layer.mixer, output, mixed, &mut state.x)?;
        } else {
            self.add_residual(Work::Projections, &layer.mixer, output, mixed, &mut state.x)?;
            activations = self.up_projections(layer, &state.x)?;
        }
        self.add_down_projections(layer, activations, &mut state.x)?;

        if let Some(sublayer) = &layer.layer_input {
            self.add_layer_input(sublayer, state)?;
        }
        if layer.output_scale != 1.0 {
            self.device.scale(&mut state.x, layer.output_scale)?;
        }
        Ok(())
    }

    fn add_layer_input(&mut self, sublayer: &Sublayer<D, LayerInput<D>>, state: &mut State<D>) -> Result<()> {
        let LayerInput { projection, projection_norm, projection_scale, gate, activation, output } = &sublayer.body;
        let embeddings = state.embeddings.as_ref().expect("they are kept where layers take an input");
        let projected = self.linear(Work::Embedding, Input::plain(embeddings), projection)?;
        let mut values = self.embedding.look_up_layer_input(self.device, state.outputs().as_ref(), self.index)?;
        self.device.add_norm(&projected, projection_norm, *projection_scale, &mut values)?;

        let input = Input { tensor: &state.x, norm: sublayer.pre_norm.as_ref() };
        let gated = self.linear_gate(Work::Mlp, input, gate, *activation, &values)?;
        self.add_residual(Work::Mlp, sublayer, output, gated, &mut state.x)
    }

    /// `x = sum_norm(x + residual_scale * post_norm(matrix(input)))`
    pub fn add_residual<T>(
        &mut self,
        work: Work,
        sublayer: &Sublayer<D, T>,
        matrix: &D::Matrix,
        input: D::Tensor,
        x: &mut D::Tensor,
    ) -> Result<()> {
        let flops = profile::product_flops(x.as_ref().rows, matrix.as_ref());
        let input = Input::plain(&input);
        self.timeline.time(work, flops, || match &sublayer.post_norm {
            None => self.device.linear_add(input, matrix, sublayer.residual_scale, x),
            Some(norm) => {
                let output = self.device.linear(input, matrix)?;
                self.device.add_norm(&output, norm, sublayer.residual_scale, x)
            }
        })?;
        if let Some(norm) = &sublayer.sum_norm {
            *x = self
                .timeline
                .time(work, 0.0, || self.device.norm(Input { tensor: x, norm: Some(norm) }, Precision::F32))?;
        }
        Ok(())
    }

    /// An input that several products are to read.
    pub fn normed(&mut self, work: Work, input: Input<'_, D>) -> Result<D::Tensor> {
        let precision = self.device.precision();
        Ok(self.timeline.time(work, 0.0, || self.device.norm(input, precision))?)
    }

    pub fn linear(&mut self, work: Work, input: Input<'_, D>, matrix: &D::Matrix) -> Result<D::Tensor> {
        let flops = profile::product_flops(input.shape().rows, matrix.as_ref());
        Ok(self.timeline.time(work, flops, || self.device.linear(input, matrix))?)
    }

    pub fn linear_gate(
        &mut self,
        work: Work,
        input: Input<'_, D>,
        gate: &D::Matrix,
        activation: Activation,
        values: &D::Tensor,
    ) -> Result<D::Tensor> {
        let flops = profile::product_flops(input.shape().rows, gate.as_ref());
        Ok(self.timeline.time(work, flops, || self.device.linear_gate(input, gate, activation, values))?)
    }
}
