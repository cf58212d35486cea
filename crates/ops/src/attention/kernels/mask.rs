//! The causal or sliding-window mask: which tiles a mainloop skips, and which scores of the others
//! are hidden.

use warploom_runtime::lang::{Dim, Distribution, Tile, Val};

use super::block_sparse::{BLOCK, BlockList};
use super::sequences::{Sequence, bounded};
use super::work_tile::{Share, WorkTile};
use crate::attention::layer::Layer;
use crate::attention::{Align, MAX_TOKENS, Position};

/// The mask of one sequence. Query `q` sees the keys from `q + start` up to but not including `q +
/// end`.
#[derive(Clone, Copy)]
pub(super) struct SequenceMask {
    pub(super) sequence: Sequence,
    /// The key on the diagonal for the first query: `seqlen_k - seqlen_q` if the mask is aligned to
    /// the bottom right.
    diagonal: Val<i32>,
    /// `None` on a side with no limit.
    start: Option<Val<i32>>,
    end: Option<Val<i32>>,
}

/// The tiles that a mainloop streams: FlashAttention's `n_block_min..n_block_max`.
#[derive(Clone, Copy)]
pub(super) struct TileRange<'a> {
    /// The blocks that they are cut from, if they are not consecutive.
    list: Option<BlockList<'a>>,
    first: Val<u32>,
    pub(super) count: Val<u32>,
    /// The tokens of a tile.
    size: u32,
    /// How far each tile starts past a multiple of that, so that the first can start where a
    /// sliding window does.
    offset: Val<u32>,
}

/// Where a warp's tile of S is in its sequence. Its rows are queries, and its columns are
/// consecutive keys.
pub(super) struct ScoreOrigin<'a> {
    pub(super) distribution: &'a Distribution,
    /// With PackGQA, the first of its group.
    pub(super) head: Val<u32>,
    pub(super) row: Val<u32>,
    pub(super) key: Val<u32>,
    /// Whether the `visible` closures apply to it.
    pub(super) is_partial: Val<bool>,
    /// The size of a group with PackGQA, and else 1.
    pub(super) rows_per_query: u32,
}

fn signed(tokens: Val<u32>) -> Val<i32> {
    tokens.bitcast()
}

impl<'a> TileRange<'a> {
    /// The tiles of a size that a list's blocks are cut into.
    pub(super) fn listed(list: BlockList<'a>, size: u32) -> Self {
        Self {
            list: Some(list),
            first: 0.into(),
            count: list.count * (BLOCK / size),
            size,
            offset: 0.into(),
        }
    }

    /// The tiles that hold the tokens from `start` up to `end`, of `len` in all. They start on a
    /// multiple of `alignment`, which divides their `size`.
    fn covering(
        start: Option<Val<i32>>,
        end: Option<Val<i32>>,
        len: Val<u32>,
        size: u32,
        alignment: u32,
    ) -> Self {
        let clamp = |token: Val<i32>| bounded(token.max(0).bitcast::<u32>().min(len));
        let start = start.map_or(0.into(), clamp);
        let end = end.map_or(len, clamp);
        let first = start / size;
        let offset = start % size / alignment * alignment;
        let count = start
            .lt(end)
            .select((end - offset).div_ceil(size) - first, 0);
        // The bounds here and in `first_token` change nothing, but show the compiler that nothing
        // wraps.
        Self {
            list: None,
            first,
            offset,
            count: count.min(MAX_TOKENS as u32 / 16),
            size,
        }
    }

    /// The same, or its first tile if it is empty.
    pub(super) fn at_least_one(self) -> Self {
        Self {
            count: self.count.max(1),
            ..self
        }
    }

    pub(super) fn share(self, share: Share) -> Self {
        let [start, end] = match share {
            Share::All => return self,
            Share::Split { index, count } => [index, index + 1]
                .map(|index| self.count / count * index + (self.count % count).min(index)),
            Share::Piece { steps, .. } => steps.map(|step| step.min(self.count)),
        };
        Self {
            first: self.first + start,
            count: end - start,
            ..self
        }
    }

    /// The first token of one of its tiles.
    pub(super) fn first_token(&self, index: Val<u32>) -> Val<u32> {
        self.tile(index).0
    }

    /// That, and whether the `visible` closures apply to the tile.
    pub(super) fn tile(&self, index: Val<u32>) -> (Val<u32>, Val<bool>) {
        let index = (self.first + index).min(MAX_TOKENS as u32 / self.size);
        let Some(list) = self.list else {
            return (index * self.size + self.offset, true.into());
        };
        let per_block = BLOCK / self.size;
        let (first, is_partial) = list.get(index / per_block);
        (first + index % per_block * self.size, is_partial)
    }
}

impl SequenceMask {
    pub(super) fn new(layer: &Layer, sequence: Sequence) -> Self {
        let diagonal = match layer.mask.align {
            Align::TopLeft => 0.into(),
            Align::BottomRight => signed(sequence.keys.len) - signed(sequence.queries.len),
        };
        let limit = |keys: Option<usize>| {
            keys.filter(|&keys| keys < MAX_TOKENS)
                .map(|keys| keys as i32)
        };
        let start = limit(layer.mask.left).map(|left| diagonal - left);
        let end = limit(layer.mask.right).map(|right| diagonal + (right + 1));
        Self {
            sequence,
            diagonal,
            start,
            end,
        }
    }

