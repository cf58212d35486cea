//! How a batch is cut into the tiles that blocks work on.

use warploom_runtime::lang::{AnyView, Element, In, Val, Window};

use super::sequences::{Sequence, Side};
use crate::attention::layer::Layer;
use crate::attention::{Config, MAX_TOKENS};

/// One tile of one head of one sequence.
#[derive(Clone, Copy)]
pub(super) struct WorkTile {
    pub(super) sequence: Sequence,
    /// With PackGQA, a K/V head.
    pub(super) head: Val<u32>,
    pub(super) kv_head: Val<u32>,
    /// The heads that it has rows for.
    pub(super) packed_heads: u32,
    /// Counted within the sequence.
    pub(super) first_row: Val<u32>,
    /// Its first token and its last.
    pub(super) tokens: [Val<u32>; 2],
    pub(super) share: Share,
    /// Whether its wave is assigned in reverse. The tiles of such a wave end together, and those of
    /// the others start together.
    pub(super) is_in_reverse_wave: Val<bool>,
}

impl WorkTile {
    /// Its rows of Q, which must be of this type.
    pub(super) fn queries<T: Element>(&self, q: &AnyView, shape: [u32; 2]) -> Window<T> {
        let q: In<T, 4> = q.clone().typed();
        (self.sequence.queries).packed_gqa_tile(
            &q,
            self.packed_heads,
            self.head,
            self.first_row,
            shape,
        )
    }
}

/// How a batch is cut into tiles.
#[derive(Clone, Copy)]
pub(super) struct Partition {
    /// The tokens that are cut.
    pub(super) side: Side,
    pub(super) heads: usize,
    /// Of those.
    pub(super) heads_per_kv: u32,
    /// The size of a group with PackGQA, and else 1.
    pub(super) rows_per_token: u32,
    pub(super) block_m: u32,
}

impl Partition {
    /// Tiles of one head's queries.
    pub(super) fn queries(layer: &Layer, block_m: u32) -> Self {
        Self {
            side: Side::Queries,
            heads: layer.heads,
            heads_per_kv: layer.group(),
            rows_per_token: 1,
            block_m,
        }
    }

    /// Tiles of one head's keys.
    pub(super) fn keys(layer: &Layer, block_m: u32) -> Self {
        Self {
            side: Side::Keys,
            heads: layer.kv_heads,
            heads_per_kv: 1,
            rows_per_token: 1,
            block_m,
        }
    }

    /// Those of a kernel of the forward pass.
    pub(super) fn forward(layer: &Layer, config: Config) -> Self {
        if !config.packs_gqa() {
            return Self::queries(layer, config.tile[0]);
        }
        Self {
            side: Side::Queries,
            rows_per_token: layer.group(),
            ..Self::keys(layer, config.tile[0])
        }
    }

    /// One of the tiles of a sequence's head, with all its keys.
    pub(super) fn tile(&self, sequence: Sequence, head: Val<u32>, index: Val<u32>) -> WorkTile {
        let Self {
            side,
            rows_per_token,
            block_m,
            ..
        } = *self;
        // The bound changes nothing, but shows the compiler that the product does not wrap.
        let first_row = index.min(2 * MAX_TOKENS as u32 / block_m) * block_m;
        let last_token =
            ((first_row + (block_m - 1)) / rows_per_token).min(sequence.tokens(side).len - 1);
        WorkTile {
            sequence,
            head,
            kv_head: head / self.heads_per_kv,
            packed_heads: rows_per_token,
            first_row,
            tokens: [first_row / rows_per_token, last_token],
            share: Share::All,
            is_in_reverse_wave: false.into(),
        }
    }
}

/// Which of a tile's keys fall to one block.
#[derive(Clone, Copy)]
pub(super) enum Share {
    All,
    /// One of so many nearly equal splits.
    Split {
        index: Val<u32>,
        count: Val<u32>,
    },
    /// Some steps of a [balanced](super::balance) schedule. Unless they are all, their results go to
    /// a slot.
    Piece {
        steps: [Val<u32>; 2],
        slot: Val<u32>,
        is_whole: Val<bool>,
    },
}

impl Share {
    pub(super) fn is_first(&self) -> Val<bool> {
        match *self {
            Self::All => true.into(),
            Self::Split { index, .. } => index.eq(0),
            Self::Piece { slot, .. } => (slot % 2).eq(1),
        }
    }
}
