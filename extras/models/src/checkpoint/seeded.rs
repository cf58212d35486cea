//! Random weights in any format, which take next to no time: every matrix is a window on one pool.

use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::Result;
use fastrand::Rng;
use warploom::lang::ir::Type;
use warploom::ops::quantized::{gguf, reference};
use warploom::prelude::{bf16, e4m3, f16};

use super::{Format, Matrix, Tensors};
use crate::Weights;
use crate::llama::Config;

/// A pool's cells repeat after so many. It is a prime, so that neighbouring rows differ.
const PERIOD: usize = 65_537;

pub struct Seeded {
    seed: u64,
    layers: Pool,
    embeddings: Pool,
    routers: Pool,
}

/// Each tensor of a format, for a matrix of some shape and one more period.
struct Pool {
    format: Format,
    tensors: Vec<Vec<u8>>,
}

impl Seeded {
    pub fn new(config: &Config, format: Format, seed: u64) -> Self {
        let Config { width, .. } = *config;
        let experts = config.experts.as_ref();
        let widest = (config.heads * config.head_size)
            .max(config.hidden)
            .max(experts.map_or(0, |experts| experts.hidden));
        let of_embeddings = match format {
            Format::Gguf(_) if width.is_multiple_of(256) => Format::Gguf(gguf::Q6_K),
            Format::Gguf(_) => Format::Gguf(gguf::Q8_0),
            _ => Format::Bf16,
        };
        let mut rng = Rng::with_seed(seed);
        let mut pool = |format, outputs| Pool::new(format, [outputs, width], &mut rng);
        Self {
            seed,
            layers: pool(format, widest),
            embeddings: pool(of_embeddings, config.vocabulary),
            routers: pool(Format::Bf16, experts.map_or(0, |experts| experts.count)),
        }
    }
}

impl Pool {
    fn new(format: Format, [n, k]: [usize; 2], rng: &mut Rng) -> Self {
        let size = (k as f32).powf(-0.5);
        let tensors = format.grids().into_iter().enumerate().map(|(index, grid)| {
            let mut period = vec![0; PERIOD * grid.cell_bytes];
            for cell in period.chunks_mut(grid.cell_bytes) {
                fill(cell, format, index, size, rng);
            }
            let longest = grid.byte_len([n, k]).max(grid.byte_len([k, n]));
            period.repeat(longest.div_ceil(period.len()) + 1)
        });
        Self {
            format,
            tensors: tensors.collect(),
        }
    }
}

/// Fills one cell of a format's tensor, for weights of about this size.
fn fill(cell: &mut [u8], format: Format, tensor: usize, size: f32, rng: &mut Rng) {
    let signed = 4.0 * rng.f32() - 2.0;
    let scale = size * (1.0 + 2.0 * rng.f32());
    let of_codes = |bits: u32| scale / (1 << bits) as f32;
    match (format, tensor) {
        (Format::Bf16, _) => put(cell, Type::BF16, signed * size),
        (Format::Gguf(blocks), _) => {
            rng.fill(cell);
            let (places, largest) = reference::gguf_scales(blocks.name);
            for &place in places {
                put(&mut cell[place..][..2], Type::F16, scale / largest);
            }
            if places.is_empty() {
                cell[0] = (127.0 + (scale / largest).log2()) as u8;
            }
        }
        (Format::Gptq(gptq), 1) => put(cell, gptq.scales, of_codes(gptq.bits)),
        (Format::Awq(awq), 1) => put(cell, awq.scales, of_codes(4)),
        (Format::CompressedTensors(it), 1) => put(cell, it.scales, of_codes(it.bits)),
        (Format::Fp8(_), 0) => cell[0] = e4m3::from_f32(signed).to_bits(),
        (Format::Fp8(fp8), _) => put(cell, fp8.scales, scale / 2.0),
        _ => rng.fill(cell),
    }
}

fn put(cell: &mut [u8], ty: Type, value: f32) {
    match ty {
        Type::BF16 => cell.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
        Type::F16 => cell.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
        _ => cell.copy_from_slice(&value.to_le_bytes()),
    }
}

impl Tensors for Seeded {
    fn vector(&self, name: &str, len: usize) -> Result<Vec<bf16>> {
        let values = Weights::Seeded(self.seed).get(name, &[len])?;
        Ok(values.into_iter().map(bf16::from_f32).collect())
    }

    fn matrix(&self, layer: &str, shape: [usize; 2]) -> Result<Matrix<'_>> {
        let Pool { format, tensors } = match layer {
            "model.embed_tokens" | "lm_head" => &self.embeddings,
            _ if layer.ends_with("mlp.gate") => &self.routers,
            _ => &self.layers,
        };
        let mut hasher = DefaultHasher::new();
        layer.hash(&mut hasher);
        let first = hasher.finish() as usize % PERIOD;
        let windows = std::iter::zip(tensors, format.grids())
            .map(|(pool, grid)| pool[first * grid.cell_bytes..][..grid.byte_len(shape)].into());
        Ok(Matrix {
            format: *format,
            shape,
            tensors: windows.collect(),
        })
    }
}
