//! The small networks that turn one state into scores.

use super::NormSpec;

#[derive(Clone, Debug)]
pub(crate) struct EncoderSpec {
    /// The head of the family's sequence classifier.
    pub classifier: Vec<HeadStep>,
    /// Whether that reads the mean of the states, and not the first.
    pub pools_by_mean: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum HeadStep {
    /// A linear layer, with as many outputs as the checkpoint gives it.
    Dense(&'static str, Bias),
    /// The same, where its name follows the body's prefix.
    DenseInBody(&'static str, Bias),
    Activation(HeadActivation),
    Norm(NormSpec),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Bias {
    Present,
    Absent,
    /// For a head that is known by its tensors alone.
    AsStored,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum HeadActivation {
    Relu,
    Tanh,
    Gelu,
    Silu,
}

impl HeadStep {
    /// The full name of its module, if it has parameters.
    pub fn module(&self, prefix: &str) -> Option<String> {
        match self {
            Self::Dense(name, _) => Some((*name).into()),
            Self::DenseInBody(name, _) => Some(format!("{prefix}{name}")),
            Self::Norm(norm) => Some(norm.name.into()),
            Self::Activation(_) => None,
        }
    }
}
