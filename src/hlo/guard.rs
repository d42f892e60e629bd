//! Plain HLO that keeps XLA from the optimisations that change results. It needs no option, so it also holds for the
//! backends and the exported programs whose options markstep cannot set. The target's [`Guards`] say which are needed.
//!
//! [`Guards`]: crate::target::Guards

use super::builder::{Builder, Value};
use super::hazards;
use super::opcode;
use super::proto::Attributes;
use crate::ir::{Binary, Function, Graph, Node, Op, Unary};
use crate::target::Scope;
use crate::types::{DType, Type};

/// The first of `x`. Nothing fuses across it, so they are all written to memory.
pub fn unfused(b: &mut Builder, x: &[Value]) -> Value {
    if !b.target.guards.drops_barriers_early {
        return barrier(b, x);
    }
    let shapes = Vec::from_iter(x.iter().map(|&x| b.shape_of(x)));
    let identity = b.computation_of_shapes(Function::UNFUSED, &shapes, |_, parameters| parameters[0]);
    b.emit_shaped("call", b.shape_of(x[0]), x, |call| {
        call.called_computation_ids.push(identity);
        call.frontend_attributes = Some(Attributes { map: [("inlineable".into(), "false".into())].into() });
    })
}

/// The first of `x`, once all of them are available.
pub fn barrier(b: &mut Builder, x: &[Value]) -> Value {
    barriers(b, x)[0]
}

/// Each of `x`, likewise.
pub fn barriers(b: &mut Builder, x: &[Value]) -> Vec<Value> {
    let all = b.tuple(x);
    let barrier = b.emit_shaped("opt-barrier", b.shape_of(all), &[all], |_| {});
    b.elements(barrier)
}

/// A zero that neither XLA nor LLVM can see.
fn hidden_zero(b: &mut Builder, dtype: DType) -> Value {
    b.hidden_zeros.get(&dtype).copied().unwrap_or_else(|| {
        let constant = b.constant_bits(0, &Type::scalar(dtype));
        // The barrier stops constant folding. Where it is dropped before fusion, a call takes over.
        let hidden = b.emit("opt-barrier", &Type::scalar(dtype), &[constant]);
        let zero = if b.target.guards.drops_barriers_early { unfused(b, &[hidden]) } else { hidden };
        b.hidden_zeros.insert(dtype, zero);
        zero
    })
}

/// `x - 0.0`, which is `x`. No pattern matches across it. Adding `-0.0` would not do: XLA simplifies `0.0 + y` to `y`.
fn opaque(b: &mut Builder, x: Value, ty: &Type) -> Value {
    if !ty.dtype.is_float() {
        return x;
    }
    // XLA would move the whole array out of a loop, and read it back in each iteration.
    if let Some(scalar) = b.splatted(x).filter(|_| ty.rank() > 0) {
        let scalar = opaque(b, scalar, &Type::scalar(ty.dtype));
        return b.splat(scalar, ty);
    }
    let zero = hidden_zero(b, ty.dtype);
    let zero = b.splat(zero, ty);
    b.emit("subtract", ty, &[x, zero])
}

/// A product, rounded in every copy of it.
///
/// XLA copies a product into each of its readers. In `x * c - max(x * c)` one copy could be contracted and not rounded, and
/// the difference can overflow an `exp`. A product that is contracted with a zero is rounded, and is still one instruction.
pub fn rounded_product(b: &mut Builder, product: Value, ty: &Type) -> Value {
    if b.target.guards.contracts_products { opaque(b, product, ty) } else { product }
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
    let words = ty.with_dtype(same_width_integer(ty.dtype));
    let zero = hidden_zero(b, ty.dtype);
    let zero = b.emit("bitcast-convert", &Type::scalar(words.dtype), &[zero]);
    let bits = [b.emit("bitcast-convert", &words, &[x]), b.splat(zero, &words)];
    let same = b.emit("xor", &words, &bits);
    b.emit("bitcast-convert", ty, &[same])
}

