//! Fuses a half-precision product with the elementwise ops that follow it: a bias, an activation or its gradient, a residual sum.
//!
//! XLA's own fusion of a product stops at the first op with a second operand. The product is then written and read back, in `f32`
//! if a bias is still to be added. A call of a function named [`Function::FUSED_PRODUCT`] is one kernel. No result changes.

use std::collections::BTreeSet;

use indexmap::IndexMap;
use rustc_hash::FxHashMap;

use crate::ir::{Binary, Dot, Function, Graph, Id, Op, PerNode, Readers, Unary};
use crate::transform::prune;
use crate::types::{Axes, DType, Shape, Type};

/// The most ops that one kernel has after its product.
const MAX_OPS: usize = 64;
/// No side of a product is over this many times shorter than that of the least square.
const MAX_ASPECT: usize = 16;

/// For the products whose result is at least a square with sides of `min_side`.
pub fn fuse_epilogues(graph: &Graph, min_side: usize) -> Graph {
    let graph = &prune(graph).0;
    let readers = graph.readers();
    let mut is_taken = graph.per_node(false);
    let mut epilogues = FxHashMap::default();
    for (id, _) in graph.iter().filter(|&(id, _)| is_matrix_product(graph, id, min_side)) {
        if let Some(epilogue) = Epilogue::of(graph, &readers, &is_taken, id) {
            epilogue.members.iter().for_each(|&member| is_taken[member] = true);
            epilogues.insert(epilogue.root, epilogue);
        }
    }
    let fused = graph.map_nodes(|new, id, renamed| match epilogues.get(&id) {
        Some(epilogue) => epilogue.push(graph, new, renamed),
        None => new.push_renamed(&graph[id], renamed),
    });
    prune(&fused).0
}

/// Whether it multiplies rows in half precision by a matrix that is stored.
fn is_matrix_product(graph: &Graph, id: Id, min_side: usize) -> bool {
    let node = &graph[id];
    let Op::Dot(dot) = &node.op else { return false };
    let [rows, matrix] = [0, 1].map(|side| &graph[node.operands[side]].ty);
    rows.dtype.is_half()
        && rows.rank() >= 2
        && matrix.rank() == 2
        && dot.batch[0].is_empty()
        && dot.contract[0] == Axes::from([rows.rank() - 1])
        && as_matrix(rows).iter().chain(&matrix.shape).all(|&size| size * MAX_ASPECT >= min_side)
        && node.ty.elements() >= min_side * min_side
}

struct Epilogue {
    product: Id,
    /// The last op.
    root: Id,
    /// All the ops after the product. Nothing else reads any but the root.
    members: BTreeSet<Id>,
}

impl Epilogue {
    /// The longest that ends in half precision and pays.
    fn of(graph: &Graph, readers: &Readers, is_taken: &PerNode<bool>, product: Id) -> Option<Epilogue> {
        let joins = |id: Id| !is_taken[id] && fits(graph, id, &graph[product].ty);
        let mut members = BTreeSet::new();
        let mut longest = None;
        let mut unread: BTreeSet<Option<Id>> = readers[product].iter().copied().collect();
        while let Some(Some(id)) = unread.pop_first().filter(|_| members.len() < MAX_OPS)
            && joins(id)
        {
            members.insert(id);
            // Where a single value is all that is left to read, the kernel could end.
            if unread.is_empty() && graph[id].ty.dtype.is_half() {
                let mut epilogue = Epilogue { product, root: id, members: members.clone() };
                epilogue.take_own_operands(graph, readers, joins);
                if epilogue.pays(graph) {
                    longest = Some(epilogue);
                }
            }
            unread.extend(&readers[id]);
        }
        longest
    }

    fn operands<'a>(&'a self, graph: &'a Graph) -> impl Iterator<Item = Id> + 'a {
        self.members.iter().flat_map(|&id| graph[id].operands.iter().copied())
    }

    /// Adds the ops that only its members read, such as the derivative of an activation.
    fn take_own_operands(&mut self, graph: &Graph, readers: &Readers, joins: impl Fn(Id) -> bool) {
        let mut candidates = BTreeSet::from_iter(self.operands(graph));
        while let Some(id) = candidates.pop_last() {
            let is_own = readers[id].iter().all(|reader| reader.is_some_and(|it| self.members.contains(&it)));
            if is_own && joins(id) && self.members.len() < MAX_OPS && self.members.insert(id) {
                candidates.extend(&graph[id].operands);
            }
        }
    }

    /// Whether it has an op that XLA would not fuse itself, and no `f32` array would be written just for it to read.
    fn pays(&self, graph: &Graph) -> bool {
        let is_written = |id: Id| {
            !self.members.contains(&id) && graph[id].op.is_elementwise() && graph[id].ty.dtype == DType::F32
        };
        self.members.iter().any(|&id| graph[id].operands.len() > 1) && !self.operands(graph).any(is_written)
    }

