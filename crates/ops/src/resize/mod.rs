//! Resizing images of one to three axes, as PyTorch's `interpolate` does without antialiasing.
//!
//! ```
//! use warploom_ops::resize::{Interpolation, Resize};
//! use warploom_runtime::Device;
//!
//! let device = Device::best()?;
//! let stream = device.stream()?;
//! let (x, mut out) = (stream.upload(&[0.0f32, 4.0], [1, 1, 2])?, stream.alloc([1, 1, 4])?);
//! Resize::new(&device, Interpolation::Linear).run(&stream, &x, &mut out)?;
//! assert_eq!(stream.download(&out)?, [0.0, 1.0, 3.0, 4.0]);
//! # Ok::<(), warploom_runtime::Error>(())
//! ```

pub mod reference;

use warploom_runtime::lang::{In, Out, Val, kernel};
use warploom_runtime::{Device, Result, Stream, TensorView, TensorViewMut, ensure};

use crate::cache::Kernels;
use crate::image::Threads;
use crate::{Channels, Real};

/// Where the pixel `i` of an axis comes from, when that goes from `m` pixels to `n`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Interpolation {
    /// The pixel ⌊i · m / n⌋.
    Nearest,
    /// Between the two around (i + ½) · m / n − ½, within the image. Over two axes this is bilinear.
    Linear,
    /// Between the two around i · (m − 1) / (n − 1): PyTorch's `align_corners`.
    LinearCorners,
}

/// A resizing on a device, to the size of whatever output it is given.
#[derive(Debug)]
pub struct Resize<T> {
    device: Device,
    interpolation: Interpolation,
    channels: Channels,
    kernels: Kernels<Threads, (In<T, 5>, Out<T, 5>)>,
}

impl<T: Real> Resize<T> {
    /// A plan for a device.
    pub fn new(device: &Device, interpolation: Interpolation) -> Self {
        Self { device: device.clone(), interpolation, channels: Channels::First, kernels: Kernels::default() }
    }

    /// Which axis has the channels: the one after the batch, unless this is set.
    #[must_use]
    pub fn channels(self, channels: Channels) -> Self {
        Self { channels, ..self }
    }

    /// Puts a run on a stream.
    pub fn run<'a, const R: usize>(
        &self,
        stream: &Stream,
        x: impl Into<TensorView<'a, T, R>>,
        out: impl Into<TensorViewMut<'a, T, R>>,
    ) -> Result<()> {
        let (x, out) = (x.into(), out.into());
        let (from, to) = (x.shape(), out.shape());
        let (x, out) = (self.channels.lift(x)?, self.channels.lift_mut(out)?);
        let agree = [0, 4].into_iter().all(|axis| x.shape()[axis] == out.shape()[axis]);
        ensure!(agree, "resize", "{from:?} and {to:?} differ in their batch or their channels");
        ensure!(!x.is_empty() || out.view().is_empty(), "resize", "{from:?} has no pixel to make {to:?} from");
        let threads = Threads::of(R - 2, out.view()).and(x);
        self.kernels.get(threads, || resize::compile(&self.device, self.interpolation, threads))?.launch(stream, x, out)
    }
}

/// The pixel at or before where one of the output comes from, and how far past it that is. Integers keep it exact.
fn source<T: Real>(interpolation: Interpolation, at: Val<u32>, [from, to]: [Val<u32>; 2]) -> (Val<u32>, Val<T>) {
    let [at, from, to] = [at, from, to].map(Val::cast::<u64>);
    let (numerator, denominator) = match interpolation {
        Interpolation::Nearest => (at * from, to),
        Interpolation::Linear => (((2 * at + 1) * from).max(to) - to, 2 * to),
        Interpolation::LinearCorners => (at * (from - 1), to - 1),
    };
    let denominator = denominator.max(1);
    let whole = numerator / denominator;
    (whole.cast(), (numerator - whole * denominator).cast::<T>() / denominator.cast::<T>())
}

/// The channels between the pixels around a place, along the axes from `axis` on.
fn blend<T: Real>(
    load: &impl Fn([Val<u32>; 3]) -> Vec<Val<T>>,
    around: &[([Val<u32>; 2], Val<T>); 3],
    axis: usize,
    mut pixel: [Val<u32>; 3],
) -> Vec<Val<T>> {
    let Some(&(pair, weight)) = around.get(axis) else { return load(pixel) };
    let [low, high] = pair.map(|at| {
        pixel[axis] = at;
        blend(load, around, axis + 1, pixel)
    });
    // A neighbour of no weight is left out, since it may be infinite.
    let between = |(low, high): (Val<T>, Val<T>)| {
        weight.eq(Val::default()).select(low, high.mul_add(weight, low * (Val::nearest(1.0) - weight)))
    };
    low.into_iter().zip(high).map(between).collect()
}

#[kernel]
fn resize<T: Real>(
    x: In<T, 5>,
    out: Out<T, 5>,
    #[constant] interpolation: Interpolation,
    #[constant] threads: Threads,
) {
    let out = threads.batch(out);
    let [images, to @ .., channels] = out.shape();
    let x = threads.batch(x).with_extent(0, images).with_extent(4, channels);
    let [_, from @ .., _] = x.shape();

    threads.deal(out.shape(), |n, place @ [d, h, w], c| {
        let around = [0, 1, 2].map(|axis| {
            let (low, weight) = source::<T::Wide>(interpolation, place[axis], [from[axis], to[axis]]);
            ([low, (low + 1).min(from[axis] - 1)], weight)
        });
        let load = |[d, h, w]: [Val<u32>; 3]| x.load_padded([n, d, h, w, c], threads.channels);
        let widened = |pixel| Vec::from_iter(load(pixel).into_iter().map(Val::cast));
        let nearest = around.map(|([low, _], _)| low);
        let values = match interpolation {
            Interpolation::Nearest => load(nearest),
            _ => blend(&widened, &around, 3 - threads.axes, nearest).into_iter().map(Val::cast).collect(),
        };
        out.store_clipped([n, d, h, w, c], &values);
    });
}
