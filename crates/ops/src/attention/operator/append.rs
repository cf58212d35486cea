//! Appending to a cache: one kernel, with no configuration.

use smallvec::SmallVec;
use warploom_runtime::{Device, Result, Stream, ensure};

use super::Argument::{self, Tensor};
use super::launch;
use crate::attention::batch::{
    BatchFlags, Tables, check_shape, extents, has_vectors_of_eight, is_aligned,
};
use crate::attention::kernels::{Kernel, RotaryFlags};
use crate::attention::layer::Layer;
use crate::attention::problem::AnyAttention;
use crate::elementwise::RopeStyle;
use crate::{Launcher, Operand, Operator, Plan};

/// The most elements of [joined](join_heads) heads.
const MAX_JOINED_SIZE: usize = 640;

/// The tensors of one run. The new keys and values have the type of the layer, and the two caches
/// have one type.
pub(in crate::attention) struct Args<'a> {
    pub(in crate::attention) k: Operand<'a>,
    pub(in crate::attention) v: Operand<'a>,
    pub(in crate::attention) k_cache: Operand<'a>,
    /// `None` if the other is latent.
    pub(in crate::attention) v_cache: Option<Operand<'a>>,
    pub(in crate::attention) tables: Tables<'a>,
    pub(in crate::attention) rotary: Option<AnyRotary<'a>>,
}

impl<'a> Args<'a> {
    /// Where the new keys go, and the new values.
    fn caches(&self, layer: &Layer) -> [Operand<'a>; 2] {
        let [key_size, value_size] = layer.head_dims;
        match &self.v_cache {
            Some(v_cache) => [self.k_cache.clone(), v_cache.clone()],
            None => [value_size..key_size, 0..value_size].map(|part| self.k_cache.slice(3, part)),
        }
    }
}

