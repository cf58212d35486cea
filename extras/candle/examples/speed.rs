//! Times the product with Q4_K weights beside candle's own, both in graphs that candle captures.

use std::time::{Duration, Instant};

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use candle_core::quantized::{self, GgmlDType, QStorage, QTensor};
use candle_core::{Context, DType, Device, Module, Result, Tensor};

/// Llama-3-8B's layers, as outputs by inputs.
const LAYERS: [(usize, usize); 3] = [(4096, 4096), (14_336, 4096), (4096, 14_336)];
/// The copies of a layer's weights take several times the L2 cache.
const WEIGHT_BYTES: usize = 200 << 20;
const ROUNDS: usize = 15;

/// The median time of one of the layers.
fn time(device: &Device, layers: &[impl Module], x: &Tensor) -> Result<Duration> {
    let stream = device.as_cuda_device()?.cuda_stream();
    let run = || layers.iter().try_for_each(|it| it.forward(x).map(drop));
    run()?;
    stream
        .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)
        .w()?;
    run()?;
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream
        .end_capture(flags)
        .w()?
        .context("there is no graph")?;
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        device.synchronize()?;
        let start = Instant::now();
        (0..4).try_for_each(|_| graph.launch()).w()?;
        device.synchronize()?;
        times.push(start.elapsed() / (4 * layers.len() as u32));
    }
    times.sort();
    Ok(times[ROUNDS / 2])
}

fn main() -> Result<()> {
    let device = &Device::new_cuda_with_stream(0)?;
    // SAFETY: there is one stream.
    unsafe { device.as_cuda_device()?.disable_event_tracking() };
    let sample = Tensor::randn(0f32, 0.02, (61, 256), &Device::Cpu)?;
    let sample = QTensor::quantize(&sample, GgmlDType::Q4K)?;
    let sample = sample.data()?;
    for (n, k) in LAYERS {
        let len = n * k / 256 * GgmlDType::Q4K.type_size();
        let bytes = &sample.repeat(len.div_ceil(sample.len()))[..len];
        let mut ours = Vec::new();
        let mut theirs = Vec::new();
        for _ in 0..WEIGHT_BYTES.div_ceil(len) {
            let storage = QStorage::from_data(bytes.into(), device, GgmlDType::Q4K)?;
            let weights = QTensor::new(storage, (n, k))?;
            ours.push(warploom_candle::QMatMul::new(&weights, device)?);
            theirs.push(quantized::QMatMul::from_qtensor(weights)?);
        }
        for dtype in [DType::BF16, DType::F32] {
            for rows in [1, 512] {
                let x = Tensor::randn(0f32, 1.0, (rows, k), device)?.to_dtype(dtype)?;
                let ours = time(device, &ours, &x)?;
                let theirs = time(device, &theirs, &x)?;
                let speed = theirs.div_duration_f64(ours);
                println!(
                    "{rows} × {n} × {k} in {dtype:?}: {ours:.1?}, and candle's {theirs:.1?}: {speed:.2}×"
                );
            }
        }
    }
    Ok(())
}
