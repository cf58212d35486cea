//! The GEMM of [packed weights](crate::quantized), on any target: `outᵀ = W · xᵀ`.
//!
//! The weights are the matrix instruction's A, since `wgmma` takes only that from registers, and its
//! columns come in eights, which suits a few tokens. Each stage has a tile of `x`, and the codes and the
//! records of the block's panels. A thread loads its own codes, decodes them, and multiplies. No
//! weight is decoded twice in a block: the warps divide its panels, and with few tokens also the depth
//! of each stage, and then add up their sums.

use warploom_runtime::lang::{
    Accumulator, Feature, Filling, Half, In, Order, Val, device, e4m3, hoist_invariants,
    overlap_launch, shared, sync_block, target, unroll, wave_index,
};

use super::packed_factors::{Factors, Halves, Narrow, Step};
use super::{Destination, Tiles, WorkTile};
use crate::block::{Batched, KRange, MmaBlock, MmaGrid, PingPong};
use crate::gemm::Config;
use crate::quantized::{Activations, Decoder, PANEL_ROWS, Packed, Span, StripShape, WeightStrip};

/// The floats between the rows of partial sums, which spread them over the banks.
pub(in crate::gemm) const SUM_PADDING: u32 = 8;

/// `factors` has `x`, and as its B the transpose of the packed bytes.
///
/// # Safety
/// The kernel must not touch global memory before this.
pub(in crate::gemm) unsafe fn run<T: Half>(
    format: &Packed,
    factors: &Batched<T, u8>,
    tiles: &Tiles,
    destination: &Destination<f32>,
    config: Config,
) {
    let (panels, batches) = (&format.panels(target()), factors.a.shape()[0]);
    let weights = (format, &factors.b);
    // SAFETY: the caller's promise.
    unsafe {
        match format.activations() {
            Some(Activations::Fp8) => multiply(
                weights,
                &Narrow::<e4m3>::declare(batches, panels),
                tiles,
                destination,
                config,
            ),
            Some(Activations::Int8) => multiply(
                weights,
                &Narrow::<i8>::declare(batches, panels),
                tiles,
                destination,
                config,
            ),
            _ => multiply(
                weights,
                &Halves(factors.a.clone()),
                tiles,
                destination,
                config,
            ),
        }
    }
}

