//! The GEMV kernel, for an output that is too thin for tensor cores. A block takes a tile of a few
//! dot products, and its threads split K: each loads its elements of A and B straight into
//! registers, and the block reduces their sums at the end.

use warploom_runtime::lang::{
    Dim, Distribution, Element, Factor, Feature, Tile, TileVar, Val, WARP, block_index, device,
    overlap_launch, set_block, set_blocks_per_sm, shared, sync_block, target, thread_index, unroll,
    warp_index,
};

use super::scheduler::Scheduler;
use super::{Product, WorkTile, mul_add};
use crate::gemm::Config;

/// About what DRAM gives while a short kernel runs. More would only hold up that kernel's own loads.
const PREFETCHED_BYTES: u32 = 3 << 20;

#[device]
pub(super) fn run<A: Factor, B: Element>(product: &Product<A, B>, config: Config) {
    let [rows, columns, _] = config.tile;
    let warps = config.warps();
    let width = product.tile_columns(config);
    set_block([warps * WARP]);
    // Left to itself, ptxas saves registers by making the loads wait for one another.
    set_blocks_per_sm(1);
    let scheduler = product.tiles.schedule(config, width);
    let warp_sums = shared::<A::Sum, 2>([rows * columns, warps]);

    prefetch(product, scheduler, config);
    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    for tile in scheduler {
        // A row for each dot product of the tile, and a column for each lane.
        let by_lane = Distribution::new()
            .lanes(Dim::Columns, WARP)
            .registers(Dim::Rows, rows * columns);
        let sums = TileVar::new(&Tile::filled(&by_lane, Val::default()));
        let k_range = product.k_range(tile, config);
        for index in 0..k_range.count {
            sums.set(&accumulate(
                product,
                config,
                tile,
                k_range.first + index,
                sums.get(),
            ));
        }

        let of_warp = sums.get().sum(Dim::Columns);
        warp_sums
            .window((0, warp_index()), of_warp.shape())
            .store(&of_warp);
        sync_block();
        if warp_index() == 0 {
            let piece = Distribution::coalesced([rows, width], WARP, 1);
            let total = |gate: u32| {
                Tile::from_fn(&piece, |[row, column]| {
                    let terms = (0..warps)
                        .map(|warp| warp_sums.load((row * columns + gate * width + column, warp)));
                    terms.reduce(|total, term| total + term).unwrap_or_default()
                })
            };
            let totals = Vec::from_iter((0..product.destination.gates()).map(total));
            product.destination.fetch(tile, tile.origin, &piece)(&totals);
        }
    }
}

/// The first blocks bring their first K block of B into L2, while the kernel before this one ends. That
/// is right even if it writes B, since L2 sees every write.
#[device]
fn prefetch<A: Factor, B: Element>(product: &Product<A, B>, scheduler: Scheduler, config: Config) {
    let [_, columns, block_k] = config.tile;
    let blocks = PREFETCHED_BYTES / (columns * block_k * B::TYPE.bytes());
    if let Some(at_most_one) = scheduler.first_tile_only()
        && target().has(Feature::DependentLaunch)
    {
        for tile in at_most_one {
            if block_index() < blocks {
                for gate in unroll(0..product.destination.gates()) {
                    let window = product.loader.b(
                        tile.batch,
                        product.tiles.b_column(tile.origin[1], gate),
                        product.k_range(tile, config).first,
                        [block_k, product.tile_columns(config)],
                    );
                    window.t().prefetch(thread_index(), config.warps() * WARP);
                }
            }
        }
    }
}

/// The sums, plus the products of this thread's elements of one K block.
fn accumulate<A: Factor, B: Element>(
    product: &Product<A, B>,
    config: Config,
    WorkTile {
        batch,
        origin: [row, column],
        ..
    }: WorkTile,
    k_block: Val<u32>,
    sums: Tile<A::Sum>,
) -> Tile<A::Sum> {
    let [rows, _, block_k] = config.tile;
    let width = product.tile_columns(config);
    let threads = config.warps() * WARP;
    let per_thread = (block_k / threads) as usize;
    let vector = (config.reads().bytes(A::TYPE.bytes()) / A::TYPE.bytes())
        .min(1 << per_thread.trailing_zeros());
    let along_k =
        |count| Distribution::coalesced([1, block_k], threads, vector).registers(Dim::Rows, count);

    let a = product
        .loader
        .a(batch, row, k_block, [rows, block_k])
        .load(&along_k(rows))
        .cast::<A::Sum>();
    let load_b = |gate| {
        let window = product.loader.b(
            batch,
            product.tiles.b_column(column, gate),
            k_block,
            [block_k, width],
        );
        window
            .load(&along_k(width).t())
            .cast::<A::Sum>()
            .values()
            .to_vec()
    };
    let b = Vec::from_iter((0..product.destination.gates()).flat_map(load_b));

    let mut sums_after = sums.values().to_vec();
    for (a_row, row_sums) in a
        .values()
        .chunks(per_thread)
        .zip(sums_after.chunks_mut(b.len() / per_thread))
    {
        for (b_column, sum) in b.chunks(per_thread).zip(row_sums) {
            *sum = a_row
                .iter()
                .zip(b_column)
                .fold(*sum, |sum, (&a, &b)| mul_add(a, b, sum));
        }
    }
    Tile::from_values(sums.distribution(), sums_after)
}
