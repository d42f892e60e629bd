//! Writes some ops as a call, of which the target makes one kernel.

use indexmap::IndexMap;

use crate::ir::{Function, Graph, Id, Op};
use crate::types::{Shape, Type};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Source {
    Scalar(usize),
    Array(Id),
}

#[derive(Default)]
pub struct Fusion {
    pub body: Graph,
    /// One for each value. Some versions of XLA abort on a fusion that takes one twice.
    arguments: IndexMap<(Source, Type), Id>,
}

impl Fusion {
    /// The body's input for a value of the `outer` graph, in this shape. A run-time scalar is passed as one number, in no shape.
    pub fn input(&mut self, outer: &mut Graph, id: Id, shape: Shape) -> Id {
        let dtype = outer[id].ty.dtype;
        let (source, ty) = match outer[id].op {
            Op::Scalar(number, _) => (Source::Scalar(number), Type::scalar(dtype)),
            _ => (Source::Array(outer.unreshaped(id)), Type { dtype, shape }),
        };
        let entry = self.arguments.entry((source, ty.clone()));
        let number = entry.index();
        entry.or_insert_with(|| {
            self.body.push_input(ty.clone());
            match source {
                Source::Scalar(number) => outer.push(Op::Scalar(number, ty), &[]),
                Source::Array(id) => outer.push(Op::Reshape(ty.shape), &[id]),
            }
        });
        self.body.inputs()[number]
    }

    /// Gives the body's `result` in the `outer` graph, in this shape.
    pub fn call(mut self, outer: &mut Graph, name: &str, result: Id, shape: Shape) -> Id {
        self.body.outputs = vec![result];
        let function = Function::new(name, self.body, None).expect("it calls nothing");
        let result = outer.push(Op::Call(function), &Vec::from_iter(self.arguments.into_values()));
        outer.push(Op::Reshape(shape), &[result])
    }
}
