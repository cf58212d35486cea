//! The second kernel of split-KV and of the balanced schedule: it combines partial results, in a
//! fixed order.

use warploom_runtime::lang::{
    Dim, Distribution, Float, In, Out, Val, Var, WARP, block_index, block_size, kernel, lane_index,
    overlap_launch, set_block, set_blocks_per_sm, set_grid, target, thread_index, unroll,
};

use super::sequences::bounded;
use crate::attention::batch::BatchFlags;
use crate::attention::problem::AnyAttention;
use crate::block::softmax::{max_finite, saturate, zero_if_masked};

/// Where many sequences are cut, none has more pieces than this.
const FEW_PIECES: u32 = 4;

/// A block takes one head of one query, and each thread some columns of it. It is an online softmax
/// over the pieces, several at a time: each lane works out the weight of one, and shuffles it to the
/// others.
///
/// The first two axes of the partial results are `[splits, batch]`. With [cuts](super::balance) they
/// are `[parts, 2]`: the end of a sequence that an earlier part began, and the start of another.
#[kernel]
pub(super) fn attention_combine<T: Float>(
    partial_out: In<f32, 5>, // [.., .., tokens, heads, head_dim_v], each normalised by its own row sum
    partial_max: In<f32, 4>, // [.., .., heads, tokens]
    partial_sum: In<f32, 4>,
    cuts: In<u32, 2>,
    query_offsets: In<u32>,
    out: Out<T, 4>,
    lse: Out<f32, 3>,
    #[constant] attention: &AnyAttention,
    #[constant] flags: BatchFlags,
    #[constant] has_cuts: bool,
) {
    let layer = &attention.layer;
    let heads = layer.heads as u32;
    let head_dim_v = layer.head_dims[1] as u32;
    let vector = if head_dim_v > 256 && head_dim_v.is_multiple_of(4) {
        4
    } else {
        1
    };
    let [splits, batch, tokens, ..] = partial_out.shape();
    let partial_out =
        partial_out.with_shape([splits, batch, tokens, heads.into(), head_dim_v.into()]);
    let partial_out = partial_out
        .with_dense_strides()
        .with_aligned_rows(4 * vector);
    set_block([(head_dim_v / vector).next_multiple_of(WARP)]);
    if target().threads_per_sm() <= 1024 {
        // Left to itself, ptxas spills to fill so small a multiprocessor.
        set_blocks_per_sm(2);
    }
    set_grid([if has_cuts { splits } else { batch } * tokens * heads]);

    let query = block_index() / heads;
    let first_column = thread_index() * vector;
    let outer = query / tokens.max(1);
    let outer = if has_cuts { bounded(outer) } else { outer };
    let token = query % tokens.max(1);
    let head = block_index() % heads;

    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    let [sequence, pieces] = match has_cuts {
        true => cuts.load_vector((outer, 0)).0.map(bounded),
        false => [outer, splits],
    };
    if has_cuts && pieces == 0 {
        return;
    }
    let [out_batch, out_token] = match flags.varlen_q && has_cuts {
        true => [0.into(), query_offsets[sequence] + token],
        false => [sequence, token],
    };
    if flags.varlen_q {
        let last = if has_cuts {
            sequence + 1
        } else {
            query_offsets.len() - 1
        };
        if out_token < query_offsets[0] || out_token >= query_offsets[last] {
            return;
        }
    }
    let slot_of = |piece: Val<u32>| match has_cuts {
        true => [outer + piece, (piece == 0).cast::<u32>()],
        false => [piece, outer],
    };

    let of_query: In<f32, 3> =
        partial_out.transform(|layout| layout.freeze(3, head).freeze(2, token));
    let rows: In<f32, 2> =
        of_query.transform(|layout| layout.freeze(1, if has_cuts { 0.into() } else { outer }));
    let rows_from = |piece: Val<u32>, shape| match has_cuts {
        true => rows
            .window((outer + piece, 0), shape)
            .ending_at(outer + pieces),
        false => rows.window((piece, 0), shape),
    };
    let row_max = Var::new(f32::NEG_INFINITY);
    let row_sum = Var::new(0.0f32);
    // It stays normalised: unlike their sum, a running mean of the pieces cannot overflow.
    let o = Vec::from_iter((0..vector).map(|_| Var::new(0.0f32)));
    let take_in = |first_piece: Val<u32>, count: u32| {
        let by_column = Distribution::new()
            .registers(Dim::Columns, vector)
            .registers(Dim::Rows, count)
            .lanes(Dim::Columns, WARP)
            .warps(Dim::Columns, block_size() / WARP);
        let mut values = rows_from(first_piece, by_column.shape())
            .load(&by_column)
            .values()
            .to_vec();
        if has_cuts {
            // A sequence's first piece is in the other slot.
            let [slot, side] = slot_of(first_piece);
            let element = |column| {
                (
                    [slot, side, first_column + column],
                    first_column < head_dim_v,
                )
            };
            let first = of_query.load_many(&Vec::from_iter((0..vector).map(element)));
            values[..first.len()].copy_from_slice(&first);
        }
        let piece = first_piece + lane_index();
        let is_there = (piece < pieces) & (lane_index() < count);
        let [slot, side] = slot_of(piece);
        let load = |tensor: &In<f32, 4>| tensor.load_where([slot, side, head, token], is_there);
        let piece_max = is_there.select(load(&partial_max), f32::NEG_INFINITY);
        let piece_sum = load(&partial_sum);

        let new_max = piece_max.warp_reduce(Val::max).max(row_max);
        let [piece_correction, correction] =
            [piece_max, row_max.get()].map(|max| (max - zero_if_masked(new_max)).fast_exp());
        let piece_weight = piece_sum * piece_correction;
        let old_weight = row_sum * correction;
        row_max = new_max;
        row_sum = old_weight + piece_weight.warp_reduce(std::ops::Add::add);

        let inverse_sum = (row_sum == 0.0).select(0.0, row_sum.get().fast_recip());
        o.iter()
            .for_each(|o| o.set(o.get() * (old_weight * inverse_sum)));
        for (lane, values) in unroll((0u32..).zip(values.chunks(vector as usize))) {
            let weight = (piece_weight * inverse_sum).shuffle(lane);
            for (o, value) in unroll(o.iter().zip(values)) {
                o.set(value.mul_add(weight, o.get()));
            }
        }
    };
    if has_cuts && pieces <= FEW_PIECES {
        take_in(0.into(), FEW_PIECES);
    } else {
        for first_piece in (0..pieces).step_by(WARP / vector) {
            take_in(first_piece, WARP / vector);
        }
    }
    if first_column < head_dim_v {
        for (column, o) in unroll((0u32..).zip(&o)) {
            out[[out_batch, out_token, head, first_column + column]] =
                saturate(o.get(), max_finite(layer.element).into()).cast::<T>();
        }
    }
    if flags.has_lse && first_column == 0 {
        lse[[out_batch, head, out_token]] = row_max + row_sum.get().fast_ln();
    }
}
