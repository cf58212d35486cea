//! Quantised weights, in the formats that models are published in.
//!
//! A [`Scheme`] says how a format lies in its files, and how to decode it. [`Packed::pack`] rearranges
//! a matrix's bytes once, on the device and at their own size, into the order in which the matrix
//! instructions want them. All schemes then share the kernels of
//! [`Gemm::linear_packed`](crate::Gemm::linear_packed) and of [`Dequantize`].
//!
//! A weight is decoded in `f32`, as the formats' own decoders do, and rounded once to the
//! activations' type. Activations are quantised only where [that is asked for](Packed::with_activations).
//!
//! ```
//! use warploom_ops::Gemm;
//! use warploom_ops::quantized::{Packed, gguf};
//! use warploom_runtime::Device;
//! use warploom_runtime::lang::{bf16, f16};
//!
//! let device = Device::best()?;
//! let stream = device.stream()?;
//! let (tokens, n, k) = (3, 48, 64);
//! // Blocks of 32 weights: a scale of ½, and codes of 10, which stand for 2.
//! let block = [&f16::from_f32(0.5).to_le_bytes()[..], &[0xaa; 16]].concat();
//! let file = block.repeat(n * k / 32);
//!
//! let format = Packed::new(gguf::Q4_0, n, k)?;
//! let weights = format.pack(&device, &stream, [&stream.upload(&file, [file.len()])?])?;
//! let linear = Gemm::<bf16>::linear_packed(&format).build(&device)?;
//!
//! let x = stream.upload(&vec![bf16::ONE; tokens * k], [tokens, k])?;
//! let mut out = stream.alloc([tokens, n])?;
//! linear.run(&stream, &x, &weights, (), &mut out)?;
//! assert_eq!(stream.download(&out)?, vec![bf16::from_f32(64.0); tokens * n]);
//! # Ok::<(), warploom_runtime::Error>(())
//! ```

mod activations;
mod blocks;
mod bytes;
mod decode;
mod dequantize;
mod floats;
pub mod gguf;
mod integers;
mod narrow;
mod pack;
mod packed;
mod panels;
pub mod reference;
mod scheme;
mod staged;

pub use activations::Activations;
pub use blocks::Blocks;
pub use bytes::Bytes;
pub use dequantize::Dequantize;
pub use floats::{Fp8, Fp8Scales, Mx, Nvfp4};
pub use integers::{Awq, CompressedTensors, Gptq};
pub use packed::{Packed, PackedWeights};
pub(crate) use panels::{PANEL_ROWS, Panels};
pub use scheme::{Codes, Encoding, Group, Scheme, Stored};
pub(crate) use staged::{Decoder, Span, StripShape, WeightStrip};

const NAME: &str = "quantized";
