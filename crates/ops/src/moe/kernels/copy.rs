//! From tokens to their sorted rows, and back.

use warploom_runtime::lang::{
    Access, Distribution, Element, Half, In, Out, Tile, TileVar, Val, View, block_index, kernel,
    overlap_launch, set_block, set_grid, unroll,
};

const THREADS: u32 = 128;
/// The columns that a thread moves of one row.
const VECTOR: u32 = 8;

/// Sets a grid with a block for some columns of each token, and gives this one's token, first
/// column and distribution.
pub(super) fn stretch(
    [tokens, width]: [Val<u32>; 2],
    threads: u32,
) -> (Val<u32>, Val<u32>, Distribution) {
    set_block([threads]);
    let columns = threads * VECTOR;
    let across = width.div_ceil(columns).max(1);
    set_grid([tokens * across]);
    (
        block_index() / across,
        block_index() % across * columns,
        Distribution::coalesced([1, columns], threads, VECTOR),
    )
}

pub(super) fn declare<T: Element, A: Access>(view: View<T, 2, A>, aligned: bool) -> View<T, 2, A> {
    if aligned {
        view.with_aligned_rows(16)
    } else {
        view
    }
}

/// Copies each token to the rows of its slots.
#[kernel]
pub(in crate::moe) fn moe_gather<T: Half>(
    x: In<T, 2>,
    rows: In<u32, 2>,
    sorted: Out<T, 2>,
    #[constant] slots: u32,
    #[constant] aligned: bool,
) {
    let (x, sorted) = (declare(x, aligned), declare(sorted, aligned));
    let (token, column, distribution) = stretch(x.shape(), THREADS);
    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    let values = x
        .window((token, column), distribution.shape())
        .load(&distribution);
    for row in unroll(rows.load_padded((token, 0), slots)) {
        sorted
            .window((row, column), distribution.shape())
            .store(&values);
    }
}

/// Adds the weighted rows of each token's slots, in the order of its choices.
#[kernel]
pub(in crate::moe) fn moe_combine<T: Half>(
    sorted: In<T, 2>,
    rows: In<u32, 2>,
    weights: In<f32, 2>,
    out: Out<T, 2>,
    #[constant] slots: u32,
    #[constant] aligned: bool,
) {
    let (sorted, out) = (declare(sorted, aligned), declare(out, aligned));
    let (token, column, distribution) = stretch(out.shape(), THREADS);
    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    let weights = weights.load_padded((token, 0), slots);
    let sum = TileVar::new(&Tile::filled(&distribution, 0.0f32));
    for (row, weight) in unroll(rows.load_padded((token, 0), slots).into_iter().zip(weights)) {
        let values = sorted
            .window((row, column), distribution.shape())
            .load(&distribution);
        sum.set(&sum.get().zip(&values, |sum, value| {
            value.cast::<f32>().mul_add(weight, sum)
        }));
    }
    out.window((token, column), distribution.shape())
        .store(&sum.get().cast());
}
