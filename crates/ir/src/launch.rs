//! The host's part of a kernel, run at each launch.

use crate::{Constant, Error, HostProgram, Kernel, TensorMap, Value};

/// CUDA's limit on the blocks along each axis.
const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];

/// A kernel whose arguments it has accepted, with all that follows from them.
#[derive(Clone, Debug)]
pub struct Launch<'a> {
    kernel: &'a Kernel,
    uniforms: Vec<u64>,
}

impl Kernel {
    /// Computes the uniforms of a verified kernel from the bits of its arguments, and checks its requirements.
    pub fn prepare(&self, arguments: &[u64], resident_blocks: u32) -> Result<Launch<'_>, Error> {
        self.prepare_by(&HostProgram::new(self), arguments, resident_blocks)
    }

    /// The same for a kernel that is launched often, given its own program.
    pub fn prepare_by(
        &self,
        program: &HostProgram,
        arguments: &[u64],
        resident_blocks: u32,
    ) -> Result<Launch<'_>, Error> {
        if arguments.len() != self.arguments.len() {
            let message = format!("it takes {} scalar arguments, not {}", self.arguments.len(), arguments.len());
            return Err(self.error(self.location, message));
        }
        let launch = Launch { kernel: self, uniforms: program.run(self, arguments, resident_blocks) };
        if let Some(unmet) = self.requirements.iter().find(|requirement| launch.bits(requirement.condition) == 0) {
            let values = unmet.values.iter().map(|&value| launch.constant(value).to_string()).chain([String::new()]);
            let message: String =
                unmet.pieces.iter().zip(values).map(|(piece, value)| format!("{piece}{value}")).collect();
            return Err(self.error(unmet.location, message));
        }
        let (grid, cluster) = (launch.grid(), self.config.cluster);
        let refusal = if launch.is_empty() {
            None
        } else if grid.iter().zip(MAX_GRID).any(|(&blocks, limit)| blocks > limit) {
            Some(format!("is past the limit of {MAX_GRID:?}"))
        } else if !grid[0].is_multiple_of(cluster) {
            Some(format!("cannot be split into clusters of {cluster}"))
        } else if self.config.cooperative && grid.map(u64::from).iter().product::<u64>() > resident_blocks.into() {
            Some(format!(
                "is more than the {resident_blocks} that the device holds at once, as a cooperative kernel needs"
            ))
        } else {
            None
        };
        refusal.map_or(Ok(launch), |why| Err(self.error(self.location, format!("a grid of {grid:?} blocks {why}"))))
    }
}

impl<'a> Launch<'a> {
    /// The kernel.
    pub fn kernel(&self) -> &'a Kernel {
        self.kernel
    }

    /// The bits of a value known on the host, extended with zeros.
    ///
    /// # Panics
    /// If the value is a local.
    #[inline]
    pub fn bits(&self, value: Value) -> u64 {
        match value {
            Value::Constant(constant) => constant.bits(),
            Value::Uniform(uniform) => self.uniforms[uniform.index()],
            Value::Local(_) => panic!("the host does not know a thread's value"),
        }
    }

    #[inline]
    fn constant(&self, value: Value) -> Constant {
        Constant::new(value.ty(), self.bits(value))
    }

    /// The blocks along each axis.
    pub fn grid(&self) -> [u32; 3] {
        self.kernel.grid.map(|blocks| self.bits(blocks) as u32)
    }

    /// Whether there is no block to run.
    pub fn is_empty(&self) -> bool {
        self.grid().contains(&0)
    }

    /// The tensor maps.
    pub fn tensor_maps(&self) -> impl Iterator<Item = TensorMap<u64>> {
        self.kernel.tensor_maps.iter().map(|map| map.map(|value| self.bits(value)))
    }
}
