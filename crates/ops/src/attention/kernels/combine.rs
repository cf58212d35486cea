//! The second kernel of split-KV and of the balanced schedule: it combines the partial results of
//! the pieces of a sequence's keys, in a fixed order.

use warploom_runtime::lang::{
    Dim, Distribution, Float, In, Out, Tile, TileVar, Val, Var, WARP, block_index, device, kernel,
    lane_index, overlap_launch, resident_blocks, set_block, set_blocks_per_sm, set_grid, target,
    unroll, warp_index,
};

use super::long_sequences::LongSequences;
use super::sequences::bounded;
use super::work_tile::Partition;
use crate::attention::Config;
use crate::attention::batch::BatchFlags;
use crate::attention::layer::Layer;
use crate::attention::problem::AnyAttention;
use crate::block::softmax::{max_finite, saturate, zero_if_masked};

const WARPS: u32 = 4;
/// The floats that a thread has in flight. With fewer pieces, those are more columns.
const IN_FLIGHT: u32 = 32;

/// The first two axes of the partial results are `[splits, batch]`. With [cuts](super::balance) they
/// are `[parts, 2]`: the rest of a sequence that an earlier part began, and the start of another.
/// All the parts that a sequence reaches past then share its work. One more block writes the `list`
/// of any sequences that are left for a `long` configuration.
#[kernel]
pub(super) fn attention_combine<T: Float>(
    partial_out: In<f32, 5>, // [.., .., tokens, heads, head_dim_v], each normalised by its own row sum
    partial_max: In<f32, 4>, // [.., .., heads, tokens]
    partial_sum: In<f32, 4>,
    cuts: In<u32, 2>,
    list: Out<u32, 2>,
    query_offsets: In<u32>,
    out: Out<T, 4>,
    lse: Out<f32, 3>,
    #[constant] attention: &AnyAttention,
    #[constant] flags: BatchFlags,
    #[constant] has_cuts: bool,
    #[constant] long: Option<Config>,
) {
    let layer = &attention.layer;
    let heads = layer.heads as u32;
    let size = layer.head_dims[1] as u32;
    let [splits, batch, tokens, ..] = partial_out.shape();
    let partial_out = partial_out.with_shape([splits, batch, tokens, heads.into(), size.into()]);
    let partial_out = partial_out
        .with_dense_strides()
        .with_aligned_rows(4 << size.trailing_zeros().min(2));
    set_block([WARPS * WARP]);
    // Left to itself, ptxas spills to fill a small multiprocessor.
    set_blocks_per_sm(if target().threads_per_sm() <= 1024 {
        2
    } else {
        5
    });
    // Those of each part, or of each index of the batch.
    let blocks = match has_cuts {
        true => {
            (resident_blocks() / splits.max(1)).min((heads * size.div_ceil(256)).div_ceil(WARPS))
        }
        false => (tokens * heads * size.div_ceil(WARP)).div_ceil(WARPS),
    }
    .max(1);
    let combining = if has_cuts { splits } else { batch } * blocks;
    set_grid([combining + u32::from(long.is_some())]);
    let outer = bounded(block_index() / blocks);
    let warp = block_index() % blocks * WARPS + warp_index();

    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    if let Some(long) = long {
        if block_index() == combining {
            LongSequences::write(
                &list,
                &query_offsets,
                tokens,
                Partition::forward(layer, long),
            );
            return;
        }
    }
    let [sequence, count, first_part] = match has_cuts {
        true => cuts.load_vector((outer, 0)).0.map(bounded),
        false => [outer, splits, outer],
    };
    if count == 0 {
        return;
    }
    let [out_batch, first_token, tokens] = match flags.varlen_q && has_cuts {
        true => {
            let first = query_offsets[sequence];
            [
                0.into(),
                first,
                (query_offsets[sequence + 1] - first).min(tokens),
            ]
        }
        false => [sequence, 0.into(), tokens],
    };
    let pieces = Pieces {
        layer,
        outs: partial_out,
        stats: [partial_max, partial_sum],
        has_cuts,
        first: first_part,
        count,
    };

    // A warp takes some columns of one head of one query at a time.
    let combine = |at_once: u32| {
        let columns = (IN_FLIGHT / at_once).min(size.div_ceil(WARP).next_power_of_two()) * WARP;
        let units_per_head = size.div_ceil(columns);
        let sharers = if has_cuts {
            (count - 1).max(1)
        } else {
            1.into()
        };
        let first_unit = (outer - first_part) * blocks * WARPS + warp;
        for unit in (first_unit..tokens * heads * units_per_head).step_by(sharers * blocks * WARPS)
        {
            let token = unit / units_per_head / heads;
            let head = unit / units_per_head % heads;
            let first_column = unit % units_per_head * columns;
            if flags.varlen_q && !has_cuts {
                let is_outside =
                    token < query_offsets[0] || token >= query_offsets[query_offsets.len() - 1];
                if is_outside {
                    continue;
                }
            }
            let (o, log_sum_exp) = pieces.combined([token, head, first_column], [at_once, columns]);
            let token = first_token + token;
            let of_token: Out<T, 2> =
                out.transform(|layout| layout.freeze(1, token).freeze(0, out_batch));
            of_token
                .window([head, first_column], o.shape())
                .store(&o.cast());
            if flags.has_lse && first_column + lane_index() == 0 {
                lse[[out_batch, head, token]] = log_sum_exp;
            }
        }
    };
    if has_cuts && count <= 4 {
        combine(4);
    } else if has_cuts && count <= 16 {
        combine(16);
    } else {
        combine(WARP);
    }
}

