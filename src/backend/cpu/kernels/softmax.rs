//! Softmax down the columns of a matrix. Each lane has a column to itself, so nothing is ever summed across lanes.

use super::matrix::Matrix;
use super::pool::pieces;
use super::vector::{LANES, on_unit};

/// So many rows are summed apart. Added one by one to a large total, small terms that are alike would all round the same way.
const SUM_RUN: usize = 32;

on_unit! {
    /// In place. A column of nothing but `-inf` becomes zeros. Also sets each column's log-sum-exp.
    ///
    /// # Safety
    /// The matrix must have these rows and columns, and its rows must be dense and padded to whole vectors.
    pub unsafe fn softmax<V>(sizes: [usize; 2], scores: Matrix, log_sums: &mut [f32]) {
        for column in (0..sizes[1]).step_by(LANES) {
            let places = (0..sizes[0]).map(|row| scores.at(row, column).start.0);
            let (mut peak, mut total, mut factors) = (V::splat(f32::MIN), V::splat(0.0), [0f32; LANES]);
            for place in places.clone() {
                peak = V::load(place).max(peak);
            }
            for run in pieces(sizes[0], SUM_RUN) {
                let mut subtotal = V::splat(0.0);
                for row in run {
                    let place = scores.at(row, column).start.0;
                    let power = V::load(place).sub(peak).exp();
                    power.store(place);
                    subtotal = subtotal.add(power);
                }
                total = total.add(subtotal);
            }
            total.store(factors.as_mut_ptr());
            peak.store(log_sums[column..][..LANES].as_mut_ptr());
            for (log_sum, total) in log_sums[column..sizes[1]].iter_mut().zip(factors) {
                *log_sum += total.ln();
            }
            let factors = V::load(factors.map(|total| if total == 0.0 { 0.0 } else { total.recip() }).as_ptr());
            for place in places {
                V::load(place).mul(factors).store(place);
            }
        }
    }
}

on_unit! {
    /// Turns the gradient of the weights that [`softmax`] gave into that of its scores times `scale`, in place.
    ///
    /// # Safety
    /// As for [`softmax`].
    pub unsafe fn softmax_gradient<V>(sizes: [usize; 2], weights: Matrix, gradient: Matrix, scale: f32) {
        for column in (0..sizes[1]).step_by(LANES) {
            let places = |row| (weights.at(row, column).start.0, gradient.at(row, column).start.0);
            let mut mean = V::splat(0.0);
            for run in pieces(sizes[0], SUM_RUN) {
                let mut subtotal = V::splat(0.0);
                for (weight, gradient) in run.map(places) {
                    subtotal = V::load(weight).mul_add(V::load(gradient), subtotal);
                }
                mean = mean.add(subtotal);
            }
            for (weight, gradient) in (0..sizes[0]).map(places) {
                V::load(gradient).sub(mean).mul(V::load(weight)).mul(V::splat(scale)).store(gradient);
            }
        }
    }
}
