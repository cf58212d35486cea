//! How long a configuration takes. The model counts one multiprocessor's cycles, at the [rates](super::rates) of an H100.

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{Element, Factor, Order, Target};
use warploom_runtime::{Device, Result};

use super::rates::*;
use crate::gemm::epilogue::{Cost, Fusion};
use crate::gemm::{Config, Input, Tier};

/// What a product multiplies, and how.
#[derive(Clone, Copy, Debug)]
pub struct Arithmetic {
    /// The type of A.
    pub factor: Type,
    /// The bits that B has for each place along K.
    pub b_bits: u32,
    /// How A and B lie in shared memory.
    pub orders: [Order; 2],
    /// Whether `f32`s are cut to TF32.
    pub tf32: bool,
    /// The instructions that each element of B takes on its way through registers, which rules `wgmma` out.
    pub b_instructions: Option<f64>,
    /// What the depth of a tile must be, and a multiple of each accumulator's width.
    pub block: Option<u32>,
}

impl Arithmetic {
    /// That of a [`Direct`](super::Direct) product.
    pub fn of<T: Factor>(orders: [Order; 2]) -> Self {
        Self { factor: T::TYPE, b_bits: T::TYPE.bits(), orders, tf32: false, b_instructions: None, block: None }
    }

    /// Whether it goes without tensor cores, or no faster with them.
    pub(super) fn is_wide(&self) -> bool {
        self.factor.bits() >= 32 && !self.tf32
    }

    pub(super) fn has_short_sums(&self) -> bool {
        matches!(self.factor, Type::E4M3 | Type::E5M2)
    }
}

/// The sizes of a run.
#[derive(Clone, Copy, Debug)]
pub struct Size {
    /// How many products there are.
    pub batches: usize,
    /// The M, N and K of each. A gated epilogue has an output of half that N.
    pub mnk: [usize; 3],
    /// The bytes of the operands that must be copied first, unless the kernel is direct.
    pub unaligned_bytes: usize,
}

impl Size {
    /// One with aligned operands.
    pub fn new(batches: usize, mnk: [usize; 3]) -> Self {
        Self { batches, mnk, unaligned_bytes: 0 }
    }
}

/// A device, and a kind of product on it.
#[derive(Clone, Copy, Debug)]
pub struct Model {
    pub(super) target: Target,
    sm_count: u32,
    pub(super) arithmetic: Arithmetic,
    pub(super) epilogue: Cost,
    pub(super) gates: u32,
    pub(super) out_bytes: u32,
    pub(super) aligned: bool,
}

impl Model {
    /// It traces the epilogue alone, to count its work, so a mistake in that shows here.
    pub fn new<S: Element, I: Input<O>, O: Element>(
        device: &Device,
        arithmetic: Arithmetic,
        fusion: &Fusion<S, I, O>,
    ) -> Result<Self> {
        let (target, sm_count, out_bytes) = (device.target(), device.sm_count(), O::TYPE.bytes());
        Ok(Self {
            target,
            sm_count,
            arithmetic,
            epilogue: fusion.cost(target)?,
            gates: fusion.gates(),
            out_bytes,
            aligned: true,
        })
    }

    /// The same for an output and inputs whose rows are `aligned` to 16 bytes, as they are by default, or are not.
    #[must_use]
    pub fn with_aligned(self, aligned: bool) -> Self {
        Self { aligned, ..self }
    }

    /// What tells its epilogue from others, for the tuning file.
    pub fn epilogue_name(&self) -> String {
        format!("gates={} operations={:.0} bytes={}", self.gates, self.epilogue.operations, self.epilogue.bytes)
    }

