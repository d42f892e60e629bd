//! One run of a plan, which stops at each collective.

use std::sync::Arc;
use std::time::Instant;

use smallvec::{SmallVec, smallvec};

use super::buffer::Slots;
use super::diagnostics::profiler::{Profiler, Subject};
use super::in_flight::Queued;
use super::plan::{Compiled, Packs, Plan, Runnable};
use super::rows::Source;
use super::verdict::{Dependences, Evidence, Verdict};
use super::{Buffer, Inputs, Output, Place, RowOf, Rows, Runtime};
use crate::backend::{Argument, Launched};
use crate::ir::{Collective, Id, Op};
use crate::passes::segment::{Invocation, Slot, Use};
use crate::types::{Literal, Result, Sharding, Type};

/// One member's part in the collective that its execution has stopped at.
pub struct Contribution {
    pub collective: Collective,
    pub operand: Buffer,
    pub operand_type: Type,
    pub result_type: Type,
}

/// What a run gave. Each output must be taken once, in order.
pub struct Outputs {
    pub rows: Rows,
    /// `None` if no output can depend on bad data.
    pub verdict: Option<Arc<Verdict>>,
    /// `None` if they are spread over a mesh.
    pub place: Option<Place>,
    pub(super) dependences: Arc<Dependences>,
    pub(super) supply: Supply,
}

pub(super) enum Supply {
    Plan(Arc<Plan>, Slots),
    /// One row of a batch of jobs.
    Member {
        columns: Arc<[Column]>,
        row: usize,
    },
}

/// One output of all the members of a batch.
pub(super) enum Column {
    Shared(Buffer),
    /// Its number among the [`Rows`].
    Stack(u32),
}

impl Column {
    pub fn at(&self, row: usize) -> Output {
        match self {
            Column::Shared(buffer) => Output::Whole(buffer.clone()),
            &Column::Stack(stack) => Output::Row(RowOf { stack, index: row as u32 }),
        }
    }
}

impl Outputs {
    #[inline]
    pub fn take(&mut self, number: usize) -> Output {
        match &mut self.supply {
            Supply::Plan(plan, slots) => match plan.output_rows.of_output[number] {
                Source::Row(row) => Output::Row(row),
                Source::Slot { is_last_use } => {
                    Output::Whole(slots.take(&Use { slot: plan.cut.outputs[number], last: is_last_use }))
                }
            },
            Supply::Member { columns, row } => columns[number].at(*row),
        }
    }

    /// What the verdict calls the output.
    #[inline]
    pub fn value(&self, number: usize) -> Id {
        self.dependences.outputs[number]
    }
}

pub struct Execution {
    pub(super) runtime: Runtime,
    pub(super) plan: Arc<Plan>,
    pub(super) device: usize,
    pub(super) scalars: Vec<u64>,
    pub(super) slots: Slots,
    packs: Packs,
    /// The first of the plan's invocations that is not queued yet.
    pub(super) next: usize,
    queued: Queued,
    /// How many collectives it has stopped at.
    collectives: usize,
    pub(super) evidence: Evidence,
    pub profiler: Option<Arc<Profiler>>,
}

impl Execution {
    /// An input is overwritten only if this is the last handle to it by the time that it is needed. `moved` is told the number
    /// and the new place of each input that had to be copied into a stack, or into or out of padding.
    pub fn new(
        runtime: Runtime,
        device: usize,
        inputs: Inputs,
        mut scalars: Vec<u64>,
        evidence: Evidence,
        moved: &mut dyn FnMut(usize, Buffer),
    ) -> Result<Self> {
        let plan = inputs.plan.clone();
        let slots = runtime.arrange(inputs, moved)?;
        scalars.splice(..0, plan.cut.own_scalars.iter().copied());
        let packs = plan.packs.lock().remove(&device).unwrap_or_default();
        let mut execution = Execution {
            runtime,
            plan,
            device,
            scalars,
            slots,
            packs,
            next: 0,
            queued: Queued::new(),
            collectives: 0,
            evidence,
            profiler: None,
        };
        if !execution.runtime.0.target.is_host {
            execution.upload_packs()?;
        }
        Ok(execution)
    }

