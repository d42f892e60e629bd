//! Launches the steps of several jobs that have one key.

use std::sync::Arc;

use super::seats::{self, Capacity};
use crate::ir::{Fingerprint, Op};
use crate::passes::members::{Differences, Estimate, MemberStep};
use crate::passes::step::Step;
use crate::runtime::{Buffer, Evidence, Execution, InFlight, Inputs, Runtime, Seat, Suspect};
use crate::trace::meeting::{Answer, Input, Reply, Submission};
use crate::trace::plan_for;
use crate::trace::promise::Promise;
use crate::trace::stored::{self, Need};
use crate::types::{Literal, Result, Type};

pub type Job = (Submission, Reply);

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

    /// Declines some jobs at once, and gives the answers for the others.
    pub fn launch(&mut self, jobs: Vec<Job>, round: u64, in_flight: &mut InFlight) -> Vec<(Reply, Answer)> {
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
            let seat = own.rev().find_map(|(input, _)| seat_of(input))?;
            (seat.capacity() == capacity).then(|| [seat.stack(), seat.row])
        };
        let batches = seats::assign(&Vec::from_iter(jobs.iter().map(seat)), capacity);
        let mut jobs = Vec::from_iter(jobs.into_iter().map(Some));
        let is_recurring = last_round.is_some_and(|last| last + 1 == round);
        let mut answers = Vec::new();
        for batch in batches {
            let seated =
                batch.into_iter().enumerate().filter_map(|(row, job)| Some((row, jobs[job?].take()?)));
            let (rows, jobs): (Vec<usize>, Vec<Job>) = seated.unzip();
            match self.prepare(&jobs, &rows, capacity, is_recurring) {
                Some(Ok((execution, stacks))) => {
                    answers.extend(self.run(execution, &stacks, jobs, &rows, in_flight))
                }
                // Nothing has run, and each job meets for itself whatever was its own fault.
                _ => decline(jobs),
            }
        }
        answers
    }

    /// Returns whether there are new ones.
    fn note_differences(&mut self, jobs: &[Job]) -> bool {
        let identity = |input: &Input| match input {
            Input::Row(seat) => [seat.stack(), seat.row],
            Input::Other(stored) => {
                [stored.lock().buffer().map_or(Arc::as_ptr(stored).addr(), Buffer::address), 0]
            }
        };
        let (first, _) = &jobs[0];
        let mut has_grown = false;
        for (number, differs) in self.differences.inputs.iter_mut().enumerate().filter(|it| !*it.1) {
            let own = identity(&first.inputs[number]);
            *differs = jobs.iter().any(|(job, _)| identity(&job.inputs[number]) != own);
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
        let mut seats = jobs.iter().map(|(job, _)| seat_of(&job.inputs[number])).zip(rows).peekable();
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

    fn run(
        &self,
        execution: Execution,
        stacks: &[Option<Type>],
        jobs: Vec<Job>,
        rows: &[usize],
        in_flight: &mut InFlight,
    ) -> Vec<(Reply, Answer)> {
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
        batch.iter().for_each(|batch| in_flight.add(batch.queued()));
        let answer = |((promise, evidence, reply), &row)| {
            (reply, Answer::Launched { promise, evidence, batch: batch.clone(), row })
        };
        members.into_iter().zip(rows).map(answer).collect()
    }
}

fn seat_of(input: &Input) -> Option<Seat> {
    match input {
        Input::Row(seat) => Some(seat.clone()),
        Input::Other(stored) => stored.lock().buffer()?.seat(),
    }
}
