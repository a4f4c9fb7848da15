//! Mixtures of experts. The card sorts the rows by expert, and one kernel multiplies them all if
//! Hopper's takes them.
//!
//! Otherwise each expert that has rows is one product by cuBLASLt, for which the host must know its rows.

use std::cell::OnceCell;
use std::ops::Range;

use tokenmill_kernels::{
    Activation, Error, Input, Pooled, Result, Router, RouterScores, RoutesShape, Routing, TensorShape, check,
};

use crate::Cuda;
use crate::device::WARP;
use crate::driver::Buffer;
use crate::hopper::{self, Ending};
use crate::memory::{Memory, Tensor};
use crate::products::{Operand, product};
use crate::program::{Kernels, arguments};
use crate::weights::Matrix;

/// The most that a block can have. Each block of `sort_choices` reads every choice.
const SORTING_THREADS: usize = 1024;
const U32: usize = size_of::<u32>();

pub struct Routes {
    shape: RoutesShape,
    /// Where each expert's slots start, and where the last one's end.
    starts: Pooled<Buffer>,
    starts_on_host: OnceCell<Vec<u32>>,
    row_of_slot: Pooled<Buffer>,
    /// `[rows, top_k]`, as the weights are.
    slot_of_choice: Pooled<Buffer>,
    weights: Pooled<Buffer>,
}

impl AsRef<RoutesShape> for Routes {
    fn as_ref(&self) -> &RoutesShape {
        &self.shape
    }
}

impl Routes {
    /// Each expert that has slots, with them. The first call waits for the card.
    fn busy<'a>(&self, memory: &Memory, experts: &'a [Matrix]) -> Result<Vec<(&'a Matrix, Range<usize>)>> {
        let starts = match self.starts_on_host.get() {
            Some(starts) => starts,
            None => {
                let starts = memory.transfers.download(&self.starts, (self.shape.experts + 1) * U32)?.wait()?;
                self.starts_on_host.get_or_init(|| starts)
            }
        };
        let slots = starts.array_windows().map(|&[start, end]| start as usize..end as usize);
        Ok(experts.iter().zip(slots).filter(|(_, slots)| !slots.is_empty()).collect())
    }
}

pub(crate) fn check_groups(groups: usize) -> Result<()> {
    if groups > WARP {
        return Err(Error::Device(format!(
            "{groups} groups of experts are over the GPU's limit of {WARP}. Pass `--device cpu`"
        )));
    }
    Ok(())
}

pub(crate) fn route(device: &mut Cuda, logits: &Tensor, router: Router<'_, Cuda>) -> Result<Routes> {
    let shape @ RoutesShape { rows, experts, .. } = check::route(logits, &router)?;
    let Routing { top_k, scores, normalizes, groups, top_groups } = router.routing;
    check_groups(groups)?;
    let chosen = device.memory.take(&[rows, top_k, U32])?;
    let weights = device.memory.take(&[rows, top_k, size_of::<f32>()])?;
    let arguments = arguments![
        logits,
        experts,
        top_k,
        scores == RouterScores::Softmax,
        normalizes,
        groups,
        top_groups,
        router.choice_bias.map(|bias| bias.row(0)),
        router.expert_scales.map(|scales| scales.row(0)),
        chosen.at(0),
        weights.at(0)
    ];
    // SAFETY: the arguments have passed their check, and both outputs have `top_k` values for each row.
    unsafe { device.program(Kernels::Rows)?.launch("route", [rows, 1], WARP, arguments)? };

    let starts = device.memory.take(&[experts + 1, U32])?;
    let row_of_slot = device.memory.take(&[shape.slots(), U32])?;
    let slot_of_choice = device.memory.take(&[shape.slots(), U32])?;
    let arguments =
        arguments![chosen.at(0), shape.slots(), top_k, starts.at(0), row_of_slot.at(0), slot_of_choice.at(0)];
    let threads = shape.slots().div_ceil(WARP).next_multiple_of(WARP).min(SORTING_THREADS);
    // SAFETY: `route` chooses only experts that exist, and the three outputs have just been sized.
    unsafe { device.program(Kernels::Rows)?.launch("sort_choices", [experts, 1], threads, arguments)? };
    Ok(Routes { shape, starts, starts_on_host: OnceCell::new(), row_of_slot, slot_of_choice, weights })
}

