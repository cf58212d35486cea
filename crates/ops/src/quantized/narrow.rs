//! From a thread's words to codes of 8 bits, less their zero points, for 8-bit tensor cores. They are
//! exact, and their scales multiply the sums.

use warploom_runtime::lang::Val;
use warploom_runtime::lang::ir::Type;

use super::decode::{BYTES, GroupWords};
use super::{Codes, Group, Panels};

const SIGNS: u32 = 0x80 * BYTES;

impl Group {
    /// Its scale, and its zero point in each byte. It has no offset.
    pub(super) fn for_narrow(self) -> GroupWords {
        [
            self.scale.bitcast(),
            self.zero.cast::<u32>() * BYTES,
            0.into(),
        ]
    }
}

impl Codes {
    /// How many times as large codes are as [their factors](Panels::narrow) of a type.
    pub(crate) fn per_factor(self, ty: Type) -> f32 {
        match (self, ty) {
            (_, Type::I8) => 1.0,
            (Self::DOUBLED_FP4, _) => 128.0,
            _ => 512.0,
        }
    }
}

impl Panels {
    /// The four `i8`s or `e4m3`s from a [position](Self::position) on, which are of one row.
    pub(super) fn narrow(
        &self,
        ty: Type,
        words: &[Val<u32>],
        first: u32,
        zeros: Val<u32>,
    ) -> Val<u32> {
        let codes = self.encoding.codes;
        if codes == Codes::DOUBLED_FP4 {
            let in_order = words[first as usize / 8].permute_bytes(0, 0x3120);
            let nibbles = in_order >> (first % 8);
            return (nibbles << 2 & (0x1c * BYTES)) | (nibbles << 4 & SIGNS);
        }
        let bytes = self.four_bytes(words, first);
        if let Codes::Table(_) = codes {
            // No byte carries into the next, since each is under 128 plus the bias.
            return (bytes + (128 - codes.bias()) * BYTES) ^ SIGNS;
        }
        if ty == Type::I8 {
            return ((bytes | SIGNS) - zeros) ^ SIGNS;
        }
        // Up to 15, the bits of an `e4m3` are its sign and its magnitude in 512ths.
        bytes.abs_diff_bytes(zeros) | ((zeros | SIGNS) - bytes) & SIGNS
    }
}
