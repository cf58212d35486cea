//! What one multiprocessor does in a cycle, and how many cycles things take.
//!
//! The first three follow from the H100's data sheet. The rest are a least-squares fit to the times of `warploom tune` on
//! it, for random sizes, so each also takes up some of what the model leaves out.

/// The bytes of A that its tensor cores multiply by one column in a cycle, by `wgmma`.
pub(super) const WGMMA_RATE: f64 = 4096.0;
/// The threads that it gives an instruction to in a cycle.
pub(super) const LANE_RATE: f64 = 128.0;
/// The bytes that it reads from shared memory in a cycle.
pub(super) const SHARED_RATE: f64 = 128.0;
/// Like [`WGMMA_RATE`], by `mma.sync`.
pub(super) const MMA_RATE: f64 = 2304.0;
/// Its multiply-adds of `f32` or `f64` in a cycle.
pub(super) const WIDE_RATE: f64 = 110.0;

/// The cycles that 128 bytes take to reach its shared memory, those more if it asks for them itself, and those more if
/// they are outside the matrix.
pub(super) const RECEIVE: f64 = 0.7;
pub(super) const REQUEST: f64 = 1.83;
pub(super) const OUTSIDE: f64 = 3.0;
/// How much more a row costs if it lies in two cache lines.
pub(super) const STRADDLE: f64 = 0.5;
/// The cycles that the power of one request to L2 costs it, on a full GPU.
pub(super) const FETCH: f64 = 0.38;
/// The cycles until a load from L2 arrives, and those more from memory.
pub(super) const LATENCY: f64 = 1330.0;
pub(super) const COLD_LATENCY: f64 = 530.0;
/// For a direct kernel: the elements that reach shared memory in a cycle, and the cycles of one step.
pub(super) const DIRECT_RATE: f64 = 6.4;
pub(super) const DIRECT_LATENCY: f64 = 870.0;
/// The cycles that the barriers of a step take, and those of a tile.
pub(super) const STEP: f64 = 100.0;
pub(super) const TILE: f64 = 130.0;

/// The instructions that an element of the output takes: by TMA, more for each further piece that 64 columns are cut
/// into; from registers; and where it is not aligned.
pub(super) const STORE: f64 = 1.95;
pub(super) const NARROW_STORE: f64 = 1.6;
pub(super) const REGISTER_STORE: f64 = 6.6;
pub(super) const UNALIGNED_STORE: f64 = 12.0;
/// How much longer one team of two takes to finish a tile than both would.
pub(super) const TEAM: f64 = 1.6;
/// The bytes of an epilogue's inputs that it reads in a cycle.
pub(super) const FRAGMENT_RATE: f64 = 32.0;

/// How much of their time the multiprocessors that sit out a last wave lend the others, since a full GPU runs at its
/// power limit.
pub(super) const LENT: f64 = 0.28;
/// How much slower persistent blocks are if two fit on it, since they are then dealt out unevenly.
pub(super) const CROWDED: f64 = 0.2;

/// Its share of the bytes that the GPU's memory moves in a cycle.
pub(super) const MEMORY_RATE: f64 = 14.8;
/// How much slower memory is for runs of 128 bytes than for long ones, and with no block at work than with all.
pub(super) const SHORT_RUNS: f64 = 0.023;
pub(super) const FEW_READERS: f64 = 0.11;
/// How much of the lesser of memory's time and its own is not hidden by the greater.
pub(super) const EXPOSED: f64 = 0.05;

/// The cycles that a kernel takes to do nothing, those more if its blocks cannot start beside the last kernel's, and those
/// more if it has clusters.
pub(super) const LAUNCH: f64 = 3200.0;
pub(super) const GAP: f64 = 1200.0;
pub(super) const CLUSTER: f64 = 500.0;
/// The cycles that adding the parts of K takes at least, and its share of their bytes in a cycle.
pub(super) const PARTS: f64 = 3450.0;
pub(super) const PARTS_RATE: f64 = 7.4;
/// Likewise for copying operands.
pub(super) const PACK: f64 = 3700.0;
pub(super) const PACK_RATE: f64 = 13.6;
