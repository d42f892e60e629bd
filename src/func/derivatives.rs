//! Forward-mode derivatives, and whole Jacobians.

use rustc_hash::FxHashMap;

use super::stack::mention;
use super::vmap;
use crate::autodiff::{ClosedTape, unit_gradient};
use crate::module::{Module, replaced, tensors_of};
use crate::tensor::Tensor;
use crate::tensor::tape::Tape;
use crate::trace;

/// A function that has run with the float tensors of its argument watched.
struct Linearized<R> {
    inputs: Vec<Tensor>,
    recording: ClosedTape,
    result: R,
}

impl<R> Linearized<R> {
    fn at<A: Module + Clone>(primals: &A, f: impl FnOnce(&A) -> R) -> Linearized<R> {
        let tape = Tape::default();
        let watch =
            |tensor: &Tensor| if tensor.dtype().is_float() { tape.watch(tensor) } else { tensor.clone() };
        let inputs: Vec<Tensor> = tensors_of(primals).iter().map(watch).collect();
        let result = f(&replaced(primals.clone(), inputs.clone()));
        Linearized { inputs, recording: ClosedTape::new(tape), result }
    }

    /// `tangent` is asked for that of each float input, by its position among all of them.
    #[track_caller]
    fn push(&self, tangent: impl Fn(usize) -> Option<Tensor>, outputs: &[Tensor]) -> Vec<Tensor> {
        let floats = (0..self.inputs.len()).filter(|&index| self.inputs[index].dtype().is_float());
        let tangents = self.recording.push(floats.map(tangent).collect(), outputs);
        tangents
            .into_iter()
            .zip(outputs)
            .map(|(tangent, output)| tangent.unwrap_or_else(|| output.filled(0.0)))
            .collect()
    }

    /// The gradient of each input.
    #[track_caller]
    fn pull(&self, output: &Tensor, gradient: Tensor) -> Vec<Tensor> {
        let floats = self.inputs.iter().filter(|input| input.dtype().is_float()).count();
        let mut gradients = self.recording.pull([(output, gradient)], floats).into_iter();
        let gradient = |input: &Tensor| {
            input
                .dtype()
                .is_float()
                .then(|| gradients.next())
                .flatten()
                .flatten()
                .unwrap_or_else(|| input.filled(0.0))
        };
        self.inputs.iter().map(gradient).collect()
    }
}

/// `f(primals)`, and its derivative along `tangents`. Those go by name, so they may be another such module or
/// [`Gradients`](crate::Gradients). One that is left out is zero, as is that of any tensor which is no float.
///
/// ```
/// # use markstep::prelude::*;
/// let (y, derivative) = markstep::jvp(&Tensor::new(3f32), &Tensor::new(1f32), |x| x.square());
/// assert_eq!((y.item::<f32>()?, derivative.item::<f32>()?), (9.0, 6.0));
/// # Ok::<(), markstep::Error>(())
/// ```
///
/// # Panics
/// If a tangent has no primal of its name and type, or a custom gradient is not linear or reads a tensor.
#[track_caller]
pub fn jvp<A: Module + Clone, R: Module + Clone>(
    primals: &A,
    tangents: &impl Module,
    f: impl FnOnce(&A) -> R,
) -> (R, R) {
    let named = primals.named_tensors();
    let positions: FxHashMap<&str, usize> = named.iter().map(|(name, _)| name.as_str()).zip(0..).collect();
    let mut given = vec![None; named.len()];
    for tangent in tangents.named_tensors() {
        match positions.get(tangent.0.as_str()) {
            Some(&index) if named[index].1.ty() == tangent.1.ty() => given[index] = Some(tangent.1),
            Some(&index) => panic!("jvp: {}, but its tangent is {}", mention(&named[index]), tangent.1.ty()),
            None => panic!("jvp: there is no primal for a tangent: {}", mention(&tangent)),
        }
    }
    let linearized = Linearized::at(primals, f);
    let tangents = linearized.push(|index| given[index].clone(), &tensors_of(&linearized.result));
    (linearized.result.clone(), replaced(linearized.result, tangents))
}

/// The Jacobian of `f`, with a forward pass for each element of `primals`, all batched. In place of each tensor is the
/// derivative by it, which has the result's axes and then its own.
///
/// ```
/// # use markstep::prelude::*;
/// let jacobian = markstep::jacfwd(&Tensor::new([1f32, 2.0]), |x| x.square());
/// assert_eq!(jacobian.to_vec::<f32>()?, [2.0, 0.0, 0.0, 4.0]);
/// # Ok::<(), markstep::Error>(())
/// ```
///
/// # Panics
/// Unless the result is a float.
#[track_caller]
pub fn jacfwd<A: Module + Clone>(primals: &A, f: impl FnOnce(&A) -> Tensor) -> A {
    let linearized = Linearized::at(primals, f);
    let (_site, y) = (trace::attribute_to_caller(), &linearized.result);
    y.require_float("jacfwd");
    let block = |(index, x): (usize, &Tensor)| {
        let push = |t: &Tensor| {
            linearized.push(|other| (other == index).then(|| t.clone()), std::slice::from_ref(y))
        };
        vmap(&basis(x), push).remove(0).movedim(0, -1).reshaped(&[y.shape(), x.shape()].concat())
    };
    replaced(primals.clone(), linearized.inputs.iter().enumerate().map(block))
}

/// As [`jacfwd`], with a backward pass for each element of the result. It is the quicker if the result is the smaller.
#[track_caller]
pub fn jacrev<A: Module + Clone>(primals: &A, f: impl FnOnce(&A) -> Tensor) -> A {
    let linearized = Linearized::at(primals, f);
    let (_site, y) = (trace::attribute_to_caller(), &linearized.result);
    y.require_float("jacrev");
    let rows = vmap(&basis(y), |gradient| linearized.pull(y, gradient.clone()));
    replaced(primals.clone(), rows.iter().map(|rows| rows.with_axes_resized(0..1, y.shape())))
}

/// The second derivatives of `f`, with the result's axes and then those of `x` twice. For a module, see [`hvp`].
///
/// # Panics
/// Unless `x` and the result are floats.
#[track_caller]
pub fn hessian(x: &Tensor, f: impl FnOnce(&Tensor) -> Tensor) -> Tensor {
    x.require_float("hessian");
    jacfwd(x, |x| jacrev(x, f))
}

/// The Hessian of `f` times `tangents`, which are as for [`jvp`], at a small multiple of the cost of a gradient.
///
/// # Panics
/// Unless `f` returns a single float.
#[track_caller]
pub fn hvp<A: Module + Clone>(primals: &A, tangents: &impl Module, f: impl FnOnce(&A) -> Tensor) -> A {
    let gradient = |primals: &A| {
        let linearized = Linearized::at(primals, f);
        replaced(
            primals.clone(),
            linearized.pull(&linearized.result, unit_gradient("hvp", &linearized.result)),
        )
    };
    jvp(primals, tangents, gradient).1
}

/// A row for each element of `like`, which is 1 there and 0 elsewhere.
fn basis(like: &Tensor) -> Tensor {
    Tensor::eye(like.numel()).cast(like.dtype()).with_axes_resized(1..2, like.shape())
}
