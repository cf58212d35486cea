//! With act-order the weights' columns are sorted by group, so those of A must be too.

use warploom_runtime::lang::{
    Element, In, Out, Val, block_size, kernel, set_block, shared, sync_block, target, thread_index,
    unroll,
};

use super::quantize::own_row;

const VECTOR: u32 = 8;

/// A block gathers one row of `k` columns. It goes through shared memory if it fits, since the L1 cache
/// takes a cycle for each lane's scattered load.
#[kernel]
pub(super) fn gemm_reorder<T: Element>(
    a: In<T, 3>,
    order: In<u32>,
    sorted: Out<T, 3>,
    #[constant] k: u32,
) {
    let order = order.with_aligned_rows(16);
    let sorted = sorted.with_aligned_rows(16);
    set_block([512]);
    let [batch, row] = own_row(sorted.shape());
    let given = a.transform::<1>(|layout| layout.freeze(0, batch).freeze(0, row));
    let held = (k * T::TYPE.bytes() <= target().shared_bytes()).then(|| shared::<T, 1>([k]));
    let step = block_size() * VECTOR;

    if let Some(held) = &held {
        for first in (thread_index()..Val::from(k)).step_by(step) {
            let columns = (0..VECTOR).map(|index| first + index * block_size());
            let values =
                Vec::from_iter(columns.map(|column| (column, given.load_padded(column, 1))));
            for (column, value) in unroll(values) {
                held.store_clipped(column, &value);
            }
        }
        sync_block();
    }
    let source = held.map_or(given, |held| held.read_only());
    for first in (thread_index() * VECTOR..Val::from(k)).step_by(step) {
        let columns = order.load_padded(first, VECTOR);
        let values = Vec::from_iter(columns.iter().map(|&column| source.load(column)));
        sorted.store_clipped([batch, row, first], &values);
    }
}
