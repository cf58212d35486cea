//! The parts of a GEMM's kernel, for a `#[kernel]` of your own to put together.
//!
//! A [`Product`] has four, and [`Product::run`] traces them into the kernel that a [`Config`]
//! names. A [`Model`] picks that. Each GEMM here is one such choice of parts, and so is
//! convolution.
//!
//! | Part | Says | In CUTLASS |
//! |---|---|---|
//! | [`Loader`] | Which windows of A and B make up a K block | The tiled copies of the collective main loop |
//! | [`MainLoop`] | How a K block is multiplied | Its tiled MMA |
//! | [`Tiles`] | Which block computes which tile | The tile scheduler |
//! | [`Destination`] | What becomes of the accumulator | The collective epilogue |
//!
//! Each kernel has a file: `hopper.rs`, `swap_ab.rs`, `portable.rs`, `packed.rs`, `gemv.rs` and
//! `simt.rs`. Start with the first. For several products in one kernel, use the [block-level pieces](crate::block)
//! that they are written on.

mod destination;
mod gemv;
mod hopper;
mod intermediate;
pub(super) mod packed;
mod packed_factors;
mod portable;
mod scheduler;
mod simt;
mod split_k;
mod swap_ab;

pub use destination::{Destination, OutputViews, PendingEpilogue};
pub(super) use destination::{MIN_STAGED_BYTES, piece_shape};
pub use intermediate::Intermediate;
pub(super) use packed::SUM_PADDING;
pub use scheduler::{Tiles, WorkTile};
pub(super) use split_k::SLICES_IN_FLIGHT;
pub(super) use swap_ab::TileWidths;
use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{Element, Factor, Val, fail};

pub use super::heuristic::{Arithmetic, Model, Rates, Size};
use super::{Config, Kernel};
use crate::block::{BlockProduct, KRange, MmaBlock};
pub use crate::block::{Direct, KBlock, Loader, MainLoop, Swapped};

/// The whole of a GEMM's kernel.
pub struct Product<'a, A: Factor, B = A> {
    /// Which windows are multiplied.
    pub loader: &'a dyn Loader<A, B>,
    /// How: [`Direct`], unless the factors are changed or scaled on the way.
    pub main_loop: &'a dyn MainLoop<A, B>,
    /// The tiles of the output.
    pub tiles: Tiles,
    /// The epilogue and the output.
    pub destination: &'a Destination<'a, A::Sum>,
}

impl<'a, A: Factor, B: Element> Product<'a, A, B> {
    /// Traces it. This sets the kernel's block and grid, and overlaps its launch with the kernel
    /// before. The parts must fit the configuration: the loader its `reads`, and the tiles its
    /// [`split_k`](Tiles::split_k). For [swap-AB](Kernel::SwapAb) they are those of the transposed
    /// product.
    ///
    /// # Safety
    /// The kernel must not touch global memory before this.
    pub unsafe fn run(&self, config: Config) {
        match config.kernel {
            Kernel::Hopper { .. } | Kernel::TmaMma { .. } => hopper::run(self, config),
            Kernel::SwapAb { .. } => swap_ab::run(self, config),
            Kernel::Portable { .. } => portable::run(self, config),
            Kernel::Packed(_) | Kernel::TmaPacked { .. } => {
                fail(format!("{config} is for packed weights"))
            }
            Kernel::Gemv { .. } => gemv::run(self, config),
            Kernel::Simt { threads, .. } => simt::run(self, config, threads),
        }
    }

    /// The columns of the output that a tile covers. `gates` is 2 for a gated epilogue such as
    /// SwiGLU, whose B is `[gate, up]` and which takes a sum from each half, and 1 for any other.
    fn tile_columns(&self, config: Config) -> u32 {
        config.tile[1] / self.destination.gates()
    }

    /// Its main loop, on a block's first ring. With a `width`, B's tile has only so many columns, and
    /// the same memory then holds more stages.
    fn on(
        &self,
        block: &'a MmaBlock,
        config: Config,
        width: Option<Val<u32>>,
    ) -> BlockProduct<'a, A, B> {
        let ring = block.pipeline();
        let reserve = |tiles: [_; 2]| match width {
            Some(width) => ring.elastic_tiles(config.stages, tiles, width),
            None => (
                ring.tile(tiles[0].0, tiles[0].1),
                ring.tile(tiles[1].0, tiles[1].1),
            ),
        };
        let product = BlockProduct::reserved_by(
            block,
            ring,
            config.tile,
            self.loader,
            self.main_loop,
            reserve,
        );
        match self.destination.gates() {
            1 => product,
            _ => product.gated(self.tiles.shape[1]),
        }
    }

    /// The K blocks of one tile: all of them, or those of its split-K slice.
    fn k_range(&self, tile: WorkTile, config: Config) -> KRange {
        KRange::first(self.loader.k_blocks(tile.batch, config.tile[2]))
            .slice(tile.slice, self.tiles.slices)
    }
}

/// `a · b + sum` without tensor cores. Floats are rounded once.
fn mul_add<S: Element>(a: Val<S>, b: Val<S>, sum: Val<S>) -> Val<S> {
    match S::TYPE {
        Type::F32 => a
            .cast::<f32>()
            .mul_add(b.cast::<f32>(), sum.cast::<f32>())
            .cast(),
        Type::F64 => a
            .cast::<f64>()
            .mul_add(b.cast::<f64>(), sum.cast::<f64>())
            .cast(),
        _ => a * b + sum,
    }
}
