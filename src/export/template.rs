//! A graph in which some numbers are formulas.

use std::sync::Arc;

use super::formula::{Formula, Samples};
use crate::hlo::messages;
use crate::ir::{Function, Graph, Op, Origin, PerNode};
use crate::types::DType;

messages! {
    /// Takes the place of one of a list of numbers.
    Substitution {
        1 number: u64 as (uint64),
        2 formula: Formula as (message, required),
    }
}

/// A number of an op: a size or an offset as an `i64`, or an element of a constant.
#[derive(Clone, Copy)]
struct Slot {
    bits: u64,
    dtype: DType,
    is_element: bool,
    origin: Option<Origin>,
}

type Replace<'a> = &'a mut dyn FnMut(Slot) -> Result<u64, String>;

/// The graph with each of its numbers replaced. Their order is part of the format of a saved program.
fn with_numbers(graph: &Graph, caller: Option<Origin>, replace: Replace) -> Result<Graph, String> {
    let mut new = Graph::default();
    let mut renamed = PerNode::with_capacity(graph.len());
    for (_, node) in graph.iter() {
        let origin = node.origin.or(caller);
        let mut op = node.op.clone();
        if let Op::Constant(bits, ty) = &mut op {
            *bits = replace(Slot { bits: *bits, dtype: ty.dtype, is_element: true, origin })?;
        }
        for size in sizes_mut(&mut op) {
            *size =
                replace(Slot { bits: *size as u64, dtype: DType::I64, is_element: false, origin })? as usize;
        }
        let functions =
            op.functions().iter().map(|function| function_with_numbers(function, origin, replace));
        let mut functions = functions.collect::<Result<Vec<_>, _>>()?.into_iter();
        let op = op.map_functions(|_| functions.next().expect("each has been made again"));
        new.attribute_to(node.origin);
        renamed
            .push(new.try_push(op, &Vec::from_iter(node.operands.iter().map(|&operand| renamed[operand])))?);
    }
    new.outputs = graph.outputs.iter().map(|&output| renamed[output]).collect();
    Ok(new)
}

/// An export has no use for its gradient.
fn function_with_numbers(
    function: &Function,
    caller: Option<Origin>,
    replace: Replace,
) -> Result<Arc<Function>, String> {
    let body = with_numbers(&function.body, caller, replace)?;
    Function::with_attributes(&function.name, function.attributes.clone(), body, None)
}

fn sizes_mut(op: &mut Op) -> Vec<&mut usize> {
    match op {
        Op::Input(_, ty) | Op::Scalar(_, ty) | Op::Constant(_, ty) | Op::Iota(_, ty) | Op::Result(_, ty) => {
            ty.shape.iter_mut().collect()
        }
        Op::Random(shape) | Op::Broadcast { shape, .. } | Op::Reshape(shape) => shape.iter_mut().collect(),
        Op::Slice { start, len, .. } => vec![start, len],
        Op::Pad { low, high, .. } => vec![low, high],
        Op::DynamicSlice { len, .. } | Op::Argsort { first: Some(len), .. } => vec![len],
        Op::Scan(_, scan) => vec![&mut scan.length],
        Op::Check(check) => check.requirement.sizes_mut(),
        _ => Vec::new(),
    }
}

fn slots(graph: &Graph) -> Vec<Slot> {
    let mut slots = Vec::new();
    let mut note = |slot: Slot| {
        slots.push(slot);
        Ok(slot.bits)
    };
    with_numbers(graph, None, &mut note).expect("it is the same graph");
    slots
}

fn place(origin: Option<Origin>) -> String {
    origin.map(|origin| format!(" {origin}")).unwrap_or_default()
}

/// The substitutions that make the first of the graphs into each of the others. There is one graph for each sample. No size may depend on
/// the variable `position`.
pub fn fit(
    graphs: &[&Graph],
    samples: &Samples,
    position: Option<usize>,
) -> Result<Vec<Substitution>, String> {
    let all = Vec::from_iter(graphs.iter().map(|graph| slots(graph)));
    let other_ops = |sample: usize| {
        let pairs = graphs[0].iter().zip(graphs[sample].iter());
        let shared = pairs
            .take_while(|((_, a), (_, b))| a.op.name() == b.op.name() && a.operands == b.operands)
            .count();
        let mut own_nodes =
            [graphs[0], graphs[sample]].into_iter().flat_map(|graph| graph.iter().skip(shared));
        let place = place(own_nodes.find_map(|(_, node)| node.origin));
        format!(
            "it records other ops{place} for the sizes {:?} than for {:?}",
            samples.points[sample], samples.points[0]
        )
    };
    if let Some(sample) = (0..all.len()).find(|&sample| all[sample].len() != all[0].len()) {
        return Err(other_ops(sample));
    }
    let mut substitutions = Vec::new();
    for (number, first) in all[0].iter().enumerate() {
        let bits = Vec::from_iter(all.iter().map(|slots| slots[number].bits));
        let Some(formula) = fit_number(&bits, first.dtype, first.origin, samples)? else { continue };
        if !first.is_element && position.is_some_and(|position| formula.uses(position)) {
            return Err(format!("a shape{} depends on the position of a cache", place(first.origin)));
        }
        substitutions.push(Substitution { number: number as u64, formula });
    }
    for (sample, point) in samples.points.iter().enumerate() {
        if instantiate(graphs[0], &substitutions, point) != instantiate(graphs[sample], &[], point) {
            return Err(other_ops(sample));
        }
    }
    Ok(substitutions)
}

/// `None` if the number is the same at every sample.
pub fn fit_number(
    bits: &[u64],
    dtype: DType,
    origin: Option<Origin>,
    samples: &Samples,
) -> Result<Option<Formula>, String> {
    if bits.iter().all(|&own| own == bits[0]) {
        return Ok(None);
    }
    samples.fit_elements(bits, dtype).map(Some).ok_or_else(|| {
        format!(
            "a size or a number{} changes with the axes, but not as a sum of their products does. Compute such a number \
             with tensors, or fix the axis",
            place(origin)
        )
    })
}

/// `substitutions` are in order.
pub fn instantiate(graph: &Graph, substitutions: &[Substitution], point: &[usize]) -> Result<Graph, String> {
    let mut substitutions = substitutions.iter().peekable();
    let mut numbers = 0..;
    with_numbers(graph, None, &mut |slot| {
        let number = numbers.next();
        let Some(Substitution { formula, .. }) = substitutions.next_if(|it| Some(it.number) == number) else {
            return Ok(slot.bits);
        };
        let bits = formula.bits_at(point, slot.dtype).filter(|&bits| slot.is_element || bits as i64 >= 0);
        bits.ok_or_else(|| "a size would be out of range".into())
    })
}
