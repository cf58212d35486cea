//! Each warp has a run of consecutive elements. One kernel packs the mask into bits, and counts what the
//! runs keep. The next moves that, so no block waits for another, as each would in a look-back.

use std::ops::Add;

use warploom_runtime::lang::{
    AnyVal, AnyView, Block, In, InOut, Out, Val, Var, WARP, Warp, block_index, block_size, device,
    lane_index, set_block, set_blocks_per_sm, set_grid, shared, sync_warp, thread_index, unroll,
    warp_index,
};

use super::SelectConfig;
use crate::operand::VECTOR_BYTES;
use crate::parameters::Parameters;
use crate::types::with_type;

/// The elements that a warp takes at a time: a word of bits for each lane.
pub(super) const STEP: u32 = WARP * u32::BITS;

#[derive(Clone, Copy, Hash)]
pub(super) struct Constants {
    pub(super) config: SelectConfig,
    /// Whether the elements of every tensor are consecutive.
    pub(super) is_dense: bool,
}

impl Constants {
    fn view(self, parameters: &Parameters, name: &str) -> Option<AnyView> {
        let view = parameters.optional(name)?;
        Some(if self.is_dense {
            view.with_dense_strides()
        } else {
            view
        })
    }

    /// Sets the grid, and gives where this warp's run starts and ends.
    fn own_run(self, parameters: &Parameters) -> [Val<u32>; 2] {
        set_block([self.config.threads]);
        set_blocks_per_sm((1024 / self.config.threads).clamp(1, 8));
        set_grid([parameters.view("totals").shape()[0]]);
        let steps = parameters.view("bits").shape()[0] / WARP;
        let own = parameters.number("steps").min(steps);
        let warp = block_index() * (block_size() / WARP) + warp_index();
        [warp, warp + 1].map(|warp| (warp * own).min(steps) * STEP)
    }
}

/// Writes the mask's bits, how many each block keeps, and how many of those come before each of its warps.
#[device]
pub(super) fn count(parameters: &Parameters, constants: Constants) {
    let [start, end] = constants.own_run(parameters);
    let mask = constants.view(parameters, "mask").expect("it is given");
    let bits: Out<u32> = parameters.view("bits").with_dense_strides().typed();
    let totals: Out<u32> = parameters.view("totals").typed();
    let starts: Out<u32, 2> = parameters.view("starts").typed();

    let own = Var::new(0);
    for first in (start..end).step_by(STEP) {
        let word = own_word(&mask, first, constants.is_dense);
        bits[first / u32::BITS + lane_index()] = word;
        own += word.count_ones();
    }
    let of_warp = own.get().warp_reduce(Add::add);
    let warps = Block::whole()
        .unscoped()
        .scan_warps(of_warp, 0.into(), Add::add);
    if lane_index() == 0 {
        starts[(block_index(), warp_index())] = warps.exclusive;
    }
    if thread_index() == 0 {
        totals[block_index()] = warps.total;
    }
}

/// This lane's word of the bits of the step that starts at `first`.
#[device]
fn own_word(mask: &AnyView, first: Val<u32>, is_dense: bool) -> Val<u32> {
    if is_dense && mask.element().bytes() == 1 {
        let (head, vectors) = mask.align_to(VECTOR_BYTES);
        if head == 0 && first + STEP <= vectors.shape()[0] {
            let flags = vectors.load_padded(&[first + lane_index() * u32::BITS], u32::BITS);
            let bit = |(bit, flag): (u32, &AnyVal)| (flag.to_bits() != 0).select(1u32 << bit, 0);
            return (0..).zip(&flags).map(bit).fold(0.into(), Add::add);
        }
    }
    let load = |word: u32| mask.load_padded(&[first + lane_index() + word * WARP], 1)[0];
    let own = Var::new(0);
    for (word, flag) in unroll(Vec::from_iter((0..WARP).map(|word| (word, load(word))))) {
        let kept = Warp::WHOLE.ballot(flag.to_bits() != 0);
        own = (lane_index() == word).select(kept, own);
    }
    own.get()
}

