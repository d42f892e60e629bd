//! Sorts, in the forms that XLA has fast code for.
//!
//! XLA uses a radix sort on a GPU, and the standard library's on a CPU, only under a bare comparison. So the order is put into the
//! keys: every NaN gets the greatest key, and the two zeros get the same one.

use super::builder::{Builder, Value};
use super::proto::{Shape, int64s};
use super::sum::fold;
use crate::ir::Reduction;
use crate::types::{Axes, DType, Number, Type};

/// The first positions that sort `axis` of `x` stably, as many as `ty` has room for.
pub fn argsort(b: &mut Builder, x: Value, keys: &Type, axis: usize, descending: bool, ty: &Type) -> Value {
    let len = keys.shape[axis];
    let count = ty.shape[axis];
    // The fast forms work on the rows of a matrix.
    let along = Axes::from([axis]);
    let order = along.complement(keys.rank()).then(along);
    let rows = Type::new(keys.dtype, &[keys.elements() / len, len]);
    let moved = b.transpose(x, keys, order);
    let x = b.emit("reshape", &rows, &[moved]);

    let first = rows.with_size(1, count).with_dtype(position_dtype(len));
    let is_packed = b.target.is_host && can_pack(keys.dtype, len);
    let takes_few = b.target.knows_sizes && count < len;
    let can_pick = is_packed && takes_few && (1..=b.target.max_picked_elements / len).contains(&count);
    let positions = if can_pick {
        pick(b, x, &rows, descending, &first)
    } else if takes_few && first.dtype == DType::I32 && keys.dtype.fits_in_f32() {
        top(b, x, &rows, descending, &first)
    } else {
        let all = if is_packed {
            sort_packed(b, x, &rows, descending)
        } else {
            sort_pairs(b, x, &rows, descending)
        };
        if count < len || !b.target.knows_sizes { b.slice(all, 1, 0, 1, &first) } else { all }
    };

    let positions = b.emit("convert", &first.with_dtype(ty.dtype), &[positions]);
    let moved = Type { dtype: ty.dtype, shape: order.sizes(&ty.shape) };
    let positions = b.emit("reshape", &moved, &[positions]);
    b.transpose(positions, &moved, order.inverse())
}

fn position_dtype(len: usize) -> DType {
    if i32::try_from(len).is_ok() { DType::I32 } else { DType::I64 }
}

/// XLA's `topk` takes the greatest `f32`s, and tells the two zeros apart.
fn top(b: &mut Builder, x: Value, rows: &Type, descending: bool, first: &Type) -> Value {
    let floats = rows.with_dtype(DType::F32);
    let words = rows.with_dtype(DType::I32);
    let infinity = f32::INFINITY.to_bits().into();
    let widened = b.emit("convert", &floats, &[x]);
    let bits = b.emit("bitcast-convert", &words, &[widened]);
    let magnitude = with_constant(b, "and", bits, i32::MAX as u64, &words);
    let is_zero = compare_with(b, "eq", magnitude, 0, &words);
    let is_nan = compare_with(b, "gt", magnitude, infinity, &words);
    let is_infinite = compare_with(b, "eq", bits, infinity, &words);
    let bits = b.emit("select", &words, &[is_zero, magnitude, bits]);
    let replaced = |b: &mut Builder, bits: Value, [for_infinity, for_nan]: [f32; 2]| {
        let [for_infinity, for_nan] =
            [for_infinity, for_nan].map(|it| b.constant_bits(it.to_bits().into(), &words));
        let bits = b.emit("select", &words, &[is_infinite, for_infinity, bits]);
        let bits = b.emit("select", &words, &[is_nan, for_nan, bits]);
        let bits =
            if descending { bits } else { with_constant(b, "xor", bits, sign_bit(DType::I32), &words) };
        b.emit("bitcast-convert", &floats, &[bits])
    };
    if rows.dtype != DType::F32 || !b.target.guards.loses_nan_in_topk {
        // A narrower type leaves the greatest `f32` free.
        let greatest = if rows.dtype == DType::F32 {
            [f32::INFINITY, f32::NAN.abs()]
        } else {
            [f32::MAX, f32::INFINITY]
        };
        let keys = replaced(b, bits, greatest);
        return greatest_of(b, keys, first)[1];
    }
    // No `f32` is left for a NaN, so it ties with infinity. A second pass orders those two, and ties all else.
    let keys = replaced(b, bits, [f32::INFINITY; 2]);
    let [_, of_numbers] = greatest_of(b, keys, first);
    let zeros = b.constant_bits(0, &words);
    let keys = replaced(b, zeros, [1.0, 2.0]);
    let [kinds, of_others] = greatest_of(b, keys, first);
    let is_number = compare_with(b, "eq", kinds, 0, &first.with_dtype(DType::F32));
    b.emit("select", first, &[is_number, of_numbers, of_others])
}

/// The first of each row, and their positions.
fn greatest_of(b: &mut Builder, keys: Value, first: &Type) -> [Value; 2] {
    let shape = Shape::tuple(vec![Shape::array(&first.with_dtype(DType::F32)), Shape::array(first)]);
    let found = if b.target.has_slow_topk_op {
        b.emit_shaped("custom-call", shape, &[keys], |call| call.custom_call_target = "TopK".into())
    } else {
        b.emit_shaped("topk", shape, &[keys], |topk| {
            topk.k = first.shape[1] as i64;
            topk.largest = true;
            topk.is_stable = true;
        })
    };
    [0, 1].map(|number| b.element(found, number))
}

