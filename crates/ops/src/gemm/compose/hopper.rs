//! The Hopper kernel. Its blocks are persistent. In each, one thread keeps a ring of stages full by TMA, sharing loads
//! across the cluster, while warpgroups multiply them and send the results off.

use warploom_runtime::lang::{
    Accumulator, Consumers, Element, Factor, Pipeline, await_predecessors, device, mma_wait, release_successors, unroll,
};

use super::Product;
use super::stages::Stages;
use crate::gemm::Config;

/// The registers that a consumer's thread has for its sums and the epilogue's inputs.
const REGISTERS: u32 = 184;
/// The same where more than two warpgroups share them.
const FEWER_REGISTERS: u32 = 128;

#[device]
pub(super) fn run<A: Factor, B: Element>(product: &Product<A, B>, config: Config, consumers: Consumers) {
    let pipeline = Pipeline::specialized(config.stages, consumers);
    if config.sum_registers(size_of::<A::Sum>()) > REGISTERS {
        pipeline.set_producer_registers(24);
    }
    let stages = Stages::new(product, &pipeline, config);
    let tiles = product.tiles.deal(config, stages.columns());
    let peers = [tiles.schedule.same_rows(), tiles.schedule.same_columns()];
    product.destination.reserve(config);

    let producer = || {
        // While the kernel before this one ends, the first stages are on their way to L2.
        for first in unroll(tiles.first()) {
            for work in first {
                let (first, steps) = product.steps(work, config.tile[2]);
                // The last step may reach past K, and a prefetch outside a tensor is slow.
                for step in 0..(steps - 1).min(config.stages) {
                    stages.prefetch(work, first + step, peers);
                }
            }
        }
        // SAFETY: this thread has not touched global memory yet.
        unsafe { await_predecessors() };
        for work in tiles {
            let (first, steps) = product.steps(work, config.tile[2]);
            for step in 0..steps {
                pipeline.produce(|stage| stages.fill(stage, work, first + step, peers));
            }
        }
        release_successors();
    };

    pipeline.specialize(producer, |team, _| {
        // SAFETY: these threads have not touched global memory yet.
        unsafe { await_predecessors() };
        for work in tiles.share(team, consumers.teams) {
            let (acc, (first, steps)) = (Accumulator::zeros(&config.fragment()), product.steps(work, config.tile[2]));
            let overlaps = acc.is_asynchronous() && product.main_loop.is_direct();
            let multiply = |step, is_first| stages.multiply(&acc, pipeline.acquire(), work, first + step, is_first);

            pipeline.turn(steps, || {
                if overlaps {
                    multiply(0.into(), true);
                }
                for step in u32::from(overlaps)..steps {
                    multiply(step, false);
                    // This step's products keep the tensor cores busy while the last step's stage is handed back.
                    if overlaps {
                        mma_wait(1);
                    }
                    pipeline.release();
                }
            });
            let registers = if config.warps() > 8 { FEWER_REGISTERS } else { REGISTERS };
            let spare = registers.saturating_sub(config.sum_registers(size_of::<A::Sum>()));
            let finish = product.destination.begin(work, stages.origin(work), acc.distribution(), spare);
            if overlaps {
                mma_wait(0);
                pipeline.release();
            }
            finish(&acc);
        }
    });
}
