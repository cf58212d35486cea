//! Max and average pooling over one to three axes, and their gradients.
//!
//! ```
//! use warploom_ops::Sliding;
//! use warploom_ops::pool::{Kind, Pool};
//! use warploom_runtime::Device;
//!
//! let device = Device::best()?;
//! let stream = device.stream()?;
//! let pool = Pool::new(&device, Kind::Max, Sliding::new([2]).stride([2]));
//! let (x, mut out) = (stream.upload(&[1.0f32, 4.0, 3.0, 2.0], [1, 1, 4])?, stream.alloc([1, 1, 2])?);
//! pool.run(&stream, &x, &mut out)?;
//! assert_eq!(stream.download(&out)?, [4.0, 3.0]);
//! # Ok::<(), warploom_runtime::Error>(())
//! ```

mod config;
mod kernels;
pub mod reference;

pub use config::Config;
pub use kernels::NO_INDEX;
use kernels::{Variant, pool, pool_backward};
use warploom_runtime::lang::{In, Out};
use warploom_runtime::{Device, Error, Kernel, Result, Stream, Tensor, TensorView, TensorViewMut, ensure};

use crate::cache::Kernels;
use crate::image::{Slides, Threads, check_shape};
use crate::reduce::{IgnoreNan, Max, Mean, Reduce};
use crate::tuning::{Outcome, Ranked, Tuned, rank};
use crate::{Channels, Real, Sliding};

const NAME: &str = "pool";

/// What is made of the elements in a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// The greatest, or NaN if there is one. Padding never wins.
    Max,
    /// The greatest of those that are not NaN, or NaN if all are.
    MaxIgnoringNan,
    /// The mean, with the padding counted as zeros, as PyTorch does by default.
    Average,
    /// The mean of those inside the image.
    AverageInside,
}

impl Kind {
    /// Whether it picks one element, which has an index.
    pub fn is_max(self) -> bool {
        matches!(self, Self::Max | Self::MaxIgnoringNan)
    }
}

/// A pooling on a device. It takes images of any size, and compiles a kernel when it first meets a layout.
#[derive(Debug)]
pub struct Pool<T: Real> {
    device: Device,
    kind: Kind,
    channels: Channels,
    window: Window<T>,
    forced: Option<Config>,
    tuned: Tuned<Config>,
    /// By the threads of a block too.
    forward: Kernels<(Variant, u32), Forward<T>>,
    backward: Kernels<Variant, Backward<T>>,
}

type Forward<T> = (In<T, 5>, Out<T, 5>, Out<u32, 5>);
type Backward<T> = (In<T, 5>, In<u32, 5>, Out<T, 5>);

#[derive(Debug)]
enum Window<T> {
    Sliding(Sliding),
    /// The whole image. Where no index is wanted that is a reduction, which spreads a window over many threads.
    Global(Box<Reduce<T>>),
}

impl<T: Real> Pool<T> {
    /// Pools the windows that slide over each channel. Their stride is 1 unless it is set.
    pub fn new(device: &Device, kind: Kind, sliding: Sliding) -> Self {
        Self::of(device, kind, Window::Sliding(sliding))
    }

    /// Pools each channel to one element. The output has ones for the spatial axes.
    pub fn global(device: &Device, kind: Kind) -> Self {
        let reduce = match kind {
            Kind::Max => Reduce::new(device, Max),
            Kind::MaxIgnoringNan => Reduce::new(device, IgnoreNan(Max)),
            Kind::Average | Kind::AverageInside => Reduce::new(device, Mean),
        };
        Self::of(device, kind, Window::Global(Box::new(reduce)))
    }

    fn of(device: &Device, kind: Kind, window: Window<T>) -> Self {
        let (forward, backward) = Default::default();
        let tuned = Tuned::read(device, format!("{NAME} {} {kind:?} ", T::TYPE), str::parse);
        Self { device: device.clone(), kind, channels: Channels::First, window, forced: None, tuned, forward, backward }
    }

    /// Which axis has the channels: the one after the batch, unless this is set.
    #[must_use]
    pub fn channels(self, channels: Channels) -> Self {
        Self { channels, ..self }
    }

    /// Uses one configuration for every forward run, in place of the default and the tuner's.
    #[must_use]
    pub fn with_config(self, config: Config) -> Self {
        Self { forced: Some(config), ..self }
    }

