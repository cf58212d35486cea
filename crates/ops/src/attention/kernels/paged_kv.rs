//! Tiles of a K/V cache that may be paged. `cp.async` looks up a page for each row, and TMA copies
//! a box for each page.

use warploom_runtime::lang::{
    AnyView, Element, In, Ring, Val, Window, block_size, device, device_assert, thread_index,
};

use super::mask::SequenceMask;
use super::pipeline::HeadTiles;
use super::sequences::{Sequence, Sequences, TokenRange, bounded};
use crate::attention::batch::BatchFlags;
use crate::attention::problem::Layer;

/// The most rows of a K/V tile that never cross from one page into the next.
pub(in crate::attention) fn tma_box_rows(page_size: u32, block_n: u32) -> u32 {
    (1..=block_n)
        .rev()
        .find(|&rows| page_size.is_multiple_of(rows) && block_n.is_multiple_of(rows))
        .unwrap_or(1)
}

/// The producers that share a K/V tile's pages. One thread cannot issue the copies of small ones as
/// fast as they are used.
pub(in crate::attention) fn producers(flags: BatchFlags, block_n: u32) -> u32 {
    let boxes = flags
        .page_size
        .map_or(1, |page_size| block_n / tma_box_rows(page_size, block_n));
    1 << boxes.trailing_zeros().min(2)
}

/// One K/V head of one sequence.
#[derive(Clone, Copy)]
pub(super) struct KvHead<'a> {
    sequences: &'a Sequences<'a>,
    /// Up to the last that a query sees.
    keys: TokenRange,
    /// The first that a query sees, if tiles may start in an earlier page. That is not looked up.
    start: Option<Val<u32>>,
    head: Val<u32>,
}

impl<'a> KvHead<'a> {
    pub(super) fn new(
        sequences: &'a Sequences<'a>,
        layer: &Layer,
        sequence: Sequence,
        head: Val<u32>,
    ) -> Self {
        let is_paged = sequences.flags.page_size.is_some();
        let starts_early = is_paged && layer.is_batch_invariant && layer.skips_first_keys();
        Self {
            sequences,
            keys: sequence.visible_keys(layer),
            start: starts_early.then(|| SequenceMask::new(layer, sequence).first_key()),
            head,
        }
    }

    /// The tile from its `first` key, for threads to load.
    pub(super) fn tile<C: Element>(
        &self,
        cache: &In<C, 4>,
        first: Val<u32>,
        shape: [u32; 2],
    ) -> Window<C> {
        let matrix: In<C, 2> = self.matrix(cache.clone().into()).typed();
        let Some(start) = self.start else {
            return self.keys.window(&matrix, first, shape);
        };
        let start = start.min(self.keys.len);
        matrix
            .slice(0, start, self.keys.len - start)
            .window((first - start, 0), shape)
    }

    /// Its keys or its values as `[tokens, head_dim]`.
    fn matrix(&self, cache: AnyView) -> AnyView {
        if self.sequences.flags.page_size.is_none() {
            return self.keys.head_matrix(cache, self.head);
        }
        let pages = self.sequences.tables.pages.row(self.keys.batch);
        cache.transform(|layout| layout.freeze(2, self.head).lookup(0, &pages).merge(0..2))
    }

    /// Has the block check that the pages of the keys from `start` up to `end` are among the
    /// cache's. That also brings their entries of the page table into the L1 cache, so that no copy
    /// in the mainloop waits for one.
    #[device]
    pub(super) fn check_pages(&self, start: Val<u32>, end: Val<u32>, cache_pages: Val<u32>) {
        let Some(page_size) = self.sequences.flags.page_size else {
            return;
        };
        let table = &self.sequences.tables.pages;
        let first_entry =
            self.start.map_or(start, |seen| seen.max(start)) / page_size + thread_index();
        for entry in (first_entry..end.min(self.keys.len).div_ceil(page_size)).step_by(block_size())
        {
            device_assert!(
                table[[self.keys.batch, entry]] < cache_pages,
                "a page is within the cache"
            );
        }
    }

