//! The online softmax: each row's running max and sum, as the K/V tiles go by.
//!
//! It differs from the textbook's in two ways:
//! - The row max is lazy, as in FlashAttention-4. It moves only when a score exceeds it by
//!   [`RESCALE_THRESHOLD`], so O is seldom rescaled.
//! - In `bf16` and `f32`, P is scaled down by a power of two, so that P·V cannot overflow an `f32`
//!   however large V is. In `e4m3` it is scaled up to the top of that type's range, and its max is not
//!   lazy, so that the largest weight is exact.

use std::f32::consts::{LN_2, LOG2_E};
use std::ops::Add;

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{
    Accumulator, Dim, Distribution, Fragments, Half, PackedVar, Tile, TileVar, Val, Var, Vector,
    bf16, f16, fail, sync_warp, when,
};

use super::{Step, warp_any};

/// How far a score may exceed its row's max, in the log₂ domain.
const RESCALE_THRESHOLD: u32 = 6;
/// The binade that a huge row max is scaled down to, in the log₂ domain. Neighbouring `f32`s are 16
/// apart there.
const HUGE_LOG2: u32 = 27;
/// P is at most two to this power: the threshold, and what the rounding of a row max adds where
/// scores are still that close together.
const MAX_P_LOG2: u32 = RESCALE_THRESHOLD + 4;

/// The largest P in `e4m3` is two to this power.
const E4M3_UPSCALE_LOG2: i32 = 8;

/// The softmax of rows whose scores come a tile at a time, for the product of its weights P with V.
pub struct OnlineSoftmax {
    /// Like the scores, it lacks the fused scale.
    row_max: TileVar<f32>,
    /// Each thread's own part of the row sums.
    row_sum: TileVar<f32>,
    /// The softmax scale, if the scores still lack it.
    fused_scale: Option<FusedScale>,
    /// P is divided by two to this power.
    downscale_log2: Val<i32>,
    /// What P is rounded to.
    weights: Type,
}

/// A positive factor of the scores.
#[derive(Clone, Copy)]
enum FusedScale {
    Constant(f32),
    Variable(Var<f32>),
}

/// The state of an [`OnlineSoftmax`] after a row's last key, before the row sums are reduced across
/// threads.
pub(crate) struct UnreducedStats {
    row_max: Tile<f32>,
    row_sum: Tile<f32>,
    /// What undoes the scaling down of P.
    upscale: Val<f32>,
}

/// Each row's max, and its sum of `exp(S − row max)`.
pub(crate) struct SoftmaxStats {
    pub(crate) row_max: Tile<f32>,
    pub(crate) row_sum: Tile<f32>,
    /// What takes this warp's O to that row max.
    o_correction: Tile<f32>,
    /// Whether the row sees none of this warp's keys.
    is_fully_masked: Tile<bool>,
}

/// The product, with no instruction for a factor of one.
pub(crate) fn times(a: Val<f32>, b: Val<f32>) -> Val<f32> {
    match (a.constant(), b.constant()) {
        (Some(1.0), _) => b,
        (_, Some(1.0)) => a,
        _ => a * b,
    }
}

/// So many rows of one MMA's columns. Row sums stay so wide until the end, and so need no shuffle
/// before it.
fn fragment_shape(rows: u32) -> [u32; 2] {
    [rows, Fragments::current().shape()[1]]
}

/// Combines the fragments of each row into one, within each thread.
fn fold_fragments(tile: &Tile<f32>, combine: fn(Val<f32>, Val<f32>) -> Val<f32>) -> Tile<f32> {
    let [rows, columns] = tile.shape();
    let shape @ [_, width] = fragment_shape(rows);
    let fragment = |index: u32| tile.piece([0, index * width], shape);
    (1..columns / width).fold(fragment(0), |total, index| {
        total.zip(&fragment(index), combine)
    })
}

/// The greatest of each row of a tile of S.
pub(crate) fn row_max(scores: &Tile<f32>) -> Tile<f32> {
    fold_fragments(scores, Val::max).reduce(Dim::Columns, Val::max)
}

