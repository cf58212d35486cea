//! The likeliest tokens of a row, gathered in the first block's shared memory. Where they hold all that
//! the settings keep, the rest takes no pass over the row, and no barrier of the cluster.

use std::ops::Add;

use warploom_runtime::lang::{
    Block, Element, InOut, Integer, Val, Var, block_size, device, shared, sync_block, sync_warp,
    thread_index, unroll,
};

use super::Settings;
use super::cutoff::{Tokens, top_k, top_p};
use super::row::{PIECES, each_piece, greatest};
use super::softmax::{DISTANCE_BITS, FARTHEST, Softmax, Token, weight_of};

const MAX_TOKENS: u32 = 2048;
/// Of up to so many, every pair is compared.
const FEW_TOKENS: u32 = 256;
/// The others that a thread compares its token with at a time.
const BATCH: u32 = 4;
/// The high bits of a distance by which tokens are listed: one pass of radix selection.
const COARSE_BITS: u32 = 8;

pub(super) struct Shortlist {
    capacity: u32,
    is_in_cluster: bool,
    count: InOut<u32>,
    /// These three are in the order in which the tokens arrive.
    indices: InOut<u32>,
    distances: InOut<u32>,
    shares: InOut<f32>,
}

/// What a shortlist has gathered: all tokens up to a distance, if it has room for them.
pub(super) struct Gathered {
    pub(super) cutoff: Val<u32>,
    pub(super) count: Val<u32>,
    /// The sum of their shares.
    pub(super) mass: Val<f32>,
}

impl Shortlist {
    /// An empty one, after the next barrier.
    #[device]
    pub(super) fn new(is_in_cluster: bool) -> Self {
        let capacity = (block_size() * PIECES).min(MAX_TOKENS);
        let list = Self {
            capacity,
            is_in_cluster,
            count: shared([1]),
            indices: shared([capacity]),
            distances: shared([capacity]),
            shares: shared([capacity]),
        };
        list.count.store_clipped(thread_index(), &[0.into()]);
        if thread_index() < FEW_TOKENS {
            list.indices[thread_index()] = u32::MAX;
            list.distances[thread_index()] = u32::MAX;
        }
        list
    }

    pub(super) fn capacity(&self) -> u32 {
        self.capacity
    }

    /// Gathers the `k` likeliest tokens and a few more, given the greatest logit of each of this thread's
    /// pieces.
    #[device]
    pub(super) fn gather(&self, softmax: &Softmax, pieces: &[Val<f32>], k: Val<u32>) -> Gathered {
        // Where k pieces have a token within some distance, so has the row.
        const SHIFT: u32 = DISTANCE_BITS - COARSE_BITS;
        let block = softmax.row.block;
        let bin = block.threshold(COARSE_BITS, k, |show| {
            let show = |logit| show((softmax.distance(logit) >> SHIFT).into(), 1.into());
            // For a small k, each thread may as well be one piece.
            if k <= block.threads() / 4 {
                show(greatest(pieces[0], &pieces[1..]));
            } else {
                pieces.iter().copied().for_each(show);
            }
        });
        let cutoff = (((bin.key.typed::<u32>() + 1) << SHIFT) - 1).min(FARTHEST - 1);

        // A sum of floats is near enough for what it decides.
        let count = Var::new(0);
        let mass = Var::new(0.0);
        let is_near = |logit: Val<f32>| softmax.distance(logit) <= cutoff;
        each_piece(pieces, &is_near, &|piece| {
            softmax.row.each_of_piece(piece, &|first, logits| {
                if is_near(greatest(f32::NEG_INFINITY.into(), logits)) {
                    for (offset, &logit) in unroll((0u32..).zip(logits)) {
                        if is_near(logit) {
                            let token = softmax.token(first + offset, logit);
                            self.push(token);
                            count += 1;
                            mass += token.share;
                        }
                    }
                }
            });
        });
        let own = (count.get(), mass.get());
        let (count, mass) = block.reduce(own, |a, b| (a.0 + b.0, a.1 + b.1));
        // That reduction has a barrier only where there are several warps.
        sync_warp();
        Gathered {
            cutoff,
            count,
            mass,
        }
    }

