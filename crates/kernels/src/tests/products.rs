use super::naive::{self, Dense};
use super::{assert_close, download, on_every_device, upload};
use crate::{Activation, Device, Input, Logits, Pick, Precision, Weights};

/// Rows, inputs and outputs. Each size is once past a block, and once no multiple of a tile.
const SIZES: [[usize; 3]; 4] = [[1, 32, 32], [400, 45, 70], [9, 1058, 33], [35, 64, 300]];
const ACTIVATIONS: [Activation; 6] = [
    Activation::Silu,
    Activation::Gelu,
    Activation::GeluTanh,
    Activation::ClampedSwiglu { alpha: 1.7, limit: 0.8 },
    Activation::Relu,
    Activation::Sigmoid,
];

#[test]
fn linear_with_each_start_and_end() {
    on_every_device(|device, random| {
        for [rows, inputs, outputs] in SIZES {
            let x = naive::table(random, rows, inputs);
            let norm = naive::random_norm(random, inputs);
            let dense = Dense::new(random, outputs, inputs);
            let tensor = upload(device, &x);
            let loaded_norm = device.load_norm(&norm).unwrap();
            let matrix = device.load_matrix(&Weights::Plain(dense.linear())).unwrap();

            let mut found = device.linear(Input::plain(&tensor), &matrix).unwrap();
            let mut expected: Vec<f64> = x.iter().flat_map(|row| dense.apply(row)).collect();
            let values = download(device, &found).concat();
            assert_close(device, &values, &expected);

            device.linear_add(Input { tensor: &tensor, norm: Some(&loaded_norm) }, &matrix, 0.4, &mut found).unwrap();
            let added = x.iter().flat_map(|row| dense.apply(&naive::norm(&norm, row)));
            expected.iter_mut().zip(added).for_each(|(sum, term)| *sum += 0.4 * term);
            let values = download(device, &found).concat();
            assert_close(device, &values, &expected);
        }
    });
}

#[test]
fn a_row_has_the_same_bits_in_a_tile_of_any_height() {
    on_every_device(|device, random| {
        // The first is stored in bf16, and the second in f32. Three panels are a pair and one alone.
        for inputs in [200, 33] {
            let x = naive::table(random, 36, inputs);
            let dense = Dense::new(random, 96, inputs);
            let matrix = device.load_matrix(&Weights::Plain(dense.linear())).unwrap();
            let mut of_first_rows = |rows: usize| {
                let tensor = upload(device, &x[..rows].to_vec());
                let product = device.linear(Input::plain(&tensor), &matrix).unwrap();
                download(device, &product)
            };
            let whole = of_first_rows(x.len());
            for rows in 1..x.len() {
                assert_eq!(of_first_rows(rows), whole[..rows], "{rows} rows");
            }
            assert_close(device, &whole.concat(), &Vec::from_iter(x.iter().flat_map(|row| dense.apply(row))));
        }
    });
}

#[test]
fn activations_with_and_without_a_gate() {
    on_every_device(|device, random| {
        for ([rows, inputs, outputs], activation) in SIZES.into_iter().cycle().zip(ACTIVATIONS) {
            let x = naive::table(random, rows, inputs);
            let gate = Dense::new(random, outputs, inputs);
            let up = Dense::new(random, outputs, inputs);
            let tensor = upload(device, &x);
            let gates: Vec<f64> = x.iter().flat_map(|row| gate.apply(row)).collect();
            let active: Vec<f64> = gates.iter().map(|&value| naive::activate(activation, value)).collect();
            let ups = gates.iter().zip(x.iter().flat_map(|row| up.apply(row)));
            let gated: Vec<f64> = ups.map(|(&gate, up)| naive::activate_gate(activation, gate, up)).collect();

            let [gate_matrix, up_matrix] =
                [&gate, &up].map(|dense| device.load_matrix(&Weights::Plain(dense.linear())).unwrap());
            let wide = device.linear(Input::plain(&tensor), &up_matrix).unwrap();
            let narrow = device.norm(Input::plain(&wide), device.precision()).unwrap();
            for ups in [wide, narrow] {
                let found = device.linear_gate(Input::plain(&tensor), &gate_matrix, activation, &ups).unwrap();
                let values = download(device, &found).concat();
                assert_close(device, &values, &gated);
            }

            let joined = Weights::Gated { gate: gate.linear(), up: up.linear() };
            for (weights, expected) in [(Weights::Plain(gate.linear()), active), (joined, gated)] {
                let matrix = device.load_matrix(&weights).unwrap();
                let found = device.linear_activation(Input::plain(&tensor), &matrix, activation).unwrap();
                let values = download(device, &found).concat();
                assert_close(device, &values, &expected);
            }
        }
    });
}

