//! Rewrites a segment into a cheaper equal one, by equality saturation. The only user of egg.
//!
//! Rules add equal forms to an e-graph, and the extractor then improves the input one move at a time, so the
//! result never costs more. Every limit is a count, never a clock: a segment always gives the same program.

#[cfg(feature = "internals")]
pub mod audit;
mod egraph;
mod extract;
pub mod rules;
mod saturate;

use egraph::Terms;
pub use rules::RewriteLevel;
use rules::Rule;

use crate::ir::Graph;
use crate::target::{Target, cost};

/// What rewriting did to one segment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// Each rule that found a new equality, and how often.
    pub fired: Vec<(&'static str, usize)>,
    pub cost_before_ns: u64,
    pub cost_after_ns: u64,
}

/// The result has the same inputs, scalar numbers and outputs as `graph`.
pub fn rewrite(graph: &Graph, level: RewriteLevel, target: &Target) -> (Graph, Report) {
    // Where a sum across rows is quick, it fuses with its terms as a dot does not.
    let helps = |rule: &Rule| target.rates.strided_slowdown > 1 || rule.name != "sum_as_dot";
    let rules: Vec<&Rule> = rules::all().filter(|rule| rule.level <= level && helps(rule)).collect();
    rewrite_with(graph, &rules, target)
}

pub fn rewrite_with(graph: &Graph, rules: &[&Rule], target: &Target) -> (Graph, Report) {
    let cost_before_ns = cost::of_graph(target, graph);
    if rules.is_empty() || graph.is_empty() {
        return (graph.clone(), Report { fired: Vec::new(), cost_before_ns, cost_after_ns: cost_before_ns });
    }
    let (mut terms, classes) = Terms::from_graph(graph);
    let fired = saturate::saturate(&mut terms, rules);
    let rewritten = extract::cheapest(&terms, graph, &classes, target);
    let cost_after_ns = cost::of_graph(target, &rewritten);
    (rewritten, Report { fired, cost_before_ns, cost_after_ns })
}
