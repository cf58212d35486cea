//! The choices that make one convolution kernel.

use std::fmt;
use std::str::FromStr;

use warploom_runtime::{Error, Result};

use super::NAME;
use crate::gemm;

/// How a convolution is computed. Any one is right, or is refused with the reason.
///
/// It prints as, and parses from, a [GEMM's configuration](gemm::Config) that a [`Form`] such as `,swapped` may follow, or
/// `direct=4x14`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Config {
    /// By the GEMM, over a view of the patches.
    Gemm(gemm::Config, Form),
    /// By multiply-adds in each thread.
    Direct(Direct),
}

/// Which matrix product a convolution is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// That of the patches and the weights, or for their gradient of `dy` and the patches.
    Plain,
    /// Its transpose, whose columns are the pixels. A warpgroup can have more columns than rows.
    Swapped,
    /// For the gradient of the weights, with the taps along the width moved from `x` to `dy`. With few output channels
    /// that makes a squarer product, which loads less.
    Shifted,
    /// The plain product with no pipeline, for the forward pass over very few 16-bit channels, or narrow groups. It takes a portable
    /// configuration with one warp across.
    Unstaged,
}

impl Form {
    fn suffix(self) -> &'static str {
        match self {
            Self::Plain => "",
            Self::Swapped => ",swapped",
            Self::Shifted => ",shifted",
            Self::Unstaged => ",unstaged",
        }
    }
}

/// What a thread of a direct kernel has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Direct {
    /// Its channels: 1, 2 or 4. They must divide those of a group, or for a depthwise convolution all.
    pub channels: u32,
    /// Its pixels along the width.
    pub pixels: u32,
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gemm(config, form) => write!(f, "{config}{}", form.suffix()),
            Self::Direct(Direct { channels, pixels }) => write!(f, "direct={channels}x{pixels}"),
        }
    }
}

impl FromStr for Config {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some(sizes) = text.strip_prefix("direct=") else {
            let with = |form: Form| Some((text.strip_suffix(form.suffix())?, form));
            let (text, form) = [Form::Swapped, Form::Shifted, Form::Unstaged]
                .into_iter()
                .find_map(with)
                .unwrap_or((text, Form::Plain));
            return Ok(Self::Gemm(text.parse()?, form));
        };
        let direct = |(channels, pixels): (&str, &str)| {
            Some(Self::Direct(Direct { channels: channels.parse().ok()?, pixels: pixels.parse().ok()? }))
        };
        let config = sizes.split_once('x').and_then(direct);
        config.ok_or_else(|| Error::invalid(NAME, format!("`{text}` is not a configuration like `direct=4x14`")))
    }
}
