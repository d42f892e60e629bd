//! The IR as an egg language, and the small vocabulary that rules are written in.

use egg::{Analysis, DidMerge, EGraph, Language};
use smallvec::SmallVec;

use crate::ir::{Binary, Graph, Op, PerNode, infer};
use crate::target::{Target, cost};
use crate::types::{Axes, Number, Type};

/// Every row of a broadcast falls in one class. Without a bound, each row's reader would look at all the rows.
const MAX_FORMS: usize = 64;

/// A set of terms that are known to be equal.
pub type Class = egg::Id;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Term {
    pub op: Op,
    pub operands: SmallVec<[Class; 4]>,
}

impl Language for Term {
    type Discriminant = std::mem::Discriminant<Op>;

    fn discriminant(&self) -> Self::Discriminant {
        std::mem::discriminant(&self.op)
    }

    fn matches(&self, other: &Term) -> bool {
        self.op == other.op && self.operands.len() == other.operands.len()
    }

    fn children(&self) -> &[Class] {
        &self.operands
    }

    fn children_mut(&mut self) -> &mut [Class] {
        &mut self.operands
    }
}

/// Gives each class the type that all of its terms share.
#[derive(Default)]
pub struct Typing;

impl Analysis<Term> for Typing {
    type Data = Type;

    fn make(egraph: &mut EGraph<Term, Typing>, term: &Term, _: Class) -> Type {
        let operands: SmallVec<[&Type; 4]> = term.operands.iter().map(|&class| &egraph[class].data).collect();
        infer(&term.op, &operands).expect("`Terms::add` admits only well-typed terms")
    }

    fn merge(&mut self, a: &mut Type, b: Type) -> DidMerge {
        assert_eq!(*a, b, "a rule equated values of different types");
        DidMerge(false, false)
    }
}

pub struct Terms {
    pub egraph: EGraph<Term, Typing>,
}

impl Terms {
    /// Also returns each node's class.
    pub fn from_graph(graph: &Graph) -> (Terms, PerNode<Class>) {
        let mut egraph = EGraph::default();
        let mut classes = PerNode::<Class>::with_capacity(graph.len());
        for (_, node) in graph.iter() {
            let operands = node.operands.iter().map(|&operand| classes[operand]).collect();
            classes.push(egraph.add(Term { op: node.op.clone(), operands }));
        }
        egraph.rebuild();
        (Terms { egraph }, classes)
    }

    pub fn ty(&self, class: Class) -> &Type {
        &self.egraph[class].data
    }

    pub fn rank(&self, class: Class) -> usize {
        self.ty(class).rank()
    }

    /// The terms that rules and moves consider: the start of [`all_forms`](Terms::all_forms).
    pub fn forms(&self, class: Class) -> &[Term] {
        let all = self.all_forms(class);
        &all[..all.len().min(MAX_FORMS)]
    }

    pub fn all_forms(&self, class: Class) -> &[Term] {
        &self.egraph[class].nodes
    }

    /// The first answer that `matcher` gives for a term of the class.
    pub fn find<T>(&self, class: Class, matcher: impl FnMut(&Term) -> Option<T>) -> Option<T> {
        self.forms(class).iter().find_map(matcher)
    }

    /// The value of every element, if the class is a constant.
    pub fn constant_in(&self, class: Class) -> Option<Number> {
        self.find(class, |term| match &term.op {
            Op::Constant(bits, ty) => Some(ty.dtype.decode(*bits)),
            _ => None,
        })
    }

    pub fn cost(&self, term: &Term, result: &Type, target: &Target) -> u64 {
        cost::of_op(target, &term.op, &self.types(&term.operands), result)
    }

    fn types(&self, classes: &[Class]) -> SmallVec<[&Type; 4]> {
        classes.iter().map(|&class| self.ty(class)).collect()
    }

    /// `None` if the term is ill typed or past a limit, so a rule that would build it does not apply.
    pub fn add(&mut self, op: Op, operands: &[Class]) -> Option<Class> {
        infer(&op, &self.types(operands)).ok()?;
        Some(self.egraph.add(Term { op, operands: SmallVec::from_slice(operands) }))
    }

    pub fn constant(&mut self, number: Number, ty: &Type) -> Option<Class> {
        self.add(Op::constant(number, ty.clone()), &[])
    }

    pub fn binary(&mut self, kind: Binary, a: Class, b: Class) -> Option<Class> {
        self.add(Op::Binary(kind), &[a, b])
    }

    pub fn transpose(&mut self, x: Class, order: Axes) -> Option<Class> {
        if order.is_increasing() { Some(x) } else { self.add(Op::Transpose(order), &[x]) }
    }

    pub fn reshape(&mut self, x: Class, shape: &[usize]) -> Option<Class> {
        if *self.ty(x).shape == *shape { Some(x) } else { self.add(Op::Reshape(shape.into()), &[x]) }
    }

    /// Axis `i` of `x` becomes axis `axes[i]` of `shape`. The axes may come in any order.
    pub fn broadcast(&mut self, x: Class, axes: Axes, shape: &[usize]) -> Option<Class> {
        let sorted: Axes = (0..shape.len()).filter(|&axis| axes.contains(axis)).collect();
        let x = self.transpose(x, sorted.iter().filter_map(|axis| axes.position(axis)).collect())?;
        if sorted.len() == shape.len() {
            return Some(x);
        }
        self.add(Op::Broadcast { axes: sorted, shape: shape.into() }, &[x])
    }
}
