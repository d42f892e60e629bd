//! Times a program by the user's lines, on any device.
//!
//! It is [cut between its lines](between_lines), and each part is compiled and timed on the program's own inputs. The parts' results are
//! thrown away. Only where XLA fuses several lines, or in a loop of short ops, does the cost model share a time among them.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::ir::{Graph, Op, Origin};
use crate::passes::donate::donate;
use crate::passes::schedule::mark_last_uses;
use crate::passes::segment::{Cut, Segment};
use crate::passes::split::between_lines;
use crate::runtime::buffer::Slots;
use crate::runtime::plan::Runnable;
use crate::runtime::programs::Devices;
use crate::runtime::{Buffer, Runtime};
use crate::target::{Target, cost};
use crate::types::{DType, Literal, Result, Type};

/// Each part is timed this often, and counts with its median. The first run also touches new memory.
const RUNS: usize = 3;

/// Seconds for some lines, of which one may appear several times.
pub type Shares = Vec<(Origin, f64)>;

#[derive(Clone, Copy)]
pub struct Timer<'a> {
    runtime: &'a Runtime,
    device: usize,
    /// What it takes to launch a program that does nothing, and to hear that it has ended.
    overhead: Duration,
}

impl Timer<'_> {
    pub fn new(runtime: &Runtime, device: usize) -> Result<Timer<'_>> {
        let mut timer = Timer { runtime, device, overhead: Duration::ZERO };
        let mut nothing = Graph::default();
        nothing.outputs = vec![nothing.push(Op::Constant(0, Type::scalar(DType::F32)), &[])];
        let cut = between_lines(&nothing, runtime.target());
        timer.overhead = timer.run(&cut, &[], &[], &[])?.times[0];
        Ok(timer)
    }

    /// The seconds that each line of a segment takes.
    pub fn by_lines(
        self,
        Segment { graph, donations }: &Segment,
        inputs: &[Buffer],
        scalars: &[u64],
    ) -> Result<Shares> {
        let target = self.runtime.target();
        let mut cut = between_lines(graph, target);
        mark_last_uses(&mut cut);
        let is_donated = Vec::from_iter(
            (0..inputs.len()).map(|number| donations.iter().any(|&(input, _)| input == number)),
        );
        donate(&mut cut, &is_donated);
        let types = graph.parameter_types();
        let copied =
            Vec::from_iter(types.iter().zip(&is_donated).map(|(ty, &is_donated)| is_donated.then_some(ty)));
        let Timings { times, mut inputs_of_loops } = self.run(&cut, inputs, &copied, scalars)?;
        let mut seconds = Shares::new();
        for (number, (invocation, time)) in cut.invocations.iter().zip(times).enumerate() {
            let part = &cut.segments[invocation.segment].graph;
            let shares = match inputs_of_loops.remove(&number).zip(first_iteration(part, target)) {
                Some((inputs, graph)) => {
                    let scalars = Vec::from_iter(invocation.scalars.iter().map(|&number| scalars[number]));
                    self.by_lines(&Segment { graph, donations: Vec::new() }, &inputs, &scalars)?
                }
                None => estimates(target, part, None),
            };
            seconds.extend(scaled(shares, time));
        }
        Ok(seconds)
    }

    /// Each run gets its own copy of an input that has its type in `copied`, to overwrite.
    fn run(self, cut: &Cut, inputs: &[Buffer], copied: &[Option<&Type>], scalars: &[u64]) -> Result<Timings> {
        let Timer { runtime, device, overhead } = self;
        let runnables = runtime.0.runnables_for(cut, Devices::AnyOneAsItIs)?;
        let mut runs = vec![Vec::new(); cut.invocations.len()];
        let mut inputs_of_loops = FxHashMap::default();
        // One more run, which is not timed, is for the timeline and for the inputs of loops.
        for is_timed in [true; RUNS].into_iter().chain([false]) {
            let mut slots = Slots(vec![None; cut.slots]);
            for (slot, (input, ty)) in inputs.iter().zip(copied).enumerate() {
                slots.0[slot] = Some(ty.map_or(Ok(input.clone()), |ty| runtime.adopt(input, ty, device))?);
            }
            for (number, invocation) in cut.invocations.iter().enumerate() {
                let (Runnable::Program(program), _) = &runnables[invocation.segment] else {
                    unreachable!("a collective is no part of a program")
                };
                let part = &cut.segments[invocation.segment].graph;
                let mut arguments = Vec::from_iter(invocation.inputs.iter().map(|input| slots.take(input)));
                if !is_timed && part.has_control_flow() {
                    inputs_of_loops.insert(number, arguments.clone());
                }
                if program.scalars > 0 {
                    let bits =
                        Vec::from_iter(invocation.scalars[..program.scalars].iter().map(|&it| scalars[it]));
                    arguments.push(runtime.upload(&Literal::from_slice(&bits, &[bits.len()]), device)?);
                }
                arguments.iter().try_for_each(|argument| argument.storage().wait())?;
                let _span = (!is_timed).then(|| span_of(runtime, part));
                let start = Instant::now();
                let outputs = runtime.run_and_wait(program, arguments, device)?;
                runs[number].extend(is_timed.then(|| start.elapsed().saturating_sub(overhead)));
                slots.fill(&invocation.outputs, outputs);
            }
        }
        let median = |mut times: Vec<Duration>| *times.select_nth_unstable(RUNS / 2).1;
        Ok(Timings { times: runs.into_iter().map(median).collect(), inputs_of_loops })
    }
}

