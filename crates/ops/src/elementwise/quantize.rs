//! Symmetric quantisation to 8 bits: `x ≈ q · scale`, where the scale takes the largest magnitude to the type's.

use std::marker::PhantomData;

use warploom_runtime::lang::{Element, Val, e4m3, e5m2};
use warploom_runtime::{Device, Result, Stream, ensure};

use crate::reduce::Reducer;
use crate::rows::{Axes, Dims, Mode, Operand, Pressure, Program};
use crate::workspace::RowWorkspace;
use crate::{Real, Sink, Source};

const NAME: &str = "quantize";
/// A larger block is read twice, so that many multiprocessors can share it.
const MAX_HELD: usize = 1 << 16;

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
        let is_possible = last.len() <= shape.len() && (!matches!(self, Self::Block(_)) || !last.contains(&0));
        ensure!(is_possible, NAME, "a tensor of {shape:?} cannot be cut into blocks of {last:?}");
        Ok(std::iter::repeat_n(1, shape.len() - last.len()).chain(last.iter().map(|&side| side.max(1))).collect())
    }

    /// The shape of the scales for a tensor: the number of blocks along each axis.
    pub fn scales_shape<const R: usize>(self, shape: [usize; R]) -> Result<[usize; R]> {
        let sides = self.sides(&shape)?;
        Ok(std::array::from_fn(|axis| shape[axis].div_ceil(sides[axis])))
    }
}

/// The scale for values up to this magnitude. It is never zero, so it can be divided by.
pub(crate) fn scale_of<Q: Element>(magnitude: Val<f32>) -> Val<f32> {
    (magnitude / Q::nearest(f64::MAX).widen() as f32).max(f32::MIN_POSITIVE)
}

/// The nearest `Q`, ties to even, saturating. An integer has no NaN, and takes zero for it.
pub(crate) fn quantize<Q: Element>(x: Val<f32>, scale: Val<f32>) -> Val<Q> {
    // One correction makes the product a quotient, so that a tie stays one. Infinities need none, and get NaN from it.
    let near = x * scale.recip();
    let corrected = (-near.mul_add(scale, -x)).mul_add(scale.recip(), near);
    let scaled = corrected.is_nan().select(near, corrected);
    if Q::TYPE.is_integer() { scaled.round_ties_even().cast() } else { scaled.cast() }
}

/// Quantises `T`s to `Q`s, and gives the `f32` scales. A NaN makes its block's scale NaN.
#[derive(Debug)]
pub struct Quantize<T, Q> {
    fused: Program,
    measure: Reducer,
    workspace: RowWorkspace,
    convert: Program,
    types: PhantomData<fn(T, Q)>,
}

impl<T: Real, Q: Quantized> Quantize<T, Q> {
    /// A plan for a device.
    pub fn new(device: &Device) -> Self {
        // The slots: x, its quantised form, the scales.
        let magnitude = |spot: crate::rows::Spot| spot.read::<T, f32>(0).abs();
        let fused = Program::new(NAME, device, Mode::Passes(Pressure::High), 1, move |row| {
            let scale = scale_of::<Q>(row.reduce(0.0.into(), Val::max, magnitude));
            row.set(2, 0, scale);
            row.each(|spot| spot.set(1, quantize::<Q>(spot.read::<T, f32>(0), scale)));
        });
        let measure = Reducer::new(NAME, device, [1, 1], || 0.0.into(), Val::max, magnitude, scale_of::<Q>);
        let convert = Program::new(NAME, device, Mode::Pointwise, 1, |row| {
            row.each(|spot| spot.set(1, quantize::<Q>(spot.read::<T, f32>(0), spot.get(2))))
        });
        Self { fused, measure, convert, workspace: RowWorkspace::default(), types: PhantomData }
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
        let x = x.into().apart(NAME, "x")?;
        Axes::new(NAME, &[], x.shape.len())?;
        let sides = granularity.sides(&x.shape)?;
        let counts: Dims = x.shape.iter().zip(&sides).map(|(extent, &side)| extent.div_ceil(side)).collect();
        let (out, workspace) = out.into().with(&self.workspace);
        let (out, scales) =
            (out.shaped(NAME, "the output", &x.shape)?, scales.into().0.shaped(NAME, "the tensor of scales", &counts)?);
        self.blocks(stream, workspace, [x, out, scales], &sides)
    }

    /// Splits the last axis that is not split yet into blocks and their elements: once for the whole blocks, and once
    /// for a smaller one at the edge.
    fn blocks(
        &self,
        stream: &Stream,
        workspace: &RowWorkspace,
        [x, out, scales]: [Operand; 3],
        sides: &[usize],
    ) -> Result<()> {
        let Some((&side, earlier)) = sides.split_last() else {
            let (shape, slots) = (x.shape.clone(), [x, out, scales].map(Some));
            let line = Axes::from_fn(shape.len(), |axis| axis % 2 == 1);
            if line.count(&shape) <= MAX_HELD {
                return self.fused.rows(stream, &shape, line, &slots);
            }
            self.measure.run(stream, workspace, &shape, line, &slots[..1], &slots[2..])?;
            return self.convert.map(stream, &shape, 1, &slots);
        };
        let (axis, extent) = (earlier.len(), x.shape[earlier.len()]);
        for (blocks, side_here) in [(0..extent / side, side), (extent / side..extent.div_ceil(side), extent % side)] {
            if !blocks.is_empty() {
                let [x, out] = [&x, &out].map(|tensor| {
                    tensor.slice(axis, blocks.start * side..blocks.end.saturating_mul(side)).split(axis, side_here)
                });
                self.blocks(stream, workspace, [x, out, scales.slice(axis, blocks).split(axis, 1)], earlier)?;
            }
        }
        Ok(())
    }
}
