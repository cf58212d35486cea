//! What a tensor map can say of a layout that is no plain strided box.

use std::rc::Rc;

use super::Slide;
use super::layout::{Layout, Sum};
use crate::Val;

/// A layout as a strided box with more axes, which the device fixes, or as the patches of such a box. The transforms
/// keep it beside their chain for as long as it is true.
#[derive(Clone, Debug)]
pub(crate) struct Outline {
    /// The layout's own axes, or the image's, and then the frozen ones.
    pub(crate) strided: Layout,
    /// The index along each frozen axis.
    pub(crate) frozen: Vec<Val<u32>>,
    pub(crate) patches: Option<Patches>,
    /// The length of the chain that it stands for. A step that is added to that ends it.
    steps: usize,
}

/// The arguments of [`Layout::patches`].
#[derive(Clone, Debug)]
pub(crate) struct Patches {
    pub(crate) slides: Vec<Slide>,
    pub(crate) width: u32,
    pub(crate) is_transposed: bool,
}

impl Layout {
    /// The outline that transforms have kept, if it is still true.
    pub(super) fn kept_outline(&self) -> Option<Outline> {
        self.outline.as_deref().filter(|outline| outline.steps == self.steps.len()).cloned()
    }

    /// Its outline, which for a strided box is itself.
    pub(crate) fn outline(&self) -> Option<Outline> {
        let own = || Outline { strided: self.clone().outlined(None), frozen: Vec::new(), patches: None, steps: 0 };
        self.kept_outline().or_else(|| self.steps.is_empty().then(own))
    }

    pub(super) fn outlined(self, outline: Option<Outline>) -> Self {
        Self { outline: outline.map(|outline| Rc::new(Outline { steps: self.steps.len(), ..outline })), ..self }
    }
}

impl Outline {
    /// The axes that are not frozen.
    pub(crate) fn rank(&self) -> usize {
        self.strided.rank() - self.frozen.len()
    }

    /// After a transform that leaves the frozen axes last, if it is still a box.
    fn after(self, transform: impl FnOnce(Layout) -> Layout) -> Option<Self> {
        let strided = self.patches.is_none().then(|| transform(self.strided))?;
        strided.steps.is_empty().then_some(Self { strided, ..self })
    }

    pub(super) fn freeze(mut self, axis: usize, index: Val<u32>) -> Option<Self> {
        let order = (0..self.strided.rank()).filter(move |&other| other != axis).chain([axis]);
        self.frozen.push(index);
        self.after(|strided| strided.permute(order))
    }

    pub(super) fn affine(self, shape: &[Val<u32>], sums: &[Sum]) -> Option<Self> {
        let (rank, frozen) = (self.rank(), (shape.len()..).map(Sum::axis).take(self.frozen.len()));
        self.after(|strided| {
            let shape = [shape, &strided.shape[rank..]].concat();
            strided.affine(shape, sums.iter().cloned().chain(frozen).collect())
        })
    }

    pub(super) fn merge(self, axes: std::ops::Range<usize>) -> Option<Self> {
        self.after(|strided| strided.merge(axes))
    }

    pub(super) fn permute(mut self, order: &[usize]) -> Option<Self> {
        if let Some(patches) = &mut self.patches {
            patches.is_transposed ^= order[0] == 1;
            return Some(self);
        }
        let order: Vec<_> = order.iter().copied().chain(self.rank()..self.strided.rank()).collect();
        self.after(|strided| strided.permute(order))
    }

    pub(super) fn patches(self, slides: &[Slide], width: u32) -> Option<Self> {
        let patches = Some(Patches { slides: slides.into(), width, is_transposed: false });
        self.patches.is_none().then_some(Self { patches, ..self })
    }
}
