//! Draws a cut step for Graphviz, with one box for all the invocations of a segment.

use std::cmp::Reverse;

use indexmap::IndexMap;
use petgraph::visit::EdgeRef;

use super::flow::Flow;
use super::schedule;
use super::segment::Cut;
use crate::ir::{Graph, Op};
use crate::target::{Target, cost};

/// How many of a segment's ops its box lists.
const LISTED_OPS: usize = 4;

pub fn graphviz(cut: &Cut, title: &str, target: &Target) -> String {
    let mut lines = vec![
        "digraph step {".to_owned(),
        format!("  graph [label={}, labelloc=t, fontname=Helvetica, rankdir=LR];", quoted(title)),
        "  node [shape=box, style=\"filled\", fillcolor=white, fontname=Helvetica];".to_owned(),
        "  edge [fontname=Helvetica, fontsize=11];".to_owned(),
    ];
    let mut counts = vec![0; cut.segments.len()];
    cut.invocations.iter().for_each(|invocation| counts[invocation.segment] += 1);
    for (index, (segment, count)) in cut.segments.iter().zip(counts).enumerate() {
        let label = quoted(&format!("segment {index} × {count}\n{}", summary(&segment.graph, target)));
        let folded = if count > 1 { ", shape=box3d, fillcolor=\"#dbeafe\"" } else { "" };
        lines.push(format!("  s{index} [label={label}{folded}];"));
    }
    let mut edges: IndexMap<[usize; 2], usize> = IndexMap::new();
    for edge in schedule::dependencies(cut).edge_references() {
        let ends = [edge.source(), edge.target()].map(|end| cut.invocations[end.index()].segment);
        *edges.entry(ends).or_default() += 1;
    }
    for ([from, to], values) in edges {
        let plural = if values == 1 { "" } else { "s" };
        lines.push(format!("  s{from} -> s{to} [label=\"{values} value{plural}\"];"));
    }
    lines.join("\n") + "\n}\n"
}

/// The segment's size, and its most expensive ops.
fn summary(graph: &Graph, target: &Target) -> String {
    let mut work = Flow::new(graph).work;
    let size = format!("{} ops, {} in, {} out", work.len(), graph.parameter_count(), graph.outputs.len());
    work.sort_by_key(|&id| {
        (!matches!(graph[id].op, Op::Dot(_) | Op::Conv(_)), Reverse(cost::of_node(target, graph, id)))
    });
    let listed =
        work.iter().take(LISTED_OPS).map(|&id| format!("\n{} {}", graph[id].op.name(), graph[id].ty));
    size + &listed.collect::<String>()
}

/// Graphviz reads backslash escapes and HTML entities inside a quoted label.
fn quoted(text: &str) -> String {
    let escaped = text.replace('&', "&amp;").replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    format!("\"{}\"", escaped.replace(char::is_control, " "))
}
