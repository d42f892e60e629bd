//! The instructions that one device runs: each op on its tiles, with the moves before it and the combining after it.

use rustc_hash::FxHashMap;

use super::collectives::{combine, offset, retile};
use super::factors::reduction;
use super::placement::{Placement, Placements, tiling_of};
use super::tiling::{Split, Tiling};
use super::turns;
use crate::hlo::builder::{Builder, Value};
use crate::hlo::{control_flow, guard, instructions, random, sum};
use crate::ir::{Graph, Id, Indexing, Node, Op, PerNode, Reduction, Scan};
use crate::types::{DType, Number, Type};

/// Appends the graph's nodes, and gives its outputs, tiled as `outputs`.
pub fn graph(
    b: &mut Builder,
    graph: &Graph,
    placements: &Placements,
    parameters: &[Value],
    outputs: &[Tiling],
) -> Vec<Value> {
    let mut tiles = Tiles { graph, placements, own: PerNode::new(), moved: FxHashMap::default() };
    for (id, node) in graph.iter() {
        b.attribute_to(node);
        let placement = &placements.nodes[id];
        let mut x = Vec::from_iter(node.operands.iter().map(|&operand| tiles.own[operand]));
        let mut types = Vec::from_iter(node.operands.iter().map(|&operand| graph[operand].ty.clone()));
        for (side, tiling) in placement.operands.iter().enumerate() {
            x[side] = tiles.get(b, node.operands[side], tiling);
            types[side] = tiling.tile(&types[side]);
        }
        tiles.own.push(match node.op {
            Op::Result(number, _) => b.element(x[0], number),
            _ if placement.bodies.is_empty() => {
                Primitive { graph, node, placement, x, types }.emit(b, parameters)
            }
            _ => functions(b, &node.op, placement, &x, &types),
        });
    }
    graph.outputs.iter().zip(outputs).map(|(&id, tiling)| tiles.get(b, id, tiling)).collect()
}

/// This device's part of each value.
struct Tiles<'a> {
    graph: &'a Graph,
    placements: &'a Placements,
    own: PerNode<Value>,
    moved: FxHashMap<(Id, &'a Tiling), Value>,
}

impl<'a> Tiles<'a> {
    fn get(&mut self, b: &mut Builder, id: Id, tiling: &'a Tiling) -> Value {
        let own = tiling_of(self.graph, &self.placements.nodes, id);
        if own == tiling {
            return self.own[id];
        }
        *self
            .moved
            .entry((id, tiling))
            .or_insert_with(|| retile(b, self.own[id], &self.graph[id].ty, own, tiling))
    }
}

/// A call is inlined. A predicate is a scalar, which every device has, so they all take the same way.
fn functions(b: &mut Builder, op: &Op, placement: &Placement, x: &[Value], types: &[Type]) -> Value {
    let body = |b: &mut Builder, number: usize, parameters: &[Value], outputs: &[Tiling]| {
        graph(b, &op.functions()[number].body, &placement.bodies[number], parameters, outputs)
    };
    let mut outputs = placement.results.clone();
    // Whose turn it is goes in and out as a first carry.
    let carrying = match op {
        Op::Call(_) => {
            let results = body(b, 0, x, &outputs);
            return if op.is_tuple() { b.tuple(&results) } else { results[0] };
        }
        Op::Scan(function, scan) => {
            for stack in &mut outputs[scan.carries..] {
                *stack = stack.row();
            }
            Op::Scan(function.clone(), Scan { carries: scan.carries + 1, ..*scan })
        }
        _ => op.clone(),
    };
    let carrying_body = |b: &mut Builder, number: usize, parameters: &[Value]| {
        b.turn = Some(parameters[0]);
        if number == 0 && matches!(op, Op::While(_)) {
            return body(b, number, &parameters[1..], &[Tiling::whole(0)]);
        }
        let results = body(b, number, &parameters[1..], &outputs);
        [vec![turns::hand_on(b)], results].concat()
    };
    let flag = [turns::flag()];
    let (predicate, arguments) = x.split_at(usize::from(matches!(op, Op::Cond(_))));
    let x = [predicate, &[turns::hand_on(b)], arguments].concat();
    let types = Vec::from_iter(flag.iter().chain(types));
    let tiles = placement.results.iter().zip(control_flow::result_types(op)).map(|(it, ty)| it.tile(&ty));
    let results = Vec::from_iter(flag.iter().cloned().chain(tiles));
    let tuple = control_flow::lower(b, &carrying, (&x, &vec![0; x.len()]), &types, &results, &carrying_body);
    let results = b.elements(tuple);
    b.turn = Some(results[0]);
    b.tuple(&results[1..])
}

/// A node, with the tiles of its operands and their types.
struct Primitive<'a> {
    graph: &'a Graph,
    node: &'a Node,
    placement: &'a Placement,
    x: Vec<Value>,
    types: Vec<Type>,
}

