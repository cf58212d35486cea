//! The operators beside candle's own. Ignored where there is no GPU.

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{D, DType, Device, Module, Result, Tensor};
use libtest_mimic::{Arguments, Trial};
use warploom::ops::attention::{self, Align, Mask};
use warploom::ops::elementwise::RopeStyle;
use warploom::prelude::{Activation, bf16};
use warploom_candle::{Attention, Linear, Link, Norm, PagedAttention, Pages, QMatMul, Rope};

fn random(shape: &[usize], deviation: f32, device: &Device) -> Result<Tensor> {
    Tensor::randn(0f32, deviation, shape, device)?.to_dtype(DType::BF16)
}

/// Ours must be as near to candle's operators in `f32` as they are themselves in `bf16`.
fn compare(name: &str, ours: &Tensor, theirs: impl Fn(DType) -> Result<Tensor>) -> Result<()> {
    let exact = theirs(DType::F32)?;
    let norm = |tensor: &Tensor| tensor.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
    let error = |got: &Tensor| -> Result<f32> {
        Ok(norm(&(got.to_dtype(DType::F32)? - &exact)?)? / norm(&exact)?)
    };
    let (ours, theirs) = (error(ours)?, error(&theirs(DType::BF16)?)?);
    println!("{name}: our error is {ours:.1e}, and candle's {theirs:.1e}");
    assert!(ours <= theirs && ours < 4e-3);
    Ok(())
}

fn a_fused_linear_layer_agrees_with_candle(device: &Device) -> Result<()> {
    let (weight, bias) = (
        random(&[3072, 768], 0.04, device)?,
        random(&[3072], 1.0, device)?,
    );
    let linear = Linear::<bf16>::new(weight.clone(), bias.clone(), Activation::GeluTanh)?;
    let strided = random(&[37, 1000], 1.0, device)?.narrow(1, 3, 768)?;
    for x in [random(&[4, 300, 768], 1.0, device)?, strided] {
        compare(
            &format!("linear {:?}", x.dims()),
            &linear.forward(&x)?,
            |dtype| {
                let product = x
                    .to_dtype(dtype)?
                    .contiguous()?
                    .broadcast_matmul(&weight.to_dtype(dtype)?.t()?)?;
                product.broadcast_add(&bias.to_dtype(dtype)?)?.gelu()
            },
        )?;
    }
    let refusal = linear
        .forward(&random(&[2, 767], 1.0, device)?)
        .unwrap_err()
        .to_string();
    assert!(refusal.contains("A has shape [2, 767]"), "{refusal}");
    Ok(())
}

/// By candle's own operators.
fn causal_attention(qkv: [&Tensor; 3], dtype: DType) -> Result<Tensor> {
    let [q, k, v] = qkv.map(|tensor| tensor.transpose(1, 2)?.to_dtype(dtype)?.contiguous());
    let (q, k) = (q?, k?);
    let (_, _, queries, size) = q.dims4()?;
    let keys = k.dim(2)?;
    let hidden = Tensor::tril2(keys, dtype, q.device())?
        .narrow(0, keys - queries, queries)?
        .log()?;
    let scores = (q.matmul(&k.t()?)? / (size as f64).sqrt())?.broadcast_add(&hidden)?;
    let weights = scores
        .broadcast_sub(&scores.max_keepdim(D::Minus1)?)?
        .exp()?;
    weights
        .broadcast_div(&weights.sum_keepdim(D::Minus1)?)?
        .matmul(&v?)?
        .transpose(1, 2)
}

fn causal_attention_agrees_with_candle(device: &Device) -> Result<()> {
    let (keys, heads, size) = (333, 8, 64);
    let layer =
        attention::Attention::<bf16>::new(heads, size).mask(Mask::causal(Align::BottomRight));
    let (attention, qkv) = (
        Attention::new(device, layer)?,
        random(&[2, keys, 3, heads, size], 1.0, device)?,
    );
    let part = |index| qkv.narrow(2, index, 1)?.squeeze(2);
    // A prefill, and a step of decode.
    for queries in [keys, 1] {
        let (q, k, v) = (
            part(0)?.narrow(1, keys - queries, queries)?,
            part(1)?,
            part(2)?,
        );
        compare(
            &format!("attention of {queries} queries"),
            &attention.forward(&q, &k, &v)?,
            |dtype| causal_attention([&q, &k, &v], dtype),
        )?;
    }
    Ok(())
}

