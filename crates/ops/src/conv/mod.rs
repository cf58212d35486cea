//! Convolution over one to three axes.

mod columns;

pub use columns::Columns;