    /// A GPU starts a copy only once the work that is already queued has ended, so one between two launches would leave it idle.
    fn upload_packs(&mut self) -> Result<()> {
        let numbers = |invocation: &Invocation| match &self.plan.runnables[invocation.segment] {
            Runnable::Program(program) => Some(self.numbers(program, invocation)),
            Runnable::Collective => None,
        };
        let all = Vec::from_iter(self.plan.cut.invocations.iter().filter_map(numbers));
        self.packs.keep_only(all.iter().map(|numbers| &numbers[..]));
        all.iter().try_for_each(|numbers| self.pack(numbers).map(drop))
    }

    /// The invocation's run-time scalars.
    fn numbers(&self, program: &Compiled, invocation: &Invocation) -> SmallVec<[u64; 32]> {
        invocation.scalars[..program.scalars].iter().map(|&it| self.scalars[it]).collect()
    }

    /// The numbers on the device, if there are any.
    fn pack(&mut self, numbers: &[u64]) -> Result<Option<Buffer>> {
        if numbers.is_empty() {
            return Ok(None);
        }
        let upload = || {
            let literal = Literal::from_slice(numbers, &[numbers.len()]);
            match self.plan.mesh.as_deref() {
                Some(mesh) => self.runtime.upload_shards(&literal, &Sharding::replicated(1, mesh)),
                None => self.runtime.upload(&literal, self.device),
            }
        };
        self.packs.get(numbers, upload).map(Some)
    }

    pub fn resume(&mut self, result: Buffer) {
        // So that the collective's failure is reported even if its result is never read.
        self.queued.extend(result.storage().completion().map(|completion| (self.device, completion)));
        self.slots.fill(&self.plan.cut.invocations[self.next].outputs, [result]);
        self.next += 1;
    }

    /// The outputs of a plan with no collective, all queued by this thread, and what has been launched.
    pub fn run_alone(mut self) -> Result<(Vec<Buffer>, Queued)> {
        assert!(self.run()?.is_none(), "a collective needs its other members");
        let count = self.plan.dependences.outputs.len();
        let (mut outputs, queued) = self.finish();
        let buffer = |number| {
            let output = outputs.take(number);
            outputs.rows.buffer(output)
        };
        Ok(((0..count).map(buffer).collect(), queued))
    }

    /// Once all is queued: gives the step's outputs, and what has been launched.
    pub fn finish(mut self) -> (Outputs, Queued) {
        let rows = self.runtime.hand_out(&self.plan, &mut self.slots);
        self.gather_reports();
        let place = self.plan.mesh.is_none().then(|| self.runtime.place(self.device));
        let Execution { plan, device, slots, mut queued, evidence, .. } = self;
        let verdict = evidence.into_verdict(device, &mut queued);
        let dependences = plan.dependences.clone();
        (Outputs { rows, verdict, place, dependences, supply: Supply::Plan(plan, slots) }, queued)
    }

    /// The slot of each report.
    pub(super) fn report_slots(&self) -> &[Slot] {
        &self.plan.cut.outputs[self.plan.dependences.outputs.len()..]
    }

    /// Adds those that have been launched to the evidence.
    fn gather_reports(&mut self) {
        let launched = |(number, &slot): (usize, &Slot)| Some((number, self.slots.get(slot)?.clone()));
        self.evidence.reports = self.report_slots().iter().enumerate().filter_map(launched).collect();
    }

    /// Goes on to the end, or to a collective, whose result must then be given to [`Execution::resume`].
    pub fn run(&mut self) -> Result<Option<Contribution>> {
        let (Runtime(shared), plan) = (self.runtime.clone(), self.plan.clone());
        let mut donations = 0;
        let outcome = timed!(shared, launch_time, "launch", self.queue(&plan, &mut donations));
        shared.metrics.lock().donations += donations as u64;
        if self.next == plan.cut.invocations.len() {
            shared.report_counts(&plan, self.device);
            plan.packs.lock().insert(self.device, self.packs.take_used());
            let mut metrics = shared.metrics.lock();
            metrics.ops += plan.ops as u64;
            metrics.launches += plan.cut.invocations.len() as u64;
            (metrics.last_step_inputs, metrics.last_step_segments) =
                (plan.parameters, plan.cut.invocations.len());
        }
        outcome
    }

