//! Resizing images by any ratio, one axis after the other.
//!
//! The pixel kernel finds the weights of each output for itself, and loads the product of the taps
//! along all axes. Here a block finds them once for a tile, and resizes the width by itself.

mod kernel;
mod tiling;

use kernel::Geometry;
use serde::{Deserialize, Serialize};
use tiling::{Reach, Tiling};
use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{self, set_block};
use warploom_runtime::{Device, Result, ensure};

use super::{Direction, Filter};
use crate::image::{Batch, Contiguous, MAX_INTERLEAVED_WIDTH, Storage, has_planes};
use crate::plan::config_text;
use crate::types::with_type;
use crate::{Launcher, Operand, Operator};

const NAME: &str = "resize_separable";

/// The longest side of an image. Products of coordinates then fit 31 bits.
const MAX_SIDE: usize = 1 << 14;
/// The most images and channels, and the most tiles of them.
const MAX_COUNT: usize = 1 << 30;
/// The most taps along an axis.
const MAX_TAPS: u32 = 64;
const DEFAULT: Config = Config {
    threads: 128,
    kibibytes: 24,
};
const MAX_KIBIBYTES: u32 = 48;

/// It prints as, and parses from, `threads=256,kibibytes=24`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Config {
    /// The threads of a block.
    threads: u32,
    /// The shared memory that a tile is fitted to.
    kibibytes: u32,
}

config_text!(Config, NAME);

/// One run, on NDHWC batches.
pub(super) struct Args<'a> {
    input: Operand<'a>,
    output: Operand<'a>,
    /// Along the height and the width.
    reach: [Reach; 2],
    /// The most taps along the depth.
    depth_taps: u32,
    geometry: Geometry,
}

/// Makes the images of two batches of planes more channels of one image, if both allow that, since a
/// thread shares its indices among channels.
fn merge_planes(batches: [&mut Operand; 2]) {
    let [images, channels] = [0, 4].map(|axis| batches[0].shape[axis]);
    let merges = |batch: &&mut Operand| {
        channels == 1 || has_planes(batch) && batch.strides[0] == channels * batch.strides[4]
    };
    if images > 1 && batches.iter().all(merges) {
        for batch in batches {
            batch.strides[4] = batch.strides[if channels == 1 { 0 } else { 4 }];
            (batch.shape[0], batch.shape[4]) = (1, images * channels);
        }
    }
}

