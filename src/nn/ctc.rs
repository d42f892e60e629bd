//! Connectionist temporal classification (Graves and others, 2006).

use super::Reduction;
use crate::func::scan;
use crate::ir::Requirement;
use crate::tensor::{Tensor, lit, require, without_autocast};
use crate::trace;
use crate::types::Type;

/// Stands for the logarithm of 0, whose differences would make the gradient NaN.
const IMPOSSIBLE: f64 = -1e30;

/// The loss of labels that are not aligned with the frames: PyTorch's `CTCLoss`.
///
/// ```
/// use markstep::{nn::CtcLoss, prelude::*};
///
/// // Two frames that each give the blank or the label 1. Three of the four paths spell "1".
/// let log_probs = Tensor::zeros([2, 1, 2]).log_softmax(-1);
/// let loss = CtcLoss::default().loss(&log_probs, &Tensor::new([[1]]), &Tensor::new([2]), &Tensor::new([1]));
/// assert!((loss.item::<f32>()? + 0.75f32.ln()).abs() < 1e-6);
/// # Ok::<(), markstep::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct CtcLoss {
    blank: usize,
    reduction: Reduction,
    zero_infinity: bool,
}

impl CtcLoss {
    /// The class that spells nothing; 0 by default.
    pub fn blank(self, blank: usize) -> CtcLoss {
        CtcLoss { blank, ..self }
    }

    /// How to combine the rows' losses. For their mean, which is the default, each is first divided by its number of labels.
    pub fn reduction(self, reduction: Reduction) -> CtcLoss {
        CtcLoss { reduction, ..self }
    }

    /// Gives a row with too few frames for its labels a loss of 0, not of infinity.
    pub fn zero_infinity(self, zero_infinity: bool) -> CtcLoss {
        CtcLoss { zero_infinity, ..self }
    }

    /// `log_probs` is `[frames, batch, classes]`, and `targets` is `[batch, labels]`, padded with anything. The lengths are `[batch]`.
    #[track_caller]
    pub fn loss(
        &self,
        log_probs: &Tensor,
        targets: &Tensor,
        input_lengths: &Tensor,
        target_lengths: &Tensor,
    ) -> Tensor {
        log_probs.require_float("CtcLoss");
        let fits = log_probs.rank() == 3
            && targets.rank() == 2
            && targets.size(0) == log_probs.size(1)
            && [input_lengths, target_lengths].iter().all(|lengths| lengths.shape() == [targets.size(0)]);
        require!(
            fits,
            [log_probs, targets, input_lengths, target_lengths],
            "CtcLoss: needs [frames, batch, classes], [batch, labels], and two of [batch]"
        );
        let [frames, _, classes] = log_probs.dims();
        require!(self.blank < classes, [log_probs], "CtcLoss: the blank {} must be a class", self.blank);
        let input_lengths = lengths_up_to(input_lengths, "an input length", frames);
        let target_lengths = lengths_up_to(target_lengths, "a target length", targets.size(1));
        let is_label = Tensor::arange(targets.size(1)).lt(target_lengths.unsqueeze(1));
        let labels =
            is_label.if_else(targets.as_indices("CtcLoss"), self.blank).indices_below("CtcLoss", classes);

        let _site = trace::attribute_to_caller();
        let _own_dtypes = without_autocast();
        let totals = path_totals(&log_probs.widened(), &self.between_blanks(&labels), &input_lengths);
        // A path ends on the last label, or on the blank after it.
        let distance = (&target_lengths * lit(2)).unsqueeze(1) - Tensor::arange(totals.size(1));
        let losses = -distance.is_below(2).if_else(totals, lit(IMPOSSIBLE)).logsumexp(1);
        let of_no_path = if self.zero_infinity { 0.0 } else { f64::INFINITY };
        let losses = losses.gt(lit(-IMPOSSIBLE / 2.0)).if_else(lit(of_no_path), losses);
        match self.reduction {
            Reduction::Mean => (losses / target_lengths.maximum(lit(1))).mean(..),
            other => other.apply(losses),
        }
    }

    /// The class of each state of a path: the labels, with a blank before each and after the last.
    fn between_blanks(&self, labels: &Tensor) -> Tensor {
        let blank = self.blank as f64;
        Tensor::stack([&labels.filled(blank), labels], 2).flatten(1, 2).padded_with(1, [0, 1, 0], blank)
    }
}

#[track_caller]
fn lengths_up_to(lengths: &Tensor, noun: &'static str, most: usize) -> Tensor {
    lengths.as_indices("CtcLoss").checked("CtcLoss", Requirement::UpTo { noun, most })
}

/// For each row and state, the logarithm of the probability of all the paths that are in it after the row's last frame.
fn path_totals(log_probs: &Tensor, states: &Tensor, input_lengths: &Tensor) -> Tensor {
    let [batch, count] = states.dims();
    let shifted =
        |x: &Tensor, by: usize, fill: f64| x.padded_with(1, [by, 0, 0], fill).sliced(1, 0, count, 1);
    // A path may leave out the blank between two labels that differ.
    let may_skip = states.ne(shifted(states, 2, -1.0));
    let emissions = log_probs.movedim(0, 2).gathered(1, 1, states).movedim(2, 0).clamp_min(lit(IMPOSSIBLE));
    let is_within = Tensor::iota(0, &[log_probs.size(0), batch, 1]).lt(input_lengths.unsqueeze(1));
    let start = Tensor::constant(0.0, Type::new(log_probs.dtype(), &[batch, 1])).padded_with(
        1,
        [0, count - 1, 0],
        IMPOSSIBLE,
    );
    let (totals, ()) = scan(&start, &(emissions, is_within), |totals, (emission, is_within)| {
        let skipping = may_skip.if_else(shifted(&totals, 2, IMPOSSIBLE), lit(IMPOSSIBLE));
        let arriving = Tensor::stack([&totals, &shifted(&totals, 1, IMPOSSIBLE), &skipping], 0).logsumexp(0);
        (is_within.if_else(arriving + emission, totals), ())
    });
    totals
}
