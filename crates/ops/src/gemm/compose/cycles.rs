//! How long a configuration takes. The model counts one multiprocessor's cycles, at the [rates](super::rates) of an H100.

use warploom_runtime::lang::{Order, WARP};

use super::destination::{PIECE_ROWS, STAGED_LINE};
use super::parts::PARTS_AT_ONCE;
use super::rates::*;
use super::{Model, Size};
use crate::gemm::epilogue::Cost;
use crate::gemm::pack::LONG_ROW;
use crate::gemm::{Config, Reads, Tier};

/// A configuration at work on some sizes. An elastic one has the output's transpose, and the tile that it takes for that.
struct Run<'a> {
    model: &'a Model,
    config: &'a Config,
    size: Size,
    cluster: [f64; 2],
    /// The tiles for each multiprocessor, and the blocks that fit on one.
    load: f64,
    resident: f64,
}

/// The cache lines of a block's step.
#[derive(Clone, Copy, Default)]
struct Lines {
    /// Those that it receives, and those that it asks L2 for.
    received: f64,
    requested: f64,
    /// The cycles that they take to come in, and to leave L2: for the first tile along the output, and for the last.
    arriving: [f64; 2],
    leaving: [f64; 2],
}

impl Model {
    /// The cycles that a configuration takes.
    pub fn cycles(&self, config: &Config, size: Size) -> f64 {
        let resident = self.resident(config).into();
        let (model, config, size) = match config.stretch(self.arithmetic.factor.bytes()) {
            Some(unit) => (&self.swapped(), &self.stretched(config, size.swapped(), unit), size.swapped()),
            None => (self, config, size),
        };
        let load = tiles(config, size) * f64::from(config.splits) / self.usable(config) as f64;
        let run = Run { model, config, size, cluster: config.cluster().map(f64::from), load, resident };
        let lines = if config.is_dots() { Lines::default() } else { run.lines() };
        let busy = if config.is_dots() { run.dots() } else { run.busy(lines) + run.queueing() };
        overlapped(busy, run.memory(), OVERLAP) + run.launches(lines)
    }

    /// The multiprocessors that its blocks can have. Clusters of more than two do not fit all of a GPU.
    pub(super) fn usable(&self, config: &Config) -> usize {
        let is_large = config.cluster().iter().product::<u32>() > 2;
        (if is_large { self.sm_count * 10 / 11 } else { self.sm_count }).max(1) as usize
    }

    /// An elastic configuration with the width that [its tiles](super::Tiles) take, for the transpose of this size.
    fn stretched(&self, config: &Config, size: Size, unit: u32) -> Config {
        let ([rows, columns, depth], across) = (config.tile, config.cluster()[1] as usize);
        let fewest = size.mnk[1].div_ceil(columns as usize).next_multiple_of(across).max(1);
        let blocks = tiles(config, size) as usize * config.splits as usize;
        let idle = blocks.next_multiple_of(self.usable(config)) - blocks;
        let count = fewest + idle * fewest / blocks / across * across;
        let width = (size.mnk[1].div_ceil(count).max(1) as u32).next_multiple_of(unit);
        let tile = [rows, width, depth];
        let stages = (config.stages * self.stage_bytes(config.tile) / self.stage_bytes(tile)).min(config.most_stages());
        Config { tile, stages, ..*config }
    }
}

/// The time of two things that are done at once, and hinder each other less the higher the `order` is.
fn overlapped(a: f64, b: f64, order: f64) -> f64 {
    (a.powf(order) + b.powf(order)).powf(order.recip())
}

/// The tiles of all batches, in whole clusters.
pub(super) fn tiles(config: &Config, size: Size) -> f64 {
    let along =
        |dim: usize| size.mnk[dim].div_ceil(config.tile[dim] as usize).next_multiple_of(config.cluster()[dim] as usize);
    (size.batches as f64 * along(0) as f64 * along(1) as f64).max(1.0)
}

