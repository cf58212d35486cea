//! A quantised layer of a `.safetensors` file: several tensors whose names start with the layer's.

use std::borrow::Cow;
use std::num::NonZeroU32;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use warploom::lang::ir::Type;
use warploom::ops::quantized::{Awq, CompressedTensors, Fp8, Fp8Scales, Gptq};

use crate::checkpoint::directory::{Directory, Stored};
use crate::checkpoint::{Format, Matrix};

pub struct Layer<'a, 'b> {
    pub tensors: &'a Directory,
    /// The `quantization_config` of `config.json`.
    pub settings: &'b Value,
    pub name: &'b str,
    pub shape: [usize; 2],
}

impl<'a> Layer<'a, '_> {
    fn find(&self, part: &str) -> Option<&'a Stored> {
        self.tensors.find(&format!("{}.{part}", self.name))
    }

    fn get(&self, part: &str) -> Result<&'a Stored> {
        self.tensors.get(&format!("{}.{part}", self.name))
    }

    /// Its weights, unless they are dense. A model may leave any layer so.
    pub fn read(&self) -> Result<Option<Matrix<'a>>> {
        let method = self.settings["quant_method"].as_str().unwrap_or_default();
        let matrix = if let Some(codes) = self.find("qweight") {
            match method {
                "gptq" => self.gptq(codes),
                "awq" => self.awq(codes),
                _ => bail!("`{}` needs a `quant_method` of gptq or awq", codes.name),
            }
        } else if let Some(codes) = self.find("weight_packed") {
            self.compressed_tensors(codes)
        } else if let Some(codes) = self.find("weight").filter(|it| it.ty.starts_with("F8")) {
            self.fp8(codes)
        } else {
            return Ok(None);
        };
        matrix.map(Some)
    }

    fn gptq(&self, codes: &'a Stored) -> Result<Matrix<'a>> {
        let layout = self.settings["checkpoint_format"].as_str();
        let layout = layout.unwrap_or("gptq");
        ensure!(
            ["gptq", "gptq_v2"].contains(&layout),
            "the `checkpoint_format` is {layout}, and must be gptq or gptq_v2"
        );
        let scales = self.get("scales")?;
        let group = self.group(scales, 0)?;
        let order = self.act_order("g_idx", group);
        let format = Format::Gptq(Gptq {
            bits: self.bits(codes, 0)?,
            group,
            scales: scale_type(scales)?,
            act_order: order.is_some(),
            is_v2: layout == "gptq_v2",
        });
        let tensors = [codes, scales, self.get("qzeros")?];
        self.matrix(format, tensors.into_iter().chain(order))
    }

    fn awq(&self, codes: &'a Stored) -> Result<Matrix<'a>> {
        let version = self.settings["version"].as_str().unwrap_or("gemm");
        ensure!(
            version.eq_ignore_ascii_case("gemm"),
            "AWQ's `version` is {version}, and must be gemm"
        );
        let scales = self.get("scales")?;
        let format = Format::Awq(Awq {
            group: self.group(scales, 0)?,
            scales: scale_type(scales)?,
        });
        self.matrix(format, [codes, scales, self.get("qzeros")?])
    }

    fn compressed_tensors(&self, codes: &'a Stored) -> Result<Matrix<'a>> {
        let scales = self.get("weight_scale")?;
        let zeros = self.find("weight_zero_point");
        let group = self.group(scales, 1)?;
        let order = self.act_order("weight_g_idx", group);
        let format = Format::CompressedTensors(CompressedTensors {
            bits: self.bits(codes, 1)?,
            group,
            scales: scale_type(scales)?,
            is_symmetric: zeros.is_none(),
            act_order: order.is_some(),
        });
        let tensors = [codes, scales].into_iter().chain(zeros).chain(order);
        self.matrix(format, tensors)
    }

    fn fp8(&self, codes: &'a Stored) -> Result<Matrix<'a>> {
        let element = match &*codes.ty {
            "F8_E4M3" => Type::E4M3,
            "F8_E5M2" => Type::E5M2,
            other => bail!(
                "`{}` is of type {other}, which is not supported",
                codes.name
            ),
        };
        // Despite its name, `weight_scale_inv` multiplies too.
        let scales = self.find("weight_scale_inv");
        let scales = scales.map_or_else(|| self.get("weight_scale"), Ok)?;
        let scale_type = scale_type(scales)?;
        let format = |granularity| {
            Format::Fp8(Fp8 {
                element,
                scales: scale_type,
                granularity,
            })
        };
        let [n, _] = self.shape;
        let block = <[NonZeroU32; 2]>::deserialize(&self.settings["weight_block_size"]);
        match (scales.shape.iter().product(), block) {
            // Matrices with a scale each cannot be stacked, so every row gets its own.
            (1, _) => Ok(Matrix {
                format: format(Fp8Scales::Row),
                shape: self.shape,
                tensors: vec![
                    codes.check_shape(&self.shape)?.bytes().into(),
                    scales.bytes().repeat(n).into(),
                ],
            }),
            (_, Ok(block)) => self.matrix(
                format(Fp8Scales::Block(block.map(u32::from))),
                [codes, scales],
            ),
            (count, _) if count == n => self.matrix(format(Fp8Scales::Row), [codes, scales]),
            _ => self.matrix(format(Fp8Scales::Block([128, 128])), [codes, scales]),
        }
    }

    /// The bits of a code, from how many words there are along the axis of the inputs.
    fn bits(&self, codes: &Stored, axis: usize) -> Result<u32> {
        let [_, k] = self.shape;
        let holds = |&bits: &u32| codes.shape.get(axis) == Some(&(k * bits as usize).div_ceil(32));
        let bits = [4, 8, 2].into_iter().find(holds);
        bits.filter(|_| codes.ty == "I32").with_context(|| {
            let Stored {
                name, ty, shape, ..
            } = codes;
            format!(
                "`{name}` is {shape:?} of {ty}, and must pack {k} inputs of 2, 4 or 8 bits in I32"
            )
        })
    }

    /// The weights of a group, from how many scales there are along that axis. `None` is a whole row.
    fn group(&self, scales: &Stored, axis: usize) -> Result<Option<u32>> {
        let [_, k] = self.shape;
        let groups = scales.shape.get(axis).copied().unwrap_or(1).max(1);
        let size = k.div_ceil(groups).next_power_of_two();
        Ok((groups > 1).then_some(size.try_into()?))
    }

    /// The tensor that gives each input its group, unless the groups simply follow one another.
    fn act_order(&self, part: &str, group: Option<u32>) -> Option<&'a Stored> {
        let indices = self.find(part)?;
        let size = group? as i32;
        let groups = bytemuck::pod_collect_to_vec::<_, i32>(indices.bytes());
        let is_in_order = (0..).zip(&groups).all(|(input, &it)| it == input / size);
        // compressed-tensors leaves −1 where it has no order.
        let is_unset = groups.iter().all(|&group| group == -1);
        (!is_in_order && !is_unset).then_some(indices)
    }

    /// The matrix of these tensors, if they fit the format.
    fn matrix(
        &self,
        format: Format,
        tensors: impl IntoIterator<Item = &'a Stored>,
    ) -> Result<Matrix<'a>> {
        let mut checked = Vec::new();
        for (tensor, grid) in tensors.into_iter().zip(format.grids()) {
            let Stored {
                name, ty, shape, ..
            } = tensor;
            let extents = grid.extents(self.shape);
            ensure!(
                shape.first() == Some(&extents[0])
                    && tensor.bytes().len() == grid.byte_len(self.shape),
                "`{name}` is {shape:?} of {ty}, and for {:?} in {} it must be {extents:?} of {} bytes",
                self.shape,
                format.name(),
                grid.cell_bytes
            );
            checked.push(Cow::from(tensor.bytes()));
        }
        Ok(Matrix {
            format,
            shape: self.shape,
            tensors: checked,
        })
    }
}

fn scale_type(scales: &Stored) -> Result<Type> {
    Ok(match &*scales.ty {
        "F16" => Type::F16,
        "BF16" => Type::BF16,
        "F32" => Type::F32,
        other => bail!("`{}` is {other}, and must be F16, BF16 or F32", scales.name),
    })
}
