//! cuDNN at its best: the fastest of its algorithms, those that add in any order or round partial
//! sums included.

use anyhow::Result;
use warploom::cuda::Stream;
use warploom::libs::cudnn::{self, Cudnn, Options};

use super::{Attention, PLAIN, Pass};
use crate::bench::{Baseline, Vendor};
use crate::terminal;

const SUGGESTIONS: usize = 8;
const LARGEST_HEAD: usize = 256;

pub(super) fn cudnn(attention: &Attention, stream: &Stream) -> Result<Baseline> {
    if attention.cache_type() != attention.ty
        || attention.ty.bytes() != 2
        || attention.sparsity.is_some()
    {
        return Ok(Baseline::None);
    }
    let cache = attention.cache();
    let [[.., size], _, [.., value_size]] = attention.shapes;
    let is_uneven = cache.pages.as_ref().is_some_and(|pages| !pages.is_even());
    if is_uneven || cache.is_latent || size != value_size || size > LARGEST_HEAD {
        return Ok(Baseline::Copy);
    }
    let Some(name) = Vendor::installed("cuDNN", Cudnn::version()) else {
        return Ok(Baseline::None);
    };
    let [[batch, queries, heads, size], [_, keys, kv_heads, _], _] = attention.shapes;
    let options = Options {
        nondeterministic: true,
        rounded_partial_sums: true,
        max_algorithms: SUGGESTIONS,
        ..Options::default()
    };
    let plain = cudnn::Attention::new(batch, heads, queries, size);
    let causal = attention.mask.right.is_some();
    let theirs = cudnn::Attention {
        kv_heads,
        keys,
        causal,
        token_major: true,
        options,
        ..plain
    };
    let is_backward = matches!(attention.pass, Pass::Backward { .. });
    let graph = with_type!(attention.ty, T in halves => {
        Ok(if is_backward { theirs.backward::<T>() } else { theirs.forward::<T>(false) })
    })?;
    let plan = match graph.and_then(|graph| Cudnn::new(stream.context())?.plan(stream, &graph)) {
        Ok(plan) => plan,
        Err(error) => {
            terminal::warn(&format!(
                "there is no baseline for attention of {:?}: {error}",
                attention.shapes[0]
            ));
            return Ok(Baseline::None);
        }
    };
    let mut vendor = if is_backward {
        Vendor::cudnn(name, plan, 6, 3)
    } else {
        Vendor::cudnn(name, plan, 3, 1)
    };
    if cache.pages.is_some() {
        vendor.problem = Some(Box::new(Attention {
            pass: PLAIN,
            ..attention.clone()
        }));
    }
    Ok(Baseline::Vendor(vendor))
}
