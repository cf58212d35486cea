//! Activations that a layer quantises before it multiplies them.

use std::cell::Cell;
use std::fmt;

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{Target, set_grid, thread_index, trace};
use warploom_runtime::{Result, ensure};

use super::{Bytes, Codes, NAME, Packed};

/// What a layer [quantises its input](Packed::with_activations) to, in a kernel before the product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activations {
    /// `e4m3`, with a scale for each token that takes its greatest magnitude to 448. The weights are
    /// integers of up to 4 bits, or FP4.
    Fp8,
    /// `i8`, with one that takes it to 127. The weights are integers of up to 7 bits, or index a table
    /// other than FP4's.
    Int8,
    /// MXFP8 of `e4m3`: a power of two for each 32. The weights are in any format.
    MxFp8,
    /// MXFP4, likewise.
    MxFp4,
}

impl Activations {
    /// The type in which the product takes both its factors, if that is not the layer's own.
    pub fn factor(self) -> Option<Type> {
        match self {
            Self::Fp8 => Some(Type::E4M3),
            Self::Int8 => Some(Type::I8),
            Self::MxFp8 | Self::MxFp4 => None,
        }
    }

    /// The greatest magnitude of an element.
    pub(crate) fn greatest(self) -> f32 {
        match self {
            Self::Fp8 | Self::MxFp8 => 448.0,
            Self::Int8 => 127.0,
            Self::MxFp4 => 6.0,
        }
    }

    /// For floats: the bits of an element's fraction, and the least normal element.
    pub(crate) fn precision(self) -> (i32, f32) {
        match self {
            Self::MxFp4 => (1, 1.0),
            _ => (3, 1.0 / 64.0),
        }
    }

    /// Refuses weights whose codes the factors' type cannot hold exactly, or that change their scale
    /// within one matrix instruction.
    pub(super) fn check(self, format: &Packed) -> Result<()> {
        let (encoding, [_, k]) = (format.encoding(), format.shape());
        ensure!(
            k.is_multiple_of(32),
            NAME,
            "with {self} activations K must be a multiple of 32, and it is {k}"
        );
        let holds_codes = match (self, encoding.codes) {
            (Self::MxFp8 | Self::MxFp4, _) => return Ok(()),
            (_, Codes::DOUBLED_FP4) => self == Self::Fp8,
            (_, Codes::Table(_)) => self == Self::Int8,
            (_, Codes::Unsigned(bits)) => bits <= if self == Self::Fp8 { 4 } else { 7 },
            (_, Codes::Float8(_)) => false,
        };
        let name = format.name();
        ensure!(
            holds_codes,
            NAME,
            "{self} does not hold the codes of {name}"
        );
        ensure!(
            encoding.group >= 32,
            NAME,
            "{self} activations need groups of 32 weights or more, and {name} has {}",
            encoding.group
        );
        ensure!(
            !has_offsets(format)?,
            NAME,
            "{self} activations take no weights with offsets, as {name} has"
        );
        Ok(())
    }
}

/// Only tracing a scheme's groups tells.
fn has_offsets(format: &Packed) -> Result<bool> {
    let has_offsets = Cell::new(false);
    trace(NAME, Target::SM_80, &[], |()| {
        set_grid([1]);
        let bytes = Bytes::of_values(vec![thread_index().cast(); 64]);
        let group = format.scheme().group(&bytes, &bytes, thread_index());
        has_offsets.set(group.offset.constant() != Some(0.0));
    })?;
    Ok(has_offsets.get())
}

impl fmt::Display for Activations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Fp8 => "fp8",
            Self::Int8 => "int8",
            Self::MxFp8 => "mxfp8",
            Self::MxFp4 => "mxfp4",
        })
    }
}