/// The partial results of one sequence, or of one index of the batch.
struct Pieces<'a> {
    layer: &'a Layer,
    outs: In<f32, 5>,
    /// The row maxes and the row sums.
    stats: [In<f32, 4>; 2],
    has_cuts: bool,
    /// Its first part, or that index.
    first: Val<u32>,
    count: Val<u32>,
}

impl Pieces<'_> {
    /// The first two coordinates of a piece.
    fn slot(&self, piece: Val<u32>) -> [Val<u32>; 2] {
        match self.has_cuts {
            true => [self.first + piece, piece.eq(0).cast()],
            false => [piece, self.first],
        }
    }

    /// Some columns of one head of a token, for some pieces from `piece` on: a row for each.
    fn load(
        &self,
        piece: Val<u32>,
        [token, head, column]: [Val<u32>; 3],
        by_row: &Distribution,
        count: u32,
    ) -> Vec<Tile<f32>> {
        let shape = by_row.shape();
        let of_side = |side: Val<u32>| -> In<f32, 2> {
            self.outs
                .transform(|layout| layout.freeze(3, head).freeze(2, token).freeze(1, side))
        };
        let [row, side] = self.slot(piece);
        let others = of_side(if self.has_cuts { 0.into() } else { side });
        let other = |index: u32| {
            let window = others.window([row + index, column], shape);
            window.ending_at(self.slot(self.count)[0]).load(by_row)
        };
        let first = of_side(side).window([row, column], shape).load(by_row);
        [first].into_iter().chain((1..count).map(other)).collect()
    }

    /// So many columns of the whole result, and its LSE. It is an online softmax over the pieces, so
    /// many at once: each lane works out the weight of one, and shuffles it to the others.
    #[device]
    fn combined(
        &self,
        at @ [token, head, _]: [Val<u32>; 3],
        [at_once, columns]: [u32; 2],
    ) -> (Tile<f32>, Val<f32>) {
        let by_row = Distribution::new()
            .registers(Dim::Columns, (columns / WARP).min(4))
            .lanes(Dim::Columns, WARP)
            .fill([1, columns]);
        let row_max = Var::new(f32::NEG_INFINITY);
        let row_sum = Var::new(0.0f32);
        // It stays normalised: unlike their sum, a running mean of the pieces cannot overflow.
        let o = TileVar::new(&Tile::filled(&by_row, 0.0f32));
        for first_piece in (0..self.count).step_by(at_once) {
            let rows = self.load(first_piece, at, &by_row, at_once);
            let piece = first_piece + lane_index();
            let is_there = (piece < self.count) & (lane_index() < at_once);
            let [slot, side] = self.slot(piece);
            let [piece_max, piece_sum] = self
                .stats
                .each_ref()
                .map(|stats| stats.load_where([slot, side, head, token], is_there));
            let piece_max = is_there.select(piece_max, f32::NEG_INFINITY);

            let new_max = piece_max.warp_reduce(Val::max).max(row_max);
            let [piece_correction, correction] =
                [piece_max, row_max.get()].map(|max| (max - zero_if_masked(new_max)).fast_exp());
            let piece_weight = piece_sum * piece_correction;
            let old_weight = row_sum * correction;
            row_max = new_max;
            row_sum = old_weight + piece_weight.warp_reduce(std::ops::Add::add);

            let inverse_sum = (row_sum == 0.0).select(0.0, row_sum.get().fast_recip());
            o.set(&(o.get() * (old_weight * inverse_sum)));
            for (lane, row) in unroll((0u32..).zip(rows)) {
                let weight = (piece_weight * inverse_sum).shuffle(lane);
                o.set(&row.zip(&o.get(), |value, sum| value.mul_add(weight, sum)));
            }
        }
        let bound = max_finite(self.layer.element).into();
        (
            o.get().map(|value| saturate(value, bound)),
            row_max + row_sum.get().fast_ln(),
        )
    }
}
