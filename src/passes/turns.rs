//! The programs of [dynamic batching](crate::trace::dynamic): a graph that reads its inputs from tables and writes its outputs to them, in
//! turns that a matrix of indices describes.
//!
//! Each row of that matrix is one turn. It starts with the number of lanes in use, and the first row that has none ends the loop.

use super::roll::peak_bytes;
use crate::ir::{Binary, Comparison, Function, Graph, Id, Indexing, Op, Reduction};
use crate::target::{Target, cost};
use crate::transform::batch;
use crate::types::{Axes, DType, Shape, Type};

const BY_ROWS: Indexing = Indexing { axis: 0, batch: 0 };

/// Which part of an array a graph's input or output is. A number is that of a column of the matrix.
#[derive(Clone, Copy, Hash)]
pub enum Access {
    Whole,
    /// The rows whose numbers are in this column and the next ones.
    Lanes(usize),
    /// Consecutive rows, from the number in this column.
    Rows(usize),
}

/// How a graph is connected to the arrays that its program takes.
#[derive(Hash)]
pub struct Connections {
    /// The program gives the first `updated` of them anew. If it has turns, the last is their matrix.
    pub arrays: Vec<Type>,
    pub updated: usize,
    /// For each of the graph's inputs, the number of an array.
    pub reads: Vec<(usize, Access)>,
    /// For each output. If there are none, the program gives the outputs themselves.
    pub writes: Vec<(usize, Access)>,
    /// Whether an output is added to what is there, as a gradient is.
    pub adds: bool,
    /// That of the turns.
    pub width: Option<usize>,
}

impl Connections {
    /// Fails only at a limit.
    pub fn program(&self, graph: &Graph) -> Result<Graph, String> {
        let (mut program, arrays) = with_inputs(&self.arrays);
        let Some(width) = self.width else {
            program.outputs = self.push_turn(&mut program, graph, arrays, None);
            return Ok(program);
        };
        let counter = Type::scalar(DType::I32);
        let (mut condition, state) = with_inputs(&[std::slice::from_ref(&counter), &self.arrays].concat());
        let turn = Turn::of(&mut condition, state[state.len() - 1], state[0], width);
        let mut body = condition.clone();

        let count = turn.number(&mut condition, 0);
        let zero = condition.push(Op::Constant(0, counter.clone()), &[]);
        condition.outputs = vec![condition.push(Op::Compare(Comparison::Gt), &[count, zero])];
        let one = body.push(Op::Constant(1, counter.clone()), &[]);
        let next = body.push(Op::Binary(Binary::Add), &[state[0], one]);
        body.outputs =
            [vec![next], self.push_turn(&mut body, graph, state[1..].to_vec(), Some(&turn))].concat();

        let start = program.push(Op::Constant(0, counter), &[]);
        let functions = [Function::new("has_turn", condition, None)?, Function::new("turn", body, None)?];
        program.outputs =
            program.push_results(Op::While(functions), &[vec![start], arrays].concat()).split_off(1);
        Ok(program)
    }

    fn push_turn(&self, new: &mut Graph, graph: &Graph, mut arrays: Vec<Id>, turn: Option<&Turn>) -> Vec<Id> {
        let outputs = new.push_graph(graph, |new, op| {
            let Op::Input(number, ty) = op else { return None };
            let (array, access) = self.reads[*number];
            let part = turn.map_or(arrays[array], |turn| turn.read(new, arrays[array], access));
            Some(new.convert(part, ty.dtype))
        });
        if self.writes.is_empty() {
            return outputs;
        }
        for (&(array, access), output) in self.writes.iter().zip(outputs) {
            let part = new.convert(output, self.arrays[array].dtype);
            arrays[array] = match (access, turn) {
                (Access::Rows(column), Some(turn)) if !self.adds => {
                    let start = turn.number(new, column);
                    new.push(Op::DynamicUpdate(0), &[arrays[array], part, start])
                }
                (Access::Lanes(column), Some(turn)) => {
                    let rows = turn.lanes(new, column);
                    let rows = turn.or_idle(new, rows, -1i32 as u32 as u64);
                    new.push(Op::ScatterAdd(BY_ROWS), &[arrays[array], rows, part])
                }
                _ => new.push(Op::Binary(Binary::Add), &[arrays[array], part]),
            };
        }
        arrays.truncate(self.updated);
        arrays
    }
}

fn with_inputs(types: &[Type]) -> (Graph, Vec<Id>) {
    let mut graph = Graph::default();
    let inputs = types.iter().map(|ty| graph.push_input(ty.clone())).collect();
    (graph, inputs)
}

/// One row of the matrix.
struct Turn {
    row: Id,
    width: usize,
}

impl Turn {
    fn of(graph: &mut Graph, matrix: Id, number: Id, width: usize) -> Turn {
        let row = graph.push(Op::DynamicSlice { axis: 0, len: 1 }, &[matrix, number]);
        Turn { row: graph.push(Op::Reshape(graph[matrix].ty.row().shape), &[row]), width }
    }

    fn number(&self, graph: &mut Graph, column: usize) -> Id {
        let slice = graph.push(Op::Slice { axis: 0, start: column, len: 1, stride: 1 }, &[self.row]);
        graph.push(Op::Reshape(Shape::new()), &[slice])
    }

