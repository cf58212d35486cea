//! The tensors of one run, and the rules that they must keep.

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{Element, Float};
use warploom_runtime::{Binder, Result, Stream, TensorView, TensorViewMut, ensure};

use super::layer::Layer;
use super::{MASK_BLOCK, MAX_TOKENS};
use crate::{Operand, WorkspaceRef};

/// The longest stride that TMA takes, in bytes.
const MAX_STRIDE: usize = (1 << 40) - 16;

/// Sequences of queries in `T`, and of keys and values in `C`: the same type, or an 8-bit float.
///
/// Each tensor is `[batch, tokens, heads, size]`, with any strides. It is fastest when a head's
/// values are contiguous, and start and end on 16 bytes. Offsets, lengths and pages are read on the
/// device, so one graph replays as they change. One that is out of range reaches no other memory,
/// and fails the next synchronisation.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Batch<'a, T, C = T> {
    q: TensorView<'a, T, 4>,
    k: TensorView<'a, C, 4>,
    v: TensorView<'a, C, 4>,
    extras: Extras<'a>,
}

/// A [`Batch`] with its types erased. The keys and the values have one type.
pub(super) struct AnyBatch<'a> {
    pub(super) q: Operand<'a>,
    pub(super) k: Operand<'a>,
    pub(super) v: Operand<'a>,
    pub(super) extras: Extras<'a>,
}

/// The parts of a batch whose types are always the same.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Extras<'a> {
    pub(super) tables: Tables<'a>,
    query_scales: Option<TensorView<'a, f32>>,
    sinks: Option<TensorView<'a, f32>>,
    seed: u64,
    device_seed: Option<TensorView<'a, u64>>,
    is_latent: bool,
    pub(super) block_mask: Option<TensorView<'a, u8, 4>>,
}

/// What says where each sequence's tokens are, and how they are stored.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tables<'a> {
    pub(super) query_offsets: Option<TensorView<'a, u32>>,
    pub(super) key_offsets: Option<TensorView<'a, u32>>,
    pub(super) key_lengths: Option<TensorView<'a, u32>>,
    pub(super) pages: Option<TensorView<'a, u32, 2>>,
    pub(super) scales: Option<[TensorView<'a, f32>; 2]>,
}

/// How much work a batch is. For packed sequences the lengths are means, and for a cache the keys
/// are its capacity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Sizes {
    pub(super) sequences: usize,
    /// Of each sequence.
    pub(super) queries: usize,
    pub(super) keys: usize,
}

/// What a kernel must know of a run's tensors while it is traced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct BatchFlags {
    /// Whether the queries of all sequences are packed one after another, between offsets.
    pub(super) varlen_q: bool,
    pub(super) varlen_k: bool,
    pub(super) has_key_lengths: bool,
    /// The tokens of a page.
    pub(super) page_size: Option<u32>,
    /// Whether the values are the first columns of the keys.
    pub(super) is_latent: bool,
    pub(super) has_scales: bool,
    pub(super) has_query_scales: bool,
    pub(super) has_sinks: bool,
    pub(super) has_block_mask: bool,
    pub(super) has_device_seed: bool,
    pub(super) has_lse: bool,
    /// The type of the keys and values, if they are 8-bit floats.
    pub(super) fp8_cache: Option<Type>,
    /// Whether the inputs' heads are vectors of 16 bytes, which TMA can reach.
    pub(super) aligned_inputs: bool,
    pub(super) aligned_outputs: bool,
}

impl BatchFlags {
    /// Whether the products of queries and keys have a factor that only the device knows.
    pub(super) fn scales_scores(&self) -> bool {
        self.has_scales || self.has_query_scales
    }

    /// Whether the host knows where every sequence starts and ends.
    pub(super) fn is_dense(&self) -> bool {
        !(self.varlen_q || self.varlen_k || self.has_key_lengths)
    }
}

impl Sizes {
    /// Refuses a block-sparse mask of another shape than these sizes need.
    pub(super) fn check_block_mask(
        &self,
        layer: &Layer,
        flags: BatchFlags,
        shape: [usize; 4],
    ) -> Result<()> {
        let one_or = |extent: usize, all: usize| if extent == 1 { 1 } else { all };
        let blocks = |extent: usize, tokens: usize, is_known: bool| match is_known {
            true => tokens.div_ceil(MASK_BLOCK),
            false => extent,
        };
        let wanted = [
            one_or(shape[0], self.sequences),
            one_or(shape[1], layer.kv_heads),
            blocks(shape[2], self.queries, !flags.varlen_q),
            blocks(
                shape[3],
                self.keys,
                !flags.varlen_k && !flags.has_key_lengths,
            ),
        ];
        check_shape("the block mask", &shape, &wanted)
    }
}

