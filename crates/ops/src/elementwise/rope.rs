//! Rotary position embedding.

use std::marker::PhantomData;

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{AnyVal, Float, Scalar};
use warploom_runtime::{Device, Result, Stream, ensure};

use crate::rows::{Dims, Mode, Operand, Row, RowKernel};
use crate::source::Input;
use crate::types::with_type;
use crate::{Real, Sink, Source};

const NAME: &str = "rope";

/// Which elements of the last axis turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RopeStyle {
    /// Each in the first half with its like in the second, as in GPT-NeoX and Hugging Face's Llama.
    Halves,
    /// Neighbours, as in GPT-J.
    Interleaved,
}

/// The cosines and sines of the angles, with one for each pair that turns along their last axis.
pub struct Angles<'a, W> {
    tables: [Source<'a, W>; 2],
    positions: Option<Source<'a, u32>>,
}

impl<'a, W> Angles<'a, W> {
    /// Tables whose other axes broadcast to the input's: `[tokens, 1, pairs]` for `[…, tokens,
    /// heads, size]`.
    pub fn new(cos: impl Into<Source<'a, W>>, sin: impl Into<Source<'a, W>>) -> Self {
        Self {
            tables: [cos.into(), sin.into()],
            positions: None,
        }
    }

    /// The rows of two-axis tables at these positions: `[tokens]` or `[batch, tokens]` for an input
    /// of `[…, tokens, heads, size]`. For another order of axes, give them one for each of the
    /// input's but the last, such as `[1, 1, tokens]` for `[batch, heads, tokens, size]`. They
    /// broadcast.
    #[must_use]
    pub fn at(self, positions: impl Into<Source<'a, u32>>) -> Self {
        Self {
            positions: Some(positions.into()),
            ..self
        }
    }
}

/// Turns pairs of elements by angles. If there are fewer angles than pairs, the rest of the axis is
/// copied.
#[derive(Debug)]
pub struct Rope<T>(Kernels, PhantomData<fn(T)>);

impl<T: Real> Rope<T> {
    /// A plan for a device.
    pub fn new(device: &Device, style: RopeStyle) -> Self {
        Self(
            Kernels::new(device, style, T::TYPE, T::Wide::TYPE),
            PhantomData,
        )
    }

    /// Puts a run on a stream.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        x: impl Into<Source<'a, T>>,
        angles: Angles<'a, T::Wide>,
        out: impl Into<Sink<'a, T>>,
    ) -> Result<()> {
        let (tables, positions) = (
            angles.tables.map(Source::untyped),
            angles.positions.map(Source::untyped),
        );
        self.0
            .run(stream, x.into().untyped(), tables, positions, out.into().0)
    }
}

/// The slots are the two members of each pair, the cosines, the sines, the two results, and the
/// positions. Neighbours of type `ty` may be [paired](Operand::paired) in the first of their slots, so
/// that they move in vectors.
fn rotate<W: Float>(row: &Row, ty: Type) {
    row.each(|item| {
        let member = |index: u32| match row.has(1) {
            true => item.read::<W>(index as usize),
            false => {
                let bits = item.read::<u64>(0) >> (index * ty.bits());
                AnyVal::from_bits(ty, bits).cast(W::TYPE).typed()
            }
        };
        let [a, b] = [0, 1].map(member);
        let [cos, sin] = [2, 3].map(|slot| item.read::<W>(slot));
        let turned = [a.mul_add(cos, -b * sin), b.mul_add(cos, a * sin)];
        // In place, a wrong position would otherwise wipe its token out.
        let is_in_range = item.is_in_range(2);
        if row.has(5) {
            item.write_where(is_in_range, 4, turned[0]);
            item.write_where(is_in_range, 5, turned[1]);
        } else {
            let [low, high] = turned.map(|value| AnyVal::from(value).cast(ty).to_bits());
            item.write_where(is_in_range, 4, high << ty.bits() | low);
        }
    });
}

#[derive(Debug)]
struct Kernels {
    style: RopeStyle,
    turn: RowKernel,
    copy: RowKernel,
}

