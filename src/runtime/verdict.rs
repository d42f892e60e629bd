//! Which of a step's values depend on bad data.
//!
//! The next step is queued before that is known. So each output is a [`Suspect`] of its step's [`Verdict`], which is reached only
//! when something has to wait for the device anyway. It follows from the step's [reports](crate::transform::lower_checks) and from
//! the verdicts on its inputs. When all is well, that takes one small read for each step, and no walk of its graph.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Buffer, Queued};
use crate::backend::Completion;
use crate::ir::{EntityRef, Id};
use crate::passes::step::Step;
use crate::transform::{Legend, bad_element, deciding_inputs};
use crate::types::{DType, Error, Result, Site, Type};

/// How a step's values, as they were recorded, depend on each other and on its checks.
#[derive(Default)]
pub struct Dependences {
    operands: Vec<Id>,
    /// Where each node's operands end.
    ends: Vec<u32>,
    inputs: Vec<Id>,
    pub outputs: Vec<Id>,
    pub collectives: Vec<Id>,
    /// The inputs that decide whether a `while` ends.
    deciding: FxHashSet<Id>,
    /// As in [`Step`].
    check_ends: Vec<Id>,
    pub legends: Vec<Legend>,
}

impl Dependences {
    /// Without the legends, which the passes give.
    pub fn of(Step { graph: step, check_ends, .. }: &Step) -> Dependences {
        let mut new = Dependences {
            inputs: step.inputs().to_vec(),
            outputs: step.outputs.clone(),
            check_ends: check_ends.clone(),
            ..Default::default()
        };
        for (id, node) in step.iter() {
            new.operands.extend(&node.operands);
            new.ends.push(new.operands.len() as u32);
            new.collectives.extend(node.op.is_collective().then_some(id));
        }
        let inputs = step.inputs().iter().zip(deciding_inputs(step));
        new.deciding = inputs.filter_map(|(&input, decides)| decides.then_some(input)).collect();
        new
    }

    pub fn set_legends(&mut self, legends: Vec<Legend>, is_dry_run: bool) {
        self.legends = legends;
        if is_dry_run {
            // A report of zeros would say that every check has failed.
            self.legends.iter_mut().for_each(Vec::clear);
        }
    }

    /// Gives each node the error of an operand, if one has any.
    fn spread(&self, faults: &mut Faults) {
        let mut start = 0;
        for (index, &end) in self.ends.iter().enumerate() {
            let operands = &self.operands[start..end as usize];
            if let Some(error) = operands.iter().find_map(|operand| faults.get(operand)).cloned() {
                faults.insert(Id::new(index), error);
            }
            start = end as usize;
        }
    }
}

/// The error of each value that has one.
type Faults = FxHashMap<Id, Arc<Error>>;

fn outcome(error: Option<&Arc<Error>>) -> Result<()> {
    error.map_or(Ok(()), |error| Err(Error::clone(error)))
}

/// What one run of a plan gathers for its verdict.
#[derive(Clone)]
pub struct Evidence {
    pub(super) dependences: Arc<Dependences>,
    /// The user's line for each recorded op that is or holds a check, in order. Runs of one plan may differ in these.
    pub sites: Vec<Site>,
    /// Those that have been launched, each with its number.
    pub(super) reports: Vec<(usize, Buffer)>,
    /// By their addresses.
    earlier: FxHashMap<usize, Earlier>,
}

/// A step that gave some of the inputs.
#[derive(Clone)]
struct Earlier {
    verdict: Arc<Verdict>,
    /// Each input, and the value that it was there.
    inputs: Vec<[Id; 2]>,
}

impl Evidence {
    pub(super) fn new(dependences: Arc<Dependences>) -> Evidence {
        Evidence { dependences, sites: Vec::new(), reports: Vec::new(), earlier: FxHashMap::default() }
    }

    /// Notes that the input with this number may depend on bad data.
    #[inline]
    pub fn inherit(&mut self, input: usize, verdict: &Arc<Verdict>, value: Id) {
        if verdict.is_known_to_be_clean() {
            return;
        }
        let new = || Earlier { verdict: verdict.clone(), inputs: Vec::new() };
        let earlier = self.earlier.entry(Arc::as_ptr(verdict).addr()).or_insert_with(new);
        earlier.inputs.push([self.dependences.inputs[input], value]);
    }

    /// Waits for the evidence so far, and fails if it shows that `value` depends on bad data.
    pub fn judge(&self, value: Id) -> Result<()> {
        outcome(self.faults().get(&value))
    }

    /// Before the launch: fails if the condition of a `while` would depend on bad data from an earlier step, on which it might never end.
    pub fn judge_loops(&self) -> Result<()> {
        let deciding = &self.dependences.deciding;
        for Earlier { verdict, inputs } in self.earlier.values().filter(|_| !deciding.is_empty()) {
            for [_, value] in inputs.iter().filter(|[input, _]| deciding.contains(input)) {
                outcome(verdict.faults().get(value))?;
            }
        }
        Ok(())
    }

