//! Traces tensor code into the function of a [macro](super::macros).

use std::ops::Range;

use super::{Tensor, Traced};
use crate::ir::{EntityRef, Function, Graph, Id, Op};
use crate::trace::{self, Kind, Tracing, context};
use crate::types::{Axes, Type};

/// While it lives, this thread records the body of a macro.
pub struct Draft {
    tracing: Tracing,
    pub parameters: Vec<Tensor>,
}

/// How a draft is to be called.
#[derive(Default)]
pub struct Convention {
    /// The parameters that are left out unless the body reads them.
    pub optional: Range<usize>,
    /// How many of its first results come one by one. The rest are a list.
    pub separate: usize,
    /// Whether its run-time scalars are compiled in. If not, they are its last parameters.
    pub fixes_scalars: bool,
}

pub struct Finished {
    /// `None` if it gives nothing.
    pub kind: Option<Kind>,
    /// Which of the optional parameters it reads, counted from the first of those.
    pub reads: Vec<u32>,
    /// The data that its code made, which a call passes after the parameters.
    pub constants: Vec<Tensor>,
    pub scalars: Vec<(u64, Type)>,
}

impl Draft {
    #[cold]
    pub fn new<'a>(types: impl Iterator<Item = &'a Type>) -> Draft {
        let tracing = Tracing::start("");
        context::with(|context| context.recorder.frame.as_mut().expect("it has started").is_shared = true);
        let parameters = types.map(|ty| Tensor::placeholder(ty, "an operand of a macro")).collect();
        Draft { tracing, parameters }
    }

    /// Each op keeps its own origin, in place of the call's.
    pub fn keeping_origins(self) -> Draft {
        context::with(|context| {
            context.recorder.frame.as_mut().expect("it has started").keeps_origins = true
        });
        self
    }

    #[cold]
    #[track_caller]
    pub fn finish(self, results: &[Tensor], convention: Convention) -> Finished {
        let Convention { optional, separate, fixes_scalars } = convention;
        let mut traced = Traced::finish(self.tracing, &self.parameters, results, &[]);
        if fixes_scalars {
            traced.graph = traced.graph.with_scalars(&traced.scalars);
        }
        let is_needed = traced.graph.needed();
        let inputs = (0..).zip(&traced.graph.inputs()[optional.clone()]);
        let reads = inputs.filter(|&(_, &input)| is_needed[input]).map(|(number, _)| number).collect();
        let body = Body::of(&traced, |number, id| !optional.contains(&number) || is_needed[id]);
        let kind = (!results.is_empty()).then(|| {
            let function = trace::checked(Function::new_macro(body.graph));
            Kind::of_macro(function, separate, results.len() - separate)
        });
        Finished { kind, reads, constants: traced.captured, scalars: body.scalars }
    }
}

/// A traced graph as the body of a macro.
#[derive(Default)]
struct Body {
    graph: Graph,

    scalars: Vec<(u64, Type)>,
}

impl Body {
    /// Its parameters are the inputs that `is_kept` chooses, and then the run-time scalars.
    fn of(Traced { graph: traced, scalars, .. }: &Traced, is_kept: impl Fn(usize, Id) -> bool) -> Body {
        let mut body = Body::default();
        let graph = &mut body.graph;
        let mut renamed = traced.per_node(Id::new(0));
        for (number, &input) in traced.inputs().iter().enumerate() {
            if is_kept(number, input) {
                renamed[input] = graph.push_input(traced[input].ty.clone());
            }
        }
        // Those of the last loop or branch, whose readers follow it.
        let mut results = Vec::new();
        for (id, node) in traced.iter() {
            graph.attribute_to(node.origin);
            renamed[id] = match &node.op {
                Op::Input(..) => continue,
                Op::Scalar(number, ty) => {
                    body.scalars.push((scalars[*number], Type::scalar(ty.dtype)));
                    let parameter = graph.push_input(Type::scalar(ty.dtype));
                    graph.push(Op::Broadcast { axes: Axes::default(), shape: ty.shape.clone() }, &[parameter])
                }
                // The gradient of a loop needs all that the loop has stacked.
                op if op.is_control_flow() => {
                    let tuple = graph.push_renamed(node, &renamed);
                    results = op.results().map(|result| graph.push(result, &[tuple])).collect();
                    tuple
                }
                Op::Result(number, _) if traced[node.operands[0]].op.is_control_flow() => results[*number],
                _ => graph.push_renamed(node, &renamed),
            };
        }
        graph.outputs = traced.outputs.iter().map(|&output| renamed[output]).collect();
        body
    }
}
