//! Matrix products by cuBLASLt, with f32 sums.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use cudarc::cublaslt::result::{self as lt, CublasError};
use cudarc::cublaslt::sys::{self, cublasLtMatmulPreferenceAttributes_t as Preference, cudaDataType};
use tokenmill_kernels::{Error, Precision, Result};

use crate::driver::{Address, Buffer, Context};

/// What NVIDIA recommends for Hopper, the most that any GPU needs.
const WORKSPACE_BYTES: usize = 32 << 20;
const TRANSPOSED: i32 = 1;
/// `CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE`: the parts of a split sum stay f32, also where the output is bf16.
const REDUCE_IN_F32: u32 = 2;
/// No kernel gains from addresses that are more aligned, and asking for no more lets products share their plans.
const FULL_ALIGNMENT: u32 = 16;
const NOT_SUPPORTED: CublasError = CublasError(sys::cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED);
const INVALID_VALUE: CublasError = CublasError(sys::cublasStatus_t::CUBLAS_STATUS_INVALID_VALUE);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Element {
    F32,
    Bf16,
    /// E4M3. Every size but the rows must then be a multiple of 16.
    Fp8,
}

impl Element {
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 => 2,
            Self::Fp8 => 1,
        }
    }
}

impl From<Precision> for Element {
    fn from(precision: Precision) -> Self {
        if precision == Precision::Bf16 { Self::Bf16 } else { Self::F32 }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ProductShape {
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
    /// That of the input and the weight.
    pub input_type: Element,
    pub output_type: Element,
    /// Each row of each of the three matrices is one of this many that lie side by side, as heads do.
    pub side_by_side: usize,
}

/// `output = scale * input · weightᵀ`, or `output += …`, on row-major matrices at these device addresses.
pub(crate) struct Product {
    pub input: Address,
    pub weight: Address,
    pub output: Address,
    pub shape: ProductShape,
    pub scale: f32,
    pub accumulate: bool,
}

/// The alignments of the weight, the input and the output.
type Alignments = [u32; 3];

pub(crate) struct Blas {
    context: Arc<Context>,
    handle: sys::cublasLtHandle_t,
    /// cuBLASLt is column-major, so it is asked for the transpose: `outputᵀ = weight · inputᵀ`.
    operation: Owned<sys::cublasLtMatmulDesc_t>,
    workspace: Buffer,
    /// The heuristic takes tens of microseconds, so each answer is kept.
    plans: HashMap<(ProductShape, Alignments), sys::cublasLtMatmulAlgo_t>,
}

// SAFETY: a cuBLASLt handle is tied to a device, and it and its descriptors may be used from any thread.
unsafe impl Send for Blas {}

/// One of cuBLASLt's descriptors, with the function that destroys it.
struct Owned<T: Copy>(T, unsafe fn(T) -> Result<(), CublasError>);

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once, and a queued product no longer reads its descriptors.
        _ = unsafe { self.1(self.0) };
    }
}

fn failure(CublasError(status): CublasError) -> Error {
    Error::Device(format!(
        "cuBLASLt failed with {status:?}. Is the GPU's memory full, or the library newer than the driver?"
    ))
}

impl ProductShape {
    /// Two numbers of rows to each doubling. A plan for one serves all that round up to it.
    fn rounded(self) -> Self {
        Self { rows: self.rows.next_multiple_of((self.rows.next_power_of_two() / 4).max(16)), ..self }
    }

    /// Those of the weight, the input and the output.
    fn layouts(self) -> Result<[Owned<sys::cublasLtMatrixLayout_t>; 3], CublasError> {
        let Self { rows, depth, columns, input_type, output_type, side_by_side } = self;
        let layout = |element, height: usize, width: usize| {
            let element = match element {
                Element::F32 => cudaDataType::CUDA_R_32F,
                Element::Bf16 => cudaDataType::CUDA_R_16BF,
                Element::Fp8 => cudaDataType::CUDA_R_8F_E4M3,
            };
            lt::create_matrix_layout(element, height as u64, width as u64, (height * side_by_side) as i64)
                .map(|layout| Owned(layout, lt::destroy_matrix_layout))
        };
        Ok([layout(input_type, depth, columns)?, layout(input_type, depth, rows)?, layout(output_type, columns, rows)?])
    }
}

