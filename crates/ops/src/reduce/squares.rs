//! The reductions that sum squares. Those leave a type's range long before the result does, so a line in which they
//! do is summed again at other scales too, and the result comes from the sum that has stayed within it.

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{Element, Float, Val};

use super::Reduction;
use crate::rows::{Word, select};
use crate::{Real, Values};

/// A power of two, three quarters of the way up the exponents of `f32` or `f64`. Any number of squares of the type's
/// values over it have a finite sum, and the square of its least value times it is a normal number.
pub(crate) fn leeway<W: Float>() -> f64 {
    2f64.powi(if W::TYPE == Type::F64 { 768 } else { 96 })
}

/// The [`leeway`], and its inverse.
fn scales<W: Float>() -> [Val<W>; 2] {
    [leeway::<W>(), leeway::<W>().recip()].map(Val::nearest)
}

/// The root of the sum of the squares.
#[derive(Clone, Copy, Debug)]
pub struct L2;

impl<T: Real, O: Element> Reduction<T, O> for L2 {
    /// The sums for the elements as they are, scaled up, and scaled down.
    type State = (Val<T::Wide>, Val<T::Wide>, Val<T::Wide>);

    fn identity(&self) -> Self::State {
        Default::default()
    }

    fn lift(&self, x: Val<T>, _: Val<u64>) -> Self::State {
        let (x, [up, down]) = (x.cast::<T::Wide>(), scales::<T::Wide>());
        [x, x * up, x * down].map(|x| x * x).into()
    }

    fn combine(&self, a: Self::State, b: Self::State) -> Self::State {
        (a.0 + b.0, a.1 + b.1, a.2 + b.2)
    }

    fn abridge(&self, (plain, ..): Self::State) -> Option<(Self::State, Val<bool>)> {
        let ([up, down], is_narrow) = (scales::<T::Wide>(), T::TYPE == Type::F16 || T::TYPE.bytes() == 1);
        Some(((plain, plain * up * up, plain * down * down), plain.is_finite() & plain.ge(down) | is_narrow))
    }

    fn finish(&self, (plain, grown, shrunk): Self::State) -> Val<O> {
        let (usual, [up, down]) = ((plain, Val::nearest(1.0)), scales::<T::Wide>());
        let (sum, factor) = select(plain.lt(down), (grown, down), select(plain.is_finite(), usual, (shrunk, up)));
        (sum.sqrt() * factor).cast()
    }
}

/// A mean, and the sum of the squared distances from it.
type Spread<W> = (Val<W>, Val<W>);

/// A count of elements, their spread, and that of the same scaled down.
#[derive(Clone, Copy, Debug)]
pub struct Moments<W> {
    pub(crate) count: Val<W>,
    plain: Spread<W>,
    shrunk: Spread<W>,
}

impl<W: Float> Default for Moments<W> {
    fn default() -> Self {
        Self { count: Val::default(), plain: Default::default(), shrunk: Default::default() }
    }
}

impl<W: Float> Values for Moments<W> {
    fn types() -> Vec<Type> {
        vec![W::TYPE; 5]
    }

    fn words(self) -> Vec<Word> {
        (self.count, self.plain, self.shrunk).words()
    }

    fn take(next: &mut dyn FnMut() -> Val<u64>) -> Self {
        let (count, plain, shrunk) = Values::take(next);
        Self { count, plain, shrunk }
    }
}

impl<W: Float> Moments<W> {
    pub(crate) fn of(x: Val<W>) -> Self {
        // The difference is zero, but for a NaN or an infinity, which have no variance.
        let (squares, [_, down]) = (x * Val::default(), scales::<W>());
        Self { count: Val::nearest(1.0), plain: (x, squares), shrunk: (x * down, squares) }
    }

    /// Chan, Golub and LeVeque's update, which a large mean does not disturb.
    pub(crate) fn combine(self, other: Self) -> Self {
        let count = self.count + other.count;
        let join = |a: Spread<W>, b: Spread<W>| {
            let distance = b.0 - a.0;
            let shift = distance * (other.count / count.max(Val::nearest(1.0)));
            (a.0 + shift, shift.mul_add(distance * self.count, a.1 + b.1))
        };
        Self { count, plain: join(self.plain, other.plain), shrunk: join(self.shrunk, other.shrunk) }
    }

    /// See [`Reduction::abridge`].
    pub(crate) fn abridged(self) -> (Self, Val<bool>) {
        let ((mean, squares), [_, down]) = (self.plain, scales::<W>());
        (Self { shrunk: (mean * down, squares * down * down), ..self }, squares.is_finite())
    }

    /// The spread that has not overflowed, and what undoes its scaling.
    fn sound(self) -> (Spread<W>, Val<W>) {
        select(self.plain.1.is_finite(), (self.plain, Val::nearest(1.0)), (self.shrunk, scales::<W>()[0]))
    }

    pub(crate) fn mean(self) -> Val<W> {
        let ((mean, _), factor) = self.sound();
        mean * factor
    }

    /// The sum of the squared distances over a `divisor`.
    pub(crate) fn variance(self, divisor: Val<W>) -> Val<W> {
        let ((_, squares), factor) = self.sound();
        squares / divisor * factor * factor
    }

    /// The standard deviation, which is finite even where the variance is not.
    pub(crate) fn deviation(self) -> Val<W> {
        let ((_, squares), factor) = self.sound();
        (squares / self.count).sqrt() * factor
    }
}

/// The sum of the squared distances from the mean, over the count less `correction`.
#[derive(Clone, Copy, Debug)]
pub struct Variance {
    /// 0 for a whole population, as in NumPy, and 1 for a sample, as in PyTorch.
    pub correction: u32,
}

impl<T: Real, O: Element> Reduction<T, O> for Variance {
    type State = Moments<T::Wide>;

    fn identity(&self) -> Self::State {
        Moments::default()
    }

    fn lift(&self, x: Val<T>, _: Val<u64>) -> Self::State {
        Moments::of(x.cast())
    }

    fn combine(&self, a: Self::State, b: Self::State) -> Self::State {
        a.combine(b)
    }

    fn abridge(&self, moments: Self::State) -> Option<(Self::State, Val<bool>)> {
        Some(moments.abridged())
    }

    fn finish(&self, moments: Self::State) -> Val<O> {
        moments.variance((moments.count - Val::nearest(self.correction.into())).relu()).cast()
    }
}
