//! Weights of 4 or 8 bits, which become 16-bit floats in registers.

use std::marker::PhantomData;

use warploom_runtime::lang::{
    Accumulator, Dim, Distribution, Half, In, Integer, Layout, Order, SharedTile, Tile, Val, branch,
};
use warploom_runtime::{Arguments, Result, ensure};

use super::compose::{Arithmetic, MainLoop, Step};
use super::format::checked;
use super::matrices::Scratch;
use super::{Format, Matrices, Weights};

/// The neighbours along K that a lane has of one column, and so the unit of a group.
const RUN: u32 = 16;
/// The depth that a warp converts at once.
const SLICE: u32 = 4 * RUN;

/// What quantised weights are stored in: `i8`, or `u8` for two of 4 bits, the first in the low half.
pub trait Quantum: Integer {
    /// The bits of a weight.
    const BITS: u32;
    /// The zero point of weights that are given none.
    const ZERO: f32;
}

impl Quantum for i8 {
    const BITS: u32 = 8;
    const ZERO: f32 = 0.0;
}

impl Quantum for u8 {
    const BITS: u32 = 4;
    const ZERO: f32 = 8.0;
}

/// Weights `[n, k]` that stand for `(weight − zero point) · scale`, rounded to A's type. Each group of neighbours along K
/// has a scale and a zero point.
///
/// For B, `run` takes `(weights, scales)` or `(weights, scales, zero points)`. The last two are `[n, ⌈k / group⌉]`, with
/// one zero point in each element. Without them, zero is 0 for 8 bits and 8 for 4.
#[derive(Clone, Copy, Debug)]
pub struct Quantized<Q> {
    group: usize,
    is_whole_row: bool,
    weights: PhantomData<Q>,
}

impl<Q> Quantized<Q> {
    pub(super) fn new(group: usize, k: usize) -> Self {
        Self { group, is_whole_row: group >= k, weights: PhantomData }
    }
}

impl<T: Half, Q: Quantum> Format<T> for Quantized<Q> {
    type B = Q;
    /// The zero points are empty if there are none.
    type Scales = (In<T, 3>, In<Q, 3>);

    fn name(&self) -> String {
        format!("{}-int{}-group{}", T::TYPE, Q::BITS, self.group)
    }

    fn arithmetic(&self, [a, _]: [Order; 2]) -> Arithmetic {
        Arithmetic { b_bits: Q::BITS, b_instructions: Some(4.0), ..Arithmetic::of::<T>([a, Order::ColumnMajor]) }
    }

    fn check(&self, _: usize, k: usize, _: u32) -> Result<()> {
        let group = self.group;
        let is_possible = group > 0 && (self.is_whole_row || group.is_multiple_of(RUN as usize));
        ensure!(
            is_possible,
            "gemm",
            "a group of weights is a multiple of {RUN} or all of K, which is {k}, and not {group}"
        );
        Ok(())
    }

    fn main_loop(&self, (scales, zeros): Self::Scales, batches: Val<u32>, k: Val<u32>) -> impl MainLoop<T, Q> {
        let group = (!self.is_whole_row).then_some(self.group as u32);
        // K is never so large. With a value that it cannot see, `ptxas` masks a weight and sets its exponent in one step.
        let exponents = [0, 1].map(|index| k.eq(u32::MAX).select(k, Group::base::<Q>(index).to_bits()));
        Dequantizing { exponents, scales: scales.with_extent(0, batches), zeros: zeros.with_extent(0, batches), group }
    }
}

fn bind<'a, T: Half, Q: Quantum>(
    format: &Quantized<Q>,
    (scales, zeros): (Matrices<'a, T>, Option<Matrices<'a, Q>>),
    batches: usize,
    [_, n, k]: [usize; 3],
) -> Result<Arguments<'a, (In<T, 3>, In<Q, 3>)>> {
    let shape = [n, k.div_ceil(format.group)];
    let zeros = match zeros {
        Some(zeros) => checked("the tensor of zero points", zeros, batches, shape)?,
        None => Scratch::new(None).take([batches, 0, 0])?.read_only(),
    };
    Ok(Arguments::new((checked("the tensor of scales", scales, batches, shape)?, zeros)))
}

macro_rules! weights {
    ($(($($zeros:ident)?): $given:expr;)*) => {$(
        impl<'a, T: Half, Q: Quantum, B, S $(, $zeros)?> Weights<'a, T, Quantized<Q>> for (B, S $(, $zeros)?)
        where
            B: Into<Matrices<'a, Q>> + Copy,
            S: Into<Matrices<'a, T>>,
            $($zeros: Into<Matrices<'a, Q>>,)?
        {
            fn matrices(&self) -> Matrices<'a, Q> {
                self.0.into()
            }

            fn scales(self, format: &Quantized<Q>, batches: usize, mnk: [usize; 3]) -> Result<Arguments<'a, (In<T, 3>, In<Q, 3>)>> {
                bind(format, $given(self), batches, mnk)
            }
        }
    )*};
}

