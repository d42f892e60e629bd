//! The one cost model: a roofline estimate, in nanoseconds, at the target's [`Rates`](super::Rates) and with its kernels.

use super::{MatmulPrecision, Target, kernel};
use crate::ir::{Dot, Function, Graph, Id, Op, Precision, Scan};
use crate::types::{Axes, DType, Type};

/// Fused ops share one pass over memory, so each is charged this fraction of a pass.
const OPS_PER_FUSION: u64 = 4;
/// A guess at how often a `While` goes round.
const TYPICAL_ITERATIONS: u64 = 16;
/// Each adds to the time to compile.
const MAX_TURN_OPS: usize = 512;

/// Counts each node that an output needs once, however many ops share it.
pub fn of_graph(target: &Target, graph: &Graph) -> u64 {
    let is_needed = graph.needed();
    let needed = graph.iter().filter(|&(id, _)| is_needed[id]);
    needed.map(|(id, _)| of_node(target, graph, id)).fold(0, u64::saturating_add)
}

/// A product reads quantized weights where they lie, at about a byte each.
pub fn of_node(target: &Target, graph: &Graph, id: Id) -> u64 {
    let node = &graph[id];
    let is_quantized = |&id: &Id| graph[id].op.dequantizes().is_some();
    if !matches!(node.op, Op::Dot(_)) || !node.operands.iter().any(is_quantized) {
        return of_op(target, &node.op, &graph.types_of(&node.operands), &node.ty);
    }
    let stored =
        |id: &Id| graph[*id].ty.with_dtype(if is_quantized(id) { DType::U8 } else { graph[*id].ty.dtype });
    let operands = Vec::from_iter(node.operands.iter().map(stored));
    of_op(target, &node.op, &Vec::from_iter(&operands), &node.ty)
}

/// Every op but an input costs at least 1, so that of two equal programs the shorter wins.
pub fn of_op(target: &Target, op: &Op, operands: &[&Type], result: &Type) -> u64 {
    let rates = &target.rates;
    let pass = |ty: &Type| of_pass(target, ty);
    let traffic = || operands.iter().map(|ty| pass(ty)).sum::<u64>() + pass(result);
    let kernel = || rates.kernel_ns + traffic().max(of_arithmetic(target, op, operands, result));
    // Work that does not vectorize, in the time of as many bytes.
    let for_each_element =
        |bytes: usize| (result.elements() as u64).saturating_mul(bytes as u64) / rates.bytes_per_ns;
    let slowest_body = || op.functions().iter().map(|it| of_graph(target, &it.body)).max().unwrap_or(0);
    let cost = match op {
        Op::Input(..) => return 0,
        Op::Constant(..) | Op::Scalars(..) | Op::StopGradient | Op::Check(_) | Op::Result(..) => 0,
        Op::Call(_) if op.is_view() => 1,
        Op::Call(function) if target.offers(&function.name) => of_kernel(target, function),
        Op::Call(_) | Op::Cond(_) => slowest_body(),
        Op::Scan(function, scan) => of_scan(target, &function.body, *scan),
        Op::While(_) => slowest_body().saturating_mul(TYPICAL_ITERATIONS),
        Op::Scalar(..)
        | Op::Iota(..)
        | Op::Broadcast { .. }
        | Op::Reshape(_)
        | Op::Barrier
        | Op::Shard(_) => 1,
        // Two operands are two streams, of which fusion rarely saves more than one.
        Op::Binary(_) => 1 + traffic() / 2,
        Op::Unary(_)
        | Op::Compare(_)
        | Op::Select
        | Op::Convert(_)
        | Op::Reverse(_)
        | Op::Slice { .. }
        | Op::Pad { .. }
        | Op::DynamicSlice { .. } => 1 + 2 * pass(result) / OPS_PER_FUSION,
        Op::Random(_) => for_each_element(30),
        // Whole rows move together if the last axis stays.
        Op::Transpose(order) if order.iter().next_back() == order.len().checked_sub(1) => {
            1 + 2 * pass(result)
        }
        Op::Transpose(_) => 1 + 2 * rates.strided_slowdown * pass(result),
        Op::DynamicUpdate(_) => rates.kernel_ns + 2 * pass(operands[1]),
        // It moves an element at a time.
        Op::Gather(indexing) if indexing.axis + 1 == operands[0].rank() => {
            rates.kernel_ns + 2 * rates.strided_slowdown * pass(result)
        }
        Op::Gather(_) => rates.kernel_ns + 2 * pass(result),
        Op::Reduce(_, axes) if !axes.contains(operands[0].rank().saturating_sub(1)) => {
            rates.kernel_ns + rates.strided_slowdown * traffic()
        }
        Op::Argsort { axis, .. } => {
            pass(operands[0]) + for_each_element(150 * operands[0].shape[*axis].max(2).ilog2() as usize)
        }
        Op::Dot(dot) => kernel().saturating_add(of_rearranging(target, dot, operands)),
        Op::Conv(conv) if conv.groups > 1 => kernel().saturating_mul(rates.grouped_slowdown),
        Op::Conv(_) | Op::Concat(_) | Op::ScatterAdd(_) | Op::ScatterMax(_) | Op::Reduce(..) => kernel(),
        Op::Cumsum(_) | Op::Collective(_) | Op::Kernel(_) => kernel(),
    };
    cost.saturating_add(1)
}