    /// The K/V tiles that any query from the first of these to the last sees.
    pub(super) fn kv_tiles(
        &self,
        queries: [Val<u32>; 2],
        size: u32,
        alignment: u32,
    ) -> TileRange<'static> {
        let [first, last] = queries.map(signed);
        let start = self.start.map(|start| first + start);
        let end = self.end.map(|end| last + end);
        TileRange::covering(start, end, self.sequence.keys.len, size, alignment)
    }

    /// The first key that any of the sequence's queries sees.
    pub(super) fn first_key(&self) -> Val<u32> {
        self.start
            .map_or(0.into(), |start| bounded(start.max(0).bitcast()))
    }

    /// The tiles of queries that see any key from the first of these to the last.
    pub(super) fn q_tiles(&self, keys: [Val<u32>; 2], size: u32) -> TileRange<'static> {
        let [after_first, after_last] = keys.map(|key| signed(key) + 1);
        let len = keys[0]
            .lt(self.sequence.keys.len)
            .select(self.sequence.queries.len, 0);
        let start = self.end.map(|end| after_first - end);
        let end = self.start.map(|start| after_last - start);
        TileRange::covering(start, end, len, size, size)
    }

    /// What a closure is told of the score at a head, a query and a key. It may index its inputs by
    /// these, so padding repeats the last query and the last key.
    pub(super) fn position(&self, [head, query, key]: [Val<u32>; 3]) -> Position {
        let Sequence {
            index,
            queries,
            keys,
        } = self.sequence;
        let query = query.min(queries.len.max(1) - 1);
        let key = key.min(keys.len.max(1) - 1);
        Position {
            sequence: index,
            head,
            query,
            key,
            distance: signed(key) - (signed(query) + self.diagonal),
        }
    }

    /// The key after the last that a query sees.
    fn end_of(&self, query: Val<u32>) -> Val<i32> {
        let keys = signed(self.sequence.keys.len);
        self.end.map_or(keys, |end| (signed(query) + end).min(keys))
    }

    /// Whether [`Self::apply`] changes any score of a tile.
    pub(super) fn crosses(&self, origin: &ScoreOrigin, masks_padded_rows: bool) -> Val<bool> {
        let [_, columns] = origin.distribution.shape();
        let first_key = signed(origin.key);
        let [first_query, last_query] = origin.queries();
        (first_key + columns as i32).gt(self.end_of(first_query))
            | self.start.map_or(false.into(), |start| {
                first_key.lt(signed(last_query) + start)
            })
            | (last_query.ge(self.sequence.queries.len) & masks_padded_rows)
    }

    /// The scores with −∞ for the keys that it hides, and for those past the sequence's end. With
    /// `masks_padded_rows`, the rows past the last query are all −∞ too.
    pub(super) fn apply(
        &self,
        scores: &Tile<f32>,
        origin: &ScoreOrigin,
        masks_padded_rows: bool,
    ) -> Tile<f32> {
        // Counted from the thread's first key, each of its keys is a constant, so a score takes one
        // comparison for each limit.
        let [_, queries, keys] = origin.coordinates();
        let columns = keys.distribution();
        let thread_key = signed(keys.values()[0]);
        let offsets =
            (0..columns.elements_per_thread()).map(|at| (columns.element(0, at)[1] as i32).into());
        let offsets =
            Tile::from_values(columns, offsets.collect()).broadcast(scores.distribution());
        let is_visible = offsets.zip(&queries, |offset, query| {
            let is_padding = query.ge(self.sequence.queries.len) & masks_padded_rows;
            let end = is_padding.select(0, self.end_of(query));
            offset.lt(end - thread_key)
                & self.start.map_or(true.into(), |start| {
                    offset.ge(signed(query) + start - thread_key)
                })
        });
        scores.zip(&is_visible, |score, is_visible| {
            is_visible.select(score, f32::NEG_INFINITY)
        })
    }
}

impl<'a> ScoreOrigin<'a> {
    /// That of a tile with one row for each query, and of [this](TileRange::tile) K/V tile.
    pub(super) fn new(
        distribution: &'a Distribution,
        head: Val<u32>,
        query: Val<u32>,
        (key, is_partial): (Val<u32>, Val<bool>),
    ) -> Self {
        Self {
            distribution,
            head,
            row: query,
            key,
            is_partial,
            rows_per_query: 1,
        }
    }

    /// The same for some rows of a work tile, which may have several heads.
    pub(super) fn within(
        distribution: &'a Distribution,
        work: &WorkTile,
        row: Val<u32>,
        keys: (Val<u32>, Val<bool>),
    ) -> Self {
        Self {
            rows_per_query: work.packed_heads,
            ..Self::new(distribution, work.head * work.packed_heads, row, keys)
        }
    }

    /// The tile's first query and its last.
    fn queries(&self) -> [Val<u32>; 2] {
        [0, self.distribution.shape()[0] - 1].map(|row| (self.row + row) / self.rows_per_query)
    }

    /// The head and the query of each row, and the key of each column. They take registers, so they
    /// are made where they are needed.
    fn coordinates(&self) -> [Tile<u32>; 3] {
        let rows = Tile::from_fn(&self.distribution.reduced(Dim::Columns), |[row, _]| {
            self.row + row
        });
        let keys = Tile::from_fn(&self.distribution.reduced(Dim::Rows), |[_, column]| {
            self.key + column
        });
        let heads = rows.map(|row| self.head + row % self.rows_per_query);
        let queries = rows.map(|row| row / self.rows_per_query);
        [heads, queries, keys]
    }

    /// The head, the query and the key of each of this thread's scores.
    pub(super) fn thread_coordinates(&self) -> Vec<[Val<u32>; 3]> {
        let all = self
            .coordinates()
            .map(|tile| tile.broadcast(self.distribution));
        (0..all[0].values().len())
            .map(|register| all.each_ref().map(|tile| tile.values()[register]))
            .collect()
    }
}
