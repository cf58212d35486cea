//! The kernels that quantise A, for a layer that [asks for it](Activations).

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{
    Block, Element, Fragments, In, Out, Val, Var, Warp, block_index, block_size, device, kernel,
    overlap_launch, range, set_grid, thread_index, unroll,
};

use crate::quantized::Activations;

/// The neighbours that a thread takes.
const RUN: u32 = 16;
const MX_BLOCK: u32 = 32;

/// Starts a kernel that has a block for each row of some matrices, and gives this one's batch and row.
pub(super) fn own_row([batches, rows, _]: [Val<u32>; 3]) -> [Val<u32>; 2] {
    set_grid([batches * rows]);
    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    [block_index() / rows.max(1), block_index() % rows.max(1)]
}

fn load_run<T: Element>(a: &In<T, 3>, at: [Val<u32>; 3]) -> Vec<Val<f32>> {
    a.load_padded(at, RUN).into_iter().map(Val::cast).collect()
}

fn greatest_magnitude(values: &[Val<f32>]) -> Val<f32> {
    values
        .iter()
        .fold(0.0.into(), |most: Val<f32>, value| most.max(value.abs()))
}

/// Which of a run's columns goes to a place. A thread has its weights as it would of a 16-bit factor, and
/// takes them four at a time.
fn column_at(place: u32) -> u32 {
    let fragments = Fragments::current();
    let (run, threads) = (fragments.run(), fragments.threads_per_row());
    let [thread, index] = [place / 4, place % 4];
    match run {
        4.. => place,
        _ => index / run * threads * run + thread * run + index % run,
    }
}

/// Writes each row as `Q`s, and its scale.
#[kernel]
pub(super) fn gemm_quantize<T: Element, Q: Element>(
    a: In<T, 3>,
    codes: Out<Q, 3>,
    scales: Out<f32, 2>,
    #[constant] activations: Activations,
) {
    let (a, codes) = (a.with_aligned_rows(16), codes.with_aligned_rows(16));
    let [batch, row] = own_row(a.shape());
    let runs = || range(thread_index() * RUN, codes.shape()[2]).step_by(block_size() * RUN);

    let own = Var::new(0.0);
    for first in runs() {
        own = own
            .get()
            .max(greatest_magnitude(&load_run(&a, [batch, row, first])));
    }
    let greatest = Block::whole().commutative().reduce(own.get(), Val::max);
    // The reciprocal of the least such scale is still finite.
    let scale = (greatest / activations.greatest()).max(f32::MIN_POSITIVE);
    if thread_index() == 0 {
        scales[(batch, row)] = scale;
    }
    let factor = 1.0 / scale;
    for first in runs() {
        let values = load_run(&a, [batch, row, first]);
        let code = |place| {
            let value = values[column_at(place) as usize] * factor;
            if Q::TYPE == Type::I8 {
                value.round_ties_even()
            } else {
                value
            }
            .cast()
        };
        codes.store_clipped([batch, row, first], &Vec::from_iter((0..RUN).map(code)));
    }
}

/// Rounds each row to an MX format, all of whose values a `T` then holds.
#[kernel]
pub(super) fn gemm_round_to_mx<T: Element>(
    a: In<T, 3>,
    rounded: Out<T, 3>,
    #[constant] activations: Activations,
) {
    let (a, rounded) = (a.with_aligned_rows(16), rounded.with_aligned_rows(16));
    let [batch, row] = own_row(a.shape());
    for start in (0..rounded.shape()[2]).step_by(block_size() * RUN) {
        let at = [batch, row, start + thread_index() * RUN];
        let values = load_run(&a, at);
        let greatest = Warp::split(MX_BLOCK / RUN)
            .commutative()
            .reduce(greatest_magnitude(&values), Val::max);
        let values = round_block(&values, greatest, activations);
        rounded.store_clipped(at, &Vec::from_iter(values.into_iter().map(Val::cast)));
    }
}

/// The power of two at or below a magnitude that is normal.
fn binade(magnitude: Val<f32>) -> Val<f32> {
    (magnitude.bitcast::<u32>() & f32::INFINITY.to_bits()).bitcast()
}

/// As the Open Compute Project's specification does: the scale takes the greatest into the elements' last
/// binade, and they saturate. A block that is not finite is all NaN.
#[device]
fn round_block(values: &[Val<f32>], greatest: Val<f32>, activations: Activations) -> Vec<Val<f32>> {
    let (fraction_bits, least_normal) = activations.precision();
    let limit = activations.greatest();
    let scale = (binade(greatest) / binade(limit.into())).max(f32::MIN_POSITIVE / 2.0);
    let factor = 1.0 / scale;
    let mut rounded = Vec::new();
    for &value in unroll(values) {
        let element = (value * factor).clamp(-limit, limit);
        // A sum with this has the element's last bit as its own.
        let shift = binade(element.abs().max(least_normal)) * (1.5 * 2f32.powi(23 - fraction_bits));
        rounded.push((element + shift - shift) * scale);
    }
    rounded
}