/// Reading or writing an array once.
pub fn of_pass(target: &Target, ty: &Type) -> u64 {
    ty.bytes() as u64 / target.rates.bytes_per_ns
}

/// A program of this many [`ops`].
pub fn of_compiling(target: &Target, ops: usize) -> u64 {
    target.rates.compile_ns + target.rates.compile_op_ns * ops as u64
}

/// How many ops the compiler sees in this one.
pub fn ops(op: &Op) -> usize {
    match op {
        Op::Input(..) | Op::Result(..) => 0,
        _ if op.is_control_flow() => {
            let inner = op.functions().iter().flat_map(|function| function.body.iter());
            1 + inner.map(|(_, node)| ops(&node.op)).sum::<usize>()
        }
        _ => usize::from(!op.is_view()),
    }
}

/// That of a product or a convolution. Any other op's is hidden behind its traffic.
fn of_arithmetic(target: &Target, op: &Op, operands: &[&Type], result: &Type) -> u64 {
    let (depth, numerics): (usize, _) = match op {
        Op::Dot(dot) => (dot.contract[0].sizes(&operands[0].shape).iter().product(), dot.numerics),
        Op::Conv(conv) => (operands[1].shape.iter().rev().skip(1).product(), conv.numerics),
        _ => return 0,
    };
    let may_round = target.precision != MatmulPrecision::F32 && numerics.precision != Precision::Highest;
    let flop_per_ns = match operands.iter().any(|ty| ty.dtype.is_half()) {
        true => target.rates.half_flop_per_ns,
        false if may_round => target.rates.tf32_flop_per_ns,
        false => target.rates.f32_flop_per_ns,
    };
    (result.elements() as u64).saturating_mul(2 * depth as u64) / flop_per_ns
}

/// A kernel does its function's arithmetic, and keeps the values in between out of memory.
fn of_kernel(target: &Target, Function { body, .. }: &Function) -> u64 {
    let arithmetic =
        body.iter().map(|(_, it)| of_arithmetic(target, &it.op, &body.types_of(&it.operands), &it.ty));
    let traffic = body.inputs().iter().chain(&body.outputs).map(|&id| of_pass(target, &body[id].ty));
    target.rates.kernel_ns.saturating_add(arithmetic.fold(0, u64::saturating_add).max(traffic.sum()))
}

/// How many of a scan's iterations one turn of XLA's loop runs. They share what a turn costs, and each is compiled.
pub fn iterations_per_turn(target: &Target, body: &Graph, scan: Scan) -> usize {
    if !target.knows_sizes || body.iter().any(|(_, node)| node.op.is_control_flow()) {
        return 1;
    }
    let work_ns = of_graph(target, body).max(target.rates.kernel_ns);
    // XLA would remove a loop of one turn, and join its code with what is round it.
    let most = (scan.length / 2)
        .min(MAX_TURN_OPS / body.iter().map(|(_, node)| ops(&node.op)).sum::<usize>().max(1));
    let mut count = 1;
    // Twice as many save half of what is left of a turn's cost, which must be a tenth of the work.
    while 2 * count <= most && target.rates.iteration_ns / (2 * count as u64) > work_ns / 10 {
        count *= 2;
    }
    count
}

/// Each row is copied out of its stack, or into it, and is otherwise in the cache.
fn of_scan(target: &Target, body: &Graph, scan: Scan) -> u64 {
    let rows = scan.split(body.inputs())[1].iter().chain(&body.outputs[scan.carries..]);
    let copying: u64 = rows.map(|&row| of_pass(target, &body[row].ty)).sum();
    let turning = target.rates.iteration_ns / iterations_per_turn(target, body, scan) as u64;
    let iteration = of_graph(target, body).saturating_add(turning + copying);
    iteration.saturating_mul(scan.length as u64)
}

/// What it takes to put a dot's operands in an order that it can read.
fn of_rearranging(target: &Target, dot: &Dot, operands: &[&Type]) -> u64 {
    let is_read_in_place = |side: usize| {
        let (batch, summed, free) =
            (dot.batch[side], dot.contract[side], dot.free(side, operands[side].rank()));
        let is_in_order = |first: Axes, second: Axes| batch.then(first).then(second).is_increasing();
        // The kernel takes any strides, but only an axis of its matrices is worth having in rows.
        let has_dense_matrices = target.offers(kernel::PRODUCT)
            && operands[side].dtype == DType::F32
            && !free.is_empty()
            && summed.is_increasing()
            && !batch.contains(operands[side].rank() - 1);
        is_in_order(free, summed) || is_in_order(summed, free) || has_dense_matrices
    };
    let copied = (0..2).filter(|&side| !is_read_in_place(side));
    copied.map(|side| 2 * target.rates.strided_slowdown * of_pass(target, operands[side])).sum()
}