/// Sorts the keys, with their positions beside them.
fn sort_pairs(b: &mut Builder, x: Value, rows: &Type, descending: bool) -> Value {
    let (keys, signed) = ordered_keys(b, x, rows);
    // A GPU's radix sort takes pairs whose keys are unsigned.
    let shifted = with_constant(b, "xor", keys, sign_bit(signed.dtype), &signed);
    let keys = b.emit_shaped("bitcast-convert", Shape::unsigned(&signed), &[shifted], |_| {});
    let ty = rows.with_dtype(position_dtype(rows.shape[1]));
    let positions = b.emit_along("iota", &ty, &[], [1].into());
    let key = Shape::unsigned(&Type::scalar(signed.dtype));
    let position = Shape::array(&Type::scalar(ty.dtype));
    let parameters = [key.clone(), key, position.clone(), position];
    let precedes = b.computation_of_shapes("precedes", &parameters, |b, own| {
        b.compare(if descending { "gt" } else { "lt" }, &[], [own[0], own[1]])
    });
    let shape = Shape::tuple(vec![Shape::unsigned(&signed), Shape::array(&ty)]);
    let sorted = b.emit_shaped("sort", shape, &[keys, positions], |sort| {
        sort.dimensions = int64s([1]);
        sort.is_stable = true;
        sort.called_computation_ids.push(precedes);
    });
    b.element(sorted, 1)
}

/// Whether a key of this dtype, and a position along an axis of this length, each fit in half a word.
pub fn can_pack(dtype: DType, len: usize) -> bool {
    dtype.size() <= 4 && position_dtype(len) == DType::I32
}

/// `i64`s with a key in the upper half and its position `along` an axis in the lower. Their order is that of a stable sort.
pub fn packed(b: &mut Builder, x: Value, ty: &Type, along: Axes, descending: bool) -> Value {
    let words = ty.with_dtype(DType::I64);
    let (keys, signed) = ordered_keys(b, x, ty);
    let keys = if descending { b.emit("not", &signed, &[keys]) } else { keys };
    let keys = b.emit("convert", &words, &[keys]);
    let upper = with_constant(b, "shift-left", keys, 32, &words);
    let positions = b.emit_along("iota", &words, &[], along);
    b.emit("or", &words, &[upper, positions])
}

/// Makes a pass over the rows for each position, which takes the first of what is left.
fn pick(b: &mut Builder, x: Value, rows: &Type, descending: bool, first: &Type) -> Value {
    let words = rows.with_dtype(DType::I64);
    let each = Type::new(DType::I64, &rows.shape[..1]);
    let all = packed(b, x, rows, [1].into(), descending);
    let taken = b.constant(DType::I64.bounds().1, &words);
    let mut left = all;
    let mut columns = Vec::new();
    for _ in 0..first.shape[1] {
        let least = fold(b, "reduce", Reduction::Min, left, &each, |reduce| reduce.dimensions = int64s([1]));
        columns.push(b.emit("reshape", &words.with_size(1, 1), &[least]));
        let spread = b.emit_along("broadcast", &words, &[least], [0].into());
        let is_left = b.compare("gt", &words.shape, [all, spread]);
        left = b.emit("select", &words, &[is_left, all, taken]);
    }
    let picked = b.emit_along("concatenate", &first.with_dtype(DType::I64), &columns, [1].into());
    b.emit("convert", first, &[picked])
}

/// A CPU's fast form takes only one array.
fn sort_packed(b: &mut Builder, x: Value, rows: &Type, descending: bool) -> Value {
    let words = rows.with_dtype(DType::I64);
    let packed = packed(b, x, rows, [1].into(), descending);
    let parameters = [DType::I64; 2].map(Type::scalar);
    let precedes = b.computation("precedes", &parameters, |b, own| b.compare("lt", &[], [own[0], own[1]]));
    let sorted = b.emit_with("sort", &words, &[packed], |sort| {
        sort.dimensions = int64s([1]);
        sort.called_computation_ids.push(precedes);
    });
    b.emit("convert", &rows.with_dtype(DType::I32), &[sorted])
}

/// Signed integers as wide as the elements, in the same order, with their type.
fn ordered_keys(b: &mut Builder, x: Value, ty: &Type) -> (Value, Type) {
    let signed = ty.with_dtype(match ty.dtype.size() {
        1 => DType::I8,
        2 => DType::I16,
        4 => DType::I32,
        _ => DType::I64,
    });
    let sign = sign_bit(signed.dtype);
    let bits = b.emit(if ty.dtype == DType::Bool { "convert" } else { "bitcast-convert" }, &signed, &[x]);
    let keys = match ty.dtype {
        DType::U8 | DType::U32 | DType::U64 => with_constant(b, "xor", bits, sign, &signed),
        dtype if dtype.is_float() => {
            let magnitude = with_constant(b, "and", bits, sign - 1, &signed);
            let negated = b.emit("negate", &signed, &[magnitude]);
            let is_negative = compare_with(b, "lt", bits, 0, &signed);
            let number = b.emit("select", &signed, &[is_negative, negated, magnitude]);
            let is_nan =
                compare_with(b, "gt", magnitude, dtype.encode(Number::Float(f64::INFINITY)), &signed);
            let greatest = b.constant_bits(sign - 1, &signed);
            b.emit("select", &signed, &[is_nan, greatest, number])
        }
        _ => bits,
    };
    (keys, signed)
}

fn sign_bit(dtype: DType) -> u64 {
    1 << (8 * dtype.size() - 1)
}

fn with_constant(b: &mut Builder, opcode: &str, x: Value, bits: u64, ty: &Type) -> Value {
    let constant = b.constant_bits(bits, ty);
    b.emit(opcode, ty, &[x, constant])
}

fn compare_with(b: &mut Builder, direction: &str, x: Value, bits: u64, ty: &Type) -> Value {
    let constant = b.constant_bits(bits, ty);
    b.compare(direction, &ty.shape, [x, constant])
}
