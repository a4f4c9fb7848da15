//! Element-wise functions. Each transcendental one is within a few units of f32's last place, or, where its result is
//! rounded to bf16, a small part of that rounding. Only a far tail is cut off: see [`MOST_EXPONENT`].

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E};

use super::{Element, Isa, vectors, vectors_mut};
use crate::Activation;

/// The series of `(2^x - 1) / x`, from the highest power down.
const TAYLOR: [f32; 6] = {
    let mut terms = [LN_2; 6];
    let mut power = 1;
    while power < 6 {
        terms[5 - power] = terms[6 - power] * LN_2 / (power + 1) as f32;
        power += 1;
    }
    terms
};

/// [`exp2`] stops rising at this exponent, and is 0 below its negative. So a sigmoid stops falling at 2e-24. Smaller
/// values change no sum, but their products would be subnormal, and on those Intel's processors are many times slower.
const MOST_EXPONENT: u32 = 79;
/// That of f32's exponent.
const BIAS: u32 = 127;

/// `sums += scale * terms`
#[inline(always)]
pub(crate) fn add_scaled<S: Isa>(isa: S, sums: &mut [f32], scale: f32, terms: &[f32]) {
    for (sum, term) in vectors_mut(sums).iter_mut().zip(vectors(terms)) {
        isa.store(isa.mul_add(isa.splat(scale), isa.load(term), isa.load(sum)), sum);
    }
}

/// `values *= factor`
#[inline(always)]
pub(crate) fn multiply_by<S: Isa>(isa: S, values: &mut [f32], factor: f32) {
    for values in vectors_mut(values) {
        isa.store(isa.mul(isa.load(values), isa.splat(factor)), values);
    }
}

#[inline(always)]
pub(crate) fn convert<S: Isa, E: Element>(isa: S, values: &[f32], converted: &mut [E]) {
    for (converted, values) in vectors_mut(converted).iter_mut().zip(vectors(values)) {
        E::store(isa, isa.load(values), converted);
    }
}

/// `2^x`, up to [`MOST_EXPONENT`]. It is exactly 1 at 0, and exactly 0 from minus that exponent down, which is how
/// masked scores vanish.
#[inline(always)]
pub(crate) fn exp2<S: Isa>(isa: S, x: S::Vector) -> S::Vector {
    exp2_for::<S, f32>(isa, x)
}

/// [`exp2`] for a result that will be rounded to `E`.
#[inline(always)]
fn exp2_for<S: Isa, E: Element>(isa: S, x: S::Vector) -> S::Vector {
    bounded_exp2::<S, E>(isa, isa.min(isa.splat(MOST_EXPONENT as f32), x))
}

/// [`exp2_for`], where `x` is known to be at most 127.
#[inline(always)]
pub(crate) fn bounded_exp2<S: Isa, E: Element>(isa: S, x: S::Vector) -> S::Vector {
    // The cubic of least relative error from -0.5 to 0.5. That error is 1e-4, where rounding to bf16 makes 4e-3.
    const CUBIC: [f32; 4] = [0.055_009, 0.242_211, 0.693_283, 1.0];
    // The same for the fifth degree. Its error is 9e-8.
    #[expect(clippy::approx_constant, reason = "it is fitted, and three units off ln 2")]
    const QUINTIC: [f32; 6] = [0.001_326_472_8, 0.009_671_513, 0.055_507_336, 0.240_222_42, 0.693_147, 1.0];
    // With a lesser bias the whole power reaches 0 sooner, at no cost. The coefficients make up for it.
    const SHORTFALL: f32 = (1u64 << (BIAS - MOST_EXPONENT)) as f32;
    let (whole_power, fraction) = split_exponent(isa, x, MOST_EXPONENT);
    let power = if E::PER_WORD == 2 {
        polynomial(isa, fraction, const { scaled(CUBIC, SHORTFALL) })
    } else {
        polynomial(isa, fraction, const { scaled(QUINTIC, SHORTFALL) })
    };
    isa.mul(power, whole_power)
}

const fn scaled<const N: usize>(mut values: [f32; N], factor: f32) -> [f32; N] {
    let mut index = 0;
    while index < N {
        values[index] *= factor;
        index += 1;
    }
    values
}

/// `2^x - 1`, which keeps its digits where `x` is small. `x` is at most 127.
#[inline(always)]
fn exp2_minus_one<S: Isa>(isa: S, x: S::Vector) -> S::Vector {
    let (whole_power, fraction) = split_exponent(isa, x, BIAS);
    let of_fraction = isa.mul(polynomial(isa, fraction, TAYLOR), fraction);
    isa.mul_add(whole_power, of_fraction, isa.sub(whole_power, isa.splat(1.0)))
}

