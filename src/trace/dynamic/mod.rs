//! Dynamic batching: one set of programs for steps whose wiring keeps changing, while their functions do not.
//!
//! It looks at a new step, or a new tape, before anything is expanded or traced, as a [`dataflow`] of recorded calls.
//!
//! - Calls that do the same to different numbers of rows, such as routed experts, become one op: [`groups`].
//! - Once new wiring has cost too many compiles ([`churn`]), the calls are cut into [`cells`], which get a [`schedule`]. The [`machine`] runs
//!   each cell's instances together, over tables of values and of indices.

mod blocks;
mod cells;
pub(super) mod churn;
mod dataflow;
mod from_snapshot;
mod from_tape;
mod gradients;
mod groups;
mod joins;
mod launch;
mod machine;
mod member;
pub(super) mod memory;
mod nodes;
mod schedule;

use cells::Cells;
pub use dataflow::{Dataflow, Operand};
pub use from_tape::TapeEntry;
pub use gradients::Pullback;
pub use groups::Group;
pub use launch::Evaluate;
use machine::Machine;
use memory::Memory;
pub(super) use nodes::give;

use super::snapshot::Snapshot;
use super::{Handle, context, current};
use crate::runtime::{Plan, Runtime};
use crate::types::Result;

/// What became of a step that had no plan.
pub(super) enum Outcome {
    /// It is to be compiled.
    Unchanged(Box<Snapshot>),
    /// Some of its nodes have other work now.
    Grouped,
    /// It has run as cells, or else has failed to and is still pending.
    Ran,
}

pub(super) fn batch_step(snapshot: Snapshot, runtime: &Runtime, evaluate: Evaluate) -> Outcome {
    let Some(mut flow) = is_on(runtime).then(|| Dataflow::of_snapshot(&snapshot)).flatten() else {
        return Outcome::Unchanged(snapshot.into());
    };
    let groups = flow.groups();
    if !groups.is_empty() {
        drop(snapshot);
        // Another thread's walk may hold a node as it is.
        let mut is_done = true;
        for group in &groups {
            is_done &= group.replace(&flow);
        }
        return if is_done { Outcome::Grouped } else { Outcome::Ran };
    }
    if !flow.is_churning() {
        return Outcome::Unchanged(snapshot.into());
    }
    drop(snapshot);
    // The step's own plan then says what is wrong, and to which tensors.
    let _ = flow.run(runtime, None, evaluate);
    Outcome::Ran
}

/// Notes that a step needed a plan of its own.
pub(super) fn note_plan(snapshot: &Snapshot, plan: &Plan, runtime: &Runtime) {
    let is_profiled = context::with(|context| context.profiler.is_some());
    if let Some(form) = plan.form.filter(|_| is_on(runtime) && !is_profiled) {
        let ops = snapshot.ops();
        let calls = ops.iter().zip(&snapshot.entries).filter(|(_, entry)| entry.is_op).map(|(op, _)| op);
        // An update owes nothing for the forms of a backward pass, which will run without it.
        let has_backward_pass = calls.clone().any(|(kind, _)| kind.is_backward_pass);
        let charged = calls.filter(|(kind, _)| !(has_backward_pass && kind.is_bulk()));
        let names = Vec::from_iter(charged.map(|(kind, origin)| churn::Name::of(kind, origin.site)));
        with_memory(runtime, |memory| memory.churn.note_compiled(&names, form, plan.compiled_share));
    }
}

fn is_on(runtime: &Runtime) -> bool {
    // A batch has lanes and rows that mean nothing, in which a NaN is no fault.
    runtime.config().dynamic_batching && runtime.config().pads() && !runtime.checks_nan()
}

/// `body` may record and evaluate.
fn with_memory<R>(runtime: &Runtime, body: impl FnOnce(&mut Memory) -> R) -> R {
    let place = runtime.place(0);
    let known = context::with(|context| context.dynamic.take()).filter(|memory| memory.place == place);
    let mut memory = known.unwrap_or_else(|| Memory::new(place).into());
    let result = body(&mut memory);
    context::with(|context| context.dynamic = Some(memory));
    result
}

/// The gradient of one value, and how to take that of a cell.
pub struct Seed<'a> {
    pub value: usize,
    /// In at least `f32`.
    pub gradient: Handle,
    pub pullback: Pullback<'a>,
}

impl Dataflow {
    /// The loops over groups of rows that are to be one op each, in order.
    pub fn groups(&self) -> Vec<Group> {
        let chains = groups::chains(self);
        let runtime = (!chains.is_empty()).then(Runtime::current).and_then(Result::ok).filter(is_on);
        let Some(runtime) = runtime else { return Vec::new() };
        // Sizes that have stopped changing are quicker in an exact program.
        if with_memory(&runtime, |memory| memory.recent_sizes.has_settled(self.key(|it| it.name.exact))) {
            return Vec::new();
        }
        chains.iter().filter_map(|chain| Group::of(self, chain, runtime.target())).collect()
    }

    /// Whether it is to run as cells.
    pub fn is_churning(&self) -> bool {
        let Some(runtime) = current::started().filter(is_on) else { return false };
        let is_declaring = context::with(|context| context.probe.is_some());
        let names = self.names();
        with_memory(&runtime, |memory| {
            // If only its sizes change, padding serves it with fewer programs.
            let has_settled = memory.recent_wiring.has_settled(self.key(|it| it.name.any_size));
            !is_declaring && !has_settled && memory.churn.is_in_debt(&names)
        })
    }

    /// Gives each wanted array its value. With a `seed`, also returns the gradient of each watched value from outside that has one. If it
    /// fails, they are all still pending.
    pub fn run(
        &mut self,
        runtime: &Runtime,
        seed: Option<Seed>,
        evaluate: Evaluate,
    ) -> Result<Vec<(usize, Handle)>> {
        let calls = self.prune(seed.as_ref().map(|seed| seed.value));
        // No step of the machine's may start another, or wait for other jobs.
        let _inside = context::scoped(|context| &mut context.is_in_machine, true);
        with_memory(runtime, |memory| {
            let cells = Cells::of(self, &calls, seed.as_ref().map(|seed| seed.value), &mut memory.branches);
            let schedule = schedule::Schedule::of(self, &cells, memory, runtime.target());
            let mut machine = Machine::new(self, &cells, &schedule, memory, evaluate, seed.is_some())?;
            machine.run()?;
            let values = machine.wanted(runtime)?;
            let gradients =
                seed.map(|seed| machine.gradients(seed.value, seed.gradient, seed.pullback)).transpose()?;
            nodes::give(self.wanted.iter().map(|(array, _)| array).zip(values));
            Ok(gradients.unwrap_or_default())
        })
    }
}
