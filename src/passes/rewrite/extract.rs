//! Picks one term for each class, pricing the program as a DAG.
//!
//! egg's own extractor prices a tree, which counts a shared value once for each use and so misjudges every
//! residual network. This one starts from the input program, with a reference count on each class, and tries
//! moves: release what only a few classes need, rebuild them from whatever is still in use, and keep the
//! result if the exact total fell. A class may only use classes of a lower rank, so no cycle can form.

use egg::Language;
use rustc_hash::FxHashMap;

use super::egraph::{Class, Term, Terms};
use crate::ir::Origin;
use crate::ir::{Graph, Id, Op, Operands, PerNode};
use crate::target::Target;

const MAX_PASSES: usize = 4;
/// How far below its roots a move reaches. This bounds both its work and its recursion.
const RELEASE_DEPTH: usize = 24;
const REBUILD_DEPTH: usize = 2 * RELEASE_DEPTH;
/// A move that gives up a shared value rebuilds at most this many of its readers.
const MAX_READERS: usize = 4;
/// The gap between ranks at the start of a pass, which leaves room for the classes that moves bring in.
const RANK_STEP: u64 = 1 << 16;
/// A move that adds or removes a sum may change rounding, so must cut the cost of what it replaces by this share.
const MIN_GAIN_PERCENT: u128 = 20;

#[derive(Clone, Copy, Default, PartialEq)]
struct State {
    /// The index of the chosen term, while the class is in use.
    choice: Option<usize>,
    references: usize,
    rank: u64,
}

struct Extractor<'a> {
    terms: &'a Terms,
    /// That of each term of each class.
    costs: Vec<Vec<u64>>,
    states: Vec<State>,
    /// The states that the current move has changed, as they were before it.
    undo: FxHashMap<Class, State>,
}

/// `classes` gives the class of each node of `input`.
pub fn cheapest(terms: &Terms, input: &Graph, classes: &PerNode<Class>, target: &Target) -> Graph {
    let class_of = |id: Id| terms.egraph.find(classes[id]);
    let states = vec![State::default(); terms.egraph.nodes().len()];
    let mut costs = vec![Vec::new(); states.len()];
    for class in terms.egraph.classes() {
        costs[usize::from(class.id)] =
            class.iter().map(|term| terms.cost(term, &class.data, target)).collect();
    }
    let mut extractor = Extractor { terms, costs, states, undo: FxHashMap::default() };
    // The first node of each class has only earlier classes as operands. An unused one may cost more.
    let (mut recorded, needed) = (Vec::new(), input.needed());
    for (id, node) in input.iter().filter(|(id, node)| needed[*id] || matches!(node.op, Op::Input(..))) {
        let term =
            Term { op: node.op.clone(), operands: node.operands.iter().map(|&id| class_of(id)).collect() };
        let choice = &mut extractor.states[usize::from(class_of(id))].choice;
        if choice.is_none() {
            *choice = terms.all_forms(class_of(id)).iter().position(|form| *form == term);
            recorded.push(class_of(id));
        }
    }
    let outputs: Vec<Class> = input.outputs.iter().map(|&id| class_of(id)).collect();
    let roots: Vec<Class> =
        input.inputs().iter().map(|&id| class_of(id)).chain(outputs.iter().copied()).collect();
    for _ in 0..MAX_PASSES {
        let order = extractor.recount(&recorded, &roots);
        if !extractor.improve(&order) {
            break;
        }
    }
    let order = extractor.recount(&recorded, &roots);
    extractor.build(input, classes, &order, &outputs)
}

impl<'a> Extractor<'a> {
    fn state(&self, class: Class) -> State {
        self.states[usize::from(class)]
    }

    fn state_mut(&mut self, class: Class) -> &mut State {
        let state = &mut self.states[usize::from(class)];
        self.undo.entry(class).or_insert(*state);
        state
    }

