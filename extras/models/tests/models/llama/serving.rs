use std::collections::BTreeMap;

use anyhow::Result;
use warploom_models::llama::{Llama, Options};
use warploom_models::serving::{End, Engine, Limits, Request, Sampler, TextId, Token};

use super::folder::{self, Folder, Method};
use super::tiny::{self, VOCABULARY};
use super::{assert_refused, load, logits};

/// Long prompts take several chunks, and the cache is too small for three long texts.
const LIMITS: Limits = Limits {
    texts: 3,
    step_tokens: 12,
    context: 32,
    cache_tokens: 64,
};

fn tiny_model(architecture: &str, batch_invariant: bool) -> Result<Llama> {
    let folder = Folder::new(architecture, Method::Bf16).write()?;
    let options = Options {
        batch_invariant,
        ..Options::default()
    };
    load(&folder::open(&folder)?, options)
}

fn request(prompt: &[u32], tokens: usize, sampler: Sampler) -> Request {
    Request {
        prompt: prompt.into(),
        tokens,
        stop_tokens: Vec::new(),
        sampler,
    }
}

/// The second grows past the end of a page.
fn requests(sampler: impl Fn(u64) -> Sampler) -> Vec<Request> {
    let text = tiny::text();
    let sizes = [(0..1, 7), (2..16, 5), (0..20, 2), (5..8, 3), (1..18, 1)];
    let of_size = |(seed, (range, tokens))| request(&text[range], tokens, sampler(seed));
    (0..).zip(sizes).map(of_size).collect()
}

/// The tokens of each text, of which one arrives at each step.
fn serve(engine: &mut Engine, requests: &[Request]) -> Result<Vec<Vec<Token>>> {
    let mut texts = BTreeMap::<TextId, Vec<Token>>::new();
    let mut arrivals = requests.iter();
    while !engine.is_idle() || arrivals.len() > 0 {
        if let Some(request) = arrivals.next() {
            engine.add(request.clone())?;
        }
        for token in engine.step()? {
            texts.entry(token.text).or_default().push(token);
        }
    }
    Ok(texts.into_values().collect())
}

fn ids(tokens: &[Token]) -> Vec<u32> {
    tokens.iter().map(|token| token.id).collect()
}

#[test]
fn a_warm_engine_gives_each_text_the_likeliest_tokens_and_compiles_nothing() -> Result<()> {
    let model = tiny_model("qwen2", false)?;
    let requests = requests(|_| Sampler::GREEDY);
    let mut engine = Engine::new(&model, LIMITS)?;
    engine.warm()?;
    model.device().refuse_compiles(true);
    let texts = serve(&mut engine, &requests)?;
    model.device().refuse_compiles(false);

    assert_eq!(texts.len(), requests.len());
    for (request, tokens) in requests.iter().zip(texts) {
        let ends = Vec::from_iter(tokens.iter().map(|token| token.end));
        assert_eq!(
            ends,
            [vec![None; request.tokens - 1], vec![Some(End::Length)]].concat()
        );
        let logits = logits(&model, &[&request.prompt[..], &ids(&tokens)].concat())?;
        let rows = logits.chunks(VOCABULARY).skip(request.prompt.len() - 1);
        for (row, token) in rows.zip(tokens) {
            // Logits are about 1, and other kernels round them otherwise.
            assert!(
                row.iter()
                    .all(|&logit| logit <= row[token.id as usize] + 0.05)
            );
        }
    }
    Ok(())
}

#[test]
fn a_batch_invariant_text_is_what_its_prompt_and_seed_give_alone() -> Result<()> {
    let model = tiny_model("qwen3_moe", true)?;
    let requests = requests(Sampler::chat);
    let mut engine = Engine::new(&model, LIMITS)?;
    let together = serve(&mut engine, &requests)?;
    let mut alone = |request| anyhow::Ok(ids(&serve(&mut engine, &[request])?[0]));
    for (request, tokens) in requests.iter().zip(&together) {
        assert_eq!(alone(request.clone())?, ids(tokens));
    }
    let reseeded = request(&requests[0].prompt, requests[0].tokens, Sampler::chat(99));
    assert_ne!(alone(reseeded)?, ids(&together[0]));
    Ok(())
}

#[test]
fn a_text_ends_at_a_stop_token_or_when_it_is_cancelled() -> Result<()> {
    let model = tiny_model("qwen3", false)?;
    let mut engine = Engine::new(&model, Limits::new(1, 16))?;
    let endless = request(&[5], 3, Sampler::chat(1));
    let whole = ids(&serve(&mut engine, std::slice::from_ref(&endless))?[0]);
    assert_ne!(whole[0], whole[1]);

    // It holds the only page until it is cancelled, with a step in flight.
    let cancelled = engine.add(request(&[9], 9, Sampler::GREEDY))?;
    engine.step()?;
    engine.cancel(cancelled);
    let stopping = Request {
        stop_tokens: vec![whole[1]],
        ..endless
    };
    let texts = serve(&mut engine, &[stopping])?;
    assert_eq!(texts.len(), 1);
    assert_eq!(ids(&texts[0]), whole[..2]);
    assert_eq!(texts[0][1].end, Some(End::Stop));
    Ok(())
}

#[test]
fn what_does_not_fit_is_refused() -> Result<()> {
    let model = tiny_model("llama", false)?;
    let small_cache = Limits {
        cache_tokens: 16,
        ..LIMITS
    };
    for (limits, cause) in [
        (Limits::new(0, 8), "room for 0 texts"),
        (Limits::new(1, 129), "the model takes 1 to 128"),
        (
            small_cache,
            "a cache of 16 tokens cannot hold a context of 32",
        ),
    ] {
        assert_refused(Engine::new(&model, limits), cause);
    }
    let mut engine = Engine::new(&model, LIMITS)?;
    let greedy = Sampler::GREEDY;
    let unlikely = Sampler {
        top_p: f32::NAN,
        ..greedy
    };
    for (request, cause) in [
        (request(&[], 1, greedy), "the text has no tokens"),
        (request(&[1], 0, greedy), "a token to add"),
        (request(&[1], 32, greedy), "does not fit a context of 32"),
        (request(&[1], usize::MAX, greedy), "does not fit"),
        (
            request(&[80], 1, greedy),
            "has token 80, and the model knows only 80",
        ),
        (request(&[1], 1, unlikely), "top-p is NaN"),
    ] {
        assert_refused(engine.add(request), cause);
    }
    assert!(engine.is_idle());
    Ok(())
}
