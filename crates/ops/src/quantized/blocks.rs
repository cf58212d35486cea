//! The schemes that keep each block's codes and scales together.

use std::ops::Range;

use warploom_runtime::lang::Val;
use warploom_runtime::lang::ir::Type;
use warploom_runtime::{Result, ensure};

use super::{Bytes, Codes, Encoding, Group, NAME, Scheme, Stored};

/// A [`Scheme`] of one tensor, each of whose rows is some blocks of a fixed size. [GGUF's](super::gguf)
/// are such.
#[derive(Clone, Copy, Debug)]
pub struct Blocks {
    /// Its name.
    pub name: &'static str,
    /// The weights of a block: a power of two.
    pub weights: u32,
    /// The bytes of a block.
    pub bytes: u32,
    /// Those of them that are not codes. One after another, they are its record.
    pub record: &'static [Range<u32>],
    /// What its codes stand for.
    pub codes: Codes,
    /// The weights that share a scale: a power of two, from 16 up.
    pub group: u32,
    /// See [`Encoding::scale_type`].
    pub scale_type: Type,
    /// The code of one of a block's weights.
    pub code: fn(block: &Bytes, index: Val<u32>) -> Val<u32>,
    /// Decodes one of its groups.
    pub decode: fn(record: &Bytes, index: Val<u32>) -> Group,
}

impl Blocks {
    fn block<'a>(&self, stored: &Stored<'a>, row: Val<u32>, block: Val<u32>) -> Bytes<'a> {
        let [_, k] = stored.shape;
        stored.tensors[0].after((row * (k / self.weights) + block) * self.bytes)
    }

    fn record_places(&self) -> impl Iterator<Item = u32> {
        self.record.iter().cloned().flatten()
    }
}

impl Scheme for Blocks {
    fn name(&self) -> String {
        self.name.into()
    }

    fn encoding(&self) -> Encoding {
        let record_bytes = self.record_places().count() as u32;
        Encoding {
            scale_type: self.scale_type,
            ..Encoding::new(self.codes, self.group, self.weights, record_bytes)
        }
    }

    fn tensors(&self, [n, k]: [usize; 2]) -> Result<Vec<(&'static str, usize)>> {
        let Self { name, weights, .. } = *self;
        ensure!(
            k.is_multiple_of(weights as usize),
            NAME,
            "{name} has blocks of {weights} weights, which do not divide a K of {k}"
        );
        Ok(vec![(
            "blocks",
            n * (k / weights as usize) * self.bytes as usize,
        )])
    }

    fn code(&self, stored: &Stored, row: Val<u32>, column: Val<u32>) -> Val<u32> {
        (self.code)(
            &self.block(stored, row, column / self.weights),
            column % self.weights,
        )
    }

    fn record_byte(&self, stored: &Stored, row: Val<u32>, block: Val<u32>, byte: u32) -> Val<u32> {
        let place = self.record_places().nth(byte as usize).unwrap_or_default();
        self.block(stored, row, block).byte(place)
    }

    fn group(&self, record: &Bytes, _: &Bytes, index: Val<u32>) -> Group {
        (self.decode)(record, index)
    }
}
