//! Short vectors.

use std::{array, ops};

use warploom_ir::{Expr, Feature, Type};

use super::{pack, unpack};
use crate::{
    Element, Float, Half, IntoVal, Merge, Merger, Parameter, Scalar, Signed, Val, Var, trace,
};

/// A few values in one thread, like CUDA's `float4`. Arithmetic is element by element, with a
/// vector or one value.
///
/// [`View::load_vector`](crate::View::load_vector) reads one, [`Vars`](crate::Vars) holds one that
/// changes, and a launch gives an array for one. `let [x, y, z] = vector.0` names its elements.
#[derive(Debug)]
pub struct Vector<T, const N: usize>(pub [Val<T>; N]);

impl<T: Scalar, const N: usize> Vector<T, N> {
    /// The vector of these elements.
    #[track_caller]
    pub fn new(elements: [impl IntoVal<T>; N]) -> Self {
        let _line = trace::line();
        Self(elements.map(IntoVal::into_val))
    }

    /// The vector with one value everywhere.
    #[track_caller]
    pub fn splat(value: impl IntoVal<T>) -> Self {
        Self([value.into_val(); N])
    }

    /// Applies a function to each element.
    pub fn map<U: Scalar>(self, f: impl Fn(Val<T>) -> Val<U>) -> Vector<U, N> {
        Vector(self.0.map(f))
    }

    /// Applies a function to each element and the same one of another vector.
    pub fn zip<U: Scalar, V: Scalar>(
        self,
        other: Vector<U, N>,
        f: impl Fn(Val<T>, Val<U>) -> Val<V>,
    ) -> Vector<V, N> {
        Vector(array::from_fn(|index| f(self.0[index], other.0[index])))
    }

    /// Its first `M` elements, and zeros where it has too few.
    pub fn resize<const M: usize>(self) -> Vector<T, M> {
        Vector(array::from_fn(|index| {
            self.0.get(index).copied().unwrap_or_default()
        }))
    }

    /// [`Val::cast`] of each element.
    #[track_caller]
    pub fn cast<U: Element>(self) -> Vector<U, N> {
        let _line = trace::line();
        self.map(Val::cast)
    }
}

impl<T: Element, const N: usize> Vector<T, N> {
    /// The sum of its elements, from the first.
    #[track_caller]
    pub fn sum(self) -> Val<T> {
        let _line = trace::line();
        self.0.into_iter().reduce(ops::Add::add).unwrap_or_default()
    }
}

impl<T: Float, const N: usize> Vector<T, N> {
    /// `self * factor + addend`, with [`Val::mul_add`].
    #[track_caller]
    pub fn mul_add(self, factor: impl IntoVal<T>, addend: Self) -> Self {
        let (_line, factor) = (trace::line(), factor.into_val());
        self.zip(addend, |element, addend| element.mul_add(factor, addend))
    }

    /// The dot product plus `addend`, in one fused step for each element.
    #[track_caller]
    pub fn dot_add(self, other: Self, addend: impl IntoVal<T>) -> Val<T> {
        let _line = trace::line();
        (0..N).fold(addend.into_val(), |sum, index| {
            self.0[index].mul_add(other.0[index], sum)
        })
    }

    /// The dot product.
    #[track_caller]
    pub fn dot(self, other: Self) -> Val<T> {
        self.dot_add(other, Val::default())
    }
}

impl<T: Half> Vector<T, 2> {
    /// The pair that a word holds, the first in its low half.
    #[track_caller]
    pub fn from_word(word: Val<u32>) -> Self {
        let (_line, halves) = (trace::line(), unpack(vec![word.ir()], T::TYPE));
        Self([Val::from_any(halves[0]), Val::from_any(halves[1])])
    }

    /// The inverse of [`Self::from_word`].
    #[track_caller]
    pub fn to_word(self) -> Val<u32> {
        let _line = trace::line();
        Val::from_ir(pack(Val::as_any_slice(&self.0))[0])
    }

    /// `self * factor + addend` in one instruction, each rounded once. A target that has none for
    /// `bf16` rounds each to `f32` first.
    #[track_caller]
    pub fn pair_mul_add(self, factor: Self, addend: Self) -> Self {
        let _line = trace::line();
        if T::TYPE == Type::BF16 && !trace::target().has(Feature::Bf16) {
            let [a, b, c] = [self, factor, addend].map(|pair| pair.0.map(Val::cast::<f32>));
            return Self([0, 1].map(|half| a[half].mul_add(b[half], c[half]).cast()));
        }
        let [a, b, c] = [self, factor, addend].map(|pair| pack(Val::as_any_slice(&pair.0))[0]);
        Self::from_word(Val::of(Expr::FmaPairs(T::TYPE, a, b, c)))
    }

