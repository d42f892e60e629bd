//! The IR's data. It shares a file because it is recursive: a call holds a function, whose graph holds ops.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};
use std::ops::Index;
use std::sync::Arc;

use cranelift_entity::{PrimaryMap, entity_impl};
use smallvec::SmallVec;

use super::{
    Attributes, Binary, Check, Collective, Comparison, Conv, Dot, Fingerprint, Indexing, Kernel, Origin,
    Reduction, Scan, Unary,
};
use crate::types::{Axes, DType, Quantization, Shape, Sharding, Type};

/// Each variant's comment lists its operands, and is the definition that the interpreter, the lowering and the rewrite
/// rules all follow.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Op {
    /// The graph's input with this number.
    Input(usize, Type),
    /// Every element is the run-time scalar with this number. All scalars share one device parameter.
    Scalar(usize, Type),
    /// The elements are the run-time scalars from this number on.
    Scalars(usize, Type),
    /// Every element has this bit pattern.
    Constant(u64, Type),
    /// Every element is its own index along this axis.
    Iota(usize, Type),
    /// `(key: u64)`: `u32`s, each the low half of the Threefry block at its row-major position.
    Random(Shape),

    Unary(Unary),
    Binary(Binary),
    Compare(Comparison),
    /// `(condition, if_true, if_false)`
    Select,
    Convert(DType),

    /// `(x)`: axis `i` of `x` becomes axis `axes[i]` of `shape`, and `x` repeats along the others.
    Broadcast {
        axes: Axes,
        shape: Shape,
    },
    Reshape(Shape),
    /// `(x)`: axis `i` of the result is axis `order[i]` of `x`.
    Transpose(Axes),
    Reverse(Axes),
    /// `(x)`: `len` elements along `axis`, `stride` apart.
    Slice {
        axis: usize,
        start: usize,
        len: usize,
        stride: usize,
    },
    /// `(x, fill)`: `fill`, a scalar, goes before, after and between the elements along `axis`.
    Pad {
        axis: usize,
        low: usize,
        high: usize,
        interior: usize,
    },
    /// `(x, ...)`: joins one or more arrays along this axis.
    Concat(usize),
    /// `(x, start)`: `start` is clamped so that the slice fits.
    DynamicSlice {
        axis: usize,
        len: usize,
    },
    /// `(x, update, start)`: `start` is clamped so that the update fits.
    DynamicUpdate(usize),
    /// `(x, indices)`: indices are clamped into range.
    Gather(Indexing),
    /// `(x, indices, updates)`: adds `updates` where `Gather` would read them. An index out of range is skipped.
    ScatterAdd(Indexing),
    /// As `ScatterAdd`, but each place keeps the greatest value, or a NaN.
    ScatterMax(Indexing),

    /// `(x)`: removes the axes. An empty reduction gives its identity.
    Reduce(Reduction, Axes),
    /// `(x)`: inclusive running sum.
    Cumsum(usize),
    /// `(x)`: the `i64` positions that sort `x` stably. NaN is greater than every number.
    Argsort {
        axis: usize,
        descending: bool,
        /// It gives only this many.
        first: Option<usize>,
    },
    /// `(lhs, rhs)`, of one dtype. Its `Numerics` say how it rounds, as a convolution's do.
    Dot(Dot),
    /// `(x: [batch, spatial.., in], kernel: [spatial.., in / groups, out])` gives `[batch, spatial.., out]`.
    Conv(Conv),

    /// `(x, ...)`: the function's result, or a tuple unless it has exactly one.
    Call(Arc<Function>),
    /// `(carries.., stacks.., shared..)`: calls the function on the carries, a row of each stack and the shared operands. It
    /// gives the next carries and some rows. The tuple is of the last carries, and of those rows stacked.
    Scan(Arc<Function>, Scan),
    /// `(carries.., shared..)`: while the first function gives true, the second gives new carries. The tuple is of the last.
    While([Arc<Function>; 2]),
    /// `(predicate, x, ...)`: the tuple of the first function's results if the predicate holds, and else of the second's.
    Cond([Arc<Function>; 2]),
    /// `(tuple)`: its array with this number.
    Result(usize, Type),
    /// `(x)`: `x`, through which no gradient flows.
    StopGradient,
    /// `(x)`: `x`. If an element is not as required, all that depends on this is an error. The first pass turns these into
    /// primitives and outputs.
    Check(Check),
    /// `(x, after)`: `x`, but opaque to every optimizer, and not available until `after` is.
    Barrier,
    /// `(x)`: `x`, spread over devices in this way. A target that partitions no program leaves it where it is.
    Shard(Arc<Sharding>),
    /// `(x)`: combines every member's `x`. The others wait for it, so it runs even if nothing reads it, and a
    /// graph's collectives run in their order.
    Collective(Collective),
    /// `(x, ...)`: the result of a target's kernel, or a tuple unless it has exactly one. Only the last pass makes these, and no
    /// interpreter runs them.
    Kernel(Arc<Kernel>),
}