pub fn operands(b: &mut Builder, graph: &Graph, node: &Node, values: &mut [Value]) {
    let guards = b.target.guards;
    let is_constant = |side: usize| matches!(graph[node.operands[side]].op, Op::Constant(..));
    // XLA fuses these into an update that it runs in place. Its check that they do not read the array being overwritten,
    // `ShouldFuseInPlaceOp`, misses that array once it has been reshaped.
    let may_race = |side: usize| match guards.scope {
        Scope::EveryOp => !is_constant(0) && !graph[node.operands[side]].operands.is_empty(),
        Scope::KnownPatterns => hazards::reads_updated_array(graph, node, side),
    };
    // The simplifier adds constants to each other first, and multiplies by a constant's rounded reciprocal.
    let may_be_simplified = |side: usize| match guards.scope {
        Scope::EveryOp => {
            is_constant(side)
                && matches!(node.op, Op::Binary(Binary::Add | Binary::Sub | Binary::Div | Binary::Pow))
        }
        Scope::KnownPatterns => hazards::is_real_identity(graph, node, side),
    };
    for (side, value) in values.iter_mut().enumerate() {
        match node.op {
            _ if node.op.is_update() && side > 0 && may_race(side) => *value = unfused(b, &[*value]),
            _ if may_be_simplified(side) => {
                *value = opaque(b, *value, &node.ty.with_dtype(graph[node.operands[side]].ty.dtype));
            }
            // MLIR folds the `atan2` of two zeros that it can see to NaN.
            Op::Binary(Binary::Atan2) if side == 1 => *value = opaque(b, *value, &node.ty),
            // XLA's `exp` converts its argument to an integer, which LLVM takes to be undefined for a NaN that it can see.
            Op::Unary(Unary::Exp | Unary::Expm1) if guards.loses_nan_in_exp => {
                *value = opaque_bits(b, *value, &node.ty);
            }
            _ => {}
        }
    }
}

/// `None` unless the node is a sum that must not look like one.
///
/// XLA folds a cast and a sum that ends a computation into cuBLAS's product. That changes the product's result type, and cuBLAS then
/// reads the bytes of a bias that it has already as that type. XLA times each fusion of a product in that form too.
pub fn disguised_sum(b: &mut Builder, graph: &Graph, node: &Node, x: &[Value]) -> Option<Value> {
    if !(b.target.guards.misreads_cast_biases && hazards::adds_to_cast_product(graph, node))
        || node.ty.elements() == 0
    {
        return None;
    }
    let negated = b.emit("negate", &node.ty, &[x[1]]);
    Some(b.emit("subtract", &node.ty, &[x[0], negated]))
}

/// A maximum or a minimum gives any NaN that it meets.
pub fn binary(b: &mut Builder, kind: Binary, x: &[Value], ty: &Type) -> Value {
    let mut result = b.emit(opcode::binary(kind), ty, x);
    if b.target.guards.lacks_options && matches!(kind, Binary::Max | Binary::Min) && ty.dtype.is_float() {
        for &operand in x {
            let is_nan = b.compare("ne", &ty.shape, [operand; 2]);
            result = b.emit("select", ty, &[is_nan, operand, result]);
        }
    }
    result
}

pub fn result(b: &mut Builder, node: &Node, value: Value) -> Value {
    let rounds = node.op.is_elementwise()
        || matches!(node.op, Op::Dot(_) | Op::Conv(_) | Op::Reduce(..) | Op::Cumsum(_));
    match node.op {
        // Its bits exist only once it has been rounded.
        _ if b.target.guards.lacks_options && node.ty.dtype.is_half() && rounds => {
            opaque_bits(b, value, &node.ty)
        }
        Op::Binary(Binary::Mul) => rounded_product(b, value, &node.ty),
        // The simplifier takes floats for real numbers, as in `a / b / c`, `log(pow(a, b))` and `exp(a) * exp(b)`.
        Op::Binary(Binary::Div | Binary::Pow) | Op::Unary(Unary::Exp | Unary::Sqrt | Unary::Rsqrt)
            if b.target.guards.scope == Scope::EveryOp =>
        {
            opaque(b, value, &node.ty)
        }
        _ => value,
    }
}
