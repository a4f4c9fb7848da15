//! What works on each position alone.

use tokenmill_kernels::{Activation, Routing};

use super::{LinearSpec, NormSpec, RowSlice, Storage};

#[derive(Clone, Debug)]
pub(crate) enum FeedForward {
    Dense(Box<MlpSpec>),
    Experts(ExpertsSpec),
}

impl From<MlpSpec> for FeedForward {
    fn from(mlp: MlpSpec) -> Self {
        Self::Dense(Box::new(mlp))
    }
}

impl From<ExpertsSpec> for FeedForward {
    fn from(experts: ExpertsSpec) -> Self {
        Self::Experts(experts)
    }
}

/// `down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))`.
#[derive(Clone, Debug)]
pub(crate) struct MlpSpec {
    pub gate: Option<LinearSpec>,
    pub up: LinearSpec,
    pub down: LinearSpec,
    pub activation: Activation,
}

/// Gated MLPs of one shape, and a router that sends each position to some of them.
#[derive(Clone, Debug)]
pub(crate) struct ExpertsSpec {
    pub count: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub activation: Activation,
    /// Whether the router and all projections have biases.
    pub has_bias: bool,
    /// The ways in which checkpoints store them. The first is the one in use, and transformers loads them into the last.
    pub layouts: &'static [ExpertLayout],
    pub routing: Routing,
    /// The router's own norm. Without one, it reads what the experts read.
    pub router_norm: Option<NormSpec>,
    /// The names of tensors, as [`tokenmill_kernels::Router`] uses them.
    pub choice_bias: Option<&'static str>,
    pub expert_scales: Option<&'static str>,
}

#[derive(Debug)]
pub(crate) struct ExpertLayout {
    pub router: &'static str,
    pub storage: ExpertStorage,
}

#[derive(Debug)]
pub(crate) enum ExpertStorage {
    /// Modules of each expert's own, whose number takes the place of `{}`.
    Separate { gate: &'static str, up: &'static str, down: &'static str },
    /// Two tensors for all experts, `[experts, outputs, inputs]`. An expert's gate comes before its up projection.
    Stacked { gate_up: &'static str, down: &'static str },
    /// Two tensors for all experts, `[experts, inputs, outputs]`. The outputs of gate and up projection take turns.
    Interleaved { gate_up: &'static str, down: &'static str },
}

impl ExpertsSpec {
    pub fn router(&self) -> LinearSpec {
        let router = |layout: &ExpertLayout| LinearSpec::new(layout.router, self.count, self.hidden, self.has_bias);
        router(&self.layouts[0]).loaded_as(router(self.loaded_layout()))
    }

    pub fn expert(&self, index: usize) -> MlpSpec {
        let [gate, up, down] = self.projections(&self.layouts[0], index);
        let [loaded_gate, loaded_up, loaded_down] = self.projections(self.loaded_layout(), index);
        MlpSpec {
            gate: Some(gate.loaded_as(loaded_gate)),
            up: up.loaded_as(loaded_up),
            down: down.loaded_as(loaded_down),
            activation: self.activation,
        }
    }

    /// The names of the weights that hold the router and all experts in transformers, if it stacks them.
    pub fn loaded_weights(&self) -> [String; 3] {
        let MlpSpec { up, down, .. } = self.expert(0);
        [self.router(), up, down].map(|linear| linear.as_loaded().weight_name())
    }

    fn loaded_layout(&self) -> &ExpertLayout {
        &self.layouts[self.layouts.len() - 1]
    }

    /// An expert's gate, up and down projections.
    fn projections(&self, layout: &ExpertLayout, index: usize) -> [LinearSpec; 3] {
        let Self { count, hidden, intermediate, has_bias, .. } = *self;
        let up = |name: &str| LinearSpec::new(name, intermediate, hidden, has_bias);
        let down = |name: &str| LinearSpec::new(name, hidden, intermediate, has_bias);
        let stacked = |gate_up, down_name, is_transposed, run| {
            let storage = Storage::Stacked { index, count, is_transposed };
            let half = |first| {
                let slice = RowSlice { stored_rows: 2 * intermediate, first, run, stride: 2 * run };
                LinearSpec { storage, slice: Some(slice), ..up(gate_up) }
            };
            [half(0), half(run), LinearSpec { storage, ..down(down_name) }]
        };
        match layout.storage {
            ExpertStorage::Separate { gate, up: up_name, down: down_name } => {
                let own = |name: &str| name.replace("{}", &index.to_string());
                [up(&own(gate)), up(&own(up_name)), down(&own(down_name))]
            }
            ExpertStorage::Stacked { gate_up, down } => stacked(gate_up, down, false, intermediate),
            ExpertStorage::Interleaved { gate_up, down } => stacked(gate_up, down, true, 1),
        }
    }

    /// Takes the first layout whose tensors a checkpoint has. If it has none, the family's first is what it lacks.
    pub fn choose_layout(&mut self, has_linear: impl Fn(&LinearSpec) -> bool) {
        let mut candidates =
            (0..self.layouts.len()).map(|first| Self { layouts: &self.layouts[first..], ..self.clone() });
        if let Some(found) = candidates.find(|candidate| has_linear(&candidate.expert(0).down)) {
            *self = found;
        }
    }
}
