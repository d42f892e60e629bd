//! Tensors from host data, and filled ones.

use std::borrow::Borrow;

use super::arguments::sizes;
use super::{Int, Ints, Operand, Tensor, lit, require};
use crate::ir::Op;
use crate::trace;
use crate::types::{DType, Element, Literal, Number, Shape, Type};

/// Host data with a shape: an [`Element`], or arrays, slices and `Vec`s of them, nested to any depth.
pub trait TensorData: sealed::Nested {}
impl<T: sealed::Nested + ?Sized> TensorData for T {}

mod sealed {
    pub trait Nested {
        type Element: crate::types::Element;

        /// Appends the shape, going by the first item at each depth.
        fn shape(this: Option<&Self>, shape: &mut super::Shape);

        /// Appends the elements, and returns whether they had `shape`.
        fn flatten(&self, shape: &[usize], elements: &mut Vec<Self::Element>) -> bool;
    }
}

macro_rules! elements {
    ($($element:ty),*) => {$(
        impl sealed::Nested for $element {
            type Element = $element;

            fn shape(_: Option<&Self>, _: &mut Shape) {}

            fn flatten(&self, _: &[usize], elements: &mut Vec<$element>) -> bool {
                elements.push(*self);
                true
            }
        }
    )*};
}
elements!(bool, u8, i8, i16, i32, u32, i64, u64, half::f16, half::bf16, f32, f64);

macro_rules! sequences {
    ($([$($generics:tt)*] $sequence:ty, $len_if_absent:expr;)*) => {$(
        impl<T: TensorData, $($generics)*> sealed::Nested for $sequence {
            type Element = T::Element;

            fn shape(this: Option<&Self>, shape: &mut Shape) {
                shape.push(this.map_or($len_if_absent, |items| items.len()));
                T::shape(this.and_then(|items| items.first()), shape);
            }

            fn flatten(&self, shape: &[usize], elements: &mut Vec<T::Element>) -> bool {
                self.len() == shape[0] && self.iter().all(|item| item.flatten(&shape[1..], elements))
            }
        }
    )*};
}
sequences! {
    [const N: usize] [T; N], N;
    [] [T], 0;
    [] Vec<T>, 0;
}

impl<T: TensorData + ?Sized> sealed::Nested for &T {
    type Element = T::Element;

    fn shape(this: Option<&Self>, shape: &mut Shape) {
        T::shape(this.copied(), shape);
    }

    fn flatten(&self, shape: &[usize], elements: &mut Vec<T::Element>) -> bool {
        (*self).flatten(shape, elements)
    }
}

/// Constructors. All but `arange`, `linspace` and `eye` make data, which a step takes as an input. So state that starts as
/// `zeros` gives the same program in the first step as in the later ones.
impl Tensor {
    /// A tensor with the shape and dtype of `data`. Rust reads a bare `1.0` as `f64`, so write `1.0f32`.
    ///
    /// ```
    /// # use markstep::Tensor;
    /// assert_eq!(Tensor::new([[1.0f32, 2.0, 3.0], [4.0, 5.0, 6.0]]).shape(), [2, 3]);
    /// ```
    #[track_caller]
    pub fn new<D: TensorData>(data: D) -> Tensor {
        let (mut shape, mut elements) = (Shape::new(), Vec::new());
        D::shape(Some(&data), &mut shape);
        assert!(
            data.flatten(&shape, &mut elements),
            "Tensor::new: the rows differ in length; the first give {shape:?}"
        );
        Tensor::from_slice(&elements, &shape[..])
    }

    /// A tensor of `shape` whose elements, in row-major order, are `elements`.
    #[track_caller]
    pub fn from_slice<T: Element>(elements: &[T], shape: impl Ints) -> Tensor {
        let shape = sizes("from_slice", &shape.list());
        let needed = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
        assert!(needed == elements.len(), "from_slice: {} elements do not fill {shape:?}", elements.len());
        if let Err(rule) = Type::new(T::DTYPE, &shape).check_limits() {
            panic!("from_slice: {rule}");
        }
        Tensor::from_literal(Literal::from_slice(elements, &shape))
    }

