//! Binding host values to a kernel's parameters.

use std::marker::PhantomData;

use smallvec::SmallVec;

use crate::lang::{Element, In, InOut, MAX_EXTENT, Scalar, Val, Vector};
use crate::view::Elements;
use crate::{Error, Result, Tensor, TensorView, TensorViewMut, cuda, ensure, sim};

/// What a launch can give for a parameter of type `P`.
///
/// # Safety
/// It must bind exactly what `P` declares, in that order, with tensors of the same element type and rank, and for
/// writing wherever `P` may write.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be passed for a kernel's `{P}`",
    note = "`Val<T>` takes a `T`; `In<T, R>` takes `&Tensor<T, R>` or a `TensorView`; `Out` and `InOut` take `&mut Tensor<T, R>` or a `TensorViewMut`"
)]
pub unsafe trait Argument<'a, P> {
    /// Adds itself to a launch.
    fn bind(self, binder: &mut Binder<'a>);
}

/// The scalars of a launch, and the memory that they point to.
#[derive(Clone, Default)]
pub struct Binder<'a> {
    pub(crate) scalars: SmallVec<[u64; 64]>,
    tensors: SmallVec<[Bound; 8]>,
    /// The memory of tensors, textures and surfaces, and what the launch reaches by raw addresses.
    pub(crate) held: SmallVec<[Held<'a>; 8]>,
    pub(crate) keep_alive: Vec<&'a dyn cuda::KeepAlive>,
}

#[derive(Clone, Copy)]
struct Bound {
    /// Where its scalars begin.
    first: usize,
    rank: usize,
    element_bytes: usize,
}

impl Bound {
    #[inline]
    fn info<'s>(&self, scalars: &'s [u64]) -> TensorInfo<'s> {
        let (shape, strides) = scalars[self.first + 1..][..2 * self.rank].split_at(self.rank);
        TensorInfo { address: scalars[self.first], element_bytes: self.element_bytes, shape, strides }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Held<'a> {
    Gpu(cuda::Access<'a>),
    Simulated(&'a sim::Memory),
}

fn on_another_device() -> Error {
    Error::invalid("launch", "a tensor is on another device than the stream")
}

/// Permission for a launch to read, or to write, the memory of a view.
#[derive(Clone, Copy)]
pub struct Borrow<'a>(Held<'a>);

impl<'a> Held<'a> {
    #[inline]
    pub(crate) fn on_gpu(self) -> Result<cuda::Access<'a>> {
        if let Self::Gpu(access) = self { Ok(access) } else { Err(on_another_device()) }
    }

    fn simulated(self) -> Result<sim::Memory> {
        if let Self::Simulated(memory) = self { Ok(memory.clone()) } else { Err(on_another_device()) }
    }

    fn of<T: Element, const R: usize>(
        view: TensorView<'a, T, R>,
        access: fn(cuda::Allocation<'a>) -> cuda::Access<'a>,
    ) -> Self {
        match view.elements {
            Elements::Gpu(buffer) => Self::Gpu(access(buffer.allocation())),
            Elements::Simulated(memory) => Self::Simulated(memory),
        }
    }
}

impl<'a, T: Element, const R: usize> From<TensorView<'a, T, R>> for Borrow<'a> {
    fn from(view: TensorView<'a, T, R>) -> Self {
        Self(Held::of(view, cuda::Allocation::read))
    }
}

impl<'a, T: Element, const R: usize> From<TensorViewMut<'a, T, R>> for Borrow<'a> {
    fn from(view: TensorViewMut<'a, T, R>) -> Self {
        Self(Held::of(view.0, cuda::Allocation::write))
    }
}

/// A tensor among some [`Arguments`], whatever its type.
#[derive(Clone, Copy, Debug)]
pub struct TensorInfo<'a> {
    /// The device address of its first element.
    pub address: u64,
    /// The size of an element.
    pub element_bytes: usize,
    /// The extent of each axis.
    pub shape: &'a [u64],
    /// The elements from one step to the next along each axis.
    pub strides: &'a [u64],
}