#[test]
fn an_activation_errs_by_little_more_than_the_rounding_of_its_result() {
    // Every bf16 value from 1/256 to 64, in both signs.
    let sizes = (0x3b80..0x4280).map(|bits| half::bf16::from_bits(bits).to_f64());
    let inputs: Vec<f64> = sizes.flat_map(|size| [size, -size]).collect();
    on_every_device(|device, _| {
        let tensor = upload(device, &inputs.chunks(32).map(Vec::from).collect());
        let identity = device.load_matrix(&Weights::Plain(Dense::identity(32).linear())).unwrap();
        let tolerance = if device.precision() == Precision::Bf16 { 1.05 / 256.0 } else { 1e-5 };
        for activation in ACTIVATIONS {
            let found = device.linear_activation(Input::plain(&tensor), &identity, activation).unwrap();
            for (&input, found) in inputs.iter().zip(download(device, &found).concat()) {
                let expected = naive::activate(activation, input);
                let error = (found - expected).abs();
                assert!(error <= tolerance * expected.abs() + 1e-6, "{activation:?} of {input} is {found}");
            }
        }
    });
}

#[test]
fn a_gate_that_is_far_closed_leaves_nothing_near_the_subnormal_range() {
    let inputs = Vec::from_iter((0..1024).map(|step| f64::from(step) / -8.0));
    on_every_device(|device, _| {
        let tensor = upload(device, &inputs.chunks(32).map(Vec::from).collect());
        let identity = device.load_matrix(&Weights::Plain(Dense::identity(32).linear())).unwrap();
        for activation in ACTIVATIONS {
            let found = device.linear_activation(Input::plain(&tensor), &identity, activation).unwrap();
            let is_safe = |value: &f64| *value == 0.0 || value.abs() > 1e8 * f64::from(f32::MIN_POSITIVE);
            assert!(download(device, &found).concat().iter().all(is_safe), "{activation:?}");
        }
    });
}

#[test]
fn operations_along_rows() {
    on_every_device(|device, random| {
        for [rows, width, _] in SIZES {
            let x = naive::table(random, rows, width);
            let norm = naive::random_norm(random, width);
            let order: Vec<u32> = (0..rows).map(|_| random.u32(..rows as u32)).collect();
            let tensor = upload(device, &x);
            let loaded_norm = device.load_norm(&norm).unwrap();

            let mut found = device.gather(&tensor, &order).unwrap();
            let mut expected: Vec<_> = order.iter().map(|&row| x[row as usize].clone()).collect();
            assert_eq!(download(device, &found), expected);

            device.add_norm(&tensor, &loaded_norm, 0.4, &mut found).unwrap();
            for (sums, row) in expected.iter_mut().zip(&x) {
                sums.iter_mut().zip(naive::norm(&norm, row)).for_each(|(sum, term)| *sum += 0.4 * term);
            }
            let values = download(device, &found).concat();
            assert_close(device, &values, &expected.concat());

            device.scale(&mut found, -2.0).unwrap();
            assert_eq!(download(device, &found).concat(), Vec::from_iter(values.iter().map(|value| -2.0 * value)));
            let zeros = device.zeros_like(&found).unwrap();
            assert_eq!(download(device, &zeros), vec![vec![0.0; width]; rows]);

            for precision in [Precision::F32, device.precision()] {
                let found = device.norm(Input { tensor: &tensor, norm: Some(&loaded_norm) }, precision).unwrap();
                let values = download(device, &found).concat();
                assert_close(device, &values, &Vec::from_iter(x.iter().flat_map(|row| naive::norm(&norm, row))));
            }

            let normed: Vec<_> = order.iter().map(|&row| naive::norm(&norm, &x[row as usize])).collect();
            let expected: Vec<f64> = (0..width).map(|column| normed.iter().map(|row| row[column]).sum()).collect();
            let sums = device.sum_rows(Input { tensor: &tensor, norm: Some(&loaded_norm) }, &[order]).unwrap();
            let sums = crate::Cpu::read(sums).unwrap();
            assert_close(device, &sums, &expected);
        }
    });
}

