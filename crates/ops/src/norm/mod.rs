//! Layer, RMS, group and batch norm: `activation(normalize(x + residual) · weight + bias)`, perhaps
//! quantised.
//!
//! ```
//! use warploom_ops::norm::{Extras, Norm};
//! use warploom_runtime::Device;
//!
//! let device = Device::best()?;
//! let stream = device.stream()?;
//! let (x, weight) = (stream.upload(&[3.0f32, -3.0, 5.0, 5.0], [2, 2])?, stream.upload(&[1.0, 10.0], [2])?);
//! let mut out = stream.alloc([2, 2])?;
//! Norm::rms().eps(0.0).build::<f32, f32>(&device)?.run(&stream, &x, Extras::new().weight(&weight), &mut out)?;
//! assert_eq!(stream.download(&out)?, [1.0, -10.0, 1.0, 10.0]);
//! # Ok::<(), warploom_runtime::Error>(())
//! ```

mod backward;
mod backward_kernels;
mod comoments;
mod extras;
mod forward;
mod problem;
pub mod reference;
mod statistics;

pub use backward::{Backward, Gradients};
pub use extras::Extras;
pub use forward::Plan;
pub use problem::Norm;

const NAME: &str = "norm";
