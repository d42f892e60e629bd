//! How both operands of a product are put in the 32-bit words that a tile multiplies.

use super::encoded::{Rows, decode};
use super::matrix::{Address, Matrix};
use super::tile::multiply;
use super::vector::Available;
use crate::target::kernel::Encoding;

pub trait Packing: Copy + Sync {
    /// How many words hold so many numbers. It is never more.
    fn words(self, depth: usize) -> usize;
    /// In place, down the columns of a matrix with these sizes.
    unsafe fn pack_activations(self, _sizes: [usize; 2], _x: Matrix) {}
    /// Along the rows, as for [`decode`]. Gives `to`, or the weights themselves if they are such words already.
    unsafe fn pack_weights(self, sizes: [usize; 2], from: Rows, to: Matrix) -> Matrix;
    /// As for [`multiply`], with a depth in words.
    unsafe fn multiply(self, sizes: [usize; 3], matrices: [Matrix; 3], adds: bool);
}

/// A word is an `f32`.
#[derive(Clone, Copy)]
pub struct Widened(pub Available);

impl Packing for Widened {
    fn words(self, depth: usize) -> usize {
        depth
    }

    unsafe fn pack_weights(self, sizes: [usize; 2], from: Rows, to: Matrix) -> Matrix {
        if from.encoding == Encoding::F32 {
            return Matrix { start: Address(from.start.cast_mut().cast()), strides: [from.stride, 1] };
        }
        decode(self.0, sizes, from, to);
        to
    }

    unsafe fn multiply(self, sizes: [usize; 3], matrices: [Matrix; 3], adds: bool) {
        multiply(self.0, sizes, matrices, adds);
    }
}
