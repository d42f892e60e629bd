//! The only ways to make a graph or a function. Each checks what it is given.

use std::sync::Arc;

use super::Origin;
use super::{Attributes, Binary, Fingerprint, Function, Graph, Id, Node, Op, Operands, PerNode, infer};
use crate::types::{Axes, DType, Quantization, Type};

/// Walks recurse into callees, so this bounds their stack.
const MAX_DEPTH: usize = 64;

impl Graph {
    pub fn try_push(&mut self, op: Op, operands: &[Id]) -> Result<Id, String> {
        let ty = infer(&op, &self.types_of(operands))?;
        if let Op::Result(number, ty) = &op {
            if self[operands[0]].op.result_type(*number).as_ref() != Some(ty) {
                return Err(format!("result: the operand must be a tuple whose array {number} is {ty}"));
            }
        } else if operands.iter().any(|&id| self[id].op.is_tuple()) {
            return Err(format!("{}: only `result` can read a tuple", op.name()));
        }
        match op {
            Op::Input(number, _) if number != self.inputs.len() => {
                return Err(format!("input: expected number {}, got {number}", self.inputs.len()));
            }
            Op::Input(..) => self.inputs.push(self.nodes.next_key()),
            Op::Scalar(number, _) | Op::Scalars(number, _) if number >= u32::MAX as usize => {
                return Err(format!("scalar: number {number} is too large"));
            }
            Op::Scalar(number, _) => self.scalars = self.scalars.max(number + 1),
            Op::Scalars(first, _) => self.scalars = self.scalars.max(first + ty.elements()),
            _ => {}
        }
        let origin = self.next_origin.or_else(|| self[*operands.iter().max()?].origin);
        Ok(self.nodes.push(Node { op, operands: Operands::from_slice(operands), ty, origin }))
    }

    /// Gives this origin to the nodes that are pushed next. With none, each takes that of its latest operand.
    pub fn attribute_to(&mut self, origin: Option<Origin>) {
        self.next_origin = origin;
    }

    /// Pushes another graph's node on these operands, with its origin.
    pub fn push_copy(&mut self, node: &Node, operands: &[Id]) -> Id {
        let id = self.push(node.op.clone(), operands);
        self.nodes[id].origin = node.origin.or(self[id].origin);
        id
    }

    /// For passes, in which an ill-typed node is a bug.
    #[track_caller]
    pub fn push(&mut self, op: Op, operands: &[Id]) -> Id {
        self.try_push(op, operands).expect("passes build only well-typed nodes")
    }

    pub fn push_input(&mut self, ty: Type) -> Id {
        self.push(Op::Input(self.inputs.len(), ty), &[])
    }

    /// `x` in this dtype. Nothing is pushed if it already has it.
    pub fn convert(&mut self, x: Id, dtype: DType) -> Id {
        if self[x].ty.dtype == dtype { x } else { self.push(Op::Convert(dtype), &[x]) }
    }

    /// Pushes another graph's node, given what each of that graph's nodes has become here.
    pub fn push_renamed(&mut self, node: &Node, renamed: &PerNode<Id>) -> Id {
        self.push_copy(node, &node.operands.iter().map(|&id| renamed[id]).collect::<Operands>())
    }

    /// Pushes an op, and gives each of its arrays.
    pub fn push_results(&mut self, op: Op, operands: &[Id]) -> Vec<Id> {
        let id = self.push(op.clone(), operands);
        if op.is_tuple() { op.results().map(|result| self.push(result, &[id])).collect() } else { vec![id] }
    }

    /// The bits that [`Op::Random`] has at these row-major positions.
    pub fn push_random_at(&mut self, key: Id, positions: Id) -> Id {
        let counters = self.convert(positions, DType::U64);
        let keys = self
            .push(Op::Broadcast { axes: Axes::default(), shape: self[counters].ty.shape.clone() }, &[key]);
        let blocks = self.push(Op::Binary(Binary::Threefry), &[keys, counters]);
        self.convert(blocks, DType::U32)
    }

    /// `x`, written to memory once `after` have been.
    pub fn push_unfused(&mut self, x: Id, after: &[Id]) -> Id {
        let operands = [&[x], after].concat();
        let mut identity = Graph::default();
        for &operand in &operands {
            identity.push_input(self[operand].ty.clone());
        }
        identity.outputs = vec![identity.inputs()[0]];
        let function = Function::new(Function::UNFUSED, identity, None).expect("it calls nothing");
        self.push(Op::Call(function), &operands)
    }

    /// Pushes another graph's nodes, but for those that `replace` gives a value, and returns its outputs.
    pub fn push_graph(
        &mut self,
        other: &Graph,
        mut replace: impl FnMut(&mut Graph, &Op) -> Option<Id>,
    ) -> Vec<Id> {
        let mut renamed = PerNode::with_capacity(other.len());
        let outer = self.next_origin;
        for (_, node) in other.iter() {
            self.attribute_to(node.origin.or(outer));
            renamed.push(replace(self, &node.op).unwrap_or_else(|| self.push_renamed(node, &renamed)));
        }
        self.attribute_to(outer);
        other.outputs.iter().map(|&output| renamed[output]).collect()
    }

