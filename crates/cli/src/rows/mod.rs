//! The commands of the operators that are bound by memory.

mod bench;
mod run;

use anyhow::{Result, bail};
pub use bench::{Flags, Kind, Workload};
use clap::ValueEnum;
pub use run::{Normalize, Reduce, Softmax};
use serde::Deserialize;
use warploom::lang::ir::Type;

use crate::files::{HostTensor, TensorPath};

/// The types that they take.
#[derive(Clone, Copy, Debug, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dtype {
    Bf16,
    F16,
    F32,
    F64,
}

impl Dtype {
    /// The one that is `given`, or else that of `--x`.
    pub fn or_of_x(given: Option<Self>, path: &TensorPath, x: &HostTensor) -> Result<Self> {
        Ok(match (given, x.ty) {
            (Some(dtype), _) => dtype,
            (None, Type::BF16) => Self::Bf16,
            (None, Type::F16) => Self::F16,
            (None, Type::F32) => Self::F32,
            (None, Type::F64) => Self::F64,
            (None, other) => {
                bail!("--x {path} holds {other}, which this operator does not take: convert it with --dtype")
            }
        })
    }
}

/// Evaluates an expression with `$t` as a [`Dtype`]'s type.
macro_rules! with_type {
    ($dtype:expr, $t:ident => $body:expr) => {
        match $dtype {
            Dtype::Bf16 => with_type!(@as warploom::lang::bf16, $t, $body),
            Dtype::F16 => with_type!(@as warploom::lang::f16, $t, $body),
            Dtype::F32 => with_type!(@as f32, $t, $body),
            Dtype::F64 => with_type!(@as f64, $t, $body),
        }
    };
    (@as $type:ty, $t:ident, $body:expr) => {{
        type $t = $type;
        $body
    }};
}
pub(crate) use with_type;
