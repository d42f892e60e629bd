//! Says why a step was new: how it differs from the most similar step in the cache.

use std::fmt;
use std::hash::BuildHasher;
use std::panic::Location;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;

use crate::ir::Origin;
use crate::ir::{Id, Op};
use crate::passes::step::Step;
use crate::types::{Sharding, Site, Type};

/// What asked for an evaluation, and where.
#[derive(Clone, Copy, Debug)]
pub struct Trigger {
    pub action: &'static str,
    pub site: Site,
}

impl Trigger {
    #[track_caller]
    pub fn here(action: &'static str) -> Trigger {
        Trigger { action, site: Location::caller() }
    }
}

impl fmt::Display for Trigger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.action, self.site)
    }
}

/// A step that was not in the cache. Printing it gives the whole story.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Recompile {
    /// What asked for the evaluation, with its line, such as `mark_step at src/main.rs:20:9`.
    pub trigger: String,
    /// How the step differs from the most similar cached one, such as `input 2, axis 1: 12 → 13`.
    pub difference: String,
    /// The line that made the tensor that differs.
    pub location: Option<&'static Location<'static>>,
    /// For each long loop or other repeat in the step, what was chosen for it and why.
    pub loops: Vec<String>,
    /// If steps like it keep changing size, whether it was padded, and if not, why.
    pub padding: Option<String>,
    /// For each program that had to be compiled or loaded, its size, the rules that fired and the predicted gain. It
    /// is empty if other steps had all of the segments.
    pub programs: Vec<String>,
}

impl fmt::Display for Recompile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} met a new step: {}", self.trigger, self.difference)?;
        self.location.iter().try_for_each(|location| write!(f, " (made at {location})"))?;
        self.loops
            .iter()
            .chain(&self.padding)
            .chain(&self.programs)
            .try_for_each(|line| write!(f, "\n  {line}"))
    }
}

/// Enough of a step to compare others with, at 8 bytes an op.
pub struct Outline {
    pub(super) inputs: Vec<Type>,
    pub(super) input_origins: Vec<Option<Origin>>,
    /// For each op but the inputs, hashes of its name and of everything about it.
    ops: Vec<[u32; 2]>,
    outputs: Vec<Id>,
    donatable: Vec<bool>,
    shardings: Vec<Option<Arc<Sharding>>>,
}

impl Outline {
    pub fn of(step: &Step) -> Outline {
        let graph = &step.graph;
        let ops = graph.iter().filter(|(_, node)| !matches!(node.op, Op::Input(..))).map(|(_, node)| {
            [FxBuildHasher.hash_one(node.op.name()), FxBuildHasher.hash_one((&node.op, &node.operands))]
                .map(|hash| hash as u32)
        });
        Outline {
            inputs: graph.inputs().iter().map(|&input| graph[input].ty.clone()).collect(),
            input_origins: graph.inputs().iter().map(|&input| graph[input].origin).collect(),
            ops: ops.collect(),
            outputs: graph.outputs.clone(),
            donatable: step.donatable.clone(),
            shardings: step.shardings.clone(),
        }
    }

    fn sharding(&self, input: usize) -> Option<&Arc<Sharding>> {
        self.shardings.get(input)?.as_ref()
    }

    /// Higher for a step with the same ops, and then for one with the same inputs.
    fn likeness(&self, other: &Outline) -> impl Ord {
        let same_ops = self.ops.iter().zip(&other.ops).take_while(|(a, b)| a[0] == b[0]).count();
        let same_inputs = self.inputs.iter().zip(&other.inputs).filter(|(a, b)| a == b).count();
        (same_ops, std::cmp::Reverse(self.ops.len().abs_diff(other.ops.len())), same_inputs)
    }

    /// `self` outlines `step`. Of equally similar `cached` steps, the last counts.
    pub fn difference<'a>(
        &self,
        step: &Step,
        cached: impl Iterator<Item = &'a Outline>,
    ) -> (String, Option<Site>) {
        let Some(old) = cached.max_by_key(|old| self.likeness(old)) else {
            return ("it is the first".into(), None);
        };
        let graph = &step.graph;
        let input_site = |number: usize| step.site(graph.inputs()[number]);
        let op = |number: usize| {
            let (id, node) =
                graph.iter().filter(|(_, node)| !matches!(node.op, Op::Input(..))).nth(number)?;
            Some((format!("op {number}, {} {}", node.op.name(), node.ty), step.site(id)))
        };
        let changed_op =
            |part: usize| first_change(&self.ops, &old.ops, |a, b| a[part] == b[part]).and_then(op);
        let counts = format!("{} → {} ops", old.ops.len(), self.ops.len());
        let other_op = changed_op(0).map(|(op, site)| (format!("{op}, is new; {counts}"), site));
        let other_input = first_change(&self.inputs, &old.inputs, Type::eq)
            .map(|i| (format!("input {i}{}", type_change(&old.inputs[i], &self.inputs[i])), input_site(i)));
        // A new shape often brings a few other ops with it, such as one more reshape.
        let similar_size = self.inputs.len() == old.inputs.len()
            && self.ops.len().abs_diff(old.ops.len()) <= old.ops.len() / 8;
        let first = if similar_size { other_input.or(other_op) } else { other_op.or(other_input) };
        if let Some(difference) = first {
            difference
        } else if let Some((op, site)) = changed_op(1) {
            (format!("{op}, has other operands or attributes"), site)
        } else if self.ops.len() != old.ops.len() {
            (counts, op(old.ops.len()).and_then(|(_, site)| site))
        } else if let Some(i) = (0..self.inputs.len()).find(|&i| self.sharding(i) != old.sharding(i)) {
            (format!("input {i} is sharded in another way"), input_site(i))
        } else if self.outputs != old.outputs {
            let kept = self.outputs.iter().find(|output| old.outputs.binary_search(output).is_err());
            let change =
                format!("other tensors are alive; {} → {} outputs", old.outputs.len(), self.outputs.len());
            (change, kept.and_then(|&output| step.site(output)))
        } else {
            let i = first_change(&self.donatable, &old.donatable, bool::eq).unwrap_or(0);
            let now = if self.donatable.get(i) == Some(&true) {
                "can now be"
            } else {
                "is still in use, so cannot be"
            };
            (format!("input {i} {now} donated"), graph.inputs().get(i).and_then(|_| input_site(i)))
        }
    }
}

fn first_change<T>(new: &[T], old: &[T], same: impl Fn(&T, &T) -> bool) -> Option<usize> {
    new.iter().zip(old).position(|(a, b)| !same(a, b))
}

fn type_change(old: &Type, new: &Type) -> String {
    if old.dtype != new.dtype || old.rank() != new.rank() {
        return format!(": {old} → {new}");
    }
    let changed = (0..new.rank()).filter(|&axis| old.shape[axis] != new.shape[axis]);
    changed.map(|axis| format!(", axis {axis}: {} → {}", old.shape[axis], new.shape[axis])).collect()
}
