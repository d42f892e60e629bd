//! What a user's kernel is given.

use bytemuck::Pod;

use crate::types::{DType, Element, Type};

/// The type of an operand or of a result.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ArrayType {
    /// That of its elements.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Vec<usize>,
}

impl ArrayType {
    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    pub(crate) fn of(ty: &Type) -> ArrayType {
        ArrayType { dtype: ty.dtype, shape: ty.shape.to_vec() }
    }
}

/// An operand on the CPU, in row-major order.
pub struct Input<'a> {
    pub(crate) dtype: DType,
    pub(crate) shape: &'a [usize],
    pub(crate) bytes: &'a [u8],
}

/// A result on the CPU, in row-major order. It starts as zeros.
pub struct Output<'a> {
    pub(crate) dtype: DType,
    pub(crate) shape: &'a [usize],
    pub(crate) bytes: &'a mut [u8],
}

#[track_caller]
fn require_dtype<T: Element>(dtype: DType) {
    let stored = if dtype == DType::Bool { DType::U8 } else { dtype };
    assert!(T::DTYPE == stored, "the array is {dtype}, not {}", T::DTYPE);
}

impl<'a> Input<'a> {
    /// That of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &'a [usize] {
        self.shape
    }

    /// Its elements. A `bool` is a `u8` of 0 or 1.
    ///
    /// # Panics
    /// If they are of another type.
    #[track_caller]
    pub fn as_slice<T: Element + Pod>(&self) -> &'a [T] {
        require_dtype::<T>(self.dtype);
        // An empty array may lie anywhere.
        if self.bytes.is_empty() { &[] } else { bytemuck::cast_slice(self.bytes) }
    }
}

impl Output<'_> {
    /// That of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.shape
    }

    /// As [`Input::as_slice`], to write to.
    #[track_caller]
    pub fn as_mut_slice<T: Element + Pod>(&mut self) -> &mut [T] {
        require_dtype::<T>(self.dtype);
        if self.bytes.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(self.bytes) }
    }
}

/// A kernel for an NVIDIA GPU, and how to launch it. Its parameters are a pointer to each operand and then to each result, all in
/// row-major order. It must write all of each result.
#[derive(Clone, Debug)]
pub struct Ptx {
    /// The module. It is made for one set of shapes, so it can have their sizes in it.
    pub source: String,
    /// The name of its `.entry`.
    pub entry: String,
    /// How many blocks there are along each axis.
    pub grid: [u32; 3],
    /// How many threads each block has along each axis.
    pub block: [u32; 3],
    /// The dynamic shared memory of each block.
    pub shared_bytes: usize,
}