impl<'a, T: Float, C: Float> Batch<'a, T, C> {
    /// One sequence for each index of the first axis, all of one length.
    pub fn new(
        q: impl Into<TensorView<'a, T, 4>>,
        k: impl Into<TensorView<'a, C, 4>>,
        v: impl Into<TensorView<'a, C, 4>>,
    ) -> Self {
        Self {
            q: q.into(),
            k: k.into(),
            v: v.into(),
            extras: Extras::default(),
        }
    }

    /// For latent attention (MLA): the first [`value_size`](super::Attention::value_size) elements of
    /// each key are also its value, and are read once.
    pub fn latent(q: impl Into<TensorView<'a, T, 4>>, kv: impl Into<TensorView<'a, C, 4>>) -> Self {
        let kv = kv.into();
        let mut batch = Self::new(q, kv, kv);
        batch.extras.is_latent = true;
        batch
    }

    /// Packs the queries and the output, whose first axis is then 1: sequence `s` is tokens
    /// `offsets[s]` up to `offsets[s + 1]`. Tokens outside all sequences are neither read nor
    /// written.
    pub fn query_offsets(mut self, offsets: impl Into<TensorView<'a, u32>>) -> Self {
        self.extras.tables.query_offsets = Some(offsets.into());
        self
    }

    /// Packs the keys and values, as [`Self::query_offsets`] does the queries.
    pub fn key_offsets(mut self, offsets: impl Into<TensorView<'a, u32>>) -> Self {
        self.extras.tables.key_offsets = Some(offsets.into());
        self
    }

    /// Makes the keys and values a cache, of which each sequence has so many tokens. The other
    /// slots are not read.
    pub fn key_lengths(mut self, lengths: impl Into<TensorView<'a, u32>>) -> Self {
        self.extras.tables.key_lengths = Some(lengths.into());
        self
    }

    /// Makes the cache `[pages, tokens of a page, heads, size]`. Row `s` of the table lists the
    /// pages of sequence `s`.
    pub fn pages(mut self, table: impl Into<TensorView<'a, u32, 2>>) -> Self {
        self.extras.tables.pages = Some(table.into());
        self
    }

    /// What the stored keys, and the stored values, of each of their heads are multiplied by.
    pub fn scales(
        mut self,
        keys: impl Into<TensorView<'a, f32>>,
        values: impl Into<TensorView<'a, f32>>,
    ) -> Self {
        self.extras.tables.scales = Some([keys.into(), values.into()]);
        self
    }

    /// What the stored queries are multiplied by: one number for all that share a head of the keys. For
    /// `e4m3` queries, these and the keys' scales must be positive.
    pub fn query_scales(mut self, scales: impl Into<TensorView<'a, f32>>) -> Self {
        self.extras.query_scales = Some(scales.into());
        self
    }

    /// One more score for each head of the queries, which takes its share of every softmax and has
    /// no value.
    pub fn sinks(mut self, scores: impl Into<TensorView<'a, f32>>) -> Self {
        self.extras.sinks = Some(scores.into());
        self
    }

    /// A block-sparse mask: a [`BlockState`](super::BlockState) for each block of [`MASK_BLOCK`] queries
    /// by as many keys, as `[sequences, K/V heads, blocks of queries, blocks of keys]`. Either of the
    /// first two axes may be 1. Where only the device knows a side's lengths, the blocks past the
    /// tensor's end are hidden.
    pub fn block_mask(mut self, states: impl Into<TensorView<'a, u8, 4>>) -> Self {
        self.extras.block_mask = Some(states.into());
        self
    }

    /// The seed of dropout, which is 0 without this. The backward pass needs the forward pass's.
    pub fn seed(mut self, seed: u64) -> Self {
        self.extras.seed = seed;
        self
    }

    /// A tensor of one element, which the kernels add to the [seed](Self::seed). Dropout in a graph
    /// needs it: change the element between replays, or in the graph after the backward pass.
    pub fn device_seed(mut self, seed: impl Into<TensorView<'a, u64>>) -> Self {
        self.extras.device_seed = Some(seed.into());
        self
    }

    pub(super) fn into_any(self) -> AnyBatch<'a> {
        AnyBatch {
            q: self.q.into(),
            k: self.k.into(),
            v: self.v.into(),
            extras: self.extras,
        }
    }
}

impl<'a> AnyBatch<'a> {
    pub(super) fn q_shape(&self) -> [usize; 4] {
        extents(&self.q)
    }

    pub(super) fn out_shape(&self, layer: &Layer) -> [usize; 4] {
        let [batch, tokens, heads, _] = self.q_shape();
        [batch, tokens, heads, layer.head_dims[1]]
    }

    pub(super) fn lse_shape(&self) -> [usize; 3] {
        let [batch, tokens, heads, _] = self.q_shape();
        [batch, heads, tokens]
    }

