//! The commands of convolution.

mod baseline;
mod bench;
mod run;
mod workload;

use anyhow::{Context, Result};
use clap::Args;
pub use run::Run;
use warploom::ops::{Channels, Sliding};
pub use workload::{Flags, Workload};

use crate::files::{HostTensor, TensorPath};

/// How a window moves over the images of a file.
#[derive(Args)]
pub struct Movement {
    /// [default: 1, and for pooling the window]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    stride: Vec<usize>,
    /// On both sides
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "0")]
    padding: Vec<usize>,
    /// After the image [default: --padding]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    padding_after: Vec<usize>,
    /// The distance between taps
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "1")]
    dilation: Vec<usize>,
    /// The channels are the last axis of every tensor, and not the second
    #[arg(long)]
    channels_last: bool,
}

/// What ends the help of a command that has a [`Movement`].
pub const HELP: &str = "A TENSOR is FILE.npy, FILE.safetensors or FILE.safetensors:NAME. A LIST has a value for each \
                        spatial axis, with commas between, or one value for all.";

impl Movement {
    pub fn channels(&self) -> Channels {
        if self.channels_last { Channels::Last } else { Channels::First }
    }

    pub fn sliding(&self, size: &[usize], default_stride: &[usize]) -> Sliding {
        let or = |given: &[usize], default: &[usize]| if given.is_empty() { default } else { given }.to_vec();
        Sliding::new(size)
            .stride(or(&self.stride, default_stride))
            .dilation(&self.dilation[..])
            .padding(&self.padding[..])
            .padding_after(or(&self.padding_after, &self.padding))
    }

    /// The batch, the spatial extents and the channels of a file's tensor.
    pub fn split<'a>(
        &self,
        flag: &str,
        path: &TensorPath,
        tensor: &'a HostTensor,
    ) -> Result<(usize, &'a [usize], usize)> {
        let shape = &tensor.shape;
        self.channels()
            .split(shape)
            .with_context(|| format!("{flag} {path} has shape {shape:?}, and must have 3 to 5 axes"))
    }
}

/// Evaluates an expression with `$r` as a constant that is this rank: 3, 4 or 5.
macro_rules! with_rank {
    ($rank:expr, $r:ident => $body:expr) => {
        match $rank {
            3 => with_rank!(@as 3, $r, $body),
            4 => with_rank!(@as 4, $r, $body),
            _ => with_rank!(@as 5, $r, $body),
        }
    };
    (@as $rank:literal, $r:ident, $body:expr) => {{
        const $r: usize = $rank;
        $body
    }};
}
pub(crate) use with_rank;

/// A shape whose rank is known.
pub fn fixed<const R: usize>(shape: &[usize]) -> [usize; R] {
    std::array::from_fn(|axis| shape[axis])
}

/// The elements of a shape, or too many to allocate.
pub fn count(shape: &[usize]) -> usize {
    shape.iter().fold(1, |count, &extent| count.saturating_mul(extent))
}
