//! The angles of rotary position embedding.

use std::f64::consts::TAU;

use anyhow::{Result, ensure};
use warploom::ops::elementwise::RopeStyle;
use warploom::prelude::*;

/// Pair `i` of a head of `size` turns by `base^(−2i / size)` for each position, before it is scaled.
#[derive(Clone, Debug)]
pub struct Rope {
    /// Which values make a pair.
    pub style: RopeStyle,
    /// Transformers calls it θ.
    pub base: f64,
    /// How pairs are slowed down for a longer context.
    pub scaling: Scaling,
}

/// How pairs are slowed down for a longer context than the model was first trained on.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum Scaling {
    None,
    /// All by one factor.
    Linear {
        factor: f64,
    },
    /// Those that made fewer `turns` than the first number within the original positions are slowed by
    /// the factor, those that made more than the second not at all, and the others in between.
    Llama3 {
        factor: f64,
        original_positions: usize,
        turns: [f64; 2],
    },
    /// Likewise from 1 to 32 turns, but by the pair's index. The vectors also grow a little.
    Yarn {
        factor: f64,
        original_positions: usize,
    },
    /// Each by a factor of its own, which is how GGUF stores Llama 3's.
    Divisors(Vec<f32>),
}

impl Rope {
    pub(super) fn check(&self, head_size: usize) -> Result<()> {
        ensure!(
            head_size.is_multiple_of(2),
            "RoPE turns pairs, and a head has {head_size} values"
        );
        if let Scaling::Divisors(divisors) = &self.scaling {
            ensure!(
                divisors.len() == head_size / 2,
                "RoPE has {} factors, and a head has {} pairs",
                divisors.len(),
                head_size / 2
            );
        }
        let factors = match self.scaling {
            Scaling::None => Vec::new(),
            Scaling::Linear { factor }
            | Scaling::Llama3 { factor, .. }
            | Scaling::Yarn { factor, .. } => vec![factor],
            Scaling::Divisors(ref divisors) => divisors.iter().copied().map(f64::from).collect(),
        };
        ensure!(
            (factors.iter().chain([&self.base])).all(|&it| it.is_finite() && it > 0.0),
            "RoPE's base and factors must be finite and above 0"
        );
        Ok(())
    }

    /// The radians for each position.
    fn frequency(&self, pair: usize, pairs: usize) -> f64 {
        let plain = self.base.powf(-(pair as f64) / pairs as f64);
        // `x` takes it from the plain frequency at `fast` to the slowed one at `slow`.
        let ramp = |factor: f64, x: f64, [fast, slow]: [f64; 2]| {
            let slowed = ((x - fast) / (slow - fast)).clamp(0.0, 1.0);
            plain * (1.0 - slowed + slowed / factor)
        };
        match self.scaling {
            Scaling::None => plain,
            Scaling::Linear { factor } => plain / factor,
            Scaling::Divisors(ref divisors) => plain / f64::from(divisors[pair]),
            Scaling::Llama3 {
                factor,
                original_positions,
                turns: [few, many],
            } => ramp(factor, original_positions as f64 * plain / TAU, [many, few]),
            Scaling::Yarn {
                factor,
                original_positions,
            } => {
                let pair_of = |turns: f64| {
                    pairs as f64 * (original_positions as f64 / (turns * TAU)).log(self.base)
                };
                let fast = pair_of(32.0).floor().max(0.0);
                let slow = pair_of(1.0).ceil().min((2 * pairs - 1) as f64);
                ramp(factor, pair as f64, [fast, slow.max(fast + 1e-3)])
            }
        }
    }

    fn magnitude(&self) -> f64 {
        match self.scaling {
            Scaling::Yarn { factor, .. } => 1.0 + 0.1 * factor.max(1.0).ln(),
            _ => 1.0,
        }
    }

    /// The cosines and the sines, as `[positions, pairs]`.
    pub(super) fn tables(
        &self,
        stream: &Stream,
        shape @ [positions, pairs]: [usize; 2],
    ) -> Result<[Tensor<f32, 2>; 2]> {
        let frequencies = Vec::from_iter((0..pairs).map(|pair| self.frequency(pair, pairs)));
        let magnitude = self.magnitude();
        let table = |wave: fn(f64) -> f64| {
            let row = |position| {
                let value = move |frequency| magnitude * wave(position as f64 * frequency);
                frequencies.iter().map(move |&it| value(it) as f32)
            };
            stream.upload(&Vec::from_iter((0..positions).flat_map(row)), shape)
        };
        Ok([table(f64::cos)?, table(f64::sin)?])
    }
}
