//! The mean and the variance of a line, whatever the magnitude of its elements.

use warploom_runtime::Device;
use warploom_runtime::lang::{Float, Val};

use super::problem::Kind;
use super::{NAME, Norm};
use crate::Real;
use crate::reduce::{Moments, Reducer, Steps, leeway};
use crate::rows::{Carried, Row, Spot};

/// What normalises the elements of a line.
#[derive(Clone, Copy)]
pub(super) struct Statistics<W> {
    /// A power of two that the elements are multiplied by, so that their distances from the mean are finite.
    unit: Val<W>,
    /// The mean of those products, as two terms that are subtracted in turn. The second takes up the rounding of the
    /// first, which matters where the mean is far larger than the spread.
    mean: [Val<W>; 2],
    /// What their distances from it are multiplied by.
    scale: Val<W>,
    /// That of the elements themselves. It may have overflowed.
    pub(super) variance: Val<W>,
    /// 1 / √(variance + eps), which is right even then.
    pub(super) inverse: Val<W>,
}

impl<W: Float> Statistics<W> {
    pub(super) fn new(mean: Val<W>, variance: Val<W>, inverse: Val<W>) -> Self {
        let unit = Val::nearest(0.5);
        Self { unit, mean: [mean * unit, Val::default()], scale: inverse + inverse, variance, inverse }
    }

    pub(super) fn mean(&self) -> Val<W> {
        (self.mean[0] + self.mean[1]) / self.unit
    }
}

/// The power of two that takes a magnitude to about 1, or as near as the [`leeway`] goes.
fn unit_for<W: Float>(magnitude: Val<W>) -> Val<W> {
    let exponent = Val::<W>::nearest(f64::INFINITY).to_bits();
    let power = Val::<W>::from_bits(magnitude.to_bits() & exponent);
    power.clamp(Val::nearest(leeway::<W>().recip()), Val::nearest(leeway::<W>())).recip()
}

/// How far the mean of a line is from a `guess`, and its variance.
fn about<W: Float>(row: &Row, guess: Val<W>, value: impl Fn(Spot) -> Val<W>) -> (Val<W>, Val<W>) {
    let (sum, squares) = row.reduce(
        (Val::default(), Val::default()),
        |a, b| (a.0 + b.0, a.1 + b.1),
        |spot| {
            let distance = value(spot) - guess;
            (distance, distance * distance)
        },
    );
    let rest = sum * share(row);
    (rest, (squares * share(row) - rest * rest).relu())
}

/// The two terms of a line's mean, and its variance, refined until equal elements give exactly zero.
fn refine<W: Float>(row: &Row, value: impl Fn(Spot) -> Val<W>) -> (Val<W>, Val<W>, Val<W>) {
    let found = Carried::<(Val<W>, Val<W>, Val<W>)>::new(Default::default());
    row.repeat(3.into(), |_| {
        let (guess, rest, _) = found.get();
        let mean = guess + rest;
        let (rest, variance) = about(row, mean, &value);
        found.set((mean, rest, variance));
    });
    found.get()
}

/// One element's part in a line's mean.
pub(super) fn share<W: Float>(row: &Row) -> Val<W> {
    row.width().cast::<W>().recip()
}

impl Norm {
    /// The two terms of a line's mean, and its variance, or for RMS norm the mean of its squares.
    fn measure<W: Float>(&self, row: &Row, value: impl Fn(Spot) -> Val<W>) -> (Val<W>, Val<W>, Val<W>) {
        let zero = Val::default();
        if self.kind == Kind::Rms {
            return (zero, zero, row.reduce(zero, |a, b| a + b, |spot| value(spot) * value(spot)) * share(row));
        }
        let mean = row.reduce(zero, |a, b| a + b, &value) * share(row);
        let (rest, variance) = about(row, mean, value);
        (mean, rest, variance)
    }

    /// Those of a line of `value`s.
    pub(super) fn statistics<W: Float>(&self, row: &Row, value: impl Fn(Spot) -> Val<W>) -> Statistics<W> {
        if row.is_careful() {
            return self.rescaled(row, value);
        }
        let (mean, rest, variance) = self.measure(row, value);
        // The squares may have overflowed or underflowed, or be little more than those of the mean's rounding.
        let least = (rest * rest).max(Val::nearest(leeway::<W>().recip()));
        row.put_off(!(variance.is_finite() & (variance + Val::nearest(self.eps)).ge(least)));
        let inverse = self.inverse_deviation(variance);
        Statistics { unit: Val::nearest(1.0), mean: [mean, rest], scale: inverse, variance, inverse }
    }

    /// The same from the line scaled to magnitudes near 1.
    fn rescaled<W: Float>(&self, row: &Row, value: impl Fn(Spot) -> Val<W>) -> Statistics<W> {
        let unit = unit_for(row.reduce(Val::default(), Val::max, |spot| value(spot).abs()));
        let (eps, scaled) = (Val::<W>::nearest(self.eps), |spot: Spot| value(spot) * unit);
        let (mean, rest, variance) =
            if self.kind == Kind::Rms { self.measure(row, scaled) } else { refine(row, scaled) };
        // Equal elements have `eps` alone, which the unit may take to zero.
        let is_flat = variance.eq(Val::default());
        let scale = (variance + is_flat.select(eps, eps * unit * unit)).sqrt().recip();
        let inverse = is_flat.select(scale, scale * unit);
        Statistics { unit, mean: [mean, rest], scale, variance: variance / unit / unit, inverse }
    }

    /// The reduction of `value`s, which read the first two slots, to their mean, their variance and its
    /// [inverse deviation](Statistics::inverse).
    pub(super) fn moments<T: Real>(self, device: &Device, value: fn(Spot) -> Val<T::Wide>) -> Reducer {
        let finish = move |moments: Moments<T::Wide>| {
            let variance = moments.variance(moments.count);
            let inverse = variance.is_finite().select(self.inverse_deviation(variance), moments.deviation().recip());
            (moments.mean(), variance, inverse)
        };
        let abridge = |moments: Moments<T::Wide>| Some(moments.abridged());
        let steps = Steps { identity: Moments::default, combine: Moments::combine, abridge };
        Reducer::abridging(NAME, device, [2, 2], steps, move |spot| Moments::of(value(spot)), finish)
    }

    /// 1 / √(variance + eps).
    pub(super) fn inverse_deviation<W: Float>(&self, variance: Val<W>) -> Val<W> {
        (variance + Val::nearest(self.eps)).sqrt().recip()
    }

    /// An element of a line with these statistics, normalised.
    pub(super) fn normalized<W: Float>(&self, x: Val<W>, statistics: Statistics<W>) -> Val<W> {
        let Statistics { unit, mean, scale, inverse, .. } = statistics;
        if self.kind == Kind::Rms {
            return x * inverse;
        }
        let is_unscaled = unit.constant().is_some_and(|unit| unit.widen() == 1.0);
        if is_unscaled { x - mean[0] } else { x.mul_add(unit, -mean[0]) }.mul_add(scale, -mean[1] * scale)
    }
}
