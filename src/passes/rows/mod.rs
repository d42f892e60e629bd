//! Fuses the ops of a norm, a softmax or the gradient of one, which reduce rows and then read them again.
//!
//! XLA makes one kernel of those only if they have several rows and match its pattern of a softmax. A call of a function named
//! [`Function::FUSED_ROWS`](crate::ir::Function::FUSED_ROWS) is one kernel, which XLA may then fuse with its neighbours. It can have only one
//! result, so statistics that a backward pass reads are left to XLA. No result changes.

mod call;
mod matrix;
mod region;

use region::Finder;

use crate::ir::Graph;
use crate::target::{FusionLimits, Target};
use crate::transform::prune;

pub fn fuse_rows(graph: &Graph, target: &Target, limits: FusionLimits) -> Graph {
    let graph = &prune(graph).0;
    let regions = Finder::new(graph, target, limits).regions();
    let fused = graph.map_nodes(|new, id, renamed| match regions.get(&id) {
        Some(region) => call::push(graph, region, new, renamed),
        None => new.push_renamed(&graph[id], renamed),
    });
    prune(&fused).0
}