/// A row max that can be subtracted from −∞: zero for a row that has seen no key.
pub(crate) fn zero_if_masked(row_max: Val<f32>) -> Val<f32> {
    row_max.eq(f32::NEG_INFINITY).select(0.0, row_max)
}

/// The greatest finite value of `bf16`, `f16` or `f32`.
pub(crate) fn max_finite(element: Type) -> f32 {
    match element {
        Type::BF16 => bf16::MAX.to_f32(),
        Type::F16 => f16::MAX.to_f32(),
        _ => f32::MAX,
    }
}

/// An element of O, clamped to a `bound` if it is so near that only the rounding of P can have
/// taken it past.
pub(crate) fn saturate(value: Val<f32>, bound: Val<f32>) -> Val<f32> {
    value
        .abs()
        .lt(bound * (1.0 + 1.0 / 128.0))
        .select(value.clamp(-bound, bound), value)
}

/// Two to a power, by its exponent field.
fn power_of_two(log2: Val<i32>) -> Val<f32> {
    ((log2 + 127) << 23).bitcast()
}

/// The power of two that takes a value into the binade of 2^`log2`, or a positive `limit` if that is
/// less.
pub(crate) fn power_of_two_towards(log2: u32, value: Val<f32>, limit: Val<f32>) -> Val<f32> {
    let exponent = value.bitcast::<u32>() & f32::INFINITY.to_bits();
    // Positive floats are ordered as their bits are, and so is an exponent that overflows here.
    (((2 * 127 + log2) << 23) - exponent)
        .min(limit.bitcast::<u32>())
        .bitcast()
}

/// True if any of a wave's elements is infinite or NaN, and also for some large ones. Each packed
/// FMA takes in four elements.
pub(crate) fn may_be_non_finite<T: Half>(tile: &Tile<T>) -> Val<bool> {
    let zero = Vector::<T, 2>::splat(Val::nearest(0.0));
    let take_in = |sum, four: &[Val<T>]| {
        Vector([four[0], four[1]]).pair_mul_add(Vector([four[2], four[3]]), sum)
    };
    let Vector([low, high]) = tile.values().chunks(4).fold(zero, take_in);
    (!(low.cast::<f32>() + high.cast::<f32>()).is_finite()).wave_any()
}

impl OnlineSoftmax {
    /// For weights that are rounded to `T`, tiles of S in this distribution, and rows of up to
    /// `max_keys` keys. A `scale` is a positive factor that the scores lack, and costs nothing.
    #[track_caller]
    pub fn new<T: Half>(scores: &Distribution, max_keys: Val<u32>, scale: Option<f32>) -> Self {
        Self::of(T::TYPE, scores, max_keys, scale)
    }

    /// The same for weights of any type that attention has.
    #[track_caller]
    pub(crate) fn of(
        weights: Type,
        scores: &Distribution,
        max_keys: Val<u32>,
        scale: Option<f32>,
    ) -> Self {
        if scale.is_some_and(|scale| !(f32::MIN_POSITIVE..=f32::MAX).contains(&scale)) {
            fail("the scale of an online softmax must be positive and finite");
        }
        // A row of P then sums to less than one. The range of `f16` is too small to overflow an
        // `f32`.
        let downscale_log2 = match weights {
            Type::BF16 | Type::F32 => ((MAX_P_LOG2 + 32) - max_keys.leading_zeros()).bitcast(),
            Type::E4M3 => (-E4M3_UPSCALE_LOG2).into(),
            _ => 0.into(),
        };
        let fragment = fragment_shape(scores.shape()[0]);
        Self {
            row_max: TileVar::new(&Tile::filled(
                &scores.reduced(Dim::Columns),
                f32::NEG_INFINITY,
            )),
            row_sum: TileVar::new(&Tile::filled(scores, 0.0).piece([0, 0], fragment)),
            fused_scale: scale.map(FusedScale::Constant),
            downscale_log2,
            weights,
        }
    }

