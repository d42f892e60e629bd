//! Which fault each element comes from, and how an op passes that on.

use std::sync::Arc;

use crate::ir::{Binary, Comparison, Dot, Graph, Id, Op, Origin, Reduction};
use crate::types::{Axes, DType, Literal, Number, Type};

/// Of two, the greater is the one to report: that of the graver kind, or else the earlier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Blame(pub i32);

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// A constant or an input. It is harmless until an op makes a NaN or a sum of it.
    GivenInfinity = 1,
    /// Composites choose one where their operands are not finite, so any fault behind that choice comes first.
    ConstantNan,
    /// An op has made it, or an input has a NaN.
    Made,
}

const NUMBER_BITS: u32 = 29;
const LAST_NUMBER: i32 = (1 << NUMBER_BITS) - 1;

impl Blame {
    pub const NONE: Blame = Blame(0);
    const LEAST_MADE: Blame = Blame((Kind::Made as i32) << NUMBER_BITS);

    pub fn new(kind: Kind, number: usize) -> Blame {
        Blame((kind as i32) << NUMBER_BITS | (LAST_NUMBER - number as i32))
    }

    /// Among the faults of a replay.
    pub fn number(self) -> usize {
        (LAST_NUMBER - (self.0 & LAST_NUMBER)) as usize
    }

    pub fn is_fault(self) -> bool {
        self.0 >> NUMBER_BITS > Kind::GivenInfinity as i32
    }
}

/// An array of a replay.
#[derive(Clone)]
pub struct Value {
    pub data: Arc<Literal>,
    /// For each element, unless none has any. A `bool` has that of what was compared.
    pub blames: Option<Arc<Literal>>,
    /// How many ops away the nearest labelled input is, and its number.
    pub nearest_label: Option<(usize, usize)>,
    pub origin: Option<Origin>,
}

pub fn blames_in(array: &Literal) -> impl Iterator<Item = Blame> {
    array.bytes().as_chunks().0.iter().map(|bytes| Blame(i32::from_le_bytes(*bytes)))
}

impl Value {
    fn each_blame(&self) -> impl Iterator<Item = Blame> {
        self.blames.iter().filter(|_| self.data.ty().dtype.is_float()).flat_map(|blames| blames_in(blames))
    }

    pub fn worst_blame(&self) -> Blame {
        self.each_blame().max().unwrap_or(Blame::NONE)
    }

    pub fn is_blamed_on(&self, blame: Blame) -> bool {
        self.each_blame().any(|own| own == blame)
    }

    /// The sum of the magnitudes of its finite floats.
    pub fn magnitude(&self) -> f64 {
        let floats = self.data.numbers().filter(|_| self.data.ty().dtype.is_float());
        floats.map(|number| number.as_f64().abs()).filter(|magnitude| magnitude.is_finite()).sum()
    }
}

/// Whether it has no NaN and no infinity.
pub fn is_finite(array: &Literal) -> bool {
    let dtype = array.ty().dtype;
    if dtype == DType::F32 {
        return array
            .bytes()
            .as_chunks()
            .0
            .iter()
            .fold(true, |all, bytes| all & f32::from_le_bytes(*bytes).is_finite());
    }
    let exponent = dtype.encode(Number::Float(f64::INFINITY));
    !dtype.is_float() || array.bits().all(|bits| bits & exponent != exponent)
}

/// Whether the op adds elements up. No mask goes through that on purpose.
pub fn is_sum(op: &Op) -> bool {
    matches!(op, Op::Reduce(Reduction::Sum, _) | Op::Dot(_) | Op::Conv(_) | Op::Cumsum(_))
}

