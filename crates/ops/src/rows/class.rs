//! The class of a problem, and its geometry under a configuration.

use warploom_runtime::lang::WARP;
use warploom_runtime::{Result, ensure};

use super::capacity::{BLOCK, HELD_BYTES, held_bytes};
use super::geometry::{Geometry, LINE_BYTES, SECTOR_BYTES};
use super::staging::{Staging, staged_chunks};
use super::{Mode, Pressure, Problem, RowConfig};

/// The vectors that a thread has in flight if the line is long enough: enough to cover memory's
/// latency.
const VECTORS: usize = 4;
/// The most chunks that a thread has at once.
pub(super) const MAX_CHUNKS: usize = 32;
/// In a transposition: the elements that a thread moves at least, and the bytes of a line that a
/// block writes.
const TILE_ELEMENTS: usize = 8;
const TILE_BYTES: usize = 256;
/// Where lines lie across rows and are passed over once: the bytes of an input that a thread has in
/// flight, and the most loads of all operands.
const STREAMED_BYTES: usize = 128;
const STREAMED_LOADS: usize = 96;

/// What an operator's closure allows.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    /// The most rows that one pass which streams takes.
    pub(super) together: usize,
    /// The fewest threads for a line, and the most blocks.
    pub(super) min_threads: usize,
    pub(super) max_cluster: usize,
    /// Whether it writes none of its inputs, and of any other slot that has the line's axes and may be
    /// written, writes every element and reads none. Of a pointwise one, that is said of its lead alone.
    pub(super) fills_outputs: bool,
    /// Whether a line's threads must not depend on the number of rows, lest its rounding does. A lone
    /// row is always dense, so that fails for short lines with gaps between them.
    pub(super) is_batch_invariant: bool,
}

/// A launch with fewer threads leaves much of a device idle, and is as slow as one thread's work.
const FEW_THREADS: usize = 1 << 16;
/// With fewer still, each thread had better have as little as possible.
const TOO_FEW_THREADS: usize = 1 << 14;

/// All of a geometry that follows from the problem, and the room that it leaves to a [`RowConfig`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct RowClass {
    /// Its threads, chunks, cluster and what follows from them are yet to be set.
    pub(super) geometry: Geometry,
    pub(super) mode: Mode,
    /// Rounded up to a power of two.
    rows: usize,
    pub(super) parts: usize,
    /// The chunks of one part of a line.
    pub(super) vectors: usize,
    /// The chunks that a thread has in flight if the line is long enough, and that it can hold.
    pub(super) usual: usize,
    pub(super) most: usize,
    /// The fewest threads for a line, and the most by default.
    pub(super) threads: [usize; 2],
    /// Whether the closure asks for several threads, which then meet at barriers of its own.
    is_cooperative: bool,
    pub(super) max_cluster: usize,
}

impl RowClass {
    /// That of a problem whose first `inputs` slots are read in full, and whose lines have so many
    /// `parts`.
    pub(super) fn new(
        problem: &Problem,
        mode: Mode,
        [inputs, parts]: [usize; 2],
        is_tiled: bool,
        limits: Limits,
    ) -> Self {
        let has_rows = limits.is_batch_invariant || problem.rows() > 1;
        let may_stage = has_rows && !is_tiled && parts == 1 && limits.min_threads == 1;
        let is_known = |slot| {
            limits.fills_outputs
                && (mode != Mode::Pointwise || slot < inputs || slot == problem.lead)
        };
        let staging = may_stage
            .then(|| Staging::of(problem, mode, inputs, &is_known))
            .flatten();
        let in_tiles = staging.as_ref().map(|staging| staging.in_tiles(problem));
        let problem = in_tiles.as_ref().unwrap_or(problem);
        let mut geometry = Geometry::of(problem, mode, is_tiled, limits.together);
        if let Some(staging) = &staging {
            staging.mark(&mut geometry);
        }
        let suits_clusters = matches!(mode, Mode::Passes(_)) && !geometry.across_rows;
        let mut class = Self {
            mode,
            rows: problem.rows().next_power_of_two(),
            parts,
            vectors: problem
                .part_length(parts)
                .div_ceil(geometry.chunk[1] as usize)
                .max(1),
            usual: 1,
            most: 1,
            threads: [1; 2],
            is_cooperative: limits.min_threads > 1,
            max_cluster: if suits_clusters {
                limits.max_cluster
            } else {
                1
            },
            geometry,
        };
        class.most = class.most_chunks(problem, inputs);
        class.usual = class.usual_chunks(problem, inputs);
        let threads = staging.map_or_else(|| class.thread_range(problem), |it| [it.threads; 2]);
        class.threads = threads.map(|threads| threads.max(limits.min_threads));

        let is_small =
            problem.rows().saturating_mul(parts * class.vectors) < TOO_FEW_THREADS * class.usual;
        // With no input of its own, a kernel only combines what others have summed.
        let is_invariant = limits.is_batch_invariant && inputs > 0;
        if is_small && !is_invariant {
            class.usual = class.usual.min(class.vectors.div_ceil(threads[1]));
        }
        class
    }

