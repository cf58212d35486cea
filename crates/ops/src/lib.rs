//! Warploom's operators. They are written in the kernel language, with nothing that a user's own crate cannot use.
//!
//! Each is made once for a device, and then run any number of times, from any thread.
//!
//! The operators other than [`Gemm`] take tensors of any rank and strides, as a [`Source`] or a [`Sink`]. An axis may be
//! negative, and −1 is the last. They compile a kernel when they first meet a layout or a class of widths: [`warm`]
//! does that ahead of time. A tensor may have any size, but an axis that is indexed, or a line that is scanned or
//! normalised, has at most 2³¹ − 2²⁴ elements.

mod activation;
pub mod attention;
pub mod check;
pub mod conv;
pub mod elementwise;
pub mod gemm;
mod image;
pub mod moe;
pub mod norm;
pub mod pool;
pub mod reduce;
pub mod resize;
mod rows;
pub mod softmax;
pub mod tuning;
mod workspace;

pub use activation::Activation;
pub use gemm::Gemm;
pub use image::{Channels, Sliding};
pub use rows::{InPlace, Number, Real, Sink, Source, Values};
use warploom_runtime::{Result, Stream};

/// Compiles the kernels and reserves the workspace that the runs in `work` need, and does not run them. After it, the
/// same runs neither compile, allocate nor synchronise.
pub fn warm(stream: &Stream, work: impl FnOnce() -> Result<()>) -> Result<()> {
    stream.capture(work).map(drop)
}
