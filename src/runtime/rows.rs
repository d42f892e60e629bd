//! How rows of [stacks](super::stacks) leave one step and enter the next. There may be a hundred thousand, so a row travels as two
//! numbers, and gets a [`Buffer`] only if it is needed on its own.

use std::sync::Arc;

use super::buffer::Buffer;
use super::stacks::Stack;
use crate::passes::segment::Cut;

/// The stacks that one step gave.
#[derive(Clone, Default)]
pub struct Rows(pub(super) Arc<[Arc<Stack>]>);

/// One of the [`Rows`]. Whoever is handed it as an output holds it, and must release it.
#[derive(Clone, Copy)]
pub struct RowOf {
    pub(super) stack: u32,
    pub(super) index: u32,
}

pub enum Output {
    Whole(Buffer),
    Row(RowOf),
}

impl Rows {
    /// A buffer that holds the row in the caller's place.
    pub fn take(&self, row: RowOf) -> Buffer {
        self.0[row.stack as usize].take_over(row.index as usize)
    }

    /// The output as a buffer, whether or not it is a row.
    pub fn buffer(&self, output: Output) -> Buffer {
        match output {
            Output::Whole(buffer) => buffer,
            Output::Row(row) => self.take(row),
        }
    }

    pub fn release_all(&self, rows: &[RowOf]) {
        if rows.len() <= self.0.len() {
            for &RowOf { stack, index } in rows {
                let stack = &self.0[stack as usize];
                stack.release(&mut stack.state.lock(), index as usize);
            }
            return;
        }
        let mut states = Vec::from_iter(self.0.iter().map(|stack| stack.state.lock()));
        for &RowOf { stack, index } in rows {
            self.0[stack as usize].release(&mut states[stack as usize], index as usize);
        }
    }

    /// Whether dropping this frees every stack, so that no row need be released.
    pub fn is_sole_holder(&mut self) -> bool {
        Arc::get_mut(&mut self.0).is_some_and(|all| all.iter().all(|stack| Arc::strong_count(stack) == 1))
    }
}

/// Which of a plan's outputs are rows.
pub(super) struct OutputRows {
    pub of_output: Vec<Source>,
    /// For each row of each stack, how many outputs it is.
    pub holders: Vec<Vec<u32>>,
}

#[derive(Clone, Copy)]
pub(super) enum Source {
    Row(RowOf),
    Slot { is_last_use: bool },
}

impl OutputRows {
    /// A row that `is_sharded` is a buffer of its own.
    pub fn of(cut: &Cut, is_sharded: bool) -> OutputRows {
        let mut of_slot = vec![None; cut.slots];
        for (stack, stacked) in (0..).zip(&cut.stacked_outputs).filter(|_| !is_sharded) {
            for (index, slot) in (0..).zip(&stacked.rows) {
                if let Some(slot) = *slot {
                    of_slot[slot] = Some(RowOf { stack, index });
                }
            }
        }
        let mut holders = Vec::from_iter(cut.stacked_outputs.iter().map(|stack| vec![0; stack.rows.len()]));
        let mut is_used_later = vec![false; cut.slots];
        let mut of_output = Vec::with_capacity(cut.outputs.len());
        for &slot in cut.outputs.iter().rev() {
            if let Some(row) = of_slot[slot] {
                holders[row.stack as usize][row.index as usize] += 1;
            }
            of_output
                .push(of_slot[slot].map_or(Source::Slot { is_last_use: !is_used_later[slot] }, Source::Row));
            is_used_later[slot] = true;
        }
        of_output.reverse();
        OutputRows { of_output, holders }
    }
}

/// For each input up to the last that a plan wants as a row, which.
pub(super) fn input_rows(cut: &Cut) -> Vec<Option<RowOf>> {
    let mut of_input = Vec::new();
    for (stack, stacked) in (0..).zip(&cut.stacked_inputs) {
        for (index, number) in (0..).zip(&stacked.rows) {
            let Some(number) = *number else { continue };
            of_input.resize(of_input.len().max(number + 1), None);
            of_input[number] = Some(RowOf { stack, index });
        }
    }
    of_input
}
