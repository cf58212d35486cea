//! The statistics that normalise a line, from its [`Moments`].

use warploom_runtime::Device;
use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{Float, Val};

use super::comoments::Comoments;
use super::problem::Kind;
use super::{NAME, Norm};
use crate::Values;
use crate::reduce::{Moments, Reducer, Steps, inverse, leeway, scaled, unit_for};
use crate::rows::{Carried, Item, Row, Word};

/// What normalises the elements of a line: `(x · unit − mean[0] − mean[1]) · scale`.
#[derive(Clone, Copy)]
pub(super) struct Statistics<W> {
    /// A power of two that keeps the others within the range of `W`.
    unit: Val<W>,
    mean: [Val<W>; 2],
    scale: Val<W>,
}

/// The slots that they take.
pub(super) const WORDS: usize = 4;

impl<W: Float> Values for Statistics<W> {
    fn types() -> Vec<Type> {
        vec![W::TYPE; WORDS]
    }

    fn words(self) -> Vec<Word> {
        (self.unit, self.mean[0], self.mean[1], self.scale).words()
    }

    fn take(next: &mut dyn FnMut() -> Val<u64>) -> Self {
        let (unit, pivot, offset, scale) = Values::take(next);
        Self {
            unit,
            mean: [pivot, offset],
            scale,
        }
    }
}

impl<W: Float> Statistics<W> {
    /// `x / √(variance + eps)`, which may be finite where the divisor's inverse is not.
    pub(super) fn over_deviation(&self, x: Val<W>) -> Val<W> {
        scaled(x * self.scale, self.unit)
    }

    /// The sum of some of the line's normalised elements, each times its gradient.
    pub(super) fn along_x(&self, some: Comoments<W>) -> Val<W> {
        let sum = some.product_about(self.mean, self.unit) * self.scale;
        some.moments
            .count
            .eq(Val::default())
            .select(Val::default(), sum)
    }
}

/// One element's part in a line's mean.
pub(super) fn share<W: Float>(row: &Row) -> Val<W> {
    row.width().cast::<W>().recip()
}

/// The mean of a line of `value`s.
fn mean<W: Float>(row: &Row, value: impl Fn(Item) -> Val<W>) -> Val<W> {
    row.reduce(Val::default(), |a, b| a + b, value) * share(row)
}

/// How far the mean of a line is from a `pivot`, and its variance.
fn about<W: Float>(row: &Row, pivot: Val<W>, value: impl Fn(Item) -> Val<W>) -> (Val<W>, Val<W>) {
    let powers = |item: Item| {
        (
            value(item) - pivot,
            (value(item) - pivot) * (value(item) - pivot),
        )
    };
    let (sum, squares) = row.reduce(Default::default(), |a, b| (a.0 + b.0, a.1 + b.1), powers);
    let offset = sum * share(row);
    (offset, (squares * share(row) - offset * offset).relu())
}

impl Norm {
    /// The moments of a line, from its elements scaled to magnitudes near 1.
    fn rescaled<W: Float>(&self, row: &Row, value: impl Fn(Item) -> Val<W>) -> Moments<W> {
        let largest = row.reduce(Val::default(), Val::max, |item| value(item).abs());
        let count = row.width().cast();
        let unit = unit_for(largest);
        let value = |item: Item| value(item) * unit;
        if self.kind == Kind::Rms {
            let variance = mean(row, |item| value(item) * value(item));
            return Moments {
                count,
                unit,
                variance,
                ..Moments::default()
            };
        }
        // The third pivot is near enough that equal elements have a variance of exactly zero.
        let found = Carried::<(Val<W>, Val<W>, Val<W>)>::new(Default::default());
        row.repeat(3.into(), |_| {
            let (pivot, offset, _) = found.get();
            let pivot = (pivot.mul_add(unit, offset) * inverse(unit)).clamp(-largest, largest);
            let (offset, variance) = about(row, pivot * unit, value);
            found.set((pivot, offset, variance));
        });
        let (pivot, offset, variance) = found.get();
        Moments {
            count,
            unit,
            pivot,
            offset,
            variance,
        }
    }

