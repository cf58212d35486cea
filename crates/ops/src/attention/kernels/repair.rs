//! The repair launch. Keys that no query of their sequence sees may hold anything, and a P of zero
//! does not hide a NaN.
//!
//! The kernels do not load such keys where the mask says which they are: the first K/V tile starts
//! at the window, and the last ends with it. Where a closure hides them, or a tile cannot start at
//! any key, a second launch follows. It is the portable kernel with its smallest tile. A block
//! exits at once if the first launch's results are finite, and else works them out again with zeros
//! for those keys.

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{
    Block, DeviceIterator, Distribution, Float, ReadWrite, Val, Window, block_size, device, exit,
    overlap_launch,
};

use super::tma_box_rows;
use super::work_tile::WorkTile;
use crate::attention::Config;
use crate::attention::batch::BatchFlags;
use crate::attention::layer::Layer;

/// The configuration of the repair launch.
pub(super) fn repair_config(layer: &Layer) -> Config {
    let across = if layer.has_wide_values() { 4 } else { 1 };
    Config {
        raster_waves: 0,
        split_values: across > 1,
        ..Config::portable([16, 16], [1, across], 2)
    }
}

/// What the first key of a K/V tile is a multiple of.
pub(super) fn kv_tile_alignment(layer: &Layer, flags: BatchFlags, config: Config) -> u32 {
    let [_, block_n] = config.tile;
    match flags.page_size {
        _ if !layer.skips_first_keys() || layer.has_fixed_tiles(flags) => block_n,
        // Transposed values are in whole tiles.
        _ if layer.input == Type::E4M3 && config.is_hopper() => block_n,
        // A TMA box lies in one page.
        Some(page_size) if config.is_hopper() => tma_box_rows(page_size, block_n),
        // One draw of Philox serves keys from the same aligned sixteen.
        None if layer.dropout_threshold() > 0 => 16,
        _ => 1,
    }
}

/// Whether the K/V tiles of a configuration may have keys that no query sees.
pub(in crate::attention) fn needs_repair(layer: &Layer, flags: BatchFlags, config: Config) -> bool {
    let starts_early = layer.skips_first_keys() && kv_tile_alignment(layer, flags, config) > 1;
    config != Config::SIMT && (layer.may_hide_keys(flags) || starts_early)
}

/// Ends a block if the first launch left it nothing to repair. It comes before any
/// other global access.
#[device]
pub(super) fn exit_if_finite<T: Float>(
    scheduler: impl DeviceIterator<Item = WorkTile>,
    results: &dyn Fn(&WorkTile) -> Window<T, ReadWrite>,
) {
    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    for work in scheduler {
        let window = results(&work);
        let tile = window.load(&Distribution::coalesced(window.shape(), block_size(), 8));
        let is_not_finite = |any, value: &Val<T>| any | !value.cast::<f32>().is_finite();
        if !Block::whole().any(tile.values().iter().fold(Val::from(false), is_not_finite)) {
            exit();
        }
    }
}
