//! The pipeline of a block that keeps some rows resident while tiles of the other side stream past
//! them. A kernel that uses [`BlockPipeline::run`] is written once for both kinds of [`MmaBlock`].

use warploom_runtime::lang::{
    Accumulator, DeviceIterator, Element, Filling, Order, Ring, SharedTile, Stage, Staged, Val,
    overlap_launch,
};

use super::work_tile::WorkTile;
use super::{mma_dim, smem_dim};
use crate::attention::batch::BatchFlags;
use crate::attention::{Config, Tier};
use crate::block::{MmaBlock, StagedLoop};

pub(super) struct BlockPipeline<'a> {
    block: &'a MmaBlock,
    config: Config,
    /// The stages of the streamed tiles.
    pub(super) streamed: &'a Ring,
    /// The one or two buffers of the resident rows.
    pub(super) resident: &'a Ring,
}

/// Shared memory for a tile of one head's tokens, in each stage of a ring.
#[derive(Clone, Copy)]
pub(super) struct HeadTiles<T> {
    pub(super) staged: Staged<T>,
    /// What a copy fills.
    pub(super) shape: [u32; 2],
    /// The columns that an MMA reads.
    mma_columns: u32,
}

/// What the producer loads for a work tile.
pub(super) struct Loads<'a> {
    /// The steps of its mainloop.
    pub(super) steps: &'a dyn Fn(&WorkTile) -> Val<u32>,
    /// Starts the copies of its resident rows.
    pub(super) resident: &'a dyn Fn(&WorkTile, &Filling),
    /// Starts those of one step.
    pub(super) streamed: &'a dyn Fn(&WorkTile, Val<u32>, &Filling),
}

impl<T: Element> HeadTiles<T> {
    pub(super) fn new(ring: &Ring, tokens: u32, head_dim: usize) -> Self {
        let shape = [tokens, smem_dim(head_dim)];
        Self {
            staged: ring.tile(shape, Order::RowMajor),
            shape,
            // The K of an MMA is 32 bytes.
            mma_columns: if size_of::<T>() == 1 {
                shape[1]
            } else {
                mma_dim(head_dim)
            },
        }
    }

    /// So many rows of a stage, from its `first`.
    pub(super) fn rows(&self, stage: Stage, first: Val<u32>, count: u32) -> SharedTile<T> {
        stage
            .tile(&self.staged)
            .part((first, 0), [count, self.mma_columns])
    }

    pub(super) fn all(&self, stage: Stage) -> SharedTile<T> {
        stage.tile(&self.operands())
    }

    /// What an MMA reads of each stage.
    pub(super) fn operands(&self) -> Staged<T> {
        self.staged.part([0, 0], [self.shape[0], self.mma_columns])
    }
}

impl<'a> BlockPipeline<'a> {
    pub(super) fn new(block: &'a MmaBlock, config: Config) -> Self {
        let buffers = match config.tier {
            Tier::Hopper { buffers, .. } => buffers,
            _ => 1,
        };
        Self {
            block,
            config,
            streamed: block.ring(config.stages),
            resident: block.ring(buffers),
        }
    }

    /// Leaves the producer the fewest registers that `setmaxnreg` allows, if the consumers need the
    /// rest for accumulators of so many columns. A producer that has sequences or blocks to look up cannot do
    /// with so few.
    pub(super) fn shrink_producer_for(&self, columns: u32, flags: BatchFlags) {
        let [warpgroups, _] = self.config.warp_grid();
        let looks_up = !flags.is_dense() || flags.has_block_mask;
        if !looks_up && warpgroups == 2 && self.config.registers_for(columns) > 176 {
            self.block.pipeline().set_producer_registers(24);
        }
    }

    /// The row and the column of the block's S at which this warp's part starts. On Hopper it is
    /// the warpgroup's.
    pub(super) fn warp_origin(&self) -> [Val<u32>; 2] {
        self.block.grid().origin_in(self.config.tile)
    }

    /// Zeros for the rows of this warp, or on Hopper of this warpgroup.
    pub(super) fn accumulator(&self, columns: u32) -> Accumulator {
        let shape = [self.config.warp_tile()[0], columns];
        Accumulator::zeros(&self.block.grid().fragment(shape))
    }

    /// Works through the block's tiles. `consume` is given each one, the stage of its resident
    /// rows, which it must release, and its mainloop.
    pub(super) fn run(
        &self,
        scheduler: impl DeviceIterator<Item = WorkTile> + Copy,
        loads: Loads,
        consume: &dyn Fn(&WorkTile, Stage, StagedLoop),
    ) {
        let Self {
            block, resident, ..
        } = self;
        block.run(|| {
            // SAFETY: the threads that call this have not touched global memory yet.
            unsafe { overlap_launch() };
            scheduler.for_each(|work| {
                let steps = (loads.steps)(&work);
                let load = |step, stage: &Filling| (loads.streamed)(&work, step, stage);
                block.produce(|| resident.produce(|stage| (loads.resident)(&work, stage)));
                let mainloop = block.mainloop(self.streamed, steps, &load);
                block.consume(|| consume(&work, resident.acquire(), mainloop));
            });
        });
    }
}
