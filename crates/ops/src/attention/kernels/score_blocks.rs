//! Indices for the kernels whose grid is a tensor of `[sequences, heads, blocks of queries, blocks of
//! keys]`.

use warploom_runtime::lang::{MAX_EXTENT, Val, require};

/// The count of a tensor's elements along some axes, which must suit a grid.
pub(super) fn count_of(extents: &[Val<u32>]) -> Val<u32> {
    let limit = u64::from(MAX_EXTENT / 2);
    let times = |count: Val<u64>, extent: &Val<u32>| count.min(limit + 1) * extent.cast::<u64>();
    let count = extents.iter().fold(1.into(), times);
    require(
        count.le(limit),
        "the scores have more than {} blocks",
        &[&limit],
    );
    count.min(limit).cast()
}

/// The coordinates of the element at a row-major index.
pub(super) fn unravel<const R: usize>(
    mut index: Val<u32>,
    extents: [Val<u32>; R],
) -> [Val<u32>; R] {
    let mut at = [index; R];
    for axis in (1..R).rev() {
        at[axis] = index % extents[axis].max(1);
        index = index / extents[axis].max(1);
    }
    at[0] = index;
    at
}

/// The range of so many that one index of an axis stands for: all of them if the axis is broadcast.
pub(super) fn covered(index: Val<u32>, extent: Val<u32>, all: Val<u32>) -> [Val<u32>; 2] {
    let each = all / extent.max(1);
    [index * each, (index + 1) * each]
}