/// A graph of the op's operands and then of their blames. For each element of the result, of type `ty`, it gives the worst blame among those
/// that the op has read for it. For a convolution and a running sum that is among more than those.
pub fn inheritance(op: &Op, operands: &[&Type], ty: &Type) -> Graph {
    let mut graph = Graph::default();
    let data = Vec::from_iter(operands.iter().map(|&ty| graph.push_input(ty.clone())));
    let blames = Vec::from_iter(operands.iter().map(|ty| graph.push_input(ty.with_dtype(DType::I32))));
    let spread = |graph: &mut Graph, x: Id, axes: Axes| {
        graph.push(Op::Broadcast { axes, shape: ty.shape.clone() }, &[x])
    };
    let worst_of = |graph: &mut Graph, parts: &[Id]| {
        parts[1..].iter().fold(parts[0], |worst, &part| graph.push(Op::Binary(Binary::Max), &[worst, part]))
    };
    let inherited = match *op {
        Op::Select => {
            let chosen = graph.push(Op::Select, &[data[0], blames[1], blames[2]]);
            let least_made = graph
                .push(Op::constant(Number::Int(Blame::LEAST_MADE.0.into()), graph[chosen].ty.clone()), &[]);
            let is_given = graph.push(Op::Compare(Comparison::Lt), &[chosen, least_made]);
            let with_condition = worst_of(&mut graph, &[chosen, blames[0]]);
            graph.push(Op::Select, &[is_given, with_condition, chosen])
        }
        _ if op.is_elementwise() => worst_of(&mut graph, &blames),
        Op::StopGradient | Op::Check(_) | Op::Barrier | Op::Shard(_) => blames[0],
        Op::Broadcast { .. } | Op::Reshape(_) | Op::Transpose(_) | Op::Reverse(_) => {
            graph.push(op.clone(), &blames)
        }
        Op::Slice { .. } | Op::Pad { .. } | Op::Concat(_) => graph.push(op.clone(), &blames),
        Op::DynamicSlice { .. } | Op::Gather(_) => graph.push(op.clone(), &[blames[0], data[1]]),
        Op::DynamicUpdate(_) => graph.push(op.clone(), &[blames[0], blames[1], data[2]]),
        Op::ScatterAdd(indexing) | Op::ScatterMax(indexing) => {
            graph.push(Op::ScatterMax(indexing), &[blames[0], data[1], blames[2]])
        }
        Op::Reduce(_, axes) => graph.push(Op::Reduce(Reduction::Max, axes), &blames),
        Op::Cumsum(axis) => {
            let lines = graph.push(Op::Reduce(Reduction::Max, [axis].into()), &blames);
            spread(&mut graph, lines, Axes::from([axis]).complement(ty.rank()))
        }
        Op::Dot(dot) => {
            let sides = [0, 1].map(|side| {
                let (rows, axes) = rows_of_dot(&mut graph, dot, side, [blames[0], blames[1]]);
                spread(&mut graph, rows, axes)
            });
            worst_of(&mut graph, &sides)
        }
        _ => {
            let mut parts = Vec::new();
            for &operand in &blames {
                let worst =
                    graph.push(Op::Reduce(Reduction::Max, Axes::all(graph[operand].ty.rank())), &[operand]);
                parts.push(spread(&mut graph, worst, Axes::default()));
            }
            worst_of(&mut graph, &parts)
        }
    };
    graph.outputs = vec![inherited];
    graph
}

/// The worst of each row of one side's blames, and the axes of the dot's result that those lie along.
fn rows_of_dot(graph: &mut Graph, dot: Dot, side: usize, blames: [Id; 2]) -> (Id, Axes) {
    let free = [0, 1].map(|side| dot.free(side, graph[blames[side]].ty.rank()));
    let kept = dot.batch[side].then(free[side]);
    let order = kept.then(dot.contract[side]);
    let ordered = graph.push(Op::Transpose(order), &[blames[side]]);
    let rows = graph.push(Op::Reduce(Reduction::Max, (kept.len()..order.len()).collect()), &[ordered]);
    let batch = dot.batch[side].len();
    let first_free = batch + side * free[0].len();
    (rows, (0..batch).chain(first_free..first_free + free[side].len()).collect())
}
