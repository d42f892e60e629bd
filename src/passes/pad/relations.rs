//! Finds the sizes that follow from others, such as the rows of a flattened batch, or a length less one.
//!
//! With a bucket of its own, each would cross to the next at other steps than its source does, and so multiply the programs.

use petgraph::algo::{has_path_connecting, toposort};
use petgraph::graph::{DiGraph, NodeIndex};

use super::form::quantities_of;
use super::variation::Variation;
use crate::ir::{Graph, Node, Op, PerNode};

/// How the size of one class follows from those of others.
pub enum Relation {
    /// It is the product of the `factors` and `times`, over `divisor`.
    Product { factors: Vec<usize>, times: usize, divisor: usize },
    /// It is about the `whole` over `stride`, or else has nothing to do with it.
    Part { whole: usize, stride: usize },
}

impl Relation {
    pub fn sources(&self) -> &[usize] {
        match self {
            Relation::Product { factors, .. } => factors,
            Relation::Part { whole, .. } => std::slice::from_ref(whole),
        }
    }
}

/// Every class, after those that it follows from.
pub fn in_order(graph: &Graph, variation: &Variation) -> Vec<(usize, Option<Relation>)> {
    let mut search = Search { variation, rest: &variation.class_of, found: Vec::new() };
    search.visit(graph);
    // A product is certain, so it goes first.
    search.found.sort_by_key(|(_, relation)| matches!(relation, Relation::Part { .. }));

    let mut classes = DiGraph::<Option<Relation>, ()>::new();
    for _ in &variation.classes {
        classes.add_node(None);
    }
    for (class, relation) in search.found {
        let class = NodeIndex::new(class);
        let mut sources = relation.sources().iter().map(|&source| NodeIndex::new(source));
        if classes[class].is_none()
            && !sources.clone().any(|source| has_path_connecting(&classes, class, source, None))
        {
            classes.extend_with_edges(sources.by_ref().map(|source| (source, class)));
            classes[class] = Some(relation);
        }
    }
    let order = toposort(&classes, None).expect("no edge has closed a cycle");
    order.into_iter().map(|class| (class.index(), classes[class].take())).collect()
}

struct Search<'a> {
    variation: &'a Variation,
    /// The classes of the quantities that have not been visited.
    rest: &'a [u32],
    found: Vec<(usize, Relation)>,
}

impl<'a> Search<'a> {
    fn visit(&mut self, graph: &Graph) {
        let mut axes = PerNode::<&'a [u32]>::with_capacity(graph.len());
        for (id, node) in graph.iter() {
            let own = self.rest.split_off(..quantities_of(node).len()).expect("each quantity has its class");
            axes.push(&own[..node.ty.rank()]);
            self.relate(node, axes[id], &Vec::from_iter(node.operands.iter().map(|&operand| axes[operand])));
            for function in node.op.functions() {
                self.visit(&function.body);
            }
        }
    }

    fn relate(&mut self, node: &Node, result: &[u32], operands: &[&[u32]]) {
        match &node.op {
            Op::Reshape(_) => self.product([operands[0], result]),
            &Op::Slice { axis, stride, .. } => self.part(result[axis], operands[0][axis], stride),
            &Op::DynamicSlice { axis, .. } => self.part(result[axis], operands[0][axis], 1),
            &Op::Pad { axis, interior, .. } => self.part(operands[0][axis], result[axis], interior + 1),
            &Op::Concat(axis) => {
                let varying = operands.iter().map(|operand| operand[axis]).filter(|&it| self.varies(it));
                if let [only] = Vec::from_iter(varying)[..] {
                    self.part(only, result[axis], 1);
                }
            }
            Op::Conv(conv) => {
                for (axis, window) in (1..).zip(&conv.windows) {
                    match window.input_dilation {
                        1 => self.part(result[axis], operands[0][axis], window.stride),
                        dilation => self.part(operands[0][axis], result[axis], dilation),
                    }
                }
            }
            _ => {}
        }
    }

    fn varies(&self, class: u32) -> bool {
        self.variation.classes[class as usize].varies
    }

    fn part(&mut self, part: u32, whole: u32, stride: usize) {
        if part != whole && self.varies(part) && self.varies(whole) {
            self.found.push((part as usize, Relation::Part { whole: whole as usize, stride }));
        }
    }

    /// For the axes of two arrays that have as many elements.
    fn product(&mut self, sides: [&[u32]; 2]) {
        let [mut before, mut after] = sides.map(|axes| self.factors(axes));
        for class in std::mem::take(&mut before.varying) {
            match after.varying.iter().position(|&other| other == class) {
                Some(position) => _ = after.varying.remove(position),
                None => before.varying.push(class),
            }
        }
        // Of two single sizes, the larger follows from the smaller.
        let mut sides = [before, after];
        sides.sort_by_key(|side| (side.varying.len(), side.fixed));
        let [joined, split] = sides;
        if let [class] = joined.varying[..]
            && joined.fixed > 0
        {
            let relation =
                Relation::Product { factors: split.varying, times: split.fixed, divisor: joined.fixed };
            self.found.push((class, relation));
        }
    }

    fn factors(&self, axes: &[u32]) -> Factors {
        let mut factors = Factors { varying: Vec::new(), fixed: 1 };
        for &class in axes {
            if self.varies(class) {
                factors.varying.push(class as usize);
            } else {
                let size = self.variation.classes[class as usize].first.size().unwrap_or(0);
                factors.fixed = factors.fixed.saturating_mul(size);
            }
        }
        factors
    }
}

/// The number of an array's elements.
struct Factors {
    varying: Vec<usize>,
    fixed: usize,
}
