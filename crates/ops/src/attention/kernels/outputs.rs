//! What a launch of the forward pass writes, which goes with how it divides the work.

use warploom_runtime::lang::{
    Accumulator, DeviceIterator, Dim, Element, Float, In, Out, Parameter, Tile, Val, device,
    shared, unroll,
};

use super::balance::{Balance, BalancedScheduler};
use super::cross_warp::CrossWarpReduction;
use super::epilogue::Epilogue;
use super::kv_tiles::interleaved;
use super::long_sequences::LongSequences;
use super::params::{Params, token_major, with_heads};
use super::scheduler::TileScheduler;
use super::sequences::{Sequences, TokenRange};
use super::work_tile::{Partition, Share, WorkTile};
use crate::attention::Config;
use crate::attention::batch::BatchFlags;
use crate::attention::layer::Layer;
use crate::block::softmax::{OnlineSoftmax, SoftmaxStats, max_finite};

/// How a launch divides the work, and the parameters that it has for that.
#[derive(Clone, Copy, PartialEq, Hash)]
pub(in crate::attention) enum Launch {
    /// Each tile takes all its keys: `out`, `lse`, and with a balanced configuration the
    /// [`LongSequences`].
    Whole,
    /// The same for the tiles to [repair](super::repair): `out` and `lse`.
    Repair,
    /// Each sequence's keys are in equal splits: the [`Partials`], and the count of splits.
    SplitKv,
    /// [Balanced](super::balance): `out`, `lse`, the [`Partials`], and the cuts.
    Balanced,
}

/// The results for some of a sequence's keys, in the slots along their first axis. The row max and
/// the row sum stay apart, for the reason that [`SoftmaxStats::combined`] gives.
struct Partials {
    out: Out<f32, 4>,
    row_max: Out<f32, 3>,
    row_sum: Out<f32, 3>,
}

pub(super) struct Outputs<T> {
    finals: Option<(Out<T, 4>, Out<f32, 3>)>,
    partials: Option<Partials>,
    splits: Val<u32>,
    balance: Option<Balance>,
    long: Option<LongSequences>,
}

/// A loop over it has the work that falls to this block.
#[derive(Clone, Copy)]
pub(super) enum Scheduler<'a> {
    Tiles(TileScheduler<'a>),
    Balanced(BalancedScheduler<'a>),
}

impl DeviceIterator for Scheduler<'_> {
    type Item = WorkTile;

    fn for_each(self, body: impl Fn(WorkTile)) {
        match self {
            Self::Tiles(scheduler) => scheduler.for_each(&body as &dyn Fn(_)),
            Self::Balanced(scheduler) => scheduler.visit_all(&body),
        }
    }
}

/// What a warp or a warpgroup has after a tile's last key.
pub(super) struct Results<'a> {
    pub(super) softmax: &'a OnlineSoftmax,
    pub(super) acc_o: &'a Accumulator,
    /// Whether its columns are [apart](super::kv_tiles::has_columns_apart).
    pub(super) has_columns_apart: bool,
    /// Its first row within the sequence, and its first column.
    pub(super) origin: [Val<u32>; 2],
    /// Whether it is the first of those that share its rows.
    pub(super) is_first_of_row: Val<bool>,
    /// For warps that have each seen other keys.
    pub(super) cross_warp: Option<&'a CrossWarpReduction>,
}

impl<T: Float> Outputs<T> {
    /// Adds a launch's parameters to the kernel that is being traced.
    pub(super) fn declare(
        launch: Launch,
        layer: &Layer,
        flags: BatchFlags,
        config: Config,
    ) -> Self {
        let [_, head_dim_v] = layer.head_dims;
        let per_row = |name, is_there: bool| {
            let heads = if is_there { layer.heads as u32 } else { 0 };
            Out::<f32, 3>::declare(name).with_extent(1, heads)
        };
        let finals = (launch != Launch::SplitKv).then(|| {
            let out = with_heads(
                Out::declare("out"),
                layer.heads,
                head_dim_v,
                flags.aligned_outputs,
            );
            (out, per_row("lse", flags.has_lse))
        });
        let partials = matches!(launch, Launch::SplitKv | Launch::Balanced).then(|| {
            let is_aligned = head_dim_v.is_multiple_of(4) && !layer.is_batch_invariant;
            Partials {
                out: with_heads(
                    Out::declare("partial_out"),
                    layer.heads,
                    head_dim_v,
                    is_aligned,
                ),
                row_max: per_row("row_max", true),
                row_sum: per_row("row_sum", true),
            }
        });
        let balance = match (launch, &partials) {
            (Launch::Balanced, Some(partials)) => Some(Balance {
                cuts: Out::declare("cuts"),
                most_queries: partials.out.shape()[1],
                stash: config.is_hopper().then(|| shared([3])),
            }),
            _ => None,
        };
        Self {
            finals,
            partials,
            balance,
            splits: match launch {
                Launch::SplitKv => Val::<u32>::declare("splits").max(1),
                _ => 1.into(),
            },
            long: (launch == Launch::Whole && config.balanced)
                .then(|| LongSequences(In::declare("long"))),
        }
    }

    /// The output and the LSE.
    pub(super) fn finals(&self) -> &(Out<T, 4>, Out<f32, 3>) {
        self.finals
            .as_ref()
            .expect("only split-KV has no final results")
    }

