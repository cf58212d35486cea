//! Workloads: from flags, or from a suite's file.

use std::path::Path;

use anyhow::{Context, Result, bail};
use clap::Subcommand;
use serde_json::{Map, Value};
use warploom::Device;

use super::{Row, Timer};
use crate::{attention, conv, gemm, pool, rows};

/// An operator and its sizes.
#[derive(Subcommand)]
pub enum Operator {
    /// x[m, k] · w[n, k]ᵀ
    Gemm(gemm::Flags),
    /// The same for groups of rows, each with a w of its own
    #[command(alias = "grouped_gemm")]
    GroupedGemm(gemm::GroupedFlags),
    /// Attention, or its gradients
    Attention(attention::Flags),
    /// A convolution, or one of its gradients
    #[command(alias = "conv2d")]
    Conv(conv::Flags),
    /// Pooling of square images
    #[command(alias = "max_pool2d")]
    Pool(pool::Flags),
    /// Softmax of each row
    Softmax(rows::Flags),
    /// Layer norm of each row, with a weight and a bias
    #[command(alias = "layer_norm")]
    LayerNorm(rows::Flags),
    /// RMS norm of each row, with a weight
    #[command(alias = "rms_norm")]
    RmsNorm(rows::Flags),
    /// The sum of each row
    #[command(aliases = ["row_sum", "reduce"])]
    RowSum(rows::Flags),
    /// A transposed copy
    Transpose(rows::Flags),
    /// A plain copy
    Copy(rows::Flags),
}

pub enum Workload {
    Gemm(gemm::Workload),
    Attention(attention::Workload),
    Conv(conv::Workload),
    Pool(pool::Workload),
    Rows(rows::Workload),
}

impl Operator {
    pub fn workload(self, device: &Device) -> Workload {
        let (kind, flags) = match self {
            Self::Gemm(flags) => return Workload::Gemm(flags.workload(device)),
            Self::GroupedGemm(flags) => return Workload::Gemm(flags.workload(device)),
            Self::Attention(flags) => return Workload::Attention(flags.workload(device)),
            Self::Conv(flags) => return Workload::Conv(flags.workload(device)),
            Self::Pool(flags) => return Workload::Pool(flags.workload(device)),
            Self::Softmax(flags) => (rows::Kind::Softmax, flags),
            Self::LayerNorm(flags) => (rows::Kind::LayerNorm, flags),
            Self::RmsNorm(flags) => (rows::Kind::RmsNorm, flags),
            Self::RowSum(flags) => (rows::Kind::RowSum, flags),
            Self::Transpose(flags) => (rows::Kind::Transpose, flags),
            Self::Copy(flags) => (rows::Kind::Copy, flags),
        };
        Workload::Rows(flags.workload(kind, device))
    }
}

impl Workload {
    pub fn name(&self) -> &str {
        match self {
            Self::Gemm(workload) => &workload.name,
            Self::Attention(workload) => &workload.name,
            Self::Conv(workload) => &workload.name,
            Self::Pool(workload) => &workload.name,
            Self::Rows(workload) => &workload.name,
        }
    }

    /// Gives it the tuner's candidates as its configurations, the default first, and says what the tuning file calls it.
    pub fn enlist(&mut self, device: &Device) -> Result<String> {
        match self {
            Self::Gemm(workload) => workload.enlist(device),
            Self::Attention(workload) => workload.enlist(device),
            Self::Conv(workload) => workload.enlist(device),
            Self::Rows(workload) => workload.enlist(device),
            Self::Pool(workload) => workload.enlist(device),
        }
    }

    pub fn bench(&self, timer: &Timer) -> Result<Vec<Row>> {
        let rows = match self {
            Self::Gemm(workload) => workload.bench(timer),
            Self::Attention(workload) => workload.bench(timer),
            Self::Conv(workload) => workload.bench(timer),
            Self::Pool(workload) => workload.bench(timer),
            Self::Rows(workload) => workload.bench(timer),
        };
        rows.with_context(|| self.name().to_owned())
    }
}

/// The workloads of a file that pass the filters, and why Warploom cannot run the others that do.
pub fn read(path: &Path, filters: &[String]) -> Result<(Vec<Workload>, Vec<String>)> {
    let text = std::fs::read_to_string(path)?;
    let entries: Vec<Map<String, Value>> = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
    let (mut workloads, mut skipped) = (Vec::new(), Vec::new());
    for (index, mut entry) in entries.into_iter().enumerate() {
        let name = entry
            .get("name")
            .and_then(Value::as_str)
            .with_context(|| format!("workload {} has no `name`", index + 1))?
            .to_owned();
        if !filters.is_empty() && !filters.iter().any(|filter| name.contains(filter)) {
            continue;
        }
        let workload = match entry.get("op").with_context(|| format!("{name} has no `op`"))? {
            op if op == "gemm" || op == "grouped_gemm" => {
                entry.remove("op");
                Ok(serde_json::from_value(entry.into()).map(Workload::Gemm))
            }
            op if op == "attention" => {
                entry.remove("op");
                Ok(serde_json::from_value(entry.into()).map(Workload::Attention))
            }
            op if op == "conv1d" || op == "conv2d" || op == "conv3d" => {
                Ok(conv::Workload::of_entry(entry).map(Workload::Conv))
            }
            op if op == "max_pool2d" || op == "avg_pool2d" => Ok(pool::Workload::of_entry(entry).map(Workload::Pool)),
            op if serde_json::from_value::<rows::Kind>(op.clone()).is_ok() => {
                Ok(serde_json::from_value(entry.into()).map(Workload::Rows))
            }
            op => Err(format!("there is no operator {op}")),
        };
        match workload {
            Ok(Ok(workload)) => workloads.push(workload),
            Err(reason) => skipped.push(format!("{name}: {reason}")),
            // An unknown type or epilogue is another kind of problem. Anything else is a mistake.
            Ok(Err(error)) if error.to_string().starts_with("unknown variant") => {
                skipped.push(format!("{name}: {error}"))
            }
            Ok(Err(error)) => bail!("{name}: {error}"),
        }
    }
    Ok((workloads, skipped))
}
