//! All that a norm's gradient needs of a line, from one pass over `x` and the output's gradient.

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{Float, Val};

use crate::Values;
use crate::reduce::{Moments, inverse, scaled};
use crate::rows::Word;

/// The slots that they take.
pub(super) const WORDS: usize = 7;

/// The moments of some elements, and two sums of their gradients.
#[derive(Clone, Copy)]
pub(super) struct Comoments<W> {
    pub(super) moments: Moments<W>,
    pub(super) sum: Val<W>,
    /// That of each gradient times its element's distance from the mean, in the moments' unit.
    pub(super) product: Val<W>,
}

impl<W: Float> Values for Comoments<W> {
    fn types() -> Vec<Type> {
        vec![W::TYPE; WORDS]
    }

    fn words(self) -> Vec<Word> {
        (self.sum, self.product, self.moments).words()
    }

    fn take(next: &mut dyn FnMut() -> Val<u64>) -> Self {
        let (sum, product, moments) = Values::take(next);
        Self {
            moments,
            sum,
            product,
        }
    }
}

impl<W: Float> Default for Comoments<W> {
    fn default() -> Self {
        Self {
            moments: Moments::default(),
            sum: Val::default(),
            product: Val::default(),
        }
    }
}

impl<W: Float> Comoments<W> {
    /// Those of elements with these moments, each with its gradient.
    pub(super) fn of(moments: Moments<W>, elements: &[(Val<W>, Val<W>)]) -> Self {
        let add = |(sum, product): (Val<W>, Val<W>), &(x, gradient): &(Val<W>, Val<W>)| {
            let distance = scaled(x - moments.pivot, moments.unit);
            (sum + gradient, gradient.mul_add(distance, product))
        };
        let (sum, product) = elements.iter().fold(Default::default(), add);
        Self {
            moments,
            sum,
            product: sum.mul_add(-moments.offset, product),
        }
    }

    /// The same of gradients that are so many times as large.
    pub(super) fn times(self, factor: Val<W>) -> Self {
        Self {
            sum: self.sum * factor,
            product: self.product * factor,
            ..self
        }
    }

    /// What [`Self::product`] would be with the distances from another mean, which is `pivot + offset`
    /// in another unit.
    pub(super) fn product_about(self, [pivot, offset]: [Val<W>; 2], unit: Val<W>) -> Val<W> {
        let own = self.moments;
        let ratio = scaled(unit, inverse(own.unit));
        let between = (scaled(own.pivot, unit) - pivot) + (scaled(own.offset, ratio) - offset);
        self.sum.mul_add(between, scaled(self.product, ratio))
    }

    pub(super) fn combine(self, other: Self) -> Self {
        let moments = self.moments.combine(other.moments);
        let mean = [scaled(moments.pivot, moments.unit), moments.offset];
        let [a, b] = [self, other].map(|part| part.product_about(mean, moments.unit));
        Self {
            moments,
            sum: self.sum + other.sum,
            product: a + b,
        }
    }

    /// As [`Moments::abridged`]. Unscaled, a product may also overflow, or in a line of tiny distances
    /// underflow.
    pub(super) fn abridged(self, eps: f64) -> (Self, Val<bool>) {
        const LEAST_VARIANCE: f64 = 1e-14;
        let (moments, is_right) = self.moments.abridged(eps);
        let is_spread = (moments.variance + Val::nearest(eps)).ge(Val::nearest(LEAST_VARIANCE));
        (
            Self { moments, ..self },
            is_right & is_spread & self.product.is_finite(),
        )
    }
}
