//! What the warps of a block exchange where they have the same queries, as in decoding.

use warploom_runtime::lang::{
    Accumulator, Distribution, Element, Fragments, InOut, ReadWrite, Tile, Val, Window, block_size,
    shared, sync_block, when,
};

use crate::attention::Config;
use crate::block::softmax::{SoftmaxStats, saturate};

/// The columns of O that are added up at a time.
const COLUMNS: u32 = 32;

/// For warps that have each seen other keys.
pub(super) struct CrossWarpReduction {
    /// `[warps_n, block_m, COLUMNS + 8]`. The padding spreads the rows over the banks, and holds
    /// each row's max and sum.
    scratch: InOut<f32, 3>,
    config: Config,
    /// Where this warp's part of S starts.
    warp_origin: [Val<u32>; 2],
}

impl CrossWarpReduction {
    pub(super) fn new(config: Config, warp_origin: [Val<u32>; 2]) -> Self {
        let [_, warps_n] = config.warp_grid();
        Self {
            scratch: shared([warps_n, config.tile[0], COLUMNS + 8]),
            config,
            warp_origin,
        }
    }

    /// The block's.
    pub(super) fn rows(&self) -> u32 {
        self.config.tile[0]
    }

    /// This warp's index among those that share its rows.
    fn own_index(&self) -> Val<u32> {
        self.warp_origin[1] / self.config.warp_tile()[1]
    }

    fn scratch_of(&self, warp: Val<u32>) -> InOut<f32, 2> {
        self.scratch.transform(|layout| layout.freeze(0, warp))
    }

    /// The row max and the row sum over the keys of all warps.
    pub(super) fn combine_stats(&self, own: &SoftmaxStats) -> SoftmaxStats {
        let [_, warps_n] = self.config.warp_grid();
        let slots = |warp: Val<u32>| {
            let slot = |column: u32| {
                self.scratch_of(warp)
                    .window((self.warp_origin[0], column), own.row_sum.shape())
            };
            [slot(COLUMNS), slot(COLUMNS + 1)]
        };
        let [max_slot, sum_slot] = slots(self.own_index());
        max_slot.store(&own.row_max);
        sum_slot.store(&own.row_sum);
        sync_block();
        let load = |warp: u32| slots(warp.into()).map(|slot| slot.load(own.row_sum.distribution()));
        own.combined(&Vec::from_iter((0..warps_n).map(load)))
    }

    /// Stores the sum of all warps' O, each of which is normalised already. The sum is
    /// [saturated](saturate) at a `bound`.
    pub(super) fn store_sum<O: Element>(
        &self,
        out: &Window<O, ReadWrite>,
        own: &Tile<f32>,
        bound: f32,
    ) {
        self.sum(own, &|column, sum| {
            out.part([0, column], sum.shape())
                .store(&sum.map(|sum| saturate(sum, bound.into()).cast()));
        });
    }

    /// Gives `store` each group of columns of the sum, spread over the whole block, and its first
    /// column.
    fn sum(&self, own: &Tile<f32>, store: &dyn Fn(u32, Tile<f32>)) {
        let [_, warps_n] = self.config.warp_grid();
        let [rows, columns] = own.shape();
        let width = COLUMNS.min(1 << columns.trailing_zeros());
        let coalesced = Distribution::coalesced([self.config.tile[0], width], block_size(), 4);
        for column in (0..columns).step_by(width as usize) {
            let slot = self
                .scratch_of(self.own_index())
                .window((self.warp_origin[0], 0), [rows, width]);
            slot.store(&own.piece([0, column], [rows, width]));
            sync_block();
            let load = |warp: u32| {
                self.scratch_of(warp.into())
                    .window([0, 0], coalesced.shape())
                    .load(&coalesced)
            };
            store(
                column,
                (1..warps_n).fold(load(0), |sum, warp| sum + load(warp)),
            );
            sync_block();
        }
    }
}

/// For warps that split the columns of O, and so each need all of S. Each works out a few keys' and
/// takes the others from shared memory.
pub(super) struct ScoreExchange {
    /// The block's S. The padding spreads the rows over the banks.
    scratch: InOut<f32, 2>,
    /// Those that a warp works out.
    keys: u32,
    warp_row: Val<u32>,
    /// This warp's index among those that share its rows.
    across: Val<u32>,
}

impl ScoreExchange {
    /// `None` if the warps do not share S, or it is too narrow to divide.
    pub(super) fn new(config: Config, warp_row: Val<u32>, across: Val<u32>) -> Option<Self> {
        let [block_m, block_n] = config.tile;
        let [_, narrowest] = Fragments::current().shape();
        let divides = |sharers: &u32| block_n.is_multiple_of(sharers * narrowest);
        let sharers = (2..=config.value_splits()).rfind(divides)?;
        Some(Self {
            scratch: shared([block_m, block_n + 8]),
            keys: block_n / sharers,
            warp_row,
            across,
        })
    }

    /// `multiply` sets an accumulator to the products from a key on. The block must have passed a
    /// barrier since the last call.
    pub(super) fn set_scores(
        &self,
        acc_s: &Accumulator,
        multiply: &dyn Fn(&Accumulator, Val<u32>),
    ) {
        let shape @ [rows, all_keys] = acc_s.distribution().shape();
        let sharers = all_keys / self.keys;
        when(self.across.lt(sharers), || {
            let own = Accumulator::for_warp([rows, self.keys]);
            let first_key = self.across % sharers * self.keys;
            multiply(&own, first_key);
            let window = self
                .scratch
                .window([self.warp_row, first_key], [rows, self.keys]);
            window.store(&own.get());
        });
        sync_block();
        acc_s.set(
            &self
                .scratch
                .window((self.warp_row, 0), shape)
                .load(acc_s.distribution()),
        );
    }
}
