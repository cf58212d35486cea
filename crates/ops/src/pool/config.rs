//! The choices of a pooling's kernel that only its speed depends on.

use std::fmt;
use std::str::FromStr;

use warploom_runtime::{Error, Result, ensure};

use super::NAME;

/// How the output is dealt to threads. It prints as, and parses from, `threads=256,channels=8`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// The threads of a block.
    pub threads: u32,
    /// The neighbouring channels that each makes, as far as the tensors have aligned vectors of so many.
    pub channels: u32,
}

impl Config {
    /// The default for tensors with vectors of so many channels.
    pub(super) fn widest(channels: u32) -> Self {
        Self { threads: 256, channels }
    }

    /// The default, and then the others that are worth timing.
    pub(super) fn candidates(channels: u32) -> Vec<Self> {
        let widths = (0..=channels.ilog2().min(2)).map(|halvings| channels >> halvings);
        widths.flat_map(|channels| [256, 128, 512].map(|threads| Self { threads, channels })).collect()
    }

    pub(super) fn checked(self) -> Result<Self> {
        let is_possible = matches!(self.threads, 1..=1024) && self.channels.is_power_of_two();
        ensure!(is_possible, NAME, "{self}: a block has 1 to 1024 threads, and their channels are a power of two");
        Ok(self)
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "threads={},channels={}", self.threads, self.channels)
    }
}

impl FromStr for Config {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let fields = text.strip_prefix("threads=").and_then(|rest| rest.split_once(",channels="));
        let config = fields.and_then(|(threads, channels)| {
            Some(Self { threads: threads.parse().ok()?, channels: channels.parse().ok()? })
        });
        let form = "`threads=256,channels=8`";
        config.ok_or_else(|| Error::invalid(NAME, format!("`{text}` is not a configuration like {form}")))?.checked()
    }
}
