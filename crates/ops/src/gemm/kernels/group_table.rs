//! The kernel that turns the sizes of a grouped GEMM's groups into a table of its tiles.

use std::ops::Add;

use warploom_runtime::lang::{
    Block, In, Out, Val, Var, Vars, Vector, block_index, device_assert, kernel, overlap_launch,
    set_block, set_grid, shared, sync_block, thread_index, unroll,
};

use crate::gemm::Config;

const THREADS: u32 = 256;

/// The table has a row for each cluster tile's worth of rows in each group, however the rows are
/// split among the groups.
pub(in crate::gemm) fn group_table_shape(m: usize, groups: usize, config: Config) -> [usize; 2] {
    [m / config.cluster_rows() as usize + groups.min(m), 4]
}

/// Writes the table that [`Tiles::grouped`](crate::gemm::compose::Tiles::grouped) takes, for
/// cluster tiles of this `height`. Every block scans all the groups, and each of its threads then
/// searches for the one that its row of the table is in.
#[kernel]
pub(super) fn gemm_groups(sizes: In<u32>, m: Val<u32>, height: Val<u32>, table: Out<u32, 2>) {
    set_block([THREADS]);
    set_grid([table.shape()[0].div_ceil(THREADS)]);
    let table = table.with_extent(1, 4).with_aligned_rows(16);
    let height = height.max(1);
    let entry = block_index() * THREADS + thread_index();
    let [first_entries, first_rows, end_rows] = [(); 3].map(|()| shared::<u32, 1>([THREADS]));
    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };

    let [rows_so_far, entries_so_far] = [(); 2].map(|()| Var::new(0u32));
    let found = Vars::new([Val::from(0u32); 3]);
    for first in (0..sizes.len()).step_by(THREADS) {
        let size = sizes.load_padded(first + thread_index(), 1)[0];
        let rows = Block::whole().scan(size.cast::<u64>(), 0.into(), Add::add);
        let [start, end, all] = [rows.exclusive, rows.inclusive, rows.total].map(|sum| {
            (sum + rows_so_far.get().cast::<u64>())
                .min(m.cast::<u64>())
                .cast::<u32>()
        });
        device_assert!(
            end - start == size,
            "the sizes of the groups add to more than the rows"
        );
        let entries = Block::whole().scan((end - start).div_ceil(height), 0.into(), Add::add);
        first_entries[thread_index()] = entries_so_far + entries.exclusive;
        first_rows[thread_index()] = start;
        end_rows[thread_index()] = end;
        sync_block();
        if entry - entries_so_far < entries.total {
            let group = Var::new(0);
            for step in unroll((0..THREADS.ilog2()).rev().map(|bit| 1u32 << bit)) {
                group += (first_entries[group + step] <= entry).select(step, 0);
            }
            let group = group.get();
            let row = first_rows[group] + (entry - first_entries[group]) * height;
            found.set([first + group, row, end_rows[group]]);
        }
        sync_block();
        rows_so_far = all;
        entries_so_far += entries.total;
    }
    if entry < table.shape()[0] {
        let [group, first_row, end_row] = found.get();
        table.store_vector(
            (entry, 0),
            Vector::new([group, first_row, end_row, entries_so_far.get()]),
        );
    }
}