/// A node's position in its graph.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(u32);
entity_impl!(Id, "%");

/// A value for each node of a graph.
pub type PerNode<T> = PrimaryMap<Id, T>;

/// For each node, those that read it. An output has `None` among them.
pub type Readers = PerNode<Vec<Option<Id>>>;

pub type Operands = SmallVec<[Id; 4]>;

#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    pub operands: Operands,
    pub ty: Type,
    /// `None` in a function that many lines share. That of its call then applies.
    pub origin: Option<Origin>,
}

/// From inputs and run-time scalars to outputs. Inputs are numbered in the order they appear.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub(super) nodes: PerNode<Node>,
    pub(super) inputs: Vec<Id>,
    pub(super) scalars: usize,
    pub outputs: Vec<Id>,
    /// That of the nodes that are pushed next.
    pub(super) next_origin: Option<Origin>,
}

/// A graph that depends on its inputs alone, so has no run-time scalar and no collective. Functions are compared by their fingerprints.
#[derive(Debug)]
pub struct Function {
    /// A target may claim it by this name, and must then compute what the body does.
    pub name: String,
    pub attributes: Attributes,
    pub body: Graph,
    /// Replaces the body's own. It takes the result's gradient, the result and the operands, and gives the gradients of as
    /// many of the operands as have one, which are the first.
    pub gradient: Option<Arc<Function>>,
    pub(super) fingerprint: Fingerprint,
    /// How deeply functions nest in it, itself included.
    pub(super) depth: usize,
    pub(super) has_checks: bool,
    /// The devices of its shardings, or those of its callees, without repeats.
    pub(super) meshes: Vec<Arc<[usize]>>,
    /// The format of the blocks that it decodes, if its name says that it does.
    pub dequantizes: Option<Quantization>,
}

impl Function {
    /// Whether it or a callee shards a value.
    pub fn has_meshes(&self) -> bool {
        !self.meshes.is_empty()
    }

    /// Its [key](Attributes::CUSTOM_KERNEL), if it is a call of a user's kernel.
    pub fn custom_kernel(&self) -> Option<&str> {
        self.attributes.text(Attributes::CUSTOM_KERNEL)
    }

    /// Whether it is such a call, and [has no body](Attributes::OPAQUE) to speak of.
    pub fn is_opaque(&self) -> bool {
        self.attributes.has_flag(Attributes::OPAQUE)
    }

    /// If it is such a call on [rows](Attributes::ROW_OPERANDS): how many operands have those, and how many axes make one.
    pub fn rows(&self) -> Option<[usize; 2]> {
        Some([self.attributes.get(Attributes::ROW_OPERANDS)?, self.attributes.get(Attributes::ROW_AXES)?])
    }

    /// What reports call it.
    pub fn label(&self) -> &str {
        match self.custom_kernel() {
            Some(key) => key.rsplit_once('#').map_or(key, |(name, _)| name),
            None => self.name.strip_prefix("markstep_").unwrap_or(&self.name),
        }
    }

    /// Whether its gradient is not that of its body.
    pub fn has_own_gradient(&self) -> bool {
        self.gradient.is_some() || self.name == Function::UNKNOWN_GRADIENT
    }
}

impl Op {
    pub fn is_collective(&self) -> bool {
        matches!(self, Op::Collective(_))
    }

    /// The function, if this is a call of a [macro](Function::MACRO).
    pub fn as_macro(&self) -> Option<&Arc<Function>> {
        match self {
            Op::Call(function) if function.name == Function::MACRO => Some(function),
            _ => None,
        }
    }

    /// Whether it is a check, or holds one.
    pub fn has_checks(&self) -> bool {
        matches!(self, Op::Check(_)) || self.functions().iter().any(|function| function.has_checks)
    }

    pub fn functions(&self) -> &[Arc<Function>] {
        match self {
            Op::Call(function) | Op::Scan(function, _) => std::slice::from_ref(function),
            Op::While(functions) | Op::Cond(functions) => functions,
            _ => &[],
        }
    }
}

impl Graph {
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (Id, &Node)> + ExactSizeIterator {
        self.nodes.iter()
    }

    pub fn inputs(&self) -> &[Id] {
        &self.inputs
    }

    /// How many run-time scalars a caller must supply.
    pub fn scalar_count(&self) -> usize {
        self.scalars
    }

    /// How many device parameters the graph takes: its inputs, and one for all of its scalars.
    pub fn parameter_count(&self) -> usize {
        self.inputs.len() + usize::from(self.scalars > 0)
    }

    /// Those of the inputs, and then that of the vector which holds the scalars' bits.
    pub fn parameter_types(&self) -> Vec<Type> {
        let scalars = (self.scalars > 0).then(|| Type::new(DType::U64, &[self.scalars]));
        self.types_of(&self.inputs).into_iter().cloned().chain(scalars).collect()
    }

    pub fn types_of(&self, ids: &[Id]) -> SmallVec<[&Type; 4]> {
        ids.iter().map(|&id| &self[id].ty).collect()
    }