    /// `None` if nothing is in doubt. The verdict joins what the step has `queued` on `device`.
    pub(super) fn into_verdict(self, device: usize, queued: &mut Queued) -> Option<Arc<Verdict>> {
        if self.reports.is_empty() && self.earlier.is_empty() {
            return None;
        }
        // Even if no thread ever asks, the chain of open verdicts grows no longer than the device's queue.
        for older in self.open_verdicts().iter().flat_map(|earlier| earlier.open_verdicts()) {
            if older.is_ready() {
                older.faults();
            }
        }
        let last_launch = queued.last().map(|(_, launch)| launch.clone());
        let verdict =
            Arc::new(Verdict { evidence: Mutex::new(Some(self)), faults: OnceLock::new(), last_launch });
        queued.push((device, verdict.clone()));
        Some(verdict)
    }

    fn open_verdicts(&self) -> Vec<Arc<Verdict>> {
        let verdicts = self.earlier.values().map(|earlier| &earlier.verdict);
        verdicts.filter(|verdict| verdict.faults.get().is_none()).cloned().collect()
    }

    fn faults(&self) -> Faults {
        let mut faults = Faults::default();
        for Earlier { verdict, inputs } in self.earlier.values() {
            let theirs = verdict.faults();
            if !theirs.is_empty() {
                faults.extend(
                    inputs.iter().filter_map(|[input, value]| Some((*input, theirs.get(value)?.clone()))),
                );
            }
        }
        for (number, report) in &self.reports {
            self.read_report(&self.dependences.legends[*number], report, &mut faults);
        }
        if !faults.is_empty() {
            self.dependences.spread(&mut faults);
        }
        faults
    }

    fn read_report(&self, legend: &Legend, report: &Buffer, faults: &mut Faults) {
        let bytes = match report.storage().host_bytes(&Type::new(DType::F64, &[legend.len()])) {
            Ok(bytes) => bytes,
            Err(error) => {
                let error = Arc::new(error);
                return faults.extend(legend.iter().flatten().map(|(node, _)| (*node, error.clone())));
            }
        };
        for (status, checks) in bytes.as_chunks().0.iter().zip(legend) {
            let Some(element) = bad_element(f64::from_le_bytes(*status)) else { continue };
            for (node, check) in checks {
                let outer_site = self.sites[self.dependences.check_ends.partition_point(|end| end <= node)];
                let site = check.site.unwrap_or(outer_site);
                let message = format!("{} at {site}: {}", check.op, check.requirement.complaint(element));
                faults.entry(*node).or_insert_with(|| Arc::new(Error::Data(message)));
            }
        }
    }
}

pub struct Verdict {
    /// Given up once the faults are known, so that a verdict keeps no older one alive.
    evidence: Mutex<Option<Evidence>>,
    faults: OnceLock<Faults>,
    /// It tells when reaching the verdict would not wait.
    last_launch: Option<Arc<dyn Completion>>,
}

impl Verdict {
    #[inline]
    pub fn is_known_to_be_clean(&self) -> bool {
        self.faults.get().is_some_and(Faults::is_empty)
    }

    fn open_verdicts(&self) -> Vec<Arc<Verdict>> {
        self.evidence.lock().as_ref().map_or(Vec::new(), Evidence::open_verdicts)
    }

    /// Waits for the device. Older verdicts are reached first, so that this recurses only once.
    fn faults(&self) -> &Faults {
        self.faults.get_or_init(|| {
            let mut open = self.open_verdicts();
            while let Some(verdict) = open.pop() {
                let older = verdict.open_verdicts();
                if older.is_empty() {
                    verdict.faults();
                } else {
                    open.push(verdict);
                    open.extend(older);
                }
            }
            let evidence = self.evidence.lock().take();
            evidence.expect("a verdict is reached once").faults()
        })
    }
}

/// So that the thread's next `mark_step` reports the step's first fault.
impl Completion for Verdict {
    fn is_ready(&self) -> bool {
        self.last_launch.as_ref().is_none_or(|launch| launch.is_ready())
    }

    fn wait(&self) -> Result<()> {
        outcome(self.faults().iter().min_by_key(|(value, _)| **value).map(|(_, error)| error))
    }
}

/// A value that may depend on bad data.
#[derive(Clone)]
pub struct Suspect {
    pub verdict: Arc<Verdict>,
    pub value: Id,
}

impl Suspect {
    /// Waits for the verdict.
    pub fn judge(&self) -> Result<()> {
        outcome(self.verdict.faults().get(&self.value))
    }
}
