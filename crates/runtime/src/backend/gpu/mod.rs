//! What the back ends for NVIDIA's and AMD's GPUs share: streams, memory and graphs on the CUDA
//! layer, the host's part of a launch, and faults.

pub(super) mod fault;
pub(super) mod launch;
mod staging;
pub(super) mod stream;

use crate::lang::Target;
use crate::{Result, ensure};

/// As much of a target as a GPU has, which is called `name` and offers `own`.
pub(super) fn fit(name: &str, own: Target, target: Target) -> Result<Target> {
    ensure!(
        own.includes(target),
        "target",
        "{name} is {own}, and cannot run {target}"
    );
    Ok(target.limited_to(own))
}