/// A [`Rotary`](crate::attention::Rotary) with its type erased.
pub(in crate::attention) struct AnyRotary<'a> {
    pub(in crate::attention) style: RopeStyle,
    /// The cosines and the sines.
    pub(in crate::attention) tables: [Operand<'a>; 2],
    pub(in crate::attention) positions: Option<Operand<'a>>,
    /// The weights of the queries and of the keys, and epsilon.
    pub(in crate::attention) norm: Option<([Operand<'a>; 2], f32)>,
    /// As they are given, and where they go.
    pub(in crate::attention) queries: Option<[Operand<'a>; 2]>,
}

impl<'a> AnyRotary<'a> {
    /// Its flags, if it suits a layer's new keys of this shape.
    fn check(&self, layer: &Layer, [batch, tokens, _, size]: [usize; 4]) -> Result<RotaryFlags> {
        let [cos, sin] = &self.tables;
        let pairs = cos.shape()[1];
        check_shape("the sines", sin.shape(), cos.shape())?;
        ensure!(
            pairs <= size / 2,
            "attention",
            "the tables have {pairs} angles, and a head of {size} has only {} pairs",
            size / 2
        );
        if let Some(positions) = &self.positions {
            check_shape("the positions", positions.shape(), &[batch, tokens])?;
        }
        if let Some((weights, epsilon)) = &self.norm {
            for weight in weights {
                check_shape("a norm's weight", weight.shape(), &[size])?;
            }
            ensure!(
                (0.0..f32::INFINITY).contains(epsilon),
                "attention",
                "epsilon is {epsilon}, and must be finite and not negative"
            );
        }
        if let Some([q, out]) = &self.queries {
            check_shape("q", q.shape(), &[batch, tokens, layer.heads, size])?;
            check_shape("the turned queries", out.shape(), q.shape())?;
        }
        Ok(RotaryFlags {
            style: self.style,
            pairs: pairs as u32,
            has_positions: self.positions.is_some(),
            has_norm: self.norm.is_some(),
            has_queries: self.queries.is_some(),
        })
    }

    /// Whether all that it reads and writes is vectors of 16 bytes, whose columns turn alike.
    fn is_aligned(&self, flags: RotaryFlags) -> bool {
        let pairs_in_vector = if self.style == RopeStyle::Halves {
            8
        } else {
            4
        };
        let tables = self.tables.iter().filter(|_| flags.pairs > 0);
        let weights = self.norm.iter().flat_map(|(weights, _)| weights);
        let mut tensors = tables.chain(weights).chain(self.queries.iter().flatten());
        flags.pairs.is_multiple_of(pairs_in_vector) && tensors.all(is_aligned)
    }

    /// The kernel's queries, and its `Rotation`.
    fn arguments(&'a self) -> impl Iterator<Item = Argument<'a>> {
        let (weights, epsilon) = match &self.norm {
            Some((weights, epsilon)) => (weights.each_ref().map(Tensor), *epsilon),
            None => ([Argument::Absent(1); 2], 0.0),
        };
        let tensors = self.queries.iter().flatten().chain(&self.tables);
        (tensors.map(Tensor))
            .chain([Argument::optional(&self.positions, 2)])
            .chain(weights)
            .chain([Argument::Float(epsilon)])
    }
}

/// Makes several neighbouring heads one where all the tensors allow it, and says how many. Threads
/// that copy element by element then look fewer places up.
fn join_heads(tensors: &mut [Operand; 4]) -> usize {
    let [.., heads, _] = extents(&tensors[0]);
    let suits = |count: &usize| {
        let is_joinable = |tensor: &Operand| {
            let [.., size] = extents(tensor);
            count * size <= MAX_JOINED_SIZE && tensor.strides[2] == size * tensor.strides[3]
        };
        heads.is_multiple_of(*count) && tensors.iter().all(is_joinable)
    };
    let count = (2..=heads.min(MAX_JOINED_SIZE)).rfind(suits).unwrap_or(1);
    for tensor in tensors {
        tensor.shape[2] /= count;
        tensor.shape[3] *= count;
        tensor.strides[2] *= count;
    }
    count
}

struct AppendOperator(AnyAttention);

impl Operator for AppendOperator {
    type Args<'a> = Args<'a>;
    /// `None` if there is nothing to copy.
    type Class = Option<(BatchFlags, Option<RotaryFlags>)>;
    type Config = ();

    fn name(&self) -> &'static str {
        "attention"
    }

    fn problem(&self) -> String {
        "attention-append".into()
    }

    fn classify(&self, args: &Args) -> Result<Self::Class> {
        let Args {
            k,
            v,
            k_cache,
            v_cache,
            tables,
            rotary,
        } = args;
        let layer = &self.0.layer;
        let is_latent = v_cache.is_none();
        if is_latent {
            layer.check_latent()?;
        }
        let kv_heads = layer.kv_heads;
        let [key_size, value_size] = layer.appended_dims(is_latent);
        let [batch, tokens, ..] = extents(k);
        let [rows, slots, ..] = extents(k_cache);
        check_shape("k", k.shape(), &[batch, tokens, kv_heads, key_size])?;
        check_shape("v", v.shape(), &[batch, tokens, kv_heads, value_size])?;
        let cache_shape = |size| [rows, slots, kv_heads, size];
        check_shape(
            "the cache of keys",
            k_cache.shape(),
            &cache_shape(layer.head_dims[0]),
        )?;
        if let Some(v_cache) = v_cache {
            check_shape(
                "the cache of values",
                v_cache.shape(),
                &cache_shape(value_size),
            )?;
        }
        let (sizes, mut flags) = tables.check(k, k_cache)?;
        flags.is_latent = is_latent;
        flags.aligned_inputs = [k, v].into_iter().all(has_vectors_of_eight)
            && args.caches(layer).iter().all(is_aligned);
        let mut rotary_flags = None;
        if let Some(rotary) = rotary {
            let checked = rotary.check(layer, extents(k))?;
            flags.aligned_inputs &= rotary.is_aligned(checked);
            rotary_flags = Some(checked);
        }
        let has_tokens = sizes.sequences > 0 && !v.is_empty();
        Ok(has_tokens.then_some((flags, rotary_flags)))
    }

    fn candidates(&self, _: &Self::Class, _: &Device) -> Result<Vec<()>> {
        Ok(vec![()])
    }

    fn launch(
        &self,
        launcher: &mut Launcher,
        class: &Self::Class,
        (): &(),
        args: &mut Args,
    ) -> Result<()> {
        let Some((flags, rotary)) = *class else {
            return Ok(());
        };
        let [k_cache, v_cache] = args.caches(&self.0.layer);
        let mut tensors = [args.k.clone(), args.v.clone(), k_cache, v_cache];
        let may_join = !flags.aligned_inputs && !flags.has_scales && rotary.is_none();
        let joined = if may_join {
            join_heads(&mut tensors)
        } else {
            1
        };
        let [k, v, k_cache, v_cache] = tensors.each_ref().map(Tensor);
        let mut arguments = SmallVec::<[_; 13]>::from_iter([
            Argument::Tables(&args.tables),
            k,
            v,
            k_cache,
            v_cache,
        ]);
        arguments.extend(args.rotary.iter().flat_map(AnyRotary::arguments));
        // SAFETY: these are its parameters.
        unsafe {
            launch(
                launcher,
                &self.0,
                Kernel::Append { rotary, joined },
                flags,
                &arguments,
            )
        }
    }

    fn tensors<'a>(&self, args: &'a mut Args) -> Vec<Operand<'a>> {
        let queries = args
            .rotary
            .iter()
            .flat_map(|rotary| rotary.queries.iter().flatten());
        [&args.k, &args.v, &args.k_cache]
            .into_iter()
            .chain(&args.v_cache)
            .chain(queries)
            .cloned()
            .collect()
    }
}

/// The plan under the typed [shell](crate::attention::Append). It is not generic, so a user's crate
/// compiles none of it.
#[derive(Debug)]
pub(in crate::attention) struct AnyAppend(Plan<AppendOperator>);

impl AnyAppend {
    pub(in crate::attention) fn new(attention: AnyAttention, device: &Device) -> Self {
        Self(Plan::new(device, AppendOperator(attention)))
    }

    pub(in crate::attention) fn run(&self, stream: &Stream, args: Args) -> Result<()> {
        self.0.run(stream, args)
    }
}
