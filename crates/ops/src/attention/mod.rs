//! Fused attention: `out = softmax(scale · q·kᵀ) · v`, with no matrix of scores in memory.
//!
//! Tensors are `[batch, tokens, heads, size]`, in `bf16`, `f16`, `f32` or `e4m3`. The heads, their sizes and the
//! mask belong to the [`Attention`], and all counts of sequences and tokens are free at each run.
//! One [`Plan`] serves prefill and decode: its [`Batch`] says whether sequences are packed, and
//! whether the keys are a paged cache that [`Append`] fills. [`Backward`] gives the gradients.
//!
//! ```
//! use warploom_ops::attention::{Align, Attention, Batch, Mask};
//! use warploom_runtime::Device;
//! use warploom_runtime::lang::bf16;
//!
//! let device = Device::best()?;
//! let stream = device.stream()?;
//! let (tokens, heads, kv_heads, size) = (5, 4, 2, 32);
//! let causal = Mask::causal(Align::BottomRight);
//! let attention = Attention::<bf16>::new(heads, size).kv_heads(kv_heads).mask(causal).build(&device)?;
//!
//! let q = stream.zeros([1, tokens, heads, size])?;
//! let kv = stream.upload(&vec![bf16::ONE; tokens * kv_heads * size], [1, tokens, kv_heads, size])?;
//! let mut out = stream.alloc([1, tokens, heads, size])?;
//! attention.run(&stream, Batch::new(&q, &kv, &kv), (), &mut out)?;
//! assert_eq!(stream.download(&out)?, vec![bf16::ONE; tokens * heads * size]);
//! # Ok::<(), warploom_runtime::Error>(())
//! ```

mod append;
mod backward;
mod batch;
mod block_mask;
mod closures;
mod config;
mod forward;
mod heuristic;
mod kernels;
mod layer;
mod merge;
mod operator;
mod problem;
pub mod reference;
mod rotary;
mod score;

pub use append::{Append, CacheMut};
pub use backward::{Backward, Gradients, Saved};
pub use batch::Batch;
pub use block_mask::{BlockState, MASK_BLOCK, MaskBuilder};
pub use config::{BackwardConfig, Config, Tier};
pub use forward::{Output, Plan};
pub use merge::{MAX_PARTS, Merge, Part};
pub use problem::{Align, Attention, MAX_HEAD_SIZE, MAX_TOKENS, Mask};
pub use rotary::Rotary;
pub use score::{Position, Score};