    /// Every element is `value`, whose type gives the dtype.
    #[track_caller]
    pub fn full<T: Element>(shape: impl Ints, value: T) -> Tensor {
        let bits = Literal::from_slice(&[value], &[]).bits().sum();
        Tensor::repeating(bits, Type { dtype: T::DTYPE, shape: sizes("full", &shape.list()) })
    }

    /// `f32` zeros.
    #[track_caller]
    pub fn zeros(shape: impl Ints) -> Tensor {
        Tensor::full(shape, 0f32)
    }

    /// `f32` ones.
    #[track_caller]
    pub fn ones(shape: impl Ints) -> Tensor {
        Tensor::full(shape, 1f32)
    }

    /// Zeros of this tensor's dtype.
    #[track_caller]
    pub fn new_zeros(&self, shape: impl Ints) -> Tensor {
        Tensor::repeating(0, Type { dtype: self.dtype(), shape: sizes("new_zeros", &shape.list()) })
    }

    /// Zeros of this tensor's shape and dtype.
    #[track_caller]
    pub fn zeros_like(&self) -> Tensor {
        self.new_zeros(self.shape())
    }

    /// Ones of this tensor's shape and dtype.
    #[track_caller]
    pub fn ones_like(&self) -> Tensor {
        Tensor::repeating(self.dtype().encode(Number::Int(1)), self.ty().clone())
    }

    /// This tensor's shape and dtype, with `value` in every element.
    #[track_caller]
    pub fn full_like(&self, value: impl Operand) -> Tensor {
        self.zeros_like().masked_fill(&Tensor::constant(1.0, Type::scalar(DType::Bool)), value)
    }

    /// The `i64`s from 0 up to `len`. Add and multiply for other starts and steps.
    #[track_caller]
    pub fn arange(len: impl Int) -> Tensor {
        Tensor::iota(0, &sizes("arange", &[len.get()]))
    }

    /// `count` evenly spaced `f32`s, of which the first is `start` and the last is `end`.
    #[track_caller]
    pub fn linspace(start: f64, end: f64, count: usize) -> Tensor {
        let last = count.saturating_sub(1).max(1) as f64;
        let step = end / last - start / last;
        let positions = Tensor::arange(count).cast(DType::F32);
        // Each half counts from its own end, so that both ends are exact.
        let from_end = (&positions - lit(last)) * step + end;
        positions.lt(lit(last / 2.0)).if_else(&positions * step + start, from_end)
    }

    /// For each vector, its value at every point of the grid that they span. Each has an axis, in order: PyTorch's `indexing="ij"`.
    #[track_caller]
    pub fn meshgrid(vectors: impl IntoIterator<Item = impl Borrow<Tensor>>) -> Vec<Tensor> {
        let vectors = Vec::from_iter(vectors.into_iter().map(|vector| vector.borrow().clone()));
        let grid = Vec::from_iter(vectors.iter().map(Tensor::numel));
        let mut coordinates = Vec::new();
        for (axis, vector) in vectors.iter().enumerate() {
            require!(vector.rank() <= 1, [vector], "meshgrid: needs vectors");
            let mut shape = vec![1; grid.len()];
            shape[axis] = grid[axis];
            coordinates.push(vector.reshape(shape).broadcast_to(&grid));
        }
        coordinates
    }

    /// The `f32` identity matrix.
    #[track_caller]
    pub fn eye(size: impl Int) -> Tensor {
        let shape = sizes("eye", &[size.get(); 2]);
        Tensor::iota(0, &shape).eq(Tensor::iota(1, &shape)).cast(DType::F32)
    }

    #[track_caller]
    pub(crate) fn iota(axis: usize, shape: &[usize]) -> Tensor {
        Tensor::apply(Op::Iota(axis, Type::new(DType::I64, shape)), &[])
    }

    #[track_caller]
    pub(crate) fn from_literal(literal: Literal) -> Tensor {
        Tensor::plain(trace::host(literal))
    }

    #[track_caller]
    pub(crate) fn repeating(bits: u64, ty: Type) -> Tensor {
        if trace::context::with(|context| context.recorder.fills_are_ops) {
            return Tensor::apply(Op::Constant(bits, ty), &[]);
        }
        Tensor::plain(trace::filled(bits, ty))
    }
}
