//! Radix selection: the first so many items of an order, found without sorting them.
//!
//! Each pass makes a histogram of one digit, from the highest, of the keys that agree with the digits
//! so far. The bin in which the count is reached gives the next.

use std::ops::Add;

use warploom_ir::{Binary, Compare, Type, Value};

use super::{Block, SortOrder};
use crate::{AnyVal, Atomic, InOut, Integer, IntoVal, Val, WARP, trace, when};

const DIGIT_BITS: u32 = 8;
const RADIX: u32 = 1 << DIGIT_BITS;

/// Where a goal is reached, among keys in ascending order.
#[derive(Clone, Copy, Debug)]
pub struct Threshold<S = u32> {
    /// The least key that weighs enough, together with all below it. If none does, all its bits are
    /// set.
    pub key: AnyVal,
    /// The weight of the keys below it.
    pub below: Val<S>,
}

/// Shows each of a thread's keys, with its weight, to a function.
type Keys<'a, S> = &'a dyn Fn(&dyn Fn(AnyVal, Val<S>));

impl Block {
    /// The place of each item among the first `count` in an order, if it is one of them. Of equal keys
    /// the earlier are taken, and those that are taken stay in the order of their
    /// [`places`](Self::places). A group is whole warps.
    #[track_caller]
    pub fn select<K: Into<AnyVal> + Copy>(
        self,
        keys: &[K],
        order: SortOrder,
        count: impl IntoVal<u32>,
    ) -> Vec<(Val<bool>, Val<u32>)> {
        let _line = trace::line();
        self.select_any(
            &Vec::from_iter(keys.iter().map(|&key| key.into())),
            order,
            count.into_val(),
        )
    }

    fn select_any(
        self,
        keys: &[AnyVal],
        order: SortOrder,
        count: Val<u32>,
    ) -> Vec<(Val<bool>, Val<u32>)> {
        let Some(bits) = keys.first().map(|key| key.ty().bits()) else {
            return Vec::new();
        };
        let keys = Vec::from_iter(keys.iter().map(|&key| order.radix_key(key)));
        self.scope(|block| {
            let threshold = block.threshold(bits, count, |show| {
                keys.iter().for_each(|&key| show(key, 1.into()))
            });
            let ties = count - threshold.below;
            // Whether a key is below the threshold, and whether it is at it.
            let sides =
                |key: &AnyVal| [Compare::Lt, Compare::Eq].map(|op| key.compare(op, threshold.key));
            let add = |a: [Val<u32>; 2], b: [Val<u32>; 2]| [a[0] + b[0], a[1] + b[1]];
            let zero = [Val::from(0); 2];
            let own = keys
                .iter()
                .fold(zero, |sums, key| add(sums, sides(key).map(Val::cast)));
            let warp = block.warp().commutative();
            let mut before = block.scan_warps(warp.reduce(own, add), zero, add).exclusive;
            let place = |key| {
                let [is_below, is_tie] = sides(key);
                let lanes = [is_below, is_tie].map(|side| warp.ballot(side));
                let [below, tied] = add(
                    before,
                    lanes.map(|lanes| (lanes & warp.earlier_lanes()).count_ones()),
                );
                before = add(before, lanes.map(Val::count_ones));
                (is_below | is_tie & tied.lt(ties), below + tied.min(ties))
            };
            keys.iter().map(place).collect()
        })
    }

    /// Finds where the weights of a group's keys add up to `goal`: with weights of one, the key of that
    /// rank. The keys have so many `bits`, in a `u32` if that holds them and else in a `u64`, and the
    /// weights' sum fits their type, `u32` or the slower `u64`. A group is whole warps.
    ///
    /// `keys` shows each of the thread's keys and its weight to its argument. It is called once for
    /// every 8 bits, and may loop over memory.
    #[track_caller]
    pub fn threshold<S: Integer + Atomic>(
        self,
        bits: u32,
        goal: Val<S>,
        keys: impl Fn(&dyn Fn(AnyVal, Val<S>)),
    ) -> Threshold<S> {
        let line = trace::line();
        trace::check(self.lanes() == WARP, || {
            "only groups of whole warps can select".into()
        });
        trace::check((1..=64).contains(&bits), || {
            format!("a key has 1 to 64 bits, not {bits}")
        });
        self.scope(|block| {
            block.descend(bits.clamp(1, 64), goal, &|show| line.resume(|| keys(show)))
        })
    }

