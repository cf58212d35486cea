//! The kernels that a plan has compiled.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use warploom_runtime::lang::{Error, Program, Target};
use warploom_runtime::{Device, Kernel, Result};

use super::Config;
use super::batch::Form;

/// A kernel's parameters, its name within the plan, and its constants.
type Key = (TypeId, &'static str, Option<Config>, Form);

#[derive(Debug)]
pub(super) struct Compiled {
    pub(super) device: Device,
    kernels: Mutex<HashMap<Key, Box<dyn Any + Send>>>,
}

impl Compiled {
    pub(super) fn new(device: &Device) -> Self {
        Self { device: device.clone(), kernels: Mutex::default() }
    }

    /// The kernel of this name and these constants, which is traced only the first time.
    pub(super) fn get<P: 'static>(
        &self,
        name: &'static str,
        config: Option<Config>,
        form: Form,
        trace: impl FnOnce(Target) -> Result<Program<P>, Error>,
    ) -> Result<Kernel<P>> {
        let (key, kernels) =
            ((TypeId::of::<P>(), name, config, form), || self.kernels.lock().unwrap_or_else(PoisonError::into_inner));
        if let Some(kernel) = kernels().get(&key).and_then(|kernel| kernel.downcast_ref::<Kernel<P>>()) {
            return Ok(kernel.clone());
        }
        let kernel = self.device.compile(trace(self.device.target())?)?;
        kernels().insert(key, Box::new(kernel.clone()));
        Ok(kernel)
    }
}