    pub fn output_types(&self) -> Vec<Type> {
        self.outputs.iter().map(|&id| self[id].ty.clone()).collect()
    }

    pub fn per_node<T: Clone>(&self, value: T) -> PerNode<T> {
        vec![value; self.len()].into()
    }

    /// For each node, whether an output or a collective depends on it.
    pub fn needed(&self) -> PerNode<bool> {
        let mut needed = self.per_node(false);
        self.outputs.iter().for_each(|&output| needed[output] = true);
        for (id, node) in self.iter().rev() {
            needed[id] |= node.op.is_collective();
            if needed[id] {
                node.operands.iter().for_each(|&operand| needed[operand] = true);
            }
        }
        needed
    }

    /// For each node, how often it is an operand or an output.
    pub fn reader_counts(&self) -> PerNode<u32> {
        let mut readers = self.per_node(0);
        self.nodes
            .values()
            .flat_map(|node| &node.operands)
            .chain(&self.outputs)
            .for_each(|&id| readers[id] += 1);
        readers
    }

    pub fn readers(&self) -> Readers {
        let mut readers = self.per_node(Vec::new());
        for (id, node) in self.iter() {
            node.operands.iter().for_each(|&operand| readers[operand].push(Some(id)));
        }
        self.outputs.iter().for_each(|&output| readers[output].push(None));
        readers
    }

    /// Whether the node picks elements from its first operand, and fewer than that has.
    pub fn reads_a_part(&self, id: Id) -> bool {
        let node = &self[id];
        matches!(node.op, Op::Slice { .. } | Op::DynamicSlice { .. } | Op::Gather(_))
            && node.ty.elements() < self[node.operands[0]].ty.elements()
    }

    /// Whether the node casts quantized weights to half precision, which their reader can do as it decodes them.
    pub fn rounds_quantized(&self, id: Id) -> bool {
        let node = &self[id];
        matches!(node.op, Op::Convert(dtype) if dtype.is_half())
            && self[node.operands[0]].op.dequantizes().is_some()
    }

    /// Whether the node is a cast to a larger dtype.
    pub fn widens(&self, id: Id) -> bool {
        let node = &self[id];
        matches!(node.op, Op::Convert(dtype) if dtype.size() > self[node.operands[0]].ty.dtype.size())
    }

    pub fn has_checks(&self) -> bool {
        self.nodes.values().any(|node| node.op.has_checks())
    }

    pub fn has_control_flow(&self) -> bool {
        self.nodes.values().any(|node| node.op.is_control_flow())
    }

    /// The first value with the same elements in the same order.
    pub fn unreshaped(&self, mut id: Id) -> Id {
        while let Op::Reshape(_) = self[id].op {
            id = self[id].operands[0];
        }
        id
    }

    /// The functions of each op, in order.
    pub fn callees(&self) -> impl Iterator<Item = &Arc<Function>> {
        self.nodes.values().flat_map(|node| node.op.functions())
    }

    /// The first [opaque](Function::is_opaque) function that an output needs, at any depth.
    pub fn opaque_callee(&self) -> Option<&Function> {
        let is_needed = self.needed();
        let mut callees =
            self.iter().filter(|&(id, _)| is_needed[id]).flat_map(|(_, node)| node.op.functions());
        callees
            .find_map(|callee| if callee.is_opaque() { Some(&**callee) } else { callee.body.opaque_callee() })
    }

    /// The devices of each sharding in it or in its callees, without repeats.
    pub fn meshes(&self) -> Vec<Arc<[usize]>> {
        let own = self.nodes.values().filter_map(|node| match &node.op {
            Op::Shard(sharding) => Some(sharding.devices()),
            _ => None,
        });
        let all: BTreeSet<_> = own.chain(self.callees().flat_map(|callee| &callee.meshes)).collect();
        all.into_iter().cloned().collect()
    }

    /// Covers ops, attributes, wiring, shapes, dtypes and the order of the outputs.
    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint::of(self)
    }
}

impl Index<Id> for Graph {
    type Output = Node;

    fn index(&self, id: Id) -> &Node {
        &self.nodes[id]
    }
}

/// Compares and hashes a type by these fields alone.
macro_rules! identified_by {
    ($name:ident { $($field:ident),* }) => {
        impl PartialEq for $name {
            fn eq(&self, other: &$name) -> bool {
                $(self.$field == other.$field)&&*
            }
        }

        impl Eq for $name {}

        impl Hash for $name {
            fn hash<H: Hasher>(&self, hasher: &mut H) {
                $(self.$field.hash(hasher);)*
            }
        }
    };
}

identified_by!(Node { op, operands, ty });
identified_by!(Graph { nodes, inputs, scalars, outputs });
identified_by!(Function { fingerprint });

impl Ord for Function {
    fn cmp(&self, other: &Function) -> Ordering {
        self.fingerprint.cmp(&other.fingerprint)
    }
}

impl PartialOrd for Function {
    fn partial_cmp(&self, other: &Function) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}
