//! Cross-entropy from logits, over many classes or two.

use super::loss::{Reduction, require_same_shape};
use crate::ir::Requirement;
use crate::tensor::{Tensor, lit, one_op, require};
use crate::types::Axes;

/// The mean cross-entropy, with the defaults of [`CrossEntropy`].
#[track_caller]
pub fn cross_entropy(logits: &Tensor, target: &Tensor) -> Tensor {
    CrossEntropy::default().loss(logits, target)
}

/// Cross-entropy from logits, with PyTorch's options.
#[derive(Clone, Debug)]
pub struct CrossEntropy {
    weight: Option<Tensor>,
    ignore_index: i64,
    label_smoothing: f64,
    reduction: Reduction,
}

impl Default for CrossEntropy {
    fn default() -> CrossEntropy {
        CrossEntropy { weight: None, ignore_index: -100, label_smoothing: 0.0, reduction: Reduction::Mean }
    }
}

impl CrossEntropy {
    /// A weight for each class.
    pub fn weight(self, weight: &Tensor) -> CrossEntropy {
        CrossEntropy { weight: Some(weight.clone()), ..self }
    }

    /// The label of the elements to leave out; -100 by default.
    pub fn ignore_index(self, ignore_index: i64) -> CrossEntropy {
        CrossEntropy { ignore_index, ..self }
    }

    /// The share of each target that is spread evenly over the classes.
    pub fn label_smoothing(self, label_smoothing: f64) -> CrossEntropy {
        CrossEntropy { label_smoothing, ..self }
    }

    /// The mean by default. With labels, it divides by the weight of those not ignored.
    pub fn reduction(self, reduction: Reduction) -> CrossEntropy {
        CrossEntropy { reduction, ..self }
    }

    /// `logits` are `[classes]` or `[batch, classes, ..]`. `target` holds integer labels, in that shape without
    /// the classes, or probabilities in the same shape. The loss is at least `f32`. A label out of range is an
    /// [`Error::Data`](crate::Error::Data).
    #[track_caller]
    pub fn loss(&self, logits: &Tensor, target: &Tensor) -> Tensor {
        // The smoothing is a run-time scalar, so that it may follow a schedule.
        if self.label_smoothing != 0.0 || target.dtype().is_float() {
            return self.loss_with(logits, target, self.weight.as_ref());
        }
        one_op!((self.reduction, self.ignore_index), [logits, target], [weight = self.weight.as_ref()], {
            self.loss_with(logits, target, weight)
        })
    }

    #[track_caller]
    fn loss_with(&self, logits: &Tensor, target: &Tensor, weight: Option<&Tensor>) -> Tensor {
        let (op, smoothing) = ("cross_entropy", self.label_smoothing);
        logits.require_float(op);
        require!(logits.rank() > 0, [logits], "{op}: the logits need an axis of classes");
        assert!(
            (0.0..=1.0).contains(&smoothing),
            "{op}: label smoothing must be from 0 to 1, got {smoothing}"
        );
        let axis = usize::from(logits.rank() > 1);
        let (scores, classes) = (logits.widened().movedim(axis, -1), logits.shape()[axis]);
        require!(classes > 0 || target.numel() == 0, [logits], "{op}: the logits have no classes");
        let weight = weight.map(|weight| weight.cast(scores.dtype()));
        if let Some(weight) = &weight {
            require!(weight.shape() == [classes], [logits, weight], "{op}: needs a weight for each class");
        }
        let weighted = |x: &Tensor| weight.as_ref().map_or_else(|| x.clone(), |weight| x * weight);
        if target.dtype().is_float() {
            require_same_shape(op, logits, target);
            let smoothed =
                target.widened().movedim(axis, -1) * (1.0 - smoothing) + smoothing / classes as f64;
            return self.reduction.apply(-(weighted(&scores.log_softmax(-1)) * smoothed).sum(-1));
        }
        let fits = target.shape() == &scores.shape()[..scores.rank() - 1];
        require!(fits, [logits, target], "{op}: the labels must have the logits' shape without axis {axis}");
        let labels =
            target.as_indices(op).checked(op, Requirement::Label { classes, ignored: self.ignore_index });
        let is_counted = labels.ne(self.ignore_index);
        let shares = match &weight {
            Some(weight) => is_counted.if_else(weight.gathered(0, 0, &labels), lit(0)),
            None => is_counted.cast(scores.dtype()),
        };
        // The gradient of the smoothed part would multiply the probabilities of an ignored row, which may be NaN.
        let scores = if smoothing == 0.0 { scores } else { is_counted.unsqueeze(-1).if_else(scores, lit(0)) };
        let log_probabilities = scores.log_softmax(-1);
        let operands = [&scores, &log_probabilities, &labels, &is_counted, &shares];
        let loss = negative_log_likelihood(self.reduction, operands);
        if smoothing == 0.0 {
            return loss;
        }
        let uniform = reduced(self.reduction, &weighted(&log_probabilities).sum(-1), &is_counted, &shares);
        loss * (1.0 - smoothing) - uniform * (smoothing / classes as f64)
    }
}