    /// This graph with its run-time scalars as constants.
    pub fn with_scalars(&self, bits: &[u64]) -> Graph {
        self.map_nodes(|new, id, renamed| match &self[id].op {
            Op::Scalar(number, ty) => new.push(Op::Constant(bits[*number], ty.clone()), &[]),
            _ => new.push_renamed(&self[id], renamed),
        })
    }

    /// A graph with the inputs of this one, which gives zeros of the types of its outputs.
    pub fn giving_zeros(&self) -> Graph {
        let mut new = Graph::default();
        for ty in self.parameter_types() {
            new.push_input(ty);
        }
        new.outputs = self.output_types().into_iter().map(|ty| new.push(Op::Constant(0, ty), &[])).collect();
        new
    }

    /// A new graph in which each node is what `replace` pushes for it, given what the earlier ones have become.
    pub fn map_nodes(&self, mut replace: impl FnMut(&mut Graph, Id, &PerNode<Id>) -> Id) -> Graph {
        let (mut new, mut renamed) = (Graph::default(), PerNode::with_capacity(self.len()));
        for (id, node) in self.iter() {
            new.attribute_to(node.origin);
            renamed.push(replace(&mut new, id, &renamed));
        }
        new.attribute_to(None);
        new.outputs = self.outputs.iter().map(|&output| renamed[output]).collect();
        assert!(
            new.types_of(&new.outputs) == self.types_of(&self.outputs),
            "a pass changed an output's type"
        );
        new
    }
}

impl Function {
    /// The name of a function whose custom gradient could not be traced. Differentiating it is an error.
    pub const UNKNOWN_GRADIENT: &str = "unknown_gradient";

    /// The name of a function that stands for a layer's `forward`, a backward pass or an update. After its results it gives every value that it
    /// computes, so that its own gradient can read them.
    pub const MACRO: &str = "macro";

    /// The name of a scan's body whose iterations are independent, but for the totals that they add to, and are all to run at once.
    pub const MAP: &str = "map";

    /// The name of a function of `(x, positions, rows)`, which gives `x` with those rows at those positions. The last for a position stays.
    pub const PUT_ROWS: &str = "put_rows";

    /// The name of a function that XLA must not inline, so that nothing fuses across its calls.
    pub const UNFUSED: &str = "unfused";

    /// The name of a function that is one kernel: a product of two matrices, and elementwise ops on its result.
    pub const FUSED_PRODUCT: &str = "fused_product";

    /// The name of a function that is one kernel: reductions of rows and elementwise ops, which give other rows.
    pub const FUSED_ROWS: &str = "fused_rows";

    /// The name of a function that is one kernel: a sum of a few thousand terms at most, and the ops that give them.
    pub const FUSED_SUM: &str = "fused_sum";

    /// For passes that run once the gradients have been taken.
    pub fn with_body(&self, body: Graph) -> Arc<Function> {
        Function::with_attributes(&self.name, self.attributes.clone(), body, None)
            .expect("a pass nests functions no deeper")
    }

    /// A [macro](Function::MACRO) whose results are the body's outputs.
    pub fn new_macro(mut body: Graph) -> Result<Arc<Function>, String> {
        let values = Vec::from_iter(body.iter().filter(|(_, node)| !node.op.is_tuple()).map(|(id, _)| id));
        body.outputs.extend(values);
        Function::new(Function::MACRO, body, None)
    }

    pub fn new(name: &str, body: Graph, gradient: Option<Arc<Function>>) -> Result<Arc<Function>, String> {
        Function::with_attributes(name, Attributes::default(), body, gradient)
    }

    pub fn with_attributes(
        name: &str,
        attributes: Attributes,
        body: Graph,
        gradient: Option<Arc<Function>>,
    ) -> Result<Arc<Function>, String> {
        if body.outputs.iter().any(|&id| body[id].op.is_tuple()) {
            return Err(format!("{name}: a function cannot return a tuple as one result"));
        }
        if body.scalars > 0 || body.iter().any(|(_, node)| node.op.is_collective()) {
            return Err(format!("{name}: a function can hold no run-time scalar and no collective"));
        }
        if gradient.as_ref().is_some_and(|gradient| !is_gradient_of(&gradient.body, &body)) {
            return Err(format!("{name}: each gradient must have the type of what it is the gradient of"));
        }
        let depth = 1 + body.callees().chain(&gradient).map(|callee| callee.depth).max().unwrap_or(0);
        if depth > MAX_DEPTH {
            return Err(format!("{name}: functions can nest at most {MAX_DEPTH} deep"));
        }
        let fingerprint = Fingerprint::of(&(name, &attributes, &body, &gradient));
        Ok(Arc::new(Function {
            name: name.into(),
            attributes,
            meshes: body.meshes(),
            has_checks: body.has_checks(),
            body,
            gradient,
            fingerprint,
            depth,
            dequantizes: Quantization::ALL.into_iter().find(|it| it.function_name() == name),
        }))
    }
}

fn is_gradient_of(gradient: &Graph, body: &Graph) -> bool {
    let ([result], operands) = (&body.types_of(&body.outputs)[..], body.types_of(&body.inputs)) else {
        return false;
    };
    gradient.types_of(&gradient.inputs)[..] == [&[*result; 2], &operands[..]].concat()
        && operands.starts_with(&gradient.types_of(&gradient.outputs))
}
