//! A step's compiled segments and their wiring.

use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::buffer::Buffer;
use super::diagnostics::counts::StepCounts;
use super::diagnostics::explain::Outline;
use super::diagnostics::footprint::Footprint;
use super::rows::{OutputRows, RowOf, input_rows};
use super::verdict::{Dependences, Evidence};
use crate::backend::Executable;
use crate::ir::{Fingerprint, Graph};
use crate::passes::pad::Lease;
use crate::passes::segment::Cut;
use crate::types::{Result, Sharding, Type};

/// The plans of about one iteration of a training loop.
pub const RECENT_PLANS: usize = 8;

pub struct Compiled {
    pub key: Fingerprint,
    pub executable: Box<dyn Executable>,
    pub outputs: Vec<Output>,
    pub scalars: usize,
    pub footprint: Footprint,
    pub source: Option<Source>,
}

/// A program as XLA was given it. It is kept only while dumping, for the later steps that launch it too.
pub struct Source {
    pub key: Fingerprint,
    pub hlo: Vec<u8>,
}

pub struct Output {
    pub ty: Type,
    pub bytes: usize,
    /// The input whose memory it may take over.
    pub overwrites: Option<usize>,
    /// In a partitioned program.
    pub sharding: Option<Arc<Sharding>>,
}

impl Compiled {
    pub fn new(
        key: Fingerprint,
        executable: Box<dyn Executable>,
        graph: &Graph,
        donations: &[(usize, usize)],
    ) -> Compiled {
        let output = |ty: Type| Output { bytes: ty.bytes(), ty, overwrites: None, sharding: None };
        let mut outputs = Vec::from_iter(graph.output_types().into_iter().map(output));
        donations.iter().for_each(|&(input, output)| outputs[output].overwrites = Some(input));
        Compiled {
            key,
            executable,
            outputs,
            scalars: graph.scalar_count(),
            footprint: Footprint::of(graph, donations),
            source: None,
        }
    }
}

pub enum Runnable {
    Program(Arc<Compiled>),
    /// Compiled when its members meet, since only then are their devices known.
    Collective,
}

/// Uploaded vectors of scalars, by their contents. Equal invocations share one, and slice offsets rarely change between
/// steps.
#[derive(Default)]
pub struct Packs {
    previous: FxHashMap<Vec<u64>, Buffer>,
    present: FxHashMap<Vec<u64>, Buffer>,
}

impl Packs {
    pub fn get(&mut self, pack: &[u64], upload: impl FnOnce() -> Result<Buffer>) -> Result<Buffer> {
        if let Some(buffer) = self.present.get(pack) {
            return Ok(buffer.clone());
        }
        let (pack, buffer) = match self.previous.remove_entry(pack) {
            Some(known) => known,
            None => (pack.to_vec(), upload()?),
        };
        self.present.insert(pack, buffer.clone());
        Ok(buffer)
    }

    /// Frees the last step's, but for these. A new one then usually gets the same address, and a CUDA graph need not be patched.
    pub fn keep_only<'a>(&mut self, packs: impl Iterator<Item = &'a [u64]>) {
        self.present.extend(packs.filter_map(|pack| self.previous.remove_entry(pack)));
        self.previous.clear();
    }

    /// Those that this step has used, for the next.
    pub fn take_used(&mut self) -> Packs {
        Packs { previous: std::mem::take(&mut self.present), ..Packs::default() }
    }
}

pub(super) struct Tally {
    /// All but the peak, which each run has its own of.
    pub counts: StepCounts,
    /// Whether the run that was last reported fitted in memory.
    pub has_fitted: Mutex<Option<bool>>,
}

pub struct Plan {
    /// It keeps the segments only for a profile, or if one is a collective, for that and for [recomputations](super::Recomputation).
    pub(super) cut: Cut,
    /// For each segment.
    pub(super) runnables: Vec<Runnable>,
    /// For each slot, whether it is an input that is stacked or padded. It ends with the last that is.
    pub(super) is_rearranged: Vec<bool>,
    pub(super) input_rows: Vec<Option<RowOf>>,
    pub(super) output_rows: OutputRows,
    pub(super) ops: usize,
    pub(super) parameters: usize,
    /// For each device.
    pub(super) packs: Mutex<FxHashMap<usize, Packs>>,
    pub(super) outline: Outline,
    pub(super) dependences: Arc<Dependences>,
    /// Only in a dry run.
    pub(super) counts: Option<Box<Tally>>,
    pub lease: Lease,
    pub is_padded: bool,
    /// The hash of the step's form once it was rolled, if it could have been padded.
    pub form: Option<Fingerprint>,
    /// How much of the step its distinct segments are, from 0 to 1.
    pub compiled_share: f64,
    /// The devices of a sharded step. Each of its programs runs on them all.
    pub mesh: Option<Arc<[usize]>>,
}

impl Plan {
    pub(super) fn new(
        step: &Graph,
        cut: Cut,
        runnables: Vec<Runnable>,
        outline: Outline,
        dependences: Dependences,
        mesh: Option<Arc<[usize]>>,
    ) -> Plan {
        let (ops, parameters, packs) =
            (step.len() - step.inputs().len(), step.parameter_count(), Mutex::default());
        Plan {
            is_rearranged: rearranged_slots(&cut),
            input_rows: input_rows(&cut),
            output_rows: OutputRows::of(&cut, mesh.is_some()),
            cut,
            runnables,
            ops,
            parameters,
            packs,
            outline,
            dependences: dependences.into(),
            counts: None,
            lease: Lease::default(),
            is_padded: false,
            form: None,
            compiled_share: 0.0,
            mesh,
        }
    }

    /// Whether the input with this number is stacked or padded before the first launch.
    pub fn rearranges(&self, input: usize) -> bool {
        self.is_rearranged.get(input) == Some(&true)
    }

    pub fn has_run(&self) -> bool {
        !self.packs.lock().is_empty()
    }

    pub fn programs(&self) -> impl Iterator<Item = &Arc<Compiled>> {
        self.runnables.iter().filter_map(|runnable| match runnable {
            Runnable::Program(program) => Some(program),
            Runnable::Collective => None,
        })
    }

    pub fn blank_evidence(&self) -> Evidence {
        Evidence::new(self.dependences.clone())
    }
}

fn rearranged_slots(cut: &Cut) -> Vec<bool> {
    let rows = cut.stacked_inputs.iter().flat_map(|stack| stack.rows.iter().flatten().copied());
    let mut is_rearranged = Vec::new();
    for slot in rows.chain(cut.padded_inputs.iter().map(|padding| padding.slot)) {
        is_rearranged.resize(is_rearranged.len().max(slot + 1), false);
        is_rearranged[slot] = true;
    }
    is_rearranged
}
