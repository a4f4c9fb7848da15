//! Every operation, on every kernel that this machine has, against a naive twin in f64.

mod attention;
mod delta_rule;
mod experts;
mod naive;
mod narrow;
mod products;
mod shapes;

use fastrand::Rng;
use naive::Table;

#[cfg(target_arch = "x86_64")]
use crate::isa::portable::Portable;
use crate::{Cpu, Device, Input, Kernel, Precision};

type Tensor = <Cpu as Device>::Tensor;

/// Runs a test for each kernel and precision, with the same random numbers.
fn on_every_device(test: impl Fn(&mut Cpu, &mut Rng)) {
    let kernels = Kernel::available().iter().copied();
    #[cfg(target_arch = "x86_64")]
    let kernels = kernels.chain([Kernel::with_bf16("a model of amx", Portable::<false>, Portable::<true>)]);
    for kernel in kernels {
        for precision in [Precision::F32, Precision::Bf16] {
            println!("{} in {precision:?}", kernel.name());
            let mut device = kernel.device(precision);
            // Tensors reuse memory, so a kernel that reads what it has not written meets these.
            for rows in [40, 400, 4000] {
                drop([(); 4].map(|()| device.upload(&vec![f32::NAN; rows * 64], 64).unwrap()));
            }
            test(&mut device, &mut Rng::with_seed(7));
        }
    }
}

/// Sequences of tokens below `tokens` that branch at random depths.
fn branching(random: &mut Rng, tokens: u32, longest: usize) -> Vec<Vec<u32>> {
    let mut sequences: Vec<Vec<u32>> = vec![(0..longest).map(|_| random.u32(..tokens)).collect()];
    for index in 0..3 {
        let mut sequence = sequences[index].clone();
        sequence.truncate(random.usize(sequence.len() * (2 - index) / 3..=sequence.len()));
        sequence.extend((0..random.usize(1..40)).map(|_| random.u32(..tokens)));
        sequences.push(sequence);
    }
    sequences
}

pub(crate) fn with_threads<T: Send>(threads: usize, work: impl FnOnce() -> T + Send) -> T {
    rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(work)
}

fn upload(device: &mut Cpu, table: &Table) -> Tensor {
    device.upload(&naive::to_f32(&table.concat()), table[0].len()).unwrap()
}

/// The values of a tensor in either precision. They pass through a product, which is what reads such a tensor.
fn download(device: &mut Cpu, tensor: &Tensor) -> Table {
    let shape = *tensor.as_ref();
    let widened;
    let mut tensor = tensor;
    if shape.precision != Precision::F32 {
        let identity = naive::Dense::identity(shape.width);
        let identity = device.load_matrix(&crate::Weights::Plain(identity.linear())).unwrap();
        widened = device.linear(Input::plain(tensor), &identity).unwrap();
        tensor = &widened;
    }
    let each_row: Vec<_> = (0..shape.rows as u32).map(|row| vec![row]).collect();
    let values = device.sum_rows(Input::plain(tensor), &each_row).unwrap();
    crate::Cpu::read(values).unwrap().chunks(shape.width).map(Vec::from).collect()
}

#[track_caller]
fn assert_close(device: &Cpu, found: &[f64], expected: &[f64]) {
    assert_eq!(found.len(), expected.len());
    let differences: Vec<f64> = found.iter().zip(expected).map(|(a, b)| a - b).collect();
    let error = (naive::dot(&differences, &differences) / naive::dot(expected, expected)).sqrt();
    let tolerance = if device.precision() == Precision::F32 { 1e-5 } else { 1e-2 };
    assert!(error < tolerance, "the relative error is {error}");
}

#[cfg(target_arch = "x86_64")]
#[test]
fn the_start_up_check_passes_the_model_of_amx() {
    assert!(crate::kernel::products_agree(Portable::<true>, Portable::<false>));
}
