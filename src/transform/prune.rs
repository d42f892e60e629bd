//! Removes what no output needs, down to single carries and stacks of a loop.
//!
//! A scan is recorded with all that its gradient might need stacked among its results, and relies on this to store less.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::ir::{EntityRef, Function, Graph, Id, Op, Operands, PerNode, Scan};

/// The graph keeps its inputs, and reads each result of a tuple once. Also gives, for each new node, the one that it came from.
pub fn prune(graph: &Graph) -> (Graph, PerNode<Id>) {
    Liveness::of(graph, &vec![true; graph.outputs.len()]).rebuild(&vec![true; graph.inputs().len()])
}

/// An op with only some of its operands and results.
struct Narrowed {
    op: Op,
    operands: Vec<bool>,
    results: Vec<bool>,
}

struct Liveness<'a> {
    graph: &'a Graph,
    outputs: Vec<Id>,
    is_live: PerNode<bool>,
    tuples: FxHashMap<Id, Narrowed>,
}

fn chosen<T>(items: impl IntoIterator<Item = T>, flags: &[bool]) -> impl Iterator<Item = T> {
    items.into_iter().zip(flags).filter_map(|(item, &is_chosen)| is_chosen.then_some(item))
}

impl<'a> Liveness<'a> {
    fn of(graph: &'a Graph, wanted: &[bool]) -> Liveness<'a> {
        let outputs: Vec<Id> = chosen(graph.outputs.iter().copied(), wanted).collect();
        let (mut is_live, mut tuples) = (graph.per_node(false), FxHashMap::default());
        let mut read = FxHashMap::<Id, Vec<bool>>::default();
        outputs.iter().for_each(|&output| is_live[output] = true);
        for (id, node) in graph.iter().rev() {
            is_live[id] |= node.op.is_collective();
            if !is_live[id] {
                continue;
            }
            if let (&Op::Result(number, _), &[tuple]) = (&node.op, &node.operands[..]) {
                read.entry(tuple).or_insert_with(|| vec![false; graph[tuple].op.results().count()])[number] =
                    true;
            }
            if node.op.is_tuple() {
                let narrowed = narrow(&node.op, node.operands.len(), read.remove(&id).unwrap_or_default());
                chosen(&node.operands, &narrowed.operands).for_each(|&operand| is_live[operand] = true);
                tuples.insert(id, narrowed);
            } else {
                node.operands.iter().for_each(|&operand| is_live[operand] = true);
            }
        }
        Liveness { graph, outputs, is_live, tuples }
    }

    fn add_inputs_to(&self, flags: &mut [bool]) {
        flags.iter_mut().zip(self.graph.inputs()).for_each(|(flag, &input)| *flag |= self.is_live[input]);
    }

    fn rebuild(&self, inputs: &[bool]) -> (Graph, PerNode<Id>) {
        let (mut new, mut sources) = (Graph::default(), Vec::new());
        let (mut renamed, mut results) = (self.graph.per_node(None), FxHashMap::<(Id, usize), Id>::default());
        for (id, node) in self.graph.iter() {
            let operands = node.operands.iter().map(|&operand| renamed[operand]);
            new.attribute_to(node.origin);
            renamed[id] = match (&node.op, self.tuples.get(&id)) {
                (Op::Input(number, ty), _) => inputs[*number].then(|| new.push_input(ty.clone())),
                _ if !self.is_live[id] => None,
                (Op::Result(number, _), _) => {
                    let result = results[&(node.operands[0], *number)];
                    sources[result.index()] = id;
                    Some(result)
                }
                (_, Some(narrowed)) => {
                    let operands: Operands = chosen(operands, &narrowed.operands).flatten().collect();
                    let numbers = chosen(0.., &narrowed.results).map(|number| (id, number));
                    results.extend(numbers.zip(new.push_results(narrowed.op.clone(), &operands)));
                    None
                }
                (op, None) => Some(new.push(op.clone(), &operands.flatten().collect::<Operands>())),
            };
            sources.resize(new.len(), id);
        }
        new.attribute_to(None);
        new.outputs = self.outputs.iter().filter_map(|&output| renamed[output]).collect();
        (new, sources.into())
    }
}

fn narrow(op: &Op, operand_count: usize, mut results: Vec<bool>) -> Narrowed {
    let carries = match op {
        Op::Scan(_, scan) => scan.carries,
        Op::While(_) => results.len(),
        Op::Cond(_) => 0,
        _ => {
            return Narrowed {
                op: op.clone(),
                operands: vec![true; operand_count],
                results: vec![true; results.len()],
            };
        }
    };
    let mut inputs = vec![false; op.functions()[0].body.inputs().len()];
    inputs[..carries].copy_from_slice(&results[..carries]);
    // A carry that anything reads must be given too, and that may need others.
    let bodies = loop {
        let wanted =
            |side: usize| if side == 0 && matches!(op, Op::While(_)) { &[true] } else { &results[..] };
        let bodies: Vec<Liveness> = op
            .functions()
            .iter()
            .enumerate()
            .map(|(side, it)| Liveness::of(&it.body, wanted(side)))
            .collect();
        bodies.iter().for_each(|body| body.add_inputs_to(&mut inputs));
        if results[..carries] == inputs[..carries] {
            break bodies;
        }
        results[..carries].copy_from_slice(&inputs[..carries]);
    };
    let mut bodies = bodies.iter().map(|body| body.rebuild(&inputs).0);
    let mut op =
        op.map_functions(|old: &Arc<Function>| old.with_body(bodies.next().expect("each has its body")));
    match &mut op {
        Op::Scan(_, scan) => {
            let [carries, stacks, _] = scan.split(&inputs).map(|flags| chosen(0.., flags).count());
            *scan = Scan { carries, stacks, ..*scan };
        }
        Op::Cond(_) => inputs.insert(0, true),
        _ => {}
    }
    Narrowed { op, operands: inputs, results }
}
