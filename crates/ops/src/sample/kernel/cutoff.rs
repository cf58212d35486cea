//! The greatest distances that top-k and top-p keep, by radix selection.

use std::ops::Add;

use warploom_runtime::lang::{Block, Val, Var, device};

use super::softmax::{DISTANCE_BITS, FARTHEST, Nucleus, Token, weight_of};

/// Some tokens that a group of threads shares: a row's, or a shortlist's.
pub(super) trait Tokens {
    fn block(&self) -> Block;

    /// Visits this thread's tokens up to a distance.
    fn each(&self, cutoff: Val<u32>, visit: &dyn Fn(Token));

    /// Their weight. The farthest, which NaN is, weighs nothing.
    fn own_weight(&self, cutoff: Val<u32>) -> Val<u64> {
        let sum = Var::new(0);
        self.each(cutoff, &|token| sum.set(sum.get() + weight_of(token.share)));
        sum.get()
    }

    /// That of all threads.
    fn weight(&self, cutoff: Val<u32>) -> Val<u64> {
        self.block().reduce(self.own_weight(cutoff), Add::add)
    }
}

/// A `k` of 0 keeps all.
#[device]
pub(super) fn top_k(tokens: &dyn Tokens, k: Val<u32>) -> Val<u32> {
    if k == 0 {
        return FARTHEST.into();
    }
    reaching(tokens, k, FARTHEST.into(), &|_| 1.into())
}

/// That of top-p among the tokens up to a cutoff.
#[device]
pub(super) fn top_p(tokens: &dyn Tokens, cutoff: Val<u32>, nucleus: &Nucleus) -> Val<u32> {
    if !nucleus.is_partial() {
        return cutoff;
    }
    let (goal, probability) = nucleus.goal(&|| tokens.weight(cutoff));
    reaching(tokens, goal, cutoff, &probability)
}

/// The distance, up to a cutoff, at which the weights of the tokens' shares add up to a goal.
fn reaching(
    tokens: &dyn Tokens,
    goal: Val<u32>,
    cutoff: Val<u32>,
    weight: &dyn Fn(Val<f32>) -> Val<u32>,
) -> Val<u32> {
    let threshold = tokens.block().threshold(DISTANCE_BITS, goal, |show| {
        tokens.each(cutoff, &|token| {
            show(token.distance.into(), weight(token.share))
        });
    });
    threshold.key.typed::<u32>().min(cutoff)
}
