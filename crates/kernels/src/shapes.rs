//! The sizes of what a device holds.

/// The input type of matrix products. Sums, norms and the residual stream are always f32 or wider.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    F32,
    Bf16,
}

impl Precision {
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 => 2,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorShape {
    pub rows: usize,
    pub width: usize,
    pub precision: Precision,
}

/// Queries, keys or values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeadsShape {
    pub rows: usize,
    pub heads: usize,
    /// The key heads of the attention that they are for.
    pub kv_heads: usize,
    pub head_dim: usize,
    pub precision: Precision,
}

impl HeadsShape {
    /// How many of the heads share one key head.
    pub fn group(&self) -> usize {
        self.heads / self.kv_heads
    }
}

/// Each of the rows goes to `top_k` of the experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RoutesShape {
    pub rows: usize,
    pub top_k: usize,
    pub experts: usize,
}

impl RoutesShape {
    /// One for each choice of each row.
    pub fn slots(&self) -> usize {
        self.rows * self.top_k
    }
}

/// The sizes of a gated delta rule. Each key head serves an equal share of the value heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaShape {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// The positions that the convolution reads.
    pub taps: usize,
}

impl DeltaShape {
    /// The width of the queries, and that of the keys.
    pub fn key_width(&self) -> usize {
        self.key_heads * self.key_dim
    }

    pub fn value_width(&self) -> usize {
        self.value_heads * self.value_dim
    }

    /// Those of the convolution: the queries, then the keys, then the values.
    pub fn channels(&self) -> usize {
        2 * self.key_width() + self.value_width()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NormShape {
    pub width: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MatrixShape {
    pub inputs: usize,
    pub layout: MatrixLayout,
    /// That of the device which loaded it.
    pub precision: Precision,
}

impl MatrixShape {
    /// Those of all its parts.
    pub fn outputs(&self) -> usize {
        match &self.layout {
            MatrixLayout::Plain { outputs } => *outputs,
            MatrixLayout::Gated { outputs } => 2 * outputs,
            MatrixLayout::Heads { part_heads, head_dim, .. } => part_heads.iter().sum::<usize>() * head_dim,
        }
    }

    pub fn is_gated(&self) -> bool {
        matches!(self.layout, MatrixLayout::Gated { .. })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MatrixLayout {
    Plain {
        outputs: usize,
    },
    /// A gate and an up projection, each with this many outputs.
    Gated {
        outputs: usize,
    },
    /// `part_heads` has the number of heads in each projection.
    Heads {
        part_heads: Vec<usize>,
        kv_heads: usize,
        head_dim: usize,
    },
}
