//! The default configuration of a class, and the others that are worth timing.

use warploom_runtime::lang::WARP;

use super::capacity::BLOCK;
use super::class::RowClass;
use super::geometry::Geometry;
use super::{Mode, Pressure, RowConfig};

impl RowClass {
    /// The chunks for so many threads in all: enough for the line if they can hold it.
    fn chunks(&self, threads: usize) -> usize {
        let chunks = self.vectors.div_ceil(threads);
        let fits = chunks
            <= if matches!(self.mode, Mode::Passes(_) | Mode::Ordered) || self.geometry.is_staged()
            {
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
}
