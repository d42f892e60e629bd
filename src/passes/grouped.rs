//! The graph of a [group](crate::trace::dynamic): members that do the same to different numbers of rows, each with weights of its own.
//!
//! Each member's rows are cut into blocks of one size, and all blocks run as one batch. A vector says whose weights each block takes. So the
//! graph depends on the number of blocks, and not on how the rows are shared out.

use crate::ir::{Comparison, Graph, Id, Indexing, Op};
use crate::passes::turns::with_lanes;
use crate::types::{DType, Type};

const BY_ROWS: Indexing = Indexing { axis: 0, batch: 0 };

/// Where an input of the members' graph comes from.
#[derive(Clone, Copy, PartialEq, Hash)]
pub enum Supply {
    /// One array for all.
    Shared,
    /// One array for each member.
    Own,
    /// One array with a row for each block.
    Blocks,
}

/// What becomes of the rows that the members give.
#[derive(Clone, Copy, PartialEq, Hash)]
pub enum Sink {
    /// Each member gives positions and rows, which are added to an array there.
    Add,
    /// As `Add`, but they replace what is there.
    Put,
    /// Each gives only rows, which are joined in order.
    Concat,
}

#[derive(Hash)]
pub struct Grouping {
    /// For each input of the members' graph.
    pub supplies: Vec<Supply>,
    pub members: usize,
    pub blocks: usize,
    pub sink: Sink,
    pub result: Type,
}

impl Grouping {
    /// `member` is the graph for one block. The new one takes what is supplied for each of its inputs, and the member of each block. It then
    /// takes the lanes that are in use: for `Concat` their numbers, and otherwise a flag for each and the array to write to. It fails only at a
    /// limit.
    pub fn graph(&self, member: &Graph) -> Result<Graph, String> {
        let mut graph = Graph::default();
        let mut supplied = Vec::new();
        for (&supply, ty) in self.supplies.iter().zip(member.parameter_types()) {
            supplied.push(match supply {
                Supply::Shared => graph.push_input(ty),
                Supply::Blocks => {
                    graph.try_push(Op::Input(graph.inputs().len(), ty.stacked(self.blocks)), &[])?
                }
                Supply::Own => {
                    let arrays = Vec::from_iter((0..self.members).map(|_| graph.push_input(ty.clone())));
                    let rows = arrays
                        .iter()
                        .map(|&array| graph.try_push(Op::Reshape(ty.stacked(1).shape), &[array]));
                    let rows = rows.collect::<Result<Vec<_>, _>>()?;
                    graph.try_push(Op::Concat(0), &rows)?
                }
            });
        }
        let owners = graph.push_input(Type::new(DType::I64, &[self.blocks]));
        for (array, _) in
            supplied.iter_mut().zip(&self.supplies).filter(|(_, supply)| **supply == Supply::Own)
        {
            *array = graph.try_push(Op::Gather(BY_ROWS), &[*array, owners])?;
        }

        let has_lanes = Vec::from_iter(self.supplies.iter().map(|&supply| supply != Supply::Shared));
        let outputs = graph.push_graph(&with_lanes(member, &has_lanes, self.blocks)?, |_, op| match op {
            Op::Input(number, _) => Some(supplied[*number]),
            _ => None,
        });
        let mut flattened = Vec::new();
        for output in outputs {
            let block = graph[output].ty.row();
            flattened.push(
                graph.push(Op::Reshape(block.with_size(0, self.blocks * block.shape[0]).shape), &[output]),
            );
        }
        graph.outputs = vec![self.push_sink(&mut graph, &flattened)];
        Ok(graph)
    }

    fn push_sink(&self, graph: &mut Graph, outputs: &[Id]) -> Id {
        let &[positions, rows] = outputs else {
            let lanes = graph.push_input(Type::new(DType::I64, &self.result.shape[..1]));
            return graph.push(Op::Gather(BY_ROWS), &[outputs[0], lanes]);
        };
        let lanes = graph[positions].ty.clone();
        let is_used = graph.push_input(lanes.with_dtype(DType::Bool));
        let array = graph.push_input(self.result.clone());
        let nowhere = graph.push(Op::Constant(-1i64 as u64, lanes.clone()), &[]);
        let positions = graph.push(Op::Select, &[is_used, positions, nowhere]);
        if self.sink == Sink::Add {
            return graph.push(Op::ScatterAdd(BY_ROWS), &[array, positions, rows]);
        }
        let none =
            graph.push(Op::Constant(-1i64 as u64, Type::new(DType::I64, &self.result.shape[..1])), &[]);
        let lanes = graph.push(Op::Iota(0, lanes), &[]);
        let writers = graph.push(Op::ScatterMax(BY_ROWS), &[none, positions, lanes]);
        let is_kept = graph.push(Op::Compare(Comparison::Eq), &[writers, none]);
        let is_kept =
            graph.push(Op::Broadcast { axes: [0].into(), shape: self.result.shape.clone() }, &[is_kept]);
        let written = graph.push(Op::Gather(BY_ROWS), &[rows, writers]);
        graph.push(Op::Select, &[is_kept, array, written])
    }
}
