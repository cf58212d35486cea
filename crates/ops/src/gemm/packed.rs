//! Packed weights as a GEMM's format.

use warploom_runtime::lang::{Half, In, Order, Target};
use warploom_runtime::{Arguments, Result, ensure};

use super::compose::{Arithmetic, packed};
use super::format::{K_MAJOR, Parts};
use super::{Format, Matrices, NAME, Weights};
use crate::quantized::{Activations, PANEL_ROWS, Packed, PackedWeights};

impl<T: Half> Format<T> for Packed {
    type B = u8;
    /// With act-order, the order of the columns.
    type Scales = In<u32>;

    fn name(&self) -> String {
        let quantized = self.activations().map(|it| format!("-as-{it}"));
        format!(
            "{}{}-{}",
            T::TYPE,
            quantized.unwrap_or_default(),
            Packed::name(self)
        )
    }

    fn arithmetic(&self, _: [Order; 2]) -> Arithmetic {
        Arithmetic {
            factor: self
                .activations()
                .and_then(Activations::factor)
                .unwrap_or(T::TYPE),
            activations: self.activations(),
            is_plain: false,
            b_bits: self.encoding().codes.bits(),
            packed: Some((self.encoding(), self.shape()[1] as u32)),
            ..Arithmetic::of::<T>(K_MAJOR)
        }
    }

    fn b_shape(&self, _: usize, _: usize, target: Target) -> [usize; 2] {
        self.packed_shape(target)
    }

    fn check(&self, n: usize, _: usize, gates: u32) -> Result<()> {
        let unit = (gates * PANEL_ROWS) as usize;
        ensure!(
            gates == 1 || n.is_multiple_of(unit),
            NAME,
            "with a gate, the N of packed weights must be a multiple of {unit}, and it is {n}"
        );
        Ok(())
    }

    fn multiply(&self, parts: Parts<T, u8>, _: In<u32>) {
        let destination = parts.destination.transposed(true);
        // SAFETY: `Parts` are made before any access to global memory.
        unsafe {
            packed::run(
                self,
                &parts.loader,
                &parts.tiles,
                &destination,
                parts.config,
            )
        };
    }
}

impl<'a, T: Half> Weights<'a, T, Packed> for &'a PackedWeights {
    fn matrices(&self) -> Matrices<'a, u8> {
        self.bytes().into()
    }

    fn check(&self, format: &Packed, target: Target) -> Result<()> {
        PackedWeights::check(self, NAME, format, target)
    }

    fn scales(self, _: &Packed, _: usize, _: [usize; 3]) -> Result<Arguments<'a, In<u32>>> {
        Ok(Arguments::new(self.order()))
    }
}