impl Blas {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let workspace = Buffer::allocate(context, WORKSPACE_BYTES)?;
        let operation = lt::create_matmul_desc(sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, cudaDataType::CUDA_R_32F);
        let operation = Owned(operation.map_err(failure)?, lt::destroy_matmul_desc);
        let transpose_a = sys::cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_TRANSA;
        // SAFETY: the descriptor is live, and the attribute is an int.
        unsafe { lt::set_matmul_desc_attribute(operation.0, transpose_a, std::ptr::from_ref(&TRANSPOSED).cast(), 4) }
            .map_err(failure)?;
        let handle = lt::create_handle().map_err(failure)?;
        Ok(Self { context: context.clone(), handle, operation, workspace, plans: HashMap::new() })
    }

    /// # Safety
    /// Each address has a matrix of the product's size, and the output overlaps neither of the others.
    pub unsafe fn multiply(&mut self, product: Product) -> Result<()> {
        self.context.bind()?;
        let weight = self.context.pointer(product.weight)?;
        let input = self.context.pointer(product.input)?;
        let output = self.context.pointer(product.output)?;
        let workspace = self.context.pointer(self.workspace.at(0))?;
        let alignments =
            [weight, input, output].map(|pointer| 1 << pointer.trailing_zeros().min(FULL_ALIGNMENT.ilog2()));
        let [a, b, c] = product.shape.layouts().map_err(failure)?;
        let beta = f32::from(product.accumulate);
        let mut run_as_planned_for = |shape| {
            let algorithm = self.plan(shape, alignments)?;
            // SAFETY: the descriptors are live, and the caller vouches for the matrices. C and D may be one matrix where
            // they have one layout.
            unsafe {
                lt::matmul(
                    self.handle,
                    self.operation.0,
                    (&raw const product.scale).cast(),
                    (&raw const beta).cast(),
                    weight as _,
                    a.0,
                    input as _,
                    b.0,
                    output as _,
                    c.0,
                    output as _,
                    c.0,
                    &algorithm,
                    workspace as _,
                    WORKSPACE_BYTES,
                    self.context.stream.cast(),
                )
            }
        };
        // An algorithm may refuse another number of rows, which it does before it starts.
        match run_as_planned_for(product.shape.rounded()) {
            Err(NOT_SUPPORTED | INVALID_VALUE) => run_as_planned_for(product.shape),
            outcome => outcome,
        }
        .map_err(failure)
    }

    fn plan(&mut self, shape: ProductShape, alignments: Alignments) -> Result<sys::cublasLtMatmulAlgo_t, CublasError> {
        let entry = match self.plans.entry((shape, alignments)) {
            Entry::Occupied(entry) => return Ok(*entry.get()),
            Entry::Vacant(entry) => entry,
        };
        let [a, b, c] = shape.layouts()?;
        let preference = Owned(lt::create_matmul_pref()?, lt::destroy_matmul_pref);
        // The heuristic takes every address for a multiple of 256 unless it is told otherwise.
        let [weight, input, output] = alignments;
        let preferences = [
            (Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, REDUCE_IN_F32),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, weight),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, input),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, output),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, output),
        ];
        let workspace_bytes = WORKSPACE_BYTES as u64;
        // SAFETY: the descriptors are live, and each attribute has the type that its header gives.
        let best = unsafe {
            let most_workspace = Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
            lt::set_matmul_pref_attribute(preference.0, most_workspace, (&raw const workspace_bytes).cast(), 8)?;
            for (attribute, value) in preferences {
                lt::set_matmul_pref_attribute(preference.0, attribute, (&raw const value).cast(), 4)?;
            }
            lt::get_matmul_algo_heuristic(self.handle, self.operation.0, a.0, b.0, c.0, c.0, preference.0)?
        };
        Ok(*entry.insert(best.algo))
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and is destroyed once.
        _ = self.context.synchronize().map(|()| unsafe { lt::destroy_handle(self.handle) });
    }
}
