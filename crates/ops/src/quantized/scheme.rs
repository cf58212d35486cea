//! What a format of weights tells the kernels.

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{IntoVal, Val};
use warploom_runtime::{Result, ensure};

use super::{Bytes, NAME};

/// A format of quantised weights. Each weight has a *code*, and each *group* of neighbours along K a
/// scale. The scales of a *block* of groups are a *record* of a few bytes.
///
/// The methods on [`Val`]s are traced into kernels. One that keeps a block's codes and scales together
/// is quicker to write as [`Blocks`](super::Blocks).
pub trait Scheme: Send + Sync + 'static {
    /// What errors and the tuning file call it. Schemes that decode differently have different names.
    fn name(&self) -> String;

    /// What its codes and records are.
    fn encoding(&self) -> Encoding;

    /// The name and the bytes of each tensor that stores a matrix of N by K, or why none can.
    fn tensors(&self, shape: [usize; 2]) -> Result<Vec<(&'static str, usize)>>;

    /// The code of one weight.
    fn code(&self, stored: &Stored, row: Val<u32>, column: Val<u32>) -> Val<u32>;

    /// One byte of the record of a row's block.
    fn record_byte(&self, stored: &Stored, row: Val<u32>, block: Val<u32>, byte: u32) -> Val<u32>;

    /// One of the [bytes](Encoding::row_bytes) that serve a whole row.
    fn row_byte(&self, _stored: &Stored, _row: Val<u32>, _byte: u32) -> Val<u32> {
        0.into()
    }

    /// Decodes the group of this index within a block, from the block's record and the row's bytes.
    fn group(&self, record: &Bytes, row: &Bytes, index: Val<u32>) -> Group;
}

/// One matrix as its file has it.
pub struct Stored<'a> {
    /// Its N and K.
    pub shape: [u32; 2],
    /// Those that [`Scheme::tensors`] lists.
    pub tensors: Vec<Bytes<'a>>,
}

/// What a weight's code stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codes {
    /// An unsigned integer of 1 to 8 bits.
    Unsigned(u32),
    /// One of sixteen integers, by a code of 4 bits.
    Table([i8; 16]),
    /// An 8-bit float, of this type.
    Float8(Type),
}

impl Codes {
    /// Twice each value of FP4, which is E2M1.
    pub const DOUBLED_FP4: Self =
        Self::Table([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]);

    /// The bits of one.
    pub const fn bits(self) -> u32 {
        match self {
            Self::Unsigned(bits) => bits,
            Self::Table(_) => 4,
            Self::Float8(_) => 8,
        }
    }
}

/// What a [`Scheme`]'s codes and records are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding {
    /// Its codes.
    pub codes: Codes,
    /// The weights of a group: a power of two, from 16 up.
    pub group: u32,
    /// Those of a block: a power of two too, and no fewer.
    pub block: u32,
    /// The bytes of a block's record, up to 64. With none, a row is one group.
    pub record_bytes: u32,
    /// Whether each sixteen rows have the same records, which are then kept once.
    pub shares_records: bool,
    /// The bytes that serve a whole row, up to 8.
    pub row_bytes: u32,
    /// The narrowest type that holds exactly whatever [`Group::scaled`] is given. Weights decode faster
    /// for a type of 16 bits.
    pub scale_type: Type,
    /// Whether the last tensor has an `i32` for each column, which names its group: GPTQ's act-order.
    /// A block is then one group.
    pub has_group_indices: bool,
}

impl Encoding {
    /// One whose scales need an `f32`, and which has nothing for a whole row.
    pub const fn new(codes: Codes, group: u32, block: u32, record_bytes: u32) -> Self {
        Self {
            codes,
            group,
            block,
            record_bytes,
            shares_records: false,
            row_bytes: 0,
            scale_type: Type::F32,
            has_group_indices: false,
        }
    }

    /// One that has only so many bytes for each row.
    pub const fn of_rows(codes: Codes, row_bytes: u32) -> Self {
        Self {
            row_bytes,
            ..Self::new(codes, MAX_BLOCK, MAX_BLOCK, 0)
        }
    }

    pub(super) fn check(&self, name: &str) -> Result<()> {
        let Self { group, block, .. } = *self;
        let is_size = |size: u32| size.is_power_of_two() && (16..=MAX_BLOCK).contains(&size);
        ensure!(
            is_size(group) && is_size(block) && group <= block,
            NAME,
            "{name} has groups of {group} in blocks of {block}, and both must be powers of two from 16 up"
        );
        let is_code = match self.codes {
            Codes::Unsigned(bits) => (1..=8).contains(&bits),
            Codes::Table(_) => true,
            Codes::Float8(ty) => matches!(ty, Type::E4M3 | Type::E5M2),
        };
        ensure!(
            is_code,
            NAME,
            "{name} has codes of {:?}, and they must be 1 to 8 bits, or an 8-bit float",
            self.codes
        );
        ensure!(
            self.record_bytes <= 64 && self.row_bytes <= 8,
            NAME,
            "{name} has {} bytes for a block and {} for a row, and the limits are 64 and 8",
            self.record_bytes,
            self.row_bytes
        );
        ensure!(
            !self.has_group_indices || group == block && self.record_bytes > 0,
            NAME,
            "{name} names each column's group, so its blocks must be single groups"
        );
        Ok(())
    }
}

/// The most weights of a block.
const MAX_BLOCK: u32 = 1 << 24;

/// What makes weights of a group's codes: `(code − zero) · scale + offset`.
#[derive(Clone, Copy, Debug)]
pub struct Group {
    pub(super) scale: Val<f32>,
    pub(super) zero: Val<f32>,
    pub(super) offset: Val<f32>,
    /// Whether the scale is one of the encoding's type [times](Self::multiple) a small integer.
    pub(super) is_multiple: bool,
}

impl Group {
    /// One with only a scale.
    pub fn scaled(scale: Val<f32>) -> Self {
        Self {
            scale,
            zero: 0.0.into(),
            offset: 0.0.into(),
            is_multiple: false,
        }
    }

    /// One whose scale is a block's times an integer of its own, as in GGUF's K-quants.
    pub fn multiple(of_block: Val<f32>, own: Val<i8>) -> Self {
        Self {
            is_multiple: true,
            ..Self::scaled(of_block * own.cast::<f32>())
        }
    }

    /// The same with a zero point: a whole number in the range of the codes, which are unsigned.
    #[must_use]
    pub fn with_zero(self, zero: impl IntoVal<f32>) -> Self {
        let zero = zero.into_val();
        Self { zero, ..self }
    }

    /// The same with an offset.
    #[must_use]
    pub fn with_offset(self, offset: Val<f32>) -> Self {
        Self { offset, ..self }
    }
}

/// Refuses a type of scales that is no float of 16 or 32 bits, and gives its bytes.
pub(super) fn scale_bytes(scales: Type) -> Result<usize> {
    ensure!(
        matches!(scales, Type::F16 | Type::BF16 | Type::F32),
        NAME,
        "scales are f16, bf16 or f32, not {scales}"
    );
    Ok(scales.bytes() as usize)
}
