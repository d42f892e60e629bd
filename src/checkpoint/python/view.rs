//! Arrays that lie in a file with strides of their own.

use crate::checkpoint::layout::normalized;
use crate::types::{Literal, Result, Shape, Type};

/// The offset and the strides count elements.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct View {
    pub ty: Type,
    pub offset: usize,
    pub strides: Shape,
    pub is_big_endian: bool,
}

impl View {
    /// With the last axis innermost, or else the first.
    pub fn dense(ty: Type, is_row_major: bool, is_big_endian: bool) -> View {
        let inner = |axis: usize| if is_row_major { &ty.shape[axis + 1..] } else { &ty.shape[..axis] };
        let strides = (0..ty.rank()).map(|axis| inner(axis).iter().product()).collect();
        View { ty, offset: 0, strides, is_big_endian }
    }

    fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        self.ty.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// Whether every element lies within a storage of `len` bytes.
    pub fn fits(&self, len: usize) -> bool {
        let reach = |last: usize, (len, stride): (usize, usize)| {
            last.saturating_add((len - 1).saturating_mul(stride))
        };
        self.ty.elements() == 0 || self.axes().fold(self.offset, reach) < len / self.ty.dtype.size()
    }

    /// Copies nothing if `storage` is just this array. The view must fit it.
    pub fn take(&self, storage: Vec<u8>) -> Result<Literal> {
        if storage.len() == self.ty.bytes() && *self == View::dense(self.ty.clone(), true, self.is_big_endian)
        {
            return Ok(self.decoded(Literal::from_bytes(self.ty.clone(), storage)));
        }
        self.copy(&storage)
    }

    /// The view must fit `storage`.
    pub fn copy(&self, storage: &[u8]) -> Result<Literal> {
        let size = self.ty.dtype.size();
        let mut literal = Literal::zeros(self.ty.clone())?;
        let run = self.axes().next_back().filter(|&(_, stride)| stride == 1).map_or(1, |(len, _)| len.max(1));
        for (number, bytes) in literal.bytes_mut().chunks_mut(run * size).enumerate() {
            let step = |(rest, start), (len, stride)| (rest / len, start + rest % len * stride);
            let (_, start) = self.axes().rev().fold((number * run, self.offset), step);
            bytes.copy_from_slice(&storage[start * size..][..run * size]);
        }
        Ok(self.decoded(literal))
    }

    fn decoded(&self, mut literal: Literal) -> Literal {
        if self.is_big_endian {
            literal.bytes_mut().chunks_mut(self.ty.dtype.size()).for_each(<[u8]>::reverse);
        }
        normalized(literal)
    }
}