impl<'a> Args<'a> {
    /// Those for two batches whose images have so many axes, if the kernel can take them.
    pub(super) fn new(
        filter: Filter,
        direction: Direction,
        axes: usize,
        batches: [&Operand<'a>; 2],
    ) -> Option<Self> {
        let [mut input, mut output] = batches.map(Operand::clone);
        let mut sides = input.shape[4 - axes..4]
            .iter()
            .chain(&output.shape[4 - axes..4]);
        let planes = output.shape[0].saturating_mul(output.shape[4]);
        if !sides.all(|side| (2..=MAX_SIDE).contains(side)) || !(1..=MAX_COUNT).contains(&planes) {
            return None;
        }
        let reach_along = |axis: usize| {
            if axis < 4 - axes {
                return Reach::POINT;
            }
            let [read, written] = [&input, &output].map(|batch| batch.shape[axis] as u32);
            Reach::new(filter, direction, read, written)
        };
        let reach = [2, 3].map(reach_along);
        let depth_taps = reach_along(1).taps;
        // Along one axis the pixel kernel does well, unless neighbouring threads read far apart.
        if axes == 1 && !(has_planes(&input) && reach[1].taps > 4) {
            return None;
        }
        if reach[0].taps.max(reach[1].taps).max(depth_taps) > MAX_TAPS || reach[1].skips_pixels() {
            return None;
        }
        merge_planes([&mut input, &mut output]);
        let args = Self {
            geometry: geometry([&input, &output], axes, reach),
            depth_taps,
            input,
            output,
            reach,
        };
        let smallest = Tiling::fit(&args, 0, 1);
        let fits = smallest.bytes(&args.geometry) <= MAX_KIBIBYTES << 10;
        (fits && smallest.tiles(&args) <= MAX_COUNT).then_some(args)
    }
}

fn geometry(batches: [&Operand; 2], axes: usize, reach: [Reach; 2]) -> Geometry {
    const { assert!(MAX_SIDE <= MAX_INTERLEAVED_WIDTH as usize) };
    let storage = batches.map(|batch| Storage::of(batch, true));
    let ty = batches[0].ty;
    let all_channels = batches[0].shape[4];
    let is_interleaved = |it: &Storage| matches!(it.contiguous, Contiguous::Interleaved(_));
    let has_all_channels = all_channels < 4 || storage.iter().any(is_interleaved);
    let has_long_vectors = |it: &Storage| it.contiguous == Contiguous::Channels && it.vector >= 8;
    let along_width = storage.map(|it| has_all_channels || it.contiguous != Contiguous::Channels);
    let channels = match has_all_channels {
        true => all_channels as u32,
        false if storage.iter().any(has_long_vectors) => 8,
        false => 4,
    };
    // Along the channels, a thread loads two columns of four channels or one of eight.
    let columns = [
        if along_width[0] {
            storage[0].columns().clamp(2, 4)
        } else {
            8 / channels
        },
        storage[1].columns().min((4 / ty.bytes()).clamp(1, 2)),
    ];
    Geometry {
        ty,
        axes,
        storage,
        channels,
        channel_alignment: 1 << (all_channels as u32 | channels).trailing_zeros(),
        run: match along_width[1] {
            true => channels,
            false => channels.min(storage[1].vector),
        },
        has_all_channels,
        along_width,
        columns,
        // Many taps make few columns, so the threads must share the rows.
        rows: match columns[1] * channels {
            _ if axes == 1 || reach[1].taps > 8 => 1,
            ..8 => 4,
            _ => 2,
        },
        unrolled: reach.map(Reach::unrolled),
        has_one_round: reach.map(|reach| reach.taps <= reach.unrolled()),
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Class {
    geometry: Geometry,
    taps: [u32; 3],
    /// The height and the width that are written, rounded up to powers of two.
    image: [usize; 2],
}

pub(super) struct Separable {
    pub(super) ty: Type,
    pub(super) filter: Filter,
    pub(super) direction: Direction,
}

impl Operator for Separable {
    type Args<'a> = Args<'a>;
    type Class = Class;
    type Config = Config;

    fn name(&self) -> &'static str {
        match self.direction {
            Direction::Forward => NAME,
            Direction::Backward => "resize_separable_backward",
        }
    }

    fn problem(&self) -> String {
        format!("{} {}", self.name(), self.filter.options(self.ty))
    }

    fn classify(&self, args: &Args) -> Result<Class> {
        Ok(Class {
            geometry: args.geometry,
            taps: [args.depth_taps, args.reach[0].taps, args.reach[1].taps],
            image: [2, 3].map(|axis| args.output.shape[axis].next_power_of_two()),
        })
    }

    fn class_name(&self, class: &Class) -> String {
        let Class { taps, image, .. } = class;
        let channels = class.geometry.channels;
        let along = match class.geometry.along_width[0] {
            true => "width",
            false => "channels",
        };
        format!("taps={taps:?} image={image:?} channels={channels} along={along}")
    }

    fn candidates(&self, _: &Class, _: &Device) -> Result<Vec<Config>> {
        let others = [[256, 16], [256, 40], [128, 12], [256, 24], [512, 48]]
            .map(|[threads, kibibytes]| Config { threads, kibibytes });
        Ok([DEFAULT].into_iter().chain(others).collect())
    }

    fn check(&self, _: &Class, config: Config) -> Result<Config> {
        ensure!(
            matches!(config.threads, 1..=512) && config.kibibytes <= MAX_KIBIBYTES,
            NAME,
            "{config}: a block has 1 to 512 threads, and up to {MAX_KIBIBYTES} kibibytes"
        );
        Ok(config)
    }

    fn launch(
        &self,
        launcher: &mut Launcher,
        class: &Class,
        config: &Config,
        args: &mut Args,
    ) -> Result<()> {
        let geometry = class.geometry;
        let storage = geometry.storage;
        let tiling = Tiling::fit(args, config.kibibytes << 10, launcher.device().sm_count());
        let tensors = [
            storage[0].arrange(&args.input),
            storage[1].arrange(&args.output),
        ];
        let body = |()| {
            set_block([config.threads]);
            let declare = |side: usize| {
                Batch::declare(
                    ["input", "output"][side],
                    &tensors[side],
                    storage[side],
                    geometry.axes,
                )
            };
            let resize = with_type!(self.ty.widened(), W: Real => kernel::resize::<W>);
            let batches = [0, 1].map(declare);
            resize(
                self.filter,
                self.direction,
                geometry,
                batches,
                Tiling::declare(),
            );
        };
        let trace = |target| Ok(lang::trace(self.name(), target, &[], body)?.into_ir());
        let mut bind = |binder: &mut _| {
            tensors.iter().try_for_each(|tensor| tensor.bind(binder))?;
            tiling.bind(binder);
            Ok(())
        };
        // SAFETY: the language checks every access against the views that are declared, whose type and
        // storage are in the key.
        unsafe { launcher.launch_ir((geometry, config.threads), &trace, &mut bind) }
    }

    fn tensors<'a>(&self, args: &'a mut Args) -> Vec<Operand<'a>> {
        vec![args.input.clone(), args.output.clone()]
    }
}