fn paged_attention_agrees_with_candle(device: &Device) -> Result<()> {
    let (heads, size) = (4, 64);
    let layer =
        attention::Attention::<bf16>::new(heads, size).mask(Mask::causal(Align::BottomRight));
    let attention = PagedAttention::new(device, layer)?;
    let qkv = random(&[3, 2, 41, heads, size], 1.0, device)?;
    let part = |index, start, len| qkv.get(index)?.narrow(1, start, len);
    let cache = || Tensor::zeros((6, 16, heads, size), DType::BF16, device);
    let offsets = Tensor::new(&[0u32, 40, 80], device)?;
    let pages = Pages {
        keys: &cache()?,
        values: &cache()?,
        table: &Tensor::new(&[[4u32, 0, 2], [5, 3, 1]], device)?,
        lengths: &Tensor::new(&[40u32; 2], device)?,
        offsets: Some(&offsets),
    };

    let prompt = [part(0, 0, 40)?, part(1, 0, 40)?, part(2, 0, 40)?];
    let [q, k, v] = prompt.each_ref().map(|it| it.reshape((1, 80, heads, size)));
    let ours = attention
        .forward(&q?, &k?, &v?, pages)?
        .reshape(prompt[0].shape())?;
    compare("packed prefill", &ours, |dtype| {
        causal_attention(prompt.each_ref(), dtype)
    })?;

    let pages = Pages {
        lengths: &Tensor::new(&[41u32; 2], device)?,
        offsets: None,
        ..pages
    };
    let [q, k, v] = [part(0, 40, 1)?, part(1, 40, 1)?, part(2, 40, 1)?];
    compare(
        "paged decode",
        &attention.forward(&q, &k, &v, pages)?,
        |dtype| causal_attention([&q, &qkv.get(1)?, &qkv.get(2)?], dtype),
    )?;

    let shared = Pages {
        values: pages.keys,
        ..pages
    };
    let refusal = attention
        .forward(&q, &k, &v, shared)
        .unwrap_err()
        .to_string();
    assert!(refusal.contains("shares its storage"), "{refusal}");
    Ok(())
}

fn quantised_weights_agree_with_candle(device: &Device) -> Result<()> {
    use GgmlDType::*;
    let weights = Tensor::randn(0f32, 0.04, (48, 512), &Device::Cpu)?;
    let x = random(&[3, 7, 512], 1.0, device)?;
    let ids = Tensor::new(&[[47u32, 0], [5, 5]], device)?;
    for format in [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2K, Q3K, Q4K, Q5K, Q6K] {
        let weights = QTensor::quantize(&weights, format)?;
        let decoded = weights.dequantize(device)?;
        let ours = QMatMul::new(&weights, device)?;
        let theirs = |dtype| {
            x.to_dtype(dtype)?
                .broadcast_matmul(&decoded.to_dtype(dtype)?.t()?)
        };
        let wide = ours.forward(&x.to_dtype(DType::F32)?)?;
        assert_eq!(wide.dtype(), DType::F32);
        compare(&format!("{format:?}"), &wide, theirs)?;
        let narrow = ours.forward(&x.to_dtype(DType::F16)?)?;
        compare(&format!("{format:?} by f16"), &narrow, theirs)?;
        let rows = ours.embedding::<f32>(&ids)?.flatten_to(1)?;
        let difference = (rows - decoded.embedding(&ids.flatten_all()?)?)?;
        assert!(difference.abs()?.max_all()?.to_scalar::<f32>()? < 1e-7);
    }
    Ok(())
}

fn norms_agree_with_candle(device: &Device) -> Result<()> {
    let [x, residual] = [(); 2].map(|()| random(&[3, 50, 768], 2.0, device));
    let (x, residual) = (x?, residual?);
    let weight = random(&[768], 1.0, device)?;
    let bias = random(&[768], 1.0, device)?;
    let scaled = |x: Tensor| {
        let size = (x.sqr()?.mean_keepdim(D::Minus1)? + 1e-5)?.sqrt()?;
        x.broadcast_div(&size)?
            .broadcast_mul(&weight.to_dtype(x.dtype())?)
    };
    let layer = Norm::<bf16>::layer(weight.clone(), bias.clone(), 1e-5)?;
    compare("layer norm", &layer.forward(&x)?, |dtype| {
        let x = x.to_dtype(dtype)?;
        scaled(x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)?)?.broadcast_add(&bias.to_dtype(dtype)?)
    })?;
    let rms = Norm::<bf16>::rms(weight.clone(), 1e-5)?;
    let (normed, sum) = rms.forward_with_residual(&x, &residual)?;
    let their_sum = |dtype| x.to_dtype(dtype)? + residual.to_dtype(dtype)?;
    compare("RMS norm", &normed, |dtype| scaled(their_sum(dtype)?))?;
    compare("its sum", &sum, their_sum)
}

