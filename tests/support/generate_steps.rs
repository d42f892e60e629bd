//! Makes a program more like a training step: with its backward pass, and repeated as a loop would repeat it.

use markstep::internals::*;

use super::generate::{Generator, LARGE_SIZES, Program, Values};
use super::generate_ops::THEMES;

/// A few ops of one theme, often with their gradients.
pub fn step(bytes: &[u8], values: Values, is_large: bool) -> Program {
    let mut generator = Generator::new(bytes, values);
    generator.kinds = generator.pick(THEMES);
    if is_large {
        generator.sizes = LARGE_SIZES;
    }
    generator.step()
}

/// `body` many times over. Each input is shared, or new for each copy, or a result of the copy before.
pub fn repeated(body: &Program, bytes: &[u8], values: Values) -> Program {
    let (mut generator, graph) = (Generator::new(bytes, values), &body.graph);
    let (copies, is_chain) = (48 + generator.below(16), generator.below(2) == 0);
    let is_shared: Vec<bool> = graph.inputs().iter().map(|_| generator.below(3) == 0).collect();
    let (mut previous, mut outputs): (Vec<Option<Id>>, _) = (vec![None; graph.len()], Vec::new());
    for copy in 0..copies {
        previous = generator.splice(graph, |generator, number| {
            let (id, input) = (graph.inputs()[number], &body.inputs[number]);
            let carry = graph.outputs.iter().find(|&&output| is_chain && graph[output].ty == *input.ty());
            let reused = previous[if is_shared[number] { id } else { *carry.unwrap_or(&id) }.index()];
            reused.filter(|_| is_shared[number] || carry.is_some()).or_else(|| {
                let bits: Vec<u64> = input.bits().collect();
                let rotated = bits.iter().copied().cycle().skip(copy);
                generator.given(Literal::from_bits(input.ty().clone(), rotated).unwrap())
            })
        });
        outputs.extend(graph.outputs.iter().filter_map(|id| previous[id.index()]));
    }
    outputs.sort();
    outputs.dedup();
    let mut program = generator.program;
    (program.graph.outputs, program.scalars) = (outputs, body.scalars.clone());
    program
}

/// A `While` has none, and a scan only if it stacks the carries that each iteration began with.
fn has_gradient(graph: &Graph) -> bool {
    graph.iter().all(|(_, node)| match &node.op {
        Op::While(_) => false,
        Op::Scan(function, scan) => {
            let body = &function.body;
            body.outputs[scan.carries..].ends_with(&body.inputs()[..scan.carries]) && has_gradient(body)
        }
        op => op.functions().iter().all(|function| has_gradient(&function.body)),
    })
}

impl Generator<'_> {
    /// A few ops, often with their gradients.
    pub fn step(mut self) -> Program {
        let ops = 2 + self.below(7);
        let has_gradients = self.below(3) == 0;
        self.grow(ops);
        if has_gradients {
            self.differentiate();
        }
        // A leaf that nothing reads tests nothing, and costs a compile.
        let mut program = self.finish();
        let graph = &mut program.graph;
        graph.outputs = graph.outputs.iter().copied().filter(|&id| !graph[id].operands.is_empty()).collect();
        program
    }

    pub fn given(&mut self, input: Literal) -> Option<Id> {
        let id = self.push(Op::Input(self.program.inputs.len(), input.ty().clone()), &[])?;
        self.program.inputs.push(input);
        Some(id)
    }

    /// Adds the gradients of the latest float.
    fn differentiate(&mut self) -> Option<()> {
        let mut forward = self.program.graph.clone();
        // The backward pass of a loop or a branch has sums whose size the generator does not bound.
        let is_unbounded =
            self.values == Values::Finite && forward.iter().any(|(_, node)| node.op.is_tuple());
        if is_unbounded || !has_gradient(&forward) {
            return None;
        }
        let (output, node) = self.program.graph.iter().rfind(|(_, node)| node.ty.dtype.is_float())?;
        forward.outputs = vec![output];
        let leaves = forward.iter().filter(|(_, node)| node.operands.is_empty()).map(|(id, _)| id);
        let inputs: Vec<Id> = leaves.chain([self.input(node.ty.clone(), false)?]).collect();
        self.splice(&backward_pass(&forward), |_, number| Some(inputs[number]));
        Some(())
    }

    /// Adds the nodes of `graph` that are not here already, and gives what each became, unless it was refused.
    fn splice(
        &mut self,
        graph: &Graph,
        mut input: impl FnMut(&mut Self, usize) -> Option<Id>,
    ) -> Vec<Option<Id>> {
        let mut ids: Vec<Option<Id>> = Vec::new();
        for (_, node) in graph.iter() {
            let operands: Option<Vec<Id>> = node.operands.iter().map(|id| ids[id.index()]).collect();
            ids.push(operands.and_then(|operands| {
                if let Op::Input(number, _) = node.op {
                    return input(self, number);
                }
                let is_same =
                    |(_, other): &(Id, &Node)| other.operands[..] == operands && other.op == node.op;
                let existing = self.program.graph.iter().find(is_same).map(|(id, _)| id);
                existing.or_else(|| self.push(node.op.clone(), &operands))
            }));
        }
        ids
    }
}

impl Program {
    /// Adds `other`, with its own inputs, scalars and outputs.
    pub fn append(&mut self, other: &Program) {
        let mut ids: Vec<Id> = Vec::new();
        for (_, node) in other.graph.iter() {
            let op = match &node.op {
                Op::Input(number, ty) => Op::Input(self.inputs.len() + number, ty.clone()),
                Op::Scalar(number, ty) => Op::Scalar(self.scalars.len() + number, ty.clone()),
                op => op.clone(),
            };
            let operands: Vec<Id> = node.operands.iter().map(|id| ids[id.index()]).collect();
            ids.push(self.graph.push(op, &operands));
        }
        self.graph.outputs.extend(other.graph.outputs.iter().map(|id| ids[id.index()]));
        self.inputs.extend_from_slice(&other.inputs);
        self.scalars.extend_from_slice(&other.scalars);
    }
}
