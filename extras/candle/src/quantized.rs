//! candle's quantised tensors, as packed weights.

use std::sync::Arc;

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device, Module, Result, Tensor, WithDType, bail};
use warploom::ops::quantized::{Blocks, Dequantize, Packed, PackedWeights, gguf};
use warploom::prelude::{Element, Gemm, Tile, bf16, f16};

use crate::operand::{rows, with_axes_of};
use crate::{Float, Link, wrap};

/// `x · weightsᵀ`, in place of candle's [`QMatMul`](candle_core::quantized::QMatMul). The activations
/// are not quantised.
pub struct QMatMul {
    weights: PackedWeights,
    link: Arc<Link>,
}

fn scheme(dtype: GgmlDType) -> Result<Blocks> {
    Ok(match dtype {
        GgmlDType::Q4_0 => gguf::Q4_0,
        GgmlDType::Q4_1 => gguf::Q4_1,
        GgmlDType::Q5_0 => gguf::Q5_0,
        GgmlDType::Q5_1 => gguf::Q5_1,
        GgmlDType::Q8_0 => gguf::Q8_0,
        GgmlDType::Q2K => gguf::Q2_K,
        GgmlDType::Q3K => gguf::Q3_K,
        GgmlDType::Q4K => gguf::Q4_K,
        GgmlDType::Q5K => gguf::Q5_K,
        GgmlDType::Q6K => gguf::Q6_K,
        other => {
            bail!("{other:?} is no format of quantised weights: dequantize it, for a `Linear`")
        }
    })
}

impl QMatMul {
    /// Packs a tensor of `[outputs, inputs]` on a GPU. It may be on any device, and can then be dropped.
    pub fn new(weights: &QTensor, device: &Device) -> Result<Self> {
        let link = Link::of(device)?;
        let (n, k) = weights.shape().dims2()?;
        let format = Packed::new(scheme(weights.dtype())?, n, k).map_err(wrap)?;
        let bytes = weights.data()?;
        let pack = || {
            let stream = link.device().stream()?;
            let stored = stream.upload(&bytes, [bytes.len()])?;
            let packed = format.pack(link.device(), &stream, [&stored])?;
            stream.synchronize().map(|()| packed)
        };
        Ok(Self {
            weights: pack().map_err(wrap)?,
            link,
        })
    }

    /// The rows at these `u32` indices, as `[…, inputs]`.
    pub fn embedding<T: warploom::prelude::Float + WithDType>(
        &self,
        ids: &Tensor,
    ) -> Result<Tensor> {
        let Self { weights, link } = self;
        let format = weights.format();
        let [_, k] = format.shape();
        let plan = link.plan(format.to_string(), |device| {
            Ok(Dequantize::<T>::new(device, format))
        })?;
        let out = link.output((ids.elem_count(), k), T::DTYPE)?;
        link.run([&ids.flatten_all()?], [&out], |run, [ids], [out]| {
            plan.embedding(run.stream, weights, ids.view()?, out.view()?)
        })?;
        out.reshape([ids.dims(), &[k]].concat())
    }

    fn multiply<T: Float, O: Element + WithDType>(&self, x: &Tensor) -> Result<Tensor> {
        let Self { weights, link } = self;
        let format = weights.format();
        let plan = link.plan(format.to_string(), |device| {
            let rounded = |acc: Tile<f32>| acc.cast::<O>();
            Gemm::<T>::linear_packed(format)
                .epilogue(rounded)
                .build(device)
        })?;
        let out = link.output((x.dim(0)?, format.shape()[0]), O::DTYPE)?;
        link.run([x], [&out], |run, [x], [out]| {
            let x = x.view::<T, 2>()?;
            plan.run_in(
                run.workspace,
                run.stream,
                x,
                weights,
                (),
                out.view::<O, 2>()?,
            )
        })?;
        Ok(out)
    }
}

impl Module for QMatMul {
    /// `x` is `[…, inputs]`, and the output has its type. One of `f32` is first rounded to `bf16`.
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let rows = rows(x)?;
        let out = match x.dtype() {
            DType::BF16 => self.multiply::<bf16, bf16>(&rows),
            DType::F16 => self.multiply::<f16, f16>(&rows),
            DType::F32 => self.multiply::<bf16, f32>(&rows.to_dtype(DType::BF16)?),
            other => bail!("the input is {other:?}, and must be BF16, F16 or F32"),
        };
        with_axes_of(x, out?)
    }
}
