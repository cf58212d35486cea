//! The pixel kernel as an operator. Pooling, resizing, im2col and their gradients each give it the
//! kernel's body.
//!
//! A thread makes a [tile](super::Tile) of the output, and gathers what that needs, so nothing is
//! scattered.

use warploom_runtime::lang::{self, MAX_EXTENT, Slide, set_block};
use warploom_runtime::{Device, Result};

use super::batch::{Contiguous, Storage};
use super::{Batch, Config, FEW_CHANNELS, Footprint, Slides, Tiling, gcd};
use crate::{Launcher, Operand, Operator};

/// The most channels in a tile.
const MAX_CHANNELS: u32 = 32;
/// Pixels are [interleaved](Contiguous::Interleaved) only in rows up to so wide, under slides whose
/// numbers are at most [`MAX_INTERLEAVED_SLIDE`]. A column times the channels then never wraps.
pub(crate) const MAX_INTERLEAVED_WIDTH: u32 = 1 << 16;
const MAX_INTERLEAVED_SLIDE: u32 = 1 << 7;

/// The tensors of a pixel kernel: operands on the host, and batches in the kernel. The last five
/// axes of each are NDHWC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tensors<T> {
    pub(crate) input: T,
    pub(crate) output: T,
    /// Where the maxima of a pooling are.
    pub(crate) indices: Option<T>,
}

impl<T> Tensors<T> {
    fn iter(&self) -> impl Iterator<Item = &T> {
        [&self.input, &self.output].into_iter().chain(&self.indices)
    }

    fn map<U>(&self, f: impl Fn(&T) -> U) -> Tensors<U> {
        Tensors {
            input: f(&self.input),
            output: f(&self.output),
            indices: self.indices.as_ref().map(f),
        }
    }

    /// Makes something of each, with its name and its storage.
    fn map_stored<U>(
        &self,
        storage: &Tensors<Storage>,
        f: impl Fn(&str, &T, Storage) -> U,
    ) -> Tensors<U> {
        let indices = self.indices.as_ref().zip(storage.indices);
        Tensors {
            input: f("input", &self.input, storage.input),
            output: f("output", &self.output, storage.output),
            indices: indices.map(|(indices, storage)| f("indices", indices, storage)),
        }
    }
}

/// One run.
pub(crate) struct Args<'a> {
    /// The spatial axes that the images really have.
    pub(crate) axes: usize,
    /// The window, if one slides.
    pub(crate) slides: Option<Slides>,
    pub(crate) footprints: [Footprint; 3],
    /// Whether the output is patches, of which a thread makes one tap.
    pub(crate) spreads_taps: bool,
    pub(crate) tensors: Tensors<Operand<'a>>,
}

/// The constants that a kernel's body gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Variant {
    pub(crate) axes: usize,
    pub(crate) slides: Option<Slides>,
    pub(crate) footprints: [Footprint; 3],
    /// Whether 31 bits may not hold a few times the product of an input's and an output's coordinate.
    pub(crate) has_long_axis: bool,
    pub(crate) spreads_taps: bool,
    pub(crate) tiling: Tiling,
}

/// The layouts of a run, and the size of its [`Lead`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Class {
    pub(super) axes: usize,
    pub(super) slides: Option<Slides>,
    pub(super) footprints: [Footprint; 3],
    has_long_axis: bool,
    pub(super) spreads_taps: bool,
    pub(super) storage: Tensors<Storage>,
    pub(super) element_bytes: u32,
    /// Whether the lead has a plane for each channel.
    pub(super) along_width: bool,
    /// The most channels in a tile.
    pub(super) max_channels: u32,
    /// Rounded up to a power of two.
    batch: usize,
    image: [usize; 3],
    channels: usize,
}

impl Class {
    /// The number of channels, if they are few enough to be a constant of the kernel.
    fn few_channels(&self) -> Option<u32> {
        let is_few = (1..FEW_CHANNELS as usize).contains(&self.channels);
        is_few.then_some(self.channels as u32)
    }

    /// The channels that a configuration's tiles really have.
    pub(super) fn tile_channels(&self, config: Config) -> u32 {
        let most = config.channels.min(self.max_channels);
        self.few_channels().map_or(most, |all| gcd(all, most))
    }

    fn tiling(&self, config: Config) -> Tiling {
        let is_interleaved =
            |storage: &Storage| matches!(storage.contiguous, Contiguous::Interleaved(_));
        let mut pixels = config.pixels;
        pixels[..3 - self.axes].fill(1);
        Tiling {
            channels: self.tile_channels(config),
            pixels,
            along_width: self.along_width && !self.spreads_taps,
            max_width: match self.storage.iter().any(is_interleaved) {
                true => MAX_INTERLEAVED_WIDTH,
                false => MAX_EXTENT,
            },
        }
    }
}

/// The NDHWC batch whose layout the order of the threads follows, and whose size names the problem.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Lead {
    Input,
    Output,
}

impl Lead {
    fn of<T>(self, tensors: &Tensors<T>) -> &T {
        match self {
            Self::Input => &tensors.input,
            Self::Output => &tensors.output,
        }
    }
}

/// Whether each channel of an NDHWC batch is a plane.
pub(crate) fn has_planes(batch: &Operand) -> bool {
    batch.shape[3] > 1 && batch.shape[4] > 1 && batch.strides[3] < batch.strides[4]
}

/// The depth, the height and the width of a tensor.
fn image_of(tensor: &Operand) -> [usize; 3] {
    let depth = tensor.shape.len() - 4;
    std::array::from_fn(|axis| tensor.shape[depth + axis])
}