    /// The fastest of these configurations, each with its best number of splits if K `may_split`.
    pub fn best(&self, configs: impl IntoIterator<Item = Config>, size: Size, may_split: bool) -> Option<Config> {
        let splits = |config| [Some(config), may_split.then(|| self.split(config, size)).flatten()];
        let timed = configs.into_iter().flat_map(splits).flatten().map(|config| (self.cycles(&config, size), config));
        timed.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, config)| config)
    }

    /// The configuration with as many splits as fill the device, if it has room for more than one.
    pub fn split(&self, config: Config, size: Size) -> Option<Config> {
        let blocks = self.sm_count * if config.specialized().is_some() { 1 } else { self.resident(&config) };
        let steps = size.mnk[2].div_ceil(config.tile[2] as usize);
        let splits = ((f64::from(blocks) / tiles(&config, size)) as usize).min(steps / 2) as u32;
        let has_teams = config.specialized().is_some_and(|(consumers, _)| consumers.teams > 1);
        (splits > 1 && !has_teams).then_some(Config { splits, ..config })
    }

    /// The shared memory of one stage.
    pub(super) fn stage_bytes(&self, [m, n, k]: [u32; 3]) -> u32 {
        (m * self.arithmetic.factor.bits() + n * self.arithmetic.b_bits) * k / 8
    }

    pub(super) fn sum_bytes(&self) -> usize {
        self.arithmetic.factor.bytes().max(4) as usize
    }

    /// The blocks that fit on a multiprocessor.
    fn resident(&self, config: &Config) -> u32 {
        let warps = config.warps() + 4 * u32::from(config.specialized().is_some());
        let by_registers = 2048 / (warps * (config.sum_registers(self.sum_bytes()) * 5 / 4 + 64));
        let by_memory = self.target.shared_bytes() / (config.stages * self.stage_bytes(config.tile) + 1024);
        if warps > 8 { 1 } else { by_registers.min(by_memory).max(1) }
    }

    /// The cycles of a multiprocessor's arithmetic for each place along K.
    fn product(&self, config: &Config) -> f64 {
        let (Self { arithmetic, .. }, [rows, columns, _]) = (self, config.tile.map(f64::from));
        let (size, [down, across]) = (f64::from(arithmetic.factor.bytes()), config.grid().map(f64::from));
        let b_size = f64::from(arithmetic.b_bits) / 8.0;
        let (rate, read) = match config.tier {
            Tier::Hopper { .. } => (WGMMA_RATE / size, (rows + rows / 64.0 * columns) * size),
            _ if arithmetic.is_wide() => (WIDE_RATE, rows * across * size + columns * down * b_size),
            _ => (MMA_RATE / size, rows * across * size + columns * down * b_size),
        };
        let conversion = columns * down * arithmetic.b_instructions.unwrap_or(0.0);
        f64::max(rows * columns / rate + conversion / LANE_RATE, read / SHARED_RATE)
    }

    /// The bytes that A has for each place along K in a row, and B in a column.
    fn operand_bytes(&self) -> [f64; 2] {
        [self.arithmetic.factor.bits(), self.arithmetic.b_bits].map(|bits| f64::from(bits) / 8.0)
    }

    /// The cycles of one step, for so many tiles to each multiprocessor, of which some are there `together`.
    fn step(&self, config: &Config, size: Size, load: f64, together: f64) -> f64 {
        let (depth, peers) = (f64::from(config.tile[2]), cluster(config));
        let (mut received, mut requests, mut outside, mut copies) = (0.0, 0.0, 0.0, 0.0);
        for (operand, bytes) in self.operand_bytes().into_iter().enumerate() {
            let (extent, side) = (size.mnk[operand] as f64, f64::from(config.tile[operand]));
            let is_along_k = self.arithmetic.orders[operand] == [Order::RowMajor, Order::ColumnMajor][operand];
            let pitch = ((size.mnk[if is_along_k { 2 } else { operand }] as f64 * bytes) as usize).next_multiple_of(16);
            let (lines, straddling) =
                (depth * bytes / 128.0, 1.0 - f64::from(1 << pitch.trailing_zeros().min(7)) / 128.0);
            received += side * lines * (1.0 + STRADDLE * straddling);
            requests += side.min(extent) * lines * (1.0 + STRADDLE * straddling) / f64::from(peers[1 - operand]);
            outside += (side - extent).max(0.0) * lines;
            copies += side.min(extent);
        }
        let cold = ((size.mnk[0] + size.mnk[1]) as f64 * size.batches as f64 / (tiles(config, size) * copies.max(1.0)))
            .min(1.0);
        let (loaded, wait) = match config.direct {
            true => (depth * f64::from(config.tile[0] + config.tile[1]) / DIRECT_RATE, DIRECT_LATENCY),
            false => (
                received * RECEIVE + requests * REQUEST + outside * OUTSIDE,
                (LATENCY + cold * COLD_LATENCY) / f64::from(config.stages - 1),
            ),
        };
        let product = depth * self.product(config);
        product.max(loaded).max(wait.max(STEP + product / 2.0) / together) + requests * FETCH * load.min(1.0)
    }

    /// The cycles that a multiprocessor is busy for, with so many tiles, and room for so many blocks.
    fn busy(&self, config: &Config, size: Size, load: f64, resident: f64) -> f64 {
        let waves = if load > 1.0 { LENT * load + (1.0 - LENT) * load.ceil() } else { 1.0 };
        let (together, steps) = (
            waves.min(resident),
            size.mnk[2].div_ceil(config.tile[2] as usize).div_ceil(config.splits as usize).max(1),
        );
        let products = steps as f64 * self.step(config, size, load, together);

        let (Cost { operations, bytes }, columns) =
            (if config.splits > 1 { Cost::default() } else { self.epilogue }, config.tile[1] / self.gates);
        let store = match config.tier {
            _ if !self.aligned && config.splits == 1 => UNALIGNED_STORE,
            Tier::Hopper { .. } => STORE + NARROW_STORE * f64::from((64 >> columns.trailing_zeros().min(6)) - 1),
            _ => REGISTER_STORE,
        };
        let elements = f64::from(config.tile[0] * columns);
        let finish = elements * (store + 1.5 * operations) / LANE_RATE;
        match config.specialized() {
            // One team finishes while the other multiplies, and what it reads holds the other up.
            Some((consumers, _)) if consumers.teams > 1 => {
                let (products, finish) = (products + elements * bytes / FRAGMENT_RATE / 4.0, TEAM * finish);
                waves * f64::max(products, (products + finish) / 2.0) + finish
            }
            specialized => {
                let crowding = if specialized.is_some() && resident > 1.0 && load > 0.5 { 1.0 + CROWDED } else { 1.0 };
                waves * (products + finish + elements * bytes / FRAGMENT_RATE + TILE / together) * crowding
            }
        }
    }

    /// The cycles that a configuration takes.
    pub fn cycles(&self, config: &Config, size: Size) -> f64 {
        let ([m, n, k], [a_bytes, b_bytes]) = (size.mnk.map(|size| size as f64), self.operand_bytes());
        let (sms, splits, batches) = (f64::from(self.sm_count), f64::from(config.splits), size.batches as f64);
        // Clusters of four do not fit all of a GPU.
        let (blocks, resident) = (cluster(config).iter().product::<u32>(), f64::from(self.resident(config)));
        let load = tiles(config, size) * splits / if blocks > 2 { sms * 10.0 / 11.0 } else { sms };
        let busy = self.busy(config, size, load, resident);

        let read = k * (m * a_bytes + n * b_bytes) * (1.0 + SHORT_RUNS * 128.0 / (f64::from(config.tile[2]) * b_bytes));
        let written = m * n / f64::from(self.gates) * (f64::from(self.out_bytes) + self.epilogue.bytes);
        let memory =
            batches * (read + written) / (MEMORY_RATE * sms) * (1.0 + FEW_READERS * (1.0 - load / load.ceil()));
        let extras = [
            (2.0 * load > resident, GAP),
            (blocks > 1, CLUSTER),
            (config.splits > 1, PARTS + batches * splits * m * n * self.sum_bytes() as f64 / (PARTS_RATE * sms)),
            (!config.direct && size.unaligned_bytes > 0, PACK + 2.0 * size.unaligned_bytes as f64 / (PACK_RATE * sms)),
        ];
        let extra: f64 = extras.into_iter().filter(|extra| extra.0).map(|extra| extra.1).sum();
        LAUNCH + busy.max(memory) + EXPOSED * busy.min(memory) + extra
    }
}

fn cluster(config: &Config) -> [u32; 2] {
    config.specialized().map_or([1; 2], |(_, cluster)| cluster)
}

fn tiles(config: &Config, size: Size) -> f64 {
    let cluster = cluster(config);
    let along = |dim: usize| size.mnk[dim].div_ceil(config.tile[dim] as usize).next_multiple_of(cluster[dim] as usize);
    (size.batches as f64 * along(0) as f64 * along(1) as f64).max(1.0)
}
