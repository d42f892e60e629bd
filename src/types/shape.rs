//! Shapes, and the types of values: a dtype with a shape.

use std::fmt;

use smallvec::SmallVec;

use super::DType;

/// The most axes that a tensor may have.
pub const MAX_RANK: usize = 12;

/// Keeps every byte count, and the sums that XLA forms of them, far from overflowing 64 bits.
pub const MAX_ELEMENTS: u64 = 1 << 48;

/// The size of each axis, outermost first.
pub type Shape = SmallVec<[usize; 4]>;

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Type {
    pub dtype: DType,
    pub shape: Shape,
}

/// The derived one would clone the sizes one by one.
impl Clone for Type {
    #[inline]
    fn clone(&self) -> Type {
        Type::new(self.dtype, &self.shape)
    }
}

impl Type {
    #[inline]
    pub fn new(dtype: DType, shape: &[usize]) -> Type {
        Type { dtype, shape: Shape::from_slice(shape) }
    }

    pub fn scalar(dtype: DType) -> Type {
        Type::new(dtype, &[])
    }

    /// That of `count` such arrays along a new first axis.
    pub fn stacked(&self, count: usize) -> Type {
        Type::new(self.dtype, &[&[count], &self.shape[..]].concat())
    }

    /// That of one entry of the first axis.
    pub fn row(&self) -> Type {
        Type::new(self.dtype, &self.shape[1..])
    }

    /// Stands for a tuple, which stores nothing itself.
    pub fn tuple() -> Type {
        Type::new(DType::Bool, &[0])
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.elements() * self.dtype.size()
    }

    pub fn with_dtype(&self, dtype: DType) -> Type {
        Type::new(dtype, &self.shape)
    }

    /// This type with `axis` resized.
    pub fn with_size(&self, axis: usize, size: usize) -> Type {
        let mut resized = self.clone();
        resized.shape[axis] = size;
        resized
    }

    /// Enforces the limits on rank and size. Empty axes count as 1, since strides ignore them.
    pub fn check_limits(&self) -> Result<(), String> {
        if self.rank() > MAX_RANK {
            return Err(format!("rank {} is past the limit of {MAX_RANK}", self.rank()));
        }
        let span = self.shape.iter().fold(1u64, |span, &size| span.saturating_mul(size.max(1) as u64));
        if span > MAX_ELEMENTS {
            return Err(format!("shape {:?} overflows the limit of 2^48 elements", self.shape));
        }
        Ok(())
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

/// Every offset of a grid, in row-major order. Each axis is a size and a stride.
pub fn strided_offsets(first: usize, axes: impl Iterator<Item = (usize, usize)>) -> Vec<usize> {
    axes.fold(vec![first], |starts, (size, stride)| {
        starts.iter().flat_map(|start| (0..size).map(move |index| start + index * stride)).collect()
    })
}

/// The index along each axis of the element at this row-major offset.
pub fn position_at(shape: &[usize], mut offset: usize) -> Vec<usize> {
    let mut position = vec![0; shape.len()];
    for (index, size) in position.iter_mut().zip(shape).rev() {
        *index = offset % size;
        offset /= size;
    }
    position
}
