//! The product for images of very few channels, whose patches overlap so much that L2 could not deliver them to a
//! pipeline. Each warp loads its fragments for itself, and the L1 cache serves the overlap.

use warploom_runtime::lang::{
    Accumulator, Distribution, Element, Factor, In, Out, Schedule, Staging, Tiling, Val, WARP, kernel, overlap_launch,
    set_block, set_blocks_per_sm, unroll, warp_index,
};

use super::implicit::Implicit;
use super::output::Output;
use super::shape::Problem;
use crate::gemm::compose::Loader;
use crate::gemm::{Config, Fusion, Input, Piece};

/// The most steps that are unrolled, so that all their loads can be on their way at once.
const MOST_UNROLLED: u32 = 9;
/// The warps on a multiprocessor, for each of which it has the registers.
const WARPS_PER_SM: u32 = 12;

/// The forward pass, with each tile in one group. The warps of a block split its tile's rows.
#[kernel]
pub(super) fn conv_unstaged<T: Factor, I: Input<O>, O: Element>(
    x: In<T, 5>,
    w: In<T, 5>,
    inputs: I::Parameter,
    out: Out<O, 5>,
    #[constant] fusion: &Fusion<T::Sum, I, O>,
    #[constant] implicit: Implicit,
    #[constant] config: Config,
    #[constant] warps: u32,
    #[constant] output: Output,
) {
    let (factors, [height, columns, depth]) = (implicit.factors([x, w]), config.tile);
    let (out, inputs) = output.outlet::<I, O>(&output.declare(&implicit.problem, out), inputs);
    set_block([warps * WARP]);
    set_blocks_per_sm(if height / warps * columns > 2048 { 1 } else { (WARPS_PER_SM / warps).max(1) });
    let tiles =
        Schedule::new(out.shape(), Tiling { tile: [height, columns], cluster: [1; 2], band: 1, persistent: false });
    let piece = Distribution::warp_fragment([16, (128 / size_of::<O>() as u32).min(1 << columns.trailing_zeros())]);
    let (rows, shape @ [_, width]) = (height / warps, piece.shape());
    let staging = Staging::new(warps, (rows / 16).min(2), shape);

    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    for [first, column] in tiles {
        let (acc, row) =
            (Accumulator::zeros(&Distribution::warp_fragment([rows, columns])), first + warp_index() * rows);
        let Problem { groups, y, .. } = implicit.problem;
        let (group, within) = if groups > 1 { (column / y.channels, column % y.channels) } else { (0.into(), column) };
        // A thread has a quarter of each row's step, in one vector.
        let [of_a, of_b] = [rows, columns].map(|count| Distribution::warp_operand([count, depth], depth / 4));
        let multiply = |step: Val<u32>| {
            let a = factors.a(group, row, step, [rows, depth]).load(&of_a);
            acc.mma(&a, &factors.b(group, within, step, [depth, columns]).load(&of_b.t()));
        };
        let steps = factors.steps(0.into(), depth);
        match steps.constant() {
            Some(steps @ ..=MOST_UNROLLED) => (0..steps).map(Val::from).for_each(multiply),
            _ => {
                for step in 0..steps {
                    multiply(step);
                }
            }
        }

        let origins =
            (0..rows).step_by(16).flat_map(|down| (0..columns / width).map(move |index| [down, index * width]));
        for origin @ [down, across] in unroll(origins) {
            let place = Piece::of(out.clone(), 0.into(), [row + down, column + across], &piece);
            let result = fusion.apply(&[acc.get().piece(origin, shape)], I::fetch(&inputs, &place));
            staging.store(&place.window(&out), &result.broadcast(&piece));
        }
    }
}