    /// The same with a fused scale that is [set](Self::set_scale) for each tile of queries.
    pub(crate) fn with_variable_scale(self) -> Self {
        Self {
            fused_scale: Some(FusedScale::Variable(Var::new(1.0))),
            ..self
        }
    }

    /// Changes a variable scale, between a reset and the next scores.
    pub(crate) fn set_scale(&self, scale: Val<f32>) {
        if let Some(FusedScale::Variable(variable)) = self.fused_scale {
            variable.set(scale);
        }
    }

    /// Takes in one step's scores, which are −∞ where they are hidden, and gives their weights. Where
    /// a row max moves, it rescales the step's output.
    pub fn weights(&self, step: &Step, scores: &Tile<f32>) -> Tile<f32> {
        if step.is_first {
            self.start(scores, &row_max(scores))
        } else {
            self.update(scores, step.output, &|| _ = step.output())
        }
    }

    /// The sums of weighted values, divided by their rows' sums and rounded: zeros for a row whose
    /// scores were all hidden. It then starts again, for other rows.
    pub fn finish<T: Half>(&self, output: &Accumulator) -> Tile<T> {
        let stats = self.take_and_reset().reduce(None);
        stats.normalized(&output.get(), 0, &stats.o_scales())
    }

    fn scale(&self) -> Val<f32> {
        match self.fused_scale {
            Some(FusedScale::Constant(scale)) => scale.into(),
            Some(FusedScale::Variable(scale)) => scale.get(),
            None => 1.0.into(),
        }
    }

    /// What takes sums that go with one row max to another.
    fn correction(&self, old_max: &Tile<f32>, new_max: &Tile<f32>) -> Tile<f32> {
        old_max.zip(new_max, |old_max, new_max| {
            let correction = times(old_max - new_max, self.scale()).fast_exp();
            old_max.eq(f32::NEG_INFINITY).select(1.0, correction)
        })
    }

    /// The same from an earlier row max to the present one.
    pub(crate) fn correction_since(&self, old_max: &Tile<f32>) -> Tile<f32> {
        self.correction(old_max, &self.row_max.get())
    }

    /// One element of P.
    fn exp(&self, score: Val<f32>, row_max: Val<f32>) -> Val<f32> {
        let downscale = self.downscale_log2.cast::<f32>();
        if self.fused_scale.is_none() {
            let lowered = score - zero_if_masked(row_max);
            // In the exponent, the downscale would cost an `f32` some of its bits.
            return match self.weights {
                Type::F32 => lowered.fast_exp() * power_of_two(-self.downscale_log2),
                _ => lowered.mul_add(LOG2_E, -downscale).fast_exp2(),
            };
        }
        // For a row that has seen no key, any finite number will do in place of −∞.
        let row_max = row_max.max(f32::MIN);
        // For a huge row max, the rounding of its scaled value could overflow `exp2`, and would lose
        // the downscale. A smaller factor takes the scale's place there. Scores so large are too far
        // apart for that to change P.
        let scale_log2 = (self.scale() * LOG2_E).min(f32::MAX);
        let factor = power_of_two_towards(HUGE_LOG2, row_max, scale_log2);
        score
            .mul_add(factor, -row_max.mul_add(factor, downscale))
            .fast_exp2()
    }

    /// Takes in the first tile of S, with its [`row_max`], and gives its P. There is nothing to
    /// rescale yet.
    pub(crate) fn start(&self, scores: &Tile<f32>, row_max: &Tile<f32>) -> Tile<f32> {
        let p = scores.zip(row_max, |score, row_max| self.exp(score, row_max));
        self.row_sum.set(&fold_fragments(&p, Add::add));
        self.row_max.set(row_max);
        p
    }

