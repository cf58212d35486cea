//! Block-sparse masks, as in FlexAttention. A tensor has a [state](BlockState) for each block of
//! scores. One kernel makes that tensor from the closures, and one turns it into the lists of blocks
//! that a mainloop takes.

use warploom_runtime::lang::{
    Block, In, Out, Val, Var, WARP, Warp, block_index, kernel, lane_index, overlap_launch,
    set_block, set_grid, thread_index, warp_index,
};

use super::mask::SequenceMask;
use super::params::Params;
use super::score_blocks::{count_of, covered, unravel};
use super::sequences::Side;
use crate::attention::batch::BatchFlags;
use crate::attention::problem::AnyAttention;
use crate::attention::{BlockState, MASK_BLOCK, MAX_TOKENS};

/// The queries of a block, and its keys.
pub(super) const BLOCK: u32 = MASK_BLOCK as u32;
const THREADS: u32 = 256;

/// The blocks that a block of queries sees, or that see a block of keys: a row of a tensor of
/// `[sequences, K/V heads or 1, blocks, 1 + blocks]`. The row starts with their count. Each entry is
/// twice a block's index, plus one if the closures may hide some of it.
#[derive(Clone, Copy)]
pub(super) struct BlockList<'a> {
    lists: &'a In<u32, 4>,
    row: [Val<u32>; 3],
    pub(super) count: Val<u32>,
}

impl<'a> BlockList<'a> {
    /// That of the block which has a token.
    pub(super) fn of(
        lists: &'a In<u32, 4>,
        sequence: Val<u32>,
        kv_head: Val<u32>,
        token: Val<u32>,
    ) -> Self {
        let [_, heads, blocks, _] = lists.shape();
        let row @ [sequence, head, block] = [sequence, kv_head.min(heads - 1), token / BLOCK];
        let count = lists.load_where([sequence, head, block, 0.into()], block.lt(blocks));
        Self {
            lists,
            row,
            count: count.min(MAX_TOKENS as u32 / BLOCK),
        }
    }

    /// The first token of one of its blocks, and whether the closures apply there. Past the last is a
    /// block beyond every sequence.
    pub(super) fn get(&self, index: Val<u32>) -> (Val<u32>, Val<bool>) {
        let [sequence, head, block] = self.row;
        let is_there = index.lt(self.count);
        let entry = self
            .lists
            .load_where([sequence, head, block, index + 1], is_there);
        let beyond = MAX_TOKENS as u32 / BLOCK;
        (
            is_there.select(entry / 2, beyond).min(beyond) * BLOCK,
            (entry % 2).eq(1),
        )
    }
}

/// Writes a [`BlockList`] for each block of one side. A warp takes one, and leaves out what the
/// layer's mask hides and what lies past the sequence's end.
#[kernel]
pub(super) fn attention_block_lists(
    states: In<u8, 4>,
    lists: Out<u32, 4>,
    #[constant] attention: &AnyAttention,
    #[constant] flags: BatchFlags,
    #[constant] side: Side,
) {
    let params = Params::declare(attention, flags);
    let states = match side {
        Side::Queries => states,
        Side::Keys => states.transform(|layout| layout.permute([0, 1, 3, 2])),
    };
    let [own_sequences, _, _, others] = states.shape();
    let [sequences, heads, blocks, _] = lists.shape();
    let rows = count_of(&[sequences, heads, blocks]);
    set_block([THREADS]);
    set_grid([rows.div_ceil(THREADS / WARP)]);
    let row = block_index() * (THREADS / WARP) + warp_index();
    let [index, head, block] = unravel(row, [sequences, heads, blocks]);

    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    if row >= rows {
        return;
    }
    let sequence = params.sequences().get(index);
    let mask = SequenceMask::new(params.layer, sequence);
    let first = block.min(MAX_TOKENS as u32 / BLOCK) * BLOCK;
    let tokens = [
        first,
        (first + (BLOCK - 1)).min(sequence.tokens(side).len.max(1) - 1),
    ];
    let in_reach = match side {
        Side::Queries => mask.kv_tiles(tokens, BLOCK, BLOCK),
        Side::Keys => mask.q_tiles(tokens, BLOCK),
    };
    let start = in_reach.first_token(0.into()) / BLOCK;
    let end = (start + in_reach.count).min(others);

    let count = Var::new(0u32);
    for first_other in (start..end).step_by(WARP) {
        let other = first_other + lane_index();
        let state = states.load_where(
            [index.min(own_sequences - 1), head, block, other],
            other < end,
        );
        let is_kept = state != BlockState::Hidden as u8;
        let kept = is_kept.warp_ballot();
        if is_kept {
            let place = count + (kept & Warp::split(WARP).earlier_lanes()).count_ones();
            let is_partial = state != BlockState::Visible as u8;
            lists[[index, head, block, place + 1]] = 2 * other + is_partial.cast::<u32>();
        }
        count += kept.count_ones();
    }
    if lane_index() == 0 {
        lists[[index, head, block, 0.into()]] = count.get();
    }
}

/// Writes the state of each block, by asking the `visible` closures about all its scores, in all the
/// sequences and heads that it stands for.
#[kernel]
pub(super) fn attention_block_mask(
    states: Out<u8, 4>,
    #[constant] attention: &AnyAttention,
    #[constant] flags: BatchFlags,
) {
    let params = Params::declare(attention, flags);
    let sequences = params.sequences();
    let shape = states.shape();
    set_block([THREADS]);
    set_grid([count_of(&shape)]);
    let at = unravel(block_index(), shape);
    let [first_sequence, end_sequence] = covered(at[0], shape[0], sequences.count());
    let [first_head, end_head] = covered(at[1], shape[1], (params.layer.heads as u32).into());
    let [first_query, first_key] =
        [at[2], at[3]].map(|block| block.min(MAX_TOKENS as u32 / BLOCK) * BLOCK);
    let key = first_key + thread_index() % BLOCK;

    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    let sees_any = Var::new(false);
    let sees_all = Var::new(true);
    for index in first_sequence..end_sequence {
        let sequence = sequences.get(index);
        let mask = SequenceMask::new(params.layer, sequence);
        let end_query =
            (key < sequence.keys.len).select(sequence.queries.len.min(first_query + BLOCK), 0);
        for query in (first_query + thread_index() / BLOCK..end_query).step_by(THREADS / BLOCK) {
            for head in first_head..end_head {
                let is_visible = params
                    .closures
                    .is_visible(&mask.position([head, query, key]));
                sees_any |= is_visible;
                sees_all &= is_visible;
            }
        }
    }
    let is_partial = !Block::whole().all(sees_all.get());
    let kept = is_partial.select(BlockState::Partial as u8, BlockState::Visible as u8);
    let state = Block::whole()
        .any(sees_any.get())
        .select(kept, BlockState::Hidden as u8);
    if thread_index() == 0 {
        states[at] = state;
    }
}
