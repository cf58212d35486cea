//! im2col and col2im, for those who want the matrix of patches itself. A convolution never stores it.

use warploom_runtime::lang::{In, Out, Val, Var, kernel, unroll};
use warploom_runtime::{Device, Error, Result, Stream, TensorView, TensorViewMut};

use crate::cache::Kernels;
use crate::image::{Slides, Threads, check_shape, flat, for_each_cover, for_each_tap};
use crate::{Channels, Real, Sliding};

const NAME: &str = "im2col";

/// Between images and their patches, which are `[batch, places, taps, channels]`, at any strides. Places and taps are in
/// row-major order. PyTorch's `unfold` has the same axes in the order `[0, 3, 2, 1]`.
#[derive(Debug)]
pub struct Columns<T> {
    device: Device,
    sliding: Sliding,
    channels: Channels,
    unfold: Kernels<Threads, (In<T, 5>, Out<T, 4>)>,
    fold: Kernels<Threads, (In<T, 4>, Out<T, 5>)>,
}

impl<T: Real> Columns<T> {
    /// A plan for a device. It takes images of any size.
    pub fn new(device: &Device, sliding: Sliding) -> Self {
        let (unfold, fold) = Default::default();
        Self { device: device.clone(), sliding, channels: Channels::First, unfold, fold }
    }

    /// Which axis of the images has the channels: the one after the batch, unless this is set.
    #[must_use]
    pub fn channels(self, channels: Channels) -> Self {
        Self { channels, ..self }
    }

    /// The shape of the patches of images of this shape.
    pub fn shape(&self, images: &[usize]) -> Result<[usize; 4]> {
        self.fit(images).map(|(_, shape)| shape)
    }

    fn fit(&self, images: &[usize]) -> Result<(Slides, [usize; 4])> {
        let not_images = || Error::invalid(NAME, format!("a batch of images has 3 to 5 axes, unlike {images:?}"));
        let (batch, image, channels) = self.channels.split(images).ok_or_else(not_images)?;
        let (slides, places) = self.sliding.fit(NAME, image)?;
        let taps = slides.iter().map(|slide| slide.size as usize).product();
        Ok((slides, [batch, places.iter().product(), taps, channels]))
    }

    /// Copies each patch, with zeros for the padding.
    pub fn im2col<'a, const R: usize>(
        &self,
        stream: &Stream,
        images: impl Into<TensorView<'a, T, R>>,
        patches: impl Into<TensorViewMut<'a, T, 4>>,
    ) -> Result<()> {
        let (images, patches) = (images.into(), patches.into());
        let (slides, shape) = self.fit(&images.shape())?;
        check_shape(NAME, "the tensor of patches", &patches.shape(), &shape)?;
        let images = self.channels.lift(images)?;
        let threads = Threads::of(R - 2, images).and(patches.view());
        self.unfold.get(threads, || im2col::compile(&self.device, slides, threads))?.launch(stream, images, patches)
    }

    /// Makes each pixel the sum of the taps that lie on it: the gradient of [`Self::im2col`].
    pub fn col2im<'a, const R: usize>(
        &self,
        stream: &Stream,
        patches: impl Into<TensorView<'a, T, 4>>,
        images: impl Into<TensorViewMut<'a, T, R>>,
    ) -> Result<()> {
        let (patches, images) = (patches.into(), images.into());
        let (slides, shape) = self.fit(&images.shape())?;
        check_shape(NAME, "the tensor of patches", &patches.shape(), &shape)?;
        let images = self.channels.lift_mut(images)?;
        let threads = Threads::of(R - 2, images.view()).and(patches);
        self.fold.get(threads, || col2im::compile(&self.device, slides, threads))?.launch(stream, patches, images)
    }
}

fn places(slides: &Slides, image: [Val<u32>; 3]) -> [Val<u32>; 3] {
    [0, 1, 2].map(|axis| slides[axis].places(image[axis]))
}

#[kernel]
fn im2col<T: Real>(images: In<T, 5>, patches: Out<T, 4>, #[constant] slides: Slides, #[constant] threads: Threads) {
    let (images, patches) = (threads.batch(images), threads.vectors(patches));
    let [batch, image @ .., channels] = images.shape();
    let places @ [depth, height, width] = places(&slides, image);
    threads.deal([batch, depth, height, width, channels], |n, place, c| {
        for_each_tap(&slides, place, |tap, [d, h, w]| {
            let values = images.load_padded([n, d, h, w, c], threads.channels);
            patches.store_clipped([n, flat(place, places), tap, c], &values);
        });
    });
}

#[kernel]
fn col2im<T: Real>(patches: In<T, 4>, images: Out<T, 5>, #[constant] slides: Slides, #[constant] threads: Threads) {
    let (images, patches) = (threads.batch(images), threads.vectors(patches));
    let [_, image @ .., _] = images.shape();
    let places = places(&slides, image);
    threads.deal(images.shape(), |n, pixel @ [d, h, w], c| {
        let sums = Vec::from_iter((0..threads.channels).map(|_| Var::new(Val::<T::Wide>::default())));
        for_each_cover(&slides, places, pixel, |tap, place| {
            let values = patches.load_padded([n, flat(place, places), tap, c], threads.channels);
            for (sum, value) in unroll(sums.iter().zip(values)) {
                sum.set(sum.get() + value.cast::<T::Wide>());
            }
        });
        images.store_clipped([n, d, h, w, c], &Vec::from_iter(sums.iter().map(|sum| sum.get().cast())));
    });
}
