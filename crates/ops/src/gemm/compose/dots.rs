//! The kernel for an output that is too thin for tensor cores. A block takes a tile of a few dot products, and its threads
//! share K: each loads its places of A and B straight into registers, and their sums meet at the end.

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{
    Dim, Distribution, Element, Factor, Tile, TileVar, Val, WARP, device, overlap_launch, set_block, set_blocks_per_sm,
    shared, sync_block, warp_index,
};

use super::{Product, Work};
use crate::gemm::Config;

#[device]
pub(super) fn run<A: Factor, B: Element>(product: &Product<A, B>, config: Config) {
    let ([rows, columns, depth], warps, gates) = (config.tile, config.warps(), product.destination.gates());
    let width = columns / gates;
    set_block([warps * WARP]);
    // Left to itself, ptxas saves registers by making the loads wait for one another.
    set_blocks_per_sm(1);
    let tiles = product.deal(config);
    let of_warps = shared::<A::Sum, 2>([rows * columns, warps]);

    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    for work in tiles {
        // A row for each sum of the tile, and a column for each lane.
        let spread = Distribution::new().lanes(Dim::Columns, WARP).registers(Dim::Rows, rows * columns);
        let (sums, (first, steps)) = (TileVar::new(&Tile::filled(&spread, Val::default())), product.steps(work, depth));
        for step in 0..steps {
            sums.set(&multiplied(product, config, work, first + step, sums.get()));
        }

        let of_warp = sums.get().sum(Dim::Columns);
        of_warps.window((0, warp_index()), of_warp.shape()).store(&of_warp);
        sync_block();
        if warp_index() == 0 {
            let piece = Distribution::coalesced([rows, width], WARP, 1);
            let total = |gate: u32| {
                Tile::from_fn(&piece, |[row, column]| {
                    let terms = (0..warps).map(|warp| of_warps.load((row * columns + gate * width + column, warp)));
                    terms.reduce(|total, term| total + term).unwrap_or_default()
                })
            };
            product.destination.finish(work, &Vec::from_iter((0..gates).map(total)));
        }
    }
}

/// The sums, with the products of this thread's places in one step.
fn multiplied<A: Factor, B: Element>(
    Product { loader, tiles, destination, .. }: &Product<A, B>,
    config: Config,
    Work { batch, origin: [row, column], .. }: Work,
    step: Val<u32>,
    sums: Tile<A::Sum>,
) -> Tile<A::Sum> {
    let ([rows, columns, depth], threads) = (config.tile, config.warps() * WARP);
    let (width, each) = (columns / destination.gates(), (depth / threads) as usize);
    let vector = (config.reads.bytes(A::TYPE.bytes()) / A::TYPE.bytes()).min(1 << each.trailing_zeros());
    let lines = |count| Distribution::coalesced([1, depth], threads, vector).registers(Dim::Rows, count);
    let a = loader.a(batch, row, step, [rows, depth]).load(&lines(rows)).cast::<A::Sum>();
    let strip = |gate| loader.b(batch, tiles.column(column, gate), step, [depth, width]).load(&lines(width).t());
    let b = Vec::from_iter((0..destination.gates()).flat_map(|gate| strip(gate).cast::<A::Sum>().values().to_vec()));

    let pairs = a.values().chunks(each).flat_map(|row| b.chunks(each).map(move |column| row.iter().zip(column)));
    let sums_after = pairs.zip(sums.values()).map(|(terms, &sum)| terms.fold(sum, |sum, (&a, &b)| mul_add(a, b, sum)));
    Tile::from_values(sums.distribution(), sums_after.collect())
}

fn mul_add<S: Element>(a: Val<S>, b: Val<S>, sum: Val<S>) -> Val<S> {
    match S::TYPE {
        Type::F32 => a.cast::<f32>().mul_add(b.cast::<f32>(), sum.cast::<f32>()).cast(),
        Type::F64 => a.cast::<f64>().mul_add(b.cast::<f64>(), sum.cast::<f64>()).cast(),
        _ => a * b + sum,
    }
}
