//! Makes one program serve steps that differ only in sizes: those axes are padded, and their true sizes become data.
//!
//! The [`variation`] of the step's [`form`] says which numbers vary, and [`buckets`] how far each is padded. Each op's [`rules`] ask for what
//! they need of those numbers as a [`scalar`]'s formula. So the padded [`graph`] depends on the buckets alone, and is made and [cut](cuts) once.

mod buckets;
mod builder;
mod control_flow;
mod conv;
mod cuts;
mod declaration;
mod dependence;
mod form;
mod graph;
mod history;
mod lease;
mod relations;
mod reshape;
mod rules;
mod scalar;
mod variation;

use std::hash::Hash;
use std::sync::Arc;

use buckets::Buckets;
pub use buckets::{Bucket, fine_capacity};
pub use cuts::{BucketCut, BucketCuts};
pub use declaration::Declaration;
pub use dependence::Dependence;
pub use form::{Form, Quantity};
pub use graph::{Padded, pad_to};
use history::Advice;
pub use history::{History, Learning, Variations};
pub use lease::Lease;
pub use variation::{Class, Variation};

use crate::ir::{Digest, Fingerprint, Graph, Node, Op, PerNode};
use crate::target::{Target, cost};

/// What became of a step.
pub struct Decision {
    /// The hash of its form.
    pub form: Fingerprint,
    pub lease: Lease,
    /// `None` unless its sizes vary. It says what they were padded to, or else why they must be exact.
    pub outcome: Option<Result<String, String>>,
}

/// What a runtime keeps of the sizes that it has met.
#[derive(Clone, Copy)]
pub struct Padder<'a> {
    pub history: &'a History,
    pub learning: Learning<'a>,
    pub cuts: &'a BucketCuts,
}

impl Padder<'_> {
    /// `None` if the step is to be exact.
    pub fn choose(self, graph: &Graph, form: &Form) -> (Option<Choice>, Lease) {
        let Advice { variation, is_declared, lease } =
            self.history.meet(form.hash, &form.quantities, self.learning);
        let choice = |variation: Arc<Variation>| {
            let buckets = Buckets::choose(graph, &form.quantities, &variation);
            Choice { of_quantities: buckets.of_quantities(&variation), buckets, variation, is_declared }
        };
        (variation.map(choice), lease)
    }

    /// Whether no loop was rolled at the form's first sizes. None is then at any others, which would need other programs.
    pub fn stays_unrolled(self, form: &Form) -> bool {
        self.history.knows(form.hash, self.learning) && !self.history.knows(rolling(form), self.learning)
    }

    pub fn note_rolled(self, form: &Form) {
        self.history.meet(rolling(form), &[Quantity::Size(0)], self.learning);
    }
}

/// Under this hash the history notes that a form has been rolled, so that the note is saved and forgotten as any form is.
fn rolling(form: &Form) -> Fingerprint {
    Fingerprint::of(&("rolled", form.hash))
}

/// How far a step is to be padded.
pub struct Choice {
    variation: Arc<Variation>,
    buckets: Buckets,
    of_quantities: Vec<Option<Bucket>>,
    is_declared: bool,
}

impl Choice {
    /// Steps with one key have one padded graph. `more` is whatever else their cut depends on.
    pub fn key(&self, form: &Form, more: impl Hash) -> Fingerprint {
        let mut digest = Digest::default();
        digest.add((form.hash, form.rest, &self.buckets.free_sizes, self.is_declared, more));
        for (bucket, quantity) in self.of_quantities.iter().zip(&form.quantities) {
            digest.add(bucket.ok_or(quantity));
        }
        digest.fingerprint()
    }

    pub fn describe(&self) -> String {
        self.buckets.describe()
    }

    /// Fails with the reason that the step must be exact.
    pub fn apply(&self, exact: &Graph, target: &Target) -> Result<(Padded, PerNode<Dependence>), String> {
        let padded = pad_to(exact, &self.of_quantities)?;
        let graph = &padded.graph;
        let largest = graph.iter().filter(|(_, node)| !node.op.is_view()).map(|(_, it)| it.ty.bytes()).max();
        if largest.zip(target.memory_bytes).is_some_and(|(largest, memory)| largest > memory / 4) {
            return Err("an array would take over a quarter of the memory".into());
        }
        let dependences = dependence::of_nodes(exact, graph, &padded.sources, &self.variation, &self.buckets);
        // Declared sizes must find their programs, however much it costs.
        if !self.is_declared
            && waste_ns(graph, &dependences, target) > cost::of_compiling(target, exact.len())
        {
            return Err("the padding would take longer than a compile".into());
        }
        Ok((padded, dependences))
    }
}

/// What a typical size in its bucket loses: a quarter of the work on padded arrays, and the padding of its inputs.
fn waste_ns(padded: &Graph, dependences: &PerNode<Dependence>, target: &Target) -> u64 {
    let waste = |(id, node): (_, &Node)| match node.op {
        _ if dependences[id].sizes.is_empty() || conv::is_repair(&node.op) => 0,
        Op::Input(..) => node.ty.bytes() as u64 / target.rates.host_bytes_per_ns,
        _ => cost::of_node(target, padded, id) / 4,
    };
    padded.iter().map(waste).fold(0, u64::saturating_add)
}
