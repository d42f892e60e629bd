//! How rows of [stacks](super::stacks) leave one step and enter the next. There may be a hundred thousand, so a row travels as two
//! numbers, and gets a [`Buffer`] only if it is needed on its own.

use std::sync::Arc;

use super::Runtime;
use super::buffer::Buffer;
use super::stacks::{Row, Stack};
use crate::passes::segment::Cut;

/// The stacks that one step gave.
#[derive(Clone, Default)]
pub struct Rows(pub(super) Arc<[Arc<Stack>]>);

/// One of the [`Rows`]. Whoever is handed it as an output holds it, and must release it.
#[derive(Clone, Copy)]
pub struct RowOf {
    stack: u32,
    index: u32,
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

    /// Whether a step on this device can take them as they are.
    pub fn are_on(&self, runtime: &Runtime, device: usize) -> bool {
        self.0.first().is_some_and(|stack| stack.device == device && runtime.0.stacks.own(stack))
    }
}

/// Which of a plan's outputs are rows.
pub(super) struct OutputRows {
    pub of_output: Vec<Option<RowOf>>,
    /// For each row of each stack, how many outputs it is.
    pub holders: Vec<Vec<u32>>,
}

impl OutputRows {
    pub fn of(cut: &Cut) -> OutputRows {
        let mut of_slot = vec![None; cut.slots];
        for (stack, stacked) in (0..).zip(&cut.stacked_outputs) {
            for (index, slot) in (0..).zip(&stacked.rows) {
                if let Some(slot) = *slot {
                    of_slot[slot] = Some(RowOf { stack, index });
                }
            }
        }
        let of_output = Vec::from_iter(cut.outputs.iter().map(|&slot| of_slot[slot]));
        let mut holders = Vec::from_iter(cut.stacked_outputs.iter().map(|stack| vec![0; stack.rows.len()]));
        for row in of_output.iter().flatten() {
            holders[row.stack as usize][row.index as usize] += 1;
        }
        OutputRows { of_output, holders }
    }
}

/// A step's inputs, in order. Their rows are borrowed from tensors that outlive this.
#[derive(Default)]
pub struct Inputs {
    /// `None` once taken.
    list: Vec<Option<Input>>,
    sources: Vec<Rows>,
}

enum Input {
    Buffer(Buffer),
    Row { source: u32, row: RowOf },
}

impl FromIterator<Buffer> for Inputs {
    fn from_iter<I: IntoIterator<Item = Buffer>>(buffers: I) -> Inputs {
        Inputs { list: buffers.into_iter().map(|it| Some(Input::Buffer(it))).collect(), sources: Vec::new() }
    }
}

impl Inputs {
    /// Each must then be set.
    pub fn blank(count: usize) -> Inputs {
        Inputs { list: std::iter::repeat_with(|| None).take(count).collect(), sources: Vec::new() }
    }

    pub(super) fn len(&self) -> usize {
        self.list.len()
    }

    #[inline]
    pub fn set(&mut self, number: usize, buffer: Buffer) {
        self.list[number] = Some(Input::Buffer(buffer));
    }

    /// Returns what [`set_row`](Inputs::set_row) is to call them.
    pub fn add_source(&mut self, rows: &Rows) -> u32 {
        if !self.sources.last().is_some_and(|last| Arc::ptr_eq(&last.0, &rows.0)) {
            self.sources.push(rows.clone());
        }
        self.sources.len() as u32 - 1
    }

    #[inline]
    pub fn set_row(&mut self, number: usize, source: u32, row: RowOf) {
        self.list[number] = Some(Input::Row { source, row });
    }

    /// The input with this number, unless it has been taken.
    #[inline]
    pub(super) fn take(&mut self, number: usize) -> Option<Buffer> {
        Some(match self.list[number].take()? {
            Input::Buffer(buffer) => buffer,
            Input::Row { source, row } => {
                self.sources[source as usize].0[row.stack as usize].hold(row.index as usize)
            }
        })
    }

    /// If the inputs with these numbers are all the rows of one buffer, in order, takes them as that.
    pub(super) fn take_whole(&mut self, numbers: &[Option<usize>]) -> Option<Buffer> {
        let (stack, _) = self.row(numbers[0]?)?;
        let is_in_place = |(place, number): (usize, &Option<usize>)| {
            let row = number.and_then(|number| self.row(number));
            row.is_some_and(|(other, index)| index == place && Arc::ptr_eq(other, stack))
        };
        if stack.ty.shape[0] != numbers.len() || !numbers.iter().enumerate().all(is_in_place) {
            return None;
        }
        let whole = stack.state.lock().whole.clone()?;
        for &number in numbers.iter().flatten() {
            self.list[number] = None;
        }
        Some(whole)
    }

    #[inline]
    fn row(&self, number: usize) -> Option<(&Arc<Stack>, usize)> {
        match self.list[number].as_ref()? {
            Input::Buffer(buffer) => Row::of(buffer).map(|row| (&row.stack, row.index)),
            Input::Row { source, row } => {
                Some((&self.sources[*source as usize].0[row.stack as usize], row.index as usize))
            }
        }
    }
}
