//! Dots, reductions and scatters, in forms whose sums neither stall nor round at every term.
//!
//! Adding to one running total loses a bit for each doubling of the terms, and stalls at 256 in `bf16` and at 2^24 in
//! `f32`. XLA adds up a reduction as a tree, but in the type of its operand, and the others in a row.

use super::builder::{Builder, Setter, Value};
use super::proto::{self, int64s};
use super::{guard, opcode};
use crate::ir::{Dot, Numerics, Precision, Reduction};
use crate::target::MatmulPrecision;
use crate::types::{Axes, DType, Shape, Type};

/// The most terms that go into one running total of `f32`, when a sum is split.
pub const MAX_RUN: usize = 1 << 12;
/// A dot is split only past this many terms, since each block writes a whole result.
const MAX_UNSPLIT: usize = 1 << 15;
/// XLA's GPU compiler leaves a dot out of its matrix kernels if each matrix pair has fewer elements than this.
const MIN_GEMM_ELEMENTS: usize = 100;

pub fn convert(b: &mut Builder, x: Value, from: DType, to: &Type) -> Value {
    if from == to.dtype { x } else { b.emit("convert", to, &[x]) }
}

/// The computation with which a reduction joins two elements.
pub fn combiner(b: &mut Builder, kind: Reduction, dtype: DType) -> i64 {
    let (scalar, opcode) = (Type::scalar(dtype), opcode::binary(kind.combiner(dtype)));
    b.computation(opcode, &[scalar.clone(), scalar.clone()], |b, pair| {
        guard::binary(b, kind.combiner(dtype), pair, &scalar)
    })
}

pub fn fold(b: &mut Builder, opcode: &str, kind: Reduction, x: Value, ty: &Type, set: impl Setter) -> Value {
    let (combiner, identity) = (combiner(b, kind, ty.dtype), kind.identity(ty.dtype));
    let identity = b.constant(identity, &Type::scalar(ty.dtype));
    b.emit_with(opcode, ty, &[x, identity], |instruction| {
        instruction.called_computation_ids.push(combiner);
        set(instruction);
    })
}

/// The sums along the rows of `f32` matrices of one shape, in one reduction. Those of several matrices are a tuple.
pub fn row_sums(b: &mut Builder, matrices: &[Value], rows: usize) -> Value {
    let count = matrices.len();
    let scalar = Type::scalar(DType::F32);
    let combiner = b.computation("add", &vec![scalar.clone(); 2 * count], |b, terms| {
        let sums =
            Vec::from_iter((0..count).map(|at| b.emit("add", &scalar, &[terms[at], terms[count + at]])));
        if count == 1 { sums[0] } else { b.tuple(&sums) }
    });
    let zeros = vec![b.constant_bits(0, &scalar); count];
    let each = proto::Shape::array(&Type::new(DType::F32, &[rows]));
    let shape = if count == 1 { each } else { proto::Shape::tuple(vec![each; count]) };
    b.emit_shaped("reduce", shape, &[matrices, &zeros].concat(), |reduce| {
        reduce.dimensions = vec![1];
        reduce.called_computation_ids.push(combiner);
    })
}

/// `sum`, of `x` and for the result's type, in at least `f32`.
pub fn widened(
    b: &mut Builder,
    (x, operand): (Value, &Type),
    ty: &Type,
    sum: impl FnOnce(&mut Builder, Value, &Type) -> Value,
) -> Value {
    let wide = ty.dtype.widened();
    let x = convert(b, x, ty.dtype, &operand.with_dtype(wide));
    let total = sum(b, x, &ty.with_dtype(wide));
    convert(b, total, wide, ty)
}

/// What `terms` updates to `rows` places are added up in. How they spread is data, so a few crowded places are allowed for.
pub fn scatter_total(dtype: DType, [terms, rows]: [usize; 2]) -> DType {
    if dtype.is_float() && terms > MAX_RUN * rows.min(64) { DType::F64 } else { dtype.widened() }
}

