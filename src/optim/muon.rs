//! Muon (Jordan and others, 2024), which steps along the nearest orthogonal matrix to its momentum.

use std::borrow::Cow;

use super::adam::AdamRule;
use super::group::Names;
use super::optimizer::Optimizer;
use super::rule::{Layout, Rule, Settings, Step, unpack};
use super::schedule::Schedule;
use crate::tensor::{Keep, Tensor, composite, lit};

/// Muon for the parameters with two axes or more, and [`AdamW`](super::AdamW) for the rest. By default it has momentum 0.95
/// with Nesterov's look ahead, and weight decay 0.1.
///
/// Each member of a [`stack`](crate::stack) is updated as if it were alone. A [`Conv`](crate::nn::Conv)'s weight, or any with
/// four axes or more, counts as a matrix with a row for each position on its first axis. Any other with three axes, such as the
/// weight of several experts, is a stack of matrices.
pub type Muon = Optimizer<MuonRule>;

/// The rule of [`Muon`].
#[derive(Clone, Debug, PartialEq)]
pub struct MuonRule {
    momentum: f64,
    nesterov: bool,
    matches_adamw: bool,
    excluded: Option<Names>,
}

const ADAMW: AdamRule<true> = AdamRule { betas: (0.9, 0.999), eps: 1e-8 };

impl Muon {
    /// Takes a learning rate or a [`Schedule`].
    pub fn new(rate: impl Into<Schedule>) -> Muon {
        let rule = MuonRule { momentum: 0.95, nesterov: true, matches_adamw: false, excluded: None };
        Optimizer::with_rule(rule, rate.into(), 0.1)
    }

    /// How slowly the average of the gradient moves.
    pub fn momentum(mut self, momentum: f64) -> Muon {
        self.policy.rule.momentum = momentum;
        self
    }

    /// Whether to look ahead along the momentum.
    pub fn nesterov(mut self, nesterov: bool) -> Muon {
        self.policy.rule.nesterov = nesterov;
        self
    }

    /// Scales each step to the usual size of AdamW's, so that one learning rate suits both. Otherwise the parameters that AdamW
    /// updates need a [`Group`](super::Group) with a lower one.
    pub fn match_rms_adamw(mut self, matches_adamw: bool) -> Muon {
        self.policy.rule.matches_adamw = matches_adamw;
        self
    }

    /// Leaves to AdamW the matrices whose names match too, as is usual for embeddings and the last layer. The next step panics
    /// if no name does.
    pub fn adamw_for(mut self, matches: impl Fn(&str) -> bool + Send + Sync + 'static) -> Muon {
        self.policy.rule.excluded = Some(Names::new(matches));
        self.has_checked_names = false;
        self
    }
}

/// Whether the parameter is not left to AdamW.
fn takes(Layout { shape, stacked_axes, is_selected, .. }: Layout) -> bool {
    shape.len() >= stacked_axes + 2 && !shape.contains(&0) && !is_selected
}

/// How many of a parameter's first axes count its matrices.
fn batch_axes(Layout { shape, stacked_axes, is_kernel, .. }: Layout) -> usize {
    let holds_matrices = shape.len() == stacked_axes + 3 && !is_kernel;
    stacked_axes + usize::from(holds_matrices)
}

/// Five steps of a Newton-Schulz iteration, which bring every singular value of each matrix near to 1.
fn orthogonalized(matrices: &Tensor) -> Tensor {
    let transposed = |x: &Tensor| x.transpose(-2, -1);
    if matrices.size(-2) > matrices.size(-1) {
        return transposed(&orthogonalized(&transposed(matrices)));
    }
    (0..5).fold(matrices / matrices.norm(Keep([-2, -1])).maximum(lit(1e-7)), |x, _| {
        let gram = x.matmul(&transposed(&x));
        &x * lit(3.4445) + (&gram * lit(-4.775) + gram.matmul(&gram) * lit(2.0315)).matmul(&x)
    })
}

impl Rule for MuonRule {
    const STATE: &[&str] = &["momentum_buffer", "exp_avg_sq"];

    fn __state_shape<'a>(&self, part: usize, parameter: Layout<'a>) -> Cow<'a, [usize]> {
        Cow::Borrowed(if part == 1 && takes(parameter) { &[0] } else { parameter.shape })
    }

    fn __selection(&self) -> Option<(&'static str, &Names)> {
        Some(("adamw_for", self.excluded.as_ref()?))
    }

    fn __form(&self) -> Option<[bool; 2]> {
        Some([self.nesterov, self.matches_adamw])
    }

    fn __coefficients(&self, settings: Settings) -> Vec<f64> {
        [ADAMW.__coefficients(settings), vec![self.momentum, 1.0 - self.momentum, settings.learning_rate]]
            .concat()
    }

    fn update(&self, step: &Step, state: &mut [Tensor]) -> Tensor {
        let &Step { parameter, gradient, coefficients, .. } = step;
        if !takes(step.layout) {
            return ADAMW.update(step, state);
        }
        let blend = |average: &Tensor| {
            composite!("muon_momentum", (), [average, gradient, coefficients], {
                let [.., kept, added] = unpack::<9>(coefficients, average.shape());
                average * kept + gradient * added
            })
        };
        state[0] = blend(&state[0]);
        let direction = if self.nesterov { blend(&state[0]) } else { state[0].clone() };
        let matches_adamw = self.matches_adamw;
        let batch_axes = batch_axes(step.layout);
        composite!("muon_step", (matches_adamw, batch_axes), [parameter, direction, coefficients], {
            let [_, _, _, _, decay, _, _, _, _, rate] = unpack(coefficients, &[]);
            let matrices = direction.flatten(batch_axes + 1, -1);
            let [height, width] = [-2, -1].map(|axis| matrices.size(axis) as f64);
            let scale =
                if matches_adamw { 0.2 * height.max(width).sqrt() } else { (height / width).max(1.0).sqrt() };
            parameter * decay - orthogonalized(&matrices).reshaped(parameter.shape()) * (rate * lit(scale))
        })
    }
}
