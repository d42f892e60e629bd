//! Kernels that stand in for named functions.

use std::borrow::Cow;

use rustc_hash::FxHashMap;

use crate::ir::{Function, Graph, Id, Kernel, Op, Operands, PerNode, Settings};
pub use crate::target::kernel::MIN_ELEMENTS;
use crate::target::kernel::call::{Call, Source};
use crate::target::{Registration, Target};
use crate::transform::inline;
use crate::types::Type;

/// A kernel's name, description and operands.
pub type Claim = (&'static str, Vec<i64>, [Id; 2]);

pub fn kernel_op(name: &str, description: Vec<i64>, result: Type) -> Op {
    Op::Kernel(Kernel::described(name, description, vec![result]).into())
}

/// Whether a kernel stands in for the function, whose calls must then not be inlined.
pub fn is_claimed(function: &Function, target: &Target) -> bool {
    target.offers(&function.name) && target.replacement(&Call::of(function)).is_some()
}

/// The graph with what the target's registry gives in place of each call that it accepts.
pub fn replace_calls(graph: &Graph, target: &Target) -> Graph {
    replace_with(graph, target, |_, replacement| Some(replacement))
}

/// As [`replace_calls`], for the [early](Registration::is_early) kernels alone, inside loops and branches too.
pub fn replace_early_calls<'a>(graph: &'a Graph, target: &Target) -> Cow<'a, Graph> {
    if !has_early_name(graph, target) {
        return Cow::Borrowed(graph);
    }
    let inlined =
        |kernel: &Registration, replacement| kernel.is_early.then(|| inline(&replacement, &|_| false));
    let graph = replace_with(graph, target, inlined);
    Cow::Owned(graph.map_nodes(|new, id, renamed| {
        let mut node = graph[id].clone();
        if node.op.is_control_flow() {
            node.op =
                node.op.map_functions(|it| it.with_body(replace_early_calls(&it.body, target).into_owned()));
        }
        new.push_renamed(&node, renamed)
    }))
}

fn has_early_name(graph: &Graph, target: &Target) -> bool {
    let is_early =
        |function: &Function| target.kernels.iter().any(|it| it.is_early && it.name == function.name);
    target.kernels.iter().any(|it| it.is_early)
        && graph.callees().any(|it| is_early(it) || has_early_name(&it.body, target))
}

/// `choose` may change a kernel's replacement, or leave the call.
fn replace_with(
    graph: &Graph,
    target: &Target,
    choose: impl Fn(&Registration, Graph) -> Option<Graph>,
) -> Graph {
    let read = read_results(graph);
    let mut tuples = FxHashMap::<Id, Vec<Id>>::default();
    graph.map_nodes(|new, id, renamed| {
        let node = &graph[id];
        match &node.op {
            Op::Result(number, _) if tuples.contains_key(&node.operands[0]) => {
                return tuples[&node.operands[0]][*number];
            }
            Op::Call(function) if target.offers(&function.name) => {
                let mut call = Call::of(function);
                call.sources = node.operands.iter().map(|&operand| Source::of(graph, operand)).collect();
                if let Some(is_read) = read.get(&id) {
                    call.is_read.clone_from(is_read);
                }
                if let Some(replacement) =
                    target.replacement(&call).and_then(|(kernel, it)| choose(kernel, it))
                {
                    let arguments =
                        Operands::from_iter(node.operands.iter().map(|&operand| renamed[operand]));
                    // Only its results read a tuple, and they look in `tuples`.
                    return tuples.entry(id).or_insert(push_replacement(new, &replacement, &arguments))[0];
                }
            }
            _ => {}
        }
        new.push_renamed(node, renamed)
    })
}

/// For each tuple, which of its arrays an output needs.
fn read_results(graph: &Graph) -> FxHashMap<Id, Vec<bool>> {
    let is_needed = graph.needed();
    let mut read = FxHashMap::<Id, Vec<bool>>::default();
    for (_, node) in graph.iter().filter(|&(id, _)| is_needed[id]) {
        if let Op::Result(number, _) = node.op {
            let tuple = node.operands[0];
            read.entry(tuple).or_insert_with(|| vec![false; graph[tuple].op.results().count()])[number] =
                true;
        }
    }
    read
}

fn push_replacement(new: &mut Graph, replacement: &Graph, arguments: &[Id]) -> Vec<Id> {
    let mut renamed = PerNode::with_capacity(replacement.len());
    for (_, node) in replacement.iter() {
        renamed.push(match &node.op {
            Op::Input(number, _) => arguments[*number],
            // Its description has the shapes. XLA would fuse a reshape with an update in front of it, which then cannot be in place.
            Op::Kernel(kernel) if matches!(kernel.settings, Settings::Description(_)) => {
                let operands =
                    Operands::from_iter(node.operands.iter().map(|&id| new.unreshaped(renamed[id])));
                new.push(node.op.clone(), &operands)
            }
            _ => new.push_renamed(node, &renamed),
        });
    }
    replacement.outputs.iter().map(|&output| renamed[output]).collect()
}
