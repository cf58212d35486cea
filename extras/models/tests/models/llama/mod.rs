//! Llama and Qwen, on a GPU if there is one.

mod checkpoints;
mod folder;
mod gguf;
mod ranks;
mod serving;
mod tiny;

use anyhow::Result;
use warploom::Device;
use warploom_models::checkpoint::Checkpoint;
use warploom_models::llama::{Llama, Options};

fn device() -> Result<Device> {
    let best = Device::best()?;
    Ok(match best.is_gpu() {
        true => best,
        false => Device::checked_simulator(),
    })
}

fn load(checkpoint: &Checkpoint, options: Options) -> Result<Llama> {
    Llama::load(&device()?, checkpoint, options, || ())
}

fn logits(model: &Llama, text: &[u32]) -> Result<Vec<f32>> {
    let stream = model.device().stream()?;
    Ok(stream.download(&model.logits(&stream, text)?)?)
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, cause: &str) {
    let error = outcome.err().map(|error| format!("{error:#}"));
    assert!(
        error.as_ref().is_some_and(|error| error.contains(cause)),
        "{error:?} does not say `{cause}`"
    );
}
