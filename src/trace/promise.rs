//! Outputs that have given up their operands and have no value yet. Each gets one, or an error, however its step ends.

use std::sync::Arc;

use smallvec::smallvec;

use super::node::{Node, State};
use super::progress::Progress;
use crate::runtime::{Execution, Queued};
use crate::types::Error;

pub struct Promise {
    /// `None` once settled.
    outputs: Vec<Option<Arc<Node>>>,
    pub progress: Arc<Progress>,
}

impl Promise {
    /// Leaves out those that another thread has promised first.
    pub fn new<'a>(outputs: impl Iterator<Item = &'a Arc<Node>>) -> Promise {
        let progress = Arc::<Progress>::default();
        let promise =
            |(index, node): (usize, &Arc<Node>)| node.promise(&progress, index).then(|| node.clone());
        Promise { outputs: outputs.enumerate().map(promise).collect(), progress }
    }

    /// Gives each output its value, and returns what the execution has left running.
    pub fn settle(&mut self, execution: Execution) -> Queued {
        let mut outputs = self.outputs.iter_mut();
        execution.finish(|buffer, suspect| {
            if let Some(output) = outputs.next().and_then(Option::take) {
                output.settle(State::Device(smallvec![buffer.clone()], suspect));
            }
        })
    }

    /// Gives the error to all that are left.
    pub fn fail(&mut self, error: &Error) {
        let error = Arc::new(error.clone());
        self.outputs.drain(..).flatten().for_each(|output| output.settle(State::Failed(error.clone())));
    }
}

/// Other threads must not wait for ever if this one panics.
impl Drop for Promise {
    fn drop(&mut self) {
        if self.outputs.iter().any(Option::is_some) {
            self.fail(&Error::Run("the thread that was computing this tensor panicked".into()));
        }
        self.progress.finish();
    }
}
