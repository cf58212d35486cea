//! Llama 2 and 3, Qwen2, Qwen3 and Qwen3-MoE as one model, with dense or quantised weights.
//! [`serving`](crate::serving) makes it write.
//!
//! A layer has two blocks, the attention and the MLP. Each reads the residual stream through an RMS
//! norm, and the next norm adds its result to that stream.

mod attention;
mod buffers;
mod config;
mod linear;
mod loader;
mod mlp;
mod parallel;
mod presets;
mod rope;

use anyhow::{Result, bail, ensure};
use attention::Attention;
pub use buffers::PAGE;
pub(crate) use buffers::{Activations, Batch, Cache, first, first_mut};
pub use config::{Config, Experts};
use linear::{Embedding, Linear};
use loader::{Loader, rounded};
use mlp::Mlp;
pub use parallel::Ranks;
use parallel::Share;
pub use presets::Preset;
pub use rope::{Rope, Scaling};
use warploom::Event;
use warploom::ops::elementwise::Gather;
use warploom::ops::norm::{self, Extras, Norm};
use warploom::ops::{self, InPlace};
use warploom::prelude::*;

use crate::checkpoint::Checkpoint;

/// How to run a model.
#[derive(Default)]
pub struct Options {
    /// Whether a text's logits must have the same bits whichever others share its steps. That is slower.
    pub batch_invariant: bool,
    /// The processes that share the model, if it is not whole.
    pub ranks: Option<Box<dyn Ranks>>,
}

struct Layer {
    attention: Attention,
    mlp_norm: Tensor<bf16>,
    mlp: Mlp,
    /// The next layer's first norm, or the model's last.
    next_norm: Tensor<bf16>,
}

/// The weights on a device, and their plans. Any number of threads may use it at once.
pub struct Llama {
    config: Config,
    device: Device,
    ranks: Option<Box<dyn Ranks>>,
    share: Share,
    embedding: Embedding,
    first_norm: Tensor<bf16>,
    layers: Vec<Layer>,
    /// Every rank has all of it, so each draws the same tokens by itself.
    head: Linear<(), f32>,
    norm: norm::Plan<bf16>,
    attention: attention::Plans,
    gather: Gather<bf16, u32>,
}

impl Llama {
    /// Uploads this rank's weights and builds the plans. `progress` is called after each layer.
    pub fn load(
        device: &Device,
        checkpoint: &Checkpoint,
        options: Options,
        mut progress: impl FnMut(),
    ) -> Result<Self> {
        let config = &checkpoint.config;
        config.check()?;
        let share = Share::new(config, options.ranks.as_deref())?;
        let loader = &mut Loader::new(device, checkpoint, options.batch_invariant)?;

        let table =
            |name| loader.upload(&[&[loader.matrix(name, [config.vocabulary, config.width])?]]);
        let embeddings = table("model.embed_tokens")?;
        let head = match config.ties_embeddings {
            true => embeddings.clone(),
            false => table("lm_head")?,
        };
        let mut layers = Vec::new();
        for index in 0..config.layers {
            layers.push(Layer::load(loader, &share, index)?);
            progress();
        }
        let model = Self {
            config: config.clone(),
            device: device.clone(),
            ranks: options.ranks,
            embedding: Embedding::new(device, embeddings),
            first_norm: norm_before(loader, 0)?,
            layers,
            head: loader.linear_of(head, rounded)?,
            norm: Norm::rms().eps(config.norm_eps).build(device)?,
            attention: attention::Plans::new(loader, &share)?,
            gather: Gather::new(device),
            share,
        };
        if let Some(name) = checkpoint.tensors.unread() {
            bail!("the weights have `{name}`, for which this model has no place");
        }
        Ok(model)
    }

    /// Its sizes.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Marks the work so far, if it depends on other ranks.
    pub(crate) fn mark(&self, stream: &Stream) -> Result<Option<Event>> {
        Ok(self.ranks.as_ref().map_or(Ok(None), |_| stream.record())?)
    }

    /// Waits for such a mark. Any other wait would last for ever if a rank had died.
    pub(crate) fn wait_for_ranks(&self, mark: Option<&Event>) -> Result<()> {
        let both = self.ranks.as_ref().zip(mark);
        both.map_or(Ok(()), |(ranks, mark)| ranks.wait(mark))
    }

    /// Refuses a text that would grow to more than `most` tokens, or that has none or an unknown one.
    pub(crate) fn check_text(&self, ids: &[u32], added: usize, most: usize) -> Result<()> {
        ensure!(!ids.is_empty(), "the text has no tokens");
        ensure!(
            ids.len().saturating_add(added) <= most,
            "a text of {} tokens and {added} more does not fit a context of {most}",
            ids.len()
        );
        let vocabulary = self.config.vocabulary;
        if let Some(id) = ids.iter().find(|&&id| id as usize >= vocabulary) {
            bail!("the text has token {id}, and the model knows only {vocabulary}");
        }
        Ok(())
    }

