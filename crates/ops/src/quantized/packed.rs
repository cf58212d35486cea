//! A format of packed weights, and weights in it.

use std::fmt;
use std::sync::Arc;

use warploom_runtime::lang::Target;
use warploom_runtime::{Device, Result, Stream, Tensor, TensorView, ensure};

use super::pack::Source;
use super::{Activations, Encoding, NAME, PANEL_ROWS, Panels, Scheme, pack};

/// The most rows or columns of a matrix, and the most bytes of one of its tensors.
const MAX_SIDE: usize = 1 << 24;
const MAX_BYTES: usize = (1 << 31) - (1 << 24);

/// Matrices of N by K in one [`Scheme`], as the kernels read them.
#[derive(Clone)]
pub struct Packed(Arc<Description>, Option<Activations>);

struct Description {
    scheme: Arc<dyn Scheme>,
    name: String,
    shape: [usize; 2],
    tensors: Vec<(&'static str, usize)>,
}

/// One or more matrices, [packed](Packed::pack) on a device. They serve only that device, so they are
/// not for saving.
pub struct PackedWeights {
    format: Packed,
    panels: Panels,
    /// `[matrices, panels, bytes]`.
    bytes: Tensor<u8, 3>,
    /// With act-order, which of the original's columns each is. Else it is empty.
    order: Tensor<u32>,
}

impl Packed {
    /// For a linear layer of `n` outputs and `k` inputs, a multiple of 16.
    pub fn new(scheme: impl Scheme, n: usize, k: usize) -> Result<Self> {
        Self::from_box(Box::new(scheme), n, k)
    }

    /// The same for a scheme that is chosen at run time.
    pub fn from_box(scheme: Box<dyn Scheme>, n: usize, k: usize) -> Result<Self> {
        Self::from_arc(scheme.into(), n, k)
    }

    fn from_arc(scheme: Arc<dyn Scheme>, n: usize, k: usize) -> Result<Self> {
        let name = scheme.name();
        scheme.encoding().check(&name)?;
        ensure!(
            [n, k].iter().all(|side| (1..=MAX_SIDE).contains(side)) && k.is_multiple_of(16),
            NAME,
            "N is {n} and K is {k}: each must be 1 to {MAX_SIDE}, and K a multiple of 16"
        );
        let tensors = scheme.tensors([n, k])?;
        for (tensor, bytes) in &tensors {
            ensure!(
                *bytes <= MAX_BYTES,
                NAME,
                "the `{tensor}` of {n} by {k} in {name} has {bytes} bytes, and the limit is {MAX_BYTES}"
            );
        }
        Ok(Self(
            Arc::new(Description {
                scheme,
                name,
                shape: [n, k],
                tensors,
            }),
            None,
        ))
    }

    /// The same for layers that quantise their activations first. [Weights](Self::pack) of either serve
    /// both, so a model can quantise a prompt's many tokens and leave a single one as it is.
    ///
    /// K is a multiple of 32. For 8 bits, a group of weights is 32 or more and has no offset.
    pub fn with_activations(&self, activations: Activations) -> Result<Self> {
        activations.check(self)?;
        Ok(Self(self.0.clone(), Some(activations)))
    }

    /// What its layers quantise their activations to, if they do.
    pub fn activations(&self) -> Option<Activations> {
        self.1
    }

    /// Its scheme's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Its N and K.
    pub fn shape(&self) -> [usize; 2] {
        self.0.shape
    }

