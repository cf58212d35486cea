//! The parts of a GEMM's kernel, for a `#[kernel]` of your own to put together.
//!
//! A [`Product`] has four: a [`Loader`] says which windows are multiplied, a [`MainLoop`] how, [`Tiles`] which block
//! does what, and a [`Destination`] what becomes of the sums. [`Product::run`] traces them into the kernel that a
//! [`Config`] names, and a [`Model`] picks that. Each GEMM here is one such choice of parts, and so is convolution.

mod cycles;
mod destination;
mod dots;
mod hopper;
mod loader;
mod main_loop;
mod model;
mod parts;
mod portable;
mod rates;
mod space;
mod stages;
mod tiles;

pub use destination::{Destination, Finish, Outlet};
pub use loader::{Loader, Swapped};
pub(super) use main_loop::promoted;
pub use main_loop::{Direct, MainLoop, Step};
pub use model::{Arithmetic, Model, Size};
pub(super) use parts::PARTS_AT_ONCE;
use tiles::Dealt;
pub use tiles::{Tiles, Work};
use warploom_runtime::lang::{Element, Factor, Val, require};

use super::{Config, Tier};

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
    /// parts must fit the configuration: the loader its `reads`, and the tiles its [`splits`](Tiles::split). For an elastic
    /// one they are those of the output's transpose.
    ///
    /// # Safety
    /// The kernel must not touch global memory before this.
    pub unsafe fn run(&self, config: Config) {
        match (config.specialized(), config.tier) {
            (Some((consumers, _)), _) => hopper::run(self, config, consumers),
            (None, Tier::Dots { .. }) => dots::run(self, config),
            (None, _) => portable::run(self, config),
        }
    }

    /// Sets the grid, and gives this block's tiles.
    fn deal(&self, config: Config) -> Dealt<'_> {
        self.tiles.deal(config, config.tile[1] / self.destination.gates(), config.stretch(A::TYPE.bytes()))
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