weights! {
    (): |(_, scales): (B, S)| (scales.into(), None);
    (Z): |(_, scales, zeros): (B, S, Z)| (scales.into(), Some(zeros.into()));
}

struct Dequantizing<T, Q> {
    scales: In<T, 3>,
    zeros: In<Q, 3>,
    /// None where a row is one group.
    group: Option<u32>,
    /// The bits of each [`Group::base`].
    exponents: [Val<u32>; 2],
}

/// What turns the weights of one group into floats.
///
/// A byte goes to the top of an `f32`'s fraction. With an exponent to suit, a weight's bits there are a power of two plus
/// the weight, from which one fused multiply-add gives its value exactly.
#[derive(Clone, Copy)]
struct Group {
    scale: Val<f32>,
    /// For each weight of a byte.
    addends: [Val<f32>; 2],
}

impl Group {
    /// The power of two for a byte's `index`th weight. A signed one is counted from its least value.
    fn base<Q: Quantum>(index: u32) -> f32 {
        (256 >> (index * Q::BITS)) as f32
    }

    fn new<Q: Quantum>(scale: Val<f32>, zero: Val<f32>) -> Self {
        let least = if Q::TYPE.is_signed() { -128.0 } else { 0.0 };
        Self { scale, addends: [0, 1].map(|index| (least - Self::base::<Q>(index) - zero) * scale) }
    }

    fn weights<Q: Quantum>(self, word: Val<u32>, exponents: [Val<u32>; 2]) -> impl Iterator<Item = Val<f32>> {
        let word = if Q::TYPE.is_signed() { word ^ 0x8080_8080 } else { word };
        [word << 15, word << 7, word >> 1, word >> 9].into_iter().flat_map(move |bits| {
            (0..8 / Q::BITS).map(move |index| {
                let mask = ((1 << Q::BITS) - 1) << (15 + index * Q::BITS);
                let float = ((bits & mask) | exponents[index as usize]).bitcast::<f32>();
                float.mul_add(self.scale, self.addends[index as usize])
            })
        })
    }
}

impl<T: Half, Q: Quantum> Dequantizing<T, Q> {
    /// For each of this lane's columns, the group of its run in the slice from `depth` on.
    fn groups(&self, step: Step, columns: u32, depth: Val<u32>) -> Vec<Group> {
        let lanes = Distribution::warp_operand([columns, 4], 1);
        let places = Tile::from_fn(&lanes, |[_, run]| self.group.map_or(0.into(), |group| (depth + run * RUN) / group));
        let (rows, place) = (lanes.reduced(Dim::Columns), places.values()[0]);
        let (origin, batch) = ((step.origin[1], place), |layout: Layout| layout.freeze(0, step.batch));
        let scales = self.scales.transform::<2>(batch).window(origin, rows.shape()).load(&rows);
        let zeros = branch(self.zeros.shape()[1].ne(0), |has_zeros| match has_zeros {
            true => self.zeros.transform::<2>(batch).window(origin, rows.shape()).load(&rows).cast::<f32>(),
            false => Tile::filled(&rows, Q::ZERO),
        });
        scales.values().iter().zip(zeros.values()).map(|(scale, &zero)| Group::new::<Q>(scale.cast(), zero)).collect()
    }
}

impl<T: Half, Q: Quantum> MainLoop<T, Q> for Dequantizing<T, Q> {
    fn packing(&self) -> u32 {
        8 / Q::BITS
    }

    fn step(&self, acc: &Accumulator, a: &SharedTile<T>, b: &SharedTile<Q>, step: Step) {
        let ([rows, depth], words, per_word) = (a.shape(), b.t().bitcast::<u32>(), 32 / Q::BITS);
        let ([columns, _], lane_words) = (words.shape(), RUN / per_word);
        // Slices that are known to lie in one group share its loads, and all loads come first.
        let span = 1 << self.group.map_or(depth, |group| group | depth).trailing_zeros().max(SLICE.ilog2());
        let groups = Vec::from_iter(
            (0..depth).step_by(span as usize).map(|at| self.groups(step, columns, step.index * depth + at)),
        );
        for at in (0..depth).step_by(SLICE as usize) {
            let packed = Distribution::warp_operand([columns, SLICE / per_word], lane_words);
            let packed = words.part([0, at / per_word], packed.shape()).load(&packed);
            let runs = packed.values().chunks(lane_words as usize).zip(&groups[(at / span) as usize]);
            let weights =
                runs.flat_map(|(words, group)| words.iter().flat_map(|&word| group.weights::<Q>(word, self.exponents)));
            let weights =
                Tile::from_values(&Distribution::warp_operand([columns, SLICE], RUN), weights.map(Val::cast).collect());
            acc.mma(&a.part([0, at], [rows, SLICE]), &weights.t());
        }
    }
}
