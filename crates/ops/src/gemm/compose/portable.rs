//! The portable kernel. A block takes one tile. All its warps copy stages ahead by `cp.async`, and each multiplies its
//! own rectangle.

use warploom_runtime::lang::{
    Accumulator, Element, Factor, Peers, Pipeline, Val, WARP, device, overlap_launch, set_block, set_blocks_per_sm,
    unroll,
};

use super::Product;
use super::stages::Stages;
use crate::gemm::Config;

/// So few stages are for a short K, whose rows share cache lines.
const FEW_STAGES: u32 = 3;

#[device]
pub(super) fn run<A: Factor, B: Element>(product: &Product<A, B>, config: Config) {
    set_block([config.warps() * WARP]);
    set_blocks_per_sm(1);
    let (pipeline, ahead) = (Pipeline::new(config.stages), config.stages - 1);
    let tiles = product.deal(config);
    let stages = Stages::new(product, &pipeline, config, tiles.sides());
    product.destination.reserve(config);

    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    for work in tiles {
        let (first, steps) = product.steps(work, config.tile[2]);
        let produce = |step: Val<u32>| {
            pipeline.produce(|stage| {
                if step < steps {
                    stages.fill(&stage.cached(config.stages <= FEW_STAGES), work, first + step, [Peers::alone(); 2]);
                }
            });
        };
        for step in unroll(0..ahead) {
            produce(step.into());
        }

        let acc = Accumulator::zeros(&config.fragment());
        for step in 0..steps {
            let stage = pipeline.acquire();
            produce(step + ahead);
            stages.multiply(&acc, stage, work, first + step, false);
        }
        product.destination.begin(work, stages.origin(work), acc.distribution(), 0)(&acc);
    }
}
