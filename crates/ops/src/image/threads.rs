//! Kernels in which each thread makes a few neighbouring channels of one pixel.

use warploom_runtime::TensorView;
use warploom_runtime::lang::{
    Access, Element, MAX_EXTENT, Val, View, block_coordinates, block_size, overlap_launch, require, set_grid,
    thread_index, when,
};

/// How the elements of a batch are dealt to threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Threads {
    /// The spatial axes that the images really have.
    pub(crate) axes: usize,
    /// The channels of a thread, which every tensor has as an aligned vector.
    pub(crate) channels: u32,
    /// Whether neighbouring threads have neighbouring pixels, rather than channels.
    pub(crate) along_width: bool,
}

/// The number of a pixel in an image of these extents, with the width fastest.
pub(crate) fn flat([depth, row, column]: [Val<u32>; 3], extents: [Val<u32>; 3]) -> Val<u32> {
    (depth * extents[1] + row) * extents[2] + column
}

impl Threads {
    /// The way that suits a batch with so many spatial axes.
    pub(crate) fn of<T: Element>(axes: usize, view: TensorView<T, 5>) -> Self {
        let ([.., width, channels], [.., step, channel_step]) = (view.shape(), view.strides());
        let along_width = channels > 1 && width > 1 && step < channel_step;
        Self { axes, channels: 16 / size_of::<T>() as u32, along_width }.and(view)
    }

    /// The same, with vectors that another tensor has too.
    pub(crate) fn and<T: Element, const R: usize>(self, view: TensorView<T, R>) -> Self {
        let (shape, strides) = (view.shape(), view.strides());
        let steps = (0..R - 1).filter(|&axis| shape[axis] > 1).map(|axis| strides[axis]);
        let bits = steps.fold(shape[R - 1] | (view.address() as usize / size_of::<T>()), |bits, step| bits | step);
        let most = if strides[R - 1] == 1 { 1 << bits.trailing_zeros().min(4) } else { 1 };
        Self { channels: self.channels.min(most), ..self }
    }

    /// Tells the compiler that a tensor has these vectors.
    pub(crate) fn vectors<T: Element, const R: usize, A: Access>(&self, view: View<T, R, A>) -> View<T, R, A> {
        if self.channels > 1 { view.with_aligned_rows(self.channels * size_of::<T>() as u32) } else { view }
    }

    /// Tells the compiler what is known of a batch.
    pub(crate) fn batch<T: Element, A: Access>(&self, view: View<T, 5, A>) -> View<T, 5, A> {
        (1..=3 - self.axes).fold(self.vectors(view), |view, axis| view.with_extent(axis, 1))
    }

    /// Sets the grid, and runs `body` in a thread for each image, pixel and first channel of a shape.
    pub(crate) fn deal(&self, shape: [Val<u32>; 5], body: impl Fn(Val<u32>, [Val<u32>; 3], Val<u32>)) {
        let [images, depth, height, width, channels] = shape;
        let extents = [depth, height, width, channels / self.channels];
        let each = extents.iter().fold(Val::from(1), |each: Val<u64>, extent| each.min(1 << 32) * extent.cast::<u64>());
        let limit = u64::from(MAX_EXTENT);
        require(each.le(limit), "one image has {} vectors of channels, and the limit is {}", &[&each, &limit]);
        // Each row of the grid has as many images as keep its threads' numbers within 31 bits.
        let each = each.min(limit).cast::<u32>();
        let together = (MAX_EXTENT / each.max(1)).min(images).max(1);
        set_grid([(together * each).div_ceil(block_size()), images.div_ceil(together)]);

        let [block, row] = block_coordinates();
        let (mut index, mut at) = (block.min(MAX_EXTENT / block_size()) * block_size() + thread_index(), extents);
        for axis in if self.along_width { [2, 1, 0, 3] } else { [3, 2, 1, 0] } {
            let extent = extents[axis].max(1);
            (index, at[axis]) = (index / extent, index % extent);
        }
        let image = row * together + index;
        // SAFETY: no thread has touched global memory yet.
        unsafe { overlap_launch() };
        when(index.lt(together) & image.lt(images), || body(image, [at[0], at[1], at[2]], at[3] * self.channels));
    }
}
