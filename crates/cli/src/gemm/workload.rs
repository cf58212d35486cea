//! A GEMM that is described by its sizes: from flags, or from a row of a suite.

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum};
use serde::Deserialize;
use warploom::lang::ir;
use warploom::ops::gemm::{Config, Format, Input};
use warploom::prelude::*;

use super::baseline::Baselined;
use super::bench::{Subject, Typed};
use super::plans::{self, Ending};
use crate::bench::{Row, Timer};

/// The weights along K that share a scale.
pub(super) const GROUP: usize = 128;

/// `x[m, k] · w[n, k]ᵀ`, unless its layout says otherwise.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Workload {
    pub name: String,
    pub(super) dtype: Dtype,
    #[serde(alias = "rows")]
    pub(super) m: Rows,
    pub(super) n: usize,
    pub(super) k: usize,
    #[serde(default)]
    pub(super) epilogue: Option<EpilogueName>,
    #[serde(default)]
    layout: LayoutName,
    #[serde(default)]
    pub(super) weights: Option<WeightsName>,
    /// None for the default.
    #[serde(skip)]
    pub configs: Vec<Config>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "a number of rows, or a list of them")]
pub(super) enum Rows {
    All(usize),
    Groups(Vec<u32>),
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Dtype {
    Bf16,
    F16,
    F32,
    /// f32, cut to 11 bits for the tensor cores
    Tf32,
    F64,
    /// The output is bf16
    E4m3,
    /// The output is bf16
    E5m2,
    /// The output is i32
    I8,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Deserialize)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub(super) enum EpilogueName {
    Bias,
    BiasRelu,
    /// The tanh form, as cuBLASLt's is
    BiasGelu,
    BiasGeluErf,
    BiasSilu,
    BiasResidual,
    /// It halves n
    Swiglu,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum WeightsName {
    /// For bf16 or f16
    Int4Group128,
    /// For bf16 or f16
    Int8Group128,
    /// Scales for both operands, for e4m3
    Block128,
}

#[derive(Clone, Copy, Debug, Default, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
enum LayoutName {
    /// A is [m, k] and B is [k, n]
    Nn,
    /// A is [m, k] and B is [n, k]
    #[default]
    Nt,
    /// A is [k, m] and B is [k, n]
    Tn,
    /// A is [k, m] and B is [n, k]
    Tt,
}

#[derive(Args)]
pub struct Flags {
    /// Rows of the output [default for each size: 4096 on a GPU, 1024 on the simulator]
    #[arg(long)]
    m: Option<usize>,
    #[command(flatten)]
    common: Common,
    /// What is fused after the product
    #[arg(long)]
    epilogue: Option<EpilogueName>,
    /// How B is quantised
    #[arg(long)]
    weights: Option<WeightsName>,
}

#[derive(Args)]
pub struct GroupedFlags {
    /// The rows of each group
    #[arg(long, value_delimiter = ',', required = true)]
    rows: Vec<u32>,
    #[command(flatten)]
    common: Common,
}

#[derive(Args)]
struct Common {
    /// Columns of B
    #[arg(long)]
    n: Option<usize>,
    /// The length of each sum
    #[arg(long)]
    k: Option<usize>,
    /// The type of the inputs, and of the output
    #[arg(long, default_value = "bf16")]
    dtype: Dtype,
    /// Which operands are transposed
    #[arg(long, default_value = "nt")]
    layout: LayoutName,
    /// A configuration, as `bench` prints it, in place of the default; `bench` takes several
    #[arg(long = "config", value_name = "CONFIG")]
    configs: Vec<Config>,
}

fn size(given: Option<usize>, device: &Device) -> usize {
    given.unwrap_or(if device.context().is_some() { 4096 } else { 1024 })
}

impl Common {
    fn workload(self, kind: &str, m: Rows, device: &Device) -> Workload {
        let Self { n, k, dtype, layout, configs } = self;
        let (n, k) = (size(n, device), size(k, device));
        Workload {
            name: format!("{kind}-{}x{n}x{k}", m.total()),
            dtype,
            m,
            n,
            k,
            epilogue: None,
            layout,
            weights: None,
            configs,
        }
    }
}

impl Flags {
    pub fn workload(self, device: &Device) -> Workload {
        let workload = self.common.workload("gemm", Rows::All(size(self.m, device)), device);
        Workload { epilogue: self.epilogue, weights: self.weights, ..workload }
    }
}

impl GroupedFlags {
    pub fn workload(self, device: &Device) -> Workload {
        self.common.workload("grouped-gemm", Rows::Groups(self.rows), device)
    }
}

impl Rows {
    pub(super) fn total(&self) -> usize {
        match self {
            Self::All(rows) => *rows,
            Self::Groups(sizes) => sizes.iter().map(|&size| size as usize).sum(),
        }
    }

    pub(super) fn groups(&self) -> Option<&[u32]> {
        if let Self::Groups(sizes) = self { Some(sizes) } else { None }
    }
}

fn configured<T: Factor, I: Input<O>, O: Element, F: Format<T>>(
    gemm: Gemm<T, I, O, F>,
    config: Option<Config>,
) -> Gemm<T, I, O, F> {
    config.into_iter().fold(gemm, Gemm::config)
}

impl Workload {
    /// Whether A and B are.
    pub(super) fn transposed(&self) -> [bool; 2] {
        use LayoutName::*;
        [matches!(self.layout, Tn | Tt), matches!(self.layout, Nt | Tt)]
    }

    /// Its groups, and its rows.
    pub(super) fn size(&self) -> [usize; 2] {
        [self.m.groups().map_or(1, <[u32]>::len), self.m.total()]
    }

    pub(super) fn is_gated(&self) -> bool {
        self.epilogue == Some(EpilogueName::Swiglu)
    }

    pub(super) fn ending(&self) -> Ending {
        let activation = match self.epilogue {
            Some(EpilogueName::BiasRelu) => Activation::Relu,
            Some(EpilogueName::BiasGelu) => Activation::GeluTanh,
            Some(EpilogueName::BiasGeluErf) => Activation::Gelu,
            Some(EpilogueName::BiasSilu) => Activation::Silu,
            _ => Activation::Identity,
        };
        let residual = self.epilogue == Some(EpilogueName::BiasResidual);
        Ending { bias: self.epilogue.is_some() && !self.is_gated(), activation, residual }
    }

    fn gemm<T: Factor>(&self, config: Option<Config>) -> Gemm<T> {
        let [a, b] = self.transposed();
        configured(Gemm::new(self.n, self.k).transpose_a(a).transpose_b(b), config)
    }

    fn fused<T: Factor<Sum: Float> + Baselined>(&self) -> Box<dyn Subject> {
        Box::new(Typed::<T, T, _>(|it, device, config| plans::fused(it.gemm(config), it.ending(), device)))
    }

    fn halves<T: Half + Baselined>(&self) -> Box<dyn Subject> {
        match self.weights {
            Some(WeightsName::Int4Group128) => Box::new(Typed::<T, _, _>(|it, device, config| {
                plans::quantized(
                    configured(Gemm::linear_int4(it.n, it.k, GROUP).transpose_a(it.transposed()[0]), config),
                    device,
                )
            })),
            Some(_) => Box::new(Typed::<T, _, _>(|it, device, config| {
                plans::quantized(
                    configured(Gemm::linear_int8(it.n, it.k, GROUP).transpose_a(it.transposed()[0]), config),
                    device,
                )
            })),
            None if self.m.groups().is_some() => {
                Box::new(Typed::<T, _, _>(|it, device, config| plans::grouped(it.gemm(config), device)))
            }
            None if self.is_gated() => {
                Box::new(Typed::<T, _, _>(|it, device, config| plans::swiglu(it.gemm(config), device)))
            }
            None => self.fused::<T>(),
        }
    }

    /// What knows its types.
    fn subject(&self) -> Result<Box<dyn Subject>> {
        let (is_half, is_grouped) = (matches!(self.dtype, Dtype::Bf16 | Dtype::F16), self.m.groups().is_some());
        let options = [self.epilogue.is_some(), self.weights.is_some(), is_grouped];
        ensure!(
            options.iter().filter(|&&is_given| is_given).count() <= 1,
            "give just one of an epilogue, weights and groups"
        );
        ensure!(is_half || !is_grouped && !self.is_gated(), "groups and swiglu need the dtype bf16 or f16");
        ensure!(
            self.weights.is_none() || self.transposed()[1],
            "quantised weights are [n, k], so the layout is nt or tt"
        );
        Ok(match (self.dtype, self.weights) {
            (Dtype::E4m3, Some(WeightsName::Block128)) => Box::new(Typed(|it, device, config| {
                plans::block_scaled(
                    configured(Gemm::linear_block_scaled(it.n, it.k).transpose_a(it.transposed()[0]), config),
                    device,
                )
            })),
            (_, Some(WeightsName::Block128)) => bail!("block128 weights need the dtype e4m3"),
            (Dtype::Bf16, _) => self.halves::<bf16>(),
            (Dtype::F16, _) => self.halves::<f16>(),
            (_, Some(_)) => bail!("integer weights need the dtype bf16 or f16"),
            (Dtype::F32, _) => self.fused::<f32>(),
            (Dtype::Tf32, _) => {
                Box::new(Typed(|it, device, config| plans::fused(it.gemm(config).tf32(), it.ending(), device)))
            }
            (Dtype::F64, _) => self.fused::<f64>(),
            (Dtype::E4m3, _) => self.fused::<e4m3>(),
            (Dtype::E5m2, _) => self.fused::<e5m2>(),
            (Dtype::I8, _) if self.epilogue.is_some() => bail!("an output of i32 has no ready-made epilogue"),
            (Dtype::I8, _) => Box::new(Typed::<i8, _, _>(|it, device, config| plans::plain(it.gemm(config), device))),
        })
    }

    /// One row for each configuration, or one for the default.
    pub fn bench(&self, timer: &Timer) -> Result<Vec<Row>> {
        ensure!(self.m.total() > 0 && self.n > 0, "the output is empty, so there is nothing to check");
        self.subject()?.bench(self, timer)
    }

    /// Gives it the tuner's candidates as its configurations, and says what the tuning file calls it.
    pub fn enlist(&mut self, device: &Device) -> Result<String> {
        let plan = self.subject()?.describe(self, device, None)?;
        self.configs.splice(0..0, plan.candidates(self.size())?);
        Ok(plan.problem_name(self.size())?)
    }

    /// Who holds each sum of a block's tile.
    pub fn distribution(&self, device: &Device) -> Result<Distribution> {
        let plan = self.subject()?.describe(self, device, self.configs.first().copied())?;
        Ok(plan.config(self.size())?.distribution(device.target())?)
    }

    /// The kernels of one run.
    pub fn trace(&self, device: &Device) -> Result<Vec<ir::Kernel>> {
        Ok(self.subject()?.describe(self, device, self.configs.first().copied())?.kernels(self.size())?)
    }
}
