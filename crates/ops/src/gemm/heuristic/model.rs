//! A kind of product on a device, and the choice among its configurations.

use std::iter::successors;

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{Element, Factor, Order, Target, WARP};
use warploom_runtime::{Device, Result};

use super::Rates;
use super::cycles::tiles;
use crate::block::swapped;
use crate::gemm::compose::SLICES_IN_FLIGHT;
use crate::gemm::epilogue::{Cost, Fusion};
use crate::gemm::{Config, Input, Reads};
use crate::quantized::{Activations, Encoding, Panels};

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
    /// The instructions that each element of B takes on its way through registers, which rules
    /// `wgmma` out.
    pub b_instructions: Option<f64>,
    /// What the depth of a tile must be: that of a block of scales.
    pub block: Option<u32>,
    /// Whether the factors are multiplied as they are, with no closure or scale, so that the GEMV
    /// kernel can do without the main loop.
    pub is_plain: bool,
    /// For packed weights, their encoding and their K.
    pub packed: Option<(Encoding, u32)>,
    /// What A is quantised to first.
    pub activations: Option<Activations>,
}

impl Arithmetic {
    /// That of a [`Direct`](crate::gemm::compose::Direct) product.
    pub fn of<T: Factor>(orders: [Order; 2]) -> Self {
        Self {
            factor: T::TYPE,
            b_bits: T::TYPE.bits(),
            orders,
            tf32: false,
            b_instructions: None,
            block: None,
            is_plain: true,
            packed: None,
            activations: None,
        }
    }

    /// Whether it goes without tensor cores, or no faster with them.
    pub(super) fn is_wide(&self) -> bool {
        self.factor.bits() >= 32 && !self.tf32
    }

    pub(super) fn is_fp8(&self) -> bool {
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
    /// How often each element in memory appears in A, and in B: more than once for the patches of a
    /// convolution.
    pub repeats: [f64; 2],
    /// Whether M is only a guess, so that nothing is known of how full the last wave of tiles is.
    pub is_guess: bool,
}

impl Size {
    /// One with aligned operands.
    pub fn new(batches: usize, mnk: [usize; 3]) -> Self {
        Self {
            batches,
            mnk,
            unaligned_bytes: 0,
            repeats: [1.0; 2],
            is_guess: false,
        }
    }

    /// Those of the product's transpose.
    pub(super) fn swapped(self) -> Self {
        let Self {
            mnk: [m, n, k],
            repeats: [a, b],
            ..
        } = self;
        Self {
            mnk: [n, m, k],
            repeats: [b, a],
            ..self
        }
    }
}

/// A device, and a kind of product on it.
#[derive(Clone, Copy, Debug)]
pub struct Model {
    pub(super) target: Target,
    pub(super) rates: &'static Rates,
    pub(super) sm_count: u32,
    pub(super) arithmetic: Arithmetic,
    pub(super) epilogue: Cost,
    pub(super) gates: u32,
    pub(super) output: Type,
    pub(super) aligned: bool,
    pub(super) depth: usize,
    /// Whether its kernels can swap A and B, and shift their edge tiles.
    pub(super) is_ungrouped_gemm: bool,
}

impl Model {
    /// It traces the epilogue alone, to count its work, so a mistake in that shows here.
    pub fn new<S: Element, I: Input<O>, O: Element>(
        device: &Device,
        arithmetic: Arithmetic,
        fusion: &Fusion<S, I, O>,
    ) -> Result<Self> {
        let target = device.target();
        Ok(Self {
            target,
            rates: Rates::of(target),
            sm_count: device.sm_count(),
            arithmetic,
            epilogue: fusion.cost(target)?,
            gates: fusion.gates(),
            output: O::TYPE,
            aligned: true,
            depth: usize::MAX,
            is_ungrouped_gemm: false,
        })
    }

    /// The same for an output and inputs whose rows are `aligned` to 16 bytes, as they are by
    /// default, or are not.
    #[must_use]
    pub fn with_aligned(self, aligned: bool) -> Self {
        Self { aligned, ..self }
    }

    /// The same for products whose K is no more than this. A short one suits shallower tiles.
    #[must_use]
    pub fn with_depth(self, depth: usize) -> Self {
        Self { depth, ..self }
    }

    /// The same for a GPU with so many SMs.
    #[must_use]
    pub fn with_sm_count(self, sm_count: u32) -> Self {
        Self { sm_count, ..self }
    }

    /// The same for the product's transpose, whose factors are
    /// [`Swapped`](crate::gemm::compose::Swapped).
    #[must_use]
    pub fn swapped(self) -> Self {
        Self {
            arithmetic: Arithmetic {
                orders: swapped(self.arithmetic.orders),
                ..self.arithmetic
            },
            ..self
        }
    }

    /// The same for the GEMM's own kernels.
    pub(in crate::gemm) fn for_gemm(self, is_grouped: bool) -> Self {
        Self {
            is_ungrouped_gemm: !is_grouped,
            ..self
        }
    }