    fn chosen(&self, class: Class) -> &'a Term {
        &self.terms.all_forms(class)[self.state(class).choice.expect("a class in use has a chosen term")]
    }

    /// Sets counts and ranks afresh. Returns the classes in use, operands first and otherwise as `recorded`.
    fn recount(&mut self, recorded: &[Class], roots: &[Class]) -> Vec<Class> {
        self.states.iter_mut().for_each(|state| (state.references, state.rank) = (0, 0));
        let mut stack = roots.to_vec();
        while let Some(class) = stack.pop() {
            self.states[usize::from(class)].references += 1;
            if self.state(class).references == 1 {
                stack.extend(self.chosen(class).children());
            }
        }
        self.states.iter_mut().filter(|state| state.references == 0).for_each(|state| state.choice = None);
        stack.extend(recorded.iter().rev().filter(|&&class| self.state(class).references > 0));
        let mut order = Vec::new();
        while let Some(&class) = stack.last() {
            let (operands, depth) = (self.chosen(class).children(), stack.len());
            stack.extend(operands.iter().rev().filter(|&&operand| self.state(operand).rank == 0));
            if stack.len() == depth && stack.pop().is_some() && self.state(class).rank == 0 {
                order.push(class);
                self.states[usize::from(class)].rank = order.len() as u64 * RANK_STEP;
            }
        }
        order
    }

    /// One pass over the program. Returns whether any move was kept.
    fn improve(&mut self, order: &[Class]) -> bool {
        let mut readers: FxHashMap<Class, Vec<Class>> = FxHashMap::default();
        for &class in order {
            self.chosen(class).for_each(|operand| readers.entry(operand).or_default().push(class));
        }
        let mut improved = false;
        for &class in order.iter().rev() {
            if self.state(class).choice.is_some() && self.terms.forms(class).len() > 1 {
                improved |= self.try_move(&[class], None);
            }
            // No single reader gains by avoiding an expensive value that the others still need.
            let State { choice, references, .. } = self.state(class);
            if choice.is_some() && references > 1 && is_expensive(self.chosen(class)) {
                let roots = self.roots_above(class, &readers);
                improved |= roots.len() <= MAX_READERS && self.try_move(&roots, Some(class));
            }
        }
        improved
    }

    /// The readers of a class, in order of rank. Where one only takes a part for another, as in the gradient of a join, it is that other.
    fn roots_above(&self, class: Class, readers: &FxHashMap<Class, Vec<Class>>) -> Vec<Class> {
        let in_use = |class: Class| {
            readers.get(&class).into_iter().flatten().copied().filter(|&it| self.state(it).choice.is_some())
        };
        let root = |reader: Class| {
            let takes_a_part = matches!(self.chosen(reader).op, Op::Slice { .. } | Op::DynamicSlice { .. });
            let is_passed_on = takes_a_part && self.state(reader).references == 1;
            in_use(reader).next().filter(|_| is_passed_on).unwrap_or(reader)
        };
        let mut roots = Vec::from_iter(in_use(class).map(root));
        roots.sort_by_key(|&root| (self.state(root).rank, root));
        roots.dedup();
        roots
    }

    /// Rebuilds `roots`, given in order of rank, without using `banned`.
    fn try_move(&mut self, roots: &[Class], banned: Option<Class>) -> bool {
        self.undo.clear();
        // The extra reference stops one root from being released on behalf of another.
        roots.iter().for_each(|&root| self.state_mut(root).references += 1);
        roots.iter().for_each(|&root| self.release_operands(root, RELEASE_DEPTH));
        let rebuilt = roots.iter().all(|&root| {
            let mut search = Search { below: self.state(root).rank, best: FxHashMap::default() };
            search.best.extend(banned.map(|class| (class, None)));
            self.search(root, &mut search, REBUILD_DEPTH).is_some()
                && self.adopt(root, &search) < search.below
        });
        roots.iter().for_each(|&root| self.state_mut(root).references -= 1);
        let keep = rebuilt && self.is_worth_keeping();
        if !keep {
            self.undo.iter().for_each(|(&class, &state)| self.states[usize::from(class)] = state);
        }
        keep
    }

    /// Past `depth`, a class that loses its last reference stays in use until the next recount.
    fn release_operands(&mut self, class: Class, depth: usize) {
        for &operand in self.chosen(class).children() {
            self.state_mut(operand).references -= 1;
            if self.state(operand).references == 0 && depth > 0 {
                self.release_operands(operand, depth - 1);
                self.state_mut(operand).choice = None;
            }
        }
    }

    /// The least that computing `class` adds to the program, counting the new part as a tree.
    fn search(&self, class: Class, search: &mut Search, depth: usize) -> Option<u64> {
        // Until it is settled the class is unusable, which keeps the new part free of cycles.
        search.best.insert(class, None);
        let mut best: Option<(u64, usize)> = None;
        for (index, term) in self.terms.forms(class).iter().enumerate() {
            let total = term.children().iter().try_fold(self.cost(class, index), |total, &operand| {
                let cost = match (search.best.get(&operand), self.state(operand)) {
                    (Some(known), _) => known.map(|(cost, _)| cost),
                    (None, State { choice: Some(_), rank, .. }) => (rank < search.below).then_some(0),
                    (None, _) => self.search(operand, search, depth.checked_sub(1)?),
                };
                Some(total.saturating_add(cost?))
            });
            best = best.into_iter().chain(total.map(|total| (total, index))).min();
        }
        search.best.insert(class, best);
        best.map(|(cost, _)| cost)
    }

    /// Makes the searched terms the chosen ones, and returns the highest rank among `class`'s operands.
    fn adopt(&mut self, class: Class, search: &Search) -> u64 {
        self.state_mut(class).choice = search.best[&class].map(|(_, index)| index);
        let mut highest = 0;
        for &operand in self.chosen(class).children() {
            if self.state(operand).choice.is_none() {
                self.state_mut(operand).rank = self.adopt(operand, search) + 1;
            }
            self.state_mut(operand).references += 1;
            highest = highest.max(self.state(operand).rank);
        }
        highest
    }

    fn is_worth_keeping(&self) -> bool {
        let (mut removed, mut added, mut changes_a_sum) = (0u128, 0u128, false);
        for (&class, before) in &self.undo {
            let after = self.state(class);
            if before.choice != after.choice {
                removed += before.choice.map_or(0, |index| self.cost(class, index).into());
                added += after.choice.map_or(0, |index| self.cost(class, index).into());
                let mut choices = before.choice.into_iter().chain(after.choice);
                changes_a_sum |= choices.any(|index| is_sum(&self.terms.all_forms(class)[index]));
            }
        }
        100 * added < removed * if changes_a_sum { 100 - MIN_GAIN_PERCENT } else { 100 }
    }

    fn cost(&self, class: Class, index: usize) -> u64 {
        self.costs[usize::from(class)][index]
    }

    /// A class has the origin of its first node in the `input`. One that a rule has made has that of a reader.
    fn origins(&self, input: &Graph, classes: &PerNode<Class>, order: &[Class]) -> FxHashMap<Class, Origin> {
        let mut origins = FxHashMap::default();
        for (id, node) in input.iter().rev() {
            origins.extend(node.origin.map(|origin| (self.terms.egraph.find(classes[id]), origin)));
        }
        for class in order.iter().rev() {
            let Some(&origin) = origins.get(class) else { continue };
            for &operand in self.chosen(*class).children() {
                origins.entry(operand).or_insert(origin);
            }
        }
        origins
    }

    fn build(&self, input: &Graph, classes: &PerNode<Class>, order: &[Class], outputs: &[Class]) -> Graph {
        let origins = self.origins(input, classes, order);
        let mut graph = Graph::default();
        let mut ids: FxHashMap<Class, Id> = FxHashMap::default();
        for &id in input.inputs() {
            ids.insert(self.terms.egraph.find(classes[id]), graph.push_input(input[id].ty.clone()));
        }
        for &class in order {
            if !ids.contains_key(&class) {
                let term = self.chosen(class);
                let operands: Operands = term.operands.iter().map(|operand| ids[operand]).collect();
                graph.attribute_to(origins.get(&class).copied());
                ids.insert(class, graph.push(term.op.clone(), &operands));
            }
        }
        graph.outputs = outputs.iter().map(|output| ids[output]).collect();
        graph
    }
}

struct Search {
    /// Classes in use may serve as operands only if their rank is below this.
    below: u64,
    /// The cost and index of the best term for each class visited; `None` if it cannot be used.
    best: FxHashMap<Class, Option<(u64, usize)>>,
}

fn is_sum(term: &Term) -> bool {
    matches!(term.op, Op::Dot(_) | Op::Reduce(..))
}

fn is_expensive(term: &Term) -> bool {
    is_sum(term) || matches!(term.op, Op::Concat(_) | Op::Gather(_))
}
