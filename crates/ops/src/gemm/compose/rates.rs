//! What one multiprocessor does in a cycle, and how many cycles things take.
//!
//! The first three follow from the H100's data sheet. The rest come from measured times. Most are fitted to those of
//! some 2,300 problems of mostly random sizes, on H100s and H200s, so each also takes up some of what the model leaves out.

/// The bytes of A that its tensor cores multiply by one column in a cycle, by `wgmma`.
pub(super) const WGMMA_RATE: f64 = 4096.0;
/// The threads that it gives an instruction to in a cycle.
pub(super) const LANE_RATE: f64 = 128.0;
/// The bytes that it reads from shared memory in a cycle.
pub(super) const SHARED_RATE: f64 = 128.0;
/// What a byte that TMA writes there counts for, beside those that `wgmma` reads.
pub(super) const FILLING: f64 = 0.321;
/// Like [`WGMMA_RATE`], by `mma.sync`.
pub(super) const MMA_RATE: f64 = 2304.0;
/// Its multiply-adds of `f32` or `f64` in a cycle.
pub(super) const WIDE_RATE: f64 = 110.0;

/// The cycles that 128 bytes take to reach its shared memory by TMA, and those more if they are outside the matrix.
pub(super) const RECEIVE: f64 = 1.55;
pub(super) const OUTSIDE: f64 = 2.86;
/// The cycles that L2 takes for each line that it asks for, on a full GPU.
pub(super) const REQUEST: f64 = 2.66;
/// How much the others wait for the blocks at the matrix's edge, where those are slower.
pub(super) const EDGE: f64 = 0.247;
/// The cycles that a row takes more if its box reaches past the end of K.
pub(super) const SHORT_LINE: f64 = 3.45;
/// How much more a row costs if it lies in two cache lines.
pub(super) const STRADDLE: f64 = 0.544;
/// How much cheaper requests for whole lines are from blocks that are in no cluster, whose first wave the GPU merges.
pub(super) const MERGED: f64 = 0.864;
/// How much each cluster that starts beside others on the same rows cheapens their requests for A.
pub(super) const NEIGHBOURS: f64 = 0.0184;
/// The cycles that the power of one request to L2 costs it, in a kernel of four waves or more.
pub(super) const FETCH: f64 = 0.171;
/// The cycles that requests for one line of L2 each take when many blocks make them at once: TMA's, and those of threads.
pub(super) const SAME_LINE: [f64; 2] = [1.1, 0.371];
/// The cycles until a stage is full: by TMA, and by `cp.async`.
pub(super) const LATENCY: [f64; 2] = [1720.0, 468.0];
/// The bytes that `cp.async` brings in a cycle, in vectors and in words.
pub(super) const COPY_RATE: [f64; 2] = [16.5, 9.64];
/// The cycles that a step of quantised weights waits for their scales.
pub(super) const SCALES: f64 = 600.0;
/// Those that adding short sums takes for each column, where no other warpgroup multiplies meanwhile.
pub(super) const PROMOTION: f64 = 1.5;
/// For a kernel that reads elements: how many reach shared memory in a cycle, and the cycles of a step and of each element
/// that a thread loads in it.
pub(super) const DIRECT_RATE: f64 = 20.0;
pub(super) const DIRECT_LATENCY: [f64; 2] = [379.0, 13.9];
/// The cycles that the barriers of a step take.
pub(super) const STEP: f64 = 113.0;
/// How much longer products take where no second warpgroup, product or block hides those, and with only three stages.
pub(super) const LONE: f64 = 0.0297;
pub(super) const FEW_STAGES: f64 = 0.0318;
/// A step's loads and its products overlap as in a norm of this order.
pub(super) const STEP_OVERLAP: f64 = 7.47;
/// The cycles that the start of a tile takes, and the hand-over between teams.
pub(super) const TILE: f64 = 140.0;
pub(super) const TURN: f64 = 407.0;
/// The cycles that each sum, and each copy of a stage, takes a thread of a portable kernel, whose code runs only once.
pub(super) const COLD_CODE: f64 = 20.1;

