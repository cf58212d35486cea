//! A kind of product on a device, and the choice among its configurations.

use std::iter::successors;

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{Element, Factor, Order, Target, WARP};
use warploom_runtime::{Device, Result};

use super::cycles::tiles;
use super::loader::swapped;
use super::parts::PARTS_AT_ONCE;
use crate::gemm::epilogue::{Cost, Fusion};
use crate::gemm::{Config, Input, Reads};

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
    /// Whether the factors are multiplied as they are, with no closure or scale, so that dot products can do without the main loop.
    pub is_plain: bool,
}

impl Arithmetic {
    /// That of a [`Direct`](super::Direct) product.
    pub fn of<T: Factor>(orders: [Order; 2]) -> Self {
        Self {
            factor: T::TYPE,
            b_bits: T::TYPE.bits(),
            orders,
            tf32: false,
            b_instructions: None,
            block: None,
            is_plain: true,
        }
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
    /// The bytes of the operands that must be copied first, for a kernel that reads vectors.
    pub unaligned_bytes: usize,
    /// How often each element in memory appears in A, and in B: more than once for the patches of a convolution.
    pub repeats: [f64; 2],
    /// Whether M is only a guess, so that nothing is known of how full the last wave of tiles is.
    pub is_guess: bool,
}

impl Size {
    /// One with aligned operands.
    pub fn new(batches: usize, mnk: [usize; 3]) -> Self {
        Self { batches, mnk, unaligned_bytes: 0, repeats: [1.0; 2], is_guess: false }
    }

    /// Those of the product's transpose.
    pub(super) fn swapped(self) -> Self {
        let ([m, n, k], [a, b]) = (self.mnk, self.repeats);
        Self { mnk: [n, m, k], repeats: [b, a], ..self }
    }
}

/// A device, and a kind of product on it.
#[derive(Clone, Copy, Debug)]
pub struct Model {
    pub(super) target: Target,
    pub(super) sm_count: u32,
    pub(super) arithmetic: Arithmetic,
    pub(super) epilogue: Cost,
    pub(super) gates: u32,
    pub(super) out_bytes: u32,
    pub(super) aligned: bool,
    pub(super) depth: usize,
    /// Whether its kernels can be elastic, and have tiles that stay inside the matrices along both axes.
    pub(super) is_ungrouped_gemm: bool,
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
            depth: usize::MAX,
            is_ungrouped_gemm: false,
        })
    }

    /// The same for an output and inputs whose rows are `aligned` to 16 bytes, as they are by default, or are not.
    #[must_use]
    pub fn with_aligned(self, aligned: bool) -> Self {
        Self { aligned, ..self }
    }

    /// The same for products whose K is no more than this. A short one suits shallower tiles.
    #[must_use]
    pub fn with_depth(self, depth: usize) -> Self {
        Self { depth, ..self }
    }

    /// The same for the product's transpose, whose factors are [`Swapped`](super::Swapped).
    #[must_use]
    pub fn swapped(self) -> Self {
        Self { arithmetic: Arithmetic { orders: swapped(self.arithmetic.orders), ..self.arithmetic }, ..self }
    }

    /// The same for the GEMM's own kernels.
    pub(in crate::gemm) fn for_gemm(self, is_grouped: bool) -> Self {
        Self { is_ungrouped_gemm: !is_grouped, ..self }
    }

    /// Whether its tiles can be elastic.
    pub(super) fn may_stretch(&self) -> bool {
        let is_along_k = self.arithmetic.orders[0] == Order::RowMajor;
        self.is_ungrouped_gemm && self.arithmetic.is_plain && is_along_k && self.gates == 1 && !self.has_other_outputs()
    }

    /// Whether its epilogue has totals, or more outputs than one.
    pub(in crate::gemm) fn has_other_outputs(&self) -> bool {
        self.epilogue.outputs > 0
    }

    /// What tells its epilogue from others, for the tuning file.
    pub fn epilogue_name(&self) -> String {
        format!("gates={} operations={:.0} bytes={}", self.gates, self.epilogue.operations, self.epilogue.bytes)
    }

    /// The configuration with its best number of splits, if the device has room for more than one.
    pub fn split(&self, config: Config, size: Size) -> Option<Config> {
        let blocks =
            self.usable(&config) * if config.specialized().is_some() { 1 } else { self.resident(&config) as usize };
        let steps = size.mnk[2].div_ceil(config.tile[2] as usize);
        let most = (blocks / tiles(&config, if config.is_elastic { size.swapped() } else { size }) as usize)
            .min(steps / 2) as u32;
        // Fewer parts are added sooner, and a round of them costs the same however full it is.
        let rounds = successors(Some(PARTS_AT_ONCE), |splits| Some((splits * 5 / 4).next_multiple_of(PARTS_AT_ONCE)))
            .take_while(|&splits| splits < most);
        let splits = rounds.chain([most]).filter(|&splits| splits > 1 && config.teams() == 1);
        let timed = splits.map(|splits| Config { splits, ..config }).map(|config| (self.cycles(&config, size), config));
        timed.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, config)| config)
    }

    /// The shared memory of one stage.
    pub(super) fn stage_bytes(&self, [m, n, k]: [u32; 3]) -> u32 {
        (m * self.arithmetic.factor.bits() + n * self.arithmetic.b_bits) * k / 8
    }

    pub(super) fn sum_bytes(&self) -> usize {
        self.arithmetic.factor.bytes().max(4) as usize
    }

    /// The registers of a thread of dot products. Each load has one of its own.
    pub(super) fn dot_registers(&self, config: &Config) -> u32 {
        let ([rows, columns, depth], bytes) = (config.tile, self.arithmetic.factor.bytes());
        let held = (rows + columns) * depth / (config.warps() * WARP)
            * if config.reads == Reads::Elements { bytes.max(4) } else { bytes };
        28 + (rows * columns * self.sum_bytes() as u32 + held) / 4
    }

    /// The blocks that fit on a multiprocessor.
    pub(super) fn resident(&self, config: &Config) -> u32 {
        if config.is_dots() {
            return ((2048 / self.dot_registers(config)).min(64) / config.warps()).clamp(1, 32);
        }
        let warps = config.warps() + 4 * u32::from(config.specialized().is_some());
        let by_registers = 2048 / (warps * (config.sum_registers(self.sum_bytes()) * 5 / 4 + 64));
        let by_memory = self.target.shared_bytes() / (config.stages * self.stage_bytes(config.tile) + 1024);
        if warps > 8 { 1 } else { by_registers.min(by_memory).max(1) }
    }
}