    /// Has the [`producers`] fill a ring's next stage by TMA, with the tile from its `first`
    /// key.
    #[device]
    pub(super) fn load_by_tma<T: Element>(
        &self,
        cache: &In<T, 4>,
        first: Val<u32>,
        ring: &Ring,
        to: HeadTiles<T>,
    ) {
        let [block_n, columns] = to.shape;
        let page_size = self.sequences.flags.page_size;
        let box_rows = page_size.map_or(block_n, |page_size| tma_box_rows(page_size, block_n));
        let box_shape = [box_rows, columns];
        let producer = ring.producer_index();
        let box_count = block_n / box_rows / ring.producers();
        let own_row = producer * (box_count * box_rows);
        let destination =
            |index: Val<u32>| to.staged.part((own_row + index * box_rows, 0), box_shape);
        let first = first + own_row;
        let is_whole = first + box_count * box_rows <= self.keys.len;
        if page_size.is_some() && is_whole && self.start.map_or(true.into(), |start| first >= start)
        {
            let boxes = self.whole_boxes(cache, first, box_count, box_shape);
            ring.produce(|stage| {
                (0u32..)
                    .zip(&boxes)
                    .for_each(|(index, source)| stage.copy(source, &destination(index.into())))
            });
        } else {
            let source =
                |index: Val<u32>| self.clipped_box(cache, first + index * box_rows, box_shape);
            ring.produce(|stage| {
                stage.repeat(box_count, |stage, index| {
                    stage.copy(&source(index), &destination(index))
                })
            });
        }
    }

    /// So many boxes that lie wholly within the sequence. They take far fewer instructions than
    /// clipped ones, and their pages are looked up together.
    fn whole_boxes<T: Element>(
        &self,
        cache: &In<T, 4>,
        first: Val<u32>,
        count: u32,
        shape: [u32; 2],
    ) -> Vec<Window<T>> {
        let page_size = self.sequences.flags.page_size.unwrap_or(1);
        let table = &self.sequences.tables.pages;
        let tokens = Vec::from_iter((0..count).map(|index| bounded(first) + index * shape[0]));
        let pages = Vec::from_iter(
            tokens
                .iter()
                .map(|&token| table.load([self.keys.batch, token / page_size])),
        );
        let highest = pages
            .iter()
            .fold(Val::from(0), |highest, &page| highest.max(page));
        device_assert!(highest.lt(cache.shape()[0]), "a page is within the cache");

        let mut boxes = Vec::new();
        for (page, token) in pages.into_iter().zip(tokens) {
            let row = if page_size == shape[0] {
                0.into()
            } else {
                token % page_size
            };
            let matrix = TokenRange {
                batch: page,
                ..self.keys
            }
            .head_matrix(cache.clone().into(), self.head);
            let matrix: In<T, 2> = matrix.typed();
            boxes.push(matrix.window((row, 0), shape));
        }
        boxes
    }

    /// A box that ends with the sequence, so that TMA gives zeros for the rest. One wholly past the
    /// end looks up no page.
    fn clipped_box<T: Element>(
        &self,
        cache: &In<T, 4>,
        first: Val<u32>,
        shape: [u32; 2],
    ) -> Window<T> {
        let Self {
            sequences,
            keys,
            start,
            head,
        } = *self;
        let Some(page_size) = sequences.flags.page_size else {
            return keys.tile(cache, head, first, shape);
        };
        let is_used =
            first.lt(keys.len) & start.map_or(true.into(), |start| start.lt(first + shape[0]));
        let page = sequences
            .tables
            .pages
            .load_where([keys.batch, first / page_size], is_used);
        device_assert!(
            !is_used | page.lt(cache.shape()[0]),
            "a page is within the cache"
        );
        let rest = TokenRange {
            batch: page,
            start: first % page_size,
            len: bounded(is_used.select(keys.len - first, 0)),
        };
        rest.tile(cache, head, 0.into(), shape)
    }
}
