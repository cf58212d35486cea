//! Keeps a long sum of 8-bit products accurate. Tensor cores hold only 14 bits of one, so that after
//! some thousands of keys they would drop whatever more is added to O.
//!
//! Every few steps most of O therefore moves to shared memory, as a `bf16`. What that rounding leaves
//! stays in the accumulator, so a move loses nothing. The two are joined before the last step.

use warploom_runtime::lang::{
    Accumulator, InOut, PackedVar, Tile, TileVar, Val, Vector, WARPGROUP, bf16, device, shared,
    sync_warp, thread_index, unroll,
};

use crate::attention::Config;
use crate::block::OnlineSoftmax;

/// The keys between two moves. After so many equal terms, the next still keeps all of a value's bits.
const KEYS: u32 = 1024;

pub(super) struct Promotion {
    /// Each thread's own elements of O: `[vectors, threads, 8]`.
    totals: InOut<bf16, 3>,
    period: u32,
}

impl Promotion {
    pub(super) fn new(config: Config, o_columns: u32) -> Self {
        let [warpgroups, _] = config.warp_grid();
        Self {
            totals: shared([
                config.registers_for(o_columns) / 8,
                warpgroups * WARPGROUP,
                8,
            ]),
            period: KEYS / config.tile[1],
        }
    }

    /// For one of so many steps, after the softmax has rescaled O. `level` keeps the row max that the
    /// totals go with.
    #[device]
    pub(super) fn step(
        &self,
        [index, count]: [Val<u32>; 2],
        acc_o: &Accumulator,
        softmax: &OnlineSoftmax,
        level: &TileVar<f32>,
    ) {
        let is_last = index + 1 == count;
        let has_totals = index > self.period;
        if is_last.select(has_totals, index % self.period == 0) {
            let [rows, columns] = acc_o.distribution().shape();
            let [_, threads, _] = self.totals.shape();
            // Each piece of O is one vector in each thread.
            let pieces = || {
                (0..columns / 16).map(|index| {
                    (
                        acc_o.piece([0, 16 * index], [rows, 16]),
                        (index, thread_index() % threads, 0),
                    )
                })
            };
            if has_totals {
                let correction = softmax.correction_since(&level.get());
                for (own, at) in unroll(pieces()) {
                    let totals = Tile::from_values(
                        own.distribution(),
                        self.totals.load_vector::<8>(at).0.into(),
                    );
                    let factors = correction.broadcast(own.distribution());
                    let terms = totals.values().iter().zip(factors.values());
                    let add = |((total, &factor), &sum): ((&Val<bf16>, &Val<f32>), &Val<f32>)| {
                        total.cast::<f32>().mul_add(factor, sum)
                    };
                    own.set(&Tile::from_values(
                        own.distribution(),
                        terms.zip(own.get().values()).map(add).collect(),
                    ));
                    // The next loads must not be hoisted, for want of registers.
                    sync_warp();
                }
            }
            if !is_last {
                level.set(&softmax.state()[0].get());
                for (own, at) in unroll(pieces()) {
                    let moved = PackedVar::<bf16>::new(&own.get().cast()).get();
                    self.totals.store_vector(
                        at,
                        Vector::<bf16, 8>(std::array::from_fn(|index| moved.values()[index])),
                    );
                    own.set(&(own.get() - moved.cast::<f32>()));
                    sync_warp();
                }
            }
        }
    }
}
