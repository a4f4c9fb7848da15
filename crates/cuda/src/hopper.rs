//! Products by hopper/products.cu. cuBLASLt has no call that gates its outputs, or that multiplies by all experts at once.

use cudarc::driver::sys;
use tokenmill_kernels::{Activation, Input, Result, TensorShape};

use crate::Cuda;
use crate::device::THREADS;
use crate::driver::{Address, Context, check};
use crate::memory::Tensor;
use crate::products::Operand;
use crate::program::{Argument, Kernels, arguments};
use crate::weights::Matrix;

/// As the kernel has them. A copy takes a box of 128 rows of 64 pairs of bytes, from the input and the weights alike.
const BOX: [u32; 2] = [64, 128];
const CLUSTER: usize = 2;
const STRIPE_ROWS: usize = 256;
const STRIPE_BYTES: usize = 12;

/// The copy engine and the kernel's stores need rows that are multiples of 16 bytes.
const WIDTH_STEP: usize = 8;

/// The kernel's `struct Matrix`: a tensor map, the scales, the bias and padding.
type MatrixWords = [u64; 32];

/// What becomes of the outputs.
#[derive(Clone, Copy)]
pub(crate) enum Ending {
    Store,
    Gate(Activation),
    /// To an f32 tensor.
    Add {
        scale: f32,
    },
}

pub(crate) fn takes(device: &Cuda, matrix: &Matrix) -> bool {
    let shape = matrix.as_ref();
    let width = if shape.is_gated() { shape.outputs() / 2 } else { shape.outputs() };
    device.gpu.has_hopper_kernels(device.precision) && [shape.inputs, width].iter().all(|size| size % WIDTH_STEP == 0)
}

/// Narrow experts are all widened at once, which needs room.
pub(crate) fn takes_experts(device: &mut Cuda, experts: &[Matrix]) -> Result<bool> {
    // It is measured once, so that every batch is multiplied in the same way.
    let room = match device.room_for_widening {
        Some(room) => room,
        None => *device.room_for_widening.insert(device.memory.free_bytes()? / 6),
    };
    Ok(takes(device, &experts[0]) && experts.iter().map(Matrix::widened_bytes).sum::<usize>() <= room)
}

/// # Safety
/// The arguments have passed their check, the kernel [`takes`] the matrix, and the output is what the ending implies.
pub(crate) unsafe fn multiply(
    device: &mut Cuda,
    input: Input<'_, Cuda>,
    matrix: &Matrix,
    ending: Ending,
    output: &mut Tensor,
) -> Result<()> {
    // SAFETY: the caller's contract.
    unsafe {
        let input = device.operand_for(input, matrix)?;
        let weights = device.weights(matrix, 0..matrix.as_ref().outputs())?;
        let only = matrix_words(&device.gpu.context, matrix, &weights)?;
        launch(device, &input, arguments![&only[..], None, None, None], ending, output)
    }
}

/// `starts` has the row at which each expert's rows start, and that at which the last one's end.
///
/// # Safety
/// As for [`multiply`]. The input and the output have the rows that `starts` names.
pub(crate) unsafe fn multiply_experts(
    device: &mut Cuda,
    input: &Operand,
    experts: &[Matrix],
    starts: Address,
    ending: Ending,
    output: &mut Tensor,
) -> Result<()> {
    let mut table = Vec::new();
    let mut held_weights = Vec::new();
    for expert in experts {
        // SAFETY: the caller's contract.
        let weights = unsafe { device.weights(expert, 0..expert.as_ref().outputs())? };
        input.check_weights(&weights)?;
        table.push(matrix_words(&device.gpu.context, expert, &weights)?);
        held_weights.push(weights);
    }
    let matrices = device.memory.upload(&table)?;
    let stripes = device.memory.take(&[output.as_ref().rows / STRIPE_ROWS + experts.len(), STRIPE_BYTES])?;
    let count = device.memory.take(&[size_of::<u32>()])?;
    // SAFETY: the caller's contract. Only an expert's last stripe is short, so there is room for all.
    unsafe {
        let arguments = arguments![starts, experts.len(), stripes.at(0), count.at(0)];
        device.program(kernels_for(input))?.launch("cut_stripes", [1, 1], THREADS, arguments)?;
        launch(device, input, arguments![&table[0][..], matrices.at(0), stripes.at(0), count.at(0)], ending, output)
    }
}

fn kernels_for(input: &Operand) -> Kernels {
    Kernels::HopperProducts { is_fp8: input.row_scales(0).is_some() }
}

/// # Safety
/// `matrices` are the kernel's arguments from `only` to `stripe_count`, and they fit the input and the output.
unsafe fn launch(
    device: &mut Cuda,
    input: &Operand,
    matrices: Vec<Argument>,
    ending: Ending,
    output: &Tensor,
) -> Result<()> {
    let TensorShape { rows, width, .. } = *output.as_ref();
    let (kind, activation, scale): (usize, _, _) = match ending {
        Ending::Store => (0, Activation::Silu, 1.0),
        Ending::Gate(activation) => (1, activation, 1.0),
        Ending::Add { scale } => (2, Activation::Silu, scale),
    };
    let mut arguments = arguments![&tensor_map(&device.gpu.context, input, rows)?[..], input.row_scales(0)];
    arguments.extend(matrices);
    arguments.extend(arguments![rows, input.row_bytes() / 2, width, kind, activation, scale, output]);
    let blocks = device.gpu.multiprocessors / CLUSTER * CLUSTER;
    // SAFETY: the caller's contract.
    unsafe { device.program(kernels_for(input))?.launch_on_hopper("multiply_on_hopper", blocks, arguments) }
}

fn matrix_words(context: &Context, matrix: &Matrix, weights: &Operand) -> Result<MatrixWords> {
    let mut words = MatrixWords::default();
    words[..16].copy_from_slice(&tensor_map(context, weights, matrix.as_ref().outputs())?);
    words[16] = context.pointer_or_null(matrix.scales_from(0))?;
    words[17] = context.pointer_or_null(matrix.bias_from(0))?;
    Ok(words)
}

/// The copy engine only moves bytes, so two FP8 codes pass for one bf16 value.
fn tensor_map(context: &Context, operand: &Operand, rows: usize) -> Result<[u64; 16]> {
    let row_bytes = operand.row_bytes() as u64;
    let mut map = sys::CUtensorMap { opaque: [0; 16] };
    context.bind()?;
    // SAFETY: each array has the length that two dimensions ask for, and the driver does not follow the address.
    let encoded = unsafe {
        sys::cuTensorMapEncodeTiled(
            &mut map,
            sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            2,
            context.pointer(operand.address)? as _,
            [row_bytes / 2, rows as u64].as_ptr(),
            &row_bytes,
            BOX.as_ptr(),
            [1, 1].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    };
    check(encoded.result()).map(|()| map.opaque)
}
