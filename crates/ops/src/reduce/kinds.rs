//! The reductions.

use warploom_runtime::lang::{Element, Float, Integer, Signed, Val};

use super::leeway;
use crate::rows::select;
use crate::{Number, Real, Values};

/// A way to reduce `T`s to an `O`. Its methods are traced into the kernel.
pub trait Reduction<T: Element, O: Element>: Send + Sync + 'static {
    /// What stands for some elements.
    type State: Values;

    /// Whether it has no result for no elements.
    const NEEDS_ELEMENTS: bool = false;
    /// Whether it needs each element's place, and gives one.
    const GIVES_PLACES: bool = false;

    /// The state of no elements.
    fn identity(&self) -> Self::State;

    /// The state of one. Its place counts along the reduced axes, with the last fastest.
    fn lift(&self, x: Val<T>, place: Val<u64>) -> Self::State;

    /// The state of a few, whose places are `step` apart from `place` on, if there is a quicker way to it
    /// than to lift and combine each. It may be [abridged](Self::abridge).
    fn lift_run(&self, _xs: &[Val<T>], _place: Val<u64>, _step: Val<u64>) -> Option<Self::State> {
        None
    }

    /// The state of both. It must be associative and commutative, rounding aside.
    fn combine(&self, a: Self::State, b: Self::State) -> Self::State;

    /// For a state with parts that are seldom needed: the same with those guessed from the others,
    /// and whether that is right. The kernel then does not compute them, but goes over a line again
    /// if the guess for its total is wrong.
    fn abridge(&self, _state: Self::State) -> Option<(Self::State, Val<bool>)> {
        None
    }

    /// The result.
    fn finish(&self, state: Self::State) -> Val<O>;
}

/// The least or the greatest value: an infinity, for floats.
pub(crate) fn extreme<T: Element>(greatest: bool) -> Val<T> {
    Val::nearest(if greatest {
        f64::INFINITY
    } else {
        f64::NEG_INFINITY
    })
}

