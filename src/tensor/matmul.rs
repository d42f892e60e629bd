//! Matrix products.

use super::operand::{broadcast_shapes, promote};
use super::{Autocast, Tensor, require};
use crate::ir::{Dot, Labels, Numerics, Op};
use crate::types::Axes;

/// Products.
impl Tensor {
    /// The matrix product, as NumPy's: leading axes broadcast, and a vector acts as one row or one column.
    #[track_caller]
    pub fn matmul(&self, other: &Tensor) -> Tensor {
        if let Some([a, b]) = Autocast::Half.cast([self, other]) {
            return a.matmul(&b);
        }
        self.matmul_with(other, Numerics::default())
    }

    /// [`matmul`](Tensor::matmul) with every bit of `f32`, whatever the settings and autocast allow. So are its gradients.
    #[track_caller]
    pub(crate) fn precise_matmul(&self, other: &Tensor) -> Tensor {
        self.matmul_with(other, Numerics::HIGHEST)
    }

    /// [`matmul`](Tensor::matmul), with the sum of half-precision operands left in `f32`. The gradient of the result is rounded
    /// to the operands' dtype, so the backward products are in half precision too.
    #[track_caller]
    pub(crate) fn widening_matmul(&self, other: &Tensor) -> Tensor {
        self.matmul_with(other, Numerics::default().widened(self.dtype()))
    }

    #[track_caller]
    fn matmul_with(&self, other: &Tensor, numerics: Numerics) -> Tensor {
        let (a, b) = (self.ty(), other.ty());
        require!(a.rank() > 0 && b.rank() > 0, [self, other], "matmul: needs at least one axis on each side");
        let (columns, rows) = (a.rank() - 1, b.rank().saturating_sub(2));
        require!(a.shape[columns] == b.shape[rows], [self, other], "matmul: the inner sizes must be equal");
        require!(a.dtype == b.dtype, [self, other], "matmul: the dtypes must be equal");
        if a.rank() == 1 || b.rank() <= 2 {
            return Tensor::apply(Op::Dot(Dot { numerics, ..Dot::over(columns, rows) }), &[self, other]);
        }
        let Some(batch) = broadcast_shapes(&a.shape[..columns - 1], &b.shape[..rows]) else {
            panic!("matmul: the leading axes do not broadcast, got {a} and {b}");
        };
        let lhs = self.broadcast_to(&[&batch, &a.shape[columns - 1..]].concat());
        let rhs = other.broadcast_to(&[&batch, &b.shape[rows..]].concat());
        let dot =
            Dot { batch: [Axes::all(batch.len()); 2], numerics, ..Dot::over(batch.len() + 1, batch.len()) };
        Tensor::apply(Op::Dot(dot), &[&lhs, &rhs])
    }

    /// `self @ weight.T + bias`, for a weight of shape `[out, in]`.
    #[track_caller]
    pub fn linear(&self, weight: &Tensor, bias: Option<&Tensor>) -> Tensor {
        if let Some([x, weight]) = Autocast::Half.cast([self, weight]) {
            return x.linear(&weight, bias);
        }
        let (x, w) = (self.ty(), weight.ty());
        let fits = x.rank() > 0
            && (1..=2).contains(&w.rank())
            && x.shape.last() == w.shape.last()
            && x.dtype == w.dtype;
        require!(
            fits,
            [self, weight],
            "linear: the input and the weight must have the same last size and dtype"
        );
        self.biased_product(Op::Dot(Dot::over(x.rank() - 1, w.rank() - 1)), weight, bias)
    }

    /// `beta * self + alpha * (a @ b)`, for batches of matrices. With a `beta` of 0, this tensor is not read.
    #[track_caller]
    pub fn baddbmm(&self, a: &Tensor, b: &Tensor, beta: f64, alpha: f64) -> Tensor {
        require!(
            a.rank() == 3 && b.rank() == 3 && a.size(0) == b.size(0),
            [a, b],
            "baddbmm: needs two equally long batches of matrices"
        );
        let product = a.matmul(b);
        require!(
            self.broadcasts_to(product.shape()),
            [self, product],
            "baddbmm: must broadcast to the product"
        );
        let scaled = |x: &Tensor, factor: f64| if factor == 1.0 { x.clone() } else { x * factor };
        let _site = crate::trace::attribute_to_caller();
        if beta == 0.0 { scaled(&product, alpha) } else { scaled(self, beta) + scaled(&product, alpha) }
    }

    /// `op(self, weight) + bias`. In half precision the product is not rounded before the bias, which may cancel most
    /// of it, is added.
    #[track_caller]
    pub(super) fn biased_product(&self, op: Op, weight: &Tensor, bias: Option<&Tensor>) -> Tensor {
        let dtype = self.dtype();
        match bias {
            None => Tensor::apply(op, &[self, weight]),
            Some(bias) if dtype.is_half() => {
                let bias = &Autocast::Half.apply(bias);
                let product = Tensor::apply(op.map_numerics(|it| it.widened(dtype)), &[self, weight]);
                // As in any sum, only a bias with axes has a say in the dtype.
                let promoted = if bias.rank() == 0 { dtype } else { promote("linear", dtype, bias.dtype()) };
                (product + bias).cast(promoted)
            }
            Some(bias) => Tensor::apply(op, &[self, weight]) + bias,
        }
    }

    /// Every product of an element of this vector with one of `other`.
    #[track_caller]
    pub fn outer(&self, other: &Tensor) -> Tensor {
        require!(self.rank() == 1 && other.rank() == 1, [self, other], "outer: needs two vectors");
        self.unsqueeze(1) * other
    }

    /// The dot of two labelled tensors, with its axes in the order of `wanted`. Every label that only one side
    /// has must be wanted. The sides are swapped if that saves a transpose.
    #[track_caller]
    pub(crate) fn contract(
        a: (&Tensor, Labels),
        b: (&Tensor, Labels),
        wanted: Labels,
        numerics: Numerics,
    ) -> Tensor {
        let (dot, labels) = Dot::of_labels(a.1, b.1, wanted, numerics);
        if labels.iter().copied().eq(wanted.iter()) {
            return Tensor::apply(Op::Dot(dot), &[a.0, b.0]);
        }
        match Dot::of_labels(b.1, a.1, wanted, numerics) {
            (swapped, labels) if labels.iter().copied().eq(wanted.iter()) => {
                Tensor::apply(Op::Dot(swapped), &[b.0, a.0])
            }
            _ => Tensor::apply(Op::Dot(dot), &[a.0, b.0])
                .transposed(Labels::from_iter(labels).positions(wanted)),
        }
    }
}
