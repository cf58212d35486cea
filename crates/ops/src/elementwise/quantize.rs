//! Symmetric quantisation to 8 bits: `x ≈ q · scale`, where the scale takes the largest magnitude
//! to the type's.

use std::marker::PhantomData;

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{Element, Feature, Val, e4m3, e5m2};
use warploom_runtime::{Device, Result, Stream, ensure};

use crate::check::nearest_value;
use crate::reduce::{Steps, TwoPass};
use crate::rows::{Axes, Dims, Item, Mode, Operand, Pressure, RowKernel};
use crate::source::{Input, Output};
use crate::{Launcher, Real, Sink, Source};

const NAME: &str = "quantize";

/// A type to quantise to.
pub trait Quantized: Element {}

impl Quantized for i8 {}
impl Quantized for e4m3 {}
impl Quantized for e5m2 {}

/// Which elements share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Granularity<'a> {
    /// All.
    Tensor,
    /// Those that differ only along the last axis.
    Row,
    /// Those of a block with these sides along the last axes. Blocks at an edge may be smaller.
    Block(&'a [usize]),
}

impl Granularity<'_> {
    fn sides(self, shape: &[usize]) -> Result<Dims> {
        let last = match self {
            Self::Tensor => shape,
            Self::Row => &shape[shape.len().saturating_sub(1)..],
            Self::Block(sides) => sides,
        };
        let is_possible =
            last.len() <= shape.len() && (!matches!(self, Self::Block(_)) || !last.contains(&0));
        ensure!(
            is_possible,
            NAME,
            "a tensor of {shape:?} cannot be cut into blocks of {last:?}"
        );
        Ok(std::iter::repeat_n(1, shape.len() - last.len())
            .chain(last.iter().map(|&side| side.max(1)))
            .collect())
    }

    /// The shape of the scales for a tensor: the number of blocks along each axis.
    pub fn scales_shape<const R: usize>(self, shape: [usize; R]) -> Result<[usize; R]> {
        let sides = self.sides(&shape)?;
        Ok(std::array::from_fn(|axis| {
            shape[axis].div_ceil(sides[axis])
        }))
    }
}

/// The scale that takes this magnitude to the greatest of a type. It is never zero, so it can be
/// divided by.
pub(crate) fn scale_of(to: Type, magnitude: Val<f32>) -> Val<f32> {
    (magnitude / nearest_value(to, f64::MAX) as f32).max(f32::MIN_POSITIVE)
}

/// What converts to the nearest value of a type, ties to even, saturating. An integer has no NaN,
/// and takes zero for it.
pub(crate) fn quantize(to: Type, x: Val<f32>, scale: Val<f32>) -> Val<f32> {
    // One correction makes the product a quotient, so that a tie stays one. Infinities need none,
    // and get NaN from it.
    let near = x * scale.recip();
    let corrected = (-near.mul_add(scale, -x)).mul_add(scale.recip(), near);
    let scaled = corrected.is_nan().select(near, corrected);
    if to.is_integer() {
        scaled.round_ties_even()
    } else {
        scaled
    }
}

/// Quantises `T`s to `Q`s, and gives the `f32` scales. A NaN makes its block's scale NaN.
#[derive(Debug)]
pub struct Quantize<T, Q>(Kernels, PhantomData<fn(T, Q)>);

impl<T: Real, Q: Quantized> Quantize<T, Q> {
    /// A plan for a device.
    pub fn new(device: &Device) -> Self {
        Self(Kernels::new(device, Q::TYPE), PhantomData)
    }

    /// Puts a run on a stream. The scales have [`Granularity::scales_shape`].
    pub fn run<'a>(
        &self,
        stream: &Stream,
        x: impl Into<Source<'a, T>>,
        granularity: Granularity,
        out: impl Into<Sink<'a, Q>>,
        scales: impl Into<Sink<'a, f32>>,
    ) -> Result<()> {
        self.0.run(
            stream,
            x.into().untyped(),
            granularity,
            out.into().untyped(),
            scales.into().0,
        )
    }
}

/// Their slots are `x`, its quantised form, and the scales.
#[derive(Debug)]
struct Kernels(TwoPass);

impl Kernels {
    fn new(device: &Device, to: Type) -> Self {
        let magnitude = |item: Item| item.read::<f32>(0).abs();
        let convert = move |item: Item, scale| item.write(1, quantize(to, item.read(0), scale));
        // Without an instruction for it, the conversion takes registers.
        let pressure = match device.target().has(Feature::Fp8) {
            true => Pressure::Usual,
            false => Pressure::High,
        };
        let fused = RowKernel::filling(NAME, device, Mode::Passes(pressure), 1, move |row| {
            let scale = scale_of(to, row.reduce(0.0.into(), Val::max, magnitude));
            row.set(2, 0, scale);
            row.each(|item| convert(item, scale));
        });
        let steps = Steps::new(
            || 0.0.into(),
            magnitude,
            Val::max,
            move |row, first, greatest| {
                let scale = scale_of(to, greatest);
                row.set(first + 2, 0, (scale, scale));
            },
        );
        Self(TwoPass::new(fused, 3, steps, convert))
    }

    fn run(
        &self,
        stream: &Stream,
        x: Input,
        granularity: Granularity,
        (out, workspace): Output,
        scales: Operand,
    ) -> Result<()> {
        let x = x.apart(NAME, "x")?;
        Axes::new(NAME, &[], x.shape.len())?;
        let sides = granularity.sides(&x.shape)?;
        let counts: Dims = x
            .shape
            .iter()
            .zip(&sides)
            .map(|(extent, &side)| extent.div_ceil(side))
            .collect();
        let out = out.shaped(NAME, "the output", &x.shape)?;
        let tensors = [
            x,
            out,
            scales.shaped(NAME, "the tensor of scales", &counts)?,
        ];
        self.0.run_with(workspace, stream, &mut |launcher| {
            self.blocks(launcher, tensors.clone(), &sides)
        })
    }

    /// Splits the last axis that is not split yet into blocks and their elements: once for the
    /// whole blocks, and once for a smaller one at the edge.
    fn blocks(
        &self,
        launcher: &mut Launcher,
        [x, out, scales]: [Operand; 3],
        sides: &[usize],
    ) -> Result<()> {
        let Some((&side, earlier)) = sides.split_last() else {
            let (shape, slots) = (x.shape.clone(), [x, out, scales].map(Some));
            let line = Axes::from_fn(shape.len(), |axis| axis % 2 == 1);
            return self.0.launch(launcher, &shape, line, &slots);
        };
        let (axis, extent) = (earlier.len(), x.shape[earlier.len()]);
        for (blocks, side_here) in [
            (0..extent / side, side),
            (extent / side..extent.div_ceil(side), extent % side),
        ] {
            if !blocks.is_empty() {
                let [x, out] = [&x, &out].map(|tensor| {
                    tensor
                        .slice(axis, blocks.start * side..blocks.end.saturating_mul(side))
                        .split(axis, side_here)
                });
                self.blocks(
                    launcher,
                    [x, out, scales.slice(axis, blocks).split(axis, 1)],
                    earlier,
                )?;
            }
        }
        Ok(())
    }
}
