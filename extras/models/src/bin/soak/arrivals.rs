//! Serves texts that arrive and leave at random, from one warming on.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::{Result, ensure};
use fastrand::Rng;
use warploom::Device;
use warploom_models::checkpoint::Checkpoint;
use warploom_models::llama::{Llama, Options, Preset};
use warploom_models::serving::{Engine, Limits, Request, Sampler};

use crate::{Arguments, Memory};

const LIMITS: Limits = Limits {
    texts: 64,
    step_tokens: 512,
    context: 1024,
    cache_tokens: 16_384,
};
const MAX_NEW_TOKENS: usize = 100;
/// The requests that arrivals are drawn from.
const REQUESTS: usize = 32;
/// The steps from a lull to a rush and back.
const TIDE: usize = 1000;

fn random_request(vocabulary: usize, rng: &mut Rng) -> Request {
    let longest = (LIMITS.context - MAX_NEW_TOKENS) >> rng.usize(..8);
    let len = rng.usize(1..=longest);
    Request {
        prompt: (0..len).map(|_| rng.u32(..vocabulary as u32)).collect(),
        tokens: rng.usize(1..=MAX_NEW_TOKENS),
        stop_tokens: Vec::new(),
        sampler: Sampler::chat(rng.u64(..)),
    }
}

fn write_alone(engine: &mut Engine, request: &Request) -> Result<Vec<u32>> {
    engine.add(request.clone())?;
    let mut text = Vec::new();
    while !engine.is_idle() {
        text.extend(engine.step()?.iter().map(|token| token.id));
    }
    Ok(text)
}

pub fn soak(device: &Device, preset: Preset, arguments: &Arguments) -> Result<()> {
    let mut config = preset.config();
    config.layers = arguments.layers.unwrap_or(config.layers);
    let options = Options {
        batch_invariant: arguments.batch_invariant,
        ..Options::default()
    };
    let checkpoint = Checkpoint::seeded(config, arguments.format, 0)?;
    let model = Llama::load(device, &checkpoint, options, || ())?;
    let mut engine = Engine::new(&model, LIMITS)?;
    engine.warm()?;
    device.refuse_compiles(true);

    let rng = &mut Rng::with_seed(0);
    let vocabulary = model.config().vocabulary;
    let requests = Vec::from_iter((0..REQUESTS).map(|_| random_request(vocabulary, rng)));
    let first = Memory::of(device)?;
    first.report(0);
    let alone = requests.iter().map(|it| write_alone(&mut engine, it));
    let alone = alone.collect::<Result<Vec<_>>>()?;

    // What each text has yet to write, if it goes as it does alone.
    let mut expected = HashMap::new();
    let [mut tokens, mut different] = [0; 2];
    let start = Instant::now();
    for step in 1..=arguments.steps {
        let rush = (step % TIDE).min(TIDE - step % TIDE) as f32 / (TIDE / 2) as f32;
        while engine.texts() < 2 * LIMITS.texts && rng.f32() < 0.02 + 0.6 * rush * rush {
            let index = rng.usize(..REQUESTS);
            expected.insert(engine.add(requests[index].clone())?, alone[index].iter());
        }
        if let Some(&text) = expected.keys().min().filter(|_| rng.usize(..50) == 0) {
            engine.cancel(text);
            expected.remove(&text);
        }
        for token in engine.step()? {
            let own = expected.get_mut(&token.text).and_then(Iterator::next);
            tokens += 1;
            different += usize::from(own != Some(&token.id));
            if token.end.is_some() {
                expected.remove(&token.text);
            }
        }
    }
    let last = Memory::of(device)?;
    last.report(arguments.steps);
    println!(
        "{tokens} tokens on {device} took {:.1?}, and {different} differ from those of a text alone",
        start.elapsed()
    );
    ensure!(
        different == 0 || !arguments.batch_invariant,
        "a text changed with its companions"
    );
    ensure!(last.0[1] == first.0[1], "tensors were allocated");
    last.check_since(first)
}
