//! Gathers a step's inputs, and recognises those that are the rows of one stack already.

use std::sync::Arc;

use super::buffer::{Buffer, Slots};
use super::plan::Plan;
use super::rows::{RowOf, Rows};
use super::stacks::Stack;

pub struct Inputs {
    pub(super) plan: Arc<Plan>,
    pub(super) count: usize,
    pub(super) slots: Slots,
    /// For each stack that the plan wants, the one whose rows have been offered in their places, and how many.
    offers: Vec<(Option<Arc<Stack>>, usize)>,
}

impl Inputs {
    /// Each of the `count` must then be set, or offered as a row.
    pub fn new(plan: Arc<Plan>, count: usize) -> Inputs {
        let slots = Slots(std::iter::repeat_with(|| None).take(plan.cut.slots).collect());
        Inputs { offers: vec![(None, 0); plan.cut.stacked_inputs.len()], plan, count, slots }
    }

    pub fn of(plan: Arc<Plan>, buffers: Vec<Buffer>) -> Inputs {
        let mut inputs = Inputs::new(plan, buffers.len());
        buffers.into_iter().enumerate().for_each(|(number, buffer)| inputs.set(number, buffer));
        inputs
    }

    #[inline]
    pub fn set(&mut self, number: usize, buffer: Buffer) {
        self.slots.0[number] = Some(buffer);
    }

    /// Returns whether the row lies where the plan wants the input. If not, the input must be set.
    #[inline]
    pub fn offer_row(&mut self, number: usize, rows: &Rows, row: RowOf) -> bool {
        let Some(&Some(wanted)) = self.plan.input_rows.get(number) else { return false };
        let stack = &rows.0[row.stack as usize];
        let (offered, count) = &mut self.offers[wanted.stack as usize];
        let is_in_place =
            row.index == wanted.index && Arc::ptr_eq(offered.get_or_insert_with(|| stack.clone()), stack);
        *count += usize::from(is_in_place);
        is_in_place
    }

    /// Takes each stack all of whose rows have been offered. Returns the numbers of the rows of any other that had an offer, which must
    /// be set after all.
    pub fn take_offers(&mut self) -> Vec<usize> {
        let mut refused = Vec::new();
        for (wanted, (offered, count)) in self.plan.cut.stacked_inputs.iter().zip(self.offers.drain(..)) {
            let Some(stack) = offered else { continue };
            let is_complete = count == wanted.rows.len() && count == stack.ty.shape[0];
            self.slots.0[wanted.slot] = is_complete.then(|| stack.state.lock().whole.clone()).flatten();
            if self.slots.0[wanted.slot].is_none() {
                refused.extend(wanted.rows.iter().flatten());
            }
        }
        refused
    }
}
