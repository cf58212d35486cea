//! The kernel that draws a token, with a block or a cluster for each row.
//!
//! Nothing is sorted. A token's *distance* is how far the logarithm of its probability is below the
//! greatest, in fixed point, and each setting comes down to the greatest distance that it keeps. Radix
//! selection finds those of top-k and top-p, in passes over a row that the caches hold. Weights are
//! integers, so their sums do not depend on the order of the threads, nor on whether a shortlist takes
//! the row's place.

mod row;
mod shortlist;
mod softmax;

use std::f32::consts::LOG2_E;

use row::Row;
use shortlist::Shortlist;
use softmax::{HALVING, Softmax, min_p_cutoff};
use warploom_runtime::lang::{
    AnyVal, AnyView, Block, Philox, Val, await_cluster_start, block_index, device, overlap_launch,
    set_block, set_blocks_per_sm, set_cluster, set_grid,
};

use super::SampleConfig;

/// About so many logits make a thread's loads at a time.
pub(super) const ITEMS: u32 = 16;

pub(super) enum Setting {
    Scalar(AnyVal),
    Tensor(AnyView),
}

#[device]
pub(super) fn sample(
    logits: &AnyView,
    settings: &[Setting; 5],
    tokens: &AnyView,
    vector: u32,
    config: SampleConfig,
) {
    set_block([config.threads]);
    set_blocks_per_sm(1024 / config.threads);
    set_cluster(config.cluster);
    set_grid([logits.shape()[0] * config.cluster]);
    // SAFETY: every thread is here.
    unsafe { overlap_launch() };
    let index = block_index() / config.cluster;
    let [seed, temperature, top_k, top_p, min_p] =
        settings.each_ref().map(|setting| match setting {
            Setting::Scalar(value) => *value,
            Setting::Tensor(values) => values.load(&[index]),
        });
    let temperature = temperature.typed::<f32>();
    let block = Block::whole().across_cluster().commutative().unscoped();
    let row = Row::new(logits, index, logits.shape()[1], block, vector);
    let shortlist = Shortlist::new(config.cluster > 1);
    let choose =
        |token: Val<u32>| tokens.store(&[index], AnyVal::from(token).cast(tokens.element()));
    await_cluster_start();

    let own = row.own_greatest();
    let greatest = block.reduce(own, Val::max);
    if temperature > 0.0 && greatest.is_finite() {
        // The bounds keep an infinity from meeting a zero.
        let scale = (LOG2_E * HALVING / temperature).clamp(1e-30, 1e30);
        let softmax = Softmax {
            row,
            greatest,
            scale,
        };
        let random = || random_bits(seed.typed(), index);
        let (k, p, farthest) = (top_k.typed(), top_p.typed(), min_p_cutoff(min_p.typed()));
        let listed = shortlist.gather(softmax, own, k);
        if listed == 0 {
            let cutoff = softmax.top_p(softmax.top_k(k), p).min(farthest);
            softmax.draw(cutoff, random(), choose);
        } else if block_index() % config.cluster == 0 {
            shortlist.draw(listed, (k, p, farthest), &random, &choose);
        }
    } else {
        let first = row.first_of(greatest);
        if block.thread() == 0 {
            choose(first);
        }
    }
}

pub(super) fn random_bits(seed: Val<u64>, row: Val<u32>) -> Val<u64> {
    let [low, high, ..] = Philox::new(seed, row.cast::<u64>()).bits(0).0;
    high.cast::<u64>() << 32 | low.cast::<u64>()
}