impl Kernels {
    fn new(device: &Device, style: RopeStyle, ty: Type, wide: Type) -> Self {
        let rotate: fn(&Row, Type) = with_type!(wide, W: Real => rotate::<W>);
        let turn = RowKernel::new(NAME, device, Mode::Pointwise, 2, move |row| rotate(row, ty));
        let copy = RowKernel::new(NAME, device, Mode::Pointwise, 1, |row| {
            row.each(|item| item.copy(0, 1))
        });
        Self { style, turn, copy }
    }

    fn run<'a>(
        &self,
        stream: &Stream,
        x: Input<'a>,
        tables: [Input<'a>; 2],
        positions: Option<Input<'a>>,
        out: Operand<'a>,
    ) -> Result<()> {
        let x = x.or(NAME, &out)?.shaped(NAME, "x", &out.shape)?;
        let [cos, sin] = tables.map(|table| table.apart(NAME, "a table"));
        let (cos, width) = (cos?, x.shape.last().copied().unwrap_or(0));
        let pairs = cos.shape.last().copied().unwrap_or(0);
        ensure!(
            !x.shape.is_empty(),
            NAME,
            "x is a scalar, and must have an axis"
        );
        ensure!(
            pairs <= width / 2,
            NAME,
            "the tables have shape {:?}, and x has {:?}: too many angles",
            cos.shape,
            x.shape
        );
        let (last, mut tables) = (
            x.shape.len() - 1,
            [sin?.shaped(NAME, "the table of sines", &cos.shape)?, cos],
        );
        let mut positions = positions
            .map(|positions| positions.apart(NAME, "the positions"))
            .transpose()?;
        if let Some(positions) = &mut positions {
            ensure!(
                tables[0].shape.len() == 2,
                NAME,
                "with positions the tables must have two axes, not {:?}",
                tables[0].shape
            );
            let (given, leading) = (positions.shape.clone(), &x.shape[..last]);
            if given.len() < last && given.last().is_some_and(|&tokens| tokens != 1) {
                positions.insert(given.len());
            }
            ensure!(
                positions.broadcasts_to(leading),
                NAME,
                "the positions have shape {given:?}, and x has {:?}: they need its tokens, which come before its heads, or \
                 an axis for each of {leading:?}",
                x.shape
            );
            positions.insert(positions.shape.len());
            tables = tables.map(|table| table.free(0, Some(6)).squeeze(0));
        }
        let (given, leading) = (&tables[0].shape, &x.shape[..last]);
        ensure!(
            tables[0].broadcasts_to(&[leading, &[pairs]].concat()),
            NAME,
            "the tables have shape {given:?}, and x has {:?}: their other axes must broadcast to {leading:?}",
            x.shape
        );

        let members = |tensor: &Operand<'a>| match self.style {
            RopeStyle::Halves => {
                [0, 1].map(|half| Some(tensor.slice(last, half * pairs..(half + 1) * pairs)))
            }
            RopeStyle::Interleaved => {
                let turned = tensor.slice(last, 0..2 * pairs);
                let both = turned.clone().split(last, 2);
                let member = |index| both.slice(last + 1, index..index + 1).squeeze(last + 1);
                match turned.paired() {
                    Some(paired) => [Some(paired), None],
                    None => [0, 1].map(member).map(Some),
                }
            }
        };
        let ([a, b], [first, second], [sin, cos]) = (members(&x), members(&out), tables);
        let shape = Dims::from_iter(leading.iter().copied().chain([pairs]));
        let (cos, sin) = (
            cos.broadcast(NAME, "a table", &shape)?,
            sin.broadcast(NAME, "a table", &shape)?,
        );
        self.turn.run_elementwise(
            stream,
            &shape,
            4,
            &[a, b, Some(cos), Some(sin), first, second, positions],
        )?;
        let rest = [x, out].map(|tensor| tensor.slice(last, 2 * pairs..width));
        self.copy
            .run_elementwise(stream, &rest[0].shape.clone(), 1, &rest.map(Some))
    }
}