    /// Those of a line of `value`s. It is held in registers, where passes are quicker than updates.
    pub(super) fn moments<W: Float>(
        &self,
        row: &Row,
        value: impl Fn(Item) -> Val<W>,
    ) -> Moments<W> {
        if row.is_retry() {
            return self.rescaled(row, value);
        }
        let (pivot, (offset, variance)) = if self.kind == Kind::Rms {
            (
                Val::default(),
                (Val::default(), mean(row, |item| value(item) * value(item))),
            )
        } else {
            let pivot = mean(row, &value);
            (pivot, about(row, pivot, value))
        };
        // The squares may have overflowed or underflowed, or be little more than those of the
        // pivot's rounding.
        let (divisor, least) = (
            variance + Val::nearest(self.eps),
            Val::nearest(leeway::<W>().recip()),
        );
        row.retry_if(!(divisor.is_finite() & divisor.ge((offset * offset).max(least))));
        Moments {
            count: row.width().cast(),
            unit: Val::nearest(1.0),
            pivot,
            offset,
            variance,
        }
    }

    /// Those of one element.
    pub(super) fn moments_of<W: Float>(&self, x: Val<W>) -> Moments<W> {
        match self.kind {
            Kind::Rms => Moments::about_zero(x),
            _ => Moments::of(x),
        }
    }

    /// The reduction of `value`s, which read the first two slots, to their statistics, their mean
    /// and their variance.
    pub(super) fn reducer<W: Float>(self, device: &Device, value: fn(Item) -> Val<W>) -> Reducer {
        let finish = move |row: &Row, slot, moments: Moments<W>| {
            row.set(
                slot,
                0,
                (
                    self.statistics(moments),
                    moments.mean(),
                    moments.unscaled_variance(0),
                ),
            );
        };
        let is_rms = self.kind == Kind::Rms;
        let of_run = move |items: &[Item]| {
            Moments::of_run(&Vec::from_iter(items.iter().copied().map(value)), is_rms)
        };
        let lift = move |item: Item| self.moments_of(value(item));
        let steps = Steps::new(Moments::default, lift, Moments::combine, finish).by_runs(of_run);
        Reducer::new(
            NAME,
            device,
            [2, 2],
            steps.abridged(move |moments: Moments<W>| Some(moments.abridged(self.eps))),
        )
    }

    pub(super) fn statistics<W: Float>(&self, moments: Moments<W>) -> Statistics<W> {
        let Moments {
            unit,
            pivot,
            offset,
            variance,
            ..
        } = moments;
        // Equal elements have `eps` alone, which a small unit would take to zero.
        let unit = if unit.constant().is_some() {
            unit
        } else {
            variance.eq(Val::default()).select(Val::nearest(1.0), unit)
        };
        let scale = (variance + scaled(scaled(Val::nearest(self.eps), unit), unit))
            .sqrt()
            .recip();
        Statistics {
            unit,
            mean: [scaled(pivot, unit), offset],
            scale,
        }
    }

    /// Those of a mean and a variance that the caller gives. Halved, an element's distance from the
    /// mean is finite.
    pub(super) fn given<W: Float>(&self, (mean, variance): (Val<W>, Val<W>)) -> Statistics<W> {
        let (unit, inverse) = (
            Val::nearest(0.5),
            (variance + Val::nearest(self.eps)).sqrt().recip(),
        );
        Statistics {
            unit,
            mean: [mean * unit, Val::default()],
            scale: inverse + inverse,
        }
    }

    /// An element of a line with these statistics, normalised.
    pub(super) fn normalized<W: Float>(
        &self,
        x: Val<W>,
        Statistics { unit, mean, scale }: Statistics<W>,
    ) -> Val<W> {
        if self.kind == Kind::Rms {
            return scaled(x, unit) * scale;
        }
        let is_unscaled = unit.constant().is_some_and(|unit| unit.widen() == 1.0);
        if is_unscaled {
            x - mean[0]
        } else {
            x.mul_add(unit, -mean[0])
        }
        .mul_add(scale, -mean[1] * scale)
    }
}
