//! Sorting and selecting within a tile that some threads hold in their registers.

use warploom_runtime::lang::{
    AnyView, Block, InOut, RadixSort, SortOrder, Val, block_index, device, set_block,
    set_blocks_per_sm, set_grid, shared, sync_block, unroll,
};

use super::{Keys, Pairs, SortConfig, items};

/// The groups of a block, which has 128 threads or more.
fn groups(config: SortConfig) -> u32 {
    (128 / config.threads).max(1)
}

/// Sets a grid with a group of threads for each tile, of which a multiprocessor should hold so many
/// threads. Gives this thread's group and its tile.
fn spread(tiles: Val<u32>, config: SortConfig, resident: u32) -> (Block, Val<u32>) {
    let groups = groups(config);
    set_block([config.threads * groups]);
    set_blocks_per_sm((resident / (config.threads * groups)).max(1));
    set_grid([tiles.div_ceil(groups)]);
    let block = Block::split(config.threads).unscoped();
    (block, block_index() * groups + block.group())
}

/// Sorts rows that are one tile each.
pub(super) fn sort(
    from: &Pairs<AnyView>,
    to: &Pairs<AnyView>,
    config: SortConfig,
    Keys { order, bits }: Keys,
) {
    let resident = if config.items > 4 { 512 } else { 1024 };
    let (block, row) = spread(from.shape()[0], config, resident);
    let origin = [row, 0.into()];
    let places = block.places(config.items);
    let keys = from.load_keys(origin, &places, order);
    let items = items(&keys, &from.load_values(origin, &places, to));
    let sorted = RadixSort::new(block, order).bits(0..bits).items(&items);
    for (place, item) in places.into_iter().zip(&sorted) {
        to.store([row, place], item);
    }
}

/// Keeps the first `wanted` items of each tile, half of it at most, with equal ones in the order that
/// they had. A row's last tile makes up its count with padding, which stays behind all that is real.
#[device]
pub(super) fn select(
    from: &Pairs<AnyView>,
    to: &Pairs<AnyView>,
    wanted: Val<u32>,
    config: SortConfig,
    order: SortOrder,
) {
    let [rows, len] = from.shape();
    let tiles = len.div_ceil(config.tile()).max(1);
    let resident = if from.keys.element().bytes() > 4 {
        512
    } else {
        1024
    };
    let (block, index) = spread(rows * tiles, config, resident);
    let row = index / tiles;
    let tile = index % tiles;
    let origin = [row, tile * config.tile()];
    let places = block.places(config.items);
    let keys = from.load_keys(origin, &places, order);
    // Reading the few again takes fewer registers than holding all, and their stores coalesce.
    let kept = shared::<u16, 2>([groups(config), config.tile().div_ceil(2)]);
    let kept: InOut<u16> = kept.transform(|layout| layout.freeze(0, block.group()));
    for (place, (is_kept, slot)) in unroll(places.iter().zip(block.select(&keys, order, wanted))) {
        kept.store_clipped(is_kept.select(slot, u32::MAX), &[place.cast()]);
    }
    sync_block();
    for slot in (block.thread()..wanted).step_by(config.threads) {
        let place = [kept[slot].cast()];
        let key = from.load_keys(origin, &place, order);
        let value = from.load_values(origin, &place, to);
        to.store([row, tile * wanted + slot], &items(&key, &value)[0]);
    }
}
