//! im2col and col2im, for those who want the matrix of patches itself. A convolution never stores
//! it.

use std::marker::PhantomData;

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{Float, MAX_EXTENT, Val, Var};
use warploom_runtime::{Device, Result, Stream, TensorView, TensorViewMut};

use crate::elementwise::Permute;
use crate::image::{
    Args, Batch, Cover, Footprint, Lead, Period, Pixel, PixelOperator, Slides, Tensors, Tile,
    Variant, assert_rank, box_coordinates, cover_footprints, for_each_cover_group,
    for_each_tap_group, has_planes, pixel_index, pixels_under, tap_footprints, widen,
};
use crate::operand::VECTOR_BYTES;
use crate::types::with_type;
use crate::{Channels, Launcher, Operand, Plan, Real, Sliding, WorkspaceRef};

const NAME: &str = "im2col";

/// The least that memory moves.
const SECTOR_BYTES: usize = 32;

/// Between images and their patches, which are `[batch, places, taps, channels]`, at any strides.
/// Places and taps are in row-major order. PyTorch's `unfold` has the same axes in the order `[0,
/// 3, 2, 1]`.
#[derive(Debug)]
pub struct Columns<T>(Plans, PhantomData<fn(T)>);

impl<T: Real> Columns<T> {
    /// A plan for a device. It takes images of any size.
    pub fn new(device: &Device, sliding: Sliding) -> Self {
        Self(Plans::new(device, T::TYPE, sliding), PhantomData)
    }

    /// Which axis of the images has the channels: the one after the batch, unless this is set.
    #[must_use]
    pub fn channels(mut self, channels: Channels) -> Self {
        self.0.channels = channels;
        self
    }

    /// The shape of the patches of images of this shape.
    pub fn shape(&self, images: &[usize]) -> Result<[usize; 4]> {
        Ok(self.0.fit(images)?.2)
    }

    /// Copies each patch, with zeros for the padding.
    pub fn im2col<'a, const R: usize>(
        &self,
        stream: &Stream,
        images: impl Into<TensorView<'a, T, R>>,
        patches: impl Into<TensorViewMut<'a, T, 4>>,
    ) -> Result<()> {
        self.im2col_in(WorkspaceRef::Own, stream, images, patches)
    }

    /// [`Self::im2col`] with the caller's workspace, of [enough](crate::workspace_len) bytes. Only
    /// planes of many channels use one.
    pub fn im2col_in<'a, const R: usize>(
        &self,
        workspace: impl Into<WorkspaceRef<'a>>,
        stream: &Stream,
        images: impl Into<TensorView<'a, T, R>>,
        patches: impl Into<TensorViewMut<'a, T, 4>>,
    ) -> Result<()> {
        const { assert_rank(R) };
        self.0.run(
            workspace.into(),
            stream,
            images.into().into(),
            patches.into().into(),
        )
    }

    /// Makes each pixel the sum of the taps that lie on it: the gradient of [`Self::im2col`].
    pub fn col2im<'a, const R: usize>(
        &self,
        stream: &Stream,
        patches: impl Into<TensorView<'a, T, 4>>,
        images: impl Into<TensorViewMut<'a, T, R>>,
    ) -> Result<()> {
        self.col2im_in(WorkspaceRef::Own, stream, patches, images)
    }

    /// [`Self::col2im`] with the caller's workspace, as in [`Self::im2col_in`].
    pub fn col2im_in<'a, const R: usize>(
        &self,
        workspace: impl Into<WorkspaceRef<'a>>,
        stream: &Stream,
        patches: impl Into<TensorView<'a, T, 4>>,
        images: impl Into<TensorViewMut<'a, T, R>>,
    ) -> Result<()> {
        const { assert_rank(R) };
        self.0.run(
            workspace.into(),
            stream,
            images.into().into(),
            patches.into().into(),
        )
    }
}

/// [`Columns`] whose element type is a tag.
#[derive(Debug)]
struct Plans {
    sliding: Sliding,
    channels: Channels,
    im2col: Plan<PixelOperator>,
    col2im: Plan<PixelOperator>,
    permute: Permute,
}

impl Plans {
    fn new(device: &Device, ty: Type, sliding: Sliding) -> Self {
        let plan = |name, lead, body: fn(_, _)| {
            Plan::new(
                device,
                PixelOperator {
                    name,
                    options: ty.to_string(),
                    lead,
                    body: Box::new(body),
                },
            )
        };
        Self {
            sliding,
            channels: Channels::First,
            permute: Permute::new("im2col_pack", device),
            im2col: plan(NAME, Lead::Input, im2col),
            col2im: plan(
                "col2im",
                Lead::Output,
                with_type!(ty.widened(), W: Real => col2im::<W>),
            ),
        }
    }

    /// The slides over images of this shape, their places, and the shape of the patches.
    fn fit(&self, images: &[usize]) -> Result<(Slides, [usize; 3], [usize; 4])> {
        let (batch, image, channels) = self.channels.try_split(NAME, images)?;
        let (slides, places) = self.sliding.fit(NAME, image)?;
        let taps = slides.iter().map(|slide| slide.size as usize).product();
        Ok((
            slides,
            places,
            [batch, places.iter().product(), taps, channels],
        ))
    }

