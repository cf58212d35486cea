//! The CPU simulator. It does each piece of work before the call that queues it returns.

mod graph;
mod image;
mod kernel;
mod memory;
mod staging;
mod stream;

use std::sync::Arc;

use crate::lang::{Target, ir};
use crate::sim::Simulator;
use crate::{Device, Result, backend};

/// The simulator tells operators that it has an H100's cache, so that they choose as they would
/// there.
const L2_BYTES: usize = 50 << 20;

impl Device {
    /// The simulator, as an H100, at its fastest.
    pub fn simulator() -> Self {
        Self::new(Target::SM_90A, Arc::new(Simulator::default()))
    }

    /// The simulator, as an H100, looking for races, missing waits and uninitialised reads. Tests
    /// should use this one.
    pub fn checked_simulator() -> Self {
        Self::new(Target::SM_90A, Arc::new(Simulator::checked()))
    }
}

impl backend::Device for Simulator {
    fn name(&self) -> &str {
        if self.has_checks() {
            "CPU simulator with checks"
        } else {
            "CPU simulator"
        }
    }

    fn is_gpu(&self) -> bool {
        false
    }

    fn sm_count(&self) -> u32 {
        Self::SM_COUNT
    }

    fn l2_bytes(&self) -> usize {
        L2_BYTES
    }

    fn fit(&self, target: Target) -> Result<Target> {
        Ok(target)
    }

    fn stream(&self) -> Result<Arc<dyn backend::Stream>> {
        Ok(Arc::new(stream::Stream::new(self.has_checks())))
    }

    fn compile(&self, kernel: Arc<ir::Kernel>) -> Result<Arc<dyn backend::Kernel>> {
        Ok(Arc::new(kernel::Kernel::new(self.clone(), kernel)))
    }
}
