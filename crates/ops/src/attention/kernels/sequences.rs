//! Where a sequence's tokens are: at one index of a tensor's first axis, or between two offsets
//! (varlen). This is FlashAttention's `SeqlenInfo`.

use warploom_runtime::lang::{
    Access, AnyView, Element, In, Merge, Val, Var, View, Window, device, device_assert,
};

use super::params::Tables;
use crate::attention::MAX_TOKENS;
use crate::attention::batch::BatchFlags;
use crate::attention::layer::Layer;

/// The sequences of a batch.
pub(super) struct Sequences<'a> {
    pub(super) tables: &'a Tables,
    pub(super) flags: BatchFlags,
    /// The extent of the queries' first axis.
    batch: Val<u32>,
    /// The extent of the queries' token axis.
    query_capacity: Val<u32>,
    /// That of the keys', or the tokens in a row of the page table.
    key_capacity: Val<u32>,
}

#[derive(Clone, Copy, Merge)]
pub(super) struct Sequence {
    pub(super) index: Val<u32>,
    pub(super) queries: TokenRange,
    pub(super) keys: TokenRange,
}

/// Consecutive tokens at one index of a tensor's first axis.
#[derive(Clone, Copy, Default, Merge)]
pub(super) struct TokenRange {
    pub(super) batch: Val<u32>,
    pub(super) start: Val<u32>,
    pub(super) len: Val<u32>,
}

/// The queries, or the keys and values.
#[derive(Clone, Copy, PartialEq, Hash)]
pub(in crate::attention) enum Side {
    Queries,
    Keys,
}

/// A count of tokens, unchanged, in a form that shows the compiler that a sum of a few cannot wrap.
pub(super) fn bounded(tokens: Val<u32>) -> Val<u32> {
    tokens.min(MAX_TOKENS as u32)
}

/// The last of so many indices whose `key` is at most a value, or else 0, by a binary search. The
/// keys never fall.
#[device]
pub(super) fn last_at_most(
    count: Val<u32>,
    value: Val<u32>,
    key: &dyn Fn(Val<u32>) -> Val<u32>,
) -> Val<u32> {
    let low = Var::new(0);
    let high = Var::new(count);
    while high - low > 1 {
        let middle = (low + high) / 2;
        let is_after = key(middle) > value;
        low = is_after.select(low, middle);
        high = is_after.select(middle, high);
    }
    low.get()
}

impl<'a> Sequences<'a> {
    pub(super) fn new(
        tables: &'a Tables,
        flags: BatchFlags,
        q_shape: &[Val<u32>],
        k_shape: &[Val<u32>],
    ) -> Self {
        let slots = flags
            .page_size
            .map_or(k_shape[1], |page_size| tables.pages.shape()[1] * page_size);
        Self {
            tables,
            flags,
            batch: q_shape[0],
            query_capacity: bounded(q_shape[1]),
            key_capacity: bounded(slots),
        }
    }

    /// The offsets of a side that is varlen.
    pub(super) fn offsets(&self, side: Side) -> Option<&'a In<u32>> {
        match side {
            Side::Queries => self.flags.varlen_q.then_some(&self.tables.query_offsets),
            Side::Keys => self.flags.varlen_k.then_some(&self.tables.key_offsets),
        }
    }

    pub(super) fn count(&self) -> Val<u32> {
        self.offsets(Side::Queries)
            .map_or(self.batch, |offsets| bounded(offsets.len().max(1) - 1))
    }

    /// The most tokens that a sequence can have. For a varlen side, that is those of all sequences
    /// together.
    pub(super) fn capacity(&self, side: Side) -> Val<u32> {
        if side == Side::Queries {
            self.query_capacity
        } else {
            self.key_capacity
        }
    }

    pub(super) fn get(&self, index: Val<u32>) -> Sequence {
        self.get_with(index, None)
    }

    /// The same, whose [length](Self::key_length) may have been loaded ahead.
    pub(super) fn get_with(&self, index: Val<u32>, key_length: Option<Val<u32>>) -> Sequence {
        Sequence {
            index,
            queries: self.tokens(Side::Queries, index, None),
            keys: self.tokens(
                Side::Keys,
                index,
                key_length.or_else(|| self.key_length(index)),
            ),
        }
    }

    /// What a cache's table of lengths has for a sequence.
    pub(super) fn key_length(&self, index: Val<u32>) -> Option<Val<u32>> {
        self.flags
            .has_key_lengths
            .then(|| self.tables.key_lengths.load(index))
    }

    /// The sequence that has the token at these first two coordinates of a side's tensor, if any has.
    pub(super) fn of_token(&self, side: Side, batch: Val<u32>, token: Val<u32>) -> Val<u32> {
        self.offsets(side).map_or(batch, |offsets| {
            last_at_most(self.count(), token, &|sequence| offsets.load(sequence))
        })
    }

    /// A bad offset or length is reported, and cut to the tokens that the tensor has.
    #[device]
    fn tokens(&self, side: Side, index: Val<u32>, length: Option<Val<u32>>) -> TokenRange {
        let capacity = self.capacity(side);
        match (self.offsets(side), length) {
            (Some(offsets), _) => {
                let start = offsets[index];
                let end = offsets[index + 1];
                device_assert!(
                    start <= end && end <= capacity,
                    "offsets never fall, and end within their tensor"
                );
                let end = end.min(capacity);
                let start = start.min(end);
                TokenRange {
                    batch: 0.into(),
                    start,
                    len: bounded(end - start),
                }
            }
            (None, Some(len)) => {
                device_assert!(len <= capacity, "a sequence is no longer than its cache");
                TokenRange {
                    batch: index,
                    start: 0.into(),
                    len: len.min(capacity),
                }
            }
            (None, None) => TokenRange {
                batch: index,
                start: 0.into(),
                len: capacity,
            },
        }
    }
}