    /// Refuses dropout that every replay of a graph would repeat.
    pub(super) fn check_seed(&self, layer: &Layer, stream: &Stream) -> Result<()> {
        let has_host_seed = layer.dropout_threshold() > 0 && self.extras.device_seed.is_none();
        let is_frozen = has_host_seed && !self.q.is_empty() && crate::is_for_replay(stream);
        ensure!(
            !is_frozen,
            "attention",
            "a graph would drop the same entries at every replay: give a `device_seed`"
        );
        Ok(())
    }

    /// Its sizes and flags, if its tensors agree with one another and with the layer.
    pub(super) fn check(&self, layer: &Layer) -> Result<(Sizes, BatchFlags)> {
        let Self {
            q,
            k,
            v,
            extras:
                Extras {
                    tables,
                    query_scales,
                    sinks,
                    device_seed,
                    is_latent,
                    block_mask,
                    ..
                },
        } = self;
        let [key_size, value_size] = layer.head_dims;
        let [batch, tokens, ..] = extents(q);
        let [rows, slots, ..] = extents(k);
        check_shape("q", q.shape(), &[batch, tokens, layer.heads, key_size])?;
        check_shape("k", k.shape(), &[rows, slots, layer.kv_heads, key_size])?;
        if *is_latent {
            layer.check_latent()?;
        } else {
            check_shape("v", v.shape(), &[rows, slots, layer.kv_heads, value_size])?;
        }
        query_scales.map_or(Ok(()), |scales| {
            check_shape("the queries' scales", &scales.shape(), &[layer.kv_heads])
        })?;
        sinks.map_or(Ok(()), |sinks| {
            check_shape("the sinks", &sinks.shape(), &[layer.heads])
        })?;
        device_seed.map_or(Ok(()), |seed| check_shape("the seed", &seed.shape(), &[1]))?;
        let (sizes, flags) = tables.check(q, k)?;
        if let Some(states) = block_mask {
            sizes.check_block_mask(layer, flags, states.shape())?;
        }
        let most = 2 * MAX_TOKENS / layer.group().max(2) as usize;
        ensure!(
            tokens <= most,
            "attention",
            "q has {tokens} tokens, and with these heads the limit is {most}"
        );
        let aligned_inputs = is_aligned(q) && is_aligned(k) && is_aligned(v);
        let has_device_seed = device_seed.is_some();
        Ok((
            sizes,
            BatchFlags {
                is_latent: *is_latent,
                has_query_scales: query_scales.is_some(),
                has_sinks: sinks.is_some(),
                has_block_mask: block_mask.is_some(),
                has_device_seed,
                aligned_inputs,
                ..flags
            },
        ))
    }

    /// Gives a launch the batch of the kernels' `Params`.
    pub(super) fn bind(&self, binder: &mut Binder<'a>) -> Result<()> {
        let Extras {
            tables,
            query_scales,
            sinks,
            seed,
            device_seed,
            ..
        } = &self.extras;
        [&self.q, &self.k, &self.v]
            .into_iter()
            .try_for_each(|tensor| tensor.bind(binder))?;
        tables.bind(binder);
        bind_optional(binder, *query_scales);
        bind_optional(binder, *sinks);
        binder.scalar(*seed);
        bind_optional(binder, *device_seed);
        Ok(())
    }
}

impl<'a> Tables<'a> {
    /// Gives a launch the kernels' `Tables`.
    pub(super) fn bind(&self, binder: &mut Binder<'a>) {
        bind_optional(binder, self.query_offsets);
        bind_optional(binder, self.key_offsets);
        bind_optional(binder, self.key_lengths);
        bind_optional(binder, self.pages);
        bind_optional(binder, self.scales.map(|[keys, _]| keys));
        bind_optional(binder, self.scales.map(|[_, values]| values));
    }

