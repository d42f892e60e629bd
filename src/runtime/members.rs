//! The inputs and outputs of a step that several jobs take together. Each job's tensors are rows of [stacks](super::stacks), which stay
//! in place from step to step while some of their rows are idle.

use std::sync::Arc;

use super::executor::{Column, Supply};
use super::stacks::{Row, Stack};
use super::verdict::Dependences;
use super::{Buffer, Evidence, Execution, Outputs, Queued, RowOf, Rows, Runtime};
use crate::passes::step::Step;
use crate::types::{Result, Type};

/// Where a row lies. It does not hold the row.
#[derive(Clone)]
pub struct Seat {
    stack: Arc<Stack>,
    pub row: usize,
}

impl Seat {
    /// Tells its stack from any other.
    pub fn stack(&self) -> usize {
        Arc::as_ptr(&self.stack).addr()
    }

    pub fn capacity(&self) -> usize {
        self.stack.ty.shape[0]
    }

    /// Its stack, unless that has been given up.
    pub fn whole(&self) -> Option<Buffer> {
        self.stack.state.lock().whole.clone()
    }
}

impl Buffer {
    pub fn seat(&self) -> Option<Seat> {
        Row::of(self).map(|row| Seat { stack: row.stack.clone(), row: row.index })
    }
}

impl Rows {
    pub fn seat(&self, row: RowOf) -> Seat {
        Seat { stack: self.0[row.stack as usize].clone(), row: row.index as usize }
    }
}

/// What a batch gave.
pub struct BatchOutputs {
    runtime: Runtime,
    device: usize,
    rows: Rows,
    /// The members' own outputs, and then their reports.
    columns: Arc<[Column]>,
    queued: Queued,
}

impl Runtime {
    /// Lowers one member's step so that it can be batched, and gives blank evidence for it.
    pub(crate) fn lower_for_members(&self, step: &mut Step) -> Evidence {
        let mut dependences = Dependences::of(step);
        let legends = self.0.run_passes(self.target(), |passes| passes.lower_calls(step));
        dependences.set_legends(legends, self.is_dry_run());
        Evidence::new(dependences.into())
    }

    /// A `ty` that has a copy of each buffer in the row with its number.
    pub(crate) fn stack_of_members(&self, rows: &[(usize, Buffer)], ty: &Type) -> Result<Buffer> {
        let (_, first) = &rows[0];
        // An idle row gets numbers that are as harmless as a member's.
        let mut all = vec![first.clone(); ty.shape[0]];
        for (index, row) in rows {
            all[*index] = row.clone();
        }
        self.stacked(&all, ty, ty)
    }

    /// A buffer for each of these rows of `whole`.
    pub(crate) fn rows_of_members(&self, whole: Buffer, ty: &Type, rows: &[usize]) -> Vec<Buffer> {
        let stack = self.0.stacks.stack(whole, ty, holders(ty, rows));
        rows.iter().map(|&row| stack.take_over(row)).collect()
    }

    /// As [`rows_of_members`](Runtime::rows_of_members), for rows that the next step is to copy out if they are few.
    pub(crate) fn some_rows_of(&self, whole: Buffer, ty: &Type, rows: &[usize]) -> Vec<Buffer> {
        let buffers = self.rows_of_members(whole, ty, rows);
        if let Some(row) = buffers.first().and_then(Row::of) {
            row.stack.note_if_sparse();
        }
        buffers
    }
}

fn holders(ty: &Type, rows: &[usize]) -> Vec<u32> {
    let mut holders = vec![0; ty.shape[0]];
    for &row in rows {
        holders[row] += 1;
    }
    holders
}

impl Execution {
    /// Queues a batch whose members have these rows. `stacks` has the type of each output that they do not share.
    pub fn run_for_members(self, stacks: &[Option<Type>], rows: &[usize]) -> Result<BatchOutputs> {
        let runtime = self.runtime.clone();
        let device = self.device;
        let (buffers, queued) = self.run_alone()?;
        let mut all = Vec::new();
        let mut columns = Vec::new();
        for (buffer, ty) in buffers.into_iter().zip(stacks) {
            let buffer = runtime.unstacked(buffer)?;
            columns.push(match ty {
                Some(ty) => {
                    all.push(runtime.0.stacks.stack(buffer, ty, holders(ty, rows)));
                    Column::Stack(all.len() as u32 - 1)
                }
                None => Column::Shared(buffer),
            });
        }
        Ok(BatchOutputs { runtime, device, rows: Rows(all.into()), columns: columns.into(), queued })
    }
}

impl BatchOutputs {
    pub fn queued(&self) -> Queued {
        self.queued.clone()
    }

    /// Those of the member in this row, which must ask once. It is judged by its own reports.
    pub fn of_member(&self, row: usize, mut evidence: Evidence) -> (Outputs, Queued) {
        let dependences = evidence.dependences.clone();
        let reports = self.columns[dependences.outputs.len()..].iter();
        evidence.reports = reports.map(|column| self.rows.buffer(column.at(row))).enumerate().collect();
        let mut queued = self.queued();
        let verdict = evidence.into_verdict(self.device, &mut queued);
        let supply = Supply::Member { columns: self.columns.clone(), row };
        let place = Some(self.runtime.place(self.device));
        (Outputs { rows: self.rows.clone(), verdict, place, dependences, supply }, queued)
    }
}
