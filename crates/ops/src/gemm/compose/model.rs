//! How long a configuration takes. The model counts one multiprocessor's cycles, at rates fitted on an H100.

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{Element, Factor, Order, Target};
use warploom_runtime::{Device, Result};

use crate::gemm::epilogue::{Cost, Fusion};
use crate::gemm::{Config, Input, Tier};

/// The bytes of A that a multiprocessor's tensor cores multiply by one column in a cycle, by `wgmma`.
const WGMMA_RATE: f64 = 4096.0;
/// Likewise by `mma.sync`.
const MMA_RATE: f64 = 2304.0;
/// Its multiply-adds of `f32` or `f64` in a cycle.
const WIDE_RATE: f64 = 110.0;
/// The bytes that it reads from shared memory in a cycle, and the threads that it gives an instruction to.
const LANE_RATE: f64 = 128.0;
/// The cycles that 128 bytes take to reach its shared memory, and those that it takes more if it asks for them itself.
const RECEIVE: f64 = 1.6;
const REQUEST: f64 = 0.8;
/// How much more a row costs if it lies in two cache lines.
const STRADDLE: f64 = 0.7;
/// The cycles that the power of one request to L2 costs it.
const FETCH: f64 = 0.32;
/// The elements that reach its shared memory in a cycle if each is loaded by itself.
const DIRECT_RATE: f64 = 10.0;
/// The bytes of fragments that it reads from global memory in a cycle.
const FRAGMENT_RATE: f64 = 32.0;
/// Its share of the bytes that the GPU's memory moves in a cycle.
const MEMORY_RATE: f64 = 13.0;
/// The cycles until a load arrives.
const LATENCY: f64 = 1200.0;
/// The cycles that a step's barriers take.
const STEP: f64 = 100.0;
/// The cycles that a kernel takes to do nothing.
const LAUNCH: f64 = 2200.0;
/// Those that it takes more if its blocks cannot start beside those of the kernel before.
const GAP: f64 = 1500.0;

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
        f64::max(rows * columns / rate + conversion / LANE_RATE, read / LANE_RATE)
    }

    /// The cycles that a configuration takes.
    pub fn cycles(&self, config: &Config, size: Size) -> f64 {
        let ([m, n, k], [rows, columns, depth]) = (size.mnk.map(|size| size as f64), config.tile.map(f64::from));
        let (a_size, b_size) = (f64::from(self.arithmetic.factor.bytes()), f64::from(self.arithmetic.b_bits) / 8.0);
        let (all, splits, batches) = (f64::from(self.sm_count), f64::from(config.splits), size.batches as f64);
        let peers = config.specialized().map_or([1; 2], |(_, cluster)| cluster).map(f64::from);
        // Clusters of four do not fit all of a GPU.
        let sms = if peers[0] * peers[1] > 2.0 { all * 10.0 / 11.0 } else { all };
        let (load, resident) = (tiles(config, size) * splits / sms, f64::from(self.resident(config)));
        // A full GPU runs at its power limit, so the multiprocessors that sit out a last wave lend the others some speed.
        let waves = if load > 1.0 { (load + 3.0 * load.ceil()) / 4.0 } else { 1.0 };
        let together = waves.min(resident);

        let lines = |operand: usize, extent: f64, bytes: f64| {
            let is_along_k = self.arithmetic.orders[operand] == [Order::RowMajor, Order::ColumnMajor][operand];
            let pitch = ((size.mnk[if is_along_k { 2 } else { operand }] as f64 * bytes) as usize).next_multiple_of(16);
            let straddling = 1.0 - f64::from(1 << pitch.trailing_zeros().min(7)) / 128.0;
            extent * depth * bytes / 128.0 * (1.0 + STRADDLE * straddling)
        };
        let [of_a, of_b] = [lines(0, rows, a_size), lines(1, columns, b_size)];
        let requests = of_a * (m / rows).min(1.0) / peers[1] + of_b * (n / columns).min(1.0) / peers[0];
        let (loaded, wait) = match config.direct {
            true => (depth * (rows + columns) / DIRECT_RATE, LATENCY),
            false => ((of_a + of_b) * RECEIVE + requests * REQUEST, LATENCY / f64::from(config.stages - 1)),
        };
        let product = depth * self.product(config);
        let step = product.max(loaded).max(wait.max(STEP + product / 2.0) / together) + requests * FETCH;
        let products = ((k / depth).ceil() / splits).ceil().max(1.0) * step;

        let Cost { operations, bytes } = if config.splits > 1 { Cost::default() } else { self.epilogue };
        let (elements, stores) = (rows * columns / f64::from(self.gates), if self.aligned { 3.0 } else { 12.0 });
        let finish = elements * (stores + 1.5 * operations) / LANE_RATE;
        let busy = if config.specialized().is_some_and(|(consumers, _)| consumers.teams > 1) {
            // One team finishes while the other multiplies, with half the threads, and what it reads holds the other up.
            let (products, finish) = (products + elements * bytes / FRAGMENT_RATE, 1.5 * finish);
            waves * f64::max(products, (products + finish) / 2.0) + finish
        } else {
            waves * (products + finish + 2.0 * STEP / together)
        };

        let outputs = m * n / f64::from(self.gates) * (f64::from(self.out_bytes) + self.epilogue.bytes);
        let memory = batches * (k * (m * a_size + n * b_size) + outputs) / (MEMORY_RATE * all);
        let extra = |bytes: f64| if bytes > 0.0 { LAUNCH + LATENCY + bytes / (MEMORY_RATE * all) } else { 0.0 };
        let parts = if config.splits > 1 { batches * splits * m * n * self.sum_bytes() as f64 } else { 0.0 };
        let copies = if config.direct { 0.0 } else { 2.0 * size.unaligned_bytes as f64 };
        let gap = if 2.0 * load <= resident { 0.0 } else { GAP };
        let start = LAUNCH + LATENCY + gap + if peers == [1.0; 2] { 0.0 } else { 4.0 * STEP };
        start + busy.max(memory) + 0.1 * busy.min(memory) + extra(parts) + extra(copies)
    }
}

fn tiles(config: &Config, size: Size) -> f64 {
    let cluster = config.specialized().map_or([1; 2], |(_, cluster)| cluster);
    let along = |dim: usize| size.mnk[dim].div_ceil(config.tile[dim] as usize).next_multiple_of(cluster[dim] as usize);
    (size.batches as f64 * along(0) as f64 * along(1) as f64).max(1.0)
}
