//! Views that a launch supplies, and what a kernel may ask of them.
//!
//! A kernel takes any extents and strides until it asks for more. Each thing that it asks for is checked by the host at
//! each launch, and is then known to the compiler, which drops guards and widens accesses with it.

use super::{Access, Layout, MAX_EXTENT, Memory, View};
use crate::report::{Printable, ensure};
use crate::{Element, IntoVal, Parameter, Val, trace};

/// A tensor is its address, its extents, and its strides in elements.
impl<T: Element, const R: usize, A: Access> Parameter for View<T, R, A> {
    fn declare(name: &str) -> Self {
        let address = round_down(Val::declare(name), size_of::<T>() as u32);
        let shape = (0..R).map(|axis| Val::<u32>::declare(&format!("{name}.shape[{axis}]")).min(MAX_EXTENT));
        let strides = (0..R).map(|axis| Val::<u64>::declare(&format!("{name}.strides[{axis}]")));
        Self::new(
            format!("`{name}`").into(),
            Memory::Global { address, constant: !A::WRITES },
            Layout::strided(shape, strides),
        )
    }
}

/// The same number, where it is known to be a multiple of this power of two, in a form that shows it.
fn round_down(number: Val<u64>, power_of_two: u32) -> Val<u64> {
    number & !(u64::from(power_of_two) - 1)
}

impl<T: Element, const R: usize, A: Access> View<T, R, A> {
    /// Refuses a launch unless `condition` holds, and says whether that can be done.
    fn demand(&self, condition: Val<bool>, message: &str, values: &[&dyn Printable]) -> bool {
        let is_on_host = condition.is_on_host() && values.iter().all(|value| value.printable().is_on_host());
        let is_possible = is_on_host && self.layout.strides().is_some();
        if trace::check(is_possible, || {
            format!("ask this of {} before it is transformed, and in terms of the arguments", self.name)
        }) {
            ensure(condition, &format!("{}: {message}", self.name.replace("{}", "")), values);
        }
        is_possible
    }

    /// Whether the stride of `axis` never matters.
    fn ignores_stride(&self, axis: usize) -> Val<bool> {
        self.shape().iter().fold(self.layout.shape[axis].le(1), |ignores, extent| ignores | extent.eq(0))
    }

    /// Takes only tensors of this shape. An extent that is a constant then costs nothing.
    #[track_caller]
    pub fn with_shape(mut self, shape: impl super::Coordinates<R>) -> Self {
        let _line = trace::line();
        for (axis, wanted) in shape.coordinates().into_iter().enumerate() {
            self = self.with_extent(axis, wanted);
        }
        self
    }

    /// Takes only tensors with this extent along an axis.
    #[track_caller]
    pub fn with_extent(mut self, axis: usize, extent: impl IntoVal<u32>) -> Self {
        let (_line, wanted) = (trace::line(), extent.into_val());
        if trace::check(axis < R, || format!("there is no axis {axis} in {R} axes")) {
            let own = self.layout.shape[axis];
            self.demand(
                own.eq(wanted),
                &format!("axis {axis} has {{}} elements, and must have {{}}"),
                &[&own, &wanted],
            );
            self.layout.shape[axis] = wanted.min(MAX_EXTENT);
        }
        self
    }

    /// Takes only tensors whose last axis is contiguous.
    #[track_caller]
    pub fn with_contiguous_rows(mut self) -> Self {
        const { assert!(R > 0, "a scalar has no rows") };
        let (_line, stride) = (trace::line(), self.layout.strides.last().copied().unwrap_or_default());
        if self.demand(
            stride.eq(1) | self.ignores_stride(R - 1),
            "the last axis has a stride of {}, and must be contiguous",
            &[&stride],
        ) {
            self.layout.strides[R - 1] = 1.into();
        }
        self
    }

    /// Takes only tensors whose elements are consecutive, with the last axis fastest.
    #[track_caller]
    pub fn with_dense_strides(mut self) -> Self {
        let _line = trace::line();
        for (axis, wanted) in Layout::dense(self.shape()).strides.into_iter().enumerate() {
            let own = self.layout.strides.get(axis).copied().unwrap_or_default();
            let message = format!("axis {axis} has a stride of {{}}, and in a dense tensor it is {{}}");
            if self.demand(own.eq(wanted) | self.ignores_stride(axis), &message, &[&own, &wanted]) {
                self.layout.strides[axis] = wanted;
            }
        }
        self
    }

    /// Takes only tensors whose rows are contiguous, and start and end on multiples of `bytes`, a power of two.
    /// Sixteen allows the widest accesses, and TMA.
    #[track_caller]
    pub fn with_aligned_rows(self, bytes: u32) -> Self {
        let _line = trace::line();
        let mut view = self.with_contiguous_rows();
        let is_size = bytes.is_power_of_two() && bytes as usize >= size_of::<T>();
        let (Some((address, _)), true) = (view.global_box(), is_size) else {
            trace::fail(format!("{} cannot be aligned to {bytes} bytes", view.name));
            return view;
        };
        let elements = bytes / size_of::<T>() as u32;
        let (past, length) = (address % u64::from(bytes), view.layout.shape[R - 1]);
        let is_empty = view.shape().iter().fold(Val::from(false), |is_empty, extent| is_empty | extent.eq(0));
        view.demand(past.eq(0) | is_empty, "it starts {} bytes past a multiple of {}", &[&past, &bytes]);
        view.demand(
            (length % elements).eq(0),
            "its rows have {} elements, which is no multiple of {}",
            &[&length, &elements],
        );
        for axis in 0..R - 1 {
            let stride = view.layout.strides[axis];
            let is_aligned = (stride % u64::from(elements)).eq(0) | view.ignores_stride(axis);
            view.demand(
                is_aligned,
                &format!("axis {axis} has a stride of {{}}, which is no multiple of {{}}"),
                &[&stride, &elements],
            );
            view.layout.strides[axis] = round_down(stride, elements);
        }
        view.layout.shape[R - 1] = length & !(elements - 1);
        // The offset moves into the address, so the layouts of the old view no longer suit this one.
        (view.layout.offset, view.layout.root, view.layout.outline) = (0.into(), Default::default(), None);
        if let Memory::Global { address: base, .. } = &mut view.memory {
            *base = round_down(address, bytes);
        }
        view
    }
}
