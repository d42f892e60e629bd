//! Copies rows out of their [stacks](super::stacks). That happens only when a step meets tensors that the one before did not leave as
//! it wants them.

use super::Runtime;
use super::buffer::Buffer;
use super::stacks::{Row, Stack, State};
use super::view::View;
use crate::types::{Result, Type};

impl Runtime {
    /// A row as a buffer of its own, or any other as it is.
    pub(super) fn unstacked(&self, buffer: Buffer) -> Result<Buffer> {
        match Row::of(&buffer) {
            Some(Row { stack, index }) => self.copy_row(stack, &mut stack.state.lock(), *index),
            None => Ok(buffer),
        }
    }

    /// So that a few survivors do not keep a whole stack alive.
    pub(super) fn give_up_sparse_stacks(&self) {
        for stack in self.0.stacks.take_sparse() {
            let state = &mut *stack.state.lock();
            let used = Vec::from_iter((0..state.holders.len()).filter(|&index| state.holders[index] > 0));
            // A stack that cannot be read stays, and gives its error to whoever reads a row.
            let copies: Result<Vec<_>> =
                used.into_iter().map(|index| self.copy_row(&stack, state, index)).collect();
            if copies.is_ok_and(|copies| copies.iter().all(|copy| self.confirm(copy).is_ok())) {
                state.whole = None;
                state.downloaded = None;
            }
        }
    }

    fn copy_row(&self, stack: &Stack, state: &mut State, index: usize) -> Result<Buffer> {
        if let (Some(whole), None) = (state.whole.clone(), state.copies.get(&index)) {
            let copy = if self.is_near(&whole) {
                self.upload(&stack.download(state, index)?, whole.device())?
            } else {
                // The row keeps any padding, so that its size compiles nothing.
                let view = View { row: Some(index), ..View::of(&whole, &stack.ty) };
                let padded = view.ty.row();
                self.cropped(self.resize_on_device(view, &padded)?, &padded, &stack.ty.row())
            };
            state.copies.insert(index, copy);
        }
        Ok(state.copies[&index].clone())
    }
}

/// Where the elements of any buffer are, row or not.
pub(super) fn view_of(buffer: &Buffer, ty: &Type) -> View {
    let Some(Row { stack, index }) = Row::of(buffer) else { return View::of(buffer, ty) };
    let state = stack.state.lock();
    match &state.whole {
        Some(whole) => View { row: Some(*index), ..View::of(whole, &stack.ty) },
        None => View::of(&state.copies[index], ty),
    }
}