/// The instructions that an element of the output takes, where it is aligned and where it is not: from a warpgroup, from a
/// warp through shared memory, and from a warp's registers.
pub(super) const WARPGROUP_STORE: [f64; 2] = [9.6, 16.6];
pub(super) const WARP_STORE: [f64; 2] = [4.44, 4.65];
pub(super) const REGISTER_STORE: [f64; 2] = [26.1, 77.6];
/// The same from a warpgroup that has the output's transpose.
pub(super) const ELASTIC_STORE: [f64; 2] = [20.0, 21.9];
/// Those more for each further piece that a warpgroup's 64 columns are cut into.
pub(super) const NARROW_STORE: [f64; 2] = [2.31, 3.85];
/// Those more for each place of a tile whose output is not aligned, inside it or not.
pub(super) const UNALIGNED_TILE: f64 = 5.44;
/// How much longer one team of two takes to finish a tile than both would.
pub(super) const TEAM: f64 = 1.85;
/// How much slower teams multiply tiles of 64 steps or more.
pub(super) const DRIFT: f64 = 0.04;
/// The bytes of an epilogue's inputs that it reads in a cycle.
pub(super) const FRAGMENT_RATE: f64 = 32.0;

/// The cycles that a block of dot products waits in a step: at least, for each load of a thread, and for each product.
pub(super) const DOT_WAIT: [f64; 3] = [515.0, 6.63, 0.913];
/// Those at its end, for each sum and for each warp.
pub(super) const DOT_END: [f64; 2] = [17.8, 22.5];
/// The instructions that go with each load and with each sum, and the cycles that the block's start takes.
pub(super) const DOT_WORK: [f64; 2] = [2.3, 15.6];
pub(super) const DOT_BLOCK: f64 = 97.6;
/// The bytes that reach the registers of dot products in a cycle.
pub(super) const DOT_RATE: f64 = 67.1;

/// How much of their time the multiprocessors that sit out a last wave lend the others, since a full GPU runs at its
/// power limit.
pub(super) const LENT: f64 = 0.246;
/// How much slower persistent blocks are if two fit on it, since they are then dealt out unevenly.
pub(super) const CROWDED: f64 = 0.355;

/// Its share of the bytes that the GPU's memory moves in a cycle.
pub(super) const MEMORY_RATE: f64 = 14.6;
/// What a byte that is written counts for: from a persistent block, and from blocks that overlap each other.
pub(super) const WRITES: [f64; 2] = [1.69, 0.65];
/// How much slower memory is with little of each row in flight than with whole rows, for tiles and for dot products; for an
/// operand that many clusters read; and with no block at work than with all.
pub(super) const SHORT_RUNS: [f64; 2] = [0.158, 0.128];
pub(super) const REREAD: f64 = 0.232;
pub(super) const FEW_READERS: f64 = 0.167;
/// The share of the prefetched steps that arrives while the last kernel ends.
pub(super) const HEAD_START: f64 = 0.314;
/// Memory's time and its own overlap as in a norm of this order.
pub(super) const OVERLAP: f64 = 3.39;

/// The cycles that a kernel takes to do nothing, and those more if its blocks cannot start beside the last kernel's:
/// for tiles, for dot products, and for each line that is then prefetched in vain.
pub(super) const LAUNCH: f64 = 1070.0;
pub(super) const GAP: [f64; 2] = [432.0, 500.0];
pub(super) const PREFETCH: f64 = 0.566;
/// Those more for a specialised pipeline, for each of its stages, for each element of its last tile, for clusters, and
/// for elastic tiles.
pub(super) const PIPELINE: f64 = 419.0;
pub(super) const STAGE: f64 = 30.0;
pub(super) const LAST_STORE: f64 = 0.0186;
pub(super) const CLUSTER: f64 = 135.0;
pub(super) const ELASTIC: f64 = 216.0;
/// The cycles that adding the parts of K takes at least, those of each round of loads, and its share of their bytes in a
/// cycle.
pub(super) const PARTS: f64 = 2190.0;
pub(super) const PARTS_ROUND: f64 = 414.0;
pub(super) const PARTS_RATE: f64 = 9.86;
/// The cycles that copying operands takes at least, and its share of their bytes in a cycle.
pub(super) const PACK: f64 = 2160.0;
pub(super) const PACK_RATE: f64 = 15.6;
