//! Packing: the kernels read operands in vectors of 16 bytes, so one that is not laid out for that is copied first.

use warploom_runtime::lang::{
    Distribution, Element, In, MAX_EXTENT, Out, block_index, block_size, kernel, overlap_launch, require, set_grid,
};

use super::Matrices;

const TILE: [u32; 2] = [64, 64];
/// The longest stride that TMA takes, in bytes.
const MAX_STRIDE: usize = (1 << 40) - 16;

/// The shape of the copy that an operand needs, if it does: its own, padded to whole vectors and to at least one row.
pub(super) fn copy_shape<T: Element>(operand: Matrices<T>) -> Option<[usize; 3]> {
    let (operand, size) = (operand.distinct(), size_of::<T>());
    let ([batches, rows, columns], [apart, stride, _]) = (operand.shape, operand.strides);
    let rows_suit = rows == 1 || (columns..=MAX_STRIDE / size).contains(&stride);
    let suits = rows > 0
        && columns > 0
        && operand.has_aligned_rows()
        && rows_suit
        && (batches == 1 || apart <= MAX_STRIDE / size);
    (!suits).then(|| [batches, rows.max(1), columns.max(1).next_multiple_of(16 / size)])
}

/// Copies matrices of any strides into larger ones, and fills the rest of those with zeros.
#[kernel]
pub(super) fn gemm_pack<T: Element>(from: In<T, 3>, to: Out<T, 3>) {
    let [batches, rows, columns] = to.shape();
    let (from, to) = (from.with_extent(0, batches), to.with_aligned_rows(16));
    let [down, across] = [rows.div_ceil(TILE[0]).max(1), columns.div_ceil(TILE[1]).max(1)];
    let blocks = batches.cast::<u64>() * down.cast::<u64>() * across.cast::<u64>();
    require(
        blocks <= u64::from(MAX_EXTENT),
        "{} matrices of {} by {} are too many to copy",
        &[&batches, &rows, &columns],
    );
    set_grid([blocks.cast::<u32>()]);
    let distribution = Distribution::coalesced(TILE, block_size(), 16 / size_of::<T>() as u32);
    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    let (batch, origin) =
        (block_index() / across / down, [block_index() / across % down * TILE[0], block_index() % across * TILE[1]]);
    if batch < batches {
        let from = from.transform::<2>(|layout| layout.freeze(0, batch)).window(origin, TILE);
        to.transform::<2>(|layout| layout.freeze(0, batch)).window(origin, TILE).store(&from.load(&distribution));
    }
}