impl Run<'_> {
    fn is_portable(&self) -> bool {
        self.config.specialized().is_none()
    }

    /// Whether the operands are copied first.
    fn packs(&self) -> bool {
        self.config.reads == Reads::Vectors && self.size.unaligned_bytes > 0
    }

    /// The bytes of one load.
    fn piece(&self) -> f64 {
        self.config.reads.bytes(self.model.arithmetic.factor.bytes()).into()
    }

    /// Those of a tile's part of K.
    fn steps(&self) -> f64 {
        self.size.mnk[2].div_ceil(self.config.tile[2] as usize).div_ceil(self.config.splits as usize).max(1) as f64
    }

    /// Whether its blocks can start beside those of a kernel like it.
    fn has_room(&self) -> bool {
        2.0 * self.load <= self.resident
    }

    /// The steps that a block asks L2 for before it waits for the last kernel.
    fn prefetched(&self) -> f64 {
        if self.is_portable() { 0.0 } else { f64::from(self.config.stages).min(self.steps() - 1.0) }
    }

    /// The bytes that A has for each place along K in a row, and B in a column.
    fn operand_bytes(&self) -> [f64; 2] {
        [self.model.arithmetic.factor.bits(), self.model.arithmetic.b_bits].map(|bits| f64::from(bits) / 8.0)
    }

    /// The tiles that need the same part of A, or of B.
    fn readers(&self, operand: usize) -> f64 {
        self.size.mnk[1 - operand].div_ceil(self.config.tile[1 - operand] as usize) as f64
    }

    /// The cycles of a multiprocessor's arithmetic for each place along K.
    fn product(&self) -> f64 {
        let (arithmetic, [rows, columns, _]) = (self.model.arithmetic, self.config.tile.map(f64::from));
        let ([size, b_size], [down, across]) = (self.operand_bytes(), self.config.grid().map(f64::from));
        let (rate, read) = match self.config.tier {
            Tier::Hopper { .. } => {
                (WGMMA_RATE / size, (rows + rows / 64.0 * columns + FILLING * (rows + columns)) * size)
            }
            _ if arithmetic.is_wide() => (WIDE_RATE, rows * across * size + columns * down * b_size),
            _ => (MMA_RATE / size, rows * across * size + columns * down * b_size),
        };
        let conversion = columns * down * arithmetic.b_instructions.unwrap_or(0.0);
        let [arithmetic, reading] = [rows * columns / rate + conversion / LANE_RATE, read / SHARED_RATE];
        if matches!(self.config.tier, Tier::Hopper { .. }) {
            overlapped(arithmetic, reading, STEP_OVERLAP)
        } else {
            arithmetic.max(reading)
        }
    }

    /// Those of both operands.
    fn lines(&self) -> Lines {
        let [a, b] = [0, 1].map(|operand| self.lines_of(operand));
        let both = |a: [f64; 2], b: [f64; 2]| [a[0] + b[0], a[1] + b[1]];
        Lines {
            received: a.received + b.received,
            requested: a.requested + b.requested,
            arriving: both(a.arriving, b.arriving),
            leaving: both(a.leaving, b.leaving),
        }
    }

    fn lines_of(&self, operand: usize) -> Lines {
        let (Self { config, size, .. }, bytes) = (self, self.operand_bytes()[operand]);
        let (extent, side) = (size.mnk[operand] as f64, f64::from(config.tile[operand]));
        let is_along_k = self.model.arithmetic.orders[operand] == [Order::RowMajor, Order::ColumnMajor][operand];
        let pitch = ((size.mnk[if is_along_k { 2 } else { operand }] as f64 * bytes) as usize).next_multiple_of(16);
        let is_padded = self.packs() && pitch >= LONG_ROW;
        let straddling = if is_padded { 0.0 } else { 1.0 - f64::from(1 << pitch.trailing_zeros().min(7)) / 128.0 };
        let lines = f64::from(config.tile[2]) * bytes / 128.0;
        let (touched, share) = (lines * (1.0 + STRADDLE * straddling), side / self.cluster[1 - operand]);
        // Blocks that start together ask for the same lines at once.
        let peers = match self.cluster {
            _ if self.load > 1.0 => self.cluster[1 - operand],
            [1.0, 1.0] if straddling == 0.0 => 1.0 + MERGED,
            [down, 1.0] if down > 1.0 && operand == 0 && config.band == 1 => {
                1.0 + NEIGHBOURS * (self.readers(0).clamp(1.0, 16.0) - 1.0)
            }
            _ => self.cluster[1 - operand],
        };
        // What the tiles' origins are multiples of.
        let unit = match operand {
            _ if !self.model.is_ungrouped_gemm || !is_along_k || self.is_portable() => side,
            0 => PIECE_ROWS.into(),
            _ if config.is_elastic => 8.0,
            _ => f64::from(1 << (config.accumulator()[1] / self.model.gates).trailing_zeros().min(6)),
        };
        let outside = [side, side.max((extent / unit).ceil() * unit)].map(|reach| (reach - extent).clamp(0.0, share));
        let request = self.cluster[1 - operand] * touched / peers * REQUEST * self.load.min(1.0).sqrt();
        Lines {
            received: side * touched,
            requested: share * touched,
            arriving: outside.map(|outside| (side * RECEIVE + outside * OUTSIDE) * lines),
            leaving: outside.map(|outside| (share - outside) * request),
        }
    }

    /// The cycles of one step, where so many blocks are at work `together`.
    fn step(&self, lines: Lines, together: f64) -> f64 {
        let (config, [a_bytes, b_bytes]) = (self.config, self.operand_bytes());
        let [rows, columns, depth] = config.tile.map(f64::from);
        let (product, wait) =
            (depth * self.product(), LATENCY[usize::from(self.is_portable())] / f64::from(config.stages - 1));
        let promotes_alone =
            self.model.arithmetic.has_short_sums() && config.warps_per_accumulator() * config.teams() == config.warps();
        let stalled = product
            + if b_bytes < a_bytes { SCALES / together } else { 0.0 }
            + if promotes_alone { PROMOTION * columns } else { 0.0 };
        let beside = |loads| overlapped(stalled.max(wait.max(STEP + product / 2.0) / together), loads, STEP_OVERLAP);
        let cycles = if config.reads == Reads::Elements {
            // Its threads wait for their own loads.
            let elements = depth * (rows + columns);
            let wait = DIRECT_LATENCY[0] + DIRECT_LATENCY[1] * elements / f64::from(config.warps() * WARP);
            stalled + elements / DIRECT_RATE + wait / together
        } else if self.is_portable() {
            beside(depth * (rows * a_bytes + columns * b_bytes) / COPY_RATE[usize::from(config.reads == Reads::Words)])
        } else {
            let [usual, last] =
                [0, 1].map(|tile| beside(overlapped(lines.arriving[tile], lines.leaving[tile], STEP_OVERLAP)));
            usual + EDGE * (last - usual).max(0.0)
        };
        let is_lone = match config.tier {
            Tier::Hopper { .. } => config.tile[0] == 64,
            Tier::Portable { .. } => self.resident == 1.0 && self.steps() > f64::from(config.stages),
            _ => false,
        };
        let stalls = [(is_lone, LONE), (!self.is_portable() && config.stages <= 3, FEW_STAGES)];
        let stalls = stalls.into_iter().filter(|stall| stall.0).map(|stall| stall.1 * product).sum::<f64>();
        cycles + stalls + lines.requested * FETCH * (self.load / 4.0).min(1.0)
    }

    /// The cycles of a tile's epilogue and stores, and those of reading the epilogue's inputs.
    fn finish(&self) -> [f64; 2] {
        let Self { model, config, size, .. } = self;
        let (Cost { operations, bytes, .. }, gates, out_bytes) = match config.splits {
            1 => (model.epilogue, model.gates, model.out_bytes),
            _ => (Cost::default(), 1, model.sum_bytes() as u32),
        };
        let (unaligned, columns) = (usize::from(!model.aligned && config.splits == 1), config.tile[1] / gates);
        // A warp skips what lies outside the output.
        let inside = [0, 1].map(|dim| f64::from(config.tile[dim]).min(size.mnk[dim] as f64));
        let (store, elements) = match config.tier {
            _ if config.is_elastic => (ELASTIC_STORE[unaligned], f64::from(config.tile[0] * columns)),
            Tier::Hopper { .. } => {
                let pieces = 64 >> columns.trailing_zeros().min(6);
                (
                    WARPGROUP_STORE[unaligned] + NARROW_STORE[unaligned] * f64::from(pieces - 1),
                    f64::from(config.tile[0] * columns),
                )
            }
            _ => {
                let is_staged = config.accumulator()[1] / gates * out_bytes >= STAGED_LINE;
                (
                    if is_staged { WARP_STORE } else { REGISTER_STORE }[unaligned],
                    inside[0] * inside[1] / f64::from(gates),
                )
            }
        };
        // Across the rows of an input, a load takes half as many elements.
        let turned = if config.is_elastic { 2.0 } else { 1.0 };
        let checks = unaligned as f64 * f64::from(config.tile[0] * columns) * UNALIGNED_TILE;
        [(elements * (store + 1.5 * operations) + checks) / LANE_RATE, elements * bytes * turned / FRAGMENT_RATE]
    }

    /// The cycles that TMA takes for the zeros past the end of K.
    fn past_the_end(&self) -> f64 {
        let [rows, columns, depth] = self.config.tile.map(f64::from);
        let steps = self.size.mnk[2] as f64 / depth;
        let zeros = if self.is_portable() { 0.0 } else { (steps.ceil() - steps) * (rows + columns) };
        zeros * SHORT_LINE * self.load.min(1.0) / f64::from(self.config.splits)
    }

    /// Like [`Self::busy`], for dot products: what a block waits for, and the work of all.
    fn dots(&self) -> f64 {
        let (&Self { config, size, load, resident, .. }, [bytes, _]) = (self, self.operand_bytes());
        let ([rows, columns, depth], warps, steps) =
            (config.tile.map(f64::from), f64::from(config.warps()), self.steps());
        let (sums, each) = (rows * columns, depth / warps / f64::from(WARP));
        let loads = (rows + columns) * each * bytes / self.piece();
        // A narrow element is widened first.
        let products = (sums + rows + columns) * each;
        let waits = steps * (DOT_WAIT[0] + DOT_WAIT[1] * loads + DOT_WAIT[2] * products)
            + DOT_END[0] * sums
            + DOT_END[1] * warps;
        let work = DOT_BLOCK + warps / 4.0 * (steps * (DOT_WORK[0] * loads + products) + DOT_WORK[1] * sums);
        let reading = load * (rows + columns) * size.mnk[2] as f64 / f64::from(config.splits) * bytes / DOT_RATE;
        waits * (load / resident).max(1.0) + overlapped(load.ceil() * work, reading, OVERLAP)
    }

    /// The cycles that a multiprocessor is busy for.
    fn busy(&self, lines: Lines) -> f64 {
        let Self { model, config, size, load, resident, .. } = *self;
        let whole = if size.is_guess { load + 0.5 } else { load.ceil() };
        let waves = if load > 1.0 { LENT * load + (1.0 - LENT) * whole } else { 1.0 };
        let (steps, together, [finish, inputs]) = (self.steps(), waves.min(resident), self.finish());
        let products = steps * self.step(lines, together) + self.past_the_end();
        if config.teams() > 1 {
            // One team finishes while the other multiplies, and what it reads holds the other up.
            let (products, finish) = (products * (1.0 + DRIFT * (steps / 64.0).min(1.0)) + inputs / 4.0, TEAM * finish);
            waves * f64::max(products, (products + finish) / 2.0 + TURN) + finish + TILE
        } else if self.is_portable() {
            let piece = if config.reads == Reads::Words { self.piece() } else { 16.0 };
            let copies = f64::from(model.stage_bytes(config.tile)) / piece / f64::from(config.warps() * WARP);
            let start = TILE + COLD_CODE * (f64::from(config.sum_registers(4)) + copies);
            waves * (products + finish + inputs + start / together)
        } else {
            let crowding = if resident > 1.0 && load > 0.5 { 1.0 + CROWDED } else { 1.0 };
            waves * (products + finish + inputs + TILE / together) * crowding
        }
    }

    /// The cycles that the first wave's blocks wait in line for the same part of L2. Short rows share a cache line.
    fn queueing(&self) -> f64 {
        let readers = f64::max(self.readers(0) / self.cluster[1], self.readers(1) / self.cluster[0]);
        let rows = 128.0 / (self.size.mnk[2] as f64 * self.operand_bytes()[0]).clamp(16.0, 128.0);
        SAME_LINE[usize::from(self.is_portable())] * rows * readers / self.load.max(1.0)
    }

    /// The cycles that the GPU's memory is busy for.
    fn memory(&self) -> f64 {
        let (Self { model, config, size, load, .. }, bytes) = (self, self.operand_bytes());
        let ([m, n, k], in_flight) = (size.mnk.map(|size| size as f64), f64::from(config.tile[2] * config.stages));
        let read = |operand: usize| {
            let readers =
                if config.is_dots() { 1.0 } else { (self.readers(operand) / self.cluster[1 - operand]).ceil() };
            [m, n][operand] * k * bytes[operand] / size.repeats[operand]
                * (1.0 + REREAD * (1.0 - 1.0 / readers.max(1.0)))
        };
        let slower = match config.tier {
            Tier::Dots { .. } => SHORT_RUNS[1] * (512.0 / (in_flight * bytes[1])).min(1.0),
            _ => SHORT_RUNS[0] * (1024.0 / (in_flight * bytes[1])).min(1.0),
        };
        let runs = if k > in_flight { 1.0 + slower } else { 1.0 };
        // A prefetch is of use if the block is there early, and the operands are not the last kernel's results.
        let is_early = self.has_room() && config.splits == 1 && size.unaligned_bytes == 0;
        let left = if is_early { 1.0 - HEAD_START * self.prefetched() / self.steps() } else { 1.0 };
        let written = m * n / f64::from(model.gates) * (f64::from(model.out_bytes) + model.epilogue.bytes);
        size.batches as f64 * ((read(0) + read(1)) * runs * left + written * WRITES[usize::from(self.is_portable())])
            / (MEMORY_RATE * f64::from(model.sm_count))
            * (1.0 + FEW_READERS * (1.0 - load / load.ceil()))
    }

    /// The cycles of starting the kernel, and of the kernels before and after it.
    fn launches(&self, lines: Lines) -> f64 {
        let Self { model, config, size: Size { batches, mnk: [m, n, _], unaligned_bytes, .. }, .. } = *self;
        let (sms, rounds) = (f64::from(model.sm_count), f64::from(config.splits.div_ceil(PARTS_AT_ONCE)));
        let parts = batches as f64 * f64::from(config.splits) * m as f64 * n as f64 * model.sum_bytes() as f64;
        let inside = (m.min(config.tile[0] as usize) * n.min(config.tile[1] as usize)) as f64;
        let extras = [
            (!self.has_room(), GAP[usize::from(config.is_dots())] + PREFETCH * self.prefetched() * lines.received),
            (!self.is_portable(), PIPELINE + STAGE * f64::from(config.most_stages()) + LAST_STORE * inside),
            (self.cluster != [1.0; 2], CLUSTER),
            (config.is_elastic, ELASTIC),
            (config.splits > 1, PARTS + PARTS_ROUND * rounds + parts / (PARTS_RATE * sms)),
            (self.packs(), PACK + 2.0 * unaligned_bytes as f64 / (PACK_RATE * sms)),
        ];
        LAUNCH + extras.into_iter().filter(|extra| extra.0).map(|extra| extra.1).sum::<f64>()
    }
}
