//! Products of `f32`s on tensor cores. An `f32` is the exact sum of three `bf16`s, its *planes*. Of
//! the nine products of two numbers' planes, six are not below the last bit of the result.
//!
//! Tensor cores truncate their sums. So small products are added before large ones, and no
//! accumulator takes more than one tile of keys.

use warploom_runtime::lang::{
    Accumulator, Distribution, Element, SharedTile, Tile, Val, bf16, sync_warp,
};

pub(in crate::attention) const PLANES: usize = 3;
/// The pairs of planes that are multiplied, from the smallest. The second's plane never rises.
pub(super) const PRODUCTS: [[usize; 2]; 6] = [[0, 2], [1, 1], [0, 1], [2, 0], [1, 0], [0, 0]];

/// The planes of a tile, from the largest.
pub(super) fn split(tile: &Tile<f32>) -> [Tile<bf16>; PLANES] {
    let mut rest = tile.clone();
    [(); PLANES].map(|()| {
        let bits = rest.map(Val::bitcast::<u32>);
        let upper_halves = |pair: &[Val<u32>]| pair[0].permute_bytes(pair[1], 0x7632);
        rest = rest.zip(&bits, |rest, bits| {
            rest - (bits & 0xffff_0000).bitcast::<f32>()
        });
        Tile::from_words(
            tile.distribution(),
            bits.values().chunks(2).map(upper_halves).collect(),
        )
    })
}

/// A warp's `A·B`, for the columns of B in shared memory, which it splits as it loads them. `a` gives
/// the planes of 16 columns of A from one on.
pub(super) fn product<B: Element>(
    rows: u32,
    a: &dyn Fn(u32) -> [Tile<bf16>; PLANES],
    b: &SharedTile<B>,
) -> Tile<f32> {
    let [depth, columns] = b.shape();
    let [small, large] = [(); 2].map(|()| Accumulator::for_warp([rows, columns]));
    let of_b = Distribution::warp_fragment_b([16, columns]);
    for first in (0..depth).step_by(16) {
        let a = a(first);
        let b = split(&b.part([first, 0], [16, columns]).load(&of_b).cast());
        for planes @ [of_a, of_b] in PRODUCTS {
            let sums = if planes == [0, 0] { &large } else { &small };
            sums.mma(&a[of_a], &b[of_b]);
        }
        // The next loads must not be hoisted, for want of registers.
        sync_warp();
    }
    large.get() + small.get()
}
