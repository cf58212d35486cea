//! The class of a problem, and its geometry under the default configuration, and the others that it
//! allows.

use warploom_runtime::lang::WARP;
use warploom_runtime::{Result, ensure};

use super::capacity::{BLOCK, HELD_BYTES, held_bytes};
use super::geometry::{Geometry, choose_chunk, classify, widest_aligned};
use super::{Mode, Pressure, Problem, RowConfig};

/// The vectors that a thread has in flight if the line is long enough: enough to cover memory's
/// latency.
const VECTORS: usize = 4;
/// In a transposition: the elements that a thread moves at least, and the bytes of a line that a
/// block writes.
const TILE_ELEMENTS: usize = 8;
const TILE_BYTES: usize = 256;
/// Where lines lie across rows and are passed over once: the bytes of an input that a thread has in
/// flight.
const STREAMED_BYTES: usize = 128;

/// What an operator's closure allows.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    /// The most rows that one pass which streams takes.
    pub(super) together: usize,
    /// The fewest threads for a line, and the most blocks.
    pub(super) min_threads: usize,
    pub(super) max_cluster: usize,
}

/// A launch with fewer threads leaves much of a device idle, and is as slow as one thread's work.
const FEW_THREADS: usize = 1 << 16;

/// All of a geometry that follows from the problem, and the room that it leaves to a [`RowConfig`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct RowClass {
    /// Its threads, chunks, cluster and what follows from them are yet to be set.
    geometry: Geometry,
    mode: Mode,
    /// Rounded up to a power of two.
    rows: usize,
    parts: usize,
    /// The chunks of one part of a line.
    vectors: usize,
    /// The chunks that a thread has in flight if the line is long enough, and that it can hold.
    usual: usize,
    most: usize,
    /// The fewest threads for a line, and the most by default.
    threads: [usize; 2],
    max_cluster: usize,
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
        let lead_bytes = problem.lead_bytes();
        let across_rows = !is_tiled && mode != Mode::Pointwise && problem.lies_across_rows();
        let (chunk, peels) = if across_rows {
            let most = match mode {
                // Each row has exchanges of its own, so it takes more only where a thread holds lines
                // whole.
                Mode::Passes(_) => {
                    let operands = problem.slots.iter().flatten();
                    let narrowest = operands.map(|operand| operand.ty.bytes() as usize).min();
                    (32 / problem.width().next_power_of_two()).max(4 / narrowest.unwrap_or(4))
                }
                _ => limits.together,
            };
            let height = widest_aligned(problem, problem.row_axes - 1).min(most.max(1));
            ([height, 1], false)
        } else {
            choose_chunk(problem, mode, is_tiled)
        };
        let mut geometry = Geometry {
            axes: [problem.row_axes, problem.shape.len() - problem.row_axes],
            lead: problem.lead,
            chunk: chunk.map(|side| side as u32),
            is_tiled,
            across_rows,
            is_ordered: mode == Mode::Ordered,
            is_reversed: problem.is_reversed,
            first_sum: problem.first_sum,
            peels_last_span: mode == Mode::Parts,
            peels,
            ..Geometry::default()
        };
        let class = |operand| classify(problem, operand, &geometry);
        let classes = problem.slots.iter().map(|slot| slot.as_ref().map(class));
        geometry.classes = classes.collect();

        let held_bytes = held_bytes(problem, inputs) * chunk[0] * chunk[1];
        let most = match mode {
            // More rows in a block share the wait for its loads.
            _ if problem.first_sum.is_some() => (HELD_BYTES / held_bytes).clamp(1, 24),
            // Beside a peeled line, weights are read element by element, which takes registers too.
            Mode::Passes(pressure)
                if pressure == Pressure::High || peels && pressure != Pressure::Low =>
            {
                (HELD_BYTES * 3 / 4 / held_bytes).clamp(1, 24)
            }
            Mode::Ordered => (HELD_BYTES / held_bytes).clamp(1, 8),
            _ => (HELD_BYTES / held_bytes).clamp(1, 32),
        };
        // Single elements are small, so a thread needs more of them in flight.
        let usual = match (is_tiled, chunk) {
            (true, [rows, 1]) => (TILE_ELEMENTS / rows).clamp(1, most),
            (true, [rows, columns]) => (TILE_ELEMENTS / (rows * columns)).max(2),
            _ if geometry.is_ragged() => 1,
            _ if across_rows && matches!(mode, Mode::Passes(_)) => most,
            _ if across_rows => (STREAMED_BYTES / (chunk[0] * lead_bytes)).min(16).min(most),
            // The parts' states of a reduction are few, and each takes many registers to combine.
            _ if mode == Mode::Parts && inputs > 2 => most.min(2),
            _ if mode == Mode::Pointwise && inputs > 1 && chunk[1] >= 4 => VECTORS / 2,
            (false, _) => (VECTORS * 4 / chunk[1]).max(VECTORS).min(most),
        };
        let vectors = problem.part_length(parts).div_ceil(chunk[1]).max(1);

        let threads = match (is_tiled, across_rows) {
            (true, _) => [
                1,
                TILE_BYTES / (usual.min(2) * chunk[1] * lead_bytes).clamp(2, 32),
            ],
            (_, true) => {
                let lanes = problem.rows_per_block(mode) / chunk[0];
                [1, BLOCK / lanes.clamp(1, 64)]
            }
            // A few vectors within a sector go to one thread, and a longer line to enough threads to
            // read sectors whole.
            _ if !peels && vectors <= 4 && vectors * chunk[1] * lead_bytes <= 32 => [1, BLOCK],
            _ => [
                if peels {
                    2 * chunk[1]
                } else {
                    1 << vectors.min(8).ilog2()
                },
                BLOCK,
            ],
        };
        let suits_clusters = matches!(mode, Mode::Passes(_)) && !across_rows;
        Self {
            geometry,
            mode,
            rows: problem.rows().next_power_of_two(),
            parts,
            vectors,
            usual,
            most,
            threads: threads.map(|threads| threads.max(limits.min_threads)),
            max_cluster: if suits_clusters {
                limits.max_cluster
            } else {
                1
            },
        }
    }

    /// The chunks for so many threads in all: enough for the line if they can hold it.
    fn chunks(&self, threads: usize) -> usize {
        let chunks = self.vectors.div_ceil(threads);
        let fits = chunks
            <= if matches!(self.mode, Mode::Passes(_) | Mode::Ordered) {
                self.most
            } else {
                self.usual
            };
        // Rounded to a quarter of a power of two, all widths share a few kernels.
        if fits {
            chunks.next_multiple_of((chunks.next_power_of_two() / 8).max(1))
        } else {
            self.usual
        }
    }

    pub(super) fn default(&self) -> RowConfig {
        let Self {
            vectors,
            usual,
            most,
            threads: [least, most_threads],
            max_cluster,
            ..
        } = *self;
        let (mut threads, mut cluster) = (
            vectors
                .div_ceil(usual)
                .next_power_of_two()
                .max(least)
                .min(most_threads),
            1,
        );
        // A norm of one input has few blocks at work. Threads that are not full would keep too
        // little in flight, so each takes twice as much, or else a further block runs.
        let is_norm = self.mode == Mode::Passes(Pressure::Retrying)
            && threads > WARP as usize
            && 2 * usual <= most;
        let is_sparse = is_norm && 4 * vectors <= 3 * threads * usual;
        let is_doubled =
            is_sparse && threads > 2 * WARP as usize && 8 * vectors <= 5 * threads * usual;
        threads >>= usize::from(is_doubled);
        if matches!(self.mode, Mode::Passes(_))
            && !self.geometry.across_rows
            && vectors > threads * most
        {
            let blocks = vectors.div_ceil(threads * most).next_power_of_two();
            cluster = blocks.min(max_cluster);
            // Blocks of twice the size may still hold it, but then an SM has only one. That beats
            // streaming it from L2 only where a pass has much to compute again.
            threads *= if blocks == 2 * max_cluster
                && (max_cluster == 1 || self.mode == Mode::Passes(Pressure::Low))
            {
                2
            } else {
                1
            };
        }
        // The blocks of a cluster wait for each other, which a third block hides if there is room
        // for one. More than two wait so long that they had better hold less, and make room for a
        // fourth.
        let small = vectors.div_ceil(BLOCK * (most * 5 / 8).max(1));
        let is_small =
            self.mode == Mode::Passes(Pressure::Low) && cluster > 2 && small <= max_cluster;
        cluster = if is_small { small } else { cluster };
        let Geometry {
            axes,
            ref classes,
            peels,
            across_rows,
            ..
        } = self.geometry;
        let is_short = is_doubled || cluster == 1 && vectors <= threads * usual;
        let is_plain = is_short
            && axes == [1, 1]
            && classes.iter().flatten().count() <= 4
            && !peels
            && !across_rows;
        let blocks = match self.mode {
            _ if threads > BLOCK => 1,
            _ if is_small => 4,
            _ if self.geometry.first_sum.is_some() => 2,
            // A part waits for those before it, which other blocks hide.
            Mode::Ordered if self.parts > 1 && !across_rows => 3,
            Mode::Passes(Pressure::Low) if cluster > 1 => 3,
            // Left to itself, the assembler would give up a block or two for those few registers.
            Mode::Passes(Pressure::Retrying) if is_plain => 3 + u32::from(is_sparse && !is_doubled),
            Mode::Passes(Pressure::Usual | Pressure::Retrying)
                if cluster > 1 && vectors > threads * cluster * most && !peels =>
            {
                3
            }
            _ => 2,
        };
        RowConfig {
            threads: threads as u32,
            chunks: self.chunks(threads * cluster) as u32,
            cluster: cluster as u32,
            blocks,
        }
    }

    /// The default, and those near it.
    pub(super) fn candidates(&self) -> Vec<RowConfig> {
        let (default, mut candidates) = (self.default(), Vec::new());
        let is_wide = self.max_cluster > 1 && self.vectors > BLOCK * self.usual;
        for threads in [default.threads / 2, default.threads, default.threads * 2]
            .into_iter()
            .filter(|&threads| threads > 0)
        {
            for cluster in [1, 2, 3, 4, 5, 6, 8]
                .into_iter()
                .filter(|&cluster| cluster == 1 || is_wide)
            {
                let whole = self.vectors.div_ceil((threads * cluster) as usize);
                let chunks = match self.mode {
                    Mode::Passes(_) if whole <= 3 * self.most / 2 => vec![whole]
                        .into_iter()
                        .filter(|&whole| !is_wide || 2 * whole > self.usual)
                        .collect(),
                    Mode::Passes(_) if cluster as usize == self.max_cluster => {
                        vec![self.usual, 2 * self.usual]
                    }
                    Mode::Passes(_) => Vec::new(),
                    _ => [1, 2, 4, 8]
                        .map(|twice| (twice * self.usual / 2).clamp(1, whole))
                        .into(),
                };
                // Only a kernel that holds a line is short of registers.
                let others = if matches!(self.mode, Mode::Passes(_)) {
                    [768, 1024]
                } else {
                    [512; 2]
                };
                let sizes = [512, others[0], others[1]]
                    .map(|resident| (resident / threads.max(BLOCK as u32)).max(1));
                let with = |chunks: usize| {
                    sizes.map(|blocks| RowConfig {
                        threads,
                        chunks: chunks as u32,
                        cluster,
                        blocks,
                    })
                };
                candidates.extend(chunks.into_iter().flat_map(with));
            }
        }
        let is_new = |index: usize| {
            candidates[index] != default && !candidates[..index].contains(&candidates[index])
        };
        let others = (0..candidates.len())
            .filter(|&index| is_new(index))
            .map(|index| candidates[index]);
        [default]
            .into_iter()
            .chain(others.filter(|&config| self.geometry(config).is_ok()))
            .collect()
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
            && (1..=32).contains(&chunks)
            && (1..=most).contains(&cluster)
            && (cluster == 1 || threads >= WARP)
            && (1..=1024 / threads.max(BLOCK as u32)).contains(&blocks);
        ensure!(
            is_possible,
            "rows",
            "{config}: here threads are a power of two from {least} to {widest}, chunks 1 to 32, a cluster 1 to {most} blocks \
             of whole warps, and the blocks have 1024 threads at most"
        );
        let is_pointwise = self.mode == Mode::Pointwise;
        // Short lines come several at a time, unless their threads meet at barriers.
        let wanted = match self.geometry.across_rows {
            _ if self.rows * (threads as usize) < FEW_THREADS => 1,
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
        Ok(Geometry {
            chunks,
            threads,
            cluster,
            blocks_per_sm: blocks,
            rows: (BLOCK as u32 / threads).max(1),
            repeats: (wanted / chunks).clamp(1, 8),
            streams: !fits && !is_pointwise,
            has_parts: self.parts > 1 || !fits && is_pointwise,
            ..self.geometry.clone()
        })
    }
}