    /// Makes the tensor that is borrowed for writing from the other.
    fn run(
        &self,
        workspace: WorkspaceRef,
        stream: &Stream,
        images: Operand,
        patches: Operand,
    ) -> Result<()> {
        let (slides, places, shape) = self.fit(&images.shape)?;
        let axes = images.shape.len() - 2;
        let patches = patches.shaped(NAME, "the tensor of patches", &shape)?;
        let patches = by_tap(patches, places);
        let images = self.channels.to_ndhwc(images);
        self.im2col.run_with(workspace, stream, &mut |launcher| {
            let launch = |launcher: &mut Launcher, images| {
                self.launch(launcher, (slides, axes), images, patches.clone())
            };
            if !is_worth_packing(&images, &patches) {
                return launch(launcher, images.clone());
            }
            let packed = Operand::in_workspace(launcher, images.ty, &images.shape)?;
            if patches.is_written {
                self.permute.launch(launcher, &images, &packed)?;
                launch(launcher, packed.read_only())
            } else {
                launch(launcher, packed.clone())?;
                self.permute.launch(launcher, &packed, &images)
            }
        })
    }

    /// The same on NDHWC images, and patches [by tap](by_tap).
    fn launch<'a>(
        &self,
        launcher: &mut Launcher,
        (slides, axes): (Slides, usize),
        images: Operand<'a>,
        patches: Operand<'a>,
    ) -> Result<()> {
        let spreads_taps = has_ragged_taps(&patches);
        let (plan, footprints, input, output) = if spreads_taps {
            let one_tap = |footprint| Footprint {
                taps: 1,
                ..footprint
            };
            (
                &self.im2col,
                tap_footprints(&slides).map(one_tap),
                images,
                patches,
            )
        } else if patches.is_written {
            (&self.im2col, tap_footprints(&slides), images, patches)
        } else {
            // No two pixels share a tap.
            let apart = |shared: Footprint| Footprint {
                period: shared.period.map(|period| Period {
                    inputs: period.outputs * shared.taps,
                    ..period
                }),
                ..shared
            };
            let footprints = cover_footprints(&slides).map(apart);
            (&self.col2im, footprints, patches, images)
        };
        let mut args = Args {
            axes,
            slides: Some(slides),
            footprints,
            spreads_taps,
            tensors: Tensors {
                input,
                output,
                indices: None,
            },
        };
        plan.launch(launcher, &mut args)
    }
}

/// Patches as an NDHWC batch of places for each tap.
fn by_tap(mut patches: Operand, [deep, high, wide]: [usize; 3]) -> Operand {
    patches.shape[..3].rotate_right(1);
    patches.strides[..3].rotate_right(1);
    patches
        .split_into(2, [deep * high, wide])
        .split_into(2, [deep, high])
}

/// Whether the images should go through a copy with the channels last. A thread of a plane may touch
/// only a few bytes of each sector of the patches, and where windows overlap much, the copy costs little.
fn is_worth_packing(images: &Operand, patches: &Operand) -> bool {
    let has_many_channels = patches.shape[5] * patches.ty.bytes() as usize >= SECTOR_BYTES;
    let overlaps = patches.strides[5] == 1 && patches.len() / 3 >= images.len();
    has_planes(images) && has_many_channels && (overlaps || has_ragged_taps(patches))
}

/// Whether such patches are written, and have their taps side by side, each with channels that fill no
/// sector or are not whole vectors. Neighbouring threads then have neighbouring taps.
fn has_ragged_taps(patches: &Operand) -> bool {
    let channels = patches.shape[5];
    let size = patches.ty.bytes();
    let is_ragged =
        channels * (size as usize) < SECTOR_BYTES || patches.aligned_vector() * size < VECTOR_BYTES;
    let per_image = patches.len() / patches.shape[1].max(1);
    patches.is_written
        && is_ragged
        && patches.strides[0] == channels
        && per_image <= MAX_EXTENT as usize
}

/// A tap's row-major index in its window.
fn tap_index(slides: &Slides, tap: Pixel) -> Val<u32> {
    pixel_index(tap, slides.map(|slide| slide.size.into()))
}

fn im2col(variant: Variant, tensors: Tensors<Batch>) {
    let slides = &variant.slides.expect("patches have a window");
    let (images, patches) = (tensors.input, tensors.output);
    let copy = |tile: &Tile, taps: &[Pixel], indices: &[Val<u32>]| {
        let loaded = images.load(tile, &pixels_under(slides, tile, taps));
        for (first, &index) in indices.iter().enumerate() {
            let of_tap = loaded[first..].iter().step_by(taps.len());
            patches
                .tap(index)
                .store(tile, &Vec::from_iter(of_tap.flatten().copied()));
        }
    };
    if variant.spreads_taps {
        let sizes = slides.map(|slide| slide.size);
        let taps = sizes.into_iter().product();
        return variant
            .tiling
            .for_each_tile_and_tap(&patches, taps, &|tile, tap| {
                copy(tile, &[box_coordinates(tap, sizes)], &[tap])
            });
    }
    variant.tiling.for_each_tile(&patches, &|tile| {
        for_each_tap_group(slides, &|taps| {
            let indices = Vec::from_iter(taps.iter().map(|&tap| tap_index(slides, tap)));
            copy(tile, taps, &indices);
        });
    });
}

/// It sums in `W`.
fn col2im<W: Float>(variant: Variant, tensors: Tensors<Batch>) {
    let slides = &variant.slides.expect("patches have a window");
    let (patches, images) = (tensors.input, tensors.output);
    variant.tiling.for_each_tile(&images, &|tile| {
        let sums = tile.each_element(|| Var::new(Val::<W>::default()));
        for_each_cover_group(slides, patches.image(), tile, &|covers| {
            let place = |cover: &Cover| (tap_index(slides, cover.tap), cover.place);
            let loaded = patches.load_taps(tile, &Vec::from_iter(covers.iter().map(place)));
            for (cover, elements) in covers.iter().zip(loaded) {
                for (sum, element) in sums[cover.pixel].iter().zip(elements) {
                    sum.set(sum.get() + widen::<W>(element));
                }
            }
        });
        images.store_sums(tile, &sums);
    });
}