/// `2^(n + bias - BIAS)` for the whole number n that is nearest to `x`, and `x - n`. From `-bias` down, both are 0.
#[inline(always)]
fn split_exponent<S: Isa>(isa: S, x: S::Vector, bias: u32) -> (S::Vector, S::Vector) {
    // Adding 1.5 * 2^23 rounds to a whole number and leaves it, with the bias, in the low bits.
    let round = isa.splat(12_582_912.0 + bias as f32);
    let x = isa.max(isa.splat(-(bias as f32)), x);
    let whole = isa.add(x, round);
    (isa.shift_bits_left(whole, 23), isa.sub(x, isa.sub(whole, round)))
}

#[inline(always)]
pub(crate) fn exp<S: Isa>(isa: S, x: S::Vector) -> S::Vector {
    exp2(isa, isa.mul(x, isa.splat(LOG2_E)))
}

/// Coefficients run from the highest power down.
#[inline(always)]
fn polynomial<S: Isa, const N: usize>(isa: S, x: S::Vector, coefficients: [f32; N]) -> S::Vector {
    let mut sum = isa.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = isa.mul_add(sum, x, isa.splat(coefficient));
    }
    sum
}

/// `numerator / (1 + e^(factor * x))`
#[inline(always)]
fn logistic<S: Isa, E: Element>(isa: S, numerator: S::Vector, factor: f32, x: S::Vector) -> S::Vector {
    let power = exp2_for::<S, E>(isa, isa.mul(x, isa.splat(factor * LOG2_E)));
    divide_for::<S, E>(isa, numerator, isa.add(isa.splat(1.0), power))
}

/// A quotient that will be rounded to `E`.
#[inline(always)]
fn divide_for<S: Isa, E: Element>(isa: S, a: S::Vector, b: S::Vector) -> S::Vector {
    if E::PER_WORD == 2 { isa.div_roughly(a, b) } else { isa.div(a, b) }
}

/// `cap * tanh(scale * x / cap)`
#[inline(always)]
pub(crate) fn soft_cap<S: Isa>(isa: S, x: S::Vector, scale: f32, cap: f32) -> S::Vector {
    let exponent = isa.mul(x, isa.splat(2.0 * LOG2_E * scale / cap));
    let growth = exp2_minus_one(isa, isa.min(isa.splat(64.0), exponent));
    isa.mul(isa.splat(cap), isa.div(growth, isa.add(growth, isa.splat(2.0))))
}

/// `activation(gate) * up`
#[inline(always)]
pub(crate) fn activate_gate<S: Isa, E: Element>(
    isa: S,
    activation: Activation,
    gate: S::Vector,
    mut up: S::Vector,
) -> S::Vector {
    if let Activation::ClampedSwiglu { limit, .. } = activation {
        up = isa.add(isa.min(isa.splat(limit), isa.max(isa.splat(-limit), up)), isa.splat(1.0));
    }
    isa.mul(activate::<S, E>(isa, activation, gate), up)
}

#[inline(always)]
pub(crate) fn activate<S: Isa, E: Element>(isa: S, activation: Activation, x: S::Vector) -> S::Vector {
    match activation {
        Activation::Silu => logistic::<S, E>(isa, x, -1.0, x),
        Activation::Relu => isa.max(isa.splat(0.0), x),
        Activation::Sigmoid => logistic::<S, E>(isa, isa.splat(1.0), -1.0, x),
        Activation::ClampedSwiglu { alpha, limit } => {
            let clamped = isa.min(isa.splat(limit), x);
            logistic::<S, E>(isa, clamped, -alpha, clamped)
        }
        Activation::GeluTanh => {
            let cubic = isa.mul(x, polynomial(isa, isa.mul(x, x), [0.044_715, 1.0]));
            logistic::<S, E>(isa, x, -2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2, cubic)
        }
        Activation::Gelu => {
            // erfc by Abramowitz and Stegun's formula 7.1.26, whose error is below 1.5e-7.
            const ERFC: [f32; 6] = [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6, 0.0];
            let size = isa.mask_bits(x, 0x7fff_ffff);
            let t = divide_for::<S, E>(isa, isa.splat(1.0), polynomial(isa, size, [0.327_591_1 * FRAC_1_SQRT_2, 1.0]));
            let bell = bounded_exp2::<S, E>(isa, isa.mul(isa.mul(x, x), isa.splat(-0.5 * LOG2_E)));
            let erfc = isa.mul(polynomial(isa, t, ERFC), bell);
            isa.mul_add(isa.mul(size, isa.splat(-0.5)), erfc, isa.max(isa.splat(0.0), x))
        }
    }
}
