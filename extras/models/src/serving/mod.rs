//! Continuous batching: texts join and leave at any step, and prompts are read in chunks beside the
//! texts that decode.
//!
//! A step is one upload, one replay of a graph, and one download. A drawn token reaches the next step
//! on the device, so the host queues that step before it has seen the token, and the GPU never waits
//! for it.
//!
//! ```no_run
//! # use warploom::Device;
//! # use warploom_models::checkpoint::Checkpoint;
//! # use warploom_models::llama::{Llama, Options};
//! # use warploom_models::serving::{Engine, Limits, Request, Sampler};
//! let checkpoint = Checkpoint::gguf("model.gguf".as_ref())?;
//! let model = Llama::load(&Device::best()?, &checkpoint, Options::default(), || ())?;
//! let mut engine = Engine::new(&model, Limits::new(64, 4096))?;
//! engine.warm()?;
//!
//! engine.add(Request {
//!     prompt: vec![1, 450, 7483],
//!     tokens: 100,
//!     stop_tokens: model.config().stop_tokens.clone(),
//!     sampler: Sampler::chat(7),
//! })?;
//! while !engine.is_idle() {
//!     for token in engine.step()? {
//!         println!("{:?} goes on with {}", token.text, token.id);
//!     }
//! }
//! # anyhow::Ok(())
//! ```

mod request;
mod runner;
mod scheduler;
mod shape;
mod tables;

use anyhow::{Result, ensure};
pub use request::{End, Limits, Request, Sampler, TextId, Token};
use runner::{Runner, Ticket};
use scheduler::{Draws, Scheduler};

use crate::llama::Llama;

/// A kernel's fault is reported within so many steps. The GPU waits for the host after the last.
const STEPS_BETWEEN_CHECKS: u64 = 256;

/// Writes many texts at once with one model. With several ranks, each has an engine, and makes the
/// same calls.
pub struct Engine<'a> {
    model: &'a Llama,
    limits: Limits,
    scheduler: Scheduler,
    runner: Runner<'a>,
    in_flight: Option<(Ticket, Draws)>,
    steps: u64,
}

impl<'a> Engine<'a> {
    /// Allocates the cache, and all else that steps need.
    pub fn new(model: &'a Llama, limits: Limits) -> Result<Self> {
        limits.check(model.config().positions)?;
        Ok(Self {
            model,
            limits,
            runner: Runner::new(model, limits)?,
            scheduler: Scheduler::new(limits),
            in_flight: None,
            steps: 0,
        })
    }

    /// Compiles every kernel and captures every graph that a step can need. Without it, each step does
    /// what it lacks.
    pub fn warm(&mut self) -> Result<()> {
        ensure!(self.is_idle(), "an engine is warmed while it has no texts");
        self.runner.warm()
    }

    /// Adds a text, which joins the first step that has room for it.
    pub fn add(&mut self, request: Request) -> Result<TextId> {
        ensure!(request.tokens > 0, "a text must have a token to add");
        request.sampler.check()?;
        (self.model).check_text(&request.prompt, request.tokens, self.limits.context)?;
        Ok(self.scheduler.add(request))
    }

    /// Ends a text, if it has not ended. It gets no more tokens.
    pub fn cancel(&mut self, text: TextId) {
        self.scheduler.remove(text);
    }

    /// The texts that have not ended.
    pub fn texts(&self) -> usize {
        self.scheduler.texts()
    }

    /// Whether a step would do nothing.
    pub fn is_idle(&self) -> bool {
        self.texts() == 0 && self.in_flight.is_none()
    }

    /// Queues a step, waits for the one before it, and gives that one's tokens. After an error, make
    /// another engine.
    pub fn step(&mut self) -> Result<Vec<Token>> {
        let (rows, draws) = self.scheduler.next_step();
        let queued = match rows[..] {
            [] => None,
            _ => Some((self.runner.queue(&rows)?, draws)),
        };
        let Some((ticket, draws)) = std::mem::replace(&mut self.in_flight, queued) else {
            return Ok(Vec::new());
        };
        let drawn = std::iter::zip(draws, self.runner.drawn(ticket)?);
        self.steps += 1;
        if self.in_flight.is_none() || self.steps.is_multiple_of(STEPS_BETWEEN_CHECKS) {
            self.runner
                .synchronize(self.in_flight.as_ref().map(|(ticket, _)| ticket))?;
        }
        let tokens = drawn.filter_map(|(text, token)| self.scheduler.deliver(text?, token));
        Ok(tokens.collect())
    }
}
