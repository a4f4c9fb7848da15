//! The names and shapes of single modules.

/// Rows that are looked up, and then multiplied by `scale`.
#[derive(Clone, Debug)]
pub(crate) struct TableSpec {
    pub name: &'static str,
    pub rows: usize,
    pub width: usize,
    pub scale: f32,
}

#[derive(Clone, Debug)]
pub(crate) struct LinearSpec {
    pub name: String,
    pub outputs: usize,
    pub inputs: usize,
    pub has_bias: bool,
    pub storage: Storage,
    /// Where its rows are, if the module holds other projections too.
    pub slice: Option<RowSlice>,
    /// The same matrix as transformers holds it once it is loaded, where that differs. An adapter has those names.
    pub loaded: Option<Box<Self>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Storage {
    /// `{name}.weight` is `[outputs, inputs]`.
    Linear,
    /// `{name}.weight` is `[inputs, outputs]`, as in GPT-2.
    Conv1d,
    /// The tensor `{name}` has `count` matrices, and `{name}_bias` their biases.
    Stacked { index: usize, count: usize, is_transposed: bool },
}

impl LinearSpec {
    pub fn new(name: &str, outputs: usize, inputs: usize, has_bias: bool) -> Self {
        Self { name: name.into(), outputs, inputs, has_bias, storage: Storage::Linear, slice: None, loaded: None }
    }

    /// The projections that a module holds in `turns`, each turn with a run of these sizes for each of them.
    pub fn split<const N: usize>(&self, turns: usize, runs: [usize; N]) -> [Self; N] {
        let stride = runs.iter().sum();
        std::array::from_fn(|part| {
            let slice =
                RowSlice { stored_rows: self.outputs, first: runs[..part].iter().sum(), run: runs[part], stride };
            Self { outputs: turns * runs[part], slice: Some(slice), ..self.clone() }
        })
    }

    pub fn within(&self, prefix: &str) -> Self {
        let loaded = self.loaded.as_ref().map(|loaded| Box::new(loaded.within(prefix)));
        Self { name: format!("{prefix}{}", self.name), loaded, ..self.clone() }
    }

    pub fn loaded_as(self, loaded: Self) -> Self {
        Self { loaded: (loaded.name != self.name).then(|| Box::new(loaded)), ..self }
    }

    pub fn as_loaded(&self) -> &Self {
        self.loaded.as_deref().unwrap_or(self)
    }

    /// The outputs of the whole module.
    pub fn stored_outputs(&self) -> usize {
        self.slice.map_or(self.outputs, |slice| slice.stored_rows)
    }

    pub fn weight_name(&self) -> String {
        if let Storage::Stacked { .. } = self.storage { self.name.clone() } else { format!("{}.weight", self.name) }
    }

    pub fn bias_name(&self) -> String {
        if let Storage::Stacked { .. } = self.storage {
            format!("{}_bias", self.name)
        } else {
            format!("{}.bias", self.name)
        }
    }

    pub fn is_transposed(&self) -> bool {
        matches!(self.storage, Storage::Conv1d | Storage::Stacked { is_transposed: true, .. })
    }

    /// The shape of a tensor that has one of this shape for each of the module's matrices.
    pub fn for_each_matrix(&self, shape: &[usize]) -> Vec<usize> {
        if let Storage::Stacked { count, .. } = self.storage { [&[count], shape].concat() } else { shape.to_vec() }
    }

    pub fn weight_shape(&self) -> Vec<usize> {
        let outputs = self.stored_outputs();
        self.for_each_matrix(&if self.is_transposed() { [self.inputs, outputs] } else { [outputs, self.inputs] })
    }

    pub fn bias_shape(&self) -> Vec<usize> {
        self.for_each_matrix(&[self.stored_outputs()])
    }
}

/// Some of a tensor's rows: from `first` on, a run of `run` in every `stride`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RowSlice {
    pub stored_rows: usize,
    pub first: usize,
    pub run: usize,
    pub stride: usize,
}

impl RowSlice {
    /// Where one of its rows lies in the tensor.
    pub fn stored_row(&self, row: usize) -> usize {
        self.first + row / self.run * self.stride + row % self.run
    }
}

#[derive(Clone, Debug)]
pub(crate) struct NormSpec {
    pub name: &'static str,
    pub kind: NormKind,
    pub width: usize,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NormKind {
    Rms,
    /// RMSNorm that multiplies by `1 + weight`.
    RmsPlusOne,
    RmsWithoutWeights,
    /// RMSNorm that multiplies by `weight / sqrt(width)`, where `name` is that of the weight itself.
    RmsOverRootWidth,
    Layer,
    LayerWithoutBias,
    LayerWithoutWeights,
}

impl NormSpec {
    pub fn weight_name(&self) -> Option<String> {
        match self.kind {
            NormKind::RmsWithoutWeights | NormKind::LayerWithoutWeights => None,
            NormKind::RmsOverRootWidth => Some(self.name.into()),
            NormKind::Rms | NormKind::RmsPlusOne | NormKind::Layer | NormKind::LayerWithoutBias => {
                Some(format!("{}.weight", self.name))
            }
        }
    }

    pub fn bias_name(&self) -> Option<String> {
        (self.kind == NormKind::Layer).then(|| format!("{}.bias", self.name))
    }
}