fn is_short(slide: Slide) -> bool {
    let [before, after] = slide.padding.map(i32::unsigned_abs);
    let numbers = [slide.size, slide.stride, slide.dilation, before, after];
    numbers
        .iter()
        .all(|&number| number <= MAX_INTERLEAVED_SLIDE)
}

type Body = dyn Fn(Variant, Tensors<Batch>) + Send + Sync;

pub(crate) struct PixelOperator {
    /// That of the kernel.
    pub(crate) name: &'static str,
    /// What follows it in the tuning file: the element type, and the operator's options.
    pub(crate) options: String,
    pub(crate) lead: Lead,
    pub(crate) body: Box<Body>,
}

impl Operator for PixelOperator {
    type Args<'a> = Args<'a>;
    type Class = Class;
    type Config = Config;

    fn name(&self) -> &'static str {
        self.name
    }

    fn problem(&self) -> String {
        format!("{} {}", self.name, self.options)
    }

    fn classify(&self, args: &Args) -> Result<Class> {
        let tensors = &args.tensors;
        let lead = self.lead.of(tensors);
        let [from, to] = [&tensors.input, &tensors.output].map(image_of);
        let may_interleave = from[2].max(to[2]) <= MAX_INTERLEAVED_WIDTH as usize
            && args.slides.is_none_or(|slides| is_short(slides[2]));
        let mut storage = tensors.map(|tensor| Storage::of(tensor, may_interleave));
        if args.footprints[2] == Footprint::looped(1) {
            // Loops of single taps have no use for vectors of columns, so all widths share a kernel.
            storage = storage.map(|storage| storage.without_column_vectors());
        }
        let channels = lead.shape[4];
        let is_long = |axis: usize| (from[axis] + 8).saturating_mul(to[axis] + 8) >= 1 << 29;
        Ok(Class {
            axes: args.axes,
            slides: args.slides,
            footprints: args.footprints,
            has_long_axis: args.slides.is_none() && (0..3).any(is_long),
            storage,
            spreads_taps: args.spreads_taps,
            element_bytes: lead.ty.bytes(),
            along_width: has_planes(lead),
            max_channels: match self.lead.of(&storage) {
                _ if args.spreads_taps => storage.output.vector,
                own if own.contiguous == Contiguous::Channels => own.vector,
                // No two pixels share a load from patches, so neighbouring threads take the channels.
                _ if tensors.input.shape.len() > 5 && !has_planes(lead) => 1,
                _ if channels < FEW_CHANNELS as usize => channels.max(1) as u32,
                _ => 1 << channels.min(MAX_CHANNELS as usize).ilog2(),
            },
            batch: lead.shape[0]
                .checked_next_power_of_two()
                .unwrap_or(usize::MAX),
            image: image_of(lead),
            channels,
        })
    }

    fn class_name(&self, class: &Class) -> String {
        let Class {
            batch,
            image,
            channels,
            ..
        } = class;
        let slides = class.slides.iter().flatten();
        let windows = Vec::from_iter(
            slides.map(|slide| format!("{}/{}/{}", slide.size, slide.stride, slide.dilation)),
        );
        let order = if class.along_width { "first" } else { "last" };
        format!(
            "windows={} image={image:?} channels={channels}-{order} batch={batch}",
            windows.join(",")
        )
    }

    fn candidates(&self, class: &Class, _: &Device) -> Result<Vec<Config>> {
        Ok(class.candidates())
    }

    fn check(&self, _: &Class, config: Config) -> Result<Config> {
        config.check(self.name)
    }

    fn launch(
        &self,
        launcher: &mut Launcher,
        class: &Class,
        config: &Config,
        args: &mut Args,
    ) -> Result<()> {
        let storage = &class.storage;
        let tensors = args
            .tensors
            .map_stored(storage, |_, tensor, storage| storage.arrange(tensor));
        let variant = Variant {
            axes: class.axes,
            slides: class.slides,
            footprints: class.footprints,
            has_long_axis: class.has_long_axis,
            spreads_taps: class.spreads_taps,
            tiling: class.tiling(*config),
        };
        let few_channels = class.few_channels();
        let alignment = 1 << (class.channels as u32 | variant.tiling.channels).trailing_zeros();
        let kernel = |()| {
            set_block([config.threads]);
            let batches = tensors.map_stored(storage, |name, tensor, storage| {
                Batch::declare(name, tensor, storage, class.axes)
            });
            let [images, .., channels] = batches.output.shape;
            let channels = few_channels.map_or(channels & !(alignment - 1u32), Into::into);
            let with_planes = |batch: &Batch| batch.clone().with_planes(images, channels);
            (self.body)(variant, batches.map(with_planes));
        };
        let trace = |target| Ok(lang::trace(self.name, target, &[], kernel)?.into_ir());
        let mut bind = |binder: &mut _| tensors.iter().try_for_each(|tensor| tensor.bind(binder));
        let key = (variant, storage, few_channels, alignment, config.threads);
        // SAFETY: the language checks every access against the views that are declared. All runs of
        // one operator have tensors of the same types, ranks and access, apart from the indices,
        // whose storage is in the key.
        unsafe { launcher.launch_ir(key, &trace, &mut bind) }
    }

    fn tensors<'a>(&self, args: &'a mut Args) -> Vec<Operand<'a>> {
        args.tensors.iter().cloned().collect()
    }
}