    /// In the function, every array is a matrix.
    fn push(&self, graph: &Graph, new: &mut Graph, renamed: &PerNode<Id>) -> Id {
        let product = &graph[self.product];
        let mut body =
            Body { graph: Graph::default(), arguments: IndexMap::new(), shape: as_matrix(&product.ty) };
        let Op::Dot(dot) = &product.op else { unreachable!("it is a matrix product") };
        let factors = [0, 1].map(|side| {
            let id = product.operands[side];
            body.input(new, renamed[id], as_matrix(&graph[id].ty))
        });
        let dot = Dot { contract: [[1].into(), dot.contract[1]], ..*dot };
        let mut values = FxHashMap::from_iter([(self.product, body.graph.push(Op::Dot(dot), &factors))]);
        for &id in &self.members {
            let mut operands = Vec::new();
            for &operand in &graph[id].operands {
                operands.push(*values.entry(operand).or_insert_with(|| body.outside(new, renamed[operand])));
            }
            let op = &graph[id].op;
            values.insert(
                id,
                if let Op::Reshape(_) = op { operands[0] } else { body.graph.push(op.clone(), &operands) },
            );
        }
        body.graph.outputs = vec![values[&self.root]];
        let function = Function::new(Function::FUSED_PRODUCT, body.graph, None).expect("it calls nothing");
        let result =
            new.push(Op::Call(function), &Vec::from_iter(body.arguments.into_values().map(|it| it.0)));
        new.push(Op::Reshape(graph[self.root].ty.shape.clone()), &[result])
    }
}

/// Whether the op works on the elements of a product of this type, and Triton has it.
fn fits(graph: &Graph, id: Id, product: &Type) -> bool {
    use {Binary::*, Unary::*};
    let node = &graph[id];
    let is_supported = |ty: &Type| matches!(ty.dtype, DType::F16 | DType::BF16 | DType::F32 | DType::Bool);
    let is_elementwise = match node.op {
        Op::Reshape(_) | Op::Convert(_) | Op::Compare(_) | Op::Select => true,
        Op::Unary(Neg | Abs | Sign | Exp | Log | Tanh | Erf)
        | Op::Binary(Add | Sub | Mul | Div | Max | Min) => node.ty.dtype.is_float(),
        _ => false,
    };
    let types = graph.types_of(&node.operands);
    is_elementwise
        && types
            .into_iter()
            .chain([&node.ty])
            .all(|ty| is_supported(ty) && as_matrix(ty) == as_matrix(product))
}

/// With all axes but the last as one.
fn as_matrix(ty: &Type) -> Shape {
    let (columns, rows) = ty.shape.split_last().unwrap_or((&1, &[]));
    Shape::from_slice(&[rows.iter().product(), *columns])
}

struct Body {
    graph: Graph,
    /// For a node of the outer graph in some shape, the argument and the input that takes that.
    arguments: IndexMap<(Id, Shape), (Id, Id)>,
    /// That of the product.
    shape: Shape,
}

impl Body {
    fn input(&mut self, outer: &mut Graph, id: Id, shape: Shape) -> Id {
        let id = outer.unreshaped(id);
        let add = || {
            let argument = outer.push(Op::Reshape(shape.clone()), &[id]);
            (argument, self.graph.push_input(outer[argument].ty.clone()))
        };
        self.arguments.entry((id, shape.clone())).or_insert_with(add).1
    }

    /// A value that the function does not compute. A number or a row is repeated inside it.
    fn outside(&mut self, outer: &mut Graph, id: Id) -> Id {
        let node = outer[id].clone();
        let last = Axes::from([node.ty.rank().saturating_sub(1)]);
        let (source, axes) = match node.op {
            Op::Constant(bits, _) => {
                return self.graph.push(Op::Constant(bits, Type::new(node.ty.dtype, &self.shape)), &[]);
            }
            Op::Scalar(number, _) => {
                (outer.push(Op::Scalar(number, Type::scalar(node.ty.dtype)), &[]), Axes::default())
            }
            Op::Broadcast { axes, .. } if axes.is_empty() => (node.operands[0], axes),
            Op::Broadcast { axes, .. } if axes == last => (node.operands[0], [1].into()),
            _ => return self.input(outer, id, self.shape.clone()),
        };
        // Casting a bias would be a kernel of its own.
        let is_cast = |id: Id| {
            matches!(outer[id].op, Op::Convert(_))
                && outer[outer[id].operands[0]].ty.dtype.widened() == DType::F32
        };
        let casts = Vec::from_iter(std::iter::successors(Some(source), |&id| {
            is_cast(id).then(|| outer[id].operands[0])
        }));
        let mut value = self.input(outer, casts[casts.len() - 1], axes.sizes(&self.shape));
        for &cast in casts.iter().rev().skip(1) {
            value = self.graph.push(outer[cast].op.clone(), &[value]);
        }
        self.graph.push(Op::Broadcast { axes, shape: self.shape.clone() }, &[value])
    }
}
