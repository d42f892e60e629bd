//! The pivot of a row, without the slices that would keep a norm from being one kernel.

use super::arrays::Arrays;
use super::call::Call;
use crate::ir::{Binary, Graph, Reduction};
use crate::target::Target;

/// The mean of all of the row, which the kernel holds anyway. It is kept between the extremes, so that of equal elements it is exact.
pub fn of_whole_row(call: &Call, target: &Target) -> Option<Graph> {
    let a = Arrays::new(call.new_graph());
    let x = a.inputs()[0];
    let shape = a.shape(x);
    let (&len, kept) = shape.split_last()?;
    if target.fusion_limits.is_none() || len > target.max_held_row {
        return None;
    }
    let [sum, least, greatest] =
        [Reduction::Sum, Reduction::Min, Reduction::Max].map(|kind| a.reduce(kind, x, kept.len()));
    let mean = a.with_number(Binary::Div, sum, len as f64);
    let pivot = a.binary(Binary::Min, a.binary(Binary::Max, mean, least), greatest);
    let pivot = a.reshape(pivot, kept);
    Some(a.finish(vec![pivot]))
}
