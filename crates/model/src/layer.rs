//! Loading one layer's weights into a back end.

use tokenmill_kernels::{Attention, Backend, HeadSteps, Linear, MatrixId, Norm, NormId, Weights};

use crate::config::NormKind;
use crate::modules::{Module, Role};
use crate::storage::Tensor;
use crate::{Checkpoint, Result};

pub(crate) struct Layer {
    pub before_attention: NormId,
    pub heads: MatrixId,
    pub head_steps: HeadSteps,
    pub attention: Attention,
    pub attention_output: MatrixId,
    pub after_attention: Option<NormId>,
    pub before_mlp: NormId,
    pub expansion: MatrixId,
    pub contraction: MatrixId,
    pub after_mlp: Option<NormId>,
}

pub(crate) struct Loader<'a> {
    pub checkpoint: &'a Checkpoint,
    pub backend: &'a mut dyn Backend,
}

impl Loader<'_> {
    pub fn layer(&mut self, index: usize) -> Result<Layer> {
        let (checkpoint, config) = (self.checkpoint, &self.checkpoint.config);
        let find = |role| checkpoint.body.layers[index].iter().find(|module| module.role == role);
        let module = |role| find(role).expect("the wiring has this module");
        let linear = |role| linear(checkpoint, module(role));

        let heads = match find(Role::JoinedHeads) {
            Some(joined) => {
                let (weight, bias, run) =
                    (checkpoint.weight(joined)?, checkpoint.bias(joined)?, config.geometry.head_dim);
                let part = |part| -> Result<Linear> {
                    let bias = bias.as_ref().map(|bias| bias.interleaved(part, 3, run).to_f32()).transpose()?;
                    Ok(Linear { weight: Box::new(weight.interleaved(part, 3, run)), bias })
                };
                Weights::Heads { query: part(0)?, key: part(1)?, value: part(2)? }
            }
            None => {
                Weights::Heads { query: linear(Role::Query)?, key: linear(Role::Key)?, value: linear(Role::Value)? }
            }
        };
        let expansion = match find(Role::Gate) {
            Some(_) => Weights::Gated { gate: linear(Role::Gate)?, up: linear(Role::Up)? },
            None => Weights::Plain(linear(Role::Up)?),
        };
        let mut optional = |role| find(role).map(|module| self.norm(Some(module))).transpose();
        let (query_norm, key_norm) = (optional(Role::QueryNorm)?, optional(Role::KeyNorm)?);
        let (after_attention, after_mlp) = (optional(Role::AfterAttention)?, optional(Role::AfterMlp)?);
        Ok(Layer {
            before_attention: self.norm(find(Role::BeforeAttention))?,
            heads: self.backend.load_matrix(heads)?,
            head_steps: HeadSteps { clip: config.clip, query_norm, key_norm },
            attention: Attention {
                scale: config.attention_scale,
                soft_cap: config.attention_cap,
                window: config.windows[index],
            },
            attention_output: self.plain(module(Role::AttentionOutput))?,
            after_attention,
            before_mlp: self.norm(find(Role::BeforeMlp))?,
            expansion: self.backend.load_matrix(expansion)?,
            contraction: self.plain(module(Role::Down))?,
            after_mlp,
        })
    }

    pub fn plain(&mut self, module: &Module) -> Result<MatrixId> {
        Ok(self.backend.load_matrix(Weights::Plain(linear(self.checkpoint, module)?))?)
    }

    /// With no module, a norm of the stream that has no weights.
    pub fn norm(&mut self, module: Option<&Module>) -> Result<NormId> {
        let config = &self.checkpoint.config;
        let (mut weight, bias) = match module {
            Some(module) => (self.checkpoint.weight(module)?.to_f32()?, bias(self.checkpoint, module)?),
            None => (vec![1.0; config.geometry.hidden], None),
        };
        if config.norm == NormKind::RmsFromOne {
            weight.iter_mut().for_each(|weight| *weight += 1.0);
        }
        let centered = matches!(config.norm, NormKind::Layer | NormKind::LayerWithoutWeights);
        Ok(self.backend.load_norm(Norm { centered, epsilon: config.epsilon, weight, bias })?)
    }
}

fn linear(checkpoint: &Checkpoint, module: &Module) -> Result<Linear<'static>> {
    Ok(Linear { weight: Box::new(checkpoint.weight(module)?), bias: bias(checkpoint, module)? })
}

pub(crate) fn bias(checkpoint: &Checkpoint, module: &Module) -> Result<Option<Vec<f32>>> {
    checkpoint.bias(module)?.as_ref().map(Tensor::to_f32).transpose()
}
