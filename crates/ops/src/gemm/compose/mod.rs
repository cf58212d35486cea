//! The parts of a GEMM's kernel, for a `#[kernel]` of your own to put together.
//!
//! A [`Product`] has four: a [`Loader`] says which windows are multiplied, a [`MainLoop`] how, [`Tiles`] which block
//! does what, and a [`Destination`] what becomes of the sums. [`Product::run`] traces them into the kernel that a
//! [`Config`] names, and a [`Model`] picks that. Each GEMM here is one such choice of parts, and so is convolution.

mod cycles;
mod destination;
mod dots;
mod hopper;
mod main_loop;
mod model;
mod parts;
mod portable;
mod rates;
mod space;
mod stages;
mod tiles;

pub use destination::{Destination, Finish, Outlet};
pub(super) use main_loop::promoted;
pub use main_loop::{Direct, MainLoop, Step};
pub use model::{Arithmetic, Model, Size};
pub(super) use parts::PARTS_AT_ONCE;
pub use tiles::{Tiles, Work};
use warploom_runtime::lang::{Element, Factor, Order, Val, Window, require};

use super::{Config, Tier};

/// Where the factors come from: A as M by K, and B as K by N, from any views.
///
/// A configuration for Hopper needs windows that TMA can copy, and a portable one takes any.
pub trait Loader<A, B = A> {
    /// How A and B should lie in shared memory: as they do in global memory.
    fn orders(&self) -> [Order; 2];

    /// How many tiles of this depth cover K: at least one. Teams that take turns need a count that the host knows.
    fn steps(&self, batch: Val<u32>, depth: u32) -> Val<u32>;

    /// The window of A from `row` on, for one step.
    fn a(&self, batch: Val<u32>, row: Val<u32>, step: Val<u32>, shape: [u32; 2]) -> Window<A>;

    /// The window of B from `column` on, for one step.
    fn b(&self, batch: Val<u32>, column: Val<u32>, step: Val<u32>, shape: [u32; 2]) -> Window<B>;
}

/// The whole of a GEMM's kernel.
pub struct Product<'a, A: Factor, B = A> {
    /// Which windows are multiplied.
    pub loader: &'a dyn Loader<A, B>,
    /// How: [`Direct`], unless the factors are changed or scaled on the way.
    pub main_loop: &'a dyn MainLoop<A, B>,
    /// The tiles of the output.
    pub tiles: Tiles,
    /// A [`Destination`].
    pub destination: &'a dyn Finish<A::Sum>,
}

impl<A: Factor, B: Element> Product<'_, A, B> {
    /// Traces it. This sets the kernel's block and grid, and overlaps its launch with the kernel before. The
    /// configuration's `splits` and `reads` are for the host: see [`Tiles::split`].
    ///
    /// # Safety
    /// The kernel must not touch global memory before this.
    pub unsafe fn run(&self, config: Config) {
        match (config.specialized(), config.tier) {
            (Some((consumers, _)), _) => hopper::run(self, config, consumers),
            (None, Tier::Dots { warps }) => dots::run(self, config, warps),
            (None, _) => portable::run(self, config),
        }
    }

    /// A tile's first step of this depth, and how many it has.
    fn steps(&self, work: Work, depth: u32) -> (Val<u32>, Val<u32>) {
        let (all, parts) = (self.loader.steps(work.batch, depth), self.tiles.parts);
        if parts.constant() == Some(1) {
            return (0.into(), all);
        }
        require(parts.le(all), "{} steps cannot be split into {} parts", &[&all, &parts]);
        let (each, left) = (all / parts, all % parts);
        (work.part * each + work.part.min(left), each + work.part.lt(left).cast::<u32>())
    }
}
