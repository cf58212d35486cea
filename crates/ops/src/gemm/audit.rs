//! Reading an epilogue's further outputs and totals back, for the tuner.

use std::cell::RefCell;

use warploom_runtime::lang::{Element, InOut, Out, Parameter, Val, device, kernel};
use warploom_runtime::{Arguments, Device, Kernel, Result, Stream};

use super::Input;
use crate::tuning::{Observed, UNWRITTEN};

/// For each output, what gives its elements their type again.
type Types = RefCell<Vec<fn(&[f64]) -> Observed>>;

/// The kernel that collects the outputs, as each of them sees it.
pub struct Audit<'a> {
    /// A row for each output.
    copies: &'a Out<f64, 2>,
    index: Val<u32>,
    types: &'a Types,
}

impl Audit<'_> {
    /// Moves one element of the next output to its copy.
    pub(super) fn take<T: Element, const R: usize>(&self, output: &InOut<T, R>) {
        let mut types = self.types.borrow_mut();
        take(&output.transform(|layout| layout.merge(0..R)), &self.copies.row(types.len() as u32), self.index);
        types.push(|copy| Observed::new(copy.iter().map(|&value| T::nearest(value)).collect()));
    }
}

#[device]
fn take<T: Element>(output: &InOut<T>, copy: &Out<f64>, index: Val<u32>) {
    if index < output.len() {
        copy[index] = output[index].cast();
        output[index] = Val::nearest(UNWRITTEN);
    }
}

#[kernel]
fn gemm_audit<I: Input<O>, O: Element>(inputs: I::Parameter, copies: Out<f64, 2>, #[constant] types: &Types) {
    for index in copies.row(0).owned_indices() {
        I::audit(&inputs, &Audit { copies: &copies, index, types });
    }
}

/// The outputs among an epilogue's arguments.
pub(super) struct FurtherOutputs<'a, P> {
    inputs: Arguments<'a, P>,
    /// None if there are none.
    kernel: Option<Kernel<(P, Out<f64, 2>)>>,
    types: Types,
}

impl<'a, P: Parameter> FurtherOutputs<'a, P> {
    pub(super) fn new<I: Input<O, Parameter = P>, O: Element>(
        device: &Device,
        inputs: Arguments<'a, P>,
    ) -> Result<Self> {
        let types = Types::default();
        let kernel = (I::OUTPUTS > 0).then(|| gemm_audit::compile::<I, O>(device, &types)).transpose()?;
        Ok(Self { inputs, kernel, types })
    }

    /// What each holds. They are left as unwritten.
    pub(super) fn take(&self, stream: &Stream) -> Result<Vec<Observed>> {
        let (Some(kernel), types) = (&self.kernel, self.types.borrow()) else { return Ok(Vec::new()) };
        let longest = self.inputs.tensors().map(|tensor| tensor.shape.iter().product()).fold(1, u64::max) as usize;
        let mut copies = stream.zeros([types.len(), longest])?;
        kernel.launch(stream, self.inputs.clone(), &mut copies)?;
        Ok(types.iter().zip(stream.download(&copies)?.chunks(longest)).map(|(typed, copy)| typed(copy)).collect())
    }
}
