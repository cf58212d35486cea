//! The GEMM's commands.

mod baseline;
mod bench;
mod data;
mod plans;
mod run;
mod workload;

pub use run::{ActivationName, Run};
pub use workload::{Flags, GroupedFlags, Workload};
