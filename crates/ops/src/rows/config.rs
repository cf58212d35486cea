//! The choices of a row kernel that only its speed depends on.

use std::fmt;
use std::str::FromStr;

use warploom_runtime::{Error, Result};

/// How threads share the lines of a softmax, a norm, a reduction or an elementwise operator.
///
/// It prints as, and parses from, `threads=256,chunks=8,cluster=2,blocks=3`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowConfig {
    /// The threads that share a line in each block.
    pub threads: u32,
    /// The vectors that each has at once. A line that they do not cover is read again for each pass.
    pub chunks: u32,
    /// The blocks that share a line.
    pub cluster: u32,
    /// The blocks that must fit on a multiprocessor. `ptxas` spends the registers that this leaves on loads in flight.
    pub blocks: u32,
}

impl fmt::Display for RowConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { threads, chunks, cluster, blocks } = self;
        write!(f, "threads={threads},chunks={chunks},cluster={cluster},blocks={blocks}")
    }
}

impl FromStr for RowConfig {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let numbers: Option<Vec<u32>> = text.split(',').map(|field| field.split_once('=')?.1.parse().ok()).collect();
        let config = numbers.and_then(|numbers| <[u32; 4]>::try_from(numbers).ok());
        let config = config.map(|[threads, chunks, cluster, blocks]| Self { threads, chunks, cluster, blocks });
        let form = "`threads=256,chunks=8,cluster=2,blocks=3`";
        config
            .filter(|config| config.to_string() == text)
            .ok_or_else(|| Error::invalid("rows", format!("`{text}` is not a configuration like {form}")))
    }
}
