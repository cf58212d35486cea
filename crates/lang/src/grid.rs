//! The shape of a launch, and a thread's place in it.

use warploom_ir::{Config, Expr, Feature, Op, Special, Value};

use crate::trace::{self, build};
use crate::{IntoVal, Val};

/// The threads of a warp.
pub const WARP: u32 = 32;
/// The threads of a warpgroup: four warps, which multiply together on Hopper.
pub const WARPGROUP: u32 = 4 * WARP;

#[track_caller]
pub(crate) fn config() -> Config {
    build(|builder| *builder.config())
}

/// Sets the threads of a block along one to three axes, before any is asked where it is. Without it
/// there are 256.
#[track_caller]
pub fn set_block<const N: usize>(threads: [u32; N]) {
    const { assert!(N >= 1 && N <= 3, "a block has one to three axes") };
    build(|builder| {
        builder.config().block = std::array::from_fn(|axis| threads.get(axis).copied().unwrap_or(1))
    });
}

/// Sets the blocks of the grid along one to three axes, from constants and the kernel's arguments.
#[track_caller]
pub fn set_grid<const N: usize>(blocks: [impl IntoVal<u32>; N]) {
    const { assert!(N >= 1 && N <= 3, "a grid has one to three axes") };
    let _line = trace::line();
    set_grid_to(&blocks.map(|count| count.into_val().ir()));
}

fn set_grid_to(blocks: &[Value]) {
    trace::check(blocks.iter().all(|count| count.is_on_host()), || {
        "the grid must depend on the arguments only".into()
    });
    let had_grid = trace::with(|tracer| {
        tracer.builder.set_grid(std::array::from_fn(|axis| {
            blocks.get(axis).copied().unwrap_or(1.into())
        }));
        std::mem::replace(&mut tracer.has_grid, true)
    });
    trace::check(!had_grid, || {
        "the grid is already set; `set_grid` comes once, and before `owned_indices`. A `Schedule` and a \
         `compose::Product` set it too: for several products in a kernel there is `BlockProduct`"
            .into()
    });
}

/// Groups so many consecutive blocks along axis 0 into a cluster, before any is asked its rank.
#[track_caller]
pub fn set_cluster(blocks: u32) {
    build(|builder| builder.config().cluster = blocks);
}

/// Limits each thread's registers so that this many blocks fit on a multiprocessor.
#[track_caller]
pub fn set_blocks_per_sm(blocks: u32) {
    build(|builder| builder.config().blocks_per_sm = Some(blocks));
}

/// Has what is the same in every pass of an innermost loop computed once, before it. `ptxas` seldom
/// does that by itself. It suits a loop that is short of issue slots, and has registers to spare.
#[track_caller]
pub fn hoist_invariants() {
    build(|builder| builder.config().hoists = true);
}

/// Makes all blocks resident together, so that they may wait for one another, as in [`sync_grid`](crate::sync_grid). The grid is then
/// [`resident_blocks`] at most.
#[track_caller]
pub fn set_cooperative() {
    build(|builder| builder.config().cooperative = true);
}

/// How many blocks of this kernel the device holds at once, in whole clusters. The host knows it,
/// so a grid may use it.
#[track_caller]
pub fn resident_blocks() -> Val<u32> {
    Val::of(Expr::ResidentBlocks)
}

#[track_caller]
fn special(special: Special) -> Val<u32> {
    Val::of(Expr::Special(special))
}

/// The threads of a block.
#[track_caller]
pub fn block_size() -> u32 {
    config().threads()
}

/// The thread's coordinates in its block: CUDA's `threadIdx`.
#[track_caller]
pub fn thread_coordinates<const N: usize>() -> [Val<u32>; N] {
    let _line = trace::line();
    std::array::from_fn(|axis| special(Special::Thread(axis as u8)))
}

/// The block's coordinates in the grid: CUDA's `blockIdx`.
#[track_caller]
pub fn block_coordinates<const N: usize>() -> [Val<u32>; N] {
    let _line = trace::line();
    std::array::from_fn(|axis| special(Special::Block(axis as u8)))
}

/// The blocks of the grid along each axis: CUDA's `gridDim`.
#[track_caller]
pub fn grid_shape<const N: usize>() -> [Val<u32>; N] {
    let _line = trace::line();
    let known = trace::with(|tracer| tracer.has_grid.then(|| tracer.builder.kernel().grid));
    // A grid with no blocks is never launched, so a thread may take it that there is one.
    std::array::from_fn(
        |axis| match known.and_then(|grid| grid.get(axis).copied()) {
            Some(blocks) => Val::<u32>::from_ir(blocks).max(1),
            None => special(Special::GridSize(axis as u8)),
        },
    )
}

/// The thread's place in its block, with axis 0 fastest.
#[track_caller]
pub fn thread_index() -> Val<u32> {
    let _line = trace::line();
    let places = config()
        .block
        .into_iter()
        .zip(thread_coordinates::<3>())
        .rev();
    places
        .filter(|&(extent, _)| extent > 1)
        .fold(0.into(), |index, (extent, at)| index * extent + at)
}

/// The block's place in the grid, with axis 0 fastest.
#[track_caller]
pub fn block_index() -> Val<u32> {
    let _line = trace::line();
    let places = grid_shape::<3>()
        .into_iter()
        .zip(block_coordinates::<3>())
        .rev();
    places
        .filter(|(extent, _)| !extent.is(1))
        .fold(0.into(), |index, (extent, at)| index * extent + at)
}

/// The thread's place in its warp.
#[track_caller]
pub fn lane_index() -> Val<u32> {
    special(Special::Lane)
}

/// The warp's place in its block.
#[track_caller]
pub fn warp_index() -> Val<u32> {
    special(Special::Warp)
}

/// The place in its block of the warp's [wave](crate::Target::wave_size), which holds an
/// accumulator. But on gfx942 it is the warp's.
#[track_caller]
pub fn wave_index() -> Val<u32> {
    let _line = trace::line();
    warp_index() / (trace::target().wave_size() / WARP)
}

/// The block's place in its cluster.
#[track_caller]
pub fn cluster_rank() -> Val<u32> {
    special(Special::ClusterRank)
}

/// Lets the kernel start while the one before it in the stream is finishing, and waits here for
/// that to end. On a target without dependent launch it does nothing.
///
/// If a thread could touch global memory before it gets here, the kernel waits at its very start as
/// well.
///
/// # Safety
/// Some thread of each block must call it, or the kernel after this one could run beside the one
/// before.
#[track_caller]
pub unsafe fn overlap_launch() {
    // SAFETY: the caller's promise.
    unsafe { await_predecessors() };
    release_successors();
}

/// The first half of [`overlap_launch`]: the kernel may start early, and waits here.
///
/// # Safety
/// As for [`overlap_launch`].
#[track_caller]
pub unsafe fn await_predecessors() {
    if trace::target().has(Feature::DependentLaunch) {
        trace::push(Op::AwaitPredecessors);
    }
}

/// The second half: the next kernel may start once a thread of each block has come here, or ended.
#[track_caller]
pub fn release_successors() {
    if trace::target().has(Feature::DependentLaunch) {
        trace::push(Op::ReleaseSuccessors);
    }
}
