//! Launches the steps of several jobs that have one key.

use std::sync::Arc;

use indexmap::IndexMap;
use rustc_hash::FxHashMap;

use super::seats::{self, Capacity};
use crate::ir::{Fingerprint, Op};
use crate::passes::members::{Differences, Estimate, MemberStep};
use crate::passes::step::Step;
use crate::runtime::{Buffer, Evidence, Execution, Inputs, Queued, Runtime, Seat, Suspect};
use crate::trace::meeting::{Answer, Input, Reply, Submission};
use crate::trace::plan_for;
use crate::trace::promise::Promise;
use crate::trace::results::Stored;
use crate::trace::stored::{self, Need};
use crate::types::{Error, Literal, Result, Type};

/// An array of at most this size may be copied for each job that reads it.
const MAX_COPIED_BYTES: usize = 256 << 10;
/// A job's loop may take this many steps in each iteration.
const RECURRING_ROUNDS: u64 = 4;

pub type Job = (Submission, Reply);

/// A batch that has been queued.
pub struct Launch {
    pub queued: Queued,
    pub answers: Vec<(Reply, Answer)>,
}

pub fn decline(jobs: Vec<Job>) {
    for (submission, reply) in jobs {
        let Submission { snapshot, inputs, .. } = submission;
        // Each would keep its buffer from being overwritten.
        drop(inputs);
        reply.send(Answer::Declined(snapshot.into()));
    }
}

/// What is known of one step.
pub struct Batcher {
    runtime: Runtime,
    device: usize,
    solo: Step,
    blank_evidence: Evidence,
    /// They only grow, so that the programs stop changing.
    differences: Differences,
    /// For those differences. `None` if the jobs are to run alone.
    member: Option<(MemberStep, Estimate)>,
    capacity: Capacity,
    last_round: Option<u64>,
}

impl Batcher {
    pub fn new(runtime: &Runtime, device: usize, submission: &Submission) -> Batcher {
        let mut solo = submission.snapshot.to_step();
        let blank_evidence = runtime.lower_for_members(&mut solo);
        let mut scalars = vec![false; submission.snapshot.scalars.len()];
        // An offset is quicker if it is shared, but a float that is the same today seldom stays so.
        for (_, node) in solo.graph.iter() {
            if let Op::Scalar(number, ty) = &node.op {
                scalars[*number] = ty.dtype.is_float();
            }
        }
        Batcher {
            runtime: runtime.clone(),
            device,
            differences: Differences { inputs: vec![false; submission.inputs.len()], scalars },
            solo,
            blank_evidence,
            member: None,
            capacity: Capacity::default(),
            last_round: None,
        }
    }

    /// Sorts jobs by the large arrays that they share, such as datasets, which no batch is to copy.
    pub fn parties(&self, jobs: Vec<Job>) -> Vec<Vec<Job>> {
        let graph = &self.solo.graph;
        let is_large = |&number: &usize| graph[graph.inputs()[number]].ty.bytes() > MAX_COPIED_BYTES;
        let kept = (0..graph.inputs().len()).filter(|&number| !self.solo.donatable[number]);
        let large = Vec::from_iter(kept.filter(is_large));
        if large.is_empty() {
            return vec![jobs];
        }
        let mut readers = FxHashMap::<[usize; 2], usize>::default();
        for (job, _) in &jobs {
            large.iter().for_each(|&number| *readers.entry(job.inputs[number].identity()).or_default() += 1);
        }
        let mut parties = IndexMap::<Vec<Option<[usize; 2]>>, Vec<Job>>::new();
        for job in jobs {
            let arrays = large.iter().map(|&number| job.0.inputs[number].identity());
            let shared = arrays.map(|array| (readers[&array] > 1).then_some(array)).collect();
            parties.entry(shared).or_default().push(job);
        }
        parties.into_values().collect()
    }

