//! What the operators on batches of images share: convolution, pooling and resizing.
//!
//! An image has one to three spatial axes. Inside these operators every batch is `[image, depth, height, width, channel]`,
//! at any strides, with ones for the spatial axes that it lacks.

mod sliding;
mod threads;

pub use sliding::Sliding;
pub(crate) use sliding::{Slides, for_each_cover, for_each_tap};
pub(crate) use threads::{Threads, flat};
use warploom_runtime::lang::Element;
use warploom_runtime::{Result, TensorView, TensorViewMut, ensure};

/// Which axis of a batch of images has the channels.
///
/// This only names the axes. Tensors may have any strides, and are fastest when the channels are contiguous.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Channels {
    /// `[batch, channels, spatial axes…]`, as in PyTorch.
    #[default]
    First,
    /// `[batch, spatial axes…, channels]`.
    Last,
}

impl Channels {
    /// The shape of a tensor with these extents.
    pub fn shape(self, batch: usize, image: &[usize], channels: usize) -> Vec<usize> {
        match self {
            Self::First => [&[batch, channels], image].concat(),
            Self::Last => [&[batch], image, &[channels]].concat(),
        }
    }

    /// The batch, the spatial extents and the channels of a shape, if it has one to three spatial axes.
    pub fn split(self, shape: &[usize]) -> Option<(usize, &[usize], usize)> {
        let parts = match (self, shape) {
            (Self::First, [batch, channels, image @ ..]) | (Self::Last, [batch, image @ .., channels]) => {
                (*batch, image, *channels)
            }
            _ => return None,
        };
        (1..=3).contains(&parts.1.len()).then_some(parts)
    }

    /// A dense batch as `[image, pixel, channel]`, which is what a [`Residual`](crate::conv::Residual) takes.
    pub fn pixels<T: Element, const R: usize>(self, view: TensorView<T, R>) -> Result<TensorView<T, 3>> {
        let [images, depth, height, width, channels] = self.lift(view)?.shape();
        match self {
            Self::First => view.reshape([images, channels, depth * height * width])?.permute([0, 2, 1]),
            Self::Last => view.reshape([images, depth * height * width, channels]),
        }
    }

    fn order<const R: usize>(self) -> [usize; R] {
        const { assert!(R >= 3 && R <= 5, "a batch of images has three to five axes") };
        std::array::from_fn(|axis| if self == Self::Last || axis == 0 { axis } else { axis % (R - 1) + 1 })
    }

    /// A batch as the operators see it.
    pub(crate) fn lift<T: Element, const R: usize>(self, view: TensorView<T, R>) -> Result<TensorView<T, 5>> {
        view.permute(self.order())?.unsqueeze(1)
    }

    pub(crate) fn lift_mut<T: Element, const R: usize>(self, view: TensorViewMut<T, R>) -> Result<TensorViewMut<T, 5>> {
        view.permute(self.order())?.unsqueeze(1)
    }
}

/// Spatial extents as three, with ones before them.
pub(crate) fn volume(image: &[usize]) -> [usize; 3] {
    std::array::from_fn(|axis| (axis + image.len()).checked_sub(3).map_or(1, |axis| image[axis]))
}

/// Refuses any shape but this one.
pub(crate) fn check_shape(operation: &'static str, name: &str, shape: &[usize], wanted: &[usize]) -> Result<()> {
    ensure!(shape == wanted, operation, "{name} has shape {shape:?}, and must have {wanted:?}");
    Ok(())
}