    /// The logits of what follows each token of one text, as `[tokens, vocabulary]`.
    pub fn logits(&self, stream: &Stream, ids: &[u32]) -> Result<Tensor<f32, 2>> {
        self.check_text(ids, 0, self.config.positions)?;
        let tokens = ids.len();
        let pages = tokens.div_ceil(PAGE);
        let upload = |list: &[u32]| stream.upload(list, [list.len()]);
        let ids = upload(ids)?;
        let table = upload(&Vec::from_iter(0..pages as u32))?;
        let offsets = upload(&[0, tokens as u32])?;
        let batch = Batch {
            ids: ids.view(),
            offsets: offsets.view(),
            lengths: offsets.view().slice(0, 1..)?,
            pages: table.view().unsqueeze(0)?,
            is_decode: false,
        };

        let mut cache = self.cache(stream, pages, tokens)?;
        let mut memory = self.activations(stream, tokens)?;
        let mut logits = stream.alloc([tokens, self.config.vocabulary])?;
        let mut forward = |memory: &mut Activations| {
            self.forward(stream, batch, &mut cache, memory, None, logits.view_mut())
        };
        let workspace_len = ops::workspace_len(stream, || forward(&mut memory))?;
        memory.workspace = stream.alloc([workspace_len])?;
        forward(&mut memory)?;
        self.wait_for_ranks(self.mark(stream)?.as_ref())?;
        Ok(logits)
    }

    /// Adds a batch to the cache, and writes the logits of what follows the `chosen` tokens, or all.
    pub(crate) fn forward(
        &self,
        stream: &Stream,
        batch: Batch,
        cache: &mut Cache,
        memory: &mut Activations,
        chosen: Option<TensorView<u32>>,
        logits: TensorViewMut<f32, 2>,
    ) -> warploom::Result<()> {
        let tokens = batch.ids.len();
        let mut residual = first_mut(&mut memory.residual, tokens)?;
        self.embedding.run(stream, batch.ids, residual.view_mut())?;
        let weight = Extras::new().weight(&self.first_norm);
        let normed = first_mut(&mut memory.normed, tokens)?;
        self.norm.run(stream, residual.view(), weight, normed)?;

        for (layer, own_cache) in self.layers.iter().zip(&mut cache.layers) {
            let own_cache = (own_cache, &cache.angles);
            (layer.attention).run(stream, &self.attention, batch, own_cache, memory)?;
            self.add_and_norm(stream, tokens, &layer.mlp_norm, memory)?;
            layer.mlp.run(stream, tokens, memory)?;
            self.add_and_norm(stream, tokens, &layer.next_norm, memory)?;
        }

        let mut states = first(&memory.normed, tokens)?;
        if let Some(chosen) = chosen {
            let rows = first_mut(&mut memory.chosen, chosen.len())?;
            self.gather.embedding(stream, states, chosen, rows)?;
            states = first(&memory.chosen, chosen.len())?;
        }
        (self.head).run(&mut memory.workspace, stream, states, (), logits)
    }

    /// Adds every rank's `update` to the residual stream, and writes that to `normed`.
    fn add_and_norm(
        &self,
        stream: &Stream,
        tokens: usize,
        weight: &Tensor<bf16>,
        memory: &mut Activations,
    ) -> warploom::Result<()> {
        if let Some(ranks) = self.ranks.as_ref().filter(|_| !stream.is_dry_run()) {
            let sum = ranks.sum(stream, &mut memory.update, tokens);
            sum.map_err(|error| Error::invalid("all-reduce", format!("{error:#}")))?;
        }
        let extras = Extras::new()
            .residual(InPlace)
            .sum(first_mut(&mut memory.residual, tokens)?)
            .weight(weight);
        let update = first(&memory.update, tokens)?;
        let normed = first_mut(&mut memory.normed, tokens)?;
        self.norm.run(stream, update, extras, normed)
    }
}

/// The weights of the norm before a layer, or after the last.
fn norm_before(loader: &Loader, layer: usize) -> Result<Tensor<bf16>> {
    let name = match layer < loader.config.layers {
        true => format!("model.layers.{layer}.input_layernorm.weight"),
        false => "model.norm.weight".into(),
    };
    loader.vector(&name, loader.config.width)
}

impl Layer {
    fn load(loader: &mut Loader, share: &Share, index: usize) -> Result<Self> {
        let config = loader.config;
        let name = |part| format!("model.layers.{index}.{part}");
        Ok(Self {
            attention: Attention::load(loader, share, &name("self_attn"))?,
            mlp_norm: loader.vector(&name("post_attention_layernorm.weight"), config.width)?,
            mlp: match config.experts_of(index) {
                Some(experts) => Mlp::experts(loader, share, &name("mlp"), experts)?,
                None => Mlp::dense(loader, share, &name("mlp"))?,
            },
            next_norm: norm_before(loader, index + 1)?,
        })
    }
}
