//! Many tensors behind one handle, such as a model's gradients or an optimizer's moments.

use std::fmt;
use std::sync::OnceLock;

use super::Tensor;
use crate::ir::Fingerprint;
use crate::trace::{Kind, List};

/// Tensors that get handles of their own only if something asks for one.
#[derive(Clone, Default)]
pub struct TensorList {
    /// While they are just what a macro gave. No tape watches them then.
    pub(super) list: Option<List>,
    each: OnceLock<Vec<Tensor>>,
}

impl TensorList {
    pub(super) fn of(list: Option<List>) -> TensorList {
        TensorList { list, each: OnceLock::new() }
    }

    pub fn as_slice(&self) -> &[Tensor] {
        self.each.get_or_init(|| self.handed_out())
    }

    /// As [`as_slice`](TensorList::as_slice), but the list keeps no handle to each.
    pub fn to_vec(&self) -> Vec<Tensor> {
        self.each.get().cloned().unwrap_or_else(|| self.handed_out())
    }

    pub fn into_vec(mut self) -> Vec<Tensor> {
        self.each.take().unwrap_or_else(|| self.handed_out())
    }

    pub fn to_mut(&mut self) -> &mut Vec<Tensor> {
        self.as_slice();
        self.list = None;
        self.each.get_mut().expect("they were just handed out")
    }

    fn handed_out(&self) -> Vec<Tensor> {
        self.list
            .as_ref()
            .map_or(Vec::new(), |list| list.as_operand().arrays().into_iter().map(Tensor::plain).collect())
    }

    /// Stands for their types.
    pub fn types_key(&self) -> Fingerprint {
        match &self.list {
            Some(list) => list.kind().listed_types,
            None => Kind::key_of_types(self.as_slice().iter().map(Tensor::kind)),
        }
    }
}

impl From<Vec<Tensor>> for TensorList {
    fn from(tensors: Vec<Tensor>) -> TensorList {
        TensorList { list: None, each: tensors.into() }
    }
}

impl fmt::Debug for TensorList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_vec().fmt(f)
    }
}
