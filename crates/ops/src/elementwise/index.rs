//! Moving elements by indices. An index that is out of range reads zero or writes nothing, and fails the next
//! synchronisation.

use std::marker::PhantomData;

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{Element, Integer, Val};
use warploom_runtime::{Device, Result, Stream, ensure};

use crate::rows::{Axes, Mode, Operand, Program};
use crate::workspace::RowWorkspace;
use crate::{Sink, Source};

/// Reads `T`s at indices of type `I`.
#[derive(Debug)]
pub struct Gather<T, I>(Program, PhantomData<fn(T, I)>);

impl<T: Element, I: Integer> Gather<T, I> {
    const NAME: &'static str = "gather";

    /// A plan for a device.
    pub fn new(device: &Device) -> Self {
        Self(
            Program::new(Self::NAME, device, Mode::Pointwise, 2, |row| {
                row.each(|spot| spot.set(2, spot.get::<Val<T>>(1)))
            }),
            PhantomData,
        )
    }

    /// `out[…, j, …] = x[…, indices[…, j, …], …]` along an axis. The indices, and the other axes of `x`, broadcast.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        x: impl Into<Source<'a, T>>,
        axis: isize,
        indices: impl Into<Source<'a, I>>,
        out: impl Into<Sink<'a, T>>,
    ) -> Result<()> {
        let (x, out) = (x.into().apart(Self::NAME, "x")?, out.into().0);
        ensure!(
            x.shape.len() == out.shape.len(),
            Self::NAME,
            "x has shape {:?} and the output {:?}: their ranks differ",
            x.shape,
            out.shape
        );
        let axis = Axes::new(Self::NAME, &[axis], x.shape.len())?.first();
        self.launch(stream, x.free(axis, Some(0)), indices.into().apart(Self::NAME, "the indices")?, out)
    }

    /// `out[…, :] = table[ids[…], :]`.
    pub fn embedding<'a>(
        &self,
        stream: &Stream,
        table: impl Into<Source<'a, T>>,
        ids: impl Into<Source<'a, I>>,
        out: impl Into<Sink<'a, T>>,
    ) -> Result<()> {
        let (table, mut ids) = (table.into().apart(Self::NAME, "the table")?, ids.into().apart(Self::NAME, "the ids")?);
        ensure!(table.shape.len() == 2, Self::NAME, "the table has shape {:?}, and must have two axes", table.shape);
        let out = out.into().0.shaped(Self::NAME, "the output", &[&ids.shape, &table.shape[1..]].concat())?;
        ids.insert(ids.shape.len());
        self.launch(stream, table.free(0, Some(0)).squeeze(0), ids, out)
    }

    fn launch(&self, stream: &Stream, x: Operand, indices: Operand, out: Operand) -> Result<()> {
        let shape = out.shape.clone();
        let (indices, x) = (
            indices.broadcast(Self::NAME, "the tensor of indices", &shape)?,
            x.broadcast(Self::NAME, "x, but for its axis,", &shape)?,
        );
        self.0.map(stream, &shape, 2, &[indices, x, out].map(Some))
    }
}

/// Writes `T`s at indices of type `I`. Where an index repeats, the last wins, in every run.
#[derive(Debug)]
pub struct Scatter<T, I> {
    clear: Program,
    claim: Program,
    write: Program,
    workspace: RowWorkspace,
    types: PhantomData<fn(T, I)>,
}

impl<T: Element, I: Integer> Scatter<T, I> {
    const NAME: &'static str = "scatter";

    /// A plan for a device.
    pub fn new(device: &Device) -> Self {
        // The slots: indices, places along the axis, the winning place for each target, the source, the output.
        let program = |body: fn(crate::rows::Spot)| {
            Program::new(Self::NAME, device, Mode::Pointwise, 1, move |row| row.each(body))
        };
        Self {
            clear: program(|spot| spot.set(2, Val::from(0u64))),
            claim: program(|spot| spot.raise(2, spot.get(1))),
            write: program(|spot| {
                let (place, winner, value): (Val<u64>, Val<u64>, Val<T>) = spot.get(1);
                spot.set_where(place.eq(winner), 4, value);
            }),
            workspace: RowWorkspace::default(),
            types: PhantomData,
        }
    }

    /// `out[…, indices[…, j, …], …] = source[…, j, …]` along an axis. The indices broadcast, and the rest of `out` stays.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        source: impl Into<Source<'a, T>>,
        axis: isize,
        indices: impl Into<Source<'a, I>>,
        out: impl Into<Sink<'a, T>>,
    ) -> Result<()> {
        let (source, (out, workspace)) =
            (source.into().apart(Self::NAME, "the source")?, out.into().with(&self.workspace));
        let (shape, along) = (source.shape.clone(), Axes::new(Self::NAME, &[axis], source.shape.len())?);
        let axis = along.first();
        ensure!(
            along.without(&out.shape) == along.without(&shape),
            Self::NAME,
            "the source has shape {shape:?} and the output {:?}: they differ off the axis",
            out.shape
        );
        // Winners are decided once for all that share an index, as the elements of a row do.
        let mut indices = indices.into().apart(Self::NAME, "the indices")?;
        indices.clone().broadcast(Self::NAME, "the tensor of indices", &shape)?;
        (indices.shape.len()..shape.len()).for_each(|_| indices.insert(0));
        let (mut contest, mut targets) = (indices.shape.clone(), indices.shape.clone());
        (contest[axis], targets[axis]) = (shape[axis], out.shape[axis]);
        workspace.lines.tensors(stream, &[Type::U64], &targets, |winners| {
            let slots = [
                indices,
                Operand::places(&contest, along),
                winners[0].clone().free(axis, Some(0)),
                source,
                out.free(axis, Some(0)),
            ]
            .map(Some);
            self.clear.map(stream, &contest, 0, &slots[..3])?;
            self.claim.map(stream, &contest, 0, &slots[..3])?;
            self.write.map(stream, &shape, 3, &slots)
        })
    }
}
