//! Attention's commands.

mod baseline;
mod bench;
mod data;
mod run;
mod workload;

use clap::ValueEnum;
pub use run::Run;
use serde::Deserialize;
pub use workload::{Flags, Workload};

/// The types that attention takes.
#[derive(Clone, Copy, Debug, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Dtype {
    Bf16,
    F16,
}
