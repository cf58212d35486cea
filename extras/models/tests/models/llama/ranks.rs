//! Threads take the place of processes, and the host that of NCCL.

use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use anyhow::Result;
use warploom::prelude::*;
use warploom_models::checkpoint::Checkpoint;
use warploom_models::llama::{Options, Ranks};

use super::folder::{self, Folder, Method};
use super::gguf::Gguf;
use super::{assert_refused, load, logits, tiny};
use crate::assert_close;

struct OneOfTwo {
    rank: usize,
    to_other: Sender<Vec<bf16>>,
    from_other: Mutex<Receiver<Vec<bf16>>>,
}

impl Ranks for OneOfTwo {
    fn rank(&self) -> usize {
        self.rank
    }

    fn count(&self) -> usize {
        2
    }

    fn sum(&self, stream: &Stream, tensor: &mut Tensor<bf16, 2>, rows: usize) -> Result<()> {
        let rows = tensor.view_mut().slice(0, ..rows)?;
        let own = stream.download(rows.view())?;
        self.to_other.send(own.clone())?;
        let other = self.from_other.lock().unwrap().recv()?;
        let sums = Vec::from_iter(own.into_iter().zip(other).map(|(a, b)| a + b));
        Ok(stream.copy_from_host(&sums, rows)?)
    }

    fn wait(&self, _: &warploom::Event) -> Result<()> {
        Ok(())
    }
}

fn logits_of_two(open: impl Fn() -> Result<Checkpoint> + Sync) -> Result<Vec<f32>> {
    let (to_first, from_second) = channel();
    let (to_second, from_first) = channel();
    let run = |rank, to_other, from_other| {
        let ranks = OneOfTwo {
            rank,
            to_other,
            from_other: Mutex::new(from_other),
        };
        let options = Options {
            ranks: Some(Box::new(ranks)),
            ..Options::default()
        };
        logits(&load(&open()?, options)?, &tiny::text())
    };
    thread::scope(|scope| {
        let second = scope.spawn(|| run(1, to_first, from_first));
        let first = run(0, to_second, from_second)?;
        assert_eq!(first, second.join().unwrap()?);
        Ok(first)
    })
}

#[test]
fn two_ranks_give_the_logits_of_the_whole_model() -> Result<()> {
    for (architecture, method) in [
        ("qwen3_moe", Method::Bf16),
        ("qwen2", Method::Gptq),
        ("qwen3", Method::Fp8Blocks),
    ] {
        let folder = Folder::new(architecture, method).write()?;
        let logits = logits_of_two(|| folder::open(&folder))?;
        assert_close(logits, &tiny::expected(architecture));
    }
    let file = Gguf::new("llama").write()?;
    let logits = logits_of_two(|| Checkpoint::gguf(file.path()))?;
    assert_close(logits, &tiny::expected("llama"));
    Ok(())
}

#[test]
fn weights_that_cannot_be_split_are_named() -> Result<()> {
    let folder = Folder::new("llama", Method::ActOrder).write()?;
    assert_refused(
        logits_of_two(|| folder::open(&folder)),
        "cannot split `model.layers.0.self_attn.o_proj`: with act-order",
    );
    Ok(())
}
