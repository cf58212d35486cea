//! candle's tensors as Warploom's views.

use candle_core::cuda::CudaStorageSlice;
use candle_core::{CudaStorage, D, Tensor, WithDType, bail};
use warploom::cuda::{BufferView, BufferViewMut};
use warploom::prelude::Element;
use warploom::{Error, Result, TensorView, TensorViewMut, ensure};
use warploom_cudarc::{Loan, Slice, SliceMut};

use crate::wrap;

/// A tensor that a [run](crate::Link::run) reads.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub(crate) storage: BufferView<'a, u8>,
    pub(crate) tensor: &'a Tensor,
}

/// A tensor that it writes.
pub struct Output<'a> {
    pub(crate) storage: BufferViewMut<'a, u8>,
    pub(crate) tensor: &'a Tensor,
}

/// A tensor's first element, shape and strides, if it has this type and rank.
fn layout<T: WithDType, const R: usize>(
    tensor: &Tensor,
) -> Result<(usize, [usize; R], [usize; R])> {
    let layout = tensor.layout();
    ensure!(
        tensor.dtype() == T::DTYPE,
        "candle",
        "a tensor of {:?} is {:?}, and must be {:?}",
        layout.dims(),
        tensor.dtype(),
        T::DTYPE
    );
    let (Ok(shape), Ok(strides)) = (layout.dims().try_into(), layout.stride().try_into()) else {
        let reason = format!("a tensor of {:?} must have {R} axes", layout.dims());
        return Err(Error::invalid("candle", reason));
    };
    Ok((layout.start_offset(), shape, strides))
}

impl<'a> Input<'a> {
    /// Its elements, which must be `T`s on `R` axes.
    pub fn view<T: Element + WithDType, const R: usize>(self) -> Result<TensorView<'a, T, R>> {
        let (start, shape, strides) = layout::<T, R>(self.tensor)?;
        TensorView::from_buffer(self.storage.cast()?.slice(start..)?, shape, strides)
    }
}

impl<'a> Output<'a> {
    /// Its elements, which must be `T`s on `R` axes.
    pub fn view<T: Element + WithDType, const R: usize>(self) -> Result<TensorViewMut<'a, T, R>> {
        let (start, shape, strides) = layout::<T, R>(self.tensor)?;
        TensorViewMut::from_buffer(self.storage.cast()?.slice(start..)?, shape, strides)
    }
}

/// Lends a storage's slice as bytes, whatever its type.
macro_rules! lend {
    ($slice:expr, $loan:ident . $method:ident) => {
        match $slice {
            CudaStorageSlice::U8(slice) => $loan.$method(slice),
            CudaStorageSlice::U32(slice) => $loan.$method(slice).map(|it| it.into_bytes()),
            CudaStorageSlice::I32(slice) => $loan.$method(slice).map(|it| it.into_bytes()),
            CudaStorageSlice::I64(slice) => $loan.$method(slice).map(|it| it.into_bytes()),
            CudaStorageSlice::BF16(slice) => $loan.$method(slice).map(|it| it.into_bytes()),
            CudaStorageSlice::F16(slice) => $loan.$method(slice).map(|it| it.into_bytes()),
            CudaStorageSlice::F32(slice) => $loan.$method(slice).map(|it| it.into_bytes()),
            CudaStorageSlice::F64(slice) => $loan.$method(slice).map(|it| it.into_bytes()),
            _ => bail!("a tensor must be of u8, u32, i32, i64, bf16, f16, f32 or f64"),
        }
        .map_err(wrap)
    };
}

pub(crate) fn lend<'a>(
    loan: &'a Loan,
    storage: &'a CudaStorage,
) -> candle_core::Result<Slice<'a, u8>> {
    lend!(&storage.slice, loan.slice)
}

pub(crate) fn lend_mut<'a>(
    loan: &'a Loan,
    storage: &'a mut CudaStorage,
) -> candle_core::Result<SliceMut<'a, u8>> {
    lend!(&mut storage.slice, loan.slice_mut)
}

/// `[…, width]` as a matrix. candle copies it if it has several leading axes, and is not contiguous.
pub(crate) fn rows(x: &Tensor) -> candle_core::Result<Tensor> {
    match x.rank() {
        0 => bail!("the input is a scalar, and must have an axis"),
        1 => x.unsqueeze(0),
        _ => x.flatten_to(D::Minus2),
    }
}

/// A matrix with the leading axes of `x`.
pub(crate) fn with_axes_of(x: &Tensor, rows: Tensor) -> candle_core::Result<Tensor> {
    rows.reshape([&x.dims()[..x.rank() - 1], &rows.dims()[1..]].concat())
}
