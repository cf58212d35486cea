//! Writes a tiny model as Transformers and the quantisers save one.

use std::fs;

use anyhow::Result;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;
use warploom::prelude::{bf16, e4m3, f16};
use warploom_models::checkpoint::Checkpoint;

use super::tiny::{self, GROUP, Parameter};

#[derive(Clone, Copy, Debug)]
pub enum Method {
    Bf16,
    Gptq,
    /// With `g_idx`, and the two halves of each row's groups trading places.
    ActOrder,
    Awq,
    CompressedTensors,
    Fp8PerTensor,
    Fp8Blocks,
}

pub struct Folder {
    pub config: Value,
    pub tensors: Vec<(String, Dtype, Vec<usize>, Vec<u8>)>,
}

/// A tensor of two axes, by its value at each index.
fn grid<T: bytemuck::Pod>(
    [rows, columns]: [usize; 2],
    value: impl Fn(usize, usize) -> T,
) -> (Vec<usize>, Vec<u8>) {
    let values = (0..rows * columns).map(|index| value(index / columns, index % columns));
    let bytes = bytemuck::pod_collect_to_vec(&Vec::from_iter(values));
    (vec![rows, columns], bytes)
}

/// Eight codes, from the lowest bits up.
fn word(code: impl Fn(usize) -> u8) -> u32 {
    (0..8)
        .map(|place| u32::from(code(place)) << (4 * place))
        .sum()
}

impl Folder {
    pub fn new(architecture: &str, method: Method) -> Self {
        let mut folder = Self {
            config: tiny::config(architecture),
            tensors: Vec::new(),
        };
        folder.config["quantization_config"] = match method {
            Method::Gptq | Method::ActOrder => json!({"quant_method": "gptq"}),
            Method::Awq => json!({"quant_method": "awq", "version": "GEMM"}),
            Method::Fp8Blocks => json!({"quant_method": "fp8", "weight_block_size": [16, 32]}),
            _ => Value::Null,
        };
        for parameter in tiny::parameters(architecture) {
            match method {
                Method::Bf16 => folder.add_dense(parameter),
                _ if !parameter.is_projection() => folder.add_dense(parameter),
                _ => folder.add_quantized(&parameter, method),
            }
        }
        folder
    }

    fn add_dense(&mut self, parameter: Parameter) {
        let values = parameter.values().into_iter().map(bf16::from_f32);
        let bytes = values.flat_map(bf16::to_le_bytes).collect();
        (self.tensors).push((parameter.name, Dtype::BF16, parameter.shape, bytes));
    }

    fn add_quantized(&mut self, parameter: &Parameter, method: Method) {
        let [n, k] = parameter.shape[..].try_into().unwrap();
        let groups = k / GROUP;
        let values = parameter.values();
        let code = |row: usize, column: usize| parameter.codes[row * k + column];
        let scale =
            |row: usize, group: usize| f16::from_f32(parameter.scales[row * groups + group]);
        let mut add = |part: &str, ty, (shape, bytes)| {
            let name = parameter.name.replace("weight", part);
            self.tensors.push((name, ty, shape, bytes));
        };
        match method {
            Method::Bf16 => unreachable!(),
            Method::Gptq | Method::ActOrder => {
                let swap = usize::from(matches!(method, Method::ActOrder));
                let words = grid([k / 8, n], |at, row| {
                    word(|place| code(row, 8 * at + place))
                });
                add("qweight", Dtype::I32, words);
                add(
                    "scales",
                    Dtype::F16,
                    grid([groups, n], |group, row| scale(row, group ^ swap)),
                );
                add(
                    "qzeros",
                    Dtype::I32,
                    grid([groups, n / 8], |_, _| word(|_| 7)),
                );
                let (_, indices) = grid([k, 1], |column, _| ((column / GROUP) ^ swap) as i32);
                add("g_idx", Dtype::I32, (vec![k], indices));
            }
            Method::Awq => {
                let order = [0, 2, 4, 6, 1, 3, 5, 7];
                let words = grid([k, n / 8], |column, at| {
                    word(|place| code(8 * at + order[place], column))
                });
                add("qweight", Dtype::I32, words);
                add(
                    "scales",
                    Dtype::F16,
                    grid([groups, n], |group, row| scale(row, group)),
                );
                add(
                    "qzeros",
                    Dtype::I32,
                    grid([groups, n / 8], |_, _| word(|_| 8)),
                );
            }
            Method::CompressedTensors => {
                let words = grid([n, k / 8], |row, at| {
                    word(|place| code(row, 8 * at + place))
                });
                add("weight_packed", Dtype::I32, words);
                add("weight_scale", Dtype::F16, grid([n, groups], scale));
                add(
                    "weight_zero_point",
                    Dtype::I32,
                    grid([n / 8, groups], |_, _| word(|_| 8)),
                );
            }
            Method::Fp8PerTensor | Method::Fp8Blocks => {
                let (part, shape) = match method {
                    Method::Fp8Blocks => ("weight_scale_inv", [n / 16, groups]),
                    _ => ("weight_scale", [1, 1]),
                };
                // Scales differ among the blocks, and among the matrices that are stacked.
                let scale = |down: usize, across: usize| {
                    1.0 / (64 << ((down + 2 * across + usize::from(code(0, 0))) % 3)) as f32
                };
                let codes = grid([n, k], |row, column| {
                    let scale = scale(row * shape[0] / n, column * shape[1] / k);
                    e4m3::from_f32(values[row * k + column] / scale).to_bits()
                });
                add("weight", Dtype::F8_E4M3, codes);
                add(part, Dtype::F32, grid(shape, scale));
            }
        }
    }

    /// Writes it in two shards.
    pub fn write(&self) -> Result<TempDir> {
        let folder = tempfile::tempdir()?;
        let mut index = json!({});
        for (shard, tensors) in self
            .tensors
            .chunks(self.tensors.len().div_ceil(2))
            .enumerate()
        {
            let file = format!("model-{shard}.safetensors");
            let mut views = Vec::new();
            for (name, ty, shape, bytes) in tensors {
                index["weight_map"][name] = file.clone().into();
                views.push((name, TensorView::new(*ty, shape.clone(), bytes)?));
            }
            safetensors::serialize_to_file(views, None, &folder.path().join(file))?;
        }
        fs::write(
            folder.path().join("model.safetensors.index.json"),
            index.to_string(),
        )?;
        fs::write(folder.path().join("config.json"), self.config.to_string())?;
        Ok(folder)
    }
}

pub fn open(folder: &TempDir) -> Result<Checkpoint> {
    Checkpoint::transformers(|file| Ok(fs::canonicalize(folder.path().join(file))?))
}