pub(crate) fn activate(
    device: &mut Cuda,
    input: Input<'_, Cuda>,
    routes: &Routes,
    experts: &[Matrix],
    activation: Activation,
) -> Result<Tensor> {
    let shape = check::experts_activation(device, input, &routes.shape, experts)?;
    let mut output = device.memory.tensor(shape)?;
    // SAFETY: the arguments have passed their check, and the routes and the output have a row for each slot.
    unsafe {
        let unsorted = device.operand_for(input, &experts[0])?;
        let operand = device.gather_operand(&unsorted, routes.row_of_slot.at(0), shape.rows)?;
        if experts[0].as_ref().is_gated() && hopper::takes_experts(device, experts)? {
            let ending = Ending::Gate(activation);
            hopper::multiply_experts(device, &operand, experts, routes.starts.at(0), ending, &mut output)?;
            return Ok(output);
        }
        let mut sums = device.memory.tensor(TensorShape { width: experts[0].as_ref().outputs(), ..shape })?;
        multiply_each(device, &operand, routes, experts, &mut sums)?;
        if !experts.iter().any(|expert| operand.finish(0, expert, 0).is_needed()) {
            device.activate(&experts[0], activation, (&sums, &operand), &mut output, 0..shape.rows)?;
        } else {
            for (matrix, slots) in routes.busy(&device.memory, experts)? {
                device.activate(matrix, activation, (&sums, &operand), &mut output, slots)?;
            }
        }
    }
    Ok(output)
}

pub(crate) fn add(
    device: &mut Cuda,
    activations: &Tensor,
    routes: &Routes,
    experts: &[Matrix],
    scale: f32,
    residual: &mut Tensor,
) -> Result<()> {
    let shape = check::experts_add(device, activations, &routes.shape, experts, residual)?;
    let mut outputs = device.memory.tensor(TensorShape { precision: device.precision, ..shape })?;
    let Routes { slot_of_choice, weights, .. } = routes;
    let arguments =
        arguments![&outputs, shape.width, routes.shape.top_k, slot_of_choice.at(0), weights.at(0), scale, &*residual];
    // SAFETY: the arguments have passed their check, and the outputs have a row for each slot.
    unsafe {
        let operand = device.operand_for(Input::plain(activations), &experts[0])?;
        if hopper::takes_experts(device, experts)? {
            hopper::multiply_experts(device, &operand, experts, routes.starts.at(0), Ending::Store, &mut outputs)?;
        } else {
            multiply_each(device, &operand, routes, experts, &mut outputs)?;
            for (matrix, slots) in routes.busy(&device.memory, experts)? {
                device.finish_sums(&mut outputs, slots.clone(), operand.finish(slots.start, matrix, 0))?;
            }
        }
        device.along_rows("add_experts", *residual.as_ref(), arguments)
    }
}

/// # Safety
/// The experts have passed a check, and the input and the sums have their widths and a row for each slot.
unsafe fn multiply_each(
    device: &mut Cuda,
    input: &Operand,
    routes: &Routes,
    experts: &[Matrix],
    sums: &mut Tensor,
) -> Result<()> {
    for (matrix, slots) in routes.busy(&device.memory, experts)? {
        // SAFETY: the caller's contract.
        unsafe {
            let weights = device.weights(matrix, 0..matrix.as_ref().outputs())?;
            device.blas.multiply(product(input, slots.clone(), &weights, sums, slots.start)?)?;
        }
    }
    Ok(())
}
