//! A macro's ops as a tape of their own, for the derivative of the layer, the backward pass or the update that it stands for.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::ir::{Function, Id, Op, PerNode};
use crate::tensor::Tensor;
use crate::tensor::tape_contents::{Contents, GradientRule};
use crate::trace::{self, Kind};

pub struct MacroTape {
    /// Its first arrays are the macro's operands.
    pub contents: Contents,
    /// The number of each of the macro's results.
    pub results: Vec<u32>,
}

impl MacroTape {
    /// The values come from a second call, which [expansion](crate::transform::expand_macros) merges with the first.
    #[track_caller]
    pub fn of(function: &Arc<Function>, operands: &[Tensor], is_watched: &[bool]) -> MacroTape {
        let body = &function.body;
        let kind = Kind::shared(&Op::Call(function.clone()), operands.iter().map(Tensor::kind));
        let values = Tensor::apply_tuple_kind(&kind, &Vec::from_iter(operands));
        let known: FxHashMap<Id, Tensor> = body.outputs.iter().copied().zip(values).collect();
        let mut known_results = FxHashMap::default();
        for (id, node) in body.iter() {
            if let (Op::Result(number, _), Some(value)) = (&node.op, known.get(&id)) {
                known_results.insert((node.operands[0], *number), value);
            }
        }

        let mut contents = Contents::default();
        for (operand, &is_watched) in operands.iter().zip(is_watched) {
            contents.push_input(operand.as_argument(), is_watched);
        }
        // That of a tuple is its first result's.
        let mut numbers = PerNode::<u32>::with_capacity(body.len());
        for (id, node) in body.iter() {
            let x = Vec::from_iter(node.operands.iter().map(|&operand| numbers[operand]));
            numbers.push(match node.op {
                Op::Input(number, _) => number as u32,
                Op::Result(number, _) => x[0] + number as u32,
                ref op if op.is_tuple() => {
                    let results =
                        (0..op.results().count()).map(|it| Some((*known_results.get(&(id, it))?).clone()));
                    push(&mut contents, op, &x, results.collect())
                }
                ref op => push(&mut contents, op, &x, known.get(&id).map(|value| vec![value.clone()])),
            });
        }
        MacroTape { contents, results: body.outputs.iter().map(|&output| numbers[output]).collect() }
    }
}

/// Returns the number of the op's first result. Results that are not `known` are computed again.
#[track_caller]
fn push(contents: &mut Contents, op: &Op, operands: &[u32], known: Option<Vec<Tensor>>) -> u32 {
    let x = Vec::from_iter(operands.iter().map(|&number| contents.tensor(number)));
    let results =
        known.unwrap_or_else(|| trace::checked(Tensor::apply_tuple(op.clone(), &Vec::from_iter(&x))));
    let is_taped = operands.iter().any(|&number| contents.is_watched(number))
        && results.iter().any(|result| result.dtype().is_float());
    if is_taped {
        operands.iter().for_each(|&number| contents.push_operand(number));
        return contents.push_rule(GradientRule::Of(Kind::shared(op, x.iter().map(Tensor::kind))), &results);
    }
    let first = contents.array_count() as u32;
    for result in &results {
        contents.push_input(result.as_argument(), false);
    }
    first
}