#[track_caller]
fn negative_log_likelihood(reduction: Reduction, operands: [&Tensor; 5]) -> Tensor {
    Tensor::composite("negative_log_likelihood", reduction, operands, |reduction, operands| {
        let [scores, log_probabilities, labels, is_counted, shares] = operands;
        let (last, all) = (labels.rank(), log_probabilities.clone());
        let (classes, shape) = (Axes::from([last]), all.shape());
        let is_label = labels.spread(classes, shape).eq(Tensor::iota(last, shape));
        let is_read = is_counted.spread(classes, shape);
        // This closed form needs no scatter and no second sum.
        let picked = (-all.gathered(last, last, labels)).with_grad([scores], move |grad, _| {
            [is_read.if_else((all.exp() - &is_label) * grad.spread(classes, all.shape()), lit(0))]
        });
        reduced(reduction, &(picked * shares), is_counted, shares)
    })
}

#[track_caller]
fn reduced(reduction: Reduction, losses: &Tensor, is_counted: &Tensor, shares: &Tensor) -> Tensor {
    let losses = is_counted.if_else(losses, lit(0));
    if reduction == Reduction::Mean { losses.sum(..) / shares.sum(..) } else { reduction.apply(losses) }
}

/// Binary cross-entropy from logits, with PyTorch's options.
#[derive(Clone, Debug, Default)]
pub struct BceWithLogits {
    weight: Option<Tensor>,
    pos_weight: Option<Tensor>,
    reduction: Reduction,
}

impl BceWithLogits {
    /// A weight for each element, which broadcasts.
    pub fn weight(self, weight: &Tensor) -> BceWithLogits {
        BceWithLogits { weight: Some(weight.clone()), ..self }
    }

    /// A weight for the positive part of each target, which broadcasts.
    pub fn pos_weight(self, pos_weight: &Tensor) -> BceWithLogits {
        BceWithLogits { pos_weight: Some(pos_weight.clone()), ..self }
    }

    /// The mean by default.
    pub fn reduction(self, reduction: Reduction) -> BceWithLogits {
        BceWithLogits { reduction, ..self }
    }

    /// `target` holds probabilities, in the shape of `logits`. The loss is at least `f32`.
    #[track_caller]
    pub fn loss(&self, logits: &Tensor, target: &Tensor) -> Tensor {
        require_same_shape("BceWithLogits", logits, target);
        for weight in self.weight.iter().chain(&self.pos_weight) {
            let fits = weight.broadcasts_to(logits.shape());
            require!(fits, [logits, weight], "BceWithLogits: a weight must broadcast to the logits");
        }
        let x = logits.widened();
        let target = target.cast(x.dtype());
        let mut positive = &target * x.log_sigmoid();
        if let Some(pos_weight) = &self.pos_weight {
            positive *= pos_weight;
        }
        let mut losses = (target - lit(1)) * (-x).log_sigmoid() - positive;
        if let Some(weight) = &self.weight {
            losses *= weight;
        }
        self.reduction.apply(losses)
    }
}