    /// Any jobs that are in none of the launches have been declined.
    pub fn launch(&mut self, jobs: Vec<Job>, round: u64) -> Vec<Launch> {
        let last_round = self.last_round.replace(round);
        if self.note_differences(&jobs) || last_round.is_none() {
            let step = MemberStep::new(&self.solo, &self.differences);
            let is_sharded = !self.solo.graph.meshes().is_empty();
            let estimate = step.estimate(self.runtime.target(), jobs.len()).filter(|_| !is_sharded);
            self.member = estimate.map(|estimate| (step, estimate));
        }
        let Some((_, estimate)) = &self.member else {
            decline(jobs);
            return Vec::new();
        };
        let capacity = self.capacity.choose(jobs.len(), estimate);
        let seat = |(job, _): &Job| {
            let own = job.inputs.iter().zip(&self.differences.inputs).filter(|(_, differs)| **differs);
            // The last is likeliest to be an optimizer's, which no other step moves.
            let seat = own.rev().find_map(|(input, _)| seat_of(input, self.device))?;
            (seat.capacity() == capacity).then(|| [seat.stack(), seat.row])
        };
        let batches = seats::assign(&Vec::from_iter(jobs.iter().map(seat)), capacity);
        let mut jobs = Vec::from_iter(jobs.into_iter().map(Some));
        let is_recurring = last_round.is_some_and(|last| round - last <= RECURRING_ROUNDS);
        let mut launches = Vec::new();
        for batch in batches {
            let seated =
                batch.into_iter().enumerate().filter_map(|(row, job)| Some((row, jobs[job?].take()?)));
            let (rows, jobs): (Vec<usize>, Vec<Job>) = seated.unzip();
            match self.prepare(&jobs, &rows, capacity, is_recurring) {
                Some(Ok((execution, stacks))) => launches.push(self.run(execution, &stacks, jobs, &rows)),
                // Nothing has run, and each job meets for itself whatever was its own fault.
                failure => {
                    self.member
                        .take_if(|_| matches!(failure, Some(Err(Error::Compile(_) | Error::OutOfMemory(_)))));
                    decline(jobs);
                }
            }
        }
        launches
    }

    /// Returns whether there are new ones.
    fn note_differences(&mut self, jobs: &[Job]) -> bool {
        // Each job has an array of its own for a result that all of a batch share.
        let address = |input: &Input| match input {
            Input::Row(_) => None,
            Input::Other(stored) => stored.lock().buffer().map(Buffer::address),
        };
        let (first, _) = &jobs[0];
        let mut has_grown = false;
        for (number, differs) in self.differences.inputs.iter_mut().enumerate().filter(|it| !*it.1) {
            let own = &first.inputs[number];
            let own_address = address(own);
            let is_same = |input: &Input| {
                input.identity() == own.identity() || (own_address.is_some() && address(input) == own_address)
            };
            *differs = !jobs.iter().all(|(job, _)| is_same(&job.inputs[number]));
            has_grown |= *differs;
        }
        for (number, differs) in self.differences.scalars.iter_mut().enumerate().filter(|it| !*it.1) {
            *differs =
                jobs.iter().any(|(job, _)| job.snapshot.scalars[number] != first.snapshot.scalars[number]);
            has_grown |= *differs;
        }
        has_grown
    }

    /// The batch's execution, and the type of each output that has rows. `None` if it is past a limit.
    fn prepare(
        &self,
        jobs: &[Job],
        rows: &[usize],
        capacity: usize,
        is_recurring: bool,
    ) -> Option<Result<(Execution, Vec<Option<Type>>)>> {
        let (step, estimate) = self.member.as_ref()?;
        let (first, _) = &jobs[0];
        let outputs = self.solo.graph.output_types().into_iter().zip(&estimate.has_rows);
        let stacks = outputs.map(|(ty, has_rows)| has_rows.then(|| ty.stacked(capacity))).collect();
        let key = Fingerprint::of(&(first.key, &self.differences, capacity));
        let batched = || step.batched(capacity).expect("its memory is within the limits").0;
        Some(plan_for(&self.runtime, key, first.trigger, batched).and_then(|plan| {
            let mut inputs = Vec::new();
            for number in 0..first.inputs.len() {
                inputs.push(self.input(jobs, rows, capacity, number, is_recurring)?);
            }
            let mut scalars = first.snapshot.scalars.clone();
            for (&dtype, numbers) in &step.vectors {
                let mut sources = vec![&first.snapshot.scalars; capacity];
                for (&row, (job, _)) in rows.iter().zip(jobs) {
                    sources[row] = &job.snapshot.scalars;
                }
                let bits = sources.iter().flat_map(|own| numbers.iter().map(|&number| own[number]));
                let matrix = Literal::from_bits(Type::new(dtype, &[capacity, numbers.len()]), bits)?;
                inputs.push(self.runtime.upload(&matrix, self.device)?);
                for (position, &number) in (0..).zip(numbers) {
                    scalars[number] = position;
                }
            }
            let evidence = plan.blank_evidence();
            let inputs = Inputs::of(plan, inputs);
            Ok((
                Execution::new(self.runtime.clone(), self.device, inputs, scalars, evidence, &mut |_, _| {})?,
                stacks,
            ))
        }))
    }