    /// Whether the swap-AB kernel can serve it.
    pub(super) fn may_swap_ab(&self) -> bool {
        let is_k_major = self.arithmetic.orders[0] == Order::RowMajor;
        self.is_ungrouped_gemm
            && self.arithmetic.is_plain
            && is_k_major
            && self.gates == 1
            && !self.epilogue.needs_mma_pieces
    }

    /// Whether its epilogue has totals, or more outputs than one.
    pub(in crate::gemm) fn has_other_outputs(&self) -> bool {
        self.epilogue.outputs > 0
    }

    /// What tells its epilogue from others, for the tuning file.
    pub fn epilogue_name(&self) -> String {
        format!(
            "gates={} operations={:.0} bytes={}",
            self.gates, self.epilogue.operations, self.epilogue.bytes
        )
    }

    /// The configuration with its best number of split-K slices, if the device has room for more
    /// than one.
    pub fn split(&self, config: Config, size: Size) -> Option<Config> {
        let per_sm = if config.specialized().is_some() {
            1
        } else {
            self.resident(&config)
        };
        let tiles = tiles(
            &config,
            if config.is_swap_ab() {
                size.swapped()
            } else {
                size
            },
        );
        let k_blocks = size.mnk[2].div_ceil(config.tile[2] as usize);
        let most = ((self.usable_sms(&config) * per_sm) as usize / tiles as usize).min(k_blocks / 2)
            as u32;
        // Fewer slices are reduced sooner, and a round of the reduction's loads costs the same
        // however full it is.
        let more = |slices: &u32| Some((slices * 5 / 4).next_multiple_of(SLICES_IN_FLIGHT));
        let whole_rounds =
            successors(Some(SLICES_IN_FLIGHT), more).take_while(|&slices| slices < most);
        let counts = whole_rounds
            .chain([most])
            .filter(|&slices| slices > 1 && config.teams() == 1);
        let configs = counts.map(|split_k| Config { split_k, ..config });
        let estimates = configs.map(|config| (self.cycles(&config, size), config));
        estimates
            .min_by(|a, b| a.0.total_cmp(&b.0))
            .map(|(_, config)| config)
    }

    /// Whether its products take fused multiply-adds, for want of a matrix instruction.
    pub(crate) fn uses_fma(&self) -> bool {
        let Arithmetic { factor, tf32, .. } = self.arithmetic;
        let has_mma = self.arithmetic.is_fp8() || self.target.has_mma(factor);
        !has_mma || factor == Type::F32 && !tf32
    }

    /// How its weights lie, if they are packed.
    pub(super) fn panels(&self) -> Option<Panels> {
        let (encoding, k) = self.arithmetic.packed?;
        Some(Panels::new(encoding, k, self.target))
    }

    /// The registers that each thread has of an accumulator.
    pub(super) fn accumulator_registers(&self, config: &Config) -> u32 {
        config.accumulator_registers(self.sum_bytes()) * WARP / self.target.wave_size()
    }

    /// The shared memory of one stage.
    pub(super) fn stage_bytes(&self, [m, n, k]: [u32; 3]) -> u32 {
        (m * self.arithmetic.factor.bits() + n * self.arithmetic.b_bits) * k / 8
    }

    pub(super) fn sum_bytes(&self) -> usize {
        self.arithmetic.factor.bytes().max(4) as usize
    }

    /// The bytes of registers that an element of A or B takes where it is loaded into them. Each load
    /// has a register of its own.
    pub(super) fn held_bytes(&self, config: &Config) -> u32 {
        let bytes = self.arithmetic.factor.bytes();
        match config.reads() {
            Reads::Elements => bytes.max(4),
            _ => bytes,
        }
    }

    /// The registers of a GEMV thread.
    pub(super) fn gemv_registers(&self, config: &Config) -> u32 {
        let [rows, columns, block_k] = config.tile;
        let held = (rows + columns) * block_k / (config.warps() * WARP) * self.held_bytes(config);
        28 + (rows * columns * self.sum_bytes() as u32 + held) / 4
    }

    /// The blocks that fit on an SM.
    pub(super) fn resident(&self, config: &Config) -> u32 {
        if let Some(panels) = self.panels() {
            return self.packed_resident(&panels, config);
        }
        if !config.uses_mma() {
            let registers = match config.is_simt() {
                true => self.simt_registers(config),
                false => self.gemv_registers(config),
            };
            return ((2048 / registers).min(64) / config.warps()).clamp(1, 32);
        }
        let warps = config.warps() + 4 * u32::from(config.specialized().is_some());
        let by_registers = 2048 / (warps * (self.accumulator_registers(config) * 5 / 4 + 64));
        let by_memory =
            self.target.shared_bytes() / (config.stages * self.stage_bytes(config.tile) + 1024);
        if warps > 8 {
            1
        } else {
            by_registers.min(by_memory).max(1)
        }
    }
}
