//! Outputs that a step has taken on, and that have no value yet. Each gets one, or an error, however its step ends.

use std::ops::Range;
use std::sync::Arc;

use super::Handle;
use super::cursor::LogCursor;
use super::progress::Progress;
use super::results::NodeValues;
use crate::runtime::Outputs;
use crate::types::Error;

/// What a step stores.
#[derive(Default)]
pub struct StepOutputs {
    /// Each node that gives some, with their numbers.
    pub nodes: Vec<(Handle, Range<usize>)>,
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
    /// What another thread has promised first stays that thread's. The nodes give up their operands when their last pin ends.
    pub fn new(outputs: StepOutputs) -> Promise {
        let progress = Arc::<Progress>::default();
        let mut cursor = LogCursor::default();
        for (handle, numbers) in &outputs.nodes {
            let node = cursor.node(handle.at);
            if node.results.is_none() {
                let count = node.kind.results.len().max(1);
                let is_referenced = |result| node.references_to(result) > 0;
                node.results = Some(
                    NodeValues::promised(count, &progress, outputs.pairs(numbers), is_referenced).into(),
                );
            }
        }
        drop(cursor);
        Promise { outputs, progress }
    }

    /// Gives each output its value.
    pub fn keep(&mut self, mut outputs: Outputs) {
        self.settle(Ok(&mut outputs));
    }

    pub fn fail(&mut self, error: &Error) {
        self.settle(Err(&Arc::new(error.clone())));
    }

    fn settle(&mut self, mut outcome: Result<&mut Outputs, &Arc<Error>>) {
        let promised = std::mem::take(&mut self.outputs);
        let mut cursor = LogCursor::default();
        for (handle, numbers) in &promised.nodes {
            let (node, garbage) = cursor.node_and_garbage(handle.at);
            let outcome = outcome.as_deref_mut().map_err(|error| *error);
            let results = node.results.as_mut().expect("it has been promised");
            results.settle(&self.progress, promised.pairs(numbers), outcome, garbage);
        }
        cursor.release_all(promised.nodes.into_iter().map(|(handle, _)| handle.into_reference()));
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
