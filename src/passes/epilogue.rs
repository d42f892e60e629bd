//! Fuses a half-precision product with the elementwise ops that follow it: a bias, an activation or its gradient, a residual sum.
//!
//! XLA's own fusion of a product stops at the first op with a second operand. The product is then written and read back, in `f32`
//! if a bias is still to be added. A call of a function named [`Function::FUSED_PRODUCT`] is one kernel. No result changes.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::fusion::Fusion;
use crate::ir::{Binary, Dot, Function, Graph, Id, Op, PerNode, Readers, Unary};
use crate::target::{FusionLimits, Target};
use crate::transform::prune;
use crate::types::{Axes, DType, Shape, Type};

pub fn fuse_epilogues(graph: &Graph, target: &Target, limits: FusionLimits) -> Graph {
    let graph = &prune(graph).0;
    let readers = graph.readers();
    let mut is_taken = graph.per_node(false);
    let mut epilogues = FxHashMap::default();
    for (id, _) in graph.iter().filter(|&(id, _)| is_matrix_product(graph, id, limits)) {
        if let Some(epilogue) = Epilogue::of(graph, &readers, &is_taken, id, target.max_fused_ops) {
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
fn is_matrix_product(graph: &Graph, id: Id, limits: FusionLimits) -> bool {
    let node = &graph[id];
    let Op::Dot(dot) = &node.op else { return false };
    let [rows, matrix] = [0, 1].map(|side| &graph[node.operands[side]].ty);
    rows.dtype.is_half()
        && rows.rank() >= 2
        && matrix.rank() == 2
        && dot.batch[0].is_empty()
        && dot.contract[0] == Axes::from([rows.rank() - 1])
        && as_matrix(rows).iter().chain(&matrix.shape).all(|&size| size >= limits.min_side)
        && node.ty.elements() >= limits.min_elements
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
    fn of(
        graph: &Graph,
        readers: &Readers,
        is_taken: &PerNode<bool>,
        product: Id,
        max_ops: usize,
    ) -> Option<Epilogue> {
        let joins = |id: Id| !is_taken[id] && fits(graph, id, &graph[product].ty);
        let mut members = BTreeSet::new();
        let mut longest = None;
        let mut unread: BTreeSet<Option<Id>> = readers[product].iter().copied().collect();
        while let Some(Some(id)) = unread.pop_first().filter(|_| members.len() < max_ops)
            && joins(id)
        {
            members.insert(id);
            // Where a single value is all that is left to read, the kernel could end.
            if unread.is_empty() && graph[id].ty.dtype.is_half() {
                let mut epilogue = Epilogue { product, root: id, members: members.clone() };
                epilogue.take_own_operands(graph, readers, max_ops, joins);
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
    fn take_own_operands(
        &mut self,
        graph: &Graph,
        readers: &Readers,
        max_ops: usize,
        joins: impl Fn(Id) -> bool,
    ) {
        let mut candidates = BTreeSet::from_iter(self.operands(graph));
        while let Some(id) = candidates.pop_last() {
            let is_own = readers[id].iter().all(|reader| reader.is_some_and(|it| self.members.contains(&it)));
            if is_own && joins(id) && self.members.len() < max_ops && self.members.insert(id) {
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
        let mut fusion = Fusion::default();
        let Op::Dot(dot) = &product.op else { unreachable!("it is a matrix product") };
        let factors = [0, 1].map(|side| import(&mut fusion, new, renamed[product.operands[side]]));
        let dot = Dot { contract: [[1].into(), dot.contract[1]], ..*dot };
        let mut values = FxHashMap::from_iter([(self.product, fusion.body.push(Op::Dot(dot), &factors))]);
        for &id in &self.members {
            let mut operands = Vec::new();
            for &operand in &graph[id].operands {
                operands.push(
                    *values.entry(operand).or_insert_with(|| spread(&mut fusion, new, renamed[operand])),
                );
            }
            let op = &graph[id].op;
            let own =
                if let Op::Reshape(_) = op { operands[0] } else { fusion.body.push(op.clone(), &operands) };
            values.insert(id, own);
        }
        fusion.call(new, Function::FUSED_PRODUCT, values[&self.root], graph[self.root].ty.shape.clone())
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

/// A value of the `outer` graph, as a matrix in memory.
fn import(fusion: &mut Fusion, outer: &mut Graph, id: Id) -> Id {
    let shape = as_matrix(&outer[id].ty);
    // A reshape keeps a run-time scalar an array.
    let stored = outer.push(Op::Reshape(shape.clone()), &[id]);
    fusion.input(outer, stored, shape)
}

/// As [`import`], but a number or a row is repeated inside the function.
fn spread(fusion: &mut Fusion, outer: &mut Graph, id: Id) -> Id {
    let node = outer[id].clone();
    let shape = as_matrix(&node.ty);
    let last = Axes::from([node.ty.rank().saturating_sub(1)]);
    let (source, axes) = match node.op {
        Op::Constant(bits, _) => {
            return fusion.body.push(Op::Constant(bits, Type::new(node.ty.dtype, &shape)), &[]);
        }
        Op::Scalar(..) => (id, Axes::default()),
        Op::Broadcast { axes, .. } if axes.is_empty() => (node.operands[0], axes),
        Op::Broadcast { axes, .. } if axes == last => (node.operands[0], [1].into()),
        _ => return import(fusion, outer, id),
    };
    // Casting a bias would be a kernel of its own.
    let is_cast = |id: Id| {
        matches!(outer[id].op, Op::Convert(_))
            && outer[outer[id].operands[0]].ty.dtype.widened() == DType::F32
    };
    let casts =
        Vec::from_iter(std::iter::successors(Some(source), |&id| is_cast(id).then(|| outer[id].operands[0])));
    let mut value = fusion.input(outer, casts[casts.len() - 1], axes.sizes(&shape));
    for &cast in casts.iter().rev().skip(1) {
        value = fusion.body.push(outer[cast].op.clone(), &[value]);
    }
    let axes = if fusion.body[value].ty.rank() == 0 { Axes::default() } else { axes };
    fusion.body.push(Op::Broadcast { axes, shape }, &[value])
}
