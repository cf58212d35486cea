//! Adinets and Merrill's onesweep radix sort, for rows too long for one block.
//!
//! One kernel counts all the digits of each row. Then each pass reads and writes every item once: a
//! block ranks its tile, and learns where each digit's items go by looking back at the counts that the
//! tiles before it have published.

use std::ops::Add;

use warploom_runtime::lang::{
    AnyVal, AnyView, Bin, Block, InOut, SortOrder, Val, Var, block_index, device, set_block,
    set_blocks_per_sm, set_grid, shared, sync_block, thread_index, unroll,
};

use super::look_back::Status;
use super::{Keys, Pairs, SortConfig, items};
use crate::rows::take_ticket;

pub(in crate::sort) const DIGIT_BITS: u32 = 8;
pub(in crate::sort) const RADIX: u32 = 1 << DIGIT_BITS;

/// The items that a thread counts at a time, and that a block counts in all.
const HISTOGRAM_ITEMS: u32 = 8;
const HISTOGRAM_SPAN: u32 = 8 * HISTOGRAM_ITEMS * RADIX;

/// For each pass: a line whose first word counts the tiles that have started, a line with each row's
/// histogram, and a line with each tile's status. All start as zeros.
pub(in crate::sort) fn counters_shape(
    passes: usize,
    rows: usize,
    len: usize,
    config: SortConfig,
) -> [usize; 3] {
    [
        passes,
        1 + rows + rows * len.div_ceil(config.tile() as usize),
        RADIX as usize,
    ]
}

fn digit(key: AnyVal, order: SortOrder, pass: Val<u32>) -> Val<u32> {
    let key = order.radix_key(key);
    let shift = pass * DIGIT_BITS;
    let shifted = match key.ty().bits() {
        32 => key.typed::<u32>() >> shift,
        _ => (key.typed::<u64>() >> shift).cast(),
    };
    shifted % RADIX
}

#[device]
pub(super) fn histogram(keys: &AnyView, counters: &InOut<u32, 3>, Keys { order, bits }: Keys) {
    let [rows, len] = [0, 1].map(|axis| keys.shape()[axis]);
    let spans = len.div_ceil(HISTOGRAM_SPAN).max(1);
    set_block([RADIX]);
    set_grid([rows * spans]);
    let row = block_index() / spans;
    let start = block_index() % spans * HISTOGRAM_SPAN;
    let passes = bits.div_ceil(DIGIT_BITS);
    let counts = shared::<u32, 2>([passes, RADIX]);
    for pass in unroll(0..passes) {
        counts[(pass, thread_index())] = 0;
    }
    sync_block();
    for first in (start..len.min(start + HISTOGRAM_SPAN)).step_by(HISTOGRAM_ITEMS * RADIX) {
        let columns = (0..HISTOGRAM_ITEMS).map(|item| first + item * RADIX + thread_index());
        let places = Vec::from_iter(columns.map(|column| ([row, column], column < len)));
        for (key, (_, exists)) in unroll(keys.load_many(&places).into_iter().zip(places)) {
            if exists {
                for pass in unroll(0..passes) {
                    counts.atomic_add((pass, digit(key, order, pass.into())), 1);
                }
            }
        }
    }
    sync_block();
    for pass in unroll(0..passes) {
        let count = counts[(pass, thread_index())];
        if count > 0 {
            counters.atomic_add((pass, 1 + row, thread_index()), count);
        }
    }
}

/// Moves each item to its place in the order of one digit.
#[device]
pub(super) fn pass(
    from: &Pairs<AnyView>,
    to: &Pairs<AnyView>,
    counters: &InOut<u32, 3>,
    pass: Val<u32>,
    config: SortConfig,
    order: SortOrder,
) {
    let [rows, len] = from.shape();
    let tiles = len.div_ceil(config.tile()).max(1);
    set_block([config.threads]);
    set_blocks_per_sm((768 / config.threads).max(1));
    set_grid([rows * tiles]);
    let block = Block::whole().unscoped();
    let counters: InOut<u32, 2> = counters.transform(|layout| layout.freeze(0, pass));
    let index = take_ticket(&counters.transform(|layout| layout.freeze(0, 0)));
    let row = index / tiles;
    let tile = index % tiles;

    let origin = [row, tile * config.tile()];
    let own = block.places(config.items);
    // Padding is ranked behind all else, and so goes past the end of the row again.
    let keys = from.load_keys(origin, &own, order);
    let digits = Vec::from_iter(keys.iter().map(|&key| digit(key, order, pass)));
    let ranks = block.rank(&digits, DIGIT_BITS);
    let Bin {
        digit: own_digit,
        start,
        count,
    } = ranks.bins[0];
    let has_digit = own_digit < RADIX;
    let status = Status {
        counters: &counters,
        line: 1 + rows + index,
        column: own_digit,
    };
    let before = Var::new(0);
    if tile == 0 {
        let total = counters.load_where((1 + row, own_digit), has_digit);
        before = block.scan(total, 0.into(), Add::add).exclusive;
    }
    if has_digit {
        if tile == 0 {
            status.publish_prefix(before + count);
        } else {
            status.publish_count(count);
        }
    }

    let keys = block.scatter(&keys, &ranks.places);
    let values = from.load_values(origin, &own, to);
    // For each digit, what turns a place in the tile into one in the row.
    let shifts = shared::<u32, 1>([RADIX]);
    if has_digit {
        if tile > 0 {
            before = status.look_back();
            status.publish_prefix(before + count);
        }
        shifts[own_digit] = before - start;
    }
    // Its barrier is that of the shifts too.
    let values = block.scatter(&values, &ranks.places);
    for (item, place) in unroll(items(&keys, &values).iter().zip(own)) {
        to.store([row, shifts[digit(item[0], order, pass)] + place], item);
    }
}
