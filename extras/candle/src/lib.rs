//! Warploom's operators on candle's tensors. They take any strides, work on candle's stream with no
//! wait on the host, and join a graph that candle is capturing.
//!
//! ```no_run
//! use candle_core::{DType, Device, Module, Tensor};
//! use warploom_candle::warploom::prelude::{Activation, bf16};
//!
//! let device = Device::new_cuda(0)?;
//! let (weight, bias) = (Tensor::zeros((256, 64), DType::BF16, &device)?, Tensor::zeros(256, DType::BF16, &device)?);
//! let linear = warploom_candle::Linear::<bf16>::new(weight, bias, Activation::GeluTanh)?;
//! let y = linear.forward(&Tensor::zeros((8, 100, 64), DType::BF16, &device)?)?;
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! Like a tensor, an operator must outlive the graphs that have captured it. [`Link`] runs any other
//! of Warploom's operators, or a kernel of yours.

mod attention;
mod linear;
mod link;
mod norm;
mod operand;
mod quantized;
mod rope;

pub use attention::{Attention, PagedAttention, Pages};
use candle_core::WithDType;
pub use linear::Linear;
pub use link::{Link, Run};
pub use norm::Norm;
pub use operand::{Input, Output};
pub use quantized::QMatMul;
pub use rope::Rope;
pub use warploom;
use warploom::prelude::Half;

/// `bf16` or `f16`, which both libraries take from the `half` crate.
pub trait Float: Half + WithDType {}

impl<T: Half + WithDType> Float for T {}

fn wrap(error: impl Into<warploom::Error>) -> candle_core::Error {
    candle_core::Error::wrap(error.into())
}
