//! A GEMM that is described by its sizes.

use anyhow::{Context, Result, bail, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use warploom::ops::Activation;
use warploom::ops::quantized::Activations;

use super::{Epilogue, Form, Gemm};
use crate::dtype::{Dtype, HALVES};
use crate::entry::Setting;
use crate::quantized::{FormatName, Quantized};

#[derive(Clone, Copy)]
enum Weights {
    Packed(FormatName),
    Block128,
}

impl Weights {
    fn parser() -> impl TypedValueParser<Value = Self> {
        let formats = FormatName::value_variants().iter();
        let blocks = PossibleValue::new("block128").help("Scales for both operands, for e4m3");
        let names = formats
            .filter_map(ValueEnum::to_possible_value)
            .chain([blocks]);
        PossibleValuesParser::new(names)
            .map(|name| FormatName::from_str(&name, true).map_or(Self::Block128, Self::Packed))
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum EpilogueName {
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

#[derive(Clone, Copy, ValueEnum)]
enum ActivationsName {
    Fp8,
    Int8,
    Mxfp8,
    Mxfp4,
}

impl From<ActivationsName> for Activations {
    fn from(name: ActivationsName) -> Self {
        match name {
            ActivationsName::Fp8 => Self::Fp8,
            ActivationsName::Int8 => Self::Int8,
            ActivationsName::Mxfp8 => Self::MxFp8,
            ActivationsName::Mxfp4 => Self::MxFp4,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Layout {
    /// A is [m, k] and B is [k, n]
    Nn,
    /// A is [m, k] and B is [n, k]
    Nt,
    /// A is [k, m] and B is [k, n]
    Tn,
    /// A is [k, m] and B is [n, k]
    Tt,
}

#[derive(Args)]
pub struct Sizes {
    /// Rows of the output [default for each size: 4096 on a GPU, 1024 on the simulator]
    #[arg(long, alias = "rows")]
    m: Option<usize>,
    #[command(flatten)]
    common: Common,
    /// So many products, each of its own matrices
    #[arg(long, default_value_t = 1, conflicts_with_all = ["epilogue", "weights"])]
    batch: usize,
    /// What is fused after the product
    #[arg(long)]
    epilogue: Option<EpilogueName>,
    /// How B is quantised
    #[arg(long, value_parser = Weights::parser(), ignore_case = true)]
    weights: Option<Weights>,
    /// What A is quantised to, as part of the run
    #[arg(long, requires = "weights")]
    activations: Option<ActivationsName>,
}

#[derive(Args)]
pub struct GroupedSizes {
    /// The rows of each group
    #[arg(long, alias = "m", value_delimiter = ',', required = true)]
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
    /// Which operands are transposed
    #[arg(long, default_value = "nt")]
    layout: Layout,
}

impl Common {
    fn gemm(&self, batch: usize, m: usize, setting: Setting) -> Gemm {
        let [n, k] = [self.n, self.k].map(|given| setting.size(given, 4096, 1024));
        let transposed = [
            matches!(self.layout, Layout::Tn | Layout::Tt),
            matches!(self.layout, Layout::Nt | Layout::Tt),
        ];
        Gemm {
            is_tf32: setting.dtype == Dtype::TF32,
            transposed,
            ..Gemm::linear(setting.dtype.ty(), [batch, m, n, k])
        }
    }
}

impl Sizes {
    pub(super) fn problem(self, setting: Setting) -> Result<Gemm> {
        let mut gemm = self
            .common
            .gemm(self.batch, setting.size(self.m, 4096, 1024), setting);
        let dtype = setting.dtype;
        let is_half = HALVES.contains(&setting.dtype);
        ensure!(
            self.weights.is_none() || gemm.transposed[1],
            "quantised weights are [n, k], so the layout is nt or tt"
        );
        if let Some(Weights::Packed(name)) = self.weights {
            ensure!(is_half, "these weights need the dtype bf16 or f16");
            gemm.weights = Some(Quantized::new(name.format(gemm.ty), &[], [gemm.n, gemm.k])?);
        }
        if let Some(name) = self.activations {
            let weights = gemm
                .weights
                .as_mut()
                .context("with block128, A is quantised already")?;
            weights.packed = weights.packed.with_activations(name.into())?;
        }
        let form = match (self.epilogue, self.weights) {
            (None, Some(Weights::Block128)) if dtype == Dtype::E4M3 => Form::BlockScaled,
            (_, Some(Weights::Block128)) => {
                bail!("block128 weights need the dtype e4m3, and no epilogue")
            }
            (None, _) => return Ok(gemm),
            (Some(EpilogueName::Swiglu), _) if is_half => Form::Gated,
            (Some(EpilogueName::Swiglu), _) => bail!("swiglu needs the dtype bf16 or f16"),
            (Some(_), _) if dtype == Dtype::I8 => {
                bail!("an output of i32 has no ready-made epilogue")
            }
            (Some(name), _) => {
                let activation = match name {
                    EpilogueName::BiasRelu => Activation::Relu,
                    EpilogueName::BiasGelu => Activation::GeluTanh,
                    EpilogueName::BiasGeluErf => Activation::Gelu,
                    EpilogueName::BiasSilu => Activation::Silu,
                    _ => Activation::Identity,
                };
                Form::Fused(Epilogue {
                    has_bias: true,
                    activation,
                    has_residual: name == EpilogueName::BiasResidual,
                })
            }
        };
        Ok(Gemm { form, ..gemm })
    }
}

impl GroupedSizes {
    pub(super) fn problem(self, setting: Setting) -> Result<Gemm> {
        let gemm = self.common.gemm(
            1,
            self.rows.iter().map(|&rows| rows as usize).sum(),
            setting,
        );
        Ok(Gemm {
            batches: [1, self.rows.len(), 1],
            form: Form::Grouped(self.rows),
            ..gemm
        })
    }
}