pub fn scatter_add(
    b: &mut Builder,
    x: &[Value],
    [ty, updates]: [&Type; 2],
    counts: [usize; 2],
    dimensions: Box<proto::IndexDimensions>,
) -> Value {
    let wide = if b.target.knows_sizes { scatter_total(ty.dtype, counts) } else { ty.dtype.widened() };
    let [start, updates] =
        [(x[0], ty), (x[2], updates)].map(|(x, ty)| convert(b, x, ty.dtype, &ty.with_dtype(wide)));
    let totals = scatter(b, Reduction::Sum, &[start, x[1], updates], &ty.with_dtype(wide), dimensions);
    convert(b, totals, wide, ty)
}

pub fn scatter(
    b: &mut Builder,
    kind: Reduction,
    x: &[Value],
    ty: &Type,
    dimensions: Box<proto::IndexDimensions>,
) -> Value {
    let combiner = combiner(b, kind, ty.dtype);
    b.emit_with("scatter", ty, x, |scatter| {
        scatter.scatter_dimension_numbers = Some(dimensions);
        scatter.called_computation_ids.push(combiner);
    })
}

/// `ty` may be wider than the op says, as for a device's part of a sum.
pub fn dot(b: &mut Builder, dot: &Dot, x: &[Value], types: &[&Type], ty: &Type) -> Value {
    let terms: usize = dot.contract[0].sizes(&types[0].shape).iter().product();
    if dot.contract[0].is_empty() {
        return outer_product(b, dot, x, types, ty);
    }
    let is_long = b.target.knows_sizes && terms > MAX_UNSPLIT;
    if b.target.guards.sums_dots_in_a_row && is_long && ty.dtype.widened() == DType::F32 {
        return in_blocks(b, dot, x, types, ty);
    }
    if let Some(side) =
        (0..2).find(|&side| b.target.max_reduced_rows > 0 && has_vector_by_rows(dot, types, side))
    {
        return by_rows(b, [x[side], x[1 - side]], types[side], terms, ty);
    }
    if !b.target.knows_sizes || may_become_a_loop(dot, types, terms) {
        // The loop works in the result's type, so in half precision it would round each product.
        let wide = ty.with_dtype(ty.dtype.widened());
        let sum = emit_dot(b, dot, x, types[0].dtype, &wide);
        return convert(b, sum, wide.dtype, ty);
    }
    emit_dot(b, dot, x, types[0].dtype, ty)
}

/// Whether the dot multiplies each row of the matrix on this side by one vector, and sums in `f32`.
fn has_vector_by_rows(dot: &Dot, types: &[&Type], side: usize) -> bool {
    let [matrix, vector] = [types[side], types[1 - side]];
    let last = matrix.rank() - 1;
    dot.batch[side].is_empty()
        && dot.contract[side] == [last].into()
        && vector.elements() == matrix.shape[last]
        && matrix.dtype.widened() == DType::F32
}

/// Such a dot as a reduction. Unlike a matrix kernel, it fuses with casts of the matrix, with its like and with its readers.
fn by_rows(b: &mut Builder, [matrix, vector]: [Value; 2], stored: &Type, terms: usize, ty: &Type) -> Value {
    let rows = Type::new(stored.dtype, &[ty.elements(), terms]);
    let matrix = b.emit("reshape", &rows, &[matrix]);
    let vector = b.emit("reshape", &rows.row(), &[vector]);
    let repeated = b.emit_along("broadcast", &rows, &[vector], [1].into());
    let wide = rows.with_dtype(DType::F32);
    let factors = [matrix, repeated].map(|x| convert(b, x, stored.dtype, &wide));
    let products = b.emit("multiply", &wide, &factors);
    let sums = row_sums(b, &[products], ty.elements());
    let sums = convert(b, sums, DType::F32, &Type::new(ty.dtype, &[ty.elements()]));
    b.emit("reshape", ty, &[sums])
}

/// Whether XLA may write the dot as a multiplication and a reduction, as it does if one side is a vector or both are tiny.
fn may_become_a_loop(dot: &Dot, types: &[&Type], terms: usize) -> bool {
    let [rows, columns] = [0, 1]
        .map(|side| dot.free(side, types[side].rank()).sizes(&types[side].shape).iter().product::<usize>());
    rows.min(columns) == 1 || (rows + columns).saturating_mul(terms) < MIN_GEMM_ELEMENTS
}

