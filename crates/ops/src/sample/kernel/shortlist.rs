//! For a small top-k: the few tokens that it may keep, gathered in the first block's shared memory.
//! All else then takes no pass over the row, and no barrier of the cluster.

use std::ops::Add;

use warploom_runtime::lang::{
    Block, Element, InOut, Integer, Val, Var, block_size, device, shared, sync_block, sync_warp,
    thread_index, unroll,
};

use super::row::greatest;
use super::softmax::{DISTANCE_BITS, FARTHEST, Softmax, nucleus, weight_of};

/// Every pair of them is compared.
const MAX_TOKENS: u32 = 512;
/// The high bits of a distance by which they are chosen: one pass of radix selection.
const COARSE_BITS: u32 = 8;
/// The others that a thread compares its token with at a time.
const BATCH: u32 = 4;

pub(super) struct Shortlist {
    capacity: u32,
    is_in_cluster: bool,
    count: InOut<u32>,
    /// These three are in the order in which the tokens arrive.
    tokens: InOut<u32>,
    distances: InOut<u32>,
    shares: InOut<f32>,
}

impl Shortlist {
    /// An empty one, after the next barrier.
    #[device]
    pub(super) fn new(is_in_cluster: bool) -> Self {
        let capacity = block_size().min(MAX_TOKENS);
        let list = Self {
            capacity,
            is_in_cluster,
            count: shared([1]),
            tokens: shared([capacity]),
            distances: shared([capacity]),
            shares: shared([capacity]),
        };
        list.count.store_clipped(thread_index(), &[0.into()]);
        for array in unroll([&list.tokens, &list.distances]) {
            array.store_clipped(thread_index(), &[u32::MAX.into()]);
        }
        list
    }

    /// Gathers the `k` likeliest tokens and a few more. Gives their count, or 0 if they do not fit.
    /// `own` is this thread's greatest logit.
    #[device]
    pub(super) fn gather(&self, softmax: Softmax, own: Val<f32>, k: Val<u32>) -> Val<u32> {
        if k == 0 || k > self.capacity / 2 {
            return 0.into();
        }
        // Where k threads have a token within some distance, so has the row.
        const SHIFT: u32 = DISTANCE_BITS - COARSE_BITS;
        let block = softmax.row.block;
        let nearest = softmax.distance(own);
        let bin = block.threshold(COARSE_BITS, k, |show| {
            show((nearest >> SHIFT).into(), 1.into())
        });
        let cutoff = (((bin.key.typed::<u32>() + 1) << SHIFT) - 1).min(FARTHEST - 1);

        let gathered = Var::new(0);
        if nearest <= cutoff {
            softmax.row.each_vector(|first, logits| {
                if softmax.distance(greatest(f32::NEG_INFINITY.into(), logits)) <= cutoff {
                    for (offset, &logit) in unroll((0u32..).zip(logits)) {
                        let distance = softmax.distance(logit);
                        if distance <= cutoff {
                            self.push(first + offset, distance, softmax.share(logit));
                            gathered += 1;
                        }
                    }
                }
            });
        }
        let count = block.reduce(gathered.get(), Add::add);
        (count <= self.capacity).select(count, 0)
    }

    fn push(&self, token: Val<u32>, distance: Val<u32>, share: Val<f32>) {
        let [count, tokens, distances] =
            [&self.count, &self.tokens, &self.distances].map(|array| self.of_first_block(array));
        let slot = count.atomic_add(0, 1);
        tokens.store_clipped(slot, &[token]);
        distances.store_clipped(slot, &[distance]);
        self.of_first_block(&self.shares)
            .store_clipped(slot, &[share]);
    }

    fn of_first_block<T: Element>(&self, array: &InOut<T>) -> InOut<T> {
        if self.is_in_cluster {
            array.in_block(0)
        } else {
            array.clone()
        }
    }

    /// In the first block, draws among so many tokens as [`Softmax::draw`] would in the row, after top-k,
    /// top-p and a greatest distance. Each thread has one token.
    #[device]
    pub(super) fn draw(
        &self,
        count: Val<u32>,
        (k, p, farthest): (Val<u32>, Val<f32>, Val<u32>),
        random: &dyn Fn() -> Val<u64>,
        choose: &dyn Fn(Val<u32>),
    ) {
        // The reduction that gave the count has a barrier only where there are several warps.
        sync_warp();
        let is_listed = thread_index() < count;
        let others = is_listed.select(count, 0);
        let own = thread_index() % self.capacity;
        let distance = self.distances[own];
        let share = Var::new(self.shares.load_where(own, is_listed));
        let keep_if = |is_kept: Val<bool>| share = is_kept.select(share, 0.0);

        let [nearer, _] = sums::<u32>(&self.distances, others, &|_| vec![1.into(); BATCH as usize]);
        keep_if(nearer < k);
        if p < 1.0 {
            let block = Block::whole().commutative().unscoped();
            let (goal, probability) = nucleus(p, block.reduce(weight_of(share.get()), Add::add));
            let [nearer, _] = self.weigh::<u32>(&self.distances, others, probability(share.get()));
            keep_if(nearer < goal);
        }
        keep_if(distance <= farthest);

        let weight = weight_of(share.get());
        let [start, total] = self.weigh::<u64>(&self.tokens, others, weight.cast());
        if is_listed && random().mul_high(total) - start < weight {
            choose(self.tokens[own]);
        }
    }

    /// The [`sums`] of a weight from each thread.
    fn weigh<S: Integer>(&self, keys: &InOut<u32>, count: Val<u32>, own: Val<u32>) -> [Val<S>; 2] {
        let weights = shared::<u32, 1>([self.capacity]);
        weights.store_clipped(thread_index(), &[own]);
        sync_block();
        sums(keys, count, &|first| weights.load_padded(first, BATCH))
    }
}

/// Among the first so many tokens, the weight of those whose key is less than this thread's, and that of
/// all. `weights` gives a batch of them.
#[device]
fn sums<S: Integer>(
    keys: &InOut<u32>,
    count: Val<u32>,
    weights: &dyn Fn(Val<u32>) -> Vec<Val<u32>>,
) -> [Val<S>; 2] {
    let own = keys.load_padded(thread_index(), 1)[0];
    let [before, all] = [(); 2].map(|()| Var::new(Val::<S>::default()));
    for first in (0..count).step_by(BATCH) {
        for (key, weight) in unroll(
            keys.load_padded(first, BATCH)
                .into_iter()
                .zip(weights(first)),
        ) {
            before += (key < own).select(weight, 0).cast::<S>();
            all += weight.cast::<S>();
        }
    }
    [before.get(), all.get()]
}