impl TensorInfo<'_> {
    /// Whether a kernel that asks for [`with_aligned_rows`](crate::lang::View::with_aligned_rows) takes it.
    #[inline]
    pub fn has_aligned_rows(&self, bytes: u64) -> bool {
        let Some((&length, outer)) = self.shape.split_last() else { return false };
        let is_aligned = |elements: u64| elements.wrapping_mul(self.element_bytes as u64).is_multiple_of(bytes);
        self.address.is_multiple_of(bytes)
            && is_aligned(length)
            && (length <= 1 || self.strides[outer.len()] == 1)
            && outer.iter().zip(self.strides).all(|(&extent, &stride)| extent <= 1 || is_aligned(stride))
    }
}

impl<'a> Binder<'a> {
    /// Adds a scalar.
    #[inline]
    pub fn scalar<T: Scalar>(&mut self, value: T) -> &mut Self {
        self.scalars.push(value.to_constant().bits());
        self
    }

    /// Adds the scalars of a tensor, but neither checks its extents nor [holds](Self::hold) its memory.
    #[inline(always)]
    pub fn layout<const R: usize>(&mut self, address: u64, shape: [usize; R], strides: [usize; R]) -> &mut Self {
        let (len, more) = (self.scalars.len(), 1 + 2 * R);
        if more > self.scalars.capacity() - len {
            self.scalars.reserve(more);
        }
        // SAFETY: there is room for so many more, and each is written. Pushing them would take several times as long.
        unsafe {
            let end = self.scalars.as_mut_ptr().add(len);
            end.write(address);
            for axis in 0..R {
                end.add(1 + axis).write(shape[axis] as u64);
                end.add(1 + R + axis).write(strides[axis] as u64);
            }
            self.scalars.set_len(len + more);
        }
        self
    }

    /// Holds memory that the kernel reaches by raw addresses, and adds no scalar.
    #[inline]
    pub fn hold(&mut self, borrow: Borrow<'a>) -> &mut Self {
        self.held.push(borrow.0);
        self
    }

    /// Adds a tensor to read: its `u64` address, its `u32` extents, and its `u64` strides.
    pub fn tensor<T: Element, const R: usize>(&mut self, view: TensorView<'a, T, R>) -> &mut Self {
        self.add(view, cuda::Allocation::read)
    }

    /// Adds a tensor to write, as [`Self::tensor`] does.
    pub fn tensor_mut<T: Element, const R: usize>(&mut self, view: TensorViewMut<'a, T, R>) -> &mut Self {
        self.add(view.0, cuda::Allocation::write)
    }

    fn add<T: Element, const R: usize>(
        &mut self,
        view: TensorView<'a, T, R>,
        access: fn(cuda::Allocation<'a>) -> cuda::Access<'a>,
    ) -> &mut Self {
        self.held.push(Held::of(view, access));
        self.tensors.push(Bound { first: self.scalars.len(), rank: R, element_bytes: size_of::<T>() });
        self.layout(view.address(), view.shape(), view.strides())
    }

    /// Lends one that has bound these arguments. It is too large to move.
    #[inline(always)]
    pub(crate) fn with<P, T>(arguments: impl Argument<'a, P>, work: impl FnOnce(&Self) -> T) -> T {
        let mut binder = Self::default();
        arguments.bind(&mut binder);
        work(&binder)
    }

    pub(crate) fn check_extents(&self) -> Result<()> {
        for TensorInfo { shape, .. } in self.tensors.iter().map(|tensor| tensor.info(&self.scalars)) {
            let fits = shape.iter().all(|&extent| extent <= MAX_EXTENT.into());
            ensure!(fits, "launch", "a tensor of {shape:?} has an axis past {MAX_EXTENT}; reshape it to more axes");
        }
        Ok(())
    }

    pub(crate) fn simulated_memory(&self) -> Result<Vec<sim::Memory>> {
        self.held.iter().map(|held| held.simulated()).collect()
    }
}

/// Arguments for the parameters `P`, bound early so that an operator can look at them and choose its kernel.
pub struct Arguments<'a, P> {
    // What a binder has, with less room: an operator moves these about.
    scalars: SmallVec<[u64; 12]>,
    tensors: SmallVec<[Bound; 2]>,
    held: SmallVec<[Held<'a>; 2]>,
    keep_alive: Vec<&'a dyn cuda::KeepAlive>,
    parameters: PhantomData<fn(P)>,
}

impl<'a, P> Arguments<'a, P> {
    /// Binds them.
    #[inline]
    pub fn new(arguments: impl Argument<'a, P>) -> Self {
        Binder::with(arguments, |binder| Self {
            scalars: SmallVec::from_slice(&binder.scalars),
            tensors: SmallVec::from_slice(&binder.tensors),
            held: SmallVec::from_slice(&binder.held),
            keep_alive: binder.keep_alive.clone(),
            parameters: PhantomData,
        })
    }