    /// The shape of the output for an input of this shape.
    pub fn output_shape(&self, input: &[usize]) -> Result<Vec<usize>> {
        self.fit(input).map(|(_, shape)| shape)
    }

    fn fit(&self, input: &[usize]) -> Result<(Option<Slides>, Vec<usize>)> {
        let not_images = || Error::invalid(NAME, format!("a batch of images has 3 to 5 axes, unlike {input:?}"));
        let (batch, image, channels) = self.channels.split(input).ok_or_else(not_images)?;
        let (slides, places) = match &self.window {
            Window::Sliding(sliding) => sliding.fit(NAME, image)?,
            Window::Global(_) => Sliding::new(image).fit(NAME, image)?,
        };
        let slides = matches!(self.window, Window::Sliding(_)).then_some(slides);
        Ok((slides, self.channels.shape(batch, &places[3 - image.len()..], channels)))
    }

    /// Puts a run on a stream.
    pub fn run<'a, const R: usize>(
        &self,
        stream: &Stream,
        x: impl Into<TensorView<'a, T, R>>,
        out: impl Into<TensorViewMut<'a, T, R>>,
    ) -> Result<()> {
        self.pool(stream, self.forced, x.into(), out.into(), None)
    }

    /// Also gives where each maximum is: the row-major index of the first such pixel in its image, or [`NO_INDEX`].
    pub fn run_with_indices<'a, const R: usize>(
        &self,
        stream: &Stream,
        x: impl Into<TensorView<'a, T, R>>,
        out: impl Into<TensorViewMut<'a, T, R>>,
        indices: impl Into<TensorViewMut<'a, u32, R>>,
    ) -> Result<()> {
        ensure!(self.kind.is_max(), NAME, "an average has no indices");
        self.pool(stream, self.forced, x.into(), out.into(), Some(indices.into()))
    }

    fn pool<const R: usize>(
        &self,
        stream: &Stream,
        config: Option<Config>,
        x: TensorView<T, R>,
        out: TensorViewMut<T, R>,
        indices: Option<TensorViewMut<u32, R>>,
    ) -> Result<()> {
        let (slides, shape) = self.fit(&x.shape())?;
        check_shape(NAME, "the output", &out.shape(), &shape)?;
        indices.iter().try_for_each(|indices| check_shape(NAME, "the tensor of indices", &indices.shape(), &shape))?;
        let (x, out) = (self.channels.lift(x)?, self.channels.lift_mut(out)?);
        if let (Window::Global(reduce), None) = (&self.window, &indices) {
            return reduce.run(stream, x, &[1, 2, 3], out);
        }
        let indices = indices.map(|indices| self.channels.lift_mut(indices)).transpose()?;
        let threads = Threads::of(R - 2, x).and(out.view());
        let threads = indices.as_ref().map_or(threads, |indices| threads.and(indices.view()));
        let variant = Variant { slides, threads, has_indices: indices.is_some() };
        let kernel = self.kernel(variant, config.unwrap_or_else(|| self.choose(x, variant)))?;
        match indices {
            Some(indices) => kernel.launch(stream, x, out, indices),
            None => kernel.launch(stream, x, out, &mut stream.alloc([0; 5])?),
        }
    }

    fn kernel(&self, mut variant: Variant, config: Config) -> Result<&Kernel<Forward<T>>> {
        let Config { threads, channels } = config.checked()?;
        variant.threads.channels = variant.threads.channels.min(channels);
        self.forward.get((variant, threads), || pool::compile(&self.device, self.kind, variant, threads))
    }

    fn choose(&self, x: TensorView<T, 5>, variant: Variant) -> Config {
        let tuned =
            self.tuned.get(|| suffix(x, variant)).and_then(|it| it.compiled(|config| self.kernel(variant, config)));
        tuned.unwrap_or(Config::widest(variant.threads.channels))
    }

    /// An input as the kernel sees it, and its kernel if the output is dense.
    fn tunable<'a, const R: usize>(&self, x: TensorView<'a, T, R>) -> Result<(TensorView<'a, T, 5>, Variant)> {
        ensure!(
            matches!(self.window, Window::Sliding(_)),
            NAME,
            "a global pooling is a reduction, which `tune_rows` tunes"
        );
        let (slides, x) = (self.fit(&x.shape())?.0, self.channels.lift(x)?);
        Ok((x, Variant { slides, threads: Threads::of(R - 2, x), has_indices: false }))
    }

    /// The configuration that it uses for an input, and an output that lies like it.
    pub fn config<'a, const R: usize>(&self, x: impl Into<TensorView<'a, T, R>>) -> Result<Config> {
        self.tunable(x.into()).map(|(x, variant)| self.forced.unwrap_or_else(|| self.choose(x, variant)))
    }

    /// The configurations that are worth timing for an input. The first is the default.
    pub fn candidates<'a, const R: usize>(&self, x: impl Into<TensorView<'a, T, R>>) -> Result<Vec<Config>> {
        self.tunable(x.into()).map(|(_, variant)| Config::candidates(variant.threads.channels))
    }

    /// What the tuning file calls that problem.
    pub fn problem_name<'a, const R: usize>(&self, x: impl Into<TensorView<'a, T, R>>) -> Result<String> {
        self.tunable(x.into()).map(|(x, variant)| self.tuned.name(suffix(x, variant)))
    }

    /// Times the candidates on an input and a dense output of its own, and gives them from the fastest on. Each must first
    /// agree with the default. This plan then uses the fastest for such inputs, and it is saved for later ones.
    pub fn tune<'a, const R: usize>(
        &mut self,
        stream: &Stream,
        x: impl Into<TensorView<'a, T, R>>,
    ) -> Result<Vec<Ranked<Config>>> {
        let x = x.into();
        let ((lifted, variant), shape) = (self.tunable(x)?, self.output_shape(&x.shape())?);
        let (mut out, mut outcome) = (stream.alloc(std::array::from_fn(|axis| shape[axis]))?, Outcome::of([T::TYPE]));
        let run = |&config: &Config, out: &mut Tensor<T, R>| self.pool(stream, Some(config), x, out.into(), None);
        let ranking =
            rank(&self.device, stream, self.candidates(x)?, &mut out, run, |out, run| outcome.check(stream, out, run))?;
        self.tuned.save(&self.device, suffix(lifted, variant), ranking[0].config)?;
        Ok(ranking)
    }

    /// The gradient `dx` of the input, from the gradient `dy` of the output. A maximum needs its `indices`.
    pub fn backward<'a, const R: usize>(
        &self,
        stream: &Stream,
        dy: impl Into<TensorView<'a, T, R>>,
        indices: Option<TensorView<'a, u32, R>>,
        dx: impl Into<TensorViewMut<'a, T, R>>,
    ) -> Result<()> {
        let (dy, dx, has_indices) = (dy.into(), dx.into(), indices.is_some());
        ensure!(has_indices == self.kind.is_max(), NAME, "the gradient of a maximum, and no other, takes indices");
        let (slides, shape) = self.fit(&dx.shape())?;
        check_shape(NAME, "dy", &dy.shape(), &shape)?;
        indices.iter().try_for_each(|indices| check_shape(NAME, "the tensor of indices", &indices.shape(), &shape))?;
        let (dy, dx) = (self.channels.lift(dy)?, self.channels.lift_mut(dx)?);
        let indices = indices.map(|indices| self.channels.lift(indices)).transpose()?;
        let threads = Threads::of(R - 2, dx.view()).and(dy);
        let variant = Variant { slides, threads: indices.map_or(threads, |indices| threads.and(indices)), has_indices };
        let kernel = self.backward.get(variant, || pool_backward::compile(&self.device, self.kind, variant))?;
        match indices {
            Some(indices) => kernel.launch(stream, dy, indices, dx),
            None => kernel.launch(stream, dy, &stream.alloc([0; 5])?, dx),
        }
    }
}

/// The end of a problem's name in the tuning file. Batches that round up to the same power of two share it.
fn suffix<T: Real>(x: TensorView<T, 5>, Variant { slides, threads, .. }: Variant) -> String {
    let ([batch, image @ .., channels], order) = (x.shape(), if threads.along_width { "first" } else { "last" });
    let windows =
        Vec::from_iter(slides.iter().flatten().map(|it| format!("{}/{}/{}", it.size, it.stride, it.dilation)))
            .join(",");
    format!("windows={windows} image={image:?} channels={channels}-{order} batch={}", batch.next_power_of_two())
}