    /// The sizes and the flags that they give to these queries and keys.
    pub(super) fn check(&self, q: &Operand, k: &Operand) -> Result<(Sizes, BatchFlags)> {
        let Self {
            query_offsets,
            key_offsets,
            key_lengths,
            pages,
            scales,
        } = *self;
        let [rows, slots, heads, _] = extents(k);
        let [own, stored] = [q, k].map(Operand::ty);
        let is_fp8 = matches!(stored, Type::E4M3 | Type::E5M2);
        ensure!(
            is_fp8 || own == stored,
            "attention",
            "keys for {own} queries are {own}, e4m3 or e5m2, not {stored}"
        );
        let (sequences, queries) = sequences_of("queries", extents(q), query_offsets)?;
        let (key_sequences, keys) = match pages.map(|table| table.shape()) {
            Some([sequences, width]) => {
                ensure!(
                    key_lengths.is_some(),
                    "attention",
                    "a paged cache needs its `key_lengths`"
                );
                let is_possible = (1..=MAX_TOKENS).contains(&slots) && width <= MAX_TOKENS / slots;
                ensure!(
                    is_possible,
                    "attention",
                    "a sequence cannot have {width} pages of {slots} tokens"
                );
                (sequences, width * slots)
            }
            None => sequences_of("keys", [rows, slots, 0, 0], key_offsets)?,
        };
        let is_mixed = key_offsets.is_some() && key_lengths.is_some();
        ensure!(
            !is_mixed,
            "attention",
            "the keys have offsets or lengths, and not both"
        );
        ensure!(
            sequences == key_sequences,
            "attention",
            "there are {sequences} sequences of queries, and {key_sequences} of keys"
        );
        key_lengths.map_or(Ok(()), |lengths| {
            check_shape("the lengths", &lengths.shape(), &[sequences])
        })?;
        scales
            .iter()
            .flatten()
            .try_for_each(|scales| check_shape("the scales", &scales.shape(), &[heads]))?;
        let flags = BatchFlags {
            varlen_q: query_offsets.is_some(),
            varlen_k: key_offsets.is_some(),
            has_key_lengths: key_lengths.is_some(),
            page_size: pages.map(|_| slots as u32),
            has_scales: scales.is_some(),
            fp8_cache: is_fp8.then_some(stored),
            ..BatchFlags::default()
        };
        Ok((
            Sizes {
                sequences,
                queries,
                keys,
            },
            flags,
        ))
    }
}

/// The sequences in a tensor, and their mean length.
fn sequences_of(
    name: &str,
    [batch, tokens, ..]: [usize; 4],
    offsets: Option<TensorView<u32>>,
) -> Result<(usize, usize)> {
    ensure!(
        tokens <= MAX_TOKENS,
        "attention",
        "there are {tokens} {name}, and the limit is {MAX_TOKENS}"
    );
    let Some(offsets) = offsets else {
        return Ok((batch, tokens));
    };
    ensure!(
        batch == 1,
        "attention",
        "packed {name} are [1, tokens, heads, size], and the first axis has {batch}"
    );
    let count = offsets.len();
    ensure!(
        (1..=MAX_TOKENS).contains(&count),
        "attention",
        "{name} have 1 to {MAX_TOKENS} offsets, not {count}"
    );
    Ok((count - 1, tokens.div_ceil((count - 1).max(1))))
}

/// The shape of a tensor of `[batch, tokens, heads, size]`.
pub(super) fn extents(tensor: &Operand) -> [usize; 4] {
    tensor
        .shape()
        .try_into()
        .expect("the typed shells take only tensors of four axes")
}

pub(super) fn check_shape(name: &str, given: &[usize], wanted: &[usize]) -> Result<()> {
    ensure!(
        given == wanted,
        "attention",
        "the shape of {name} is {given:?}, and must be {wanted:?}"
    );
    Ok(())
}

/// Whether its heads are whole, aligned vectors of 16 bytes, in a tensor that TMA can describe.
pub(super) fn is_aligned(tensor: &Operand) -> bool {
    let Operand {
        shape,
        strides,
        address,
        ..
    } = tensor;
    let size = tensor.ty().bytes() as usize;
    let suits = |elements: usize| {
        elements
            .checked_mul(size)
            .is_some_and(|bytes| bytes <= MAX_STRIDE && bytes % 16 == 0)
    };
    let last = shape.len() - 1;
    !tensor.is_empty()
        && address.is_multiple_of(16)
        && strides[last] == 1
        && suits(shape[last])
        && (0..last).all(|axis| shape[axis] == 1 || suits(strides[axis]))
}

/// Whether its heads are also whole vectors of eight elements.
pub(super) fn has_vectors_of_eight(tensor: &Operand) -> bool {
    is_aligned(tensor)
        && tensor
            .shape()
            .last()
            .is_some_and(|size| size.is_multiple_of(8))
}

/// The caller's workspace as bytes.
pub(super) fn workspace_ref(given: TensorViewMut<f32>) -> Result<WorkspaceRef> {
    ensure!(
        given.view().is_dense(),
        "attention",
        "the workspace must be dense, and start on 16 bytes"
    );
    given.into_bytes().map(WorkspaceRef::Bytes)
}

/// Binds an empty tensor in place of one that a run lacks. Through it a kernel reaches no memory.
pub(super) fn bind_absent(binder: &mut Binder, rank: usize) {
    let zeros = &[0; 4][..rank];
    binder.layout_of(0, zeros, zeros);
}

fn bind_optional<'a, T: Element, const R: usize>(
    binder: &mut Binder<'a>,
    tensor: Option<TensorView<'a, T, R>>,
) {
    match tensor {
        Some(tensor) => _ = binder.tensor(tensor),
        None => bind_absent(binder, R),
    }
}