macro_rules! simple {
    ($($(#[$doc:meta])+ $name:ident for [$($bound:tt)+], $needs:literal: $identity:expr, $lift:expr, $combine:expr, $finish:expr;)*) => {$(
        $(#[$doc])+
        #[derive(Clone, Copy, Debug)]
        pub struct $name;

        impl<T: $($bound)+, O: Element> Reduction<T, O> for $name {
            type State = Val<T::Wide>;
            const NEEDS_ELEMENTS: bool = $needs;

            fn identity(&self) -> Self::State {
                $identity
            }

            fn lift(&self, x: Val<T>, _: Val<u64>) -> Self::State {
                let lift: fn(Self::State) -> Self::State = $lift;
                lift(x.cast())
            }

            fn combine(&self, a: Self::State, b: Self::State) -> Self::State {
                let combine: fn(Self::State, Self::State) -> Self::State = $combine;
                combine(a, b)
            }

            fn finish(&self, state: Self::State) -> Val<O> {
                let finish: fn(Self::State) -> Self::State = $finish;
                finish(state).cast()
            }
        }
    )*};
}

simple! {
    /// The sum.
    Sum for [Number], false: Val::default(), |x| x, |a, b| a + b, |sum| sum;
    /// The product.
    Product for [Number], false: Val::nearest(1.0), |x| x, |a, b| a * b, |product| product;
    /// The least.
    Min for [Number], true: extreme(true), |x| x, Val::min, |least| least;
    /// The greatest.
    Max for [Number], true: extreme(false), |x| x, Val::max, |greatest| greatest;
    /// The greatest magnitude.
    AbsMax for [Number<Wide: Signed>], false: Val::default(), Val::abs, Val::max, |greatest| greatest;
    /// The sum of the magnitudes.
    L1 for [Number<Wide: Signed>], false: Val::default(), Val::abs, |a, b| a + b, |sum| sum;
}

/// A term of a second sum, which stays finite where the plain one overflows.
pub(crate) fn shrunk<W: Float>(x: Val<W>) -> Val<W> {
    x * Val::nearest(leeway::<W>().recip())
}

/// The mean of so many elements, from their sum and that of the same [`shrunk`].
pub(crate) fn mean_of<W: Float>([sum, small]: [Val<W>; 2], count: Val<W>) -> Val<W> {
    let largest = Val::<W>::from_bits(Val::<W>::nearest(f64::INFINITY).to_bits() - 1);
    let overflows = !sum.is_finite() & small.is_finite();
    let mean = overflows.select(small, sum) / count;
    overflows.select(
        (mean * Val::nearest(leeway::<W>())).clamp(-largest, largest),
        mean,
    )
}

/// The mean. That of no elements is NaN.
#[derive(Clone, Copy, Debug)]
pub struct Mean;

impl<T: Real, O: Element> Reduction<T, O> for Mean {
    /// The sum, the same scaled down, and the count.
    type State = (Val<T::Wide>, Val<T::Wide>, Val<u64>);

    fn identity(&self) -> Self::State {
        Default::default()
    }

    fn lift(&self, x: Val<T>, _: Val<u64>) -> Self::State {
        (x.cast(), shrunk(x.cast()), 1.into())
    }

    fn combine(&self, a: Self::State, b: Self::State) -> Self::State {
        (a.0 + b.0, a.1 + b.1, a.2 + b.2)
    }

    fn abridge(&self, (sum, _, count): Self::State) -> Option<(Self::State, Val<bool>)> {
        Some(((sum, shrunk(sum), count), sum.is_finite()))
    }

    fn finish(&self, (sum, small, count): Self::State) -> Val<O> {
        mean_of([sum, small], count.cast()).cast()
    }
}

/// Whether `a` comes before `b`, each with its place: NaN first, then by value, and of equals the
/// earlier.
fn precedes<W: Element, P: Integer>(
    greatest: bool,
    a: (Val<W>, Val<P>),
    b: (Val<W>, Val<P>),
) -> Val<bool> {
    let (is_nan, other_is_nan) = (a.0.ne(a.0), b.0.ne(b.0));
    let (is_better, is_equal) = (
        if greatest { a.0.gt(b.0) } else { a.0.lt(b.0) },
        a.0.eq(b.0) | is_nan & other_is_nan,
    );
    is_equal.select(a.1.lt(b.1), is_better | is_nan)
}

/// The value that [`precedes`] some others, and its index.
fn first_best<W: Element>(greatest: bool, values: &[Val<W>]) -> Option<(Val<W>, Val<u32>)> {
    let better = if greatest { Val::max } else { Val::min };
    let best = values.iter().copied().reduce(better)?;
    let last = values.len() as u32 - 1;
    let earlier = (0..last).zip(values).rev();
    let index = earlier.fold(Val::from(last), |later, (index, &value)| {
        (value.eq(best) | value.ne(value)).select(index, later)
    });
    Some((best, index))
}

macro_rules! places {
    ($($(#[$doc:meta])+ $name:ident: $greatest:literal;)*) => {$(
        $(#[$doc])+
        #[derive(Clone, Copy, Debug)]
        pub struct $name;

        impl<T: Number, O: Integer> Reduction<T, O> for $name {
            type State = (Val<T::Wide>, Val<u64>);
            const NEEDS_ELEMENTS: bool = true;
            const GIVES_PLACES: bool = true;

            fn identity(&self) -> Self::State {
                (extreme(!$greatest), u64::MAX.into())
            }

            fn lift(&self, x: Val<T>, place: Val<u64>) -> Self::State {
                (x.cast(), place)
            }

            fn lift_run(&self, xs: &[Val<T>], place: Val<u64>, step: Val<u64>) -> Option<Self::State> {
                let (best, index) = first_best($greatest, &Vec::from_iter(xs.iter().map(|x| x.cast())))?;
                Some((best, place + index.cast::<u64>() * step))
            }

            fn combine(&self, a: Self::State, b: Self::State) -> Self::State {
                select(precedes($greatest, a, b), a, b)
            }

            fn finish(&self, (_, place): Self::State) -> Val<O> {
                place.cast()
            }
        }
    )*};
}

places! {
    /// The place of the first NaN, or else of the first of the least.
    ArgMin: false;
    /// The place of the first NaN, or else of the first of the greatest.
    ArgMax: true;
}

/// A reduction of the elements that are not NaN. Where all are, a least or a greatest is NaN, and a
/// place is −1.
#[derive(Clone, Copy, Debug)]
pub struct IgnoreNan<R>(pub R);

impl<T: Float, O: Element, R: Reduction<T, O>> Reduction<T, O> for IgnoreNan<R> {
    /// With whether any element counted.
    type State = (R::State, Val<u32>);
    const NEEDS_ELEMENTS: bool = R::NEEDS_ELEMENTS;
    const GIVES_PLACES: bool = R::GIVES_PLACES;

    fn identity(&self) -> Self::State {
        (self.0.identity(), 0.into())
    }

    fn lift(&self, x: Val<T>, place: Val<u64>) -> Self::State {
        select(
            x.is_nan(),
            self.identity(),
            (self.0.lift(x, place), 1.into()),
        )
    }

    fn combine(&self, a: Self::State, b: Self::State) -> Self::State {
        (self.0.combine(a.0, b.0), a.1 | b.1)
    }

    fn abridge(&self, (state, counted): Self::State) -> Option<(Self::State, Val<bool>)> {
        self.0
            .abridge(state)
            .map(|(state, is_right)| ((state, counted), is_right))
    }

    fn finish(&self, (state, counted): Self::State) -> Val<O> {
        (counted.eq(0) & (R::NEEDS_ELEMENTS && O::TYPE.is_float()))
            .select(Val::nearest(f64::NAN), self.0.finish(state))
    }
}