    fn push(&self, token: Token) {
        let [count, indices, distances] =
            [&self.count, &self.indices, &self.distances].map(|array| self.of_first_block(array));
        let slot = count.atomic_add(0, 1);
        indices.store_clipped(slot, &[token.index]);
        distances.store_clipped(slot, &[token.distance]);
        self.of_first_block(&self.shares)
            .store_clipped(slot, &[token.share]);
    }

    fn of_first_block<T: Element>(&self, array: &InOut<T>) -> InOut<T> {
        if self.is_in_cluster {
            array.in_block(0)
        } else {
            array.clone()
        }
    }

    /// In the first block, draws as [`Softmax::draw`] would in a row whose indices have so many bits.
    #[device]
    pub(super) fn draw(
        &self,
        settings: &Settings,
        bits: u32,
        random: &dyn Fn() -> Val<u64>,
        choose: &dyn Fn(Val<u32>),
    ) {
        if self.count[0] <= FEW_TOKENS.min(block_size()) {
            return self.draw_among_few(settings, random, choose);
        }
        let cutoff = top_p(self, top_k(self, settings.k), &settings.nucleus).min(settings.farthest);
        let point = random().mul_high(self.weight(cutoff));
        // With all of the first digit in use, few tokens meet in one of its bins.
        let shift = bits.next_multiple_of(8) - bits;
        let chosen = self.block().threshold(bits + shift, point + 1, |show| {
            self.each(cutoff, &|token| {
                show((token.index << shift).into(), weight_of(token.share))
            });
        });
        if thread_index() == 0 {
            choose(chosen.key.typed::<u32>() >> shift);
        }
    }

    /// The same with fewer barriers, where each thread has one token.
    #[device]
    fn draw_among_few(
        &self,
        settings: &Settings,
        random: &dyn Fn() -> Val<u64>,
        choose: &dyn Fn(Val<u32>),
    ) {
        let is_listed = thread_index() < self.count[0];
        let others = is_listed.select(self.count[0], 0);
        let own = thread_index() % FEW_TOKENS;
        let distance = self.distances[own];
        let share = Var::new(self.shares.load_where(own, is_listed));
        let keep_if = |is_kept: Val<bool>| share = is_kept.select(share, 0.0);

        let [nearer, _] = sums::<u32>(&self.distances, others, &|_| vec![1.into(); BATCH as usize]);
        keep_if(settings.k == 0 || nearer < settings.k);
        if settings.nucleus.is_partial() {
            let total = || {
                self.block()
                    .unscoped()
                    .reduce(weight_of(share.get()), Add::add)
            };
            let (goal, probability) = settings.nucleus.goal(&total);
            let [nearer, _] = weigh::<u32>(&self.distances, others, probability(share.get()));
            keep_if(nearer < goal);
        }
        keep_if(distance <= settings.farthest);

        let weight = weight_of(share.get());
        let [start, total] = weigh::<u64>(&self.indices, others, weight.cast());
        if is_listed && random().mul_high(total) - start < weight {
            choose(self.indices[own]);
        }
    }
}

impl Tokens for Shortlist {
    fn block(&self) -> Block {
        Block::whole().commutative()
    }

    #[device]
    fn each(&self, cutoff: Val<u32>, visit: &dyn Fn(Token)) {
        for slot in (thread_index()..self.count[0].min(self.capacity)).step_by(block_size()) {
            let token = Token {
                index: self.indices[slot],
                distance: self.distances[slot],
                share: self.shares[slot],
            };
            if token.distance <= cutoff {
                visit(token);
            }
        }
    }
}

/// The [`sums`] of a weight from each thread.
fn weigh<S: Integer>(keys: &InOut<u32>, count: Val<u32>, own: Val<u32>) -> [Val<S>; 2] {
    let weights = shared::<u32, 1>([FEW_TOKENS]);
    weights.store_clipped(thread_index(), &[own]);
    sync_block();
    sums(keys, count, &|first| weights.load_padded(first, BATCH))
}

/// Among the first so many tokens, the weight of those whose key is less than this thread's, and that of
/// all. `weights` gives a batch of them.
#[device]
fn sums<S: Integer>(
    keys: &InOut<u32>,
    count: Val<u32>,
    weights: &dyn Fn(Val<u32>) -> Vec<Val<u32>>,
) -> [Val<S>; 2] {
    let own = keys[thread_index() % FEW_TOKENS];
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