    /// The tensors among them, in order.
    pub fn tensors(&self) -> impl Iterator<Item = TensorInfo<'_>> {
        self.tensors.iter().map(|tensor| tensor.info(&self.scalars))
    }
}

impl<P> Clone for Arguments<'_, P> {
    fn clone(&self) -> Self {
        Self::new(self)
    }
}

// SAFETY: they were bound for `P`.
unsafe impl<'a, 'b: 'a, P> Argument<'a, P> for &Arguments<'b, P> {
    #[inline]
    fn bind(self, binder: &mut Binder<'a>) {
        for tensor in &self.tensors {
            binder.tensors.push(Bound { first: tensor.first + binder.scalars.len(), ..*tensor });
        }
        binder.scalars.extend(self.scalars.iter().copied());
        self.held.iter().for_each(|&held| binder.held.push(held));
        binder.keep_alive.extend(&self.keep_alive);
    }
}

// SAFETY: as for a reference to them.
unsafe impl<'a, 'b: 'a, P> Argument<'a, P> for Arguments<'b, P> {
    fn bind(self, binder: &mut Binder<'a>) {
        (&self).bind(binder);
    }
}

// SAFETY: a `Val` declares one scalar of its type.
unsafe impl<'a, T: Scalar> Argument<'a, Val<T>> for T {
    fn bind(self, binder: &mut Binder<'a>) {
        binder.scalar(self);
    }
}

// SAFETY: a `Vector` declares its scalars in order.
unsafe impl<'a, T: Scalar, const N: usize> Argument<'a, Vector<T, N>> for [T; N] {
    fn bind(self, binder: &mut Binder<'a>) {
        self.into_iter().for_each(|element| _ = binder.scalar(element));
    }
}

macro_rules! tensors {
    ($($host:ty => $parameter:ident by $method:ident($view:ident);)*) => {$(
        // SAFETY: a view declares what the binder adds for a tensor, and an `In` cannot be written.
        unsafe impl<'a, 'b: 'a, T: Element, const R: usize> Argument<'a, $parameter<T, R>> for $host {
            fn bind(self, binder: &mut Binder<'a>) {
                binder.$method($view::<'b, T, R>::from(self));
            }
        }
    )*};
}

tensors! {
    &'b Tensor<T, R> => In by tensor(TensorView);
    TensorView<'b, T, R> => In by tensor(TensorView);
    &'b mut Tensor<T, R> => InOut by tensor_mut(TensorViewMut);
    TensorViewMut<'b, T, R> => InOut by tensor_mut(TensorViewMut);
}

macro_rules! tuples {
    () => { tuples!(@impl); };
    ($argument:ident $parameter:ident $($rest:ident)*) => {
        tuples!(@impl $argument $parameter $($rest)*);
        tuples!($($rest)*);
    };
    (@impl $($argument:ident $parameter:ident)*) => {
        // SAFETY: a tuple declares its parts in order.
        unsafe impl<'a, $($parameter, $argument: Argument<'a, $parameter>),*> Argument<'a, ($($parameter,)*)> for ($($argument,)*) {
            #[allow(non_snake_case, unused_variables)]
            #[inline]
            fn bind(self, binder: &mut Binder<'a>) {
                let ($($argument,)*) = self;
                $($argument.bind(binder);)*
            }
        }
    };
}

tuples!(A PA B PB C PC D PD E PE F PF G PG H PH I PI J PJ K PK L PL);
