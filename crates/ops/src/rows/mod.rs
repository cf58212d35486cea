//! The row kernel, on which all operators that are bound by memory are built. Yours can be too.
//!
//! Some [operands](crate::Operand), in numbered slots, are broadcast to one shape. Its axes are of
//! two kinds: the *line*, along which a [`Row`] can be reduced, and the rest, which count the rows.
//! An operator is a closure over one row, which makes passes over its [items](Item). This module
//! chooses how threads share rows, keeps a row in registers if it fits, and makes every access as
//! wide as the strides allow.
//!
//! ```
//! use warploom_ops::rows::{Axes, Mode, Pressure, RowKernel};
//! use warploom_runtime::Device;
//! use warploom_runtime::lang::Val;
//!
//! let device = Device::best()?;
//! let stream = device.stream()?;
//! // Each line over its sum. One slot is read in full, and the next is the output.
//! let shares = RowKernel::new("shares", &device, Mode::Passes(Pressure::Usual), 1, |row| {
//!     let sum = row.reduce(Val::from(0.0f32), |a, b| a + b, |item| item.read(0));
//!     row.each(|item| item.write(1, item.read::<f32>(0) / sum));
//! });
//! let (x, mut out) = (stream.upload(&[1u8, 3, 2, 2], [2, 2])?, stream.alloc::<f32, 2>([2, 2])?);
//! let slots = [Some(x.view().into()), Some(out.view_mut().into())];
//! shares.run_rows(&stream, &[2, 2], Axes::new("shares", &[-1], 2)?, &slots)?;
//! assert_eq!(stream.download(&out)?, [0.25, 0.75, 0.5, 0.5]);
//! # Ok::<(), warploom_runtime::Error>(())
//! ```

mod capacity;
mod chunk;
mod class;
mod config;
mod exchange;
mod geometry;
mod group;
mod heuristic;
mod kernel;
mod look_back;
mod operator;
mod problem;
mod reduce;
mod row;
mod scan;
mod staging;
mod sums;
mod values;

pub use chunk::Item;
pub use config::RowConfig;
pub use geometry::{Mode, Pressure};
pub(crate) use group::RowGroup;
pub(crate) use look_back::{statuses, take_ticket};
pub use operator::RowKernel;
pub use problem::Axes;
pub(crate) use problem::{MAX_LINE, Problem};
pub use row::Row;
pub use values::{Carried, Values, select};
pub(crate) use values::{Monoid, Word, Words, exp};

pub(crate) use crate::operand::{Dims, Operand};