    /// Takes in a tile of S, and gives its P. Where a row max moves, `acc_o` is rescaled, after
    /// `wait_for_o` has waited for any MMA that still writes it.
    pub(crate) fn update(
        &self,
        scores: &Tile<f32>,
        acc_o: &Accumulator,
        wait_for_o: &dyn Fn(),
    ) -> Tile<f32> {
        let rescale = |needs_rescale, correction: &dyn Fn() -> Tile<f32>| {
            wait_for_o();
            when(needs_rescale, || acc_o.set(&(acc_o.get() * correction())));
        };
        self.update_and(scores, rescale).0
    }

    /// Takes in a tile of S, and gives its P, and what each row of O must first be multiplied by.
    pub(crate) fn update_apart(&self, scores: &Tile<f32>) -> (Tile<f32>, Tile<f32>) {
        self.update_and(scores, |_, correction| correction())
    }

    /// `then` is told whether any of the warp's rows of O must be rescaled, and by what.
    fn update_and<R>(
        &self,
        scores: &Tile<f32>,
        then: impl FnOnce(Val<bool>, &dyn Fn() -> Tile<f32>) -> R,
    ) -> (Tile<f32>, R) {
        let old_max = self.row_max.get();
        let tile_max = row_max(scores);
        let threshold = match self.weights {
            Type::E4M3 => 0.0.into(),
            _ => (Val::from(RESCALE_THRESHOLD as f32 * LN_2) / self.scale()).min(f32::MAX),
        };
        let moves = |tile_max: Val<f32>, old_max: Val<f32>| (tile_max - old_max).gt(threshold);
        let new_max = tile_max.zip(&old_max, |tile_max, old_max| {
            moves(tile_max, old_max).select(tile_max, old_max)
        });

        let p = scores.zip(&new_max, |score, row_max| self.exp(score, row_max));
        let tile_sum = fold_fragments(&p, Add::add);

        // A row that has seen no key has nothing to rescale.
        let needs_rescale = warp_any(&tile_max.zip(&old_max, |tile_max, old_max| {
            moves(tile_max, old_max) & old_max.ne(f32::NEG_INFINITY)
        }));
        let correction = || self.correction(&old_max, &new_max);
        // The usual case is added before the branch, where the additions fill the time between the
        // exponentials.
        let old_sum = self.row_sum.get();
        self.row_sum.set(&(&old_sum + &tile_sum));

        // A warpgroup waits as one, so the wait is outside the branches. `ptxas` hoists it to the
        // start of its basic block, which the first branch puts after the exponentials. `sync_warp`
        // keeps that branch from being predicated away.
        when(needs_rescale, || {
            self.row_sum.set(&(&old_sum * &correction() + &tile_sum));
            sync_warp();
        });
        let result = then(needs_rescale, &correction);
        self.row_max.set(&new_max);
        (p, result)
    }

    /// Each row's max, and its sum in a fragment's columns, for other threads to go on from.
    pub(crate) fn state(&self) -> [&TileVar<f32>; 2] {
        [&self.row_max, &self.row_sum]
    }

    /// Its state. It then starts again, for the next tile of queries.
    pub(crate) fn take_and_reset(&self) -> UnreducedStats {
        let row_max = self
            .row_max
            .get()
            .map(|row_max| times(row_max, self.scale()));
        let row_sum = self.row_sum.get();
        let upscale = power_of_two(self.downscale_log2);
        self.row_max.set(&row_max.map(|_| f32::NEG_INFINITY.into()));
        self.row_sum.set(&row_sum.map(|_| 0.0.into()));
        UnreducedStats {
            row_max,
            row_sum,
            upscale,
        }
    }
}

impl UnreducedStats {
    /// Sums each row across its threads. A row's sink is one more score, with no value.
    pub(crate) fn reduce(&self, sinks: Option<Tile<f32>>) -> SoftmaxStats {
        let row_sum = self
            .row_sum
            .sum(Dim::Columns)
            .map(|sum| times(sum, self.upscale));
        let stats = SoftmaxStats {
            o_correction: self.row_max.map(|_| self.upscale),
            is_fully_masked: row_sum.map(|sum| sum.eq(0.0)),
            row_max: self.row_max.clone(),
            row_sum,
        };
        let Some(sinks) = sinks else { return stats };
        let own = [stats.row_max.clone(), stats.row_sum.clone()];
        stats.combined(&[own, [sinks, stats.row_sum.map(|_| 1.0.into())]])
    }
}

