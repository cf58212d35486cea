//! Tensor contraction.

/// A contraction.
pub struct Contraction;
