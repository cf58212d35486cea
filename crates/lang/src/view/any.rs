//! Views whose type, rank and access are values. [`View`] is a thin shell over them, so their code
//! is compiled once.

use std::rc::Rc;

use warploom_ir::Type;

use super::{Access, Layout, TmaLayout, View};
use crate::shared_memory::SharedOffset;
use crate::{Element, Val, trace};

/// A [`View`] whose element type, rank and access are known only while tracing. What rustc would
/// refuse of a `View`, such as a store of another type, fails the trace.
#[derive(Clone, Debug)]
#[must_use]
pub struct AnyView {
    /// What errors call it.
    pub(super) name: Rc<str>,
    pub(super) memory: Memory,
    pub(super) layout: Layout,
    pub(super) element: Type,
    pub(super) is_writable: bool,
}

/// Where offset zero of a layout is.
#[derive(Clone, Copy, Debug)]
pub(super) enum Memory {
    /// `constant` if nothing writes it while the kernel runs.
    Global { address: Val<u64>, constant: bool },
    Shared {
        offset: SharedOffset,
        rank: Option<Val<u32>>,
    },
}

/// The type itself, or after failing the trace one that memory can hold.
#[track_caller]
pub(super) fn storable(element: Type) -> Type {
    if trace::check(element != Type::Bool, || {
        "memory cannot hold a `bool`".into()
    }) {
        element
    } else {
        Type::U8
    }
}

impl AnyView {
    /// A view of global memory at a raw address.
    ///
    /// # Safety
    /// As for [`View::from_raw_parts`].
    #[track_caller]
    pub unsafe fn from_raw_parts(
        element: Type,
        address: Val<u64>,
        layout: Layout,
        is_writable: bool,
    ) -> Self {
        let element = storable(element);
        Self {
            name: "the view".into(),
            memory: Memory::Global {
                address,
                constant: false,
            },
            layout,
            element,
            is_writable,
        }
    }

    /// The type of its elements.
    pub fn element(&self) -> Type {
        self.element
    }

    /// Its layout.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[Val<u32>] {
        &self.layout.shape
    }

    /// The same view as a [`View`]. The trace fails if it has another type or rank, or cannot be
    /// written as `A` says.
    #[track_caller]
    pub fn typed<T: Element, const R: usize, A: Access>(self) -> View<T, R, A> {
        View::from_any(self.expect(T::TYPE, A::WRITES).with_rank(R))
    }

    #[track_caller]
    fn expect(self, element: Type, is_writable: bool) -> Self {
        trace::check(self.element == element, || {
            format!(
                "{} has elements of {}, not {element}",
                self.name, self.element
            )
        });
        if is_writable {
            self.check_writable();
        }
        Self {
            element,
            is_writable,
            ..self
        }
    }

    #[track_caller]
    pub(super) fn check_writable(&self) {
        trace::check(self.is_writable, || format!("{} is read-only", self.name));
    }

    /// Itself, or after failing the trace an empty view of the rank that it should have.
    #[track_caller]
    pub(crate) fn with_rank(mut self, rank: usize) -> Self {
        let own = self.layout.rank();
        if !trace::check(own == rank, || {
            format!("a view of {rank} axes is given a layout of {own}")
        }) {
            self.layout = Layout::dense(vec![0; rank]);
        }
        self
    }

    /// [`View::transform`].
    #[track_caller]
    pub fn transform(&self, transforms: impl FnOnce(Layout) -> Layout) -> Self {
        self.with_layout(transforms(self.layout.clone()))
    }

    #[track_caller]
    fn with_layout(&self, layout: Layout) -> Self {
        let is_derived = Rc::ptr_eq(&layout.root, &self.layout.root);
        trace::check(is_derived, || {
            "`transform` must build on the layout that it is given".into()
        });
        Self {
            name: self.name.clone(),
            layout,
            ..*self
        }
    }

    #[track_caller]
    pub(super) fn slice(&self, axis: usize, start: Val<u32>, length: Val<u32>) -> Self {
        let _line = trace::line();
        self.transform(|layout| layout.slice(axis, start, length))
    }

    #[track_caller]
    pub(super) fn t(&self) -> Self {
        let _line = trace::line();
        self.transform(|layout| layout.permute([1, 0]))
    }

    #[track_caller]
    pub(crate) fn row(&self, index: Val<u32>) -> Self {
        let _line = trace::line();
        self.transform(|layout| layout.freeze(0, index))
    }

    pub(super) fn read_only(&self) -> Self {
        Self {
            is_writable: false,
            ..self.clone()
        }
    }

    /// As `slice::align_to`, for consecutive elements in global memory: how many come before the
    /// first multiple of `bytes`, a power of two, and the whole vectors of that size from there on.
    #[track_caller]
    pub fn align_to(&self, bytes: u32) -> (Val<u32>, Self) {
        let _line = trace::line();
        let size = self.element.bytes();
        let is_run =
            matches!(self.layout.strides(), Some([stride]) if stride.constant() == Some(1));
        let is_possible = is_run && bytes.is_power_of_two() && bytes >= size;
        let Some(address) = self.global_box().filter(|_| is_possible) else {
            trace::fail(format!(
                "{} cannot be cut into vectors of {bytes} bytes",
                self.name
            ));
            return (0.into(), self.clone());
        };
        let len = self.layout.shape[0];
        let head = ((0 - address.cast::<u32>()) % bytes / size).min(len);
        let start = address + (head * size).cast::<u64>();
        let middle = Self {
            memory: Memory::Global {
                address: start & !u64::from(bytes - 1),
                constant: self.is_constant(),
            },
            layout: Layout::dense([(len - head).min(len) & !(bytes / size - 1)]),
            ..self.clone()
        };
        (head, middle)
    }

    /// The address of the first element, if it is a strided box in global memory.
    pub(super) fn global_box(&self) -> Option<Val<u64>> {
        let Memory::Global { address, .. } = self.memory else {
            return None;
        };
        self.layout.check_scope();
        let first = address + self.layout.offset * u64::from(self.element.bytes());
        self.layout.strides().map(|_| first)
    }

    /// The base address and the layout for a tensor map, if TMA can copy the view.
    pub(crate) fn tma_source(&self) -> Option<(Val<u64>, TmaLayout)> {
        let Memory::Global { address, .. } = self.memory else {
            return None;
        };
        self.layout.check_scope();
        let tma = self.layout.tma_layout()?;
        Some((
            address + tma.strided.offset * u64::from(self.element.bytes()),
            tma,
        ))
    }
}

impl<T: Element, const R: usize, A: Access> From<View<T, R, A>> for AnyView {
    fn from(view: View<T, R, A>) -> Self {
        view.any
    }
}