    /// Adds the inputs that were overwritten to `donations`.
    fn queue(&mut self, plan: &Plan, donations: &mut usize) -> Result<Option<Contribution>> {
        for invocation in &plan.cut.invocations[self.next..] {
            match &plan.runnables[invocation.segment] {
                Runnable::Program(program) if self.profiler.is_some() => {
                    *donations += self.launch_profiled(program, invocation)?;
                }
                Runnable::Program(program) => *donations += self.launch(program, invocation)?,
                Runnable::Collective => {
                    // Bad data must not reach the other members.
                    self.gather_reports();
                    self.evidence.judge(plan.dependences.collectives[self.collectives])?;
                    self.collectives += 1;
                    let graph = &plan.cut.segments[invocation.segment].graph;
                    let [input, output] = [graph.inputs()[0], graph.outputs[0]].map(|id| graph[id].clone());
                    let Op::Collective(collective) = output.op else {
                        unreachable!("it is a lone collective")
                    };
                    let operand = self.slots.take(&invocation.inputs[0]);
                    let (operand_type, result_type) = (input.ty, output.ty);
                    return Ok(Some(Contribution { collective, operand, operand_type, result_type }));
                }
            }
            self.next += 1;
        }
        Ok(None)
    }

    /// As [`launch`](Execution::launch), but it times the program, and before that its parts.
    #[cold]
    fn launch_profiled(&mut self, program: &Compiled, invocation: &Invocation) -> Result<usize> {
        let profiler = self.profiler.clone().expect("it is being profiled");
        let input = |input: &Use| self.slots.get(input.slot).expect("it is yet to be used").clone();
        let inputs = Vec::from_iter(invocation.inputs.iter().map(input));
        inputs.iter().try_for_each(|input| input.storage().wait())?;
        let subject = Subject { runtime: &self.runtime, plan: &self.plan, device: self.device };
        let parts = profiler.time_parts(subject, self.next, inputs, &self.numbers(program, invocation))?;
        let start = Instant::now();
        let donations = self.launch(program, invocation)?;
        self.queued.last().map_or(Ok(()), |(_, launch)| launch.wait())?;
        profiler.add_launch(parts, start.elapsed());
        Ok(donations)
    }

    /// Returns how many inputs were overwritten.
    fn launch(&mut self, program: &Compiled, invocation: &Invocation) -> Result<usize> {
        let pack = self.pack(&self.numbers(program, invocation))?;
        let (shared, device, slots) = (&*self.runtime.0, self.device, &mut self.slots);
        let buffers: SmallVec<[Buffer; 32]> =
            invocation.inputs.iter().map(|input| slots.take(input)).chain(pack).collect();
        let mesh = self.plan.mesh.as_deref();
        let mut is_expendable: SmallVec<[bool; 32]> = smallvec![false; buffers.len()];
        for input in program.outputs.iter().filter_map(|output| output.overwrites) {
            is_expendable[input] = buffers[input].is_expendable();
        }
        let (devices, mut arguments) =
            (mesh.unwrap_or(std::slice::from_ref(&device)), SmallVec::<[_; 32]>::new());
        for position in 0..devices.len() {
            arguments.extend(buffers.iter().zip(&is_expendable).map(|(buffer, &expendable)| {
                let shard = if mesh.is_some() { &buffer.shards()[position] } else { buffer };
                Argument { storage: shard.storage(), expendable }
            }));
        }
        let Launched { outputs, completions } = program.executable.run(devices, &arguments)?;
        self.queued.extend(completions.into_iter().map(|completion| (device, completion)));
        drop(arguments);
        drop(buffers);
        if mesh.is_some() {
            slots.fill(&invocation.outputs, self.runtime.sharded_outputs(outputs, &program.outputs));
        } else {
            let sizes = program.outputs.iter().map(|output| output.bytes);
            slots.fill(&invocation.outputs, Buffer::outputs(outputs, sizes, device, &shared.gauge));
        }
        shared.gauge.touch(devices.len() * program.executable.scratch_bytes());
        Ok(is_expendable.iter().filter(|&&it| it).count())
    }
}
