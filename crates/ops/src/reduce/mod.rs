//! Reductions over any axes, and prefix sums.
//!
//! Elements are combined in a fixed order, so the same inputs give the same bits.

mod kinds;
mod moments;
mod reducer;
mod scan;
mod squares;
mod steps;
mod two_pass;

use std::marker::PhantomData;

pub use kinds::{AbsMax, ArgMax, ArgMin, IgnoreNan, L1, Max, Mean, Min, Product, Reduction, Sum};
pub(crate) use kinds::{extreme, mean_of, shrunk};
pub(crate) use moments::{Moments, inverse, leeway, scaled, unit_for};
pub(crate) use reducer::Reducer;
pub use scan::PrefixSum;
pub use squares::{L2, Variance};
pub(crate) use steps::{AnyReduction, Steps};
pub(crate) use two_pass::{SecondPass, TwoPass};
use warploom_runtime::lang::{Element, Val, ir};
use warploom_runtime::{Device, Result, Stream, ensure};

use crate::rows::{Axes, Item, Operand, Row, Word, Words};
pub use crate::sort::TopK;
use crate::source::Output;
use crate::{Launcher, Sink, Source, Values};

const NAME: &str = "reduce";

/// Reduces `T`s to `O`s.
///
/// ```
/// use warploom_ops::reduce::{ArgMax, Reduce};
/// use warploom_runtime::Device;
///
/// let device = Device::best()?;
/// let stream = device.stream()?;
/// let (x, mut best) = (stream.upload(&[1.0f32, 5.0, 5.0, 9.0, 2.0, 3.0], [2, 3])?, stream.alloc([2])?);
/// Reduce::<f32, i64>::new(&device, ArgMax).run(&stream, &x, &[-1], &mut best)?;
/// assert_eq!(stream.download(&best)?, [1, 0]);
/// # Ok::<(), warploom_runtime::Error>(())
/// ```
#[derive(Debug)]
pub struct Reduce<T, O = T>(Kernels, PhantomData<fn(T, O)>);

impl<T: Element, O: Element> Reduce<T, O> {
    /// A plan for a device: of one of this module's reductions, or of your own.
    pub fn new<R: Reduction<T, O>>(device: &Device, reduction: R) -> Self {
        let reduction = Box::new(Typed(reduction, PhantomData));
        Self(
            Kernels::new(device, reduction, R::NEEDS_ELEMENTS, R::GIVES_PLACES),
            PhantomData,
        )
    }

    /// Reduces these axes. The output has the others, with or without ones in place of these.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        x: impl Into<Source<'a, T>>,
        axes: &[isize],
        out: impl Into<Sink<'a, O>>,
    ) -> Result<()> {
        self.0.run(
            stream,
            x.into().untyped().apart(NAME, "x")?,
            axes,
            out.into().untyped(),
        )
    }

    pub(crate) fn untyped(self) -> Kernels {
        self.0
    }
}

/// A [`Reduction`] of `T`s to an `O`. Its methods are all that is compiled for each.
struct Typed<R, T, O>(R, PhantomData<fn(T, O)>);

impl<R: Reduction<T, O>, T: Element, O: Element> Typed<R, T, O> {
    fn place(item: Item) -> Val<u64> {
        match R::GIVES_PLACES {
            true => item.get(1),
            false => Val::default(),
        }
    }
}

impl<R: Reduction<T, O>, T: Element, O: Element> AnyReduction for Typed<R, T, O> {
    fn state(&self) -> Vec<ir::Type> {
        R::State::types()
    }

    fn identity(&self) -> Words {
        self.0.identity().words()
    }

    fn lift(&self, item: Item) -> Words {
        self.0.lift(item.get(0), Self::place(item)).words()
    }

    fn lift_run(&self, items: &[Item]) -> Option<Words> {
        let values = Vec::from_iter(items.iter().map(|item| item.get(0)));
        let first = Self::place(items[0]);
        let step = items.get(1).map(|&second| Self::place(second) - first);
        let state = self.0.lift_run(&values, first, step.unwrap_or_default())?;
        Some(state.words())
    }

    fn combine(&self, a: &[Word], b: &[Word]) -> Words {
        self.0.combine(Values::of(a), Values::of(b)).words()
    }

    fn abridge(&self, state: &[Word]) -> Option<(Words, Val<bool>)> {
        let (state, is_right) = self.0.abridge(Values::of(state))?;
        Some((state.words(), is_right))
    }

    fn finish(&self, row: &Row, slot: usize, state: &[Word]) {
        row.set(slot, 0, self.0.finish(Values::of(state)));
    }
}

/// A [`Reduce`] less its types.
#[derive(Debug)]
pub(crate) struct Kernels {
    reducer: Reducer,
    needs_elements: bool,
    gives_places: bool,
}

impl Kernels {
    fn new(
        device: &Device,
        reduction: Box<dyn AnyReduction>,
        needs_elements: bool,
        gives_places: bool,
    ) -> Self {
        Self {
            reducer: Reducer::new(NAME, device, [1, 2], reduction),
            needs_elements,
            gives_places,
        }
    }

    pub(crate) fn run(
        &self,
        stream: &Stream,
        x: Operand,
        axes: &[isize],
        (out, workspace): Output,
    ) -> Result<()> {
        self.reducer.run_with(workspace, stream, &mut |launcher| {
            self.launch(launcher, x.clone(), axes, out.clone())
        })
    }

    fn launch(
        &self,
        launcher: &mut Launcher,
        x: Operand,
        axes: &[isize],
        out: Operand,
    ) -> Result<()> {
        let (shape, line) = (x.shape.clone(), Axes::new(NAME, axes, x.shape.len())?);
        let (out, count) = (
            out.per_row(NAME, "the output", &shape, line)?,
            line.count(&shape),
        );
        ensure!(
            count > 0 || !self.needs_elements,
            NAME,
            "axes {axes:?} of {shape:?} have no element to choose"
        );
        let fits = !self.gives_places || count as i128 <= ir::Facts::any(out.ty).max;
        ensure!(fits, NAME, "{} cannot number {count} places", out.ty);
        let places = self.gives_places.then(|| Operand::places(&shape, line));
        self.reducer
            .launch(launcher, &shape, line, &[Some(x), places], &[Some(out)])
    }
}
