//! The piece of the output that an epilogue works on.

use std::cell::Cell;
use std::rc::Rc;

use warploom_runtime::lang::{Access, Distribution, Element, Out, Val, View, Window, fail};

use super::compose::Work;
use super::totals::Subtotals;

/// A small rectangle of a GEMM's output, held by one warp. An [`Input`](super::Input) fetches what lines up with it.
#[derive(Clone, Debug)]
pub struct Piece<O> {
    out: Out<O, 2>,
    work: Work,
    origin: [Val<u32>; 2],
    distribution: Distribution,
    pub(super) subtotals: Option<Subtotals>,
    /// How many of the epilogue's other outputs have been written.
    pub(super) written: Rc<Cell<u32>>,
    /// How many totals of rows, and of columns, have been fetched.
    pub(super) totals: [Cell<u32>; 2],
}

impl<O: Element> Piece<O> {
    /// The piece of `out` at `origin`.
    pub fn of(out: Out<O, 2>, batch: Val<u32>, origin: [Val<u32>; 2], distribution: &Distribution) -> Self {
        Self::new(out, Work { batch, part: 0.into(), origin, end: None }, origin, distribution, None)
    }

    pub(super) fn new(
        out: Out<O, 2>,
        work: Work,
        origin: [Val<u32>; 2],
        distribution: &Distribution,
        subtotals: Option<Subtotals>,
    ) -> Self {
        Self {
            out,
            work,
            origin,
            distribution: distribution.clone(),
            subtotals,
            written: Rc::default(),
            totals: Default::default(),
        }
    }

    /// The whole output of its batch.
    pub fn out(&self) -> &Out<O, 2> {
        &self.out
    }

    /// Its batch, or its group.
    pub fn batch(&self) -> Val<u32> {
        self.work.batch
    }

    /// Its first row and column.
    pub fn origin(&self) -> [Val<u32>; 2] {
        self.origin
    }

    /// Who holds which element.
    pub fn distribution(&self) -> &Distribution {
        &self.distribution
    }

    /// The same rectangle of a view that has the output's shape, without the rows of other groups.
    pub fn window<T: Element, A: Access>(&self, view: &View<T, 2, A>) -> Window<T, A> {
        self.work.end.into_iter().fold(view.window(self.origin, self.distribution.shape()), Window::ending_at)
    }

    /// Refuses an epilogue that has left one of its outputs unwritten.
    pub(super) fn check_outputs(&self, outputs: u32) {
        if self.written.get() != outputs {
            fail(format!("the epilogue takes {outputs} more outputs, and writes {}", self.written.get()));
        }
    }
}
