//! The pass that reduces a thread's rows together.

use std::ops::Range;

use warploom_runtime::lang::{Vars, when};

use super::chunk::Chunk;
use super::geometry::Geometry;
use super::{Item, Monoid, RowGroup, Words};

/// The combination of a *run*: some evenly spaced elements of a line, in their order.
pub(crate) type RunValue<'a> = dyn Fn(&[Item]) -> Words + 'a;

impl RowGroup<'_> {
    /// [`Row::reduce`](super::Row::reduce) of some rows in one pass. It gives their results one after another.
    pub(crate) fn reduce(&self, rows: Range<u32>, monoid: &Monoid, value: &RunValue) -> Words {
        let of_rows = monoid.repeated(rows.len());
        let of_warp = self.reduce_in_warp(rows, monoid, value);
        let threads = self.context.row_threads();
        let Geometry {
            across_rows,
            is_reduction,
            ..
        } = *self.context.geometry;
        // Across rows a warp has few lanes of a row, so each would combine most of the warps' values.
        if across_rows && is_reduction && !self.is_retry {
            let of_warp = Vec::from_iter(of_warp.chunks(monoid.identity.len()).map(Vec::from));
            return threads
                .reduce_warps_each(&of_warp, |a, b| monoid.combine(&a, &b))
                .concat();
        }
        threads.reduce_warps(of_warp, |a, b| of_rows.combine(&a, &b))
    }

    /// Where a row has several warps, has the first thread alone find and set what it has one of.
    pub(crate) fn in_first_thread(&self, finish: &dyn Fn()) {
        if self.context.row_threads().warps() == 1 {
            return finish();
        }
        when(self.thread.eq(0), || {
            finish();
            self.own.flush(&self.are_kept.borrow());
        });
    }

    /// Likewise [`Row::reduce_in_warp`](super::Row::reduce_in_warp).
    pub(super) fn reduce_in_warp(
        &self,
        rows: Range<u32>,
        monoid: &Monoid,
        value: &RunValue,
    ) -> Words {
        let geometry = self.context.geometry;
        let monoid = monoid.repeated(rows.len());
        let of_run = |run: &[Chunk]| {
            let items = |row| Vec::from_iter(run.iter().flat_map(|chunk| chunk.items(row)));
            let own = Vec::from_iter(rows.clone().flat_map(|row| value(&items(row))));
            run[0].present.select_parts(own, monoid.identity.clone())
        };
        let total = Vars::new(monoid.identity.clone());
        self.independent_spans(&|chunks| {
            if chunks.is_empty() {
                return;
            }
            let runs = chunks.chunk_by(|a, b| {
                geometry.has_runs() && (a.present ^ b.present).constant() == Some(false)
            });
            let of_span = monoid.tree(&Vec::from_iter(runs.map(of_run)));
            total.set(monoid.combine(&total.get(), &of_span));
        });
        let warp = self.context.row_threads().warp();
        warp.reduce(total.get(), |a, b| monoid.combine(&a, &b))
    }
}