/// # Safety
/// As for [`run`].
#[device]
unsafe fn multiply<F: Factors>(
    (format, packed): (&Packed, &In<u8, 3>),
    factors: &F,
    tiles: &Tiles,
    destination: &Destination<f32>,
    config: Config,
) {
    let [tokens, rows, depth] = config.tile;
    let (grid, gates) = (config.mma_grid(), destination.gates());
    let panels = format.panels(target());
    let columns = rows / gates;
    let [panel_count, panel_bytes] = format.packed_shape(target()).map(|count| count as u32);
    let packed = packed.transform::<3>(|layout| layout.permute([0, 2, 1]));
    let packed = packed
        .with_extent(1, panel_count)
        .with_extent(2, panel_bytes);

    // The addresses of two panels would not fit beside so many sums.
    if tokens < 128 || rows < 256 {
        hoist_invariants();
    }
    let by_tma = config.specialized().is_some();
    let block = if by_tma {
        MmaBlock::specialized(grid, 1)
    } else {
        MmaBlock::new(grid)
    };
    let ring = block.ring(config.stages);
    if by_tma && (tokens <= 64 || grid.warps() > 8 && tokens <= 128) {
        // Such a stage has many copies, and the consumers have registers to spare.
        block.pipeline().set_producer_registers(64);
    }
    let scheduler = tiles.schedule(config, columns);
    let x = ring.tile::<F::X>([tokens, depth], Order::RowMajor);
    let strip = StripShape {
        rows: columns,
        depth,
        by_tma,
    };
    let strips = Vec::from_iter((0..gates).map(|_| WeightStrip::new(ring, panels, strip)));
    if grid.is_asynchronous() {
        destination.reserve_staging(&block, [rows, tokens]);
    }

    // With one unit in a stage, or a wait for each group, the warpgroups might all decode at once and
    // leave the tensor cores idle.
    let ping_pong = if depth == panels.unit() || size_of::<F::X>() == 1 {
        block.ping_pong()
    } else {
        PingPong::NONE
    };

    let [holders, slices] = grid.counts();
    let [holder, slice] = grid.index();
    let slice_depth = depth / slices;
    let height = columns / holders;

    let matrix_of = |tile: WorkTile| packed.transform::<2>(|layout| layout.freeze(0, tile.batch));
    let panel_of = |tile: WorkTile, gate| tiles.b_column(tile.origin[1], gate) / PANEL_ROWS;
    let k_range_of = |tile: WorkTile| {
        KRange::first(panels.k.div_ceil(depth).into()).slice(tile.slice, tiles.slices)
    };

    // The weights of the first stages come into L2 while the kernel before this one ends. That is
    // right even if it writes them, since L2 sees every write.
    if let Some(at_most_one) = scheduler.first_tile_only()
        && target().has(Feature::DependentLaunch)
    {
        for tile in at_most_one {
            if tile.origin[0] == 0 {
                for (gate, strip) in unroll((0..).zip(&strips)) {
                    let origin = [panel_of(tile, gate), k_range_of(tile).first * depth];
                    strip.prefetch(&matrix_of(tile), origin, config.stages.div_ceil(2));
                }
            }
        }
    }

    block.run(|| {
        // SAFETY: the caller's promise.
        unsafe { overlap_launch() };
        for tile in scheduler {
            let [token, column] = tile.origin;
            let (matrix, k_range) = (matrix_of(tile), k_range_of(tile));
            let first_panel = |gate| panel_of(tile, gate);

            let activations = factors
                .x()
                .transform::<2>(|layout| layout.freeze(0, tile.batch));
            let load = |step: Val<u32>, stage: &Filling| {
                let k_block = k_range.first + step;
                stage.copy(
                    &activations.window((token, k_block * depth), [tokens, depth]),
                    &x,
                );
                for (gate, strip) in unroll((0..).zip(&strips)) {
                    strip.copy(stage, &matrix, first_panel(gate), k_block * depth);
                }
            };
            let mainloop = block.mainloop(ring, k_range.count, &load);

            block.consume(|| {
                let mut decoders = Vec::new();
                for (gate, strip) in unroll((0..).zip(&strips)) {
                    for panel in unroll(own_panels(grid, holder * height, height)) {
                        decoders.push(Decoder::new(
                            format,
                            strip,
                            &matrix,
                            first_panel(gate),
                            panel,
                        ));
                    }
                }
                let acc = Accumulator::zeros(&grid.fragment([gates * height, tokens]));
                for (step, stage) in mainloop {
                    let span = Span {
                        stage_start: (k_range.first + step) * depth,
                        first: slice * slice_depth,
                        depth: slice_depth,
                    };
                    let step = Step {
                        grid,
                        ping_pong,
                        panels,
                        decoders: &decoders,
                        stage,
                        span,
                        x: stage.tile(&x),
                    };
                    factors.multiply(&acc, &step);
                }

                add_slices(&acc, &block);
                if slice == 0 {
                    factors.finish(&acc, tile.batch, token);
                    let origin = [column + holder * height, token];
                    destination.prefetch(tile, origin, &acc, 0).store();
                }
            });
        }
    });
}

/// This warp's panels of a strip, where its accumulator has so many rows from the `first`. The four
/// warps of a warpgroup take them in turn.
fn own_panels(grid: MmaGrid, first: Val<u32>, rows: u32) -> Vec<Val<u32>> {
    let warps = grid.warps_per_accumulator();
    let panels = (0..rows / PANEL_ROWS).step_by(warps as usize);
    panels
        .map(|panel| first / PANEL_ROWS + wave_index() % warps + panel)
        .collect()
}

/// Adds the sums of the warps that divide a stage's depth to those of the first of them, in order.
#[device]
fn add_slices(acc: &Accumulator, block: &MmaBlock) {
    let grid = block.grid();
    let [holders, slices] = grid.counts();
    let [holder, slice] = grid.index();
    let shape @ [rows, columns] = acc.distribution().shape();
    if slices > 1 {
        let partial = shared::<f32, 2>([(slices - 1) * holders * rows, columns + SUM_PADDING]);
        let of_slice =
            |slice: Val<u32>| partial.window((((slice - 1) * holders + holder) * rows, 0), shape);
        if block.is_specialized() {
            // Those of its last tile may still be read.
            sync_block();
        }
        if slice > 0 {
            of_slice(slice).store(&acc.get());
        }
        sync_block();
        if slice == 0 {
            let add = |sum, slice: u32| sum + of_slice(slice.into()).load(acc.distribution());
            acc.set(&(1..slices).fold(acc.get(), add));
        }
    }
}
