//! What the user is told of a NaN or an infinity.

use std::fmt::Write;

use super::blame::{Blame, Value};
use super::suspicion::Suspicion;
use crate::ir::{Op, Origin};
use crate::types::{Literal, position_at};

/// An op with more has only these described.
const SHOWN_OPERANDS: usize = 4;

pub const NOT_REPRODUCED: &str = "a result has a NaN or an infinity, but the step's ops make none when they run one by one. \
     Some value is at the edge of its range, where a fused or reordered op rounds it differently. MARKSTEP_REWRITE=exact reorders none";

#[derive(Clone, Copy)]
pub struct Iteration {
    pub index: usize,
    /// That of the loop.
    pub origin: Option<Origin>,
}

/// The first element that one run of an op is to blame for.
#[derive(Default)]
pub struct Fault {
    pub op: String,
    /// The op computes nothing, but is an input or a constant.
    pub is_given: bool,
    pub value: f64,
    pub position: Vec<usize>,
    /// The range of each, and where it was made.
    pub operands: Vec<(String, Option<Origin>)>,
    pub composite: Option<String>,
    pub origin: Option<Origin>,
    pub iterations: Vec<Iteration>,
    /// The number of an input.
    pub nearest_label: Option<usize>,
    /// The number of the fault that gave the infinity of which the op has made this.
    pub given_infinity: Option<usize>,
}

impl Fault {
    /// With all that the op and its arrays say.
    pub fn at(op: &Op, operands: &[Value], result: &Literal, offset: usize) -> Fault {
        Fault {
            op: match op {
                Op::Call(function) => function.label().into(),
                Op::Input(..) => format!("the {} that was made", result.ty()),
                Op::Scalar(..) | Op::Constant(..) => "a number".into(),
                _ => op.name().into(),
            },
            is_given: operands.is_empty(),
            value: result.number(offset).as_f64(),
            position: position_at(&result.ty().shape, offset),
            operands: operands
                .iter()
                .take(SHOWN_OPERANDS)
                .map(|operand| (range(&operand.data), operand.origin))
                .collect(),
            ..Fault::default()
        }
    }

    /// Such as `log at src/main.rs:7:9`.
    fn subject(&self) -> String {
        let composite = self
            .composite
            .as_ref()
            .filter(|&name| *name != self.op)
            .map(|name| format!(" in {name}"))
            .unwrap_or_default();
        let origin = self.origin.map(|origin| format!(" {origin}")).unwrap_or_default();
        format!("{}{composite}{origin}", self.op)
    }
}

/// Such as `f32[2, 3] from -1.5 to 7, with 2 of -inf`.
fn range(array: &Literal) -> String {
    let mut least = f64::INFINITY;
    let mut greatest = f64::NEG_INFINITY;
    let mut others = [("NaN", 0), ("inf", 0), ("-inf", 0)];
    for number in array.numbers().map(|number| number.as_f64()) {
        if number.is_finite() {
            least = least.min(number);
            greatest = greatest.max(number);
        } else {
            others[if number.is_nan() { 0 } else { 1 + usize::from(number < 0.0) }].1 += 1;
        }
    }
    let mut text = array.ty().to_string();
    if least <= greatest {
        _ = write!(text, " from {} to {}", brief(least), brief(greatest));
    }
    for (name, count) in others.into_iter().filter(|&(_, count)| count > 0) {
        _ = write!(text, ", with {count} of {name}");
    }
    text
}

/// To four digits.
fn brief(number: f64) -> String {
    let rounded: f64 = format!("{number:.3e}").parse().unwrap_or(number);
    if rounded == 0.0 || (1e-3..1e6).contains(&rounded.abs()) {
        rounded.to_string()
    } else {
        format!("{number:.3e}")
    }
}

/// `reached` are the numbers of the outputs that have an element with this blame.
pub fn of(faults: &[Fault], blame: Blame, step: &Suspicion, reached: &[usize]) -> String {
    let fault = &faults[blame.number()];
    let mut text =
        format!("{} {} {}", fault.subject(), if fault.is_given { "holds" } else { "made" }, fault.value);
    if !fault.position.is_empty() {
        _ = write!(text, " at {:?}", fault.position);
    }
    let mut lines = vec![text];
    let line_of = |origin: Origin| (origin.site.file(), origin.site.line(), origin.is_backward);
    for (side, (range, origin)) in fault.operands.iter().enumerate() {
        let elsewhere = origin.filter(|&origin| Some(line_of(origin)) != fault.origin.map(line_of));
        let place = elsewhere.map(|origin| format!(", made {origin}")).unwrap_or_default();
        lines.push(format!("{} {range}{place}", if side == 0 { "of" } else { "and" }));
    }
    if let Some(source) = fault.given_infinity.map(|number| &faults[number]) {
        lines.push(format!("the {} is from {}", source.value, source.subject()));
    }
    if let Some(Origin { repeat: repeat @ 1.., .. }) = fault.origin {
        lines.push(format!("in repeat {repeat} of that line's op within the step, counted from 0"));
    }
    for Iteration { index, origin } in fault.iterations.iter().rev() {
        let site = origin.map(|origin| format!(" at {}", origin.site)).unwrap_or_default();
        lines.push(format!("in iteration {index} of the loop{site}"));
    }
    if let Some(label) = fault.nearest_label.and_then(|input| step.input_labels[input].as_ref()) {
        lines.push(if fault.is_given {
            format!("it is {label}")
        } else {
            format!("the nearest parameter before it is {label}")
        });
    }
    let mut labels = reached.iter().filter_map(|&output| step.output_labels[output].as_ref());
    let first = labels.next().cloned().unwrap_or_else(|| {
        let result = &step.graph[step.graph.outputs[reached[0]]];
        format!(
            "the {} made{}",
            result.ty,
            result.origin.map(|origin| format!(" {origin}")).unwrap_or_default()
        )
    });
    lines.push(match reached.len() - 1 {
        0 => format!("it reaches {first}"),
        others => format!("it reaches {first}, and {others} more of the step's results"),
    });
    lines.join("\n  ")
}