    fn chunk(&self) -> [usize; 2] {
        self.geometry.chunk.map(|side| side as usize)
    }

    /// Whether it makes several passes and writes no line. What is done once for a row then weighs more,
    /// and nothing is stored in parts of sectors.
    fn only_reads(&self, problem: &Problem) -> bool {
        matches!(self.mode, Mode::Passes(_)) && !problem.writes_lines()
    }

    fn most_chunks(&self, problem: &Problem, inputs: usize) -> usize {
        let [height, width] = self.chunk();
        let held_bytes = held_bytes(problem, inputs) * height * width;
        match self.mode {
            _ if self.geometry.is_staged() => MAX_CHUNKS,
            // More rows in a block share the wait for its loads.
            _ if problem.first_sum.is_some() => (HELD_BYTES / held_bytes).clamp(1, 24),
            // Beside a peeled line, weights are read element by element, which takes registers too.
            Mode::Passes(pressure)
                if pressure == Pressure::High
                    || self.geometry.peels && pressure != Pressure::Low =>
            {
                (HELD_BYTES * 3 / 4 / held_bytes).clamp(1, 24)
            }
            Mode::Ordered => (HELD_BYTES / held_bytes).clamp(1, 8),
            _ => (HELD_BYTES / held_bytes).clamp(1, MAX_CHUNKS),
        }
    }

    fn usual_chunks(&self, problem: &Problem, inputs: usize) -> usize {
        let Self {
            ref geometry,
            mode,
            most,
            ..
        } = *self;
        let [height, width] = self.chunk();
        // Single elements are small, so a thread needs more of them in flight.
        let for_latency = (VECTORS * 4 / width).max(VECTORS);
        match mode {
            _ if geometry.is_tiled && width == 1 => (TILE_ELEMENTS / height).clamp(1, most),
            _ if geometry.is_tiled => (TILE_ELEMENTS / (height * width)).max(2),
            _ if geometry.is_ragged() => 1,
            Mode::Passes(_) if geometry.across_rows => most,
            _ if geometry.across_rows => {
                let along_line = problem
                    .slots
                    .iter()
                    .flatten()
                    .filter(|it| problem.steps(it)[1] != 0);
                let by_loads = (STREAMED_LOADS / along_line.count().max(1)).clamp(1, 16);
                (STREAMED_BYTES / (height * problem.lead_bytes()))
                    .min(1 << by_loads.ilog2())
                    .min(most)
            }
            // The parts' states of a reduction are few, and each takes many registers to combine.
            Mode::Parts if inputs > 2 => most.min(2),
            Mode::Pointwise if inputs > 1 && width >= 4 => VECTORS / 2,
            _ if self.only_reads(problem) => for_latency.max(2 * VECTORS).min(most),
            _ => for_latency.min(most),
        }
    }

