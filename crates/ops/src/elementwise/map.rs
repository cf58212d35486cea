//! A closure over the elements of any number of tensors.

use std::marker::PhantomData;

use warploom_runtime::lang::{Element, Val};
use warploom_runtime::{Device, Result, Stream, ensure};

use super::Permute;
use crate::rows::{Mode, Operand, RowKernel};
use crate::{Activation, Real, Sink, Source, Values};

/// Computes the outputs `O` from the inputs `I`, element by element. The inputs broadcast to the
/// outputs' shape, and any may be a scalar, whose value costs no new kernel.
///
/// ```
/// use warploom_ops::elementwise::Map;
/// use warploom_runtime::Device;
/// use warploom_runtime::lang::Val;
///
/// let device = Device::best()?;
/// let stream = device.stream()?;
/// let scale = Map::new(&device, |(x, factor): (Val<f32>, Val<u8>)| x * factor.cast::<f32>());
/// let (x, factors) = (stream.upload(&[1.0, 2.0, 3.0, 4.0], [2, 2])?, stream.upload(&[10, 100], [2])?);
/// let mut out = stream.alloc([2, 2])?;
/// scale.run(&stream, (&x, &factors), &mut out)?;
/// assert_eq!(stream.download(&out)?, [10.0, 200.0, 30.0, 400.0]);
/// # Ok::<(), warploom_runtime::Error>(())
/// ```
#[derive(Debug)]
pub struct Map<I, O> {
    rows: RowKernel,
    /// Only a cast within one type has this, and uses it in place of the closure.
    permute: Option<Permute>,
    marker: PhantomData<fn(I) -> O>,
}

const NAME: &str = "map";

impl<I: Values, O: Values> Map<I, O> {
    /// Traces a closure from a value, or a tuple of them, to a value or a tuple.
    pub fn new(device: &Device, f: impl Fn(I) -> O + Send + Sync + 'static) -> Self {
        let inputs = I::types().len();
        Self {
            rows: RowKernel::filling(NAME, device, Mode::Pointwise, inputs, move |row| {
                row.each(|item| item.set(inputs, f(item.get(0))))
            }),
            permute: None,
            marker: PhantomData,
        }
    }

    /// Puts a run on a stream. The tensors come as the closure's values do: alone, or in a tuple.
    ///
    /// The first [`InPlace`](crate::InPlace) among the inputs is the first output, the second is
    /// the second, and so on.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        inputs: impl Inputs<'a, I>,
        outputs: impl Outputs<'a, O>,
    ) -> Result<()> {
        let mut slots = Slots::default();
        outputs.collect(&mut slots)?;
        inputs.collect(&mut slots)?;
        if let Some(permute) = &self.permute {
            return permute.run(stream, &slots.inputs[0], &slots.outputs[0]);
        }
        let (shape, count) = (slots.outputs[0].shape.clone(), slots.outputs.len());
        let slots: Vec<_> = slots
            .inputs
            .into_iter()
            .chain(slots.outputs)
            .map(Some)
            .collect();
        self.rows
            .run_elementwise(stream, &shape, slots.len() - count, &slots)
    }
}

impl<T: Element, U: Element> Map<Val<T>, Val<U>> {
    /// Copies, and converts as [`Val::cast`] does. From a permuted or sliced view, it is a
    /// transpose or a strided copy.
    pub fn cast(device: &Device) -> Self {
        Self {
            permute: (T::TYPE == U::TYPE).then(|| Permute::new(NAME, device)),
            ..Self::new(device, Val::cast)
        }
    }
}

impl<T: Real> Map<(Val<T>, Val<T>), Val<T>> {
    /// `activation(gate) · up`, of the inputs `(gate, up)`: SwiGLU, GeGLU or ReGLU.
    pub fn gated(device: &Device, activation: Activation) -> Self {
        Self::new(device, move |(gate, up)| {
            (activation.of(gate.cast::<T::Wide>()) * up.cast::<T::Wide>()).cast()
        })
    }
}

/// The operands so far.
#[doc(hidden)]
#[derive(Default)]
pub struct Slots<'a> {
    inputs: Vec<Operand<'a>>,
    outputs: Vec<Operand<'a>>,
    /// How many of the inputs are in place.
    in_place: usize,
}

/// The tensors for the values `V` of a [`Map`]: a [`Source`], or a tuple of them.
pub trait Inputs<'a, V> {
    #[doc(hidden)]
    fn collect(self, slots: &mut Slots<'a>) -> Result<()>;
}

/// The tensors for the results `V` of a [`Map`]: a [`Sink`], or a tuple of them of one shape.
pub trait Outputs<'a, V> {
    #[doc(hidden)]
    fn collect(self, slots: &mut Slots<'a>) -> Result<()>;
}

impl<'a, T: Element, S: Into<Source<'a, T>>> Inputs<'a, Val<T>> for S {
    fn collect(
        self,
        Slots {
            inputs,
            outputs,
            in_place,
        }: &mut Slots<'a>,
    ) -> Result<()> {
        let (source, count) = (self.into().untyped(), outputs.len());
        *in_place += usize::from(source.is_in_place());
        ensure!(
            *in_place <= count || count == 1,
            NAME,
            "{in_place} inputs cannot be in place in {count} outputs"
        );
        source
            .or(NAME, &outputs[(*in_place).clamp(1, count) - 1])
            .map(|input| inputs.push(input))
    }
}

impl<'a, T: Element, S: Into<Sink<'a, T>>> Outputs<'a, Val<T>> for S {
    fn collect(self, Slots { outputs: slots, .. }: &mut Slots<'a>) -> Result<()> {
        let output = self.into().0;
        let shape = slots.first().unwrap_or(&output).shape.clone();
        output
            .shaped(NAME, "a later output", &shape)
            .map(|output| slots.push(output))
    }
}

macro_rules! tuples {
    () => {};
    ($tensor:ident $value:ident $($rest:ident)*) => {
        tuples!(@impl Inputs, $tensor $value $($rest)*);
        tuples!(@impl Outputs, $tensor $value $($rest)*);
        tuples!($($rest)*);
    };
    (@impl $kind:ident, $($tensor:ident $value:ident)*) => {
        impl<'a, $($value, $tensor: $kind<'a, $value>),*> $kind<'a, ($($value,)*)> for ($($tensor,)*) {
            #[allow(non_snake_case)]
            fn collect(self, slots: &mut Slots<'a>) -> Result<()> {
                let ($($tensor,)*) = self;
                $($tensor.collect(slots)?;)*
                Ok(())
            }
        }
    };
}

tuples!(A VA B VB C VC D VD E VE F VF G VG H VH);
