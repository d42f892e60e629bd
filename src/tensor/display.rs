//! Printing, in the manner of NumPy.

use std::fmt::{self, Debug, Display, Formatter};

use super::Tensor;
use crate::trace;
use crate::types::{DType, Number};

/// A tensor with more elements than this shows only the ends of each axis.
const MAX_ELEMENTS: usize = 1_000;
const EDGE: usize = 3;

/// Shows the type and evaluates nothing.
impl Debug for Tensor {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({})", self.ty())
    }
}

/// Reads the tensor and shows its values, to 4 decimals unless the format asks otherwise.
impl Display for Tensor {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.numel() == 0 {
            return write!(f, "[] ({})", self.ty());
        }
        if trace::is_tracing() {
            trace::refuse_in_a_body(&format!(
                "printing the tensor made at {} with `{{}}`",
                self.handle().site()
            ));
        }
        let literal = match self.read("printing") {
            Ok(literal) => literal,
            Err(error) => return write!(f, "<{}: {error}>", self.ty()),
        };
        let shown = Vec::from_iter(
            Layout::of(self.shape()).offsets().into_iter().map(|offset| literal.number(offset)),
        );
        Values { shape: self.shape(), dtype: self.dtype(), shown: &shown }.fmt(f)
    }
}

/// An array, of which only the elements that are shown are known.
pub(super) struct Values<'a> {
    pub shape: &'a [usize],
    pub dtype: DType,
    pub shown: &'a [Number],
}

impl Display for Values<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let cells = cells(self.shown, self.dtype, f.precision().unwrap_or(4));
        let width = cells.iter().map(String::len).max().unwrap_or(0);
        Layout::of(self.shape).write(f, 0, &mut cells.iter().map(|cell| format!("{cell:>width$}")))
    }
}

/// The elements that are shown, so that no others need leave the device.
pub(super) fn shown_part(x: &Tensor) -> Tensor {
    let layout = Layout::of(x.shape());
    let mut part = x.clone();
    for axis in (0..x.rank()).filter(|&axis| layout.has_gap(axis)) {
        let ends = [0, x.shape()[axis] - EDGE].map(|start| part.sliced(axis, start, EDGE, 1));
        part = Tensor::cat(ends, axis);
    }
    part
}

pub(super) fn shown_count(shape: &[usize]) -> usize {
    let layout = Layout::of(shape);
    (0..shape.len()).map(|axis| if layout.has_gap(axis) { 2 * EDGE } else { shape[axis] }).product()
}

fn cells(numbers: &[Number], dtype: DType, decimals: usize) -> Vec<String> {
    let magnitudes = numbers.iter().map(|number| number.as_f64().abs());
    let scientific = magnitudes.filter(|x| x.is_normal()).any(|x| !(1e-4..1e8).contains(&x));
    let cell = |number: &Number| match *number {
        Number::Int(value) if dtype == DType::Bool => (value != 0).to_string(),
        Number::Int(value) => value.to_string(),
        Number::Float(value) if scientific => format!("{value:.decimals$e}"),
        Number::Float(value) => format!("{value:.decimals$}"),
    };
    numbers.iter().map(cell).collect()
}

struct Layout<'a> {
    shape: &'a [usize],
    abridged: bool,
}

impl Layout<'_> {
    fn of(shape: &[usize]) -> Layout<'_> {
        Layout { shape, abridged: shape.iter().product::<usize>() > MAX_ELEMENTS }
    }

    fn has_gap(&self, axis: usize) -> bool {
        self.abridged && self.shape[axis] > 2 * EDGE
    }

    /// The positions shown along an axis, with `None` for the gap.
    fn positions(&self, axis: usize) -> Vec<Option<usize>> {
        let size = self.shape[axis];
        if self.has_gap(axis) {
            (0..EDGE).map(Some).chain([None]).chain((size - EDGE..size).map(Some)).collect()
        } else {
            (0..size).map(Some).collect()
        }
    }

    fn offsets(&self) -> Vec<usize> {
        (0..self.shape.len()).fold(vec![0], |offsets, axis| {
            let positions = self.positions(axis);
            let extend = |offset: usize| {
                positions.iter().flatten().map(move |position| offset * self.shape[axis] + position)
            };
            offsets.into_iter().flat_map(extend).collect()
        })
    }

    fn write(
        &self,
        f: &mut Formatter<'_>,
        axis: usize,
        cells: &mut impl Iterator<Item = String>,
    ) -> fmt::Result {
        let Some(inner_axes) = self.shape.len().checked_sub(axis + 1) else {
            return f.write_str(&cells.next().unwrap_or_default());
        };
        let indent = if inner_axes == 0 { 1 } else { axis + 1 };
        f.write_str("[")?;
        for (index, position) in self.positions(axis).into_iter().enumerate() {
            if index > 0 {
                write!(f, ",{}{}", "\n".repeat(inner_axes), " ".repeat(indent))?;
            }
            match position {
                Some(_) => self.write(f, axis + 1, cells)?,
                None => f.write_str("...")?,
            }
        }
        f.write_str("]")
    }
}
