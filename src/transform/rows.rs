//! Finds out whether a graph treats each row of its result apart from the others, and so can be given another number of them.

use std::sync::Arc;

use crate::ir::{Factors, Function, Graph, Id, Node, Op, PerNode, Subscripts};
use crate::types::Type;

/// For each value, the axis along which the rows lie, if it has them.
type RowAxes = PerNode<Option<usize>>;

/// The graph with `count` rows along the first axis of its one output, and which of its inputs then have as many along theirs. `None`
/// unless each row of the output follows from the same row of those inputs, and in the same way.
pub fn with_rows(graph: &Graph, count: usize) -> Option<(Graph, Vec<bool>)> {
    let axes = find(graph, &[(graph.outputs[0], Some(0))], true)?;
    let inputs = Vec::from_iter(graph.inputs().iter().map(|&input| axes[input]));
    inputs.iter().all(|axis| matches!(axis, None | Some(0))).then_some(())?;
    Some((resized(graph, &axes, count)?, inputs.iter().map(Option::is_some).collect()))
}

/// The axes of an op's operands that are one with each other, and with an axis of its result if that has one.
struct Link {
    operands: Vec<(Id, usize)>,
    result: Option<usize>,
}

/// Spreads the `known` axes to all that they are linked to. Unless it `is_strict`, an op may sum over the rows, as a weight's gradient does.
fn find(graph: &Graph, known: &[(Id, Option<usize>)], is_strict: bool) -> Option<RowAxes> {
    let mut axes = graph.per_node(None);
    known.iter().for_each(|&(id, axis)| axes[id] = axes[id].or(axis));
    loop {
        let before = axes.clone();
        for (id, node) in graph.iter().rev().chain(graph.iter()) {
            if node.op.functions().iter().any(|function| function.is_opaque()) {
                return None;
            }
            if let Op::Call(function) = &node.op
                && !node.op.is_tuple()
            {
                let inner = find(&function.body, &ends(function, id, node, &axes), is_strict)?;
                axes[id] = inner[function.body.outputs[0]];
                node.operands
                    .iter()
                    .zip(function.body.inputs())
                    .for_each(|(&x, &input)| axes[x] = axes[x].or(inner[input]));
                continue;
            }
            for Link { operands, result } in links(graph, node) {
                let ends = Vec::from_iter(operands.into_iter().chain(result.map(|axis| (id, axis))));
                if ends.iter().any(|&(id, axis)| axes[id] == Some(axis)) {
                    ends.iter().all(|&(id, axis)| *axes[id].get_or_insert(axis) == axis).then_some(())?;
                }
            }
        }
        if axes == before {
            break;
        }
    }
    graph.iter().all(|(id, node)| !is_strict || keeps_rows_apart(graph, id, node, &axes)).then_some(axes)
}

/// The axes of a call's operands and result, as those of its function's.
fn ends(function: &Function, id: Id, node: &Node, axes: &RowAxes) -> Vec<(Id, Option<usize>)> {
    let inputs =
        function.body.inputs().iter().zip(&node.operands).map(|(&input, &operand)| (input, axes[operand]));
    inputs.chain([(function.body.outputs[0], axes[id])]).collect()
}

fn keeps_rows_apart(graph: &Graph, id: Id, node: &Node, axes: &RowAxes) -> bool {
    let with_rows =
        Vec::from_iter(node.operands.iter().filter_map(|&operand| Some((operand, axes[operand]?))));
    match (&node.op, axes[id]) {
        (Op::Input(..), _) => true,
        (_, None) => with_rows.is_empty(),
        // Its body has been searched.
        (Op::Call(_), _) => !node.op.is_tuple(),
        (Op::Iota(own, _), Some(axis)) if *own == axis => false,
        (Op::ScatterAdd(indexing) | Op::ScatterMax(indexing), Some(axis)) if indexing.axis == axis => false,
        (Op::Random(_), _) => false,
        (_, axis) => {
            let link = links(graph, node).into_iter().find(|link| link.result == axis);
            link.is_some_and(|link| link.operands == with_rows)
        }
    }
}

