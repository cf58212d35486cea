//! The choices that make one convolution kernel.

use std::fmt;
use std::str::FromStr;

use warploom_runtime::{Error, Result};

use super::NAME;
use crate::gemm;

/// How a convolution is computed. Any one is right, or is refused with the reason.
///
/// It prints as, and parses from, a [GEMM's configuration](gemm::Config), perhaps followed by `,swapped`, or
/// `direct=4x14`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Config {
    /// By the GEMM, over a view of the patches.
    Gemm(gemm::Config),
    /// The same with the channels as the rows and the pixels as the columns, which a warpgroup can have more of.
    Swapped(gemm::Config),
    /// By multiply-adds in each thread.
    Direct(Direct),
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
            Self::Gemm(config) => config.fmt(f),
            Self::Swapped(config) => write!(f, "{config},swapped"),
            Self::Direct(Direct { channels, pixels }) => write!(f, "direct={channels}x{pixels}"),
        }
    }
}

impl FromStr for Config {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some(text) = text.strip_suffix(",swapped") {
            return text.parse().map(Self::Swapped);
        }
        let Some(sizes) = text.strip_prefix("direct=") else { return text.parse().map(Self::Gemm) };
        let direct = |(channels, pixels): (&str, &str)| {
            Some(Self::Direct(Direct { channels: channels.parse().ok()?, pixels: pixels.parse().ok()? }))
        };
        let config = sizes.split_once('x').and_then(direct);
        config.ok_or_else(|| Error::invalid(NAME, format!("`{text}` is not a configuration like `direct=4x14`")))
    }
}
