//! The row kernel, on which all operators that are bound by memory are built.
//!
//! Some tensors are broadcast to one shape. Its axes are of two kinds: the *line*, along which a [`Row`] can be reduced,
//! and the rest, which count the rows. An operator is a closure over one row, which makes passes over its elements. This
//! module chooses how threads share rows, keeps a row in registers if it fits, and makes every access as wide as the
//! strides allow.

mod chunk;
mod config;
mod exchange;
mod geometry;
mod kernel;
mod operand;
mod outline;
mod problem;
mod program;
mod row;
mod source;
mod survey;
mod values;

pub(crate) use chunk::Spot;
pub use config::RowConfig;
pub(crate) use geometry::{Mode, Pressure};
pub(crate) use operand::{Dims, Operand};
pub(crate) use problem::{Axes, MAX_LINE, Problem};
pub(crate) use program::Program;
pub(crate) use row::{Carried, Row};
pub use source::{InPlace, Sink, Source};
pub use survey::{RowSurvey, tune_rows};
pub use values::{Number, Real, Values};
pub(crate) use values::{Word, exp, select};
