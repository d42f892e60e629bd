//! The handles of donated buffers, kept until their run has ended.
//!
//! The CPU plugin holds a donated buffer for the whole run, and destroying the handle waits for that. Doing so at once
//! would make every launch wait for its own end. The memory has passed to an output, so keeping one costs little.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::api::Api;
use super::event::Event;
use super::sys::{self, Handle};
use crate::backend::Completion;

/// Each queued run holds its inputs, such as a batch, so the caller may get only this many ahead of the device.
const MAX_QUEUED: usize = 3;

struct Run {
    ended: Arc<Event>,
    buffers: Vec<Handle>,
}

// SAFETY: PJRT buffers may be used and destroyed from any thread.
unsafe impl Send for Run {}

/// Those of one device, whose runs end in the order that they were queued.
#[derive(Default)]
pub struct Donated(Mutex<VecDeque<Run>>);

impl Donated {
    /// Keeps `buffers` until a call after the event `ended`, and destroys those that are due. It waits if the device
    /// is too far behind.
    ///
    /// # Safety
    /// The handles must belong to the caller, who gives them up.
    pub unsafe fn keep(&self, api: &Api, ended: Arc<Event>, buffers: Vec<Handle>) {
        let mut runs = self.0.lock();
        let over = runs.iter().take_while(|run| run.ended.is_ready()).count();
        runs.push_back(Run { ended, buffers });
        let due = over.max(runs.len().saturating_sub(MAX_QUEUED));
        let due: SmallVec<[Run; 2]> = runs.drain(..due).collect();
        drop(runs);
        for Run { ended, buffers } in due {
            // The event keeps a failure for whoever launched the run.
            let _ = ended.wait();
            // SAFETY: every handle in the queue is live and ours.
            buffers.into_iter().for_each(|buffer| _ = unsafe { api.call(sys::BufferDestroy { buffer }) });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::Pjrt;
    use super::super::tests::default_cpu;
    use crate::backend::{Argument, Backend, Program, Storage};
    use crate::ir::{Binary, Graph, Op};
    use crate::types::{Error, Literal};

    fn pinned() -> Pjrt {
        Pjrt::connect(&default_cpu(), 1, &Default::default()).unwrap()
    }

    fn doubling(like: &Literal, count: usize) -> Graph {
        let mut graph = Graph::default();
        for _ in 0..count {
            let input = graph.push_input(like.ty().clone());
            let doubled = graph.push(Op::Binary(Binary::Add), &[input, input]);
            graph.outputs.push(doubled);
        }
        graph
    }

    #[test]
    fn exactly_the_expendable_inputs_are_overwritten() {
        let (backend, ones) = (pinned(), Literal::from_slice(&[1f32; 4096], &[4096]));
        let double =
            backend.compile(&Program::new(doubling(&ones, 4), &[(0, 0), (1, 1), (2, 2), (3, 3)])).unwrap();
        let address = |storage: &dyn Storage| storage.host_bytes(ones.ty()).unwrap().as_ptr();
        let values = |storage: &dyn Storage| storage.download(ones.ty()).unwrap().to_vec::<f32>().unwrap();
        for mask in 0..16 {
            let inputs = [(); 4].map(|()| backend.upload(&ones, 0).unwrap());
            let addresses = inputs.each_ref().map(|input| address(&**input));
            let arguments: [Argument; 4] =
                std::array::from_fn(|it| Argument { storage: &*inputs[it], expendable: mask >> it & 1 == 1 });
            let outputs = double.run(&[0], &arguments).unwrap().outputs;
            for ((argument, before), output) in arguments.iter().zip(addresses).zip(&outputs) {
                assert_eq!(address(&**output) == before, argument.expendable, "with the mask {mask:04b}");
                assert_eq!(values(&**output), [2.0; 4096]);
                assert!(argument.expendable || values(argument.storage) == [1.0; 4096]);
            }
        }
    }

    #[test]
    fn a_failed_input_fails_the_run_whether_it_is_kept_or_donated() {
        let (backend, ones) = (pinned(), Literal::from_slice(&vec![1f32; 1 << 23], &[1 << 23]));
        let compile = |graph, donations| backend.compile(&Program::new(graph, donations)).unwrap();
        // Its second output is larger than the address space.
        let mut hopeless = doubling(&ones, 1);
        let shape = [1 << 24, 1 << 23];
        let huge = hopeless
            .push(Op::Broadcast { shape: shape[..].into(), axes: [1].into() }, &[hopeless.outputs[0]]);
        hopeless.outputs.push(huge);
        let (hopeless, double) = (compile(hopeless, &[]), compile(doubling(&ones, 2), &[(0, 0), (1, 1)]));
        for mask in 0..4 {
            let input = backend.upload(&ones, 0).unwrap();
            let failed = hopeless.run(&[0], &[Argument { storage: &*input, expendable: false }]).unwrap();
            let arguments = [(&failed.outputs[0], mask & 1 != 0), (&input, mask & 2 != 0)];
            let arguments =
                arguments.map(|(storage, expendable)| Argument { storage: &**storage, expendable });
            let later = double.run(&[0], &arguments).unwrap();
            assert!(later.outputs.iter().all(|output| output.wait().is_err()));
            for launched in [failed, later] {
                assert!(matches!(launched.completions[0].wait(), Err(Error::OutOfMemory(_))));
            }
        }
    }

    #[test]
    fn dropping_a_donated_buffer_does_not_wait_for_its_run() {
        let backend = pinned();
        let ones = Literal::from_slice(&vec![1f32; 1 << 22], &[1 << 22]);
        let double = backend.compile(&Program::new(doubling(&ones, 1), &[(0, 0)])).unwrap();
        // A run may happen to end before it is looked at. But if the drop waited, every run would.
        let outlives_its_input = |_| {
            let input = backend.upload(&ones, 0).unwrap();
            let launched = double.run(&[0], &[Argument { storage: &*input, expendable: true }]).unwrap();
            drop(input);
            let is_running = launched.completions.iter().any(|it| !it.is_ready());
            let doubled = launched.outputs[0].download(ones.ty()).unwrap().to_vec::<f32>().unwrap();
            assert!(doubled.iter().all(|&element| element == 2.0));
            is_running
        };
        assert!((0..100).any(outlives_its_input));
    }
}