/// A warp lists the places that a step keeps, and then moves their elements. So its stores are whole,
/// and what the mask drops costs next to nothing.
#[device]
pub(super) fn select(parameters: &Parameters, constants: Constants) {
    let [start, end] = constants.own_run(parameters);
    let bits: In<u32> = parameters.view("bits").with_dense_strides().typed();
    let totals: In<u32> = parameters.view("totals").with_dense_strides().typed();
    let starts: In<u32, 2> = parameters.view("starts").typed();
    let count: Out<u32> = parameters.view("count").typed();
    let [x, values, places] =
        ["x", "values", "places"].map(|name| constants.view(parameters, name));
    // An element's place takes as many registers again.
    let items = constants
        .config
        .items
        .div_ceil(1 + u32::from(values.is_some() && places.is_some()));
    let list = shared::<u16, 2>([block_size() / WARP, STEP + items * WARP]);
    let list: InOut<u16> = list.transform(|layout| layout.freeze(0, warp_index()));
    let word_at = |first: Val<u32>| bits.load_padded(first / u32::BITS + lane_index(), 1)[0];

    let word = Var::new(word_at(start));
    let before = kept_before(&totals);
    if block_index() + 1 == totals.len() && thread_index() == 0 {
        count[0] = before + totals[block_index()];
    }
    let next = Var::new(before + starts[(block_index(), warp_index())]);
    for first in (start..end).step_by(STEP) {
        // Wider elements keep memory busy as it is.
        if let Some(x) = x.as_ref().filter(|x| x.element().bytes() < 8) {
            prefetch(x, first + lane_index() * u32::BITS, word != 0);
        }
        let kept = list_places(&list, word.get());
        word = word_at(first + STEP);
        for batch in (lane_index()..kept).step_by(items * WARP) {
            let mut moves = Vec::new();
            for rank in unroll((0..items).map(|item| batch % STEP + item * WARP)) {
                let place = first + list.load_where(rank, rank < kept).cast::<u32>();
                let value = x.as_ref().map(|x| x.load_padded(&[place], 1));
                moves.push((rank, place, value));
            }
            for (rank, place, value) in unroll(moves) {
                let at = [(rank < kept).select(next + rank, u32::MAX)];
                if let (Some(values), Some(value)) = (&values, value) {
                    values.store_clipped(&at, &value);
                }
                if let Some(places) = &places {
                    places.store_clipped(&at, &[AnyVal::from(place).cast(places.element())]);
                }
            }
        }
        next += kept;
        sync_warp();
    }
}

/// Asks for the elements of a word of bits to be brought into the L2 cache.
#[device]
fn prefetch(x: &AnyView, first: Val<u32>, is_wanted: Val<bool>) {
    if is_wanted {
        let row = x.transform(|layout| layout.insert(0));
        with_type!(x.element(), T: Element => {
            let row: In<T, 2> = row.typed();
            row.window((0, first), [1, u32::BITS]).prefetch(0.into(), 1);
        });
    }
}

/// Lists the places of the bits that are set in the lanes' words, and gives their count.
#[device]
fn list_places(list: &InOut<u16>, word: Val<u32>) -> Val<u32> {
    let counts = Warp::WHOLE.scan(word.count_ones(), 0.into(), Add::add);
    let rest = Var::new(word);
    let rank = Var::new(counts.inclusive);
    while rest != 0 {
        let bit = u32::BITS - 1 - rest.get().leading_zeros();
        rank -= 1;
        list[rank % STEP] = (lane_index() * u32::BITS + bit).cast::<u16>();
        rest ^= Val::from(1u32) << bit;
    }
    sync_warp();
    counts.total
}

/// How many the blocks before this one keep.
#[device]
fn kept_before(totals: &In<u32>) -> Val<u32> {
    const BATCH: u32 = 8;
    let sum = Var::new(0);
    for first in (thread_index()..block_index()).step_by(BATCH * block_size()) {
        for block in unroll((0..BATCH).map(|load| first + load * block_size())) {
            sum += totals.load_where(block, block < block_index());
        }
    }
    Block::whole()
        .commutative()
        .unscoped()
        .reduce(sum.get(), Add::add)
}
