//! Sorting.

use super::{Int, Kernel, Tensor, lit};
use crate::backend::cpu::kernels;
use crate::ir::Op;
use crate::trace;
use crate::types::{DType, Type};

/// From this many elements for each that is chosen, nearly all can be passed over by one comparison.
const MIN_ELEMENTS_PER_CHOICE: usize = 64;

/// With smaller blocks than this, `topk` would save too little sorting to pay for its other ops.
const MIN_BLOCK: usize = 8;

/// The direction of a sort.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// Least first.
    Ascending,
    /// Greatest first.
    Descending,
}

/// Sorting. It is stable, and NaN counts as greater than every number.
impl Tensor {
    /// The `i64` positions that sort `axis`.
    #[track_caller]
    pub fn argsort(&self, axis: impl Int, order: Order) -> Tensor {
        let (x, axis) = self.with_axis("argsort", axis);
        Tensor::apply(Op::Argsort { axis, descending: order == Order::Descending, first: None }, &[&x])
            .reshaped(self.shape())
    }

    /// The sorted values and their positions.
    #[track_caller]
    pub fn sort(&self, axis: impl Int, order: Order) -> (Tensor, Tensor) {
        let (x, axis) = self.with_axis("sort", axis);
        self.topk(x.shape()[axis], axis, order)
    }

    /// The first `k` values in `order`, and their positions. `Order::Descending` gives the greatest.
    #[track_caller]
    pub fn topk(&self, k: usize, axis: impl Int, order: Order) -> (Tensor, Tensor) {
        let (x, axis) = self.with_axis("topk", axis);
        assert!(k <= x.shape()[axis], "topk: axis {axis} of {} has fewer than {k} elements", self.ty());
        let (rows, last) = (x.movedim(axis, -1), x.rank() - 1);
        let positions = rows.detach().first_positions(k, order);
        let (values, positions) =
            (rows.gathered(last, last, &positions).movedim(last, axis), positions.movedim(last, axis));
        if self.rank() == 0 && k == 1 {
            (values.reshaped(&[]), positions.reshaped(&[]))
        } else {
            (values, positions)
        }
    }

    /// Those of the first `k` elements of each row in `order`.
    #[track_caller]
    fn first_positions(&self, k: usize, order: Order) -> Tensor {
        let last = self.rank() - 1;
        let len = self.shape()[last];
        let _site = trace::attribute_to_caller();
        let first = |rows: &Tensor| rows.sorted_positions(k, order);
        if self.dtype().widened() == DType::F32
            && (1..=len / MIN_ELEMENTS_PER_CHOICE).contains(&k)
            && self.numel() > 0
        {
            let kernel = if order == Order::Descending { &GREATEST } else { &LEAST };
            return kernel.call(&[self, &Tensor::constant(0.0, Type::new(DType::U8, &[k]))]).remove(0);
        }
        if self.dtype().fits_in_f32() {
            return first(self);
        }
        // XLA would sort any other dtype in full. The elements lie in the `k` blocks whose own first elements come first, or
        // after the last whole block. So one pass and two sorts of about `sqrt(k * len)` elements find them.
        let block = len.checked_div(k).unwrap_or(0).isqrt();
        if block < MIN_BLOCK || self.numel() == 0 {
            return first(self);
        }
        let (rows, whole) = (self.numel() / len, len - len % block);
        if self.rank() != 2 {
            return self
                .reshaped(&[rows, len])
                .first_positions(k, order)
                .reshaped(&self.ty().with_size(last, k).shape);
        }
        let blocks = self.sliced(1, 0, whole, 1).reshaped(&[rows, len / block, block]);
        let leaders = match order {
            Order::Descending => blocks.max(2),
            Order::Ascending if !self.dtype().is_float() => blocks.min(2),
            Order::Ascending => {
                let least = blocks.isnan().if_else(lit(f64::INFINITY), &blocks).min(2);
                blocks.isnan().all(2).if_else(lit(f64::NAN), least)
            }
        };
        // Ties go to the earlier element, so the candidates keep their order.
        let (chosen, _) = first(&leaders).sort(1, Order::Ascending);
        let inside = (chosen * lit(block as f64)).unsqueeze(2) + Tensor::iota(2, &[rows, k, block]);
        let after = Tensor::iota(1, &[rows, len - whole]) + lit(whole as f64);
        let candidates = Tensor::cat([inside.reshaped(&[rows, k * block]), after], 1);
        candidates.gathered(1, 1, &first(&self.gathered(1, 1, &candidates)))
    }

    /// The same, as the primitive.
    #[track_caller]
    fn sorted_positions(&self, k: usize, order: Order) -> Tensor {
        let first = Some(k).filter(|&k| k < self.size(-1));
        Tensor::apply(
            Op::Argsort { axis: self.rank() - 1, descending: order == Order::Descending, first },
            &[self],
        )
    }
}

/// The second operand's length says how many to choose.
static GREATEST: Kernel =
    Kernel::with_body("greatest", |x| vec![x[0].sorted_positions(x[1].numel(), Order::Descending)])
        .rows(1, 1)
        .cpu(|x, y| kernels::topk(&x[0], true, &mut y[0]));

static LEAST: Kernel =
    Kernel::with_body("least", |x| vec![x[0].sorted_positions(x[1].numel(), Order::Ascending)])
        .rows(1, 1)
        .cpu(|x, y| kernels::topk(&x[0], false, &mut y[0]));
