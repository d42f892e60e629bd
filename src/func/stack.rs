//! Many modules as one whose tensors have a new first axis, and back.

use crate::module::{Module, Structure, replaced, tensors_of};
use crate::tensor::Tensor;
use crate::tensor::lineage::Lineage;
use crate::trace;

/// The members as one module, for [`vmap`](crate::vmap) or [`scan`](crate::scan). Each tensor has a row for each member.
///
/// ```
/// # use markstep::prelude::*;
/// let members: Vec<Linear> = (0..5).map(|_| Linear::new(4, 2)).collect();
/// let (stacked, x) = (markstep::stack(&members), Tensor::ones([8, 4]));
/// assert_eq!(markstep::vmap(&stacked, |member| member.forward(&x)).shape(), [5, 8, 2]);
/// assert_eq!(markstep::unstack(&stacked).len(), 5);
/// ```
///
/// # Panics
/// If there are none, or they differ in anything but the values of their tensors.
#[track_caller]
pub fn stack<M: Module + Clone>(members: &[M]) -> M {
    assert!(!members.is_empty(), "stack: needs at least one member");
    for (index, member) in members.iter().enumerate() {
        if let Some(difference) = difference(&members[0], member) {
            panic!("stack: members 0 and {index} must be the same but for their values: {difference}");
        }
    }
    let (_site, rows) = (trace::attribute_to_caller(), Vec::from_iter(members.iter().map(tensors_of)));
    let column = |index: usize| {
        let mut column = Tensor::stack(Vec::from_iter(rows.iter().map(|row| &row[index])), 0);
        column.lineage = Lineage::of_stack(&Vec::from_iter(rows.iter().map(|row| &row[index].lineage)));
        column
    };
    replaced(members[0].clone(), (0..rows[0].len()).map(column))
}

/// A module for each row. This undoes [`stack`].
///
/// # Panics
/// Unless it has tensors, all with a first axis of one size.
#[track_caller]
pub fn unstack<M: Module + Clone>(stacked: &M) -> Vec<M> {
    let (count, tensors) = (trace::checked(length("unstack", stacked)), tensors_of(stacked));
    let _site = trace::attribute_to_caller();
    let member = |tensor: &Tensor, row: usize| {
        let mut member = tensor.i(row);
        member.lineage = tensor.lineage.of_row(row);
        member
    };
    (0..count).map(|row| replaced(stacked.clone(), tensors.iter().map(|it| member(it, row)))).collect()
}

/// Such as `` `weight` is f32[2] ``.
pub(super) fn mention((name, tensor): &(String, Tensor)) -> String {
    if name.is_empty() {
        format!("the tensor is {}", tensor.ty())
    } else {
        format!("`{name}` is {}", tensor.ty())
    }
}

/// The size that the first axis of each tensor has.
pub(super) fn length(op: &str, stacked: &impl Module) -> Result<usize, String> {
    let named = stacked.named_tensors();
    let first = named.first().ok_or(format!("{op}: needs at least one tensor to give the length"))?;
    let length =
        *first.1.shape().first().ok_or(format!("{op}: needs a first axis, but {}", mention(first)))?;
    match named.iter().find(|(_, tensor)| tensor.shape().first() != Some(&length)) {
        Some(other) => {
            Err(format!("{op}: the first axes must be equal, but {} and {}", mention(first), mention(other)))
        }
        None => Ok(length),
    }
}

/// How two modules differ, or might, apart from the values of their tensors.
pub(super) fn difference<M: Module>(a: &M, b: &M) -> Option<String> {
    let [named_a, named_b] = [a, b].map(Module::named_tensors);
    if let Some((a, b)) = named_a.iter().zip(&named_b).find(|(a, b)| a.0 != b.0 || a.1.ty() != b.1.ty()) {
        return Some(format!("first {}, and then {}", mention(a), mention(b)));
    }
    if named_a.len() != named_b.len() {
        return Some(format!("there are first {} tensors, and then {}", named_a.len(), named_b.len()));
    }
    let [a, b] = [a, b].map(|module| {
        let mut structure = Structure::default();
        module.describe(&mut structure);
        structure
    });
    a.opacity().or(b.opacity()).or_else(|| {
        let what = "a number, a setting, or an optimizer's count or schedule differs, and only tensors can";
        (!a.equals(&b)).then(|| what.into())
    })
}
