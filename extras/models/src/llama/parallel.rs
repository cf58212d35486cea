//! Tensor parallelism, as Megatron does it: each rank has some heads and some hidden units, and the
//! ranks add up what each block gives.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use warploom::Event;
use warploom::libs::nccl::{Communicator, Operation, Reduction};
use warploom::prelude::*;

use super::Config;

/// How long a rank waits for the others to finish a step.
const TIMEOUT: Duration = Duration::from_secs(120);

/// The most inputs that any format keeps together: a block of GGUF's K-quants.
const LARGEST_BLOCK: usize = 256;

/// The processes that share a model, as one of them sees them. All must make the same calls.
pub trait Ranks: Send + Sync {
    /// This one's number, from 0.
    fn rank(&self) -> usize;

    /// How many there are.
    fn count(&self) -> usize;

    /// Replaces so many first rows by their sum over the ranks, which has the same bits for each.
    fn sum(&self, stream: &Stream, tensor: &mut Tensor<bf16, 2>, rows: usize) -> Result<()>;

    /// Waits for an event, but fails if another rank has.
    fn wait(&self, event: &Event) -> Result<()>;
}

impl Ranks for Communicator {
    fn rank(&self) -> usize {
        self.rank()
    }

    fn count(&self) -> usize {
        self.size()
    }

    fn sum(&self, stream: &Stream, tensor: &mut Tensor<bf16, 2>, rows: usize) -> Result<()> {
        let [_, width] = tensor.shape();
        let buffer = tensor.buffer_mut().context(NEEDS_GPU)?;
        let sum = Operation::all_reduce_in_place(Reduction::Sum, buffer.slice(..rows * width)?);
        Ok(self.run(stream.cuda().context(NEEDS_GPU)?, sum)?)
    }

    fn wait(&self, event: &Event) -> Result<()> {
        self.wait_until(TIMEOUT, || Ok(event.is_done()?))
    }
}

const NEEDS_GPU: &str = "NCCL needs one of NVIDIA's GPUs";

/// What one rank has of each layer.
pub(super) struct Share {
    pub heads: Range<usize>,
    pub kv_heads: Range<usize>,
    pub hidden: Range<usize>,
    pub expert_hidden: Range<usize>,
}

impl Share {
    pub fn new(config: &Config, ranks: Option<&dyn Ranks>) -> Result<Self> {
        let (rank, ranks) = ranks.map_or((0, 1), |ranks| (ranks.rank(), ranks.count()));
        ensure!(
            ranks <= config.kv_heads,
            "{ranks} ranks cannot share {} heads of keys",
            config.kv_heads
        );
        let part = |count: usize, unit: usize| {
            count * rank / ranks * unit..count * (rank + 1) / ranks * unit
        };
        // In the largest blocks of which each rank can have one, even if some then have one more.
        let in_blocks = |units: usize| {
            let sizes = (0..=LARGEST_BLOCK.ilog2()).rev().map(|power| 1 << power);
            let mut sizes = sizes.filter(|&size| units.is_multiple_of(size));
            let block = sizes.find(|size| units / size >= ranks).unwrap_or(1);
            part(units / block, block)
        };
        Ok(Self {
            heads: part(config.kv_heads, config.heads / config.kv_heads),
            kv_heads: part(config.kv_heads, 1),
            hidden: in_blocks(config.hidden),
            expert_hidden: in_blocks(config.experts.as_ref().map_or(0, |it| it.hidden)),
        })
    }
}