impl Sequence {
    pub(super) fn tokens(&self, side: Side) -> TokenRange {
        if side == Side::Queries {
            self.queries
        } else {
            self.keys
        }
    }

    /// Its keys, less the last ones that the mask hides from all its queries. Those must not be
    /// loaded, since a probability of zero would not hide a NaN in them.
    pub(super) fn visible_keys(&self, layer: &Layer) -> TokenRange {
        let len = layer.lookahead().map_or(self.keys.len, |more| {
            self.keys.len.min(self.queries.len + more)
        });
        TokenRange { len, ..self.keys }
    }
}

impl TokenRange {
    /// The tile of one head of a tensor that starts at this range's `first` token. Past the range's
    /// end, loads give zeros and stores are dropped.
    pub(super) fn tile<T: Element, A: Access>(
        &self,
        tensor: &View<T, 4, A>,
        head: Val<u32>,
        first: Val<u32>,
        shape: [u32; 2],
    ) -> Window<T, A> {
        self.window(
            &self.head_matrix(tensor.clone().into(), head).typed(),
            first,
            shape,
        )
    }

    /// [`Self::tile`] with FlashAttention-3's PackGQA: each token has a row for each of the `group`
    /// heads that share a K/V head, and `first_row` counts those rows.
    pub(super) fn packed_gqa_tile<T: Element, A: Access>(
        &self,
        tensor: &View<T, 4, A>,
        group: u32,
        kv_head: Val<u32>,
        first_row: Val<u32>,
        shape: [u32; 2],
    ) -> Window<T, A> {
        let (rows, matrix) = self.pack_gqa(tensor.clone().into(), group, kv_head);
        rows.window(&matrix.typed(), first_row, shape)
    }

    /// [`Self::tile`] of a matrix that has a row for each token.
    pub(super) fn window<T: Element, A: Access>(
        &self,
        matrix: &View<T, 2, A>,
        first: Val<u32>,
        shape: [u32; 2],
    ) -> Window<T, A> {
        let window = matrix.window((self.start + first, 0), shape);
        let end = self.start + self.len;
        // An end that the host knows is the matrix's own.
        if end.is_on_host() {
            window
        } else {
            window.ending_at(end)
        }
    }

    /// One head of a tensor, as `[tokens, head_dim]`. It has the other varlen sequences' tokens
    /// too.
    pub(super) fn head_matrix(&self, tensor: AnyView, head: Val<u32>) -> AnyView {
        tensor.transform(|layout| layout.freeze(2, head).freeze(0, self.batch))
    }

    /// The heads of one group as `[tokens · group, head_dim]`, and this range's rows in that.
    fn pack_gqa(&self, tensor: AnyView, group: u32, kv_head: Val<u32>) -> (Self, AnyView) {
        let matrix = tensor.transform(|layout| {
            layout
                .vectorize(2, group)
                .freeze(2, kv_head)
                .freeze(0, self.batch)
                .merge(0..2)
        });
        let to_rows = |tokens: Val<u32>| (tokens * group).min(2 * MAX_TOKENS as u32);
        (
            Self {
                batch: self.batch,
                start: to_rows(self.start),
                len: to_rows(self.len),
            },
            matrix,
        )
    }
}
