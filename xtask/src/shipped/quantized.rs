//! The kernels of packed weights: every configuration for one format, and the extremes for each other
//! way to decode.

use warploom::lang::Half;
use warploom::lang::ir::Type;
use warploom::ops::DryRun;
use warploom::ops::gemm::epilogue;
use warploom::ops::quantized::{
    Activations, Dequantize, Fp8, Fp8Scales, Gptq, Nvfp4, Packed, Scheme, gguf,
};
use warploom::prelude::{Activation, Device, Gemm, Tensor, bf16, f16};

use super::{Named, of_plan};
use crate::Result;

const SHAPE: [usize; 2] = [12_288, 4096];
const ENDS: &[usize] = &[1, 8192];

pub(super) fn kernels(device: &Device) -> Result<Named> {
    let gptq = Gptq {
        bits: 4,
        group: Some(128),
        scales: Type::F16,
        act_order: true,
        is_v2: false,
    };
    let fp8 = Fp8 {
        element: Type::E4M3,
        scales: Type::F32,
        granularity: Fp8Scales::Block([128, 128]),
    };
    let format = Packed::new(gguf::Q4_K, SHAPE[0], SHAPE[1])?;
    let gated =
        Gemm::<f16>::linear_packed(&format).epilogue(epilogue::gated::<f16>(Activation::Silu));
    let narrow = |to| -> Result<_> {
        let format = Packed::new(gptq, SHAPE[0], SHAPE[1])?.with_activations(to)?;
        of_plan(
            &format!("GPTQ by {to}"),
            Gemm::<f16>::linear_packed(&format),
            ENDS,
            device,
        )
    };
    Ok([
        narrow(Activations::Fp8)?,
        narrow(Activations::Int8)?,
        of_scheme::<f16>(gguf::Q4_K, &[1, 16, 32, 64, 128, 8192], device)?,
        of_scheme::<f16>(gguf::Q6_K, ENDS, device)?,
        of_scheme::<f16>(gptq, ENDS, device)?,
        of_scheme::<bf16>(gguf::MXFP4, ENDS, device)?,
        of_scheme::<f16>(Nvfp4 { divides: false }, ENDS, device)?,
        of_scheme::<f16>(fp8, ENDS, device)?,
        of_plan("Q4_K, SwiGLU", gated, ENDS, device)?,
    ]
    .concat())
}

fn of_scheme<T: Half>(scheme: impl Scheme, rows: &[usize], device: &Device) -> Result<Named> {
    let format = Packed::new(scheme, SHAPE[0], SHAPE[1])?;
    let mut kernels = of_plan(
        format.name(),
        Gemm::<T>::linear_packed(&format),
        rows,
        device,
    )?;

    let (stream, weights) = (&device.stream()?, format.placeholder(device, 1)?);
    let mut out = Tensor::placeholder(SHAPE)?;
    let dry_run = DryRun::of(stream, || {
        Dequantize::<T>::new(device, &format).run(stream, &weights, &mut out)
    })?;
    kernels.extend(
        dry_run
            .kernels
            .into_iter()
            .map(|kernel| (format.name().into(), kernel)),
    );
    Ok(kernels)
}
