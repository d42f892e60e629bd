//! Outputs that have given up their operands and have no value yet. Each gets one, or an error, however its step ends.

use std::ops::Range;
use std::sync::Arc;

use super::node::{Node, State, Tuple};
use super::progress::Progress;
use super::results::{Results, Stored};
use crate::runtime::{Execution, Outputs, Queued};
use crate::types::Error;

/// What a step stores.
#[derive(Default)]
pub struct StepOutputs {
    /// Each node that gives some, with their numbers.
    pub nodes: Vec<(Arc<Node>, Range<usize>)>,
    /// For each output, which of its node's results it is.
    pub results: Vec<u32>,
}

impl StepOutputs {
    /// Pairs each of a node's results with the number of the output that it is.
    fn pairs(&self, numbers: &Range<usize>) -> impl Iterator<Item = (usize, usize)> {
        self.results[numbers.clone()].iter().map(|&result| result as usize).zip(numbers.clone())
    }
}

pub struct Promise {
    /// Empty once settled.
    outputs: StepOutputs,
    pub progress: Arc<Progress>,
}

impl Promise {
    /// What another thread has promised first stays that thread's.
    pub fn new(outputs: StepOutputs) -> Promise {
        let progress = Arc::<Progress>::default();
        for (node, numbers) in &outputs.nodes {
            let mut state = node.state_now();
            let unneeded = match &mut *state {
                State::Single(_) => None,
                State::Pending(_) if node.counts.is_none() => {
                    let running = State::Single(Stored::Running(progress.clone(), numbers.start));
                    std::mem::replace(&mut *state, running).into_work()
                }
                State::Pending(_) => {
                    let is_held = |result| node.is_held(result);
                    let count = node.kind.results.len();
                    let results = Results::promised(count, &progress, outputs.pairs(numbers), is_held);
                    let running = State::Tuple(Box::new(Tuple { results, work: None }));
                    let work = std::mem::replace(&mut *state, running).into_work();
                    let State::Tuple(tuple) = &mut *state else { unreachable!("it was just set") };
                    tuple.work = work;
                    tuple.take_unneeded_work()
                }
                State::Tuple(tuple) => {
                    tuple.results.promise_more(&progress, outputs.pairs(numbers));
                    tuple.take_unneeded_work()
                }
            };
            // Dropping the operands takes their locks.
            drop(state);
            drop(unneeded);
        }
        Promise { outputs, progress }
    }

    /// Gives each output its value, and returns what the execution has left running.
    pub fn keep(&mut self, execution: Execution) -> Queued {
        let (outputs, queued) = execution.finish();
        self.settle(Ok(&outputs));
        queued
    }

    pub fn fail(&mut self, error: &Error) {
        self.settle(Err(&Arc::new(error.clone())));
    }

    fn settle(&mut self, outcome: Result<&Outputs, &Arc<Error>>) {
        let promised = std::mem::take(&mut self.outputs);
        for (node, numbers) in &promised.nodes {
            match &mut *node.state_now() {
                State::Tuple(tuple) => tuple.results.settle(&self.progress, promised.pairs(numbers), outcome),
                State::Single(stored) => {
                    let value = match outcome {
                        Ok(outputs) => Stored::of_output(outputs, numbers.start),
                        Err(error) => Stored::Failed(error.clone()),
                    };
                    // The first value stands, since another thread may have read it.
                    if stored.is_promised_by(&self.progress) {
                        *stored = value;
                    }
                }
                State::Pending(_) => unreachable!("it has been promised"),
            }
        }
    }
}

/// Other threads must not wait for ever if this one panics.
impl Drop for Promise {
    fn drop(&mut self) {
        if !self.outputs.nodes.is_empty() {
            self.fail(&Error::Run("the thread that was computing this tensor panicked".into()));
        }
        self.progress.finish();
    }
}
