//! Attention and the gated delta net, up to their output projections. Both leave `x` with the rows of the layer's output.

use std::ops::Range;

use tokenmill_kernels::{Activation, DeltaInputs, Device, HeadSteps, Input, RelativeScores, ScoreTerms};

use super::layer::{Pass, State};
use crate::Result;
use crate::layers::{DeltaNet, Relative, SelfAttention};
use crate::profile::{self, Work};
use crate::spec::KeySource;

impl<D: Device> Pass<'_, D> {
    pub fn attention(
        &mut self,
        attention: &SelfAttention<D>,
        pre_norm: Option<&D::Norm>,
        state: &mut State<D>,
    ) -> Result<D::Tensor> {
        let (queries, own_keys_and_values) = self.heads(attention, pre_norm, state)?;
        let keys_and_values = match attention.key_source {
            KeySource::Layer(index) => &state.kept_heads[&index],
            KeySource::Own | KeySource::OwnAndKept => &own_keys_and_values,
        };
        let [keys, values] = &keys_and_values[..] else { unreachable!("keys and values are made together") };
        let nodes = state.outputs();
        let flops = profile::attention_flops(nodes.as_ref(), queries.as_ref(), attention.scores);
        let depth = nodes.as_ref().trie().depth() as i64;
        let buckets = |relative: &Relative<D>| Vec::from_iter((1 - depth..depth).map(|at| relative.spec.bucket(at)));
        let bucket_of_distance = &attention.relative.as_ref().map(buckets).unwrap_or_default();
        let relative = attention.relative.as_ref().map(|relative| RelativeScores {
            keys: relative.keys.as_ref(),
            queries: relative.queries.as_ref(),
            bucket_of_distance,
        });
        let terms = ScoreTerms { sinks: attention.sinks.as_ref(), relative };
        let output = self.timeline.time(Work::Attention, flops, || {
            self.device.attention(nodes, &queries, keys, values, terms, attention.scores)
        })?;
        if attention.key_source == KeySource::OwnAndKept {
            state.kept_heads.insert(self.index, own_keys_and_values);
        }
        let Some(gate) = &attention.output_gate else { return Ok(output) };
        self.linear_gate(
            Work::Projections,
            Input { tensor: &state.x, norm: pre_norm },
            gate,
            Activation::Sigmoid,
            &output,
        )
    }

    /// The queries of the output's rows, and the keys and values of all nodes if the layer has its own.
    fn heads(
        &mut self,
        attention: &SelfAttention<D>,
        pre_norm: Option<&D::Norm>,
        state: &mut State<D>,
    ) -> Result<(D::Heads, Vec<D::Heads>)> {
        let Self { device, rope_tables, timeline, .. } = self;
        let mut ropes = Vec::new();
        if let Some(rope) = &attention.rope {
            ropes.extend(rope_tables.get(
                device,
                rope.for_text(state.text_length),
                state.all.as_ref().trie().depth(),
            )?);
        }
        let mut steps = Vec::new();
        for (part, norm) in attention.norms.iter().enumerate() {
            steps.push(HeadSteps { norm: norm.as_ref(), clip: attention.clip, rope: ropes.get(part).copied() });
        }
        let mut project = |device: &mut D, x: &D::Tensor, nodes: &D::Nodes, parts: Range<usize>| {
            let matrix = &attention.projections;
            let flops = profile::heads_flops(x.as_ref().rows, matrix.as_ref(), parts.clone());
            let input = Input { tensor: x, norm: pre_norm };
            timeline.time(Work::Projections, flops, || {
                device.linear_heads(input, matrix, nodes, parts.start, &steps[parts])
            })
        };

        if !state.drops_rows() {
            let mut heads = project(device, &state.x, state.outputs(), 0..steps.len())?;
            return Ok((heads.remove(0), heads));
        }
        let keys_and_values = if steps.len() > 1 { project(device, &state.x, &state.all, 1..3)? } else { Vec::new() };
        state.drop_rows(device)?;
        Ok((project(device, &state.x, state.outputs(), 0..1)?.remove(0), keys_and_values))
    }

    pub fn delta_net(
        &mut self,
        delta_net: &DeltaNet<D>,
        pre_norm: Option<&D::Norm>,
        state: &mut State<D>,
    ) -> Result<D::Tensor> {
        let normed = self.normed(Work::Projections, Input { tensor: &state.x, norm: pre_norm })?;
        let mut gate_input = Input::plain(&normed);
        let mut output = self.delta_rule(delta_net, gate_input, &state.all)?;
        if state.drops_rows() {
            output = state.output_rows(self.device, &output)?;
            state.drop_rows(self.device)?;
            gate_input = Input { tensor: &state.x, norm: pre_norm };
        }
        self.linear_gate(Work::Projections, gate_input, &delta_net.gate, Activation::Silu, &output)
    }

    fn delta_rule(&mut self, delta_net: &DeltaNet<D>, input: Input<'_, D>, nodes: &D::Nodes) -> Result<D::Tensor> {
        let projections = delta_net.projections.iter().map(|matrix| self.linear(Work::Projections, input, matrix));
        let projections = projections.collect::<Result<Vec<_>>>()?;
        let [queries, keys, values, betas, time_steps] = &projections[..] else { unreachable!("the spec has five") };
        let inputs = DeltaInputs { queries, keys, values, betas, time_steps };
        let flops = profile::delta_rule_flops(input.shape().rows, delta_net.rule.as_ref());
        Ok(self.timeline.time(Work::Attention, flops, || self.device.delta_rule(nodes, inputs, &delta_net.rule))?)
    }
}