fn rope_agrees_with_candle(device: &Device) -> Result<()> {
    let angles = Tensor::randn(0f32, 3.0, (100, 32), device)?;
    let rope = Rope::<bf16>::new(RopeStyle::Halves, &angles.cos()?, &angles.sin()?)?;
    let x = random(&[2, 4, 3, 64], 1.0, device)?.transpose(1, 2)?;
    let positions = Tensor::new(&[7u32, 99, 0], device)?;
    compare("RoPE", &rope.forward(&x, &positions)?, |dtype| {
        let angles = angles.embedding(&positions)?.unsqueeze(1)?;
        let cos = angles.cos()?.to_dtype(dtype)?;
        let sin = angles.sin()?.to_dtype(dtype)?;
        let halves = x.to_dtype(dtype)?.chunk(2, D::Minus1)?;
        let first = (halves[0].broadcast_mul(&cos)? - halves[1].broadcast_mul(&sin)?)?;
        let second = (halves[1].broadcast_mul(&cos)? + halves[0].broadcast_mul(&sin)?)?;
        Tensor::cat(&[first, second], D::Minus1)
    })?;

    rope.forward(&x, &Tensor::new(&[7u32, 100, 0], device)?)?;
    assert!(Link::of(device)?.synchronize().is_err());
    Ok(())
}

fn a_graph_of_candles_replays_them(device: &Device) -> Result<()> {
    let gpu = device.as_cuda_device()?;
    // SAFETY: the test has one stream.
    unsafe { gpu.disable_event_tracking() };
    let weights = Tensor::randn(0f32, 0.04, (128, 256), &Device::Cpu)?;
    let project = QMatMul::new(&QTensor::quantize(&weights, GgmlDType::Q4K)?, device)?;
    let norm = Norm::<bf16>::rms(random(&[256], 1.0, device)?, 1e-5)?;
    let attention = Attention::new(device, attention::Attention::<bf16>::new(2, 64))?;
    // So many keys for one query are split, which takes a workspace.
    let keys = random(&[1, 8192, 2, 64], 1.0, device)?;
    let x = random(&[1, 256], 1.0, device)?;
    let out = Tensor::zeros(128, DType::BF16, device)?;
    let step = || {
        let q = project.forward(&norm.forward(&x)?)?.silu()?;
        attention
            .forward(&q.reshape((1, 1, 2, 64))?, &keys, &keys)?
            .flatten_all()
    };
    step()?;

    let stream = gpu.cuda_stream();
    (stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)).w()?;
    out.slice_set(&step()?, 0, 0)?;
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags).w()?.expect("it has work");
    assert_eq!(out.to_vec1::<bf16>()?, [bf16::ZERO; 128]);
    for _ in 0..2 {
        x.slice_set(&random(&[1, 256], 1.0, device)?, 0, 0)?;
        graph.launch().w()?;
        assert_eq!(out.to_vec1::<bf16>()?, step()?.to_vec1::<bf16>()?);
    }
    Link::of(device)?.synchronize()
}

macro_rules! named {
    ($($function:path),* $(,)?) => {
        [$((stringify!($function), $function as fn(&Device) -> Result<()>)),*]
    };
}

fn main() -> std::process::ExitCode {
    let has_no_gpu = matches!(warploom::cuda::device_count(), Ok(0));
    let mut trials = Vec::new();
    for (stream, has_own) in [("per_thread_stream", false), ("own_stream", true)] {
        for (name, test) in named![
            a_fused_linear_layer_agrees_with_candle,
            causal_attention_agrees_with_candle,
            paged_attention_agrees_with_candle,
            quantised_weights_agree_with_candle,
            norms_agree_with_candle,
            rope_agrees_with_candle,
            a_graph_of_candles_replays_them,
        ] {
            let run = move || match has_own {
                true => Ok(test(&Device::new_cuda_with_stream(0)?)?),
                false => Ok(test(&Device::new_cuda(0)?)?),
            };
            trials
                .push(Trial::test(format!("{stream}::{name}"), run).with_ignored_flag(has_no_gpu));
        }
    }
    // A thread that waits for the whole GPU would spoil another's capture.
    let arguments = Arguments {
        test_threads: Some(1),
        ..Arguments::from_args()
    };
    libtest_mimic::run(&arguments, trials).exit_code()
}
