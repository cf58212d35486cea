//! The formats of GGUF files, which llama.cpp writes. Each takes one tensor: its bytes in the file.
#![expect(
    clippy::single_range_in_vec_init,
    reason = "a record is a list of ranges"
)]

use warploom_runtime::lang::Val;
use warploom_runtime::lang::ir::Type;

use super::floats::half_e8m0;
use super::{Blocks, Bytes, Codes, Group};

/// Every one.
pub const ALL: [Blocks; 13] = [
    Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4,
];

/// The one of this name, in either letter case.
pub fn named(name: &str) -> Option<Blocks> {
    ALL.into_iter()
        .find(|it| it.name.eq_ignore_ascii_case(name))
}

/// 4 bits, and a scale for each 32.
pub const Q4_0: Blocks = Blocks {
    name: "Q4_0",
    weights: 32,
    bytes: 18,
    record: &[0..2],
    codes: Codes::Unsigned(4),
    group: 32,
    scale_type: Type::F16,
    code: |block, index| block.interleaved(2, 4, 16, index),
    decode: |record, _| Group::scaled(record.f16(0)).with_zero(8.0),
};

/// 4 bits, and a scale and an offset for each 32.
pub const Q4_1: Blocks = Blocks {
    name: "Q4_1",
    bytes: 20,
    record: &[0..4],
    code: |block, index| block.interleaved(4, 4, 16, index),
    decode: |record, _| Group::scaled(record.f16(0)).with_offset(record.f16(2)),
    ..Q4_0
};

/// 5 bits, and a scale for each 32.
pub const Q5_0: Blocks = Blocks {
    name: "Q5_0",
    bytes: 22,
    codes: Codes::Unsigned(5),
    code: |block, index| block.interleaved(6, 4, 16, index) | block.field(2, 1, index) << 4,
    decode: |record, _| Group::scaled(record.f16(0)).with_zero(16.0),
    ..Q4_0
};

/// 5 bits, and a scale and an offset for each 32.
pub const Q5_1: Blocks = Blocks {
    name: "Q5_1",
    bytes: 24,
    codes: Codes::Unsigned(5),
    code: |block, index| block.interleaved(8, 4, 16, index) | block.field(4, 1, index) << 4,
    ..Q4_1
};

/// 8 bits, and a scale for each 32.
pub const Q8_0: Blocks = Blocks {
    name: "Q8_0",
    bytes: 34,
    codes: Codes::Unsigned(8),
    code: |block, index| block.byte(2 + index) ^ 0x80,
    decode: |record, _| Group::scaled(record.f16(0)).with_zero(128.0),
    ..Q4_0
};

/// 2 bits, and a scale and an offset of 4 bits for each 16.
pub const Q2_K: Blocks = Blocks {
    name: "Q2_K",
    weights: 256,
    bytes: 84,
    record: &[0..16, 80..84],
    codes: Codes::Unsigned(2),
    group: 16,
    scale_type: Type::F16,
    code: |block, index| block.interleaved(16, 2, 32, index),
    decode: |record, index| {
        let both = record.byte(index);
        Group::multiple(record.f16(16), (both & 15).cast())
            .with_offset(-record.f16(18) * (both >> 4).cast::<f32>())
    },
};

/// 3 bits, and a scale of 6 bits for each 16.
pub const Q3_K: Blocks = Blocks {
    name: "Q3_K",
    bytes: 110,
    record: &[96..110],
    codes: Codes::Unsigned(3),
    code: |block, index| {
        block.interleaved(32, 2, 32, index) | block.interleaved(0, 1, 32, index) << 2
    },
    decode: |record, index| {
        let scale = record.interleaved(0, 4, 8, index) | record.interleaved(8, 2, 4, index) << 4;
        Group::multiple(record.f16(12), (scale - 32).cast()).with_zero(4.0)
    },
    ..Q2_K
};

/// 4 bits, and a scale and an offset of 6 bits for each 32.
pub const Q4_K: Blocks = Blocks {
    name: "Q4_K",
    bytes: 144,
    record: &[0..16],
    codes: Codes::Unsigned(4),
    group: 32,
    code: |block, index| block.interleaved(16, 4, 32, index),
    decode: scale_and_minimum,
    ..Q2_K
};

/// 5 bits, and a scale and an offset of 6 bits for each 32.
pub const Q5_K: Blocks = Blocks {
    name: "Q5_K",
    bytes: 176,
    codes: Codes::Unsigned(5),
    code: |block, index| {
        block.interleaved(48, 4, 32, index) | block.interleaved(16, 1, 32, index) << 4
    },
    ..Q4_K
};

/// 6 bits, and a scale of 8 bits for each 16.
pub const Q6_K: Blocks = Blocks {
    name: "Q6_K",
    bytes: 210,
    record: &[192..210],
    codes: Codes::Unsigned(6),
    code: |block, index| {
        block.interleaved(0, 4, 64, index) | block.interleaved(128, 2, 32, index) << 4
    },
    decode: |record, index| {
        Group::multiple(record.f16(16), record.byte(index).cast()).with_zero(32.0)
    },
    ..Q2_K
};

/// 4 bits that pick from uneven levels, and a scale for each 32.
pub const IQ4_NL: Blocks = Blocks {
    name: "IQ4_NL",
    codes: Codes::Table([
        -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
    ]),
    decode: |record, _| Group::scaled(record.f16(0)),
    ..Q4_0
};

/// The same levels, and a scale of 6 bits for each 32.
pub const IQ4_XS: Blocks = Blocks {
    name: "IQ4_XS",
    weights: 256,
    bytes: 136,
    record: &[0..8],
    code: |block, index| block.interleaved(8, 4, 16, index),
    decode: |record, index| {
        let scale = record.field(4, 4, index) | record.field(2, 2, index) << 4;
        Group::multiple(record.f16(0), (scale - 32).cast())
    },
    ..IQ4_NL
};

/// FP4, and a power of two for each 32.
pub const MXFP4: Blocks = Blocks {
    name: "MXFP4",
    bytes: 17,
    record: &[0..1],
    codes: Codes::DOUBLED_FP4,
    scale_type: Type::BF16,
    code: |block, index| block.interleaved(1, 4, 16, index),
    decode: |record, _| Group::scaled(half_e8m0(record.byte(0))),
    ..Q4_0
};

/// The first four groups have their 6 bits in bytes of their own. The others have two in the top of
/// those bytes, and four in a third.
fn scale_and_minimum(record: &Bytes, index: Val<u32>) -> Group {
    let shared = record.byte(12 + index % 4);
    let six_bits = |start: u32, low: Val<u32>| {
        let own = record.byte(start + index % 4);
        index.lt(4).select(own & 63, low | own >> 2 & 0x30)
    };
    Group::multiple(record.f16(0), six_bits(4, shared & 15).cast())
        .with_offset(-record.f16(2) * six_bits(8, shared >> 4).cast::<f32>())
}
