//! Tiles of a K/V cache that may be paged, for threads that look up a page for each row.

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{
    AnyView, Element, In, Val, Window, block_size, device, device_assert, thread_index,
};

use super::mask::SequenceMask;
use super::sequences::{Sequences, TokenRange};
use super::work_tile::WorkTile;
use crate::attention::layer::Layer;

/// One K/V head of one sequence.
#[derive(Clone, Copy)]
pub(super) struct KvHead<'a> {
    pub(super) sequences: &'a Sequences<'a>,
    /// Up to the last that a query sees.
    pub(super) keys: TokenRange,
    /// The first that a query sees, if tiles may start in an earlier page. That is not looked up.
    pub(super) start: Option<Val<u32>>,
    pub(super) head: Val<u32>,
}

impl<'a> KvHead<'a> {
    pub(super) fn new(sequences: &'a Sequences<'a>, layer: &Layer, work: &WorkTile) -> Self {
        let has_fixed_tiles = layer.has_fixed_tiles(sequences.flags) || layer.input == Type::E4M3;
        let own = Self::from_first_key(sequences, layer, work);
        Self {
            start: own.start.filter(|_| has_fixed_tiles),
            ..own
        }
    }

    /// For tiles that may start anywhere.
    pub(super) fn from_first_key(
        sequences: &'a Sequences<'a>,
        layer: &Layer,
        work: &WorkTile,
    ) -> Self {
        let may_be_freed = sequences.flags.page_size.is_some() && layer.skips_first_keys();
        Self {
            sequences,
            keys: work.sequence.visible_keys(layer),
            start: may_be_freed.then(|| SequenceMask::new(layer, work.sequence).first_key()),
            head: work.kv_head,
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
}
