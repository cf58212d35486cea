//! Codes and blocks decoded on the host, one weight at a time, for checking.

use warploom_runtime::lang::f16;

use super::Activations;

const FP4: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
const LEVELS: [i8; 16] = [
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
];

/// The value of the FP4 code in a byte's low half.
pub fn fp4(code: u8) -> f32 {
    FP4[usize::from(code & 7)] * if code & 8 == 0 { 1.0 } else { -1.0 }
}

/// A value times the power of two that an E8M0 byte stands for.
pub fn times_e8m0(value: f32, exponent: u8) -> f32 {
    (f64::from(value) * 2f64.powi(i32::from(exponent) - 127)) as f32
}

/// What a token's finite activations stand for, once they are quantised.
pub fn quantized_activations(activations: Activations, token: &[f32]) -> Vec<f64> {
    let limit = activations.greatest();
    let (fraction_bits, least_normal) = activations.precision();
    let nearest = |value: f32| {
        let exponent = value.abs().max(least_normal).log2().floor() as i32;
        let step = match activations {
            Activations::Int8 => 1.0,
            _ => 2f32.powi(exponent - fraction_bits),
        };
        f64::from(((value / step).round_ties_even() * step).clamp(-limit, limit))
    };
    let of_block = |block: &[f32]| {
        let greatest = block.iter().fold(0.0, |most, value| value.abs().max(most));
        let scale = match activations.factor() {
            Some(_) => (greatest / limit).max(f32::MIN_POSITIVE),
            None => (greatest.log2().floor() - limit.log2().floor())
                .max(-127.0)
                .exp2(),
        };
        Vec::from_iter(
            block
                .iter()
                .map(|value| nearest(value * scale.recip()) * f64::from(scale)),
        )
    };
    let block = activations.factor().map_or(32, |_| token.len().max(1));
    token.chunks(block).flat_map(of_block).collect()
}

/// Where a block of one of [GGUF's formats](super::gguf) has its `f16` scales, and about how large the
/// numbers are that those multiply. MXFP4 has none: its first byte is an E8M0.
pub fn gguf_scales(name: &str) -> (&'static [usize], f32) {
    match name {
        "Q4_0" | "Q5_0" => (&[0], 16.0),
        "Q8_0" | "IQ4_NL" => (&[0], 128.0),
        "Q4_1" | "Q5_1" => (&[0, 2], 16.0),
        "Q4_K" | "Q5_K" => (&[0, 2], 1024.0),
        "Q2_K" => (&[80, 82], 32.0),
        "Q3_K" => (&[108], 128.0),
        "Q6_K" => (&[208], 4096.0),
        "IQ4_XS" => (&[0], 4096.0),
        _ => (&[], 4.0),
    }
}

/// Weight `i` of such a block.
///
/// # Panics
/// If GGUF has no format of that name, or the block has no such weight.
pub fn gguf_weight(name: &str, block: &[u8], i: usize) -> f32 {
    let (places, _) = gguf_scales(name);
    let half = |&at: &usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32();
    let [d, m] = [0, 1].map(|which| places.get(which).map_or(0.0, half));
    let bits = |at: usize, shift: usize, count: u32| block[at] >> shift & ((1 << count) - 1);
    // The nibbles of 16 bytes: the low ones, and then the high ones.
    let nibble = |start: usize, i: usize| bits(start + i % 16, i / 16 * 4, 4);
    let fifth = |start: usize| bits(start + i / 8, i % 8, 1) << 4;
    let two_bits = |start: usize| bits(start + i / 128 * 32 + i % 32, i % 128 / 32 * 2, 2);
    let k_nibble = |start: usize| bits(start + i / 64 * 32 + i % 32, i / 32 % 2 * 4, 4);
    let with_minimum = |code: u8| {
        let [scale, minimum] = match i / 32 {
            j @ ..4 => [bits(4 + j, 0, 6), bits(8 + j, 0, 6)],
            j => [
                bits(8 + j, 0, 4) | bits(j, 6, 2) << 4,
                bits(8 + j, 4, 4) | bits(4 + j, 6, 2) << 4,
            ],
        };
        d * f32::from(scale) * f32::from(code) - m * f32::from(minimum)
    };
    match name {
        "Q4_0" => d * (f32::from(nibble(2, i)) - 8.0),
        "Q4_1" => d * f32::from(nibble(4, i)) + m,
        "Q5_0" => d * (f32::from(nibble(6, i) | fifth(2)) - 16.0),
        "Q5_1" => d * f32::from(nibble(8, i) | fifth(4)) + m,
        "Q8_0" => d * f32::from(block[2 + i] as i8),
        "Q2_K" => {
            let [scale, minimum] = [0, 4].map(|shift| f32::from(bits(i / 16, shift, 4)));
            d * scale * f32::from(two_bits(16)) - m * minimum
        }
        "Q3_K" => {
            let j = i / 16;
            let scale = bits(96 + j % 8, j / 8 * 4, 4) | bits(104 + j % 4, j / 4 * 2, 2) << 4;
            let below = 4 * (1 - bits(i % 32, i / 32, 1));
            d * (f32::from(scale) - 32.0) * (f32::from(two_bits(32)) - f32::from(below))
        }
        "Q4_K" => with_minimum(k_nibble(16)),
        "Q5_K" => with_minimum(k_nibble(48) | bits(16 + i % 32, i / 32, 1) << 4),
        "Q6_K" => {
            let code = bits(i / 128 * 64 + i % 64, i / 64 % 2 * 4, 4) | two_bits(128) << 4;
            d * f32::from(block[192 + i / 16] as i8) * (f32::from(code) - 32.0)
        }
        "IQ4_NL" => d * f32::from(LEVELS[usize::from(nibble(2, i))]),
        "IQ4_XS" => {
            let j = i / 32;
            let scale = bits(4 + j / 2, j % 2 * 4, 4) | bits(2 + j / 4, j % 4 * 2, 2) << 4;
            let level = LEVELS[usize::from(nibble(8 + 16 * j, i % 32))];
            d * (f32::from(scale) - 32.0) * f32::from(level)
        }
        "MXFP4" => times_e8m0(fp4(nibble(1, i)), block[0]),
        _ => panic!("GGUF has no format `{name}`"),
    }
}
