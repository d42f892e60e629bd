//! A scan on its way into a new graph.

use crate::ir::{Function, Graph, Id, Op, Scan};
use crate::target::Target;

/// A scan is also how a user bounds memory. So hoisting may only double what one stacks, and add this many bytes.
const SPARE_BYTES: usize = 64 << 20;

pub struct OpenScan<'a> {
    pub target: &'a Target,
    pub is_map: bool,
    pub body: Graph,
    pub scan: Scan,
    pub operands: Vec<Id>,
    /// How many more bytes may be stacked.
    room: usize,
}

impl<'a> OpenScan<'a> {
    pub fn new(function: &Function, scan: Scan, operands: Vec<Id>, target: &'a Target) -> OpenScan<'a> {
        let body = &function.body;
        let rows = scan.split(body.inputs())[1].iter().chain(&body.outputs[scan.carries..]);
        let row_bytes = rows.fold(0usize, |sum, &row| sum.saturating_add(body[row].ty.bytes()));
        // A map was made as wide as the memory allows.
        let is_map = function.name == Function::MAP;
        let room = if is_map {
            usize::MAX
        } else {
            row_bytes.saturating_mul(scan.length).saturating_add(SPARE_BYTES)
        };
        OpenScan { target, is_map, body: body.clone(), scan, operands, room }
    }

    /// Whether there is room to stack rows of this many bytes, which then take it.
    pub fn reserve(&mut self, row_bytes: usize) -> bool {
        let left = self.room.checked_sub(row_bytes.saturating_mul(self.scan.length));
        self.room = left.unwrap_or(self.room);
        left.is_some()
    }

    /// Whether work is better done outside the loop. It must save a fifth, since a stack also takes time to compile.
    pub fn gains(&self, outside_ns: u64, each_iteration_ns: u64) -> bool {
        outside_ns.saturating_mul(5) < each_iteration_ns.saturating_mul(4 * self.scan.length as u64)
    }

    /// The number of a result that stacks this value of the body.
    pub fn stack(&mut self, id: Id) -> usize {
        let outputs = &mut self.body.outputs;
        (self.scan.carries..outputs.len()).find(|&number| outputs[number] == id).unwrap_or_else(|| {
            outputs.push(id);
            outputs.len() - 1
        })
    }

    pub fn is_row(&self, id: Id) -> bool {
        matches!(self.body[id].op, Op::Input(side, _) if self.scan.is_stacked(side))
    }
}
