//! Reductions, whose result every thread gets, with the same bits.

use super::warp::Members;
use super::{Block, Combine, Parts, Warp, on_parts};
use crate::{Composite, DeviceIterator, Element, Val, range, trace, when};

impl Warp {
    /// The values of the group's lanes, combined in their order by an associative operation.
    #[track_caller]
    pub fn reduce<S: Composite>(self, value: S, combine: impl Fn(S, S) -> S) -> S {
        let line = trace::line();
        value.with_parts(&self.reduce_parts(value.parts(), &on_parts(&value, &line, combine)))
    }

    fn reduce_parts(self, value: Parts, combine: Combine) -> Parts {
        let steps = (0..self.lanes().ilog2()).map(|bit| 1u32 << bit);
        if let Members::Mask(_) = self.members {
            self.shuffle(self.inclusive_scan(value, combine), self.last_lane())
        } else if self.is_commutative {
            steps.fold(value, |value, bit| {
                combine(&value, &self.shuffle_xor(value.clone(), bit))
            })
        } else {
            let of_first = steps.fold(value, |value, distance| {
                combine(&value, &self.shuffle_down(value.clone(), distance))
            });
            self.shuffle(of_first, 0)
        }
    }
}

impl<T: Element> Val<T> {
    /// The values of all lanes, combined by a commutative operation. Every lane gets the same bits.
    #[track_caller]
    pub fn warp_reduce(self, combine: impl Fn(Self, Self) -> Self) -> Self {
        Warp::WHOLE.commutative().reduce(self, combine)
    }
}

impl Block {
    /// The values of the group's threads, combined in their order by an associative operation.
    #[track_caller]
    pub fn reduce<S: Composite>(self, value: S, combine: impl Fn(S, S) -> S) -> S {
        self.reduce_warps(self.warp().reduce(value, &combine), &combine)
    }

    /// The second half of [`Self::reduce`]: it combines one value from each [warp](Self::warp), which
    /// all that warp's lanes have.
    #[track_caller]
    pub fn reduce_warps<S: Composite>(self, of_warp: S, combine: impl Fn(S, S) -> S) -> S {
        let line = trace::line();
        of_warp.with_parts(
            &self.reduce_warps_parts(of_warp.parts(), &on_parts(&of_warp, &line, combine)),
        )
    }

    /// [`Self::reduce_warps`] of several values, for a second barrier. One thread combines each and
    /// hands the result on, which suits a costly operation, and groups with few lanes in each warp.
    #[track_caller]
    pub fn reduce_warps_each<S: Composite>(
        self,
        of_warp: &[S],
        combine: impl Fn(S, S) -> S,
    ) -> Vec<S> {
        let line = trace::line();
        let Some(form) = of_warp.first() else {
            return Vec::new();
        };
        let values = Vec::from_iter(of_warp.iter().map(S::parts));
        let totals = self.reduce_each_parts(values, &on_parts(form, &line, combine));
        totals.iter().map(|total| form.with_parts(total)).collect()
    }

    fn reduce_each_parts(self, of_warp: Vec<Parts>, combine: Combine) -> Vec<Parts> {
        let warps = self.warps();
        if warps == 1 || self.blocks > 1 {
            let reduce = |value| self.reduce_warps_parts(value, combine);
            return of_warp.into_iter().map(reduce).collect();
        }
        let count = of_warp.len() as u32;
        self.scope(|block| {
            let values = block.scratch(&of_warp[0], warps * count);
            when(block.lane().eq(0), || {
                for (index, value) in (0u32..).zip(&of_warp) {
                    values.store(block.own_warp() * count + index, value);
                }
            });
            block.sync();
            range(block.thread(), count)
                .step_by(block.threads())
                .for_each(|index| {
                    let add =
                        |total, warp: u32| combine(&total, &values.load(index + warp * count));
                    values.store(index, &(1..warps).fold(values.load(index), add));
                });
            block.sync();
            (0..count).map(|index| values.load(index.into())).collect()
        })
    }

    /// Whether a condition holds in any of the group's threads.
    #[track_caller]
    pub fn any(self, condition: Val<bool>) -> Val<bool> {
        let _line = trace::line();
        let of_warp = self.warp().any(condition);
        if self.warps() == 1 {
            return of_warp;
        }
        let either = |a: &Parts, b: &Parts| (a[0].typed::<bool>() | b[0].typed::<bool>()).parts();
        let of_some = self.scope(|block| block.read_share(&of_warp.parts(), &either));
        self.warp().any(of_some[0].typed())
    }

    /// Whether it holds in every one.
    #[track_caller]
    pub fn all(self, condition: Val<bool>) -> Val<bool> {
        !self.any(!condition)
    }

    fn reduce_warps_parts(self, of_warp: Parts, combine: Combine) -> Parts {
        if self.warps() == 1 {
            return of_warp;
        }
        let of_some = self.scope(|block| block.read_share(&of_warp, combine));
        self.warp()
            .first(self.readers())
            .reduce_parts(of_some, combine)
    }

    /// How many lanes can share the warps' values equally.
    fn readers(self) -> u32 {
        self.lanes().min(1 << self.warps().trailing_zeros())
    }

    /// Publishes the warps' values, and combines this lane's share of them.
    fn read_share(self, of_warp: &Parts, combine: Combine) -> Parts {
        let values = self.publish(of_warp);
        let reader = self.lane() % self.readers();
        let share = self.warps() / self.readers();
        // Neighbours read neighbouring banks, unless order matters.
        let (first, step) = if self.is_commutative {
            (reader, self.readers())
        } else {
            (reader * share, 1)
        };
        (1..share).fold(values.load(first), |total, turn| {
            combine(&total, &values.load(first + turn * step))
        })
    }
}
