//! Tensors that are stored as the rows of one buffer, so that a step takes and gives thousands of them as one.

use std::any::Any;
use std::borrow::Cow;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::buffer::{Buffer, Gauge};
use crate::backend::Storage;
use crate::types::{Literal, Result, Type};

/// A stack is given up when no more than one of this many rows is still in use.
const SPARSE: usize = 4;

/// Those of one runtime.
pub(super) struct Stacks {
    /// Most are on their way out, so nothing is copied until the next step starts.
    sparse: Mutex<Vec<Weak<Stack>>>,
    gauge: Arc<Gauge>,
}

pub(super) struct Stack {
    pub ty: Type,
    pub device: usize,
    pub state: Mutex<State>,
    /// It is given up when this many rows are left. One that starts with few must lose some first.
    sparse_at: usize,
    owner: Arc<Stacks>,
}

pub(super) struct State {
    /// `None` once each row in use has a copy, or none is in use.
    pub whole: Option<Buffer>,
    /// For a device whose memory the host cannot read, so that reading every row is one download.
    pub downloaded: Option<Vec<u8>>,
    /// Of the rows that have been needed on their own.
    pub copies: FxHashMap<usize, Buffer>,
    /// For each row, how many tensors hold it.
    pub holders: Vec<u32>,
    /// How many rows are held.
    used: usize,
}

/// The storage of one row, which it holds.
pub(super) struct Row {
    pub stack: Arc<Stack>,
    pub index: usize,
}

impl Stack {
    /// A buffer that holds a row in the caller's place.
    pub fn take_over(self: &Arc<Stack>, index: usize) -> Buffer {
        Buffer::new(Box::new(Row { stack: self.clone(), index }), self.device, 0, &self.owner.gauge)
    }

    #[inline]
    pub fn release(self: &Arc<Stack>, state: &mut State, index: usize) {
        state.holders[index] -= 1;
        if state.holders[index] > 0 {
            return;
        }
        state.used -= 1;
        if !state.copies.is_empty() {
            state.copies.remove(&index);
        }
        if state.used == 0 {
            state.whole = None;
            state.downloaded = None;
        } else if state.used == self.sparse_at {
            self.owner.sparse.lock().push(Arc::downgrade(self));
        }
    }

    /// For a stack that starts with few rows in use.
    pub fn note_if_sparse(self: &Arc<Stack>) {
        let state = self.state.lock();
        if state.used <= state.holders.len() / SPARSE {
            self.owner.sparse.lock().push(Arc::downgrade(self));
        }
    }

    pub fn download(&self, state: &mut State, index: usize) -> Result<Literal> {
        let ty = self.ty.row();
        let Some(whole) = &state.whole else { return state.copies[&index].storage().download(&ty) };
        let bytes = match state.downloaded.take() {
            Some(bytes) => Cow::Owned(bytes),
            None => whole.storage().host_bytes(&self.ty)?,
        };
        let row = bytes[index * ty.bytes()..][..ty.bytes()].to_vec();
        if let Cow::Owned(bytes) = bytes {
            state.downloaded = Some(bytes);
        }
        Ok(Literal::from_bytes(ty, row))
    }
}

impl Row {
    pub fn of(buffer: &Buffer) -> Option<&Row> {
        (buffer.storage() as &dyn Any).downcast_ref()
    }

    /// The buffer that holds it now.
    fn holder(&self) -> Buffer {
        let state = self.stack.state.lock();
        state.whole.as_ref().unwrap_or_else(|| &state.copies[&self.index]).clone()
    }
}

impl Storage for Row {
    fn download(&self, _: &Type) -> Result<Literal> {
        self.stack.download(&mut self.stack.state.lock(), self.index)
    }

    fn wait(&self) -> Result<()> {
        self.holder().storage().wait()
    }

    fn is_borrowed(&self) -> bool {
        true
    }
}

impl Drop for Row {
    fn drop(&mut self) {
        self.stack.release(&mut self.stack.state.lock(), self.index);
    }
}

impl Stacks {
    pub fn new(gauge: Arc<Gauge>) -> Stacks {
        Stacks { sparse: Mutex::default(), gauge }
    }

    /// Each row starts with its number of `holders`. Most must have one.
    pub fn stack(self: &Arc<Stacks>, whole: Buffer, ty: &Type, holders: Vec<u32>) -> Arc<Stack> {
        let device = whole.device();
        let used = holders.iter().filter(|&&count| count > 0).count();
        let state =
            State { whole: Some(whole), downloaded: None, copies: FxHashMap::default(), holders, used };
        let sparse_at = (state.holders.len() / SPARSE).min(state.used.saturating_sub(1));
        Arc::new(Stack { ty: ty.clone(), device, state: Mutex::new(state), sparse_at, owner: self.clone() })
    }

    /// A buffer for each row.
    pub fn rows_of(self: &Arc<Stacks>, whole: Buffer, ty: &Type) -> Vec<Buffer> {
        let stack = self.stack(whole, ty, vec![1; ty.shape[0]]);
        (0..ty.shape[0]).map(|index| stack.take_over(index)).collect()
    }

    /// Those of which few rows are still in use, each only once.
    pub fn take_sparse(&self) -> Vec<Arc<Stack>> {
        let sparse = std::mem::take(&mut *self.sparse.lock());
        sparse.iter().filter_map(Weak::upgrade).collect()
    }

    pub fn own(&self, stack: &Stack) -> bool {
        std::ptr::eq(&*stack.owner, self)
    }
}

/// The buffer whose rows these are, in this order, if there is one.
pub(super) fn whole_of(rows: &[Buffer]) -> Option<Buffer> {
    let stack = &Row::of(&rows[0])?.stack;
    let is_in_place = |(index, row): (usize, &Buffer)| {
        Row::of(row).is_some_and(|row| row.index == index && Arc::ptr_eq(&row.stack, stack))
    };
    (stack.ty.shape[0] == rows.len() && rows.iter().enumerate().all(is_in_place))
        .then(|| stack.state.lock().whole.clone())?
}
