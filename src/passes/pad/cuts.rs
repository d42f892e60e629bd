//! The cut that all the sizes in a bucket share.

use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;

use super::form::Quantity;
use super::graph::Padded;
use super::scalar::{self, Scalar};
use crate::ir::{Fingerprint, Graph, Id};
use crate::passes::choose::Notes;
use crate::passes::segment::{Cut, Padding, Slot};
use crate::types::Type;

pub struct BucketCut {
    /// It takes the exact graph's scalars after its own.
    cut: Cut,
    scalars: Vec<Scalar>,
    /// The padded types.
    inputs: Vec<Type>,
    outputs: Vec<Type>,
    pub notes: Notes,
}

impl BucketCut {
    /// `cut` is of the padded graph.
    pub fn new(Padded { graph, scalars, .. }: Padded, mut cut: Cut, notes: Notes) -> BucketCut {
        for number in cut.invocations.iter_mut().flat_map(|it| &mut it.scalars) {
            if let Scalar::Old(old) = scalars[*number] {
                *number = scalars.len() + old;
            }
        }
        let inputs = graph.types_of(graph.inputs()).into_iter().cloned().collect();
        BucketCut { cut, scalars, inputs, outputs: graph.output_types(), notes }
    }

    /// As a cut of the `exact` graph, which has these quantities.
    pub fn for_sizes(&self, exact: &Graph, quantities: &[Quantity]) -> Cut {
        let changes = |ids: &[Id], padded: &[Type]| {
            let padding = |(slot, (exact, padded)): (Slot, (&Type, &Type))| {
                (exact != padded).then(|| Padding { slot, exact: exact.clone(), padded: padded.clone() })
            };
            Vec::from_iter(exact.types_of(ids).into_iter().zip(padded).enumerate().filter_map(padding))
        };
        let mut cut = self.cut.clone();
        cut.own_scalars = scalar::evaluate(&self.scalars, quantities);
        cut.padded_inputs = changes(exact.inputs(), &self.inputs);
        // Outputs of two sizes may be one padded value, so each gets a slot of its own.
        for output in changes(&exact.outputs, &self.outputs) {
            let source = std::mem::replace(&mut cut.outputs[output.slot], cut.slots);
            cut.padded_outputs.push((source, Padding { slot: cut.slots, ..output }));
            cut.slots += 1;
        }
        cut
    }
}

/// The most recently used, by their [keys](super::Choice::key).
pub struct BucketCuts(pub Mutex<LruCache<Fingerprint, Arc<BucketCut>>>);

impl BucketCuts {
    pub fn get_or_make(
        &self,
        key: Fingerprint,
        make: impl FnOnce() -> Result<BucketCut, String>,
    ) -> Result<Arc<BucketCut>, String> {
        if let Some(known) = self.0.lock().get(&key) {
            return Ok(known.clone());
        }
        let made = Arc::new(make()?);
        self.0.lock().put(key, made.clone());
        Ok(made)
    }
}
