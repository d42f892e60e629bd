//! Random loops and branches. Their bodies only choose among elements, so their results are exact.

use std::sync::Arc;

use markstep::DType;
use markstep::internals::*;

use super::generate::Generator;

impl Generator<'_> {
    pub fn control_flow(&mut self, x: Id) -> Option<Id> {
        // The most are past the least parameter limit.
        let (ty, count) = (self.ty(x), self.pick(&[2, 1, 3, 2, 4, 10]));
        let mut operands = vec![x];
        for _ in 1..count {
            operands.push(self.like(&ty)?);
        }
        let (types, carries) = (vec![ty.clone(); count], self.below(count + 1));
        let op = match self.below(3) {
            0 => {
                let (length, stacks) = (self.pick(&[3, 2, 1, 0]), self.below(count - carries + 1));
                for stack in &mut operands[carries..][..stacks] {
                    *stack = self.like(&ty.stacked(length))?;
                }
                let results = carries + self.below(2) + usize::from(carries == 0);
                let mut body = self.body(&types, &ty, results, 1);
                if carries <= 2 {
                    // Its gradient needs them.
                    body.outputs.extend(body.inputs()[..carries].to_vec());
                }
                Op::Scan(function(body), Scan { length, carries, stacks, reverse: self.below(2) == 1 })
            }
            1 => {
                operands.insert(0, self.like(&Type::scalar(DType::Bool))?);
                Op::Cond([(); 2].map(|()| function(self.body(&types, &ty, carries.max(1), 1))))
            }
            _ => {
                operands.insert(0, self.like(&Type::scalar(DType::I32))?);
                self.countdown(&types, carries)
            }
        };
        Some(self.push_tuple(op, &operands))
    }

    /// Goes on while a first carry, which it counts down, is from 1 to 3.
    fn countdown(&mut self, types: &[Type], carries: usize) -> Op {
        let counter = Type::scalar(DType::I32);
        let all = [std::slice::from_ref(&counter), types].concat();
        let number =
            |graph: &mut Graph, value| graph.push(Op::constant(Number::Int(value), counter.clone()), &[]);
        let (mut condition, mut body) =
            (self.body(&all, &types[0], 0, 0), self.body(&all, &types[0], carries, 1));
        let bounds = [(Comparison::Gt, 0), (Comparison::Lt, 4)].map(|(kind, bound)| {
            let bound = number(&mut condition, bound);
            condition.push(Op::Compare(kind), &[Id::new(0), bound])
        });
        condition.outputs = vec![condition.push(Op::Binary(Binary::And), &bounds)];
        let one = number(&mut body, 1);
        let next = body.push(Op::Binary(Binary::Sub), &[Id::new(0), one]);
        body.outputs.insert(0, next);
        Op::While([condition, body].map(function))
    }

    /// Its results have the type `ty`, as its last input does. Scans nest in it `depth` deep.
    fn body(&mut self, inputs: &[Type], ty: &Type, results: usize, depth: usize) -> Graph {
        let mut body = Graph::default();
        let mut values: Vec<Id> = inputs.iter().map(|input| body.push_input(input.clone())).collect();
        values.retain(|&id| body[id].ty == *ty);
        for _ in 0..self.below(5) {
            let (a, b) = (self.pick(&values), self.pick(&values));
            let is_less = body.push(Op::Compare(Comparison::Lt), &[a, b]);
            match self.below(6) {
                0 if depth > 0 => {
                    let inner = function(self.body(&[ty.clone(), ty.clone()], ty, 2, depth - 1));
                    let scan = Scan { length: 2, carries: 2, stacks: 0, reverse: false };
                    values.extend(body.push_results(Op::Scan(inner, scan), &[a, b]));
                }
                1 | 2 => values.push(body.push(Op::Reverse(Axes::all(ty.rank())), &[a])),
                _ => values.push(body.push(Op::Select, &[is_less, a, b])),
            }
        }
        values.reverse();
        body.outputs = (0..results).map(|_| self.pick(&values)).collect();
        body
    }
}

fn function(body: Graph) -> Arc<Function> {
    Function::new("body", body, None).unwrap()
}