/// A dot that sums nothing, as a multiplication that can fuse.
fn outer_product(b: &mut Builder, dot: &Dot, x: &[Value], types: &[&Type], ty: &Type) -> Value {
    let (batch, mut next) = (dot.batch[0].len(), dot.batch[0].len());
    let factors = [0, 1].map(|side| {
        let free = dot.free(side, types[side].rank());
        let (order, axes) = (dot.batch[side].then(free), (0..batch).chain(next..next + free.len()).collect());
        next += free.len();
        let operand = types[side].with_dtype(ty.dtype);
        let x = convert(b, x[side], types[side].dtype, &operand);
        let x = b.transpose(x, &operand, order);
        if order.len() == ty.rank() { x } else { b.emit_along("broadcast", ty, &[x], axes) }
    });
    let product = b.emit("multiply", ty, &factors);
    guard::rounded_product(b, product, ty)
}

/// A batch of dots over [`MAX_RUN`] terms each, and then their sum.
fn in_blocks(b: &mut Builder, dot: &Dot, x: &[Value], types: &[&Type], ty: &Type) -> Value {
    let count = |axes: Axes, side: usize| axes.sizes(&types[side].shape).iter().product::<usize>();
    let (batch, terms) = (count(dot.batch[0], 0), count(dot.contract[0], 0));
    let (blocks, free) = (terms.div_ceil(MAX_RUN), [0, 1].map(|side| dot.free(side, types[side].rank())));
    let of_shape = |shape: &[usize]| Type::new(types[0].dtype, shape);
    let operands = [0, 1].map(|side| {
        let (order, width) =
            (dot.batch[side].then(dot.contract[side]).then(free[side]), count(free[side], side));
        let x = b.transpose(x[side], types[side], order);
        let x = b.emit("reshape", &of_shape(&[batch, terms, width]), &[x]);
        let (zero, padded) = (b.constant_bits(0, &of_shape(&[])), blocks * MAX_RUN);
        let x = b.pad([x, zero], 1, [0, padded - terms, 0], &of_shape(&[batch, padded, width]));
        b.emit("reshape", &of_shape(&[batch, blocks, MAX_RUN, width]), &[x])
    });
    let mut shape = Shape::from_slice(&[batch, blocks, count(free[0], 0), count(free[1], 1)]);
    let each = Dot { batch: [Axes::all(2); 2], contract: [[2].into(); 2], ..*dot };
    let partials = emit_dot(b, &each, &operands, types[0].dtype, &Type::new(DType::F32, &shape));
    shape.remove(1);
    let total = fold(b, "reduce", Reduction::Sum, partials, &Type::new(DType::F32, &shape), |reduce| {
        reduce.dimensions = vec![1];
    });
    let total = b.emit("reshape", &ty.with_dtype(DType::F32), &[total]);
    convert(b, total, DType::F32, ty)
}

/// What XLA may round the operands of a dot or a convolution to.
pub fn precision(b: &Builder, numerics: Numerics, operands: DType) -> MatmulPrecision {
    match (operands, numerics.precision) {
        // Should XLA widen them, it need keep no more bits than they have.
        (DType::BF16, _) => MatmulPrecision::Bf16,
        (DType::F16, _) => MatmulPrecision::Tf32,
        (DType::F32, Precision::Default) => b.target.precision,
        _ => MatmulPrecision::F32,
    }
}

fn emit_dot(b: &mut Builder, dot: &Dot, x: &[Value], operands: DType, ty: &Type) -> Value {
    let [lhs_batch, rhs_batch] = dot.batch.map(|axes| int64s(axes.iter()));
    let [lhs_contracting, rhs_contracting] = dot.contract.map(|axes| int64s(axes.iter()));
    let dimensions = proto::DotDimensions { lhs_contracting, rhs_contracting, lhs_batch, rhs_batch };
    let precision = precision(b, dot.numerics, operands);
    // At its lowest precision a GPU still multiplies `f32` as TF32.
    let is_narrowed = precision.allows_bf16() && operands == DType::F32;
    let mut x = x.to_vec();
    for x in x.iter_mut().filter(|_| is_narrowed) {
        let narrow = proto::Shape { element_type: proto::primitive_type(DType::BF16), ..b.shape_of(*x) };
        *x = b.emit_shaped("convert", narrow, &[*x], |_| {});
    }
    b.emit_with("dot", ty, &x, |dot| {
        dot.dot_dimension_numbers = Some(Box::new(dimensions));
        dot.precision_config = Some(proto::Precision::of(precision));
    })
}