#[test]
fn log_probs_over_several_spans_of_the_vocabulary() {
    on_every_device(|device, random| {
        let x = naive::table(random, 5, 45);
        let lm_head = Dense::new(random, 2100, 45);
        let picks = [(0, 0), (0, 2099), (3, 700), (4, 2048)].map(|(row, token)| Pick { row, token });
        let tensor = upload(device, &x);
        let matrix = device.load_matrix(&Weights::Plain(lm_head.linear())).unwrap();
        for (scale, soft_cap) in [(1.0, None), (3.0, None), (3.0, Some(2.0))] {
            let expected = picks.map(|Pick { row, token }| {
                let logits = lm_head.apply(&x[row as usize]).into_iter();
                let logits: Vec<_> = logits.map(|logit| naive::soft_cap(f64::from(scale) * logit, soft_cap)).collect();
                logits[token as usize] - naive::log_sum_exp(&logits)
            });
            let found =
                device.log_probs(Input::plain(&tensor), &matrix, Logits { scale, soft_cap }, &picks, None).unwrap();
            let found = crate::Cpu::read(found).unwrap();
            assert_close(device, &found, &expected);
        }
    });
}

#[test]
fn entropies_and_the_likeliest_tokens_with_ties_to_the_lower() {
    on_every_device(|device, random| {
        let x = naive::table(random, 3, 45);
        // Each token has a twin in another span.
        let lm_head = Dense::new(random, 2100, 45).twice();
        let tensor = upload(device, &x);
        let matrix = device.load_matrix(&Weights::Plain(lm_head.linear())).unwrap();
        let logits = Logits { scale: 3.0, soft_cap: None };
        for top_k in [0, 5] {
            let found = device
                .log_probs(Input::plain(&tensor), &matrix, logits, &[Pick { row: 0, token: 0 }], Some(top_k))
                .unwrap();
            let found = crate::Cpu::read(found).unwrap();
            assert_eq!(found.len(), 1 + x.len() * (1 + 2 * top_k));
            for (row, found) in x.iter().zip(found[1..].chunks(1 + 2 * top_k)) {
                let logits: Vec<f64> = lm_head.apply(row).iter().map(|logit| 3.0 * logit).collect();
                let total = naive::log_sum_exp(&logits);
                let log_probs: Vec<f64> = logits.iter().map(|logit| logit - total).collect();
                assert_close(device, &found[..1], &[-log_probs.iter().map(|value| value.exp() * value).sum::<f64>()]);
                let mut order: Vec<usize> = (0..logits.len()).collect();
                order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
                for (pair, token) in found[1..].chunks(2).zip(order) {
                    assert_eq!(pair[0], token as f64);
                    assert_close(device, &pair[1..], &[log_probs[token]]);
                }
            }
        }
    });
}

#[test]
fn rows_and_columns_of_very_different_sizes_keep_their_precision() {
    on_every_device(|device, random| {
        let sizes = [-40.0, -9.0, f64::NEG_INFINITY, 0.0, 13.0, 40.0].map(f64::exp2);
        // As after a ReLU, all inputs have one sign. One is far larger than the others.
        let mut x = naive::table(random, sizes.len(), 4000);
        for (row, size) in x.iter_mut().zip(sizes) {
            row[7] = 30.0;
            row.iter_mut().for_each(|value| *value = value.abs() * size);
        }
        let dense = Dense::new(random, 40 * sizes.len(), 4000).with_output_sizes(&sizes);
        let matrix = device.load_matrix(&Weights::Plain(dense.linear())).unwrap();
        let tensor = upload(device, &x);
        let product = device.linear(Input::plain(&tensor), &matrix).unwrap();
        for (found, row) in download(device, &product).iter().zip(&x) {
            for (found, expected) in found.chunks(40).zip(dense.apply(row).chunks(40)) {
                if expected == [0.0; 40] {
                    assert_eq!(found, expected);
                } else {
                    assert_close(device, found, expected);
                }
            }
        }
    });
}

#[cfg(target_arch = "x86_64")]
#[test]
fn the_assembly_of_winograds_tile_gives_the_bits_of_its_definition() {
    use crate::isa::winograd::PairedTile;
    use crate::isa::{Isa, LANES, PANEL, vectors};

    let Some(isa) = crate::isa::avx2::Avx2::detect() else { return };
    let mut random = fastrand::Rng::with_seed(1);
    let values = Vec::from_iter((0..2000).map(|_| random.f32() - 0.5));
    let rows = &values.as_chunks::<PANEL>().0[..3 * 4];
    let columns = &vectors(&values[400..])[..3 * PANEL];
    for accumulate in [false, true] {
        let mut found = [[0.25; LANES]; 4];
        let mut expected = found;
        isa.multiply_in_pairs(PairedTile { rows, columns, sums: &mut found, accumulate });
        PairedTile { rows, columns, sums: &mut expected, accumulate }.multiply::<_, 4, 1>(isa);
        assert_eq!(found, expected);
    }
}
