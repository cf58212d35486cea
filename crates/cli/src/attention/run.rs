//! `warploom run attention`.

use anyhow::{Context, Result, bail};
use clap::{Args, ValueEnum};
use warploom::lang::ir::Type;
use warploom::ops::attention::{Align, Attention, Batch, Mask};
use warploom::prelude::{Half, bf16, f16};

use super::Dtype;
use crate::Report;
use crate::device::DeviceOptions;
use crate::files::{HostTensor, TensorPath};

#[derive(Args)]
#[command(after_help = "A TENSOR is FILE.npy, FILE.safetensors or FILE.safetensors:NAME.")]
pub struct Run {
    /// [batch, queries, heads, dim]
    #[arg(long, value_name = "TENSOR")]
    q: TensorPath,
    /// [batch, keys, kv heads, dim]
    #[arg(long, value_name = "TENSOR")]
    k: TensorPath,
    /// [batch, keys, kv heads, value dim]
    #[arg(long, value_name = "TENSOR")]
    v: TensorPath,
    /// A query sees no key after the one that is level with it; this says which that is
    #[arg(long, value_name = "ALIGNMENT")]
    causal: Option<Alignment>,
    /// The keys that a query sees on each side of the one level with it, or -1 for all; without --causal, the last
    /// query is level with the last key
    #[arg(long, value_name = "LEFT,RIGHT", allow_hyphen_values = true, value_parser = window)]
    window: Option<[Option<usize>; 2]>,
    /// What the products are multiplied by [default: 1/√dim]
    #[arg(long, allow_negative_numbers = true)]
    scale: Option<f32>,
    /// Replace each score by CAP · tanh(score / CAP)
    #[arg(long, value_name = "CAP", allow_negative_numbers = true)]
    soft_cap: Option<f32>,
    /// Add ALiBi's penalty for distance, after the cap
    #[arg(long)]
    alibi: bool,
    /// The type that the inputs are converted to [default: that of --q]
    #[arg(long)]
    dtype: Option<Dtype>,
    /// [batch, queries, heads, value dim]; in an .npy file bf16 widens to float32
    #[arg(long, value_name = "TENSOR")]
    out: TensorPath,
}

#[derive(Clone, Copy, ValueEnum)]
enum Alignment {
    /// The first query and the first key, as in PyTorch
    TopLeft,
    /// The last query and the last key, as in FlashAttention
    BottomRight,
}

fn window(text: &str) -> Result<[Option<usize>; 2], &'static str> {
    let side = |text: &str| if text == "-1" { Some(None) } else { text.parse().ok().map(Some) };
    let (left, right) = text.split_once(',').unwrap_or((text, text));
    side(left).zip(side(right)).map(Into::into).ok_or("expected LEFT,RIGHT, each a count of keys or -1")
}

impl Run {
    pub fn run(self, device: &DeviceOptions) -> Result<Report> {
        self.out.check_as_output()?;
        let read = |flag, path: &TensorPath| {
            let tensor = path.read(flag)?;
            let shape = <[usize; 4]>::try_from(&tensor.shape[..]).ok();
            let shape = shape.with_context(|| {
                format!("{flag} {path}: its shape is {:?}, not [batch, length, heads, dim]", tensor.shape)
            })?;
            anyhow::Ok((tensor, shape))
        };
        let tensors = [read("--q", &self.q)?, read("--k", &self.k)?, read("--v", &self.v)?];
        match (self.dtype, tensors[0].0.ty) {
            (Some(Dtype::Bf16), _) | (None, Type::BF16) => self.run_as::<bf16>(device, &tensors),
            (Some(Dtype::F16), _) | (None, Type::F16) => self.run_as::<f16>(device, &tensors),
            (None, ty) => bail!("--q {}: it holds {ty}, and attention takes bf16 or f16; choose with --dtype", self.q),
        }
    }

    fn mask(&self) -> Mask {
        let [left, right] = self.window.unwrap_or_default();
        let Some(causal) = self.causal else { return Mask { left, right, ..Mask::default() } };
        let align = if matches!(causal, Alignment::TopLeft) { Align::TopLeft } else { Align::BottomRight };
        Mask { left, ..Mask::causal(align) }
    }

    fn run_as<T: Half>(&self, device: &DeviceOptions, tensors: &[(HostTensor, [usize; 4]); 3]) -> Result<Report> {
        let [[batch, queries, heads, size], [_, _, kv_heads, _], [.., value_size]] =
            tensors.each_ref().map(|(_, shape)| *shape);
        let mut attention =
            Attention::<T>::new(heads, size).kv_heads(kv_heads).value_size(value_size).mask(self.mask());
        attention = self.scale.into_iter().fold(attention, Attention::scale);
        attention = self.soft_cap.into_iter().fold(attention, Attention::soft_cap);
        let device = device.open()?;
        let (plan, stream) =
            (if self.alibi { attention.alibi() } else { attention }.build(&device)?, &device.stream()?);

        let [q, k, v] = tensors.each_ref().map(|(tensor, shape)| stream.upload(&tensor.to_vec::<T>(), *shape));
        let (q, k, v, mut out) = (q?, k?, v?, stream.alloc([batch, queries, heads, value_size])?);
        plan.run(stream, Batch::new(&q, &k, &v), (), &mut out)?;
        self.out.write(&out.shape(), &stream.download(&out)?)
    }
}
