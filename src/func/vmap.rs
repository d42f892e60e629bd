//! A function of one example, run on a batch of them.

use std::sync::Arc;

use super::stack::mention;
use crate::distributed::Request;
use crate::ir::Fingerprint;
use crate::module::{Module, replaced, tensors_of};
use crate::tensor::{Effects, Repetition};
use crate::tensor::{Tensor, Traced, keys};
use crate::trace::Attribution;
use crate::trace::{self, checked};
use crate::transform::batch;
use crate::types::{Axes, DType, Type};

/// What calling `f` on each row of `arguments` and stacking the results would give, as batched ops. The rows are along the
/// first axis of each tensor. Whatever `f` captures, they share. Each draws the random numbers that it would in a loop.
///
/// ```
/// # use markstep::prelude::*;
/// let (x, y) = (Tensor::ones([5, 3]), Tensor::ones([5, 3]));
/// assert_eq!(markstep::vmap(&(x, y), |(x, y)| x.matmul(y)).to_vec::<f32>()?, [3.0; 5]);
/// # Ok::<(), markstep::Error>(())
/// ```
///
/// # Panics
/// If the first axes differ in size, or `f` reads a tensor.
#[track_caller]
pub fn vmap<A: Module + Clone, R: Module>(arguments: &A, f: impl Fn(&A) -> R) -> R {
    vmap_axes(arguments, &[Some(0)], &[Some(0)], f)
}

/// As [`vmap`], along other axes. Each list has one entry for all tensors, or one for each member of a tuple, `Vec` or struct
/// that holds any. `None` is for an argument that the rows share, or a result that is the same for all of them.
///
/// ```
/// # use markstep::prelude::*;
/// let arguments = (Linear::new(3, 2), Tensor::ones([3, 5]));
/// let columns = markstep::vmap_axes(&arguments, &[None, Some(1)], &[Some(-1)], |(layer, x)| layer.forward(x));
/// assert_eq!(columns.shape(), [2, 5]);
/// ```
#[track_caller]
pub fn vmap_axes<A: Module + Clone, R: Module>(
    arguments: &A,
    in_axes: &[Option<isize>],
    out_axes: &[Option<isize>],
    f: impl Fn(&A) -> R,
) -> R {
    let outer = Attribution::current();
    let _site = trace::attribute_to_caller();
    let named = arguments.named_tensors();
    let axes = checked(axis_of_each("in_axes", &named, in_axes, 0));
    let size = checked(common_size(&named, &axes));
    let mut inputs: Vec<Tensor> = named
        .iter()
        .zip(&axes)
        .map(|((_, it), axis)| axis.map_or(it.clone(), |axis| it.movedim(axis, 0)))
        .collect();
    let row = |(input, axis): (&Tensor, &Option<usize>)| {
        if axis.is_some() { input.ty().row() } else { input.ty().clone() }
    };
    let types: Vec<Type> =
        inputs.iter().zip(&axes).map(row).chain([DType::U64; 2].map(Type::scalar)).collect();

    let mut outcome = None;
    let mut effects = Effects::default();
    let mut traced = Traced::of("vmap", &Vec::from_iter(&types), |x| {
        let row = replaced(arguments.clone(), x.iter().cloned());
        let (result, _) = outcome.insert(keys::drawing_from(&x[inputs.len()..], || outer.apply(|| f(&row))));
        effects = Effects::take();
        [tensors_of(result), effects.tensors()].concat()
    });
    let (result, draws) = outcome.expect("the function has run");
    let [stream, first] = keys::position();
    keys::advance(draws.wrapping_mul(size as u64));
    inputs.extend([stream, Tensor::iota(0, &[size]).cast(DType::U64) * keys::word(draws) + first]);

    let mut is_batched: Vec<bool> = axes.iter().map(Option::is_some).chain([false, true]).collect();
    is_batched.resize(traced.graph.inputs().len(), false);
    (traced.graph, is_batched) =
        checked(batch(&traced.graph, size, &is_batched).map_err(|limit| format!("vmap: {limit}")));
    for request in &mut traced.requests {
        let (digest, summary) =
            (Fingerprint::of(&(request.digest, size)).0, format!("{size} of {}", request.summary));
        *request = Arc::new(Request { ranks: request.ranks.clone(), digest, summary });
    }
    let mut outputs = traced.replay(&Vec::from_iter(inputs.iter().chain(&traced.captured)));

    let named = result.named_tensors();
    let mut axes = checked(axis_of_each("out_axes", &named, out_axes, 1));
    axes.resize(outputs.len(), Some(0));
    for (index, axis) in axes.into_iter().enumerate() {
        let output = &mut outputs[index];
        match (axis, is_batched[index]) {
            (Some(axis), true) => *output = output.movedim(0, axis),
            (Some(axis), false) => {
                *output = output.spread(Axes::all(1), &output.ty().stacked(size).shape).movedim(0, axis)
            }
            (None, true) => {
                panic!("vmap: out_axes has None where the rows differ: {}", mention(&named[index]))
            }
            (None, false) => {}
        }
    }
    effects.with_last_of(&mut outputs).emit_repeated(Repetition::Batch, size);
    replaced(result, outputs)
}

/// An axis may be any of a tensor's own, or of `added` more.
fn axis_of_each(
    what: &str,
    named: &[(String, Tensor)],
    axes: &[Option<isize>],
    added: usize,
) -> Result<Vec<Option<usize>>, String> {
    let members: Vec<_> = named.chunk_by(|a, b| a.0.split('.').next() == b.0.split('.').next()).collect();
    if axes.len() != 1 && axes.len() != members.len() {
        let (count, given) = (members.len(), axes.len());
        return Err(format!(
            "vmap: {what} must have 1 entry, or one for each of the {count} members with tensors, got {given}"
        ));
    }
    let wrapped = |(tensor, axis): (&(String, Tensor), isize)| {
        let rank = (tensor.1.rank() + added) as isize;
        let fits = (-rank..rank).contains(&axis);
        fits.then(|| axis.rem_euclid(rank) as usize)
            .ok_or_else(|| format!("vmap: there is no axis {axis}, as {}", mention(tensor)))
    };
    let pairs = members
        .iter()
        .zip(axes.iter().cycle())
        .flat_map(|(tensors, &axis)| tensors.iter().map(move |it| (it, axis)));
    pairs.map(|(tensor, axis)| axis.map(|axis| wrapped((tensor, axis))).transpose()).collect()
}

fn common_size(named: &[(String, Tensor)], axes: &[Option<usize>]) -> Result<usize, String> {
    let mut mapped =
        named.iter().zip(axes).filter_map(|(tensor, axis)| Some((tensor, tensor.1.shape()[(*axis)?])));
    let (first, size) = mapped.next().ok_or("vmap: needs at least one tensor to map over")?;
    match mapped.find(|&(_, other)| other != size) {
        Some((other, _)) => {
            Err(format!("vmap: the mapped axes must be equal, but {} and {}", mention(first), mention(other)))
        }
        None => Ok(size),
    }
}
