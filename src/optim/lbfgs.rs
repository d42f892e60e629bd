//! Limited-memory BFGS (Liu and Nocedal, 1989), on all of a model's parameters as one vector.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::ledger::Ledger;
use super::line_search::{Probe, strong_wolfe};
use crate::autodiff::value_and_grad;
use crate::func::{scan, scan_reverse};
use crate::module;
use crate::module::{Frozen, Module, Path, Trainable, tensors_of};
use crate::tensor::{Tensor, lit};
use crate::trace::{self, mark_step};
use crate::types::{DType, Result};

module! {
    /// L-BFGS, with PyTorch's defaults: a rate of 1, 20 iterations for each step, a history of 100, and no line search. That history
    /// takes 200 times the memory of the parameters. To resume it, [`save`](crate::checkpoint::save) it in a tuple with the model.
    ///
    /// ```
    /// use markstep::{Tensor, optim::Lbfgs};
    ///
    /// let mut x = Tensor::new([0f32, 0.0]);
    /// Lbfgs::new(&x).strong_wolfe(true).step(&mut x, |x| (&*x - Tensor::new([1f32, 2.0])).square().sum(..))?;
    /// assert_eq!(x.round().to_vec::<f32>()?, [1.0, 2.0]);
    /// # Ok::<(), markstep::Error>(())
    /// ```
    #[derive(Clone, Debug)]
    pub struct Lbfgs {
        moves: Frozen<Tensor>,
        gradient_changes: Frozen<Tensor>,
        last_move: Frozen<Tensor>,
        last_gradient: Frozen<Tensor>,
        rate: f64,
        iterations: usize,
        tolerances: (f64, f64),
        searches: bool,
        /// Where each parameter is in those vectors.
        places: Ledger<Range<usize>>,
    }
}

#[track_caller]
fn flattened(tensors: &[Tensor]) -> Tensor {
    assert!(!tensors.is_empty(), "Lbfgs: the model has no parameter");
    Tensor::cat(tensors.iter().map(|tensor| tensor.detach().widened().reshaped(&[tensor.numel()])), 0)
}

fn parameters(model: &(impl Module + ?Sized)) -> Vec<Tensor> {
    let mut all = Vec::new();
    model.visit(&mut Path::default(), &mut |path, tensor| {
        all.extend(path.trains(tensor).then(|| tensor.clone()))
    });
    all
}

fn assign(model: &mut (impl Module + ?Sized), flat: &Tensor) {
    let mut start = 0;
    Trainable(model).visit_mut(&mut Path::default(), &mut |_, tensor| {
        tensor.assign(flat.sliced(0, start, tensor.numel(), 1).reshaped(tensor.shape()).cast(tensor.dtype()));
        start += tensor.numel();
    });
}

/// Ends the step, and reads some scalars.
fn read<const N: usize>(scalars: [Tensor; N]) -> Result<[f64; N]> {
    let all = Tensor::stack(scalars.map(|scalar| scalar.reshaped(&[]).cast(DType::F64)), 0);
    mark_step()?;
    Ok(all.to_vec()?.try_into().expect("there are that many"))
}

impl Lbfgs {
    /// For a model with the parameters of this one.
    #[track_caller]
    pub fn new(model: &(impl Module + ?Sized)) -> Lbfgs {
        let zeros = || Frozen(flattened(&parameters(model)).zeros_like());
        let lbfgs = Lbfgs {
            moves: zeros(),
            gradient_changes: zeros(),
            last_move: zeros(),
            last_gradient: zeros(),
            rate: 1.0,
            iterations: 20,
            tolerances: (1e-7, 1e-9),
            searches: false,
            places: Ledger::default(),
        };
        lbfgs.history(100)
    }

    /// How many iterations it remembers. It forgets those so far.
    #[track_caller]
    pub fn history(self, len: usize) -> Lbfgs {
        assert!(len > 0, "Lbfgs: the history needs at least one iteration");
        let zeros = || Frozen(self.last_move.new_zeros([len, self.last_move.numel()]));
        Lbfgs { moves: zeros(), gradient_changes: zeros(), ..self }
    }

    /// The length of each move, or of a line search's first try.
    pub fn learning_rate(self, rate: f64) -> Lbfgs {
        Lbfgs { rate, ..self }
    }

    /// The most iterations in one step.
    pub fn iterations(self, iterations: usize) -> Lbfgs {
        Lbfgs { iterations, ..self }
    }

    /// A step ends once no element of the gradient is above `gradient`, or the loss or the parameters move by less than `change`.
    pub fn tolerances(self, gradient: f64, change: f64) -> Lbfgs {
        Lbfgs { tolerances: (gradient, change), ..self }
    }

    /// Searches each line for a point that meets the strong Wolfe conditions, which keeps it from diverging.
    pub fn strong_wolfe(self, searches: bool) -> Lbfgs {
        Lbfgs { searches, ..self }
    }

