//! The output of a kernel, and the epilogue's input that has its shape.

use warploom_runtime::lang::{Element, In, Out, Tile, Val};
use warploom_runtime::{Result, TensorInfo, TensorView, ensure};

use super::NAME;
use super::pack::VECTOR;
use super::shape::Problem;
use crate::Channels;
use crate::gemm::compose::Outlet;
use crate::gemm::{Extents, Input, Piece};

/// How an output lies in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Output {
    /// Dense, with the channels last. They are whole vectors, and so are those of the epilogue's inputs.
    Aligned,
    /// Dense, with the channels first.
    Planar,
    Strided,
}

impl Output {
    pub(super) fn of<O: Element>(out: TensorView<O, 5>, inputs_are_aligned: bool) -> Result<Self> {
        let is_aligned = ((out.shape()[4] * size_of::<O>()) as u64 | out.address()).is_multiple_of(VECTOR.into());
        Ok(if out.is_dense() && is_aligned && inputs_are_aligned {
            Self::Aligned
        } else if out.permute([0, 4, 1, 2, 3])?.is_dense() {
            Self::Planar
        } else {
            Self::Strided
        })
    }

    /// That of dense images with dense inputs of the epilogue, which [`Self::of`] finds too.
    pub(super) fn dense<I: Input<O>, O: Element>(order: Channels, pixels: usize, channels: usize) -> Self {
        let is_both = pixels == 1 || channels == 1;
        match order {
            _ if (order == Channels::Last || is_both)
                && (channels * size_of::<O>().min(I::NARROWEST)).is_multiple_of(VECTOR as usize) =>
            {
                Self::Aligned
            }
            Channels::Last if !is_both => Self::Strided,
            _ => Self::Planar,
        }
    }

    /// A declared output as a matrix with a row for each pixel, and the epilogue's inputs for that.
    pub(super) fn outlet<I: Input<O>, O: Element>(self, out: &Out<O, 5>, inputs: I::Parameter) -> Outlet<I, O> {
        let matrix = out.transform::<2>(|layout| layout.merge(0..4));
        let [rows, columns] = matrix.shape();
        (matrix, I::declare(inputs, [1.into(), rows, columns], self.is_aligned()))
    }

    pub(super) fn is_aligned(self) -> bool {
        self == Self::Aligned
    }

    /// Tells the compiler what is known of the output.
    pub(super) fn declare<O: Element>(self, problem: &Problem, out: Out<O, 5>) -> Out<O, 5> {
        let out = if self.is_aligned() { out.with_aligned_rows(VECTOR) } else { out };
        let first = usize::from(problem.pass != super::Pass::Weight);
        let out = (first..5).fold(out, |out, axis| out.with_extent(axis, problem.lifted(0)[2][axis] as u32));
        match self {
            Self::Aligned => out.with_dense_strides(),
            Self::Planar => {
                let planes = out.transform::<5>(|layout| layout.permute([0, 4, 1, 2, 3])).with_dense_strides();
                planes.transform(|layout| layout.permute([0, 2, 3, 4, 1]))
            }
            Self::Strided => out,
        }
    }
}

/// One value for each element of a convolution's output, with the channels first or last.
///
/// `run` takes a tensor of `[image, pixel, channel]`, which [`Channels::pixels`] makes of a batch. Where the channels are
/// last, a [`PerElement`](crate::gemm::PerElement) of `[images · pixels, channels]` does as well.
#[derive(Clone, Debug)]
pub struct Residual<T>(Tile<T>);

impl<T: Element> Residual<T> {
    /// Its value for each element of the tile of sums.
    pub fn load(&self) -> Tile<T> {
        self.0.clone()
    }
}

impl<T: Element, O: Element> Input<O> for Residual<T> {
    type Parameter = In<T, 3>;
    const BYTES_PER_ELEMENT: u32 = size_of::<T>() as u32;
    const NARROWEST: usize = size_of::<T>();

    fn check<'a>(tensors: &mut impl Iterator<Item = TensorInfo<'a>>, extents: Extents) -> Result<bool> {
        let (tensor, [_, rows, columns]) = (tensors.next(), extents.shape);
        let given = tensor.map_or(&[][..], |tensor| tensor.shape);
        let fits = matches!(*given, [images, pixels, channels] if images.checked_mul(pixels) == Some(rows) && channels == columns);
        ensure!(fits, NAME, "the residual has shape {given:?}, and the output has {rows} pixels of {columns} channels");
        Ok(tensor.is_some_and(|tensor| tensor.has_aligned_rows(VECTOR.into())))
    }

    fn declare(tensor: In<T, 3>, [_, _, columns]: [Val<u32>; 3], aligned: bool) -> In<T, 3> {
        if aligned { tensor.with_aligned_rows(VECTOR) } else { tensor }.with_extent(2, columns)
    }

    fn fetch(tensor: &In<T, 3>, piece: &Piece<O>) -> Self {
        Self(piece.window(&tensor.transform(|layout| layout.merge(0..2))).load(piece.distribution()))
    }
}
