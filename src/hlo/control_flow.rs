//! The ops that give tuples. A loop's state holds its shared operands too, since a computation can capture nothing.

use super::builder::{Builder, Value};
use super::proto::Shape;
use super::scan::ScanLowering;
use super::state::{Lower, on_tuple, repeat};
use crate::ir::Op;
use crate::target::cost;
use crate::types::Type;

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
        Op::Scan(function, attributes) => {
            let stacks = &results[attributes.carries..];
            let per_turn = cost::iterations_per_turn(&b.target, &function.body, *attributes);
            ScanLowering { scan: *attributes, first_rows, types, stacks, lower }.emit(b, x, per_turn)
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