    /// [`Val::max`] of each, in one instruction on a target with [`Feature::Bf16`].
    #[track_caller]
    pub fn pair_max(self, other: Self) -> Self {
        let _line = trace::line();
        if !trace::target().has(Feature::Bf16) {
            return Self([0, 1].map(|half| self.0[half].max(other.0[half])));
        }
        let [a, b] = [self, other].map(|pair| pair.to_word().ir());
        Self::from_word(Val::of(Expr::MaxPairs(T::TYPE, a, b)))
    }
}

impl<T: Element> Vector<T, 4> {
    /// Four elements of 8 bits from a word, the lowest first.
    #[track_caller]
    pub fn from_bytes(word: Val<u32>) -> Self {
        const { assert!(size_of::<T>() == 1, "a word has four elements of 8 bits") };
        let (_line, bytes) = (trace::line(), unpack(vec![word.ir()], T::TYPE));
        Self(array::from_fn(|index| Val::from_any(bytes[index])))
    }

    /// The inverse of [`Self::from_bytes`].
    #[track_caller]
    pub fn to_word(self) -> Val<u32> {
        const { assert!(size_of::<T>() == 1, "a word has four elements of 8 bits") };
        let _line = trace::line();
        Val::from_ir(pack(Val::as_any_slice(&self.0))[0])
    }
}

impl Val<u32> {
    /// The absolute difference of each of its bytes from that of `other`: CUDA's `__vabsdiffu4`.
    #[track_caller]
    pub fn abs_diff_bytes(self, other: impl IntoVal<u32>) -> Self {
        self.binary(warploom_ir::Binary::AbsDiffBytes, other.into_val())
    }

    /// Four of the eight bytes of `self` and `high`, of which these are 0 to 3. Each is named by the low
    /// three bits of a nibble of `selector`: CUDA's `__byte_perm`.
    #[track_caller]
    pub fn permute_bytes(self, high: impl IntoVal<u32>, selector: impl IntoVal<u32>) -> Self {
        let _line = trace::line();
        Self::of(Expr::PermuteBytes(
            self.ir(),
            high.into_val().ir(),
            selector.into_val().ir(),
        ))
    }
}

impl<T, const N: usize> Clone for Vector<T, N> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T, const N: usize> Copy for Vector<T, N> {}

impl<T, const N: usize> ops::Index<usize> for Vector<T, N> {
    type Output = Val<T>;

    fn index(&self, index: usize) -> &Val<T> {
        &self.0[index]
    }
}

impl<T, const N: usize> ops::IndexMut<usize> for Vector<T, N> {
    fn index_mut(&mut self, index: usize) -> &mut Val<T> {
        &mut self.0[index]
    }
}

impl<T: Scalar, const N: usize> Merge for Vector<T, N> {
    type Merged = Self;

    fn merge(self, merger: &mut Merger) -> Self {
        Self(self.0.merge(merger))
    }
}

impl<T: Scalar, const N: usize> Parameter for Vector<T, N> {
    fn declare(name: &str) -> Self {
        Self(Parameter::declare(name))
    }
}

impl<T: Signed, const N: usize> ops::Neg for Vector<T, N> {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        let _line = trace::line();
        self.map(ops::Neg::neg)
    }
}

macro_rules! operators {
    ($($name:ident::$method:ident),*) => {$(
        operators!(@impl $name::$method, <T> T, Vector<T, N>, Vector<T, N>, std::convert::identity, std::convert::identity);
        operators!(@impl $name::$method, <T> T, Vector<T, N>, Val<T>, std::convert::identity, Vector::splat);
        operators!(@impl $name::$method, <T> T, Vector<T, N>, Var<T>, std::convert::identity, Vector::splat);
        operators!(@impl $name::$method, <T> T, Vector<T, N>, T, std::convert::identity, Vector::splat);
        operators!(@impl $name::$method, <T> T, Val<T>, Vector<T, N>, Vector::splat, std::convert::identity);
        operators!(@impl $name::$method, <> f32, f32, Vector<f32, N>, Vector::splat, std::convert::identity);
        operators!(@impl $name::$method, <> f64, f64, Vector<f64, N>, Vector::splat, std::convert::identity);
    )*};
    (@impl $name:ident::$method:ident, <$($generic:ident)?> $t:ty, $left:ty, $right:ty, $from_left:path, $from_right:path) => {
        impl<$($generic: Element,)? const N: usize> ops::$name<$right> for $left {
            type Output = Vector<$t, N>;

            #[track_caller]
            fn $method(self, other: $right) -> Self::Output {
                let _line = trace::line();
                let [left, right]: [Self::Output; 2] = [$from_left(self), $from_right(other)];
                left.zip(right, ops::$name::$method)
            }
        }
    };
}

operators!(Add::add, Sub::sub, Mul::mul, Div::div);
