//! Arithmetic on shapes of any rank. Tensors are dense and row-major.

use anyhow::{Result, ensure};

/// The elements of a shape, or too many to allocate.
pub fn count(shape: &[usize]) -> usize {
    shape
        .iter()
        .fold(1, |count, &extent| count.saturating_mul(extent))
}

pub fn strides(shape: &[usize]) -> Vec<usize> {
    (1..=shape.len())
        .map(|after| count(&shape[after..]).max(1))
        .collect()
}

/// The coordinates of the element with an index.
pub fn unravel(shape: &[usize], index: usize) -> Vec<usize> {
    shape
        .iter()
        .zip(strides(shape))
        .map(|(extent, stride)| index / stride % extent)
        .collect()
}

/// The index of the element at some coordinates. An axis of one element is repeated.
pub fn ravel(shape: &[usize], at: &[usize]) -> usize {
    shape
        .iter()
        .zip(at)
        .fold(0, |index, (extent, at)| index * extent + at % extent)
}

/// Where the element with a row-major index lies, if the axes have these strides.
pub fn offset(shape: &[usize], strides: &[usize], index: usize) -> usize {
    let step = |(rest, offset), (extent, stride)| (rest / extent, offset + rest % extent * stride);
    let (_, offset): (usize, usize) = shape.iter().zip(strides).rev().fold((index, 0), step);
    offset
}

/// The shape that two broadcast to, by NumPy's rule.
pub fn broadcast(a: &[usize], b: &[usize]) -> Option<Vec<usize>> {
    let rank = a.len().max(b.len());
    let join = |pair| match pair {
        (1, other) | (other, 1) => Some(other),
        (a, b) => (a == b).then_some(a),
    };
    padded(a, rank)
        .into_iter()
        .zip(padded(b, rank))
        .map(join)
        .collect()
}

/// With ones in front, up to a rank.
pub fn padded(shape: &[usize], rank: usize) -> Vec<usize> {
    [&vec![1; rank.saturating_sub(shape.len())], shape].concat()
}

/// With another extent along one axis.
pub fn resized(shape: &[usize], axis: usize, extent: usize) -> Vec<usize> {
    [&shape[..axis], &[extent], &shape[axis + 1..]].concat()
}

/// The axis that a flag names, perhaps from the end.
pub fn axis(flag: &str, axis: isize, shape: &[usize]) -> Result<usize> {
    let rank = shape.len() as isize;
    ensure!(
        (-rank..rank).contains(&axis),
        "{flag}: there is no axis {axis} in a tensor of shape {shape:?}"
    );
    Ok(axis.rem_euclid(rank) as usize)
}

/// See [`Lines::reads`].
pub fn reads_of(line_bytes: usize) -> usize {
    1 + usize::from(line_bytes > 256 << 10)
}

/// A tensor as lines: the elements of one differ only along some axes.
pub struct Lines {
    /// The extents of the other axes.
    pub outer: Vec<usize>,
    outer_strides: Vec<usize>,
    inner: Vec<usize>,
    inner_strides: Vec<usize>,
}

impl Lines {
    pub fn new(shape: &[usize], axes: &[usize]) -> Self {
        let strides = strides(shape);
        let split = |is_inner: bool| {
            let chosen = (0..shape.len()).filter(|axis| axes.contains(axis) == is_inner);
            chosen.map(|axis| (shape[axis], strides[axis])).unzip()
        };
        let (outer, outer_strides) = split(false);
        let (inner, inner_strides) = split(true);
        Self {
            outer,
            outer_strides,
            inner,
            inner_strides,
        }
    }

    pub fn count(&self) -> usize {
        count(&self.outer)
    }

    /// The elements of each.
    pub fn length(&self) -> usize {
        count(&self.inner)
    }

    /// The index in the tensor of an element of a line.
    pub fn index(&self, line: usize, at: usize) -> usize {
        offset(&self.outer, &self.outer_strides, line) + self.offset(at)
    }

    /// How far an element of a line is from the first. Most lines have one axis, and need no division.
    pub fn offset(&self, at: usize) -> usize {
        match self.inner_strides[..] {
            [stride] => at * stride,
            _ => offset(&self.inner, &self.inner_strides, at),
        }
    }

    /// Those of all its elements.
    pub fn indices(&self, line: usize) -> impl Iterator<Item = usize> {
        let first = self.index(line, 0);
        (0..self.length()).map(move |at| first + self.offset(at))
    }

    /// How often an operator reads elements of this size if it must see all of a line before it writes any:
    /// twice where a line, with those that share its sectors, is more than a multiprocessor's registers.
    pub fn reads(&self, element_bytes: usize) -> usize {
        const SECTOR_BYTES: usize = 32;
        let axes = self.inner.iter().zip(&self.inner_strides).rev();
        let extend = |piece, (&extent, &stride)| {
            if stride == piece {
                piece * extent
            } else {
                piece
            }
        };
        let piece_bytes = axes.fold(1, extend) * element_bytes;
        let sharers = (SECTOR_BYTES / piece_bytes.max(1)).min(self.count()).max(1);
        reads_of(self.length().saturating_mul(element_bytes * sharers))
    }

    /// The line that the element with an index is in.
    pub fn containing(&self, index: usize) -> usize {
        let axes = self.outer.iter().zip(&self.outer_strides);
        axes.fold(0, |line, (extent, stride)| {
            line * extent + index / stride % extent
        })
    }
}
