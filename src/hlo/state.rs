//! Computations over a tuple of arrays, which is how HLO's loops and branches take their state.

use super::builder::{Builder, Value};

/// Appends the instructions of an op's function with this number, given its parameters, and gives its outputs.
pub type Lower<'a> = &'a dyn Fn(&mut Builder, usize, &[Value]) -> Vec<Value>;

/// A computation whose one parameter is a tuple like `like`. `body` is given its elements.
pub fn on_tuple(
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