    fn lanes(&self, graph: &mut Graph, column: usize) -> Id {
        graph.push(Op::Slice { axis: 0, start: column, len: self.width, stride: 1 }, &[self.row])
    }

    fn read(&self, graph: &mut Graph, array: Id, access: Access) -> Id {
        match access {
            Access::Whole => array,
            Access::Lanes(column) => {
                let rows = self.lanes(graph, column);
                graph.push(Op::Gather(BY_ROWS), &[array, rows])
            }
            // The rows past those in use are another turn's.
            Access::Rows(column) => {
                let start = self.number(graph, column);
                let rows = graph.push(Op::DynamicSlice { axis: 0, len: self.width }, &[array, start]);
                self.or_idle(graph, rows, 0)
            }
        }
    }

    /// `x`, with these bits in the lanes that are not in use.
    fn or_idle(&self, graph: &mut Graph, x: Id, bits: u64) -> Id {
        let ty = graph[x].ty.clone();
        let count = self.number(graph, 0);
        let count = graph.push(Op::Broadcast { axes: Axes::default(), shape: ty.shape.clone() }, &[count]);
        let lanes = graph.push(Op::Iota(0, ty.with_dtype(DType::I32)), &[]);
        let is_used = graph.push(Op::Compare(Comparison::Lt), &[lanes, count]);
        let idle = graph.push(Op::Constant(bits, ty), &[]);
        graph.push(Op::Select, &[is_used, x, idle])
    }
}

/// The graph for `width` instances, with a lane for each in every output. It fails only at a limit.
pub fn with_lanes(graph: &Graph, has_lanes: &[bool], width: usize) -> Result<Graph, String> {
    let (mut batched, are_batched) = batch(graph, width, has_lanes)?;
    for position in (0..are_batched.len()).filter(|&position| !are_batched[position]) {
        let output = batched.outputs[position];
        let shape = batched[output].ty.stacked(width).shape;
        batched.outputs[position] =
            batched.try_push(Op::Broadcast { axes: (1..shape.len()).collect(), shape }, &[output])?;
    }
    Ok(batched)
}

/// The power of two that runs `waves` soonest. Each is a number of instances that are ready together. `None` if there is none within limits.
pub fn best_width(graph: &Graph, has_lanes: &[bool], waves: &[usize], target: &Target) -> Option<usize> {
    let widest = waves
        .iter()
        .max()?
        .next_power_of_two()
        .min(target.max_batch_bytes() / peak_bytes(graph, target).max(1));
    let time = |width: usize| {
        let batched = with_lanes(graph, has_lanes, width).ok()?;
        let turns: usize = waves.iter().map(|wave| wave.div_ceil(width)).sum();
        // Each table takes a kernel to read or write, and each turn reads its weights and adds to their gradients.
        let ends = graph.inputs().iter().chain(&graph.outputs);
        let of_ends: u64 =
            ends.map(|&id| target.rates.kernel_ns + cost::of_pass(target, &graph[id].ty)).sum();
        Some(((target.rates.iteration_ns + of_ends + cost::of_graph(target, &batched)) * turns as u64, width))
    };
    (0..=widest.checked_ilog2()?).filter_map(|power| time(1 << power)).min().map(|(_, width)| width)
}

/// From a table and `i32[count]` to those rows, joined along their own `axis`. Without an axis, it takes one number and gives that row.
pub fn concatenation(table: &Type, count: usize, axis: Option<usize>) -> Graph {
    let (mut graph, inputs) = with_inputs(&[table.clone(), Type::new(DType::I32, &[count])]);
    let mut rows = graph.push(Op::Gather(BY_ROWS), &inputs);
    let mut ty = table.row();
    if let Some(axis) = axis {
        let order = (1..=axis).chain([0]).chain(axis + 1..table.rank()).collect();
        rows = graph.push(Op::Transpose(order), &[rows]);
        ty = ty.with_size(axis, count * ty.shape[axis]);
    }
    graph.outputs = vec![graph.push(Op::Reshape(ty.shape), &[rows])];
    graph
}

/// From a table and twice `i32[count]` to the sum of those rows with those signs. A row whose sign is 0 may hold anything.
pub fn signed_sum(table: &Type, count: usize) -> Graph {
    let numbers = Type::new(DType::I32, &[count]);
    let (mut graph, inputs) = with_inputs(&[table.clone(), numbers.clone(), numbers]);
    let rows = graph.push(Op::Gather(BY_ROWS), &inputs[..2]);
    let ty = graph[rows].ty.clone();
    let signs = graph.push(Op::Broadcast { axes: Axes::all(1), shape: ty.shape.clone() }, &[inputs[2]]);
    let no_sign = graph.push(Op::Constant(0, ty.with_dtype(DType::I32)), &[]);
    let zeros = graph.push(Op::Constant(0, ty), &[]);
    let [added, subtracted] = [Comparison::Gt, Comparison::Lt].map(|kind| {
        let has_sign = graph.push(Op::Compare(kind), &[signs, no_sign]);
        graph.push(Op::Select, &[has_sign, rows, zeros])
    });
    let terms = graph.push(Op::Binary(Binary::Sub), &[added, subtracted]);
    graph.outputs = vec![graph.push(Op::Reduce(Reduction::Sum, Axes::all(1)), &[terms])];
    graph
}
