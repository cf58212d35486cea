//! Values whose type is a tag. The row kernel works on those, so that its code is compiled once for
//! all types.

use std::marker::PhantomData;

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{AnyVal, Element, Float, Merge, Merger, Val, Vars};

use super::Item;
use crate::types::with_type;

/// eˣ. In `f32` it is the hardware's, whose error is like that of rounding `x`.
pub(crate) fn exp<T: Float>(x: Val<T>) -> Val<T> {
    if T::TYPE == Type::F32 {
        x.cast::<f32>().fast_exp().cast()
    } else {
        x.exp()
    }
}

/// The bits of a value of any type.
#[derive(Clone, Copy, Debug)]
pub struct Word {
    pub(super) bits: Val<u64>,
    pub(super) ty: Type,
}

/// Several values.
pub(crate) type Words = Vec<Word>;

impl Word {
    pub(super) fn new(bits: Val<u64>, ty: Type) -> Self {
        Self { bits, ty }
    }

    /// A value, converted to a type.
    pub(super) fn converted<W: Element>(value: Val<W>, ty: Type) -> Self {
        with_type!(ty, T: Element => value.cast::<T>().into())
    }

    /// Its value, converted.
    pub(super) fn cast<W: Element>(self) -> Val<W> {
        with_type!(self.ty, T: Element => Val::<T>::from_bits(self.bits).cast())
    }
}

impl From<Word> for AnyVal {
    fn from(word: Word) -> Self {
        Self::from_bits(word.ty, word.bits)
    }
}

impl Merge for Word {
    type Merged = Self;

    fn merge(self, merger: &mut Merger) -> Self {
        let value = AnyVal::from(self).merge(merger);
        Self::new(value.to_bits(), self.ty)
    }
}

/// An associative and commutative operation, and its identity.
pub(crate) struct Monoid<'a> {
    pub(crate) identity: Words,
    pub(crate) operation: Box<Operation<'a>>,
}

type Operation<'a> = dyn Fn(&[Word], &[Word]) -> Words + 'a;

impl<'a> Monoid<'a> {
    pub(crate) fn new<V: Values>(identity: V, combine: impl Fn(V, V) -> V + 'a) -> Self {
        Self {
            identity: identity.words(),
            operation: Box::new(move |a, b| combine(V::of(a), V::of(b)).words()),
        }
    }

    pub(super) fn combine(&self, a: &[Word], b: &[Word]) -> Words {
        (self.operation)(a, b)
    }

    /// The combination of a value of each of some elements.
    pub(crate) fn of_items(&self, items: &[Item], value: &dyn Fn(Item) -> Words) -> Words {
        self.tree(&Vec::from_iter(items.iter().copied().map(value)))
    }

    /// The same on so many values, one after another.
    pub(super) fn repeated(&self, count: usize) -> Monoid<'_> {
        let words = self.identity.len();
        let combine = move |a: &[Word], b: &[Word]| {
            let pairs = a.chunks(words).zip(b.chunks(words));
            pairs.flat_map(|(a, b)| self.combine(a, b)).collect()
        };
        Monoid {
            identity: self.identity.repeat(count),
            operation: Box::new(combine),
        }
    }

    /// Combines neighbours first, which is more accurate than a running sum, and has no long chain
    /// to wait on.
    pub(super) fn tree(&self, values: &[Words]) -> Words {
        match values.split_at(values.len() / 2) {
            ([], [only]) => only.clone(),
            (left, right) => self.combine(&self.tree(left), &self.tree(right)),
        }
    }
}

impl<T: Element> From<Val<T>> for Word {
    fn from(value: Val<T>) -> Self {
        Self {
            bits: value.to_bits(),
            ty: T::TYPE,
        }
    }
}

/// Evaluates an expression with `$bits` as the unsigned type of a type's size.
macro_rules! with_bits {
    ($ty:expr, $bits:ident => $body:expr) => {
        match $ty.bytes() {
            1 => with_bits!(@as u8, $bits, $body),
            2 => with_bits!(@as u16, $bits, $body),
            4 => with_bits!(@as u32, $bits, $body),
            _ => with_bits!(@as u64, $bits, $body),
        }
    };
    (@as $unsigned:ty, $bits:ident, $body:expr) => {{
        type $bits = $unsigned;
        $body
    }};
}
pub(super) use with_bits;

/// One device value, or a tuple of up to eight.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a `Val`, or a tuple of them")]
pub trait Values: Copy + 'static {
    #[doc(hidden)]
    fn types() -> Vec<Type>;

    #[doc(hidden)]
    fn words(self) -> Vec<Word>;

    #[doc(hidden)]
    fn take(next: &mut dyn FnMut() -> Val<u64>) -> Self;

    #[doc(hidden)]
    fn of(words: &[Word]) -> Self {
        let mut bits = words.iter().map(|word| word.bits);
        Self::take(&mut || bits.next().unwrap_or_default())
    }
}

impl<T: Element> Values for Val<T> {
    fn types() -> Vec<Type> {
        vec![T::TYPE]
    }

    fn words(self) -> Vec<Word> {
        vec![self.into()]
    }

    fn take(next: &mut dyn FnMut() -> Val<u64>) -> Self {
        Self::from_bits(next())
    }
}

macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        #[allow(non_snake_case)]
        impl<$first: Values, $($rest: Values),*> Values for ($first, $($rest),*) {
            fn types() -> Vec<Type> {
                [$first::types(), $($rest::types()),*].concat()
            }

            fn words(self) -> Vec<Word> {
                let ($first, $($rest),*) = self;
                [$first.words(), $($rest.words()),*].concat()
            }

            fn take(next: &mut dyn FnMut() -> Val<u64>) -> Self {
                ($first::take(next), $($rest::take(next)),*)
            }
        }
        tuples!($($rest)*);
    };
}

tuples!(A B C D E F G H);

/// `then` where the condition holds, else `otherwise`.
pub fn select<V: Values>(condition: Val<bool>, then: V, otherwise: V) -> V {
    V::of(&condition.select_parts(then.words(), otherwise.words()))
}

/// Values that change from one turn of a loop to the next.
pub struct Carried<V>(Vars<Words>, PhantomData<V>);

impl<V: Values> Carried<V> {
    /// Variables that start as these.
    pub fn new(start: V) -> Self {
        Self(Vars::new(start.words()), PhantomData)
    }

    /// What they hold now.
    pub fn get(&self) -> V {
        V::of(&self.0.get())
    }

    /// Changes them.
    pub fn set(&self, values: V) {
        self.0.set(values.words());
    }
}
