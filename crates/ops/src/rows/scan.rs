//! The pass that scans a thread's rows together.

use std::ops::Range;

use warploom_runtime::lang::Vars;

use super::chunk::Chunk;
use super::{Item, Monoid, RowGroup, Word, Words};

/// It is given an element, what comes before it, and its own value.
type ScanVisitor<'a> = dyn Fn(Item, &[Word], &[Word]) + 'a;

impl RowGroup<'_> {
    /// [`Row::scan`](super::Row::scan) of some rows in one pass, from their `starts`.
    pub(crate) fn scan(
        &self,
        rows: Range<u32>,
        starts: Words,
        monoid: &Monoid,
        value: &dyn Fn(Item) -> Words,
        visit: &ScanVisitor,
    ) {
        let of_rows = monoid.repeated(rows.len());
        let carried = Vars::new(starts);
        let threads = self.context.row_threads();
        let combine = |a: Words, b: Words| of_rows.combine(&a, &b);
        let identity = || of_rows.identity.clone();
        let of_chunk = |chunk: &Chunk| {
            let of_row = |row| monoid.tree(&Vec::from_iter(self.in_order(chunk, row).map(value)));
            let own = Vec::from_iter(rows.clone().flat_map(of_row));
            chunk.present.select_parts(own, identity())
        };
        let of_chunks =
            |chunks: &[Chunk]| of_rows.tree(&Vec::from_iter(chunks.iter().map(of_chunk)));
        // It visits some consecutive chunks of a thread.
        let visit_from = |starts: Words, chunks: &[Chunk]| {
            for (row, start) in rows.clone().zip(starts.chunks(monoid.identity.len())) {
                let items = chunks.iter().flat_map(|chunk| self.in_order(chunk, row));
                items.fold(start.to_vec(), |before, item| {
                    let own = value(item);
                    visit(item, &before, &own);
                    monoid.combine(&before, &own)
                });
            }
        };
        self.spans(&|chunks| {
            if chunks.is_empty() {
                return;
            }
            let mut before = carried.get();
            if self.context.geometry.is_blocked {
                let all = threads.scan(of_chunks(chunks), identity(), combine);
                self.context.end_exchanges();
                carried.set(combine(before.clone(), all.total));
                return visit_from(combine(before, all.exclusive), chunks);
            }
            // A warp's chunks are consecutive, so the warps meet only once.
            if threads.warps() > 1 {
                let of_warp = threads.warp().reduce(of_chunks(chunks), combine);
                let warps = threads.scan_warps(of_warp, identity(), combine);
                self.context.end_exchanges();
                carried.set(combine(before.clone(), warps.total));
                before = combine(before, warps.exclusive);
            }
            for chunk in chunks.chunks(1) {
                let lanes = threads.warp().scan(of_chunks(chunk), identity(), combine);
                visit_from(combine(before.clone(), lanes.exclusive), chunk);
                before = combine(before, lanes.total);
            }
            if threads.warps() == 1 {
                carried.set(before);
            }
        });
    }

    /// The elements of one of a chunk's rows, as an ordered pass meets them.
    fn in_order<'c>(&self, chunk: &'c Chunk, row: u32) -> impl Iterator<Item = Item<'c>> {
        let mut items = Vec::from_iter(chunk.items(row));
        if self.context.geometry.is_reversed {
            items.reverse();
        }
        items.into_iter()
    }
}
