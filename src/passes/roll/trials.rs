//! Measures the loops of a rebuilt step, so that they can be [chosen](crate::passes::choose::loops) among.

use std::sync::Arc;

use petgraph::unionfind::UnionFind;
use rustc_hash::{FxHashMap, FxHashSet};

use super::memory::{peak_bytes, rounded_bytes};
use super::rebuild::Rebuilt;
use crate::ir::{EntityRef, Function, Graph, Op, Scan};
use crate::passes::choose::loops::{Iteration, Reason, Trial};
use crate::passes::choose::{Chooser, Cost};
use crate::passes::hoist::hoist;
use crate::passes::outline::listing::Listing;
use crate::passes::outline::wiring::Loop;
use crate::passes::rewrite::{RewriteLevel, rewrite};
use crate::target::cost;
use crate::transform::prune;
use crate::types::Type;

/// A row that is read singly has its offset compiled in, so its reader is unlike every other.
const MAX_SINGLE_ROWS: usize = 32;

/// Of each scan that has been tried: one iteration, and all of it.
pub type Measures = FxHashMap<Op, (Iteration, Cost)>;

/// Whether its stacks can exist at all.
pub fn is_within_limits(listing: &Listing, it: &Loop) -> bool {
    let graph = listing.graph;
    let statements = listing.statements[it.iteration(0)].iter().map(|&id| &graph[id]);
    let results =
        statements.flat_map(|it| (0..).map_while(|number| it.op.result_type(number)).chain([it.ty.clone()]));
    let leaves = it.leaves(listing, 0);
    let mut types = results.chain(it.varying().map(|leaf| graph[leaves[leaf]].ty.clone()));
    types.all(|ty| ty.stacked(it.count).check_limits().is_ok())
}

/// The numbers of the loops that share stacks with each other.
pub fn groups(rebuilt: &Rebuilt) -> Vec<Vec<usize>> {
    let mut sets = UnionFind::new(rebuilt.columns.len());
    for (number, columns) in rebuilt.columns.iter().enumerate() {
        for &owner in columns.iter().flat_map(|column| &column.owners) {
            sets.union(number, owner);
        }
    }
    let mut groups = vec![Vec::new(); rebuilt.columns.len()];
    for (number, set) in sets.into_labeling().into_iter().enumerate() {
        groups[set].push(number);
    }
    groups.retain(|group| !group.is_empty());
    groups
}

pub fn trials<'a>(
    listing: &Listing,
    loops: &'a [Loop],
    rebuilt: &Rebuilt,
    chooser: Chooser,
    known: &mut Measures,
) -> Vec<Trial<'a>> {
    let target = chooser.target;
    let new = &rebuilt.new;
    let unmeasured = |of: &'a Loop| Trial {
        of,
        iteration: Iteration::default(),
        rolled: Cost::default(),
        own_inputs: of.varying_inputs(listing).len(),
        stacked_bytes: 0,
        obstacle: None,
    };
    let mut trials = Vec::from_iter(loops.iter().map(unmeasured));
    let are_many = |single_rows: usize, rows: usize| single_rows > MAX_SINGLE_ROWS.min(rows / 4);
    let is_output = FxHashSet::from_iter(&new.graph.outputs);
    for stack in new.stacks[rebuilt.stacked_inputs.len()..].iter().filter(|it| it.rows_read > 0) {
        if !is_output.contains(&stack.id) {
            let trial = &mut trials[stack.owner];
            trial.stacked_bytes = trial.stacked_bytes.saturating_add(rounded_bytes(&new.ty(stack).row()));
        }
    }
    // A scan writes out each row of stored weights, which a launch or a map reads where it lies.
    for stack in new.stacks[..rebuilt.stacked_inputs.len()].iter().filter(|it| !loops[it.owner].is_map) {
        trials[stack.owner].rolled.run_ns += cost::of_pass(target, new.ty(stack));
    }
    for stack in new.stacks.iter().filter(|stack| stack.rows_read > 0) {
        let rows = new.ty(stack).shape[0];
        let unread_bytes = rows.saturating_sub(stack.rows_read) * new.ty(stack).row().bytes();
        if are_many(stack.single_rows, rows) {
            trials[stack.owner].obstacle = Some(Reason::Scattered);
        } else if unread_bytes > target.max_batch_bytes() {
            trials[stack.owner].obstacle = Some(Reason::UnreadRows);
        }
    }
    for (trial, columns) in trials.iter_mut().zip(&rebuilt.columns) {
        if columns.iter().any(|column| are_many(column.single_rows, trial.of.count)) {
            trial.obstacle = Some(Reason::Scattered);
        }
    }

    // A scan gives every value of its body until it is pruned.
    let (graph, kept) = prune(&new.graph);
    let first_statements = loops.iter().map(|it| listing.statements[it.start]);
    let numbers: FxHashMap<_, usize> = first_statements.zip(0..).collect();
    for (id, node) in graph.iter() {
        let Some(&number) = numbers.get(&new.served[kept[id].index()]) else { continue };
        let trial = &mut trials[number];
        let own = if let Op::Scan(body, scan) = &node.op {
            let measure = || measure(body, *scan, &graph.types_of(&node.operands), chooser);
            let (iteration, rolled) = *known.entry(node.op.clone()).or_insert_with(measure);
            trial.iteration = iteration;
            rolled
        } else {
            let compile_ns = target.rates.compile_op_ns * cost::ops(&node.op) as u64;
            Cost { compile_ns, run_ns: cost::of_node(target, &graph, id) }
        };
        trial.rolled = trial.rolled + own;
    }
    trials
}

fn measure(function: &Arc<Function>, scan: Scan, operands: &[&Type], chooser: Chooser) -> (Iteration, Cost) {
    let (target, body) = (chooser.target, &function.body);
    let mut alone = Graph::default();
    let inputs = Vec::from_iter(operands.iter().map(|&ty| alone.push_input(ty.clone())));
    alone.outputs = alone.push_results(Op::Scan(function.clone(), scan), &inputs);
    // Batched ops may have a far cheaper form, as the norms of many outer products do.
    let [once, all] = [body, &alone].map(|it| rewrite(&hoist(it, target), RewriteLevel::Default, target).0);
    let ops = |graph: &Graph| graph.iter().map(|(_, node)| cost::ops(&node.op)).sum::<usize>();
    let iteration = Iteration {
        ops: ops(&once),
        run_ns: cost::of_graph(target, &once),
        carrying_ns: body.outputs[..scan.carries].iter().map(|&it| chooser.handing_over(body, it)).sum(),
        rows: scan.stacks + body.outputs.len() - scan.carries,
        batching_bytes: peak_bytes(&all, target).saturating_sub(peak_bytes(&once, target)),
    };
    let compile_ns = target.rates.compile_op_ns * ops(&all) as u64;
    (iteration, Cost { compile_ns, run_ns: cost::of_graph(target, &all) })
}