impl SoftmaxStats {
    /// Those over all these pairs of a row max and a row sum, among which is its own. An LSE would
    /// not do in place of a pair: a large row max rounds the logarithm of the sum away.
    pub(crate) fn combined(&self, parts: &[[Tile<f32>; 2]]) -> Self {
        let row_max = parts[1..]
            .iter()
            .fold(parts[0][0].clone(), |row_max, [part_max, _]| {
                row_max.max(part_max)
            });
        let correction =
            |part_max: &Tile<f32>| (part_max - &row_max.map(zero_if_masked)).map(Val::fast_exp);
        let corrected = |[part_max, part_sum]: &[Tile<f32>; 2]| part_sum * &correction(part_max);
        let row_sum = parts[1..]
            .iter()
            .fold(corrected(&parts[0]), |row_sum, part| {
                row_sum + corrected(part)
            });
        let o_correction = self.o_correction.zip(&correction(&self.row_max), times);
        Self {
            row_max,
            row_sum,
            o_correction,
            is_fully_masked: self.is_fully_masked.clone(),
        }
    }

    /// What normalises each row of this warp's O: zero for a row that sees no key.
    pub(crate) fn o_scales(&self) -> Tile<f32> {
        self.row_sum.zip(&self.o_correction, |sum, correction| {
            sum.eq(0.0).select(0.0, correction * sum.fast_recip())
        })
    }

    /// Some rows of O, from `first_row` on, changed so that times their `scales` they are finite
    /// `element`s wherever the result should be. A row that sees no key gets zeros, even beside a
    /// NaN in V, and a mean of finite values is kept from rounding up to infinity.
    fn fix_non_finite(
        &self,
        o: &Tile<f32>,
        first_row: u32,
        scales: &Tile<f32>,
        element: Type,
    ) -> Tile<f32> {
        let clamped = o.zip(
            &(scales.abs().map(Val::fast_recip) * max_finite(element)),
            saturate,
        );
        let is_fully_masked = self.is_fully_masked.piece([first_row, 0], scales.shape());
        clamped.zip(&is_fully_masked, |value, is_masked| {
            is_masked.select(0.0, value)
        })
    }

    /// Applies [`Self::fix_non_finite`] to O in the few tiles that need it.
    pub(crate) fn sanitize(&self, acc_o: &Accumulator, scales: &Tile<f32>, element: Type) {
        let magnitudes = fold_fragments(&acc_o.get().abs(), Add::add) * scales.abs();
        let needs_fixing =
            warp_any(&magnitudes.map(|magnitude| !magnitude.lt(max_finite(element))));
        when(needs_fixing, || {
            acc_o.set(&self.fix_non_finite(&acc_o.get(), 0, scales, element))
        });
    }

    /// A subtile of O times its rows' `scales`, rounded, and [fixed](Self::fix_non_finite) in the
    /// few tiles that need it. Checking the rounded pairs takes a quarter of the instructions of
    /// [`Self::sanitize`].
    pub(crate) fn normalized<T: Half>(
        &self,
        o: &Tile<f32>,
        first_row: u32,
        scales: &Tile<f32>,
    ) -> Tile<T> {
        let scales = scales.piece([first_row, 0], [o.shape()[0], 1]);
        let rounded = PackedVar::<T>::new(&(o * &scales).cast());
        when(may_be_non_finite(&rounded.get()), || {
            rounded.set(&(self.fix_non_finite(o, first_row, &scales, T::TYPE) * &scales).cast());
        });
        rounded.get()
    }

    /// Each row's LSE: −∞ if it sees no key.
    pub(crate) fn lse(&self) -> Tile<f32> {
        self.row_max.zip(&self.row_sum, |row_max, row_sum| {
            row_max + row_sum.fast_ln()
        })
    }
}