struct Timings {
    /// For each invocation.
    times: Vec<Duration>,
    inputs_of_loops: FxHashMap<usize, Vec<Buffer>>,
}

/// A part in the timeline, under its costliest line.
fn span_of(runtime: &Runtime, part: &Graph) -> tracing::span::EnteredSpan {
    let costliest = estimates(runtime.target(), part, None).into_iter().max_by(|a, b| a.1.total_cmp(&b.1));
    let site = costliest.map(|(origin, _)| tracing::field::display(origin.site));
    let is_backward = costliest.is_some_and(|(origin, _)| origin.is_backward);
    tracing::info_span!("line", site, is_backward, live_bytes = runtime.metrics().live_bytes).entered()
}

/// For a part that is a loop, one iteration on the same inputs. `None` if its ops are too short to be timed apart.
fn first_iteration(part: &Graph, target: &Target) -> Option<Graph> {
    let (_, node) = part.iter().find(|(_, node)| matches!(node.op, Op::Scan(..) | Op::While(_)))?;
    let body = &node.op.functions().last()?.body;
    let is_empty = matches!(node.op, Op::Scan(_, scan) if scan.length == 0);
    if is_empty
        || cost::of_graph(target, body)
            < target.rates.launch_ns * between_lines(body, target).invocations.len() as u64
    {
        return None;
    }
    let mut graph = part.clone();
    graph.attribute_to(node.origin);
    graph.outputs = graph.push_graph(body, |graph, op| {
        let Op::Input(side, ty) = op else { return None };
        let operand = node.operands[*side];
        if graph[operand].ty == *ty {
            return Some(operand);
        }
        let row = graph.push(Op::Slice { axis: 0, start: 0, len: 1, stride: 1 }, &[operand]);
        Some(graph.push(Op::Reshape(ty.shape.clone()), &[row]))
    });
    Some(graph)
}

/// The cost model's, for each node. A loop's is shared among the lines of its body.
pub fn estimates(target: &Target, graph: &Graph, caller: Option<Origin>) -> Shares {
    let is_needed = graph.needed();
    let mut shares = Shares::new();
    for (id, node) in graph.iter().filter(|&(id, node)| is_needed[id] && !matches!(node.op, Op::Input(..))) {
        let origin = node.origin.or(caller);
        let estimate = Duration::from_nanos(cost::of_node(target, graph, id));
        if node.op.is_control_flow() {
            let inner =
                node.op.functions().iter().flat_map(|function| estimates(target, &function.body, origin));
            shares.extend(scaled(inner.collect(), estimate));
        } else {
            shares.extend(origin.map(|origin| (origin, estimate.as_secs_f64())));
        }
    }
    shares
}

/// In seconds that add up to `total`.
pub fn scaled(mut shares: Shares, total: Duration) -> Shares {
    let sum: f64 = shares.iter().map(|(_, share)| share).sum();
    let count = shares.len() as f64;
    for (_, share) in &mut shares {
        *share = total.as_secs_f64() * if sum > 0.0 { *share / sum } else { 1.0 / count };
    }
    shares
}