    /// Lowers `loss`, which it calls several times, and gives its value at the start. Each call ends in a `mark_step`.
    ///
    /// The history follows parameters that have moved. It starts again if any has come or gone.
    #[track_caller]
    pub fn step<M: Module + ?Sized>(
        &mut self,
        model: &mut M,
        mut loss: impl FnMut(&mut M) -> Tensor,
    ) -> Result<f64> {
        let _site = trace::attribute_to_caller();
        let mut x = flattened(&parameters(model));
        self.follow(model, &x);
        let mut probe = |model: &mut M, distance: f64, direction: &Tensor| -> Result<Probe> {
            let (value, gradients) = value_and_grad(model, &mut loss);
            let mut all = Vec::new();
            Trainable(&mut *model).visit(&mut Path::default(), &mut |path, tensor| {
                all.push(gradients.get(path.name()).cloned().unwrap_or_else(|| tensor.filled(0.0)));
            });
            let gradient = flattened(&all);
            drop((all, gradients));
            let [loss, slope] = read([value, (&gradient * direction).sum(..)])?;
            Ok(Probe { distance, loss, slope, gradient })
        };
        let mut here = probe(model, 0.0, &x.zeros_like())?;
        let (first_loss, (least_gradient, least_change)) = (here.loss, self.tolerances);
        for iteration in 1..=self.iterations {
            let (direction, sizes) = (self.direction(&here.gradient), here.gradient.abs());
            let slope = (&direction * &here.gradient).sum(..);
            let [slope, steepest, total, longest, has_moved] =
                read([slope, sizes.max(..), sizes.sum(..), direction.abs().max(..), self.last_move.any(..)])?;
            if !(steepest > least_gradient && slope <= -least_change) {
                break;
            }
            let distance = self.rate * if has_moved == 0.0 { total.recip().min(1.0) } else { 1.0 };
            let mut probe_at = |distance: f64| {
                assign(model, &(&x + &direction * distance));
                probe(model, distance, &direction)
            };
            let start = Probe { distance: 0.0, slope, ..here };
            here = match self.searches {
                true => strong_wolfe(&start, distance, least_change / longest, probe_at)?,
                false if iteration < self.iterations => probe_at(distance)?,
                false => Probe { distance, ..start.clone() },
            };
            *self.last_move = direction * here.distance;
            x += &*self.last_move;
            assign(model, &x);
            if longest * here.distance <= least_change || (here.loss - start.loss).abs() < least_change {
                break;
            }
        }
        Tensor::evaluate(&[tensors_of(model), tensors_of(self)].concat(), "Lbfgs").map(|()| first_loss)
    }

    /// Arranges the history as `x` is, which holds all of the model's parameters.
    fn follow(&mut self, model: &mut (impl Module + ?Sized), x: &Tensor) {
        let old = std::mem::take(&mut self.places);
        let matches = old.locate(model, Path::trains, |place, parameter| place.len() == parameter.numel());
        let old_places = Vec::from_iter(matches.iter().flatten().map(|it| &old.entries()[it.entry].value));
        let mut start = 0;
        Trainable(model).visit_mut(&mut Path::default(), &mut |path, parameter| {
            let end = start + parameter.numel();
            *self.places.claim(None, path.name(), &mut parameter.lineage) = start..end;
            start = end;
        });

        let places = self.places.entries();
        let has_same_type = x.ty() == self.last_move.ty();
        let is_unmoved = old_places.iter().copied().eq(places.iter().map(|place| &place.value));
        // Before the first step, the history is blank or has been loaded with the model.
        if has_same_type && (is_unmoved || old.entries().is_empty()) {
            return;
        }
        let distinct = FxHashSet::from_iter(matches.iter().flatten().map(|found| found.entry)).len();
        let is_permutation = has_same_type && distinct == places.len() && distinct == old.entries().len();
        for history in
            [&mut self.moves, &mut self.gradient_changes, &mut self.last_move, &mut self.last_gradient]
        {
            let axis = history.rank() - 1;
            history.0 = match is_permutation {
                true => {
                    Tensor::cat(old_places.iter().map(|it| history.sliced(axis, it.start, it.len(), 1)), -1)
                }
                false => x.new_zeros([&history.shape()[..axis], x.shape()].concat()),
            };
        }
    }

    /// Remembers the last move if the loss curved upward along it, and applies the inverse Hessian that the history implies. Rows
    /// of it that are still zeros change nothing.
    fn direction(&mut self, gradient: &Tensor) -> Tensor {
        let change = gradient - &*self.last_gradient;
        let curves_up = (&change * &*self.last_move).sum(..).gt(lit(1e-10));
        for (history, new) in [(&mut *self.moves, &*self.last_move), (&mut *self.gradient_changes, &change)] {
            let later = Tensor::cat([history.sliced(0, 1, history.size(0) - 1, 1), new.unsqueeze(0)], 0);
            *history = curves_up.if_else(later, &*history);
        }
        *self.last_gradient = gradient.clone();
        let (moves, changes) = (self.moves.0.clone(), self.gradient_changes.0.clone());
        let curvatures = (&moves * &changes).sum(-1);
        let scale =
            curvatures.i(-1).eq(lit(0)).if_else(lit(1), curvatures.i(-1) / changes.i(-1).square().sum(..));
        let history = (moves, changes, curvatures.eq(lit(0)).if_else(lit(1), &curvatures));
        let (rest, shares) = scan_reverse(&-gradient, &history, |rest, (step, change, curvature)| {
            let share = (step * &rest).sum(..) / curvature;
            (rest - change * &share, share)
        });
        let (direction, ()) =
            scan(&(rest * scale), &(history, shares), |direction, ((step, change, curvature), share)| {
                let correction = share - (change * &direction).sum(..) / curvature;
                (direction + step * correction, ())
            });
        direction
    }
}
