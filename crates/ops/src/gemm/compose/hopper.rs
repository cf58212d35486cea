//! The Hopper kernel. Its blocks are persistent. In each, one thread keeps a ring of stages full by TMA, sharing loads
//! across the cluster, while warpgroups multiply them and send the results off.

use warploom_runtime::lang::{
    Accumulator, Consumers, Distribution, Element, Factor, Pipeline, Val, await_predecessors, device, mma_wait,
    release_successors, unroll,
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
    let pipeline = Pipeline::specialized(config.most_stages(), consumers);
    if config.sum_registers(size_of::<A::Sum>()) > REGISTERS {
        pipeline.set_producer_registers(24);
    }
    let tiles = product.deal(config);
    let stages = Stages::new(product, &pipeline, config, tiles.sides());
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
            let multiply = |acc: &Accumulator<A::Sum>| {
                let step = |step, is_first| stages.multiply(acc, pipeline.acquire(), work, first + step, is_first);
                // A first step of its own spares zeroing the sums, but would double the code of an elastic tile.
                let is_apart = overlaps && !config.is_elastic;
                if is_apart {
                    step(0.into(), true);
                }
                for index in u32::from(is_apart)..steps {
                    step(index, false);
                    // This step's products keep the tensor cores busy while the last step's stage is handed back.
                    if overlaps {
                        mma_wait(1);
                    }
                    if index >= u32::from(overlaps) {
                        pipeline.release();
                    }
                }
            };
            let conclude = || {
                if overlaps {
                    mma_wait(0);
                    pipeline.release();
                }
            };
            // A product's width is part of its instruction, so an elastic tile has a loop for each. Were their sums to
            // share registers, ptxas would make each product wait for the last.
            let stretched = |width| {
                let shape = [config.accumulator()[0], width];
                let own = Accumulator::zeros(&Distribution::warpgroup_fragment(shape));
                multiply(&own);
                conclude();
                acc.piece([0, 0], shape).set(&own.get());
            };
            pipeline.turn(steps, || match config.stretch(A::TYPE.bytes()) {
                Some(unit) => among([unit, config.tile[1]], unit, tiles.sides()[1], &stretched),
                None => multiply(&acc),
            });

            let registers = if config.warps() > 8 { FEWER_REGISTERS } else { REGISTERS };
            let spare = registers.saturating_sub(config.sum_registers(size_of::<A::Sum>()));
            let finish = product.destination.begin(work, stages.origin(work), acc.distribution(), spare);
            if !config.is_elastic {
                conclude();
            }
            finish(&acc);
        }
    });
}

/// Runs `body` with the constant that `chosen` is: a multiple of `unit`, from `least` to `most`.
#[device]
fn among([least, most]: [u32; 2], unit: u32, chosen: Val<u32>, body: &dyn Fn(u32)) {
    let middle = (least + most) / 2 / unit * unit;
    if least >= most {
        body(most);
    } else if chosen <= middle {
        among([least, middle], unit, chosen, body);
    } else {
        among([middle + unit, most], unit, chosen, body);
    }
}
