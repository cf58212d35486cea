//! Packing: the kernels read dense, aligned batches with the channels last, so any other operand is copied first.

use warploom_runtime::lang::{Access, Element, In, Out, View, kernel};
use warploom_runtime::{Device, Kernel, Result, TensorView};

use crate::cache::Kernels;
use crate::image::Threads;

/// The bytes of a vector.
pub(super) const VECTOR: u32 = 16;

/// A batch of images or of filters as a kernel wants it. All that is added to it is zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Packing {
    pub(super) image: [u32; 3],
    pub(super) groups: u32,
    /// The channels of a group as they are given.
    pub(super) channels: u32,
    /// The same as they are wanted.
    pub(super) padded: u32,
    /// The pixels before and after each row.
    pub(super) margins: [u32; 2],
}

impl Packing {
    /// One that adds nothing.
    pub(super) fn plain(image: [u32; 3], groups: u32, channels: u32) -> Self {
        Self { image, groups, channels, padded: channels, margins: [0; 2] }
    }

    /// With the channels of each group padded to a multiple of `unit`.
    pub(super) fn padded_to(self, unit: u32) -> Self {
        Self { padded: self.channels.next_multiple_of(unit), ..self }
    }

    pub(super) fn adds_zeros(&self) -> bool {
        self.padded != self.channels || self.margins != [0; 2]
    }

    fn extents(&self) -> [u32; 4] {
        let ([depth, height, width], [before, after]) = (self.image, self.margins);
        [depth, height, before + width + after, self.groups.saturating_mul(self.padded)]
    }

    pub(super) fn shape(&self, batch: usize) -> [usize; 5] {
        let [depth, height, width, channels] = self.extents().map(|extent| extent as usize);
        [batch, depth, height, width, channels]
    }

    pub(super) fn len(&self, batch: usize) -> usize {
        self.shape(batch).into_iter().fold(1, usize::saturating_mul)
    }

    /// Whether an operand is so packed already.
    pub(super) fn suits<T: Element>(&self, view: TensorView<T, 5>) -> bool {
        !self.adds_zeros() && view.is_dense() && view.address().is_multiple_of(VECTOR.into())
    }

    /// Tells the compiler that a batch is so packed.
    pub(super) fn declare<T: Element, A: Access>(&self, view: View<T, 5, A>) -> View<T, 5, A> {
        let [depth, height, width, channels] = self.extents();
        let shaped = |view| {
            (1..).zip(self.extents()).fold(view, |view: View<T, 5, A>, (axis, extent)| view.with_extent(axis, extent))
        };
        if channels.is_multiple_of(VECTOR / size_of::<T>() as u32) {
            return shaped(view.with_aligned_rows(VECTOR)).with_dense_strides();
        }
        // A row's pixels are merged to show the alignment of one whose channels alone are not whole vectors.
        let row = width.saturating_mul(channels);
        let alignment = VECTOR.min((size_of::<T>() as u32) << row.trailing_zeros().min(4));
        let rows =
            shaped(view).with_dense_strides().transform::<4>(|layout| layout.merge(3..5)).with_aligned_rows(alignment);
        let batch = rows.shape()[0];
        let rows = rows.with_shape([batch, depth.into(), height.into(), row.into()]).with_dense_strides();
        rows.transform(|layout| layout.unmerge(3, [width, channels]))
    }
}

/// The kernels that pack.
#[derive(Debug)]
pub(super) struct Packer<T> {
    device: Device,
    kernels: Kernels<(Packing, bool), Parameters<T>>,
}

type Parameters<T> = (In<T, 5>, Out<T, 5>);

impl<T: Element> Packer<T> {
    pub(super) fn new(device: &Device) -> Self {
        Self { device: device.clone(), kernels: Kernels::default() }
    }

    /// For a batch whose channels are in planes of their own, or one whose are not.
    pub(super) fn kernel(&self, packing: Packing, is_planar: bool) -> Result<&Kernel<Parameters<T>>> {
        self.kernels.get((packing, is_planar), || conv_pack::compile(&self.device, packing, is_planar))
    }
}

/// Each thread gathers some vectors of a row.
#[kernel]
fn conv_pack<T: Element>(from: In<T, 5>, to: Out<T, 5>, #[constant] packing: Packing, #[constant] is_planar: bool) {
    let Packing { image: [depth, height, width], groups, channels, padded, margins: [before, after] } = packing;
    let (to, [.., pixels, each]) = (packing.declare(to), packing.extents());
    let from = from.with_shape([to.shape()[0], depth.into(), height.into(), width.into(), (groups * channels).into()]);
    let from = from.transform::<5>(|layout| {
        layout.unmerge(4, [groups, channels]).pad(5, 0, padded - channels).merge(4..6).pad(3, before, after)
    });

    // A thread has whole pixels if they are less than a vector. From planes, it fills a sector of memory.
    let most = if is_planar { 2 * VECTOR } else { VECTOR } / size_of::<T>() as u32;
    let together = 1 << each.trailing_zeros().min(most.ilog2());
    let run = if together == each { 1 << pixels.trailing_zeros().min((most / each).ilog2()) } else { 1 };
    let runs = to.transform::<5>(|layout| layout.unmerge(3, [pixels / run, run]).merge(4..6));
    let shape = runs.shape();
    Threads { axes: 3, channels: together * run, along_width: is_planar }.deal(shape, |n, [d, h, w], c| {
        let values = (0..run).flat_map(|pixel| from.load_padded([n, d, h, w * run + pixel, c], together));
        runs.store_clipped([n, d, h, w, c], &Vec::from_iter(values));
    });
}
