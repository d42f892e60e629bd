//! The ops that give tuples. A loop's state holds its shared operands too, since a computation can capture nothing.

use super::builder::{Builder, Value};
use super::proto::Shape;
use crate::ir::{Op, Scan};
use crate::types::{DType, Number, Type};

/// Appends the instructions of the op's function with this number, given its parameters, and gives its outputs.
type Lower<'a> = &'a dyn Fn(&mut Builder, usize, &[Value]) -> Vec<Value>;

pub fn result_types(op: &Op) -> Vec<Type> {
    (0..).map_while(|number| op.result_type(number)).collect()
}

/// `types` are those of `x`, and `results` those of the tuple's arrays. A scan reads each stack from its first row on.
pub fn lower(
    b: &mut Builder,
    op: &Op,
    (x, first_rows): (&[Value], &[usize]),
    types: &[&Type],
    results: &[Type],
    lower: Lower,
) -> Value {
    let shape = Shape::tuple(results.iter().map(Shape::array).collect());
    let as_tuple = |b: &mut Builder, number: usize, own: &[Value]| {
        let results = lower(b, number, own);
        b.tuple(&results)
    };
    match op {
        &Op::Scan(_, attributes) => {
            scan(b, attributes, (x, first_rows), types, &results[attributes.carries..], lower)
        }
        Op::While(_) => {
            let carries = results.len();
            let body = |b: &mut Builder, state: &[Value]| [&lower(b, 1, state), &state[carries..]].concat();
            let end = repeat(b, x, |b, state| lower(b, 0, state)[0], body);
            b.tuple(&end[..carries])
        }
        Op::Cond(_) => {
            let arguments = b.tuple(&x[1..]);
            let branches =
                [0, 1].map(|number| on_tuple(b, "branch", arguments, |b, own| as_tuple(b, number, own)));
            b.emit_shaped("conditional", shape, &[x[0], arguments, arguments], |it| {
                it.called_computation_ids = branches.into()
            })
        }
        _ => {
            let parameters = Vec::from_iter(types.iter().map(|ty| Shape::array(ty)));
            let callee =
                b.computation_of_shapes(&op.functions()[0].name, &parameters, |b, own| as_tuple(b, 0, own));
            b.emit_shaped("call", shape, x, |call| call.called_computation_ids.push(callee))
        }
    }
}

/// A computation whose one parameter is a tuple like `like`. `body` is given its elements.
fn on_tuple(
    b: &mut Builder,
    name: &str,
    like: Value,
    body: impl FnOnce(&mut Builder, &[Value]) -> Value,
) -> i64 {
    b.computation_of_shapes(name, &[b.shape_of(like)], |b, tuple| {
        let elements = b.elements(tuple[0]);
        body(b, &elements)
    })
}

/// A `while`, from its first state to its last.
pub fn repeat(
    b: &mut Builder,
    start: &[Value],
    continues: impl FnOnce(&mut Builder, &[Value]) -> Value,
    next: impl FnOnce(&mut Builder, &[Value]) -> Vec<Value>,
) -> Vec<Value> {
    let start = b.tuple(start);
    let condition = on_tuple(b, "continues", start, continues);
    let body = on_tuple(b, "iteration", start, |b, state| {
        let state = next(b, state);
        b.tuple(&state)
    });
    let end = b.emit_shaped("while", b.shape_of(start), &[start], |it| {
        it.called_computation_ids = vec![body, condition]
    });
    b.elements(end)
}

/// The state is the operands, the stacked results and the count of iterations.
fn scan(
    b: &mut Builder,
    scan: Scan,
    (x, first_rows): (&[Value], &[usize]),
    types: &[&Type],
    stacks: &[Type],
    lower: Lower,
) -> Value {
    let count = Type::scalar(DType::I64);
    let number = |b: &mut Builder, number: usize| b.constant(Number::Int(number as i128), &count);
    let mut state = x.to_vec();
    state.extend(stacks.iter().chain([&count]).map(|ty| b.constant_bits(0, ty)));
    let last = state.len() - 1;

    let continues = |b: &mut Builder, state: &[Value]| {
        let length = number(b, scan.length);
        b.compare("lt", &[], [state[last], length])
    };
    let next = |b: &mut Builder, state: &[Value]| {
        let [zero, one, end] = [0, 1, scan.length - 1].map(|it| number(b, it));
        let index = if scan.reverse { b.emit("subtract", &count, &[end, state[last]]) } else { state[last] };
        let corner = |stack: &Type, index| -> Vec<Value> {
            (0..stack.rank()).map(|axis| if axis == 0 { index } else { zero }).collect()
        };
        let argument = |(side, &ty): (usize, &&Type)| match ty {
            _ if !scan.is_stacked(side) => state[side],
            _ if ty.elements() == 0 => b.constant_bits(0, &ty.row()),
            _ => {
                let first = number(b, first_rows[side]);
                let row = if first_rows[side] == 0 { index } else { b.emit("add", &count, &[index, first]) };
                let row = b.dynamic_slice(state[side], &corner(ty, row), &ty.with_size(0, 1));
                b.emit("reshape", &ty.row(), &[row])
            }
        };
        let arguments: Vec<Value> = types.iter().enumerate().map(argument).collect();
        let (results, mut next) = (lower(b, 0, &arguments), state.to_vec());
        next[..scan.carries].copy_from_slice(&results[..scan.carries]);
        for ((stack, ty), &row) in next[x.len()..].iter_mut().zip(stacks).zip(&results[scan.carries..]) {
            if ty.elements() > 0 {
                let row = b.emit("reshape", &ty.with_size(0, 1), &[row]);
                *stack = b.emit("dynamic-update-slice", ty, &[vec![*stack, row], corner(ty, index)].concat());
            }
        }
        next[last] = b.emit("add", &count, &[state[last], one]);
        next
    };
    let end = if scan.length == 0 { state } else { repeat(b, &state, continues, next) };
    b.tuple(&[&end[..scan.carries], &end[x.len()..last]].concat())
}
