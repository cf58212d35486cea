//! Prefix sums.

use std::marker::PhantomData;

use warploom_runtime::lang::{Element, Scalar, Val};
use warploom_runtime::{Device, Result, Stream};

use super::reducer::parts_for;
use crate::rows::{Axes, Mode, Problem, Program};
use crate::workspace::RowWorkspace;
use crate::{Number, Sink, Source};

const NAME: &str = "prefix_sum";

/// The running sums of `T`s along an axis, kept in [`Number::Wide`] and each rounded once to `O`.
#[derive(Debug)]
pub struct PrefixSum<T, O = T> {
    scan: Program,
    /// For long lines: the sum of each part, and then of the parts before each.
    totals: Program,
    starts: Program,
    workspace: RowWorkspace,
    types: PhantomData<fn(T, O)>,
}

/// Its slots are the input, the output, and what each part starts from.
fn scan<T: Number, O: Element>(device: &Device, inclusive: bool) -> Program {
    Program::new(NAME, device, Mode::Ordered, 1, move |row| {
        let start = if row.has(2) { row.get(2, row.part()) } else { Val::default() };
        row.scan(
            start,
            Val::default(),
            |a, b| a + b,
            |spot| spot.read::<T, T::Wide>(0),
            |spot, before, own| {
                spot.set(1, if inclusive { before + own } else { before }.cast::<O>());
            },
        );
    })
}

impl<T: Number, O: Element> PrefixSum<T, O> {
    fn new(device: &Device, inclusive: bool) -> Self {
        let totals = Program::new(NAME, device, Mode::Parts, 1, |row| {
            row.set(1, row.part(), row.reduce(Val::default(), |a, b| a + b, |spot| spot.read::<T, T::Wide>(0)));
        });
        let starts = scan::<T::Wide, T::Wide>(device, false);
        Self {
            scan: scan::<T, O>(device, inclusive),
            totals,
            starts,
            workspace: RowWorkspace::default(),
            types: PhantomData,
        }
    }

    /// A plan whose sums go up to and include each element.
    pub fn inclusive(device: &Device) -> Self {
        Self::new(device, true)
    }

    /// A plan whose sums stop before each element.
    pub fn exclusive(device: &Device) -> Self {
        Self::new(device, false)
    }

    /// Puts a run on a stream.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        x: impl Into<Source<'a, T>>,
        axis: isize,
        out: impl Into<Sink<'a, O>>,
    ) -> Result<()> {
        let (out, workspace) = out.into().with(&self.workspace);
        let (shape, line) = (out.shape.clone(), Axes::new(NAME, &[axis], out.shape.len())?);
        let (x, out) = (Some(x.into().or(NAME, &out)?.shaped(NAME, "x", &shape)?), Some(out));
        let whole = Problem::new(NAME, &shape, Some(line), 0, &[x.clone(), out.clone(), None])?;
        let parts = parts_for(&whole, &self.scan.device);
        if parts == 1 {
            return self.scan.launch(stream, whole, 1);
        }
        let mut sums = shape.clone();
        sums[line.first()] = parts;
        workspace.parts.tensors(stream, &[T::Wide::TYPE], &sums, |partial| {
            let (all, by_part) = (Some(partial[0].clone()), Some(partial[0].clone().free(line.first(), None)));
            self.totals.launch(
                stream,
                Problem::new(NAME, &shape, Some(line), 0, &[x.clone(), by_part.clone()])?,
                parts,
            )?;
            self.starts.rows(stream, &sums, line, &[all.clone(), all, None])?;
            self.scan.launch(stream, Problem::new(NAME, &shape, Some(line), 0, &[x, out, by_part])?, parts)
        })
    }
}
