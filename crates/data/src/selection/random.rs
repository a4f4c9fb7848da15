//! The permutations that PyTorch and NumPy draw, so that a sample here is the sample there.

use std::collections::HashMap;

use rand_mt::Mt;

/// The first `take` of `torch.randperm(n, generator=torch.Generator().manual_seed(seed))`, in memory for those alone.
pub(super) fn torch_randperm(n: u64, take: u64, seed: u64) -> Vec<u64> {
    let mut random = Mt::new(seed as u32);
    if n < u64::from(u32::MAX / 20) {
        let mut moved = HashMap::new();
        let draw = |i| {
            let j = i + u64::from(random.next_u32()) % (n - i);
            let displaced = moved.remove(&i).unwrap_or(i);
            if i == j { displaced } else { moved.insert(j, displaced).unwrap_or(j) }
        };
        return (0..take).map(draw).collect();
    }
    // From that size on PyTorch draws 64 bits, and shuffles from the inside out.
    let mut front = vec![0; take as usize];
    for i in 0..n {
        let j = (u64::from(random.next_u32()) << 32 | u64::from(random.next_u32())) % (i + 1);
        if j < take {
            if i < take {
                front[i as usize] = front[j as usize];
            }
            front[j as usize] = i;
        }
    }
    front
}

/// `numpy.random.default_rng(0).permutation(n)`, for `n` below 2^32.
pub(super) fn numpy_permutation(n: u64) -> Vec<u64> {
    const MULTIPLIER: u128 = 0x2360_ed05_1fc6_5da4_4385_df64_9fcc_f645;
    // PCG64's state and increment once NumPy has seeded it with 0.
    const INCREMENT: u128 = 87_136_372_517_582_989_555_478_159_403_783_844_777;
    let mut state: u128 = 35_399_562_948_360_463_058_890_781_895_381_311_971;

    let outputs = std::iter::repeat_with(|| {
        state = state.wrapping_mul(MULTIPLIER).wrapping_add(INCREMENT);
        ((state >> 64) as u64 ^ state as u64).rotate_right((state >> 122) as u32)
    });
    let mut draws = outputs.flat_map(|output| [output & 0xffff_ffff, output >> 32]);
    let mut order: Vec<u64> = (0..n).collect();
    for i in (1..n).rev() {
        let mask = u64::MAX >> i.leading_zeros();
        let j = draws.by_ref().map(|draw| draw & mask).find(|&j| j <= i).expect("the generator never ends");
        order.swap(i as usize, j as usize);
    }
    order
}

#[cfg(test)]
mod tests {
    /// PyTorch 2.16 takes 2 GB to draw these.
    #[test]
    fn a_sample_of_very_many_rows_is_that_of_torch() {
        assert_eq!(super::torch_randperm(220_000_000, 4, 3), [50_815_193, 116_864_026, 18_612_126, 8_421_410]);
    }
}