impl Primitive<'_> {
    fn emit(mut self, b: &mut Builder, parameters: &[Value]) -> Value {
        let Placement { computed, reduced, results, .. } = self.placement;
        let ty = &self.node.ty;
        if reduced.is_empty() {
            let value = self.on_tiles(b, &computed.tile(ty), parameters);
            return retile(b, value, ty, computed, &results[0]);
        }
        // A partial sum in half precision would be rounded, and could overflow where the total does not.
        let kind = reduction(&self.node.op);
        let partials = ty.with_dtype(if kind == Reduction::Sum { ty.dtype.widened() } else { ty.dtype });
        if !matches!(self.node.op, Op::Dot(_) | Op::Conv(_)) {
            for (x, operand) in self.x.iter_mut().zip(&mut self.types).filter(|(_, it)| it.dtype == ty.dtype)
            {
                *operand = operand.with_dtype(partials.dtype);
                *x = sum::convert(b, *x, ty.dtype, operand);
            }
        }
        let partial = self.on_tiles(b, &computed.tile(&partials), parameters);
        let total = combine(b, kind, partial, &partials, reduced, [computed, &results[0]]);
        sum::convert(b, total, partials.dtype, &results[0].tile(ty))
    }

    /// Only the ops that deal in positions need to know which tile they have.
    fn on_tiles(&mut self, b: &mut Builder, tile: &Type, parameters: &[Value]) -> Value {
        let Placement { operands, computed, reduced, .. } = self.placement;
        match self.node.op {
            Op::Iota(axis, _) if !computed.0[axis].is_whole() => self.positions(b, axis, tile),
            Op::Random(_) if computed.tiles() > 1 => self.random(b, tile),
            Op::Gather(indexing) if !operands[0].0[indexing.axis].is_whole() => {
                self.gather_from_part(b, indexing, tile)
            }
            Op::ScatterAdd(Indexing { axis, .. }) | Op::ScatterMax(Indexing { axis, .. }) => {
                if !computed.0[axis].is_whole() {
                    // The indices of other devices fall out of range, and are skipped.
                    self.x[1] = self.own_indices(b, self.x[1], axis);
                }
                if !reduced.is_empty() && reduction(&self.node.op) == Reduction::Sum {
                    self.x[0] = on_first_device(b, self.x[0], tile, &Split::joined(reduced));
                }
                self.plain(b, tile, parameters)
            }
            _ => self.plain(b, tile, parameters),
        }
    }

    fn plain(&mut self, b: &mut Builder, tile: &Type, parameters: &[Value]) -> Value {
        let node = Node { ty: tile.clone(), ..self.node.clone() };
        guard::operands(b, self.graph, &node, &mut self.x);
        let sum = guard::disguised_sum(b, self.graph, &node, &self.x);
        let value = sum.unwrap_or_else(|| {
            instructions::node(b, &node, &self.x, &Vec::from_iter(&self.types), parameters)
        });
        guard::result(b, &node, value)
    }

    /// Each element's index along `axis` of the whole result.
    fn positions(&self, b: &mut Builder, axis: usize, tile: &Type) -> Value {
        let start = offset(b, &self.placement.computed.0[axis], self.node.ty.shape[axis], tile.dtype);
        let start = b.splat(start, tile);
        let within = b.emit_along("iota", tile, &[], [axis].into());
        b.emit("add", tile, &[start, within])
    }

    fn random(&self, b: &mut Builder, tile: &Type) -> Value {
        let words = tile.with_dtype(DType::U64);
        let mut counter = b.constant_bits(0, &words);
        for (axis, &size) in self.node.ty.shape.iter().enumerate() {
            let size = b.constant_bits(size as u64, &words);
            let outer = b.emit("multiply", &words, &[counter, size]);
            let position = self.positions(b, axis, &words);
            counter = b.emit("add", &words, &[outer, position]);
        }
        let key = b.splat(self.x[0], &words);
        let block = random::block(b, [key, counter], &words);
        b.emit("convert", tile, &[block])
    }

    /// `indices` along `axis` of the first operand, counted from the start of this device's part.
    fn own_indices(&self, b: &mut Builder, indices: Value, axis: usize) -> Value {
        let ty = &self.types[1];
        let size = self.graph[self.node.operands[0]].ty.shape[axis];
        let start = offset(b, &self.placement.operands[0].0[axis], size, ty.dtype);
        let start = b.splat(start, ty);
        b.emit("subtract", ty, &[indices, start])
    }

    /// What another device has is filled with the least value, so that a maximum finds it.
    fn gather_from_part(
        &mut self,
        b: &mut Builder,
        Indexing { axis, batch }: Indexing,
        tile: &Type,
    ) -> Value {
        let indices = self.types[1].clone();
        let clamp = |b: &mut Builder, x: Value, size: usize| {
            let greatest = if indices.dtype == DType::I32 { i32::MAX as usize } else { usize::MAX };
            let [first, last] =
                [0, greatest.min(size - 1)].map(|it| b.constant(Number::Int(it as i128), &indices));
            b.emit("clamp", &indices, &[first, x, last])
        };
        let in_range = clamp(b, self.x[1], self.graph[self.node.operands[0]].ty.shape[axis]);
        let own = self.own_indices(b, in_range, axis);
        self.x[1] = clamp(b, own, self.types[0].shape[axis]);
        let is_here = b.compare("eq", &indices.shape, [own, self.x[1]]);
        let axes = (0..batch).chain(axis..axis + indices.rank() - batch).collect();
        let is_here = b.emit_along("broadcast", &tile.with_dtype(DType::Bool), &[is_here], axes);
        let found = self.plain(b, tile, &[]);
        let least = b.constant(Reduction::Max.identity(tile.dtype), tile);
        b.emit("select", tile, &[is_here, found, least])
    }
}

/// `x` where the device has the first part of `split`, and zeros elsewhere, so that a sum across them counts it once.
fn on_first_device(b: &mut Builder, x: Value, tile: &Type, split: &Split) -> Value {
    let place = offset(b, split, split.parts(), DType::I32);
    let first = b.constant_bits(0, &Type::scalar(DType::I32));
    let is_first = b.compare("eq", &[], [place, first]);
    let is_first = b.splat(is_first, &tile.with_dtype(DType::Bool));
    let zeros = b.constant_bits(0, tile);
    b.emit("select", tile, &[is_first, x, zeros])
}