    /// The name and the bytes of each tensor that stores one matrix.
    pub fn tensors(&self) -> &[(&'static str, usize)] {
        &self.0.tensors
    }

    /// Packs a matrix from the bytes of its [tensors](Self::tensors), which can then be dropped. Tensors
    /// that each have those of several matrices in turn, such as a layer's experts, give as many.
    ///
    /// With act-order this waits for the stream, and takes one matrix.
    pub fn pack<'a, B: Into<TensorView<'a, u8>>>(
        &self,
        device: &Device,
        stream: &Stream,
        tensors: impl IntoIterator<Item = B>,
    ) -> Result<PackedWeights> {
        self.pack_from(device, stream, Source::InOrder(&views(tensors)))
    }

    /// [`Self::pack`] for a gated layer whose files have a row of the gate and a row of the up
    /// projection in turn, as gpt-oss's do. The gate's rows become the first half.
    pub fn pack_interleaved<'a, B: Into<TensorView<'a, u8>>>(
        &self,
        device: &Device,
        stream: &Stream,
        tensors: impl IntoIterator<Item = B>,
    ) -> Result<PackedWeights> {
        self.pack_from(device, stream, Source::Interleaved(&views(tensors)))
    }

    /// [`Self::pack`] for a gated layer whose files have the gate and the up projection apart, each as
    /// the tensors of matrices of N / 2 by K. The gate's rows become the first half.
    pub fn pack_gated<'a, B: Into<TensorView<'a, u8>>>(
        &self,
        device: &Device,
        stream: &Stream,
        gate: impl IntoIterator<Item = B>,
        up: impl IntoIterator<Item = B>,
    ) -> Result<PackedWeights> {
        self.pack_from(device, stream, Source::Halves([&views(gate), &views(up)]))
    }

    fn pack_from(&self, device: &Device, stream: &Stream, source: Source) -> Result<PackedWeights> {
        let (bytes, order) = pack::run(self, device, stream, source)?;
        Ok(PackedWeights {
            format: self.clone(),
            panels: self.panels(device.target()),
            bytes,
            order,
        })
    }

    /// The format of half its rows.
    pub(super) fn half(&self) -> Result<Self> {
        let [n, k] = self.shape();
        Self::from_arc(self.0.scheme.clone(), n / 2, k)
    }

    /// So many matrices with no memory, which only a [`DryRun`](crate::DryRun) or
    /// [`warm`](crate::warm) may be given.
    pub fn placeholder(&self, device: &Device, matrices: usize) -> Result<PackedWeights> {
        let [panels, bytes] = self.packed_shape(device.target());
        let columns = self.shape()[1] * usize::from(self.encoding().has_group_indices);
        Ok(PackedWeights {
            format: self.clone(),
            panels: self.panels(device.target()),
            bytes: Tensor::placeholder([matrices, panels, bytes])?,
            order: Tensor::placeholder([columns])?,
        })
    }

    pub(crate) fn scheme(&self) -> &dyn Scheme {
        &*self.0.scheme
    }

    pub(crate) fn encoding(&self) -> Encoding {
        self.0.scheme.encoding()
    }

    pub(crate) fn panels(&self, target: Target) -> Panels {
        Panels::new(self.encoding(), self.shape()[1] as u32, target)
    }

    /// The panels of a matrix, and the bytes of each.
    pub(crate) fn packed_shape(&self, target: Target) -> [usize; 2] {
        let panels = self.shape()[0].div_ceil(PANEL_ROWS as usize);
        [panels, self.panels(target).bytes() as usize]
    }
}

fn views<'a>(
    tensors: impl IntoIterator<Item = impl Into<TensorView<'a, u8>>>,
) -> Vec<TensorView<'a, u8>> {
    tensors.into_iter().map(Into::into).collect()
}

impl PackedWeights {
    /// Their format.
    pub fn format(&self) -> &Packed {
        &self.format
    }

    /// How many matrices they are.
    pub fn matrices(&self) -> usize {
        self.bytes.shape()[0]
    }

    /// The bytes that they take on the device.
    pub fn byte_len(&self) -> usize {
        self.bytes.len() + 4 * self.order.len()
    }

    pub(crate) fn bytes(&self) -> TensorView<'_, u8, 3> {
        self.bytes.view()
    }

    pub(crate) fn order(&self) -> TensorView<'_, u32> {
        self.order.view()
    }

    /// Refuses them for kernels of another format, or of another target's fragments.
    pub(crate) fn check(
        &self,
        operator: &'static str,
        format: &Packed,
        target: Target,
    ) -> Result<()> {
        let own = &self.format;
        ensure!(
            Arc::ptr_eq(&own.0, &format.0)
                || (own.name(), own.shape()) == (format.name(), format.shape()),
            operator,
            "the weights are {own}, and the plan is for {format}"
        );
        ensure!(
            self.panels == format.panels(target),
            operator,
            "the weights were not packed for {target}"
        );
        Ok(())
    }
}

impl fmt::Display for Packed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [n, k] = self.shape();
        write!(f, "{n} by {k} in {}", self.name())
    }
}

impl fmt::Debug for Packed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Packed({self})")
    }
}

impl fmt::Debug for PackedWeights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PackedWeights({} of {})", self.matrices(), self.format)
    }
}