    fn thread_range(&self, problem: &Problem) -> [usize; 2] {
        let Self {
            ref geometry,
            vectors,
            ..
        } = *self;
        let [height, width] = self.chunk();
        let vector_bytes = width * problem.lead_bytes();
        let groups = problem.rows().div_ceil(height).next_power_of_two();
        if geometry.is_tiled {
            let for_runs = TILE_BYTES / (self.usual.min(2) * vector_bytes).clamp(2, 32);
            return [1, for_runs.max(BLOCK / groups)];
        }
        if geometry.across_rows {
            let side_by_side = problem.rows_per_block(self.mode);
            let most = BLOCK / (side_by_side / height).clamp(1, 64);
            // The threads of a line must meet, so it has no more than fill the device.
            let to_fill = (2 * FEW_THREADS / groups.saturating_mul(self.parts)).next_power_of_two();
            let is_wide = side_by_side * problem.lead_bytes() >= LINE_BYTES as usize;
            return [
                1,
                if geometry.is_reduction && is_wide {
                    most.min(to_fill)
                } else {
                    most
                },
            ];
        }
        // A few vectors within a sector go to one thread, and a longer line to enough threads to read
        // sectors whole.
        let least = match vectors {
            _ if geometry.peels => 2 * width,
            ..=4 if vectors * vector_bytes <= SECTOR_BYTES => 1,
            _ if self.only_reads(problem) && 2 * vector_bytes >= SECTOR_BYTES => 2,
            _ => 1 << vectors.min(8).ilog2(),
        };
        [least, BLOCK]
    }

    /// What the tuning file calls it, after the operator's name.
    pub(super) fn name(&self) -> String {
        let Geometry {
            classes,
            chunk: [height, width],
            is_tiled,
            across_rows,
            peels,
            ..
        } = &self.geometry;
        let types = Vec::from_iter(
            classes
                .iter()
                .map(|class| class.map_or("-".into(), |class| class.ty.to_string())),
        );
        let flags = [
            (is_tiled, " transposed"),
            (across_rows, " across-rows"),
            (peels, " unaligned"),
            (&self.geometry.is_staged(), " staged"),
        ];
        let name = format!(
            "{} rows={} vectors={} of {height}x{width}",
            types.join(","),
            self.rows,
            self.vectors
        );
        flags
            .into_iter()
            .filter(|flag| *flag.0)
            .fold(name, |name, flag| name + flag.1)
    }

    pub(super) fn geometry(&self, config: RowConfig) -> Result<Geometry> {
        let (
            RowConfig {
                threads,
                chunks,
                cluster,
                blocks,
            },
            least,
            most,
        ) = (config, self.threads[0] as u32, self.max_cluster as u32);
        let widest = if self.geometry.across_rows {
            BLOCK as u32
        } else {
            1024
        };
        let is_possible = threads.is_power_of_two()
            && (least..=widest).contains(&threads)
            && (1..=MAX_CHUNKS as u32).contains(&chunks)
            && (1..=most).contains(&cluster)
            && (cluster == 1 || threads >= WARP)
            && (1..=1024 / threads.max(BLOCK as u32)).contains(&blocks);
        ensure!(
            is_possible,
            "rows",
            "{config}: here threads are a power of two from {least} to {widest}, chunks 1 to {MAX_CHUNKS}, a cluster 1 to {most} blocks \
             of whole warps, and the blocks have 1024 threads at most"
        );
        let is_pointwise = self.mode == Mode::Pointwise;
        // Short lines come several at a time, unless their threads meet at barriers.
        let wanted = match self.geometry.across_rows {
            _ if self.is_cooperative || self.rows * (threads as usize) < FEW_THREADS => 1,
            false if threads <= WARP => self.usual as u32,
            true if threads == 1 => self.usual as u32 / 2,
            _ => 1,
        };
        let fits = (threads * cluster * chunks) as usize >= self.vectors;
        ensure!(
            self.geometry.first_sum.is_none() || fits && threads <= BLOCK as u32,
            "rows",
            "{config}: here a line must be held, by up to {BLOCK} threads in each block"
        );
        let geometry = Geometry {
            chunks,
            threads,
            cluster,
            blocks_per_sm: blocks,
            rows: (BLOCK as u32 / threads).max(1),
            repeats: (wanted.min(staged_chunks(&self.geometry)) / chunks).clamp(1, 8),
            streams: !fits && !is_pointwise
                || self.geometry.has_runs() && chunks >= 4 && threads > 1,
            has_parts: self.parts > 1 || !fits && is_pointwise,
            ..self.geometry.clone()
        };
        let is_tight = (threads * chunks) as usize <= 2 * self.vectors;
        ensure!(
            !geometry.is_staged() || fits && is_tight && cluster == 1 && threads == least,
            "rows",
            "{config}: here {least} threads of one block must hold a line, with little to spare"
        );
        Ok(geometry)
    }
}
