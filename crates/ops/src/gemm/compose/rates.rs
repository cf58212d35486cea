//! What one multiprocessor does in a cycle, and how many cycles things take.
//!
//! The first three follow from the H100's data sheet. The rest are fitted to the times of `warploom tune`, for some 1,200
//! problems of mostly random sizes, so each also takes up some of what the model leaves out.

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

/// The cycles that 128 bytes take to reach its shared memory by TMA, those more if it asks for them itself, and those in
/// their place if they are outside the matrix.
pub(super) const RECEIVE: f64 = 0.242;
pub(super) const REQUEST: f64 = 1.26;
pub(super) const OUTSIDE: f64 = 2.57;
/// How much the others wait for the blocks at the matrix's edge, where those are slower.
pub(super) const EDGE: f64 = 0.698;
/// The cycles that a row takes more if its box reaches past the end of K.
pub(super) const SHORT_LINE: f64 = 3.5;
/// How much more a row costs if it lies in two cache lines.
pub(super) const STRADDLE: f64 = 1.13;
/// How much each block that starts beside others on the same rows cheapens their requests for A.
pub(super) const NEIGHBOURS: f64 = 0.032;
/// The cycles that the power of one request to L2 costs it, on a full GPU.
pub(super) const FETCH: f64 = 0.704;
/// The cycles that requests for one line of L2 each take when many blocks make them at once: TMA's, and those of threads.
pub(super) const SAME_LINE: [f64; 2] = [1.09, 0.418];
/// The cycles until a stage is full: by TMA, and by `cp.async`.
pub(super) const LATENCY: [f64; 2] = [964.0, 607.0];
/// The bytes that `cp.async` brings in a cycle, in vectors and in words.
pub(super) const COPY_RATE: [f64; 2] = [23.9, 22.0];
/// The cycles that a step of quantised weights waits for their scales.
pub(super) const SCALES: f64 = 600.0;
/// For a kernel that reads elements: how many reach shared memory in a cycle, and the cycles of a step and of each element
/// that a thread loads in it.
pub(super) const DIRECT_RATE: f64 = 32.6;
pub(super) const DIRECT_LATENCY: [f64; 2] = [604.0, 12.2];
/// The cycles that the barriers of a step take.
pub(super) const STEP: f64 = 73.6;
/// How much longer products take where no second warpgroup, product or block hides those, and with only three stages.
pub(super) const LONE: f64 = 0.0461;
pub(super) const FEW_STAGES: f64 = 0.0209;
/// A step's loads and its products overlap as in a norm of this order.
pub(super) const STEP_OVERLAP: f64 = 2.54;
/// The cycles that the start of a tile takes, and the hand-over between teams.
pub(super) const TILE: f64 = 79.9;
pub(super) const TURN: f64 = 244.0;
/// The cycles that each sum, and each copy of a stage, takes a thread of a portable kernel, whose code runs only once.
pub(super) const COLD_CODE: f64 = 19.4;

/// The instructions that an element of the output takes, where it is aligned and where it is not: from a warpgroup, from a
/// warp through shared memory, and from a warp's registers.
pub(super) const WARPGROUP_STORE: [f64; 2] = [7.4, 16.9];
pub(super) const WARP_STORE: [f64; 2] = [2.98, 3.93];
pub(super) const REGISTER_STORE: [f64; 2] = [17.1, 63.7];
/// Those more for each further piece that a warpgroup's 64 columns are cut into.
pub(super) const NARROW_STORE: [f64; 2] = [2.33, 3.69];
/// Those more for each place of a tile whose output is not aligned, inside it or not.
pub(super) const UNALIGNED_TILE: f64 = 6.5;
/// How much longer one team of two takes to finish a tile than both would.
pub(super) const TEAM: f64 = 2.05;
/// How much slower teams multiply tiles of 64 steps or more.
pub(super) const DRIFT: f64 = 0.04;
/// The bytes of an epilogue's inputs that it reads in a cycle.
pub(super) const FRAGMENT_RATE: f64 = 32.0;

/// The cycles that a block of dot products waits in a step: at least, for each load of a thread, and for each product.
pub(super) const DOT_WAIT: [f64; 3] = [500.0, 6.48, 1.47];
/// Those at its end, for each sum and for each warp.
pub(super) const DOT_END: [f64; 2] = [19.0, 30.9];
/// The instructions that go with each load and with each sum, and the cycles that the block's start takes.
pub(super) const DOT_WORK: [f64; 2] = [1.59, 12.7];
pub(super) const DOT_BLOCK: f64 = 99.0;
/// The bytes that reach the registers of dot products in a cycle.
pub(super) const DOT_RATE: f64 = 55.1;

/// How much of their time the multiprocessors that sit out a last wave lend the others, since a full GPU runs at its
/// power limit.
pub(super) const LENT: f64 = 0.261;
/// How much slower persistent blocks are if two fit on it, since they are then dealt out unevenly.
pub(super) const CROWDED: f64 = 0.499;

/// Its share of the bytes that the GPU's memory moves in a cycle.
pub(super) const MEMORY_RATE: f64 = 15.7;
/// What a byte that is written counts for: from a persistent block, and from blocks that overlap each other.
pub(super) const WRITES: [f64; 2] = [1.44, 0.651];
/// How much slower memory is with little of each row in flight than with whole rows, for tiles and for dot products; for an
/// operand that several clusters read; and with no block at work than with all.
pub(super) const SHORT_RUNS: [f64; 2] = [0.248, 0.213];
pub(super) const REREAD: f64 = 0.173;
pub(super) const FEW_READERS: f64 = 0.344;
/// The share of the prefetched steps that arrives while the last kernel ends.
pub(super) const HEAD_START: f64 = 0.595;
/// Memory's time and its own overlap as in a norm of this order.
pub(super) const OVERLAP: f64 = 3.35;

/// The cycles that a kernel takes to do nothing, and those more if its blocks cannot start beside the last kernel's:
/// for tiles, for dot products, and for each line that is then prefetched in vain.
pub(super) const LAUNCH: f64 = 1080.0;
pub(super) const GAP: [f64; 2] = [492.0, 647.0];
pub(super) const PREFETCH: f64 = 0.683;
/// Those more for a specialised pipeline, for each of its stages, for each element of its last tile, and for clusters.
pub(super) const PIPELINE: f64 = 468.0;
pub(super) const STAGE: f64 = 30.5;
pub(super) const LAST_STORE: f64 = 0.0173;
pub(super) const CLUSTER: f64 = 128.0;
/// The cycles that adding the parts of K takes at least, those of each round of loads, and its share of their bytes in a
/// cycle.
pub(super) const PARTS: f64 = 2230.0;
pub(super) const PARTS_ROUND: f64 = 408.0;
pub(super) const PARTS_RATE: f64 = 8.19;
/// The cycles that copying operands takes at least, and its share of their bytes in a cycle.
pub(super) const PACK: f64 = 2180.0;
pub(super) const PACK_RATE: f64 = 15.9;