    fn descend<S: Integer + Atomic>(self, bits: u32, goal: Val<S>, keys: Keys<S>) -> Threshold<S> {
        let ty = if bits > 32 { Type::U64 } else { Type::U32 };
        let passes = bits.div_ceil(DIGIT_BITS);
        let histograms = self.zeros::<S>(passes * RADIX);
        let of_cluster = (self.blocks > 1).then(|| self.zeros::<S>(passes * RADIX));
        self.sync();
        let start = Threshold {
            key: AnyVal::zero(ty),
            below: Val::default(),
        };
        (0..passes).fold(start, |Threshold { key: found, below }, pass| {
            let shift = (passes - 1 - pass) * DIGIT_BITS;
            let prefix = found.binary(Binary::Shl, AnyVal::from_ir(Value::from(DIGIT_BITS)));
            keys(&|key, weight| {
                // It is a digit only if the key has the prefix.
                let digit = key
                    .expect(ty)
                    .shifted_right(shift)
                    .binary(Binary::Xor, prefix);
                let has_prefix = digit.compare(Compare::Lt, AnyVal::nearest(ty, RADIX.into()));
                let bin = digit.cast(Type::U32).typed::<u32>() % RADIX + pass * RADIX;
                when(has_prefix, || _ = histograms.atomic_add(bin, weight));
            });
            self.of_own_block().sync();
            if let Some(sums) = &of_cluster {
                self.add_to_all_blocks(&histograms, sums, pass * RADIX);
            }
            let histogram = of_cluster.as_ref().unwrap_or(&histograms);
            let (digit, passed) = self.find_bin(histogram, pass * RADIX, goal - below);
            Threshold {
                key: prefix.binary(Binary::Or, digit.any.cast(ty)),
                below: below + passed,
            }
        })
    }

    fn zeros<S: Integer>(self, len: u32) -> InOut<S> {
        let array: InOut<S> = self.array(S::TYPE, len).typed();
        self.share(len, &|index| array.store(index, Val::<S>::default()));
        array
    }

    /// Has the group's threads in this block share the indices below `len`.
    fn share(self, len: u32, visit: &dyn Fn(Val<u32>)) {
        for first in (0..len).step_by(self.of_own_block().threads() as usize) {
            let index = self.thread_in_block() + first;
            when(index.lt(len), || visit(index));
        }
    }

    /// Adds the histogram that starts at `first` to the same one of `sums` in each block.
    fn add_to_all_blocks<S: Integer + Atomic>(self, own: &InOut<S>, sums: &InOut<S>, first: u32) {
        self.share(RADIX * self.blocks, &|index| {
            let bin = index % RADIX + first;
            let weight = own.load(bin);
            when(weight.ne(Val::<S>::default()), || {
                _ = sums
                    .in_block(index / RADIX % self.blocks)
                    .atomic_add(bin, weight)
            });
        });
        self.sync();
    }

    /// The bin in which a histogram's sum reaches the goal, and the sum of those before it. Each warp
    /// finds it for itself, which takes no barrier.
    fn find_bin<S: Integer>(
        self,
        histograms: &InOut<S>,
        first: u32,
        goal: Val<S>,
    ) -> (Val<u32>, Val<S>) {
        const SHARE: u32 = RADIX / WARP;
        let warp = self.warp();
        let own = histograms.load_padded(self.lane() * SHARE + first, SHARE);
        let sums = warp.scan_items(&own, Val::default(), Add::add);
        let start = (self.lane() * SHARE, sums.exclusive[0]);
        let (last, others) = sums.inclusive.split_last().expect("a lane has bins");
        let reached = others.iter().fold(start, |(bin, before), &sum| {
            (
                bin + sum.lt(goal).cast::<u32>(),
                sum.lt(goal).select(sum, before),
            )
        });
        warp.shuffle(
            reached,
            warp.ballot(last.lt(goal)).count_ones().min(WARP - 1),
        )
    }
}
