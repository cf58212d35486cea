//! Matrix multiplication with a fused epilogue: `out = epilogue(A · B, inputs…)`.
//!
//! A is M by K and B is K by N, in any float type or `i8`. N and K belong to the plan, and M and
//! the number of batches are free at each run. Products are summed in `f32` or wider, in a fixed
//! order, and the epilogue sees those sums before any rounding. [`compose`] has the parts for GEMMs
//! of your own.
//!
//! ```
//! use warploom_ops::gemm::{Gemm, PerColumn};
//! use warploom_runtime::Device;
//! use warploom_runtime::lang::{Tile, bf16};
//!
//! let device = Device::best()?;
//! let stream = device.stream()?;
//! let (tokens, n, k) = (3, 16, 32);
//! let linear = Gemm::<bf16>::linear(n, k)
//!     .epilogue(|acc: Tile<f32>, bias: PerColumn<bf16>| (acc + bias.load().cast()).relu().cast::<bf16>())
//!     .build(&device)?;
//!
//! let x = stream.upload(&vec![bf16::ONE; tokens * k], [tokens, k])?;
//! let w = stream.upload(&vec![bf16::ONE; n * k], [n, k])?;
//! let bias = stream.upload(&vec![bf16::NEG_ONE; n], [n])?;
//! let mut out = stream.alloc([tokens, n])?;
//! linear.run(&stream, &x, &w, &bias, &mut out)?;
//! assert_eq!(stream.download(&out)?, vec![bf16::from_f32(31.0); tokens * n]);
//! # Ok::<(), warploom_runtime::Error>(())
//! ```

mod any_plan;
mod arguments;
mod block_scaled;
pub mod chain;
pub mod compose;
mod config;
mod config_text;
mod contraction;
pub mod epilogue;
mod fetched;
mod format;
mod grouped;
mod heuristic;
mod input;
mod kernels;
mod matrices;
mod operator;
mod packed;
mod piece;
mod plan;
mod problem;
mod quantized;
pub mod reference;
mod totals;

pub(crate) use any_plan::AnyPlan;
pub(crate) use arguments::Args as GemmArgs;
pub use block_scaled::BlockScaled;
pub use chain::Chain;
pub use config::{Config, Kernel, Reads};
pub use contraction::{Contraction, Einsum};
pub use epilogue::{Epilogue, Fusion, Signature, Sums};
pub use fetched::Fetched;
pub use format::{Format, Parts, Plain, Weights};
pub use grouped::GroupedPlan;
pub use input::{Current, Extents, Input, Output, PerColumn, PerElement, PerRow};
pub(crate) use matrices::Strided;
pub use matrices::{Matrices, MatricesMut};
pub use piece::{Piece, Region};
pub use plan::Plan;
pub use problem::Gemm;
pub use quantized::{Quantized, Quantum};
pub use totals::{ColumnMaxima, ColumnSums, RowMaxima, RowSums, Totals, TotalsReduction};

const NAME: &str = "gemm";