    /// The schedule of a launch that is not balanced. This sets the grid.
    pub(super) fn tile_scheduler<'a>(
        &'a self,
        sequences: &'a Sequences,
        layer: &Layer,
        config: Config,
    ) -> TileScheduler<'a> {
        let partition = Partition::forward(layer, config);
        TileScheduler::new(sequences, partition, layer, config, self.splits)
            .only(self.long.as_ref())
    }

    /// That of any launch. The whole block must call this.
    pub(super) fn scheduler<'a>(
        &'a self,
        sequences: &'a Sequences,
        layer: &'a Layer,
        config: Config,
    ) -> Scheduler<'a> {
        match &self.balance {
            Some(balance) => {
                Scheduler::Balanced(BalancedScheduler::new(sequences, layer, config, balance))
            }
            None => Scheduler::Tiles(self.tile_scheduler(sequences, layer, config)),
        }
    }

    /// The epilogue of a tile whose rows are a group's heads.
    #[device]
    pub(super) fn store(&self, params: &Params, work: &WorkTile, results: Results) {
        let tile = Finished::new(params, work, results);
        let queries = work.sequence.queries;
        let store_finals = || {
            let (out, lse) = self.finals();
            tile.store_o(out, queries);
            if params.flags.has_lse {
                tile.store_per_row(queries, &[(lse, &|| tile.stats.lse())]);
            }
        };
        let store_partials = |queries| {
            let Partials {
                out,
                row_max,
                row_sum,
            } = self
                .partials
                .as_ref()
                .expect("a launch that shares keys has partial results");
            tile.store_o(out, queries);
            let stats: [PerRow; 2] = [
                (row_max, &|| tile.stats.row_max.clone()),
                (row_sum, &|| tile.stats.row_sum.clone()),
            ];
            tile.store_per_row(queries, &stats);
        };
        match work.share {
            Share::All => store_finals(),
            Share::Split { index, .. } => store_partials(TokenRange {
                batch: index * params.q.shape()[0] + queries.batch,
                ..queries
            }),
            Share::Piece { slot, is_whole, .. } => {
                if is_whole {
                    store_finals();
                } else {
                    store_partials(TokenRange {
                        batch: slot,
                        start: 0.into(),
                        ..queries
                    });
                }
            }
        }
    }
}

/// [`Results`], with the statistics of their rows and the scales that normalise them.
struct Finished<'a> {
    layer: &'a Layer,
    work: &'a WorkTile,
    results: Results<'a>,
    stats: SoftmaxStats,
    scales: Tile<f32>,
}

/// A tensor of `[batch, heads, tokens]`, and what gives a warp's rows of it.
type PerRow<'a> = (&'a Out<f32, 3>, &'a dyn Fn() -> Tile<f32>);

impl<'a> Finished<'a> {
    fn new(params: &'a Params, work: &'a WorkTile, results: Results<'a>) -> Self {
        let Results {
            softmax,
            acc_o,
            origin: [first_row, _],
            cross_warp,
            ..
        } = results;
        let layer = params.layer;
        let group = work.packed_heads;
        // Of all that have seen other keys of a row, only the first counts its sink.
        let has_sink = work.share.is_first() & (results.is_first_of_row | cross_warp.is_none());
        let sink = |[row, _]: [Val<u32>; 2]| {
            let head = work.head * group + (first_row + row) % group;
            has_sink.select(params.sinks.load(head), f32::NEG_INFINITY)
        };
        let per_row = acc_o.distribution().reduced(Dim::Columns);
        let sinks = params
            .flags
            .has_sinks
            .then(|| Tile::from_fn(&per_row, sink));
        let own_stats = softmax.take_and_reset().reduce(sinks);
        let stats = match cross_warp {
            Some(cross_warp) => cross_warp.combine_stats(&own_stats),
            None => own_stats,
        };
        let scales = stats.o_scales() * (params.value_scale(work.kv_head) * layer.dropout_scale());
        stats.sanitize(acc_o, &scales, layer.element);
        Self {
            layer,
            work,
            results,
            stats,
            scales,
        }
    }

    /// Stores O, with each row times its scale.
    fn store_o<O: Element>(&self, out: &Out<O, 4>, queries: TokenRange) {
        let Self { layer, work, .. } = *self;
        let Results {
            acc_o,
            origin: [first_row, first_column],
            ..
        } = self.results;
        let shape @ [_, columns] = acc_o.distribution().shape();
        let tile = |first_row, shape| {
            queries.packed_gqa_tile(out, work.packed_heads, work.head, first_row, shape)
        };
        let o = if self.results.has_columns_apart {
            interleaved(&acc_o.get())
        } else {
            acc_o.get()
        };
        match self.results.cross_warp {
            Some(cross_warp) => cross_warp.store_sum(
                &tile(work.first_row, [cross_warp.rows(), columns]),
                &(o * &self.scales),
                max_finite(layer.element),
            ),
            None => Epilogue::direct(acc_o.distribution()).store_row_scaled(
                &tile(first_row, shape).moved_by((0, first_column)),
                &o,
                &self.scales,
            ),
        }
    }

    /// Stores values that all the warps of a row have. The first of them does.
    #[device]
    fn store_per_row(&self, queries: TokenRange, outputs: &[PerRow]) {
        let work = self.work;
        let [first_row, _] = self.results.origin;
        if self.results.is_first_of_row {
            for &(tensor, values) in unroll(outputs) {
                let tensor = token_major(tensor);
                let values = values();
                queries
                    .packed_gqa_tile(
                        &tensor,
                        work.packed_heads,
                        work.head,
                        first_row,
                        values.shape(),
                    )
                    .store(&values);
            }
        }
    }
}