fn links(graph: &Graph, node: &Node) -> Vec<Link> {
    if let Op::Reshape(shape) = &node.op {
        let x = node.operands[0];
        let from = &graph[x].ty.shape;
        // The first axes that have as many elements before and after them. That holds for 0 or 1 rows too.
        let around = |shape: &[usize], axis: usize| {
            [&shape[..axis], &shape[axis..=axis], &shape[axis + 1..]].map(|it| it.iter().product::<usize>())
        };
        let mut taken = 0;
        let link = |axis| {
            let source = (taken..from.len()).find(|&source| around(from, source) == around(shape, axis))?;
            taken = source + 1;
            Some(Link { operands: vec![(x, source)], result: Some(axis) })
        };
        return (0..shape.len()).filter_map(link).collect();
    }
    // An empty array has no factors, and no others depend on the sizes.
    let filled =
        |ty: &Type| Type { dtype: ty.dtype, shape: ty.shape.iter().map(|&size| size.max(1)).collect() };
    let types = Vec::from_iter(node.operands.iter().map(|&operand| filled(&graph[operand].ty)));
    let op = if let Op::Check(_) = node.op { Op::StopGradient } else { node.op.clone() };
    let factors = Factors::of(
        &Node { op, operands: node.operands.clone(), ty: filled(&node.ty), origin: None },
        &Vec::from_iter(&types),
    );
    let link = |factor| {
        let axis_in = |subscripts: &Subscripts| subscripts.iter().position(|it| it[..] == [factor]);
        let operands =
            node.operands.iter().zip(&factors.operands).filter_map(|(&x, it)| Some((x, axis_in(it)?)));
        Link { operands: operands.collect(), result: axis_in(&factors.result) }
    };
    (0..factors.sizes.len()).map(link).collect()
}

fn resized(graph: &Graph, axes: &RowAxes, count: usize) -> Option<Graph> {
    let mut new = Graph::default();
    for (id, node) in graph.iter() {
        let ty = axes[id].map_or(node.ty.clone(), |axis| node.ty.with_size(axis, count));
        let has_rows = node.operands.iter().chain([&id]).any(|&id| axes[id].is_some());
        let op = match &node.op {
            op if !has_rows => op.clone(),
            Op::Input(number, _) => Op::Input(*number, ty.clone()),
            Op::Constant(bits, _) => Op::Constant(*bits, ty.clone()),
            Op::Iota(axis, _) => Op::Iota(*axis, ty.clone()),
            Op::Broadcast { axes, .. } => Op::Broadcast { axes: *axes, shape: ty.shape.clone() },
            Op::Reshape(_) => Op::Reshape(ty.shape.clone()),
            Op::Call(function) if !node.op.is_tuple() => {
                Op::Call(resized_function(function, &ends(function, id, node, axes), count)?)
            }
            op => op.clone(),
        };
        new.attribute_to(node.origin);
        new.try_push(op, &node.operands).ok().filter(|&id| new[id].ty == ty)?;
    }
    new.outputs.clone_from(&graph.outputs);
    Some(new)
}

fn resized_function(
    function: &Function,
    ends: &[(Id, Option<usize>)],
    count: usize,
) -> Option<Arc<Function>> {
    let resize =
        |graph: &Graph, known: &[(Id, Option<usize>)]| resized(graph, &find(graph, known, false)?, count);
    let mut gradient = None;
    if let Some(own) = &function.gradient {
        let (&(_, result), operands) = ends.split_last()?;
        let operands = operands.iter().map(|&(_, axis)| axis);
        let inputs = own.body.inputs().iter().copied().zip([result; 2].into_iter().chain(operands.clone()));
        let known = Vec::from_iter(inputs.chain(own.body.outputs.iter().copied().zip(operands)));
        gradient = Some(own.with_body(resize(&own.body, &known)?));
    }
    Function::with_attributes(
        &function.name,
        function.attributes.clone(),
        resize(&function.body, ends)?,
        gradient,
    )
    .ok()
}
