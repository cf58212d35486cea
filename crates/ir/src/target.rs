//! What a family of GPUs offers a kernel.

use std::fmt;
use std::str::FromStr;

/// An instruction set and its limits. It parses from, and prints as, a name such as `sm_90a`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    capability: u32,
    /// Whether it includes the instructions that only this very architecture has.
    specific: bool,
}

/// Instructions that not every target has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Feature {
    /// `cp.async`.
    AsyncCopy,
    /// `mma.sync.m16n8k16`.
    Mma,
    /// Conversion from `f32` to `bf16`, and arithmetic on pairs of those.
    Bf16,
    /// Conversion to and from the 8-bit floats, and their `mma.sync`.
    Fp8,
    /// Clusters of blocks, and one another's shared memory.
    Clusters,
    /// `stmatrix`.
    StoreMatrix,
    /// `elect.sync`.
    Elect,
    /// mbarriers that count bytes.
    Mbarriers,
    /// The tensor memory accelerator.
    Tma,
    /// Programmatic dependent launch.
    DependentLaunch,
    /// `wgmma`.
    Wgmma,
    /// `setmaxnreg`.
    SetRegisters,
}

impl Feature {
    /// The oldest target that has it.
    pub const fn first_target(self) -> Target {
        match self {
            Self::AsyncCopy | Self::Mma | Self::Bf16 => Target::SM_80,
            Self::Fp8 => Target::SM_89,
            Self::Wgmma | Self::SetRegisters => Target::SM_90A,
            _ => Target::plain(90),
        }
    }
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::AsyncCopy => "cp.async",
            Self::Mma => "mma.sync.m16n8k16",
            Self::Bf16 => "conversion to bf16",
            Self::Fp8 => "conversion of 8-bit floats",
            Self::Clusters => "a cluster",
            Self::StoreMatrix => "stmatrix",
            Self::Elect => "elect.sync",
            Self::Mbarriers => "an mbarrier",
            Self::Tma => "TMA",
            Self::DependentLaunch => "programmatic dependent launch",
            Self::Wgmma => "wgmma",
            Self::SetRegisters => "setmaxnreg",
        })
    }
}

/// Each compute capability, and the KiB of shared memory that one of its blocks may use.
const SHARED_KIB: [(u32, u32); 12] = [
    (75, 64),
    (80, 163),
    (86, 99),
    (87, 163),
    (88, 99),
    (89, 99),
    (90, 227),
    (100, 227),
    (103, 227),
    (110, 227),
    (120, 99),
    (121, 99),
];

impl Target {
    /// Turing.
    pub const SM_75: Self = Self::plain(75);
    /// Ampere in the data centre.
    pub const SM_80: Self = Self::plain(80);
    /// Ada.
    pub const SM_89: Self = Self::plain(89);
    /// Hopper, with the instructions that only it has.
    pub const SM_90A: Self = Self { capability: 90, specific: true };
    /// Consumer Blackwell.
    pub const SM_120: Self = Self::plain(120);

    const fn plain(capability: u32) -> Self {
        Self { capability, specific: false }
    }

    /// The best target for a GPU of this compute capability, or `None` for one older than Turing.
    pub const fn for_capability(major: u32, minor: u32) -> Option<Self> {
        let capability = major * 10 + minor;
        if capability < 75 { None } else { Some(Self { capability, specific: capability == 90 }) }
    }

    /// The compute capability as one number: 90 for 9.0.
    pub const fn capability(self) -> u32 {
        self.capability
    }

    /// Whether it has these instructions.
    pub fn has(self, feature: Feature) -> bool {
        self.includes(feature.first_target())
    }

    /// Whether it has all the instructions of `other`.
    pub fn includes(self, other: Self) -> bool {
        if other.specific { self == other } else { self.capability >= other.capability }
    }

    /// The threads of a warp.
    pub const fn warp_size(self) -> u32 {
        32
    }

    /// The M, N and K of one warp's product of 16-bit matrices.
    pub const fn mma_shape(self) -> [u32; 3] {
        [16, 8, 16]
    }

    /// The 32-bit registers of a multiprocessor.
    pub const fn registers_per_sm(self) -> u32 {
        65_536
    }

    /// The bytes of shared memory that a block may use. A GPU newer than this table is given the least since Ampere.
    pub fn shared_bytes(self) -> u32 {
        1024 * SHARED_KIB.iter().find(|row| row.0 == self.capability).map_or(99, |row| row.1)
    }

    fn known() -> impl Iterator<Item = Self> {
        SHARED_KIB.iter().flat_map(|row| [Some(Self::plain(row.0)), (row.0 == 90).then_some(Self::SM_90A)]).flatten()
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sm_{}{}", self.capability, if self.specific { "a" } else { "" })
    }
}

/// A name that is no [`Target`]'s.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown target `{0}`; the targets are {known}", known = Target::known().map(|target| target.to_string()).collect::<Vec<_>>().join(", "))]
pub struct UnknownTarget(String);

impl FromStr for Target {
    type Err = UnknownTarget;

    fn from_str(name: &str) -> Result<Self, UnknownTarget> {
        Self::known().find(|target| target.to_string() == name).ok_or_else(|| UnknownTarget(name.to_owned()))
    }
}
