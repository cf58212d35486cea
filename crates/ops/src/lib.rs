//! Warploom's operators. They are written in the kernel language, with nothing that a user's own
//! crate cannot use.
//!
//! Each is made once for a device, and then run any number of times, from any thread. Each is a
//! thin, typed shell over a [`Plan`], which an [`Operator`] of your own can have too.
//!
//! The operators on the [row kernel](rows) take tensors of any rank and strides, as a [`Source`] or
//! a [`Sink`]. An axis may be negative, and −1 is the last. They compile a kernel when they first
//! meet a layout or a class of sizes: [`warm`] and [`warm_up_to`] do that ahead of time. A tensor
//! may have any size, but an axis that is indexed, or a line that is scanned or normalised, has at
//! most 2³¹ − 2²⁴ elements.

mod activation;
pub mod attention;
pub mod block;
pub mod check;
pub mod conv;
mod copier;
pub mod elementwise;
pub mod gemm;
mod image;
pub mod linear_cross_entropy;
pub mod moe;
pub mod norm;
mod operand;
mod parameters;
mod plan;
pub mod pool;
pub mod quantized;
pub mod reduce;
pub mod resize;
pub mod rows;
pub mod sample;
pub mod scatter_add;
pub mod select;
pub mod softmax;
pub mod sort;
mod source;
pub mod tuning;
mod types;

pub use activation::Activation;
pub use gemm::Gemm;
pub use image::{Channels, Sliding};
pub use operand::Operand;
pub use plan::{
    DryRun, Launcher, Operator, Plan, Problem, Workspace, Workspace as RowWorkspace, WorkspaceRef,
    parse_config, print_config, warm, warm_up_to, workspace_len,
};
pub use rows::Values;
pub use source::{InPlace, Sink, Source};
pub use types::{Number, Real};
use warploom_runtime::{Graph, Result, Stream};

thread_local! {
    static IS_REHEARSAL: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Captures a graph that no user will replay.
fn rehearse(stream: &Stream, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
    let _restore = scopeguard::guard(IS_REHEARSAL.replace(true), |before| {
        IS_REHEARSAL.set(before)
    });
    stream.capture(work)
}

fn is_for_replay(stream: &Stream) -> bool {
    stream.is_capturing() && !IS_REHEARSAL.get() && !stream.is_dry_run()
}