    fn input(
        &self,
        jobs: &[Job],
        rows: &[usize],
        capacity: usize,
        number: usize,
        is_recurring: bool,
    ) -> Result<Buffer> {
        let ty = &self.solo.graph[self.solo.graph.inputs()[number]].ty;
        let buffer = |(job, _): &Job, need| {
            let stored = stored::settled(&job.snapshot.input(number))?;
            stored::to_device(&stored, ty, &self.runtime, self.device, need)
        };
        if !self.differences.inputs[number] {
            return buffer(&jobs[0], Need::Plain);
        }
        let mut seats =
            jobs.iter().map(|(job, _)| seat_of(&job.inputs[number], self.device)).zip(rows).peekable();
        if let Some(first) = seats.peek().and_then(|(seat, _)| seat.clone())
            && first.capacity() == capacity
            && seats
                .all(|(seat, &row)| seat.is_some_and(|seat| [seat.stack(), seat.row] == [first.stack(), row]))
            && let Some(whole) =
                first.whole().filter(|whole| self.runtime.owns(whole) && whole.device() == self.device)
        {
            return Ok(whole);
        }
        let mut own = Vec::with_capacity(jobs.len());
        for (&row, job) in rows.iter().zip(jobs) {
            own.push((row, buffer(job, Need::Rearranged)?));
        }
        let ty = ty.stacked(capacity);
        let whole = self.runtime.stack_of_members(&own, &ty)?;
        // What the next step will read again, such as a job's own data, moves into the stack.
        if is_recurring && !self.solo.donatable[number] && !self.runtime.is_dry_run() {
            for ((job, _), row) in jobs.iter().zip(self.runtime.rows_of_members(whole.clone(), &ty, rows)) {
                stored::replace_copy(&job.snapshot.input(number), row, &self.runtime);
            }
        }
        Ok(whole)
    }

    fn run(&self, execution: Execution, stacks: &[Option<Type>], jobs: Vec<Job>, rows: &[usize]) -> Launch {
        let mut members = Vec::with_capacity(jobs.len());
        // Dropping the snapshots frees the last other handle to each donatable stack.
        for (Submission { mut snapshot, suspects, .. }, reply) in jobs {
            let mut evidence = self.blank_evidence.clone();
            evidence.sites = std::mem::take(&mut snapshot.check_sites);
            for (number, Suspect { verdict, value }) in &suspects {
                evidence.inherit(*number, verdict, *value);
            }
            members.push((Promise::new(snapshot.step_outputs()), evidence, reply));
        }
        let batch = execution.run_for_members(stacks, rows).map(Arc::new);
        let queued = batch.iter().flat_map(|batch| batch.queued()).collect();
        let answer = |((promise, evidence, reply), &row)| {
            (reply, Answer::Launched { promise, evidence, batch: batch.clone(), row })
        };
        Launch { queued, answers: members.into_iter().zip(rows).map(answer).collect() }
    }
}

fn seat_of(input: &Input, device: usize) -> Option<Seat> {
    match input {
        Input::Row(seat) => Some(seat.clone()),
        Input::Other(stored) => match &*stored.lock() {
            Stored::Device(copies, _) => copies.iter().find(|copy| copy.device() == device)?.seat(),
            _ => None,
        },
    }
}
