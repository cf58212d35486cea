//! Checking an output: all of it for poison, and some elements against the reference.

use anyhow::{Result, ensure};
use warploom::lang::ir::{Constant, Type};
use warploom::ops::check::{Expected, compare};
use warploom::prelude::*;

use super::data::pieces;
use super::{Samples, Timer};
use crate::array::Array;
use crate::dtype::{nearest, widen};

/// A reference this much smaller than its slack is zero, but for the roundings of `f64`.
const ZERO: f64 = 1e-8;

/// The bits that are poison in a type are those from `least` on, under `mask`.
struct Poison {
    mask: u64,
    least: u64,
    value: u64,
}

impl Poison {
    /// NaN, or for integers the least or the greatest, which no result is.
    fn of(ty: Type) -> Self {
        let ones = ty.mask();
        let sign = 1 << (ty.bits() - 1);
        if ty.is_float() {
            let greatest = nearest(ty, f64::INFINITY).bits();
            // A type that saturates gives its greatest finite value, and may have an infinity after
            // that.
            let is_nan = |&bits: &u64| widen(Constant::new(ty, bits)).is_nan();
            let least = (greatest..sign)
                .find(is_nan)
                .expect("every float has a NaN");
            Self {
                mask: sign - 1,
                least,
                value: sign - 1,
            }
        } else {
            let value = if ty.is_signed() { sign } else { ones };
            Self {
                mask: 0,
                least: 1,
                value,
            }
        }
    }
}

/// What an element holds that a run has not written.
pub fn unwritten(ty: Type) -> Expected {
    super::exactly(widen(Constant::new(ty, Poison::of(ty).value)))
}

#[kernel]
fn spoil<T: Integer>(value: Val<u64>, out: Out<T>) {
    for index in out.owned_indices() {
        out[index] = value.cast::<T>();
    }
}

#[kernel]
fn find_poison<T: Integer>(
    out: In<T>,
    mask: Val<u64>,
    least: Val<u64>,
    value: Val<u64>,
    first: InOut<u32>,
) {
    for index in out.owned_indices() {
        let bits = out[index].cast::<u64>();
        if (bits & mask) >= least || bits == value {
            first.atomic_min(0, index);
        }
    }
}

#[kernel]
fn pick<T: Integer>(out: In<T>, indices: In<u32>, picked: Out<u64>) {
    for sample in picked.owned_indices() {
        picked[sample] = out[indices[sample]].cast::<u64>();
    }
}

pub fn poison(Timer { device, stream, .. }: &Timer, out: &mut Array) -> Result<()> {
    let ty = out.spec.ty;
    let value = Poison::of(out.spec.ty).value;
    pieces(out.spec.count()).try_for_each(|piece| {
        with_type!(ty, T in bits => {
            Ok(spoil::compile::<T>(device)?.launch(stream, value, out.flat()?.slice(0, piece)?)?)
        })
    })
}

pub fn all_written(Timer { device, stream, .. }: &Timer, out: &mut Array) -> Result<()> {
    let ty = out.spec.ty;
    let Poison { mask, least, value } = Poison::of(out.spec.ty);
    for piece in pieces(out.spec.count()) {
        let mut first = stream.upload(&[u32::MAX], [1])?;
        with_type!(ty, T in bits => {
            let elements = out.flat()?.slice(0, piece.clone())?;
            Ok(find_poison::compile::<T>(device)?.launch(stream, elements.view(), mask, least, value, &mut first)?)
        })?;
        let first = stream.download(&first)?[0];
        ensure!(
            first == u32::MAX,
            "element {} is NaN, or was not written",
            piece.start + first as usize
        );
    }
    Ok(())
}

