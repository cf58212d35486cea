//! The kernel that draws a token, with a block or a cluster for each row.
//!
//! Nothing is sorted. A token's *distance* is how far the logarithm of its probability is below the
//! greatest, in fixed point, and each setting comes down to the greatest distance that it keeps. Radix
//! selection finds those of top-k and top-p, in a shortlist or in passes over a row that the caches
//! hold. Weights are integers, so their sums do not depend on the order of the threads, nor on whether
//! a shortlist takes the row's place.

mod cutoff;
mod row;
mod shortlist;
mod softmax;

use std::f32::consts::LOG2_E;

use cutoff::{Tokens, top_k, top_p};
use row::{Row, greatest};
use shortlist::Shortlist;
use softmax::{FARTHEST, HALVING, Nucleus, Softmax, min_p_cutoff};
use warploom_runtime::lang::{
    AnyVal, AnyView, Block, Philox, Val, await_cluster_start, block_index, cluster_rank, device,
    exit, overlap_launch, set_block, set_blocks_per_sm, set_cluster, set_grid,
};

use super::SampleConfig;

/// With no top-k, so many tokens are listed. Of a trained model's, top-p and min-p seldom keep more.
const LIKELY_TOKENS: u32 = 100;

pub(super) enum Setting {
    Scalar(AnyVal),
    Tensor(AnyView),
}

#[derive(Clone, Copy, Hash)]
pub(super) struct Constants {
    pub(super) config: SampleConfig,
    /// Whether the logits of a row are consecutive.
    pub(super) is_contiguous: bool,
    /// Those of a token's index.
    pub(super) bits: u32,
    /// Whether the row's number takes the counter's place.
    pub(super) counts_rows: bool,
}

/// What a row keeps.
struct Settings {
    /// It is 0 for all.
    k: Val<u32>,
    nucleus: Nucleus,
    /// The cutoff of min-p.
    farthest: Val<u32>,
}

#[device]
pub(super) fn sample(
    logits: AnyView,
    settings: &[Setting; 6],
    tokens: &AnyView,
    constants: Constants,
) {
    let Constants {
        config,
        is_contiguous,
        bits,
        counts_rows,
    } = constants;
    set_block([config.threads]);
    set_blocks_per_sm(1024 / config.threads);
    set_cluster(config.cluster);
    set_grid([logits.shape()[0] * config.cluster]);
    let logits = match is_contiguous {
        true => logits.with_contiguous_rows(),
        false => logits,
    };
    // SAFETY: every thread is here.
    unsafe { overlap_launch() };
    let index = block_index() / config.cluster;
    if index >= logits.shape()[0] {
        exit();
    }
    let [seed, temperature, k, p, min_p, counter] =
        settings.each_ref().map(|setting| match setting {
            Setting::Scalar(value) => *value,
            Setting::Tensor(values) => values.load(&[index]),
        });
    let counter = match counts_rows {
        true => index,
        false => counter.typed(),
    };
    let temperature = temperature.typed::<f32>();
    // A scope would cost a cluster a further barrier, and its large blocks have memory to spare.
    let block = match config.cluster {
        1 => Block::whole().commutative(),
        _ => Block::whole().across_cluster().commutative().unscoped(),
    };
    let row = Row::new(
        logits.transform(|layout| layout.freeze(0, index)),
        is_contiguous,
        block,
    );
    let shortlist = Shortlist::new(config.cluster > 1);
    let choose =
        |token: Val<u32>| tokens.store(&[index], AnyVal::from(token).cast(tokens.element()));
    await_cluster_start();

    let pieces = row.greatest_of_pieces();
    let greatest = block.reduce(greatest(pieces[0], &pieces[1..]), Val::max);
    if temperature > 0.0 && greatest.is_finite() {
        let softmax = Softmax {
            row: row.clone(),
            greatest,
            // The bounds keep an infinity from meeting a zero.
            scale: (LOG2_E * HALVING / temperature).clamp(1e-30, 1e30),
        };
        let k = (k.typed::<u32>() < row.len()).select(k.typed::<u32>(), 0);
        let p = p.typed::<f32>();
        let total = if k == 0 && p < 1.0 {
            softmax.weight(FARTHEST.into())
        } else {
            Val::<u64>::default()
        };
        let settings = Settings {
            k,
            nucleus: Nucleus { p, total },
            farthest: min_p_cutoff(min_p.typed()),
        };
        let random = || random_bits(seed.typed(), counter);
        if !is_listed(&shortlist, &softmax, &pieces, &settings) {
            let cutoff = top_p(&softmax, top_k(&softmax, k), &settings.nucleus);
            softmax.draw(cutoff.min(settings.farthest), random(), &choose);
        } else if cluster_rank() == 0 {
            shortlist.draw(&settings, bits, &random, &choose);
        }
    } else {
        let first = row.first_of(greatest, &pieces);
        if block.thread() == 0 {
            choose(first);
        }
    }
}

/// Gathers a shortlist where that may pay, and tells whether it holds all that the settings keep.
#[device]
fn is_listed(
    list: &Shortlist,
    softmax: &Softmax,
    pieces: &[Val<f32>],
    settings: &Settings,
) -> Val<bool> {
    let &Settings {
        k,
        nucleus,
        farthest,
    } = settings;
    // The mean share among so many is seldom more than a third of the first's.
    let may_hold_nucleus = nucleus.is_within((LIKELY_TOKENS as f32 / 3.0).into());
    let may_keep_few = k > 0 || farthest < FARTHEST || may_hold_nucleus;
    if !may_keep_few || k > list.capacity() / 2 {
        return false.into();
    }
    let gathered = list.gather(softmax, pieces, (k == 0).select(LIKELY_TOKENS, k));
    let is_whole = k > 0 || farthest <= gathered.cutoff || nucleus.is_within(gathered.mass);
    is_whole && gathered.count <= list.capacity()
}

pub(super) fn random_bits(seed: Val<u64>, counter: Val<u32>) -> Val<u64> {
    let [low, high, ..] = Philox::new(seed, counter.cast::<u64>()).bits(0).0;
    high.cast::<u64>() << 32 | low.cast::<u64>()
}
