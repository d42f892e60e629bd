//! Plain HLO that keeps XLA from the optimisations that change results. It needs no option, so it also holds for the
//! backends and the exported programs whose options markstep cannot set.

use super::builder::{Builder, Value};
use super::proto::Attributes;
use crate::ir::{Binary, Function, Graph, Node, Op, Unary};
use crate::types::{DType, Type};

/// The first of `x`, as the result of a call that is not inlined. Nothing fuses across it, so they are all written to memory.
pub fn unfused(b: &mut Builder, x: &[Value]) -> Value {
    let shapes = Vec::from_iter(x.iter().map(|&x| b.shape_of(x)));
    let identity = b.computation_of_shapes(Function::UNFUSED, &shapes, |_, parameters| parameters[0]);
    b.emit_shaped("call", b.shape_of(x[0]), x, |call| {
        call.called_computation_ids.push(identity);
        call.frontend_attributes = Some(Attributes { map: [("inlineable".into(), "false".into())].into() });
    })
}

/// A zero that neither XLA nor LLVM can see.
fn hidden_zero(b: &mut Builder, ty: &Type) -> Value {
    let zero = b.hidden_zeros.get(&ty.dtype).copied().unwrap_or_else(|| {
        let constant = b.constant_bits(0, &Type::scalar(ty.dtype));
        // The barrier outlasts constant folding, and the call outlasts the barrier.
        let hidden = b.emit("opt-barrier", &Type::scalar(ty.dtype), &[constant]);
        let zero = unfused(b, &[hidden]);
        b.hidden_zeros.insert(ty.dtype, zero);
        zero
    });
    b.splat(zero, ty)
}

/// `x - 0.0`, which is `x`. No pattern matches across it. Adding `-0.0` would not do: XLA simplifies `0.0 + y` to `y`.
pub fn opaque(b: &mut Builder, x: Value, ty: &Type) -> Value {
    if !ty.dtype.is_float() {
        return x;
    }
    let zero = hidden_zero(b, ty);
    b.emit("subtract", ty, &[x, zero])
}

pub fn same_width_integer(dtype: DType) -> DType {
    match dtype {
        DType::F16 | DType::BF16 => DType::I16,
        DType::F32 => DType::U32,
        DType::F64 => DType::U64,
        integer => integer,
    }
}

/// `x`, with none of its bits flipped. Unlike a difference, that hides a NaN too.
fn opaque_bits(b: &mut Builder, x: Value, ty: &Type) -> Value {
    let (zero, words) = (hidden_zero(b, ty), ty.with_dtype(same_width_integer(ty.dtype)));
    let bits = [x, zero].map(|x| b.emit("bitcast-convert", &words, &[x]));
    let same = b.emit("xor", &words, &bits);
    b.emit("bitcast-convert", ty, &[same])
}

pub fn operands(b: &mut Builder, graph: &Graph, node: &Node, values: &mut [Value]) {
    let is_constant = |side: usize| matches!(graph[node.operands[side]].op, Op::Constant(..));
    for (side, value) in values.iter_mut().enumerate() {
        match node.op {
            // XLA fuses these into an update that it runs in place. Its check that they do not read the array being
            // overwritten, `ShouldFuseInPlaceOp`, misses that array once it has been reshaped.
            Op::DynamicUpdate(_) | Op::ScatterAdd(_) | Op::ScatterMax(_)
                if side > 0 && !is_constant(0) && !graph[node.operands[side]].operands.is_empty() =>
            {
                *value = unfused(b, &[*value]);
            }
            // The simplifier adds constants to each other first, and multiplies by a constant's rounded reciprocal.
            Op::Binary(Binary::Add | Binary::Sub | Binary::Div | Binary::Pow) if is_constant(side) => {
                *value = opaque(b, *value, &node.ty);
            }
            // MLIR folds the `atan2` of two zeros that it can see to NaN.
            Op::Binary(Binary::Atan2) if side == 1 => *value = opaque(b, *value, &node.ty),
            // XLA's `exp` converts its argument to an integer, which LLVM takes to be undefined for a NaN that it can see.
            Op::Unary(Unary::Exp | Unary::Expm1) => *value = opaque_bits(b, *value, &node.ty),
            _ => {}
        }
    }
}

pub fn result(b: &mut Builder, node: &Node, value: Value) -> Value {
    match node.op {
        // XLA always lets LLVM contract a product with an addition, and copies the product into each of its readers. In
        // `x * c - max(x * c)` one copy would not be rounded, and the difference can overflow an `exp`. A product that is
        // contracted with a zero is rounded, and is still one instruction.
        Op::Binary(Binary::Mul) => opaque(b, value, &node.ty),
        // The simplifier takes floats for real numbers, as in `a / b / c`, `log(pow(a, b))` and `exp(a) * exp(b)`.
        Op::Binary(Binary::Div | Binary::Pow) | Op::Unary(Unary::Exp | Unary::Sqrt | Unary::Rsqrt) => {
            opaque(b, value, &node.ty)
        }
        _ => value,
    }
}