/// The relative error of the sampled elements, or why they are wrong.
pub fn error(
    Timer { device, stream, .. }: &Timer,
    out: &mut Array,
    samples: &Samples,
    max_error: f64,
) -> Result<f64> {
    let ty = out.spec.ty;
    let mut compared = Vec::new();
    for piece in pieces(out.spec.count()) {
        let samples = Vec::from_iter(samples.0.iter().filter(|(index, _)| piece.contains(index)));
        let indices = Vec::from_iter(
            samples
                .iter()
                .map(|(index, _)| (index - piece.start) as u32),
        );
        let indices = stream.upload(&indices, [samples.len()])?;
        let mut picked = stream.alloc([samples.len()])?;
        with_type!(ty, T in bits => {
            let elements = out.flat()?.slice(0, piece)?;
            Ok(pick::compile::<T>(device)?.launch(stream, elements.view(), &indices, &mut picked)?)
        })?;
        let picked = samples.into_iter().zip(stream.download(&picked)?);
        compared.extend(
            picked.map(|(&(index, expected), bits)| (index, Constant::new(ty, bits), expected)),
        );
    }
    judge(ty, &compared, max_error)
}

fn judge(ty: Type, elements: &[(usize, Constant, Expected)], max_error: f64) -> Result<f64> {
    ensure!(!elements.is_empty(), "no element was compared");
    if ty.is_float() {
        with_type!(ty, T in [e4m3, e5m2, bf16, f16, f32, f64] => {
            Ok(compare(elements.iter().map(|&(at, got, expected)| ([at], T::from_raw_bits(got.bits()), expected)))?)
        })?;
    } else {
        for &(at, got, Expected { value, slack }) in elements {
            ensure!(
                (widen(got) - value).abs() <= slack + 0.5,
                "the element at [{at}] is {got}, and should be {value}"
            );
        }
    }

    let norm = |part: &dyn Fn(f64, Expected) -> f64| {
        let finite = elements
            .iter()
            .filter(|(_, got, _)| widen(*got).is_finite());
        finite
            .map(|&(_, got, expected)| part(widen(got), expected).powi(2))
            .sum::<f64>()
            .sqrt()
    };
    // A sampled token may be any of a range, whose middle is no more right than its ends.
    let is_range = |it: Expected| ty.is_integer() && it.slack > 1.0;
    let error = norm(&|got, it| if is_range(it) { 0.0 } else { got - it.value });
    let size = norm(&|_, it| it.value);
    if size <= ZERO * norm(&|_, it| it.slack) {
        // Terms that cancel, as in the gradient of a softmax over one key, leave nothing to be
        // relative to.
        return Ok(error);
    }
    // Eight bits, or subnormal numbers, are further off than the bound even when each is rounded right.
    let rounding = 2.0 * norm(&|_, it| widen(nearest(ty, it.value)) - it.value);
    ensure!(
        error <= rounding.max(max_error * size),
        "the relative error is {:.1e}",
        error / size
    );
    Ok(error / size)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(ty: Type, got: f64, value: f64, slack: f64) -> Result<f64> {
        judge(
            ty,
            &[(0, nearest(ty, got), Expected { value, slack })],
            crate::problem::MAX_ERROR,
        )
    }

    #[test]
    fn a_true_zero_is_held_to_its_slack_alone() {
        assert!(verdict(Type::F32, 1e-7, 0.0, 1e-6).is_ok());
        assert!(verdict(Type::F32, 1e-5, 0.0, 1e-6).is_err());
    }

    #[test]
    fn a_wide_slack_does_not_excuse_a_large_error() {
        assert!(verdict(Type::F32, 1.1, 1.0, 100.0).is_err());
    }

    #[test]
    fn an_integer_must_be_the_nearest() {
        assert!(verdict(Type::I8, 127.0, 126.6, 0.0).is_ok());
        assert!(verdict(Type::I8, 126.0, 126.6, 0.0).is_err());
    }

    #[test]
    fn just_the_nans_are_a_floats_poison() {
        for ty in [Type::E4M3, Type::E5M2, Type::F16, Type::BF16] {
            let Poison { mask, least, .. } = Poison::of(ty);
            assert!(
                (0..=ty.mask())
                    .all(|bits| (bits & mask >= least) == widen(Constant::new(ty, bits)).is_nan()),
                "{ty}"
            );
        }
    }
}
