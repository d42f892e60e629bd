//! Builds valid programs from arbitrary bytes. The property tests and the fuzz targets share it.
//!
//! Two correct evaluators may round differently, and one `floor` then turns that into any difference at all. So with
//! [`Values::Finite`], floats hold small whole numbers and every op on them is exact.

use arbitrary::Unstructured;
use markstep::DType;
use markstep::internals::*;

use super::generate_ops::{EVERY_KIND, Kind};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Values {
    /// Any numbers, from the least to the greatest, with NaN, infinities and both zeros, under any ops.
    Any,
    /// Exact arithmetic on finite numbers, whose sums may therefore be reordered.
    Finite,
}

#[derive(Clone, Default)]
pub struct Program {
    pub graph: Graph,
    pub inputs: Vec<Literal>,
    pub scalars: Vec<u64>,
}

/// Mostly tiny, so that an axis of size 0 or 1 is common.
pub const SMALL_SIZES: &[usize] = &[2, 3, 1, 4, 2, 3, 5, 2, 3, 1, 4, 6, 2, 3, 4, 0];
/// Long enough for vector loops and their remainders, and for every kernel.
pub const LARGE_SIZES: &[usize] = &[2, 17, 3, 8, 1, 35, 4, 16, 2, 5, 70, 3];
const LEAF_BOUND: i128 = 3;

pub struct Generator<'a> {
    pub bytes: Unstructured<'a>,
    /// What the next op may read. Later entries are likelier.
    pub pool: Vec<Id>,
    pub program: Program,
    /// What it chooses ops and the sizes of axes from.
    pub kinds: &'static [Kind],
    pub sizes: &'static [usize],
    /// For each node, a bound on its elements, if the values are finite.
    bounds: Vec<f64>,
    pub values: Values,
}

/// A program of up to `ops` ops, whose outputs are all unread values and some others.
pub fn program(bytes: &[u8], values: Values, ops: usize) -> Program {
    let mut generator = Generator::new(bytes, values);
    generator.grow(ops);
    generator.finish()
}

impl<'a> Generator<'a> {
    pub fn new(bytes: &'a [u8], values: Values) -> Generator<'a> {
        Generator {
            bytes: Unstructured::new(bytes),
            pool: Vec::new(),
            program: Program::default(),
            kinds: EVERY_KIND,
            sizes: SMALL_SIZES,
            bounds: Vec::new(),
            values,
        }
    }

    pub fn grow(&mut self, ops: usize) {
        for _ in 0..ops {
            if self.pool.is_empty() || self.below(12) == 11 {
                let (dtype, rank) = (self.dtype(), self.below(4));
                let ty = Type { dtype, shape: self.sizes(rank) };
                self.leaf(ty);
            }
            let x = self.recent();
            if self.bytes.is_empty() {
                break;
            }
            x.and_then(|x| self.op_on(x));
        }
    }

    pub fn finish(mut self) -> Program {
        let mut is_read = vec![false; self.program.graph.len()];
        self.program
            .graph
            .iter()
            .flat_map(|(_, node)| &node.operands)
            .for_each(|id| is_read[id.index()] = true);
        let outputs = (0..is_read.len()).filter(|&index| !is_read[index] || self.below(8) == 7).map(Id::new);
        let mut outputs: Vec<Id> = outputs.collect();
        outputs.retain(|&id| !self.program.graph[id].op.is_tuple());
        self.program.graph.outputs = outputs;
        self.program
    }

    pub fn below(&mut self, count: usize) -> usize {
        self.bytes.choose_index(count).unwrap_or(0)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn dtype(&mut self) -> DType {
        if self.below(4) < 3 { DType::F32 } else { self.pick(&DTYPES) }
    }

    pub fn sizes(&mut self, rank: usize) -> Shape {
        (0..rank).map(|_| self.pick(self.sizes)).collect()
    }

    pub fn ty(&self, id: Id) -> Type {
        self.program.graph[id].ty.clone()
    }

    fn recent(&mut self) -> Option<Id> {
        let depth = self.pick(&[1, 1, 1, 2, 4, 16, 64]).min(self.pool.len());
        let index = self.pool.len().checked_sub(1 + self.below(depth))?;
        Some(self.pool[index])
    }

    fn element(&mut self, dtype: DType, is_finite: bool) -> u64 {
        // A cheap hash of one byte and a count, so that large inputs do not use up the bytes.
        let seed = self.below(256) as u64 + 256 * self.program.graph.len() as u64;
        self.scrambled(dtype, seed, is_finite)
    }

    fn scrambled(&self, dtype: DType, seed: u64, is_finite: bool) -> u64 {
        let hash = xxhash_rust::xxh3::xxh3_64(&seed.to_le_bytes());
        let specials = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0];
        let fraction = (hash >> 8) as i32 as f64 / 3e8;
        encode(
            dtype,
            match (hash % 32, self.values) {
                (index @ 0..4, Values::Any) if dtype.is_float() && !is_finite => {
                    Number::Float(specials[index as usize])
                }
                (4..9, Values::Any) if dtype.is_float() && !is_finite => {
                    Number::Float(extreme(dtype, (hash >> 40) as usize, fraction))
                }
                (4..22, Values::Any) if dtype.is_float() => Number::Float(fraction),
                (4..6, _) if dtype.is_integer() => Number::Int((hash.rotate_left(17) as i64).into()),
                _ => Number::Int(i128::from(hash >> 8) % (2 * LEAF_BOUND + 1) - LEAF_BOUND),
            },
        )
    }

    pub fn input(&mut self, ty: Type, is_finite: bool) -> Option<Id> {
        let seed = (self.below(256) + 256 * self.program.graph.len()) as u64 * 1_000;
        let id = self.push(Op::Input(self.program.inputs.len(), ty.clone()), &[])?;
        let bits = (seed..).map(|seed| self.scrambled(ty.dtype, seed, is_finite));
        let literal = Literal::from_bits(ty.clone(), bits).unwrap();
        self.program.inputs.push(literal);
        Some(id)
    }

    pub fn constant(&mut self, value: f64, ty: Type) -> Option<Id> {
        self.push(Op::constant(Number::Float(value), ty), &[])
    }

    pub fn leaf(&mut self, ty: Type) -> Option<Id> {
        match self.below(8) {
            5 => {
                // Unlike an input, it is the same in each copy of a block.
                let seed = self.below(256) as u64;
                let bits = self.scrambled(ty.dtype, seed, false);
                self.push(Op::Constant(bits, ty), &[])
            }
            6 => {
                let neutral = self.pick(&[1.0, 0.0, -0.0]);
                self.constant(neutral, ty)
            }
            7 => {
                let bits = self.element(ty.dtype, false);
                let id = self.push(Op::Scalar(self.program.scalars.len(), ty), &[])?;
                self.program.scalars.push(bits);
                Some(id)
            }
            _ => self.input(ty, false),
        }
    }

    /// A value of type `ty`: one that exists, a part of one, a broadcast, or a new leaf.
    pub fn like(&mut self, ty: &Type) -> Option<Id> {
        let existing: Vec<Id> =
            self.pool.iter().copied().filter(|&id| self.program.graph[id].ty == *ty).collect();
        match self.below(5) {
            0 | 1 if !existing.is_empty() => Some(self.pick(&existing)),
            4 => self.recent().and_then(|whole| self.part(whole, ty)).or_else(|| self.leaf(ty.clone())),
            2 => {
                let axes = self.subset(ty.rank());
                let small = self.leaf(Type { dtype: ty.dtype, shape: axes.sizes(&ty.shape) })?;
                self.push(Op::Broadcast { axes, shape: ty.shape.clone() }, &[small])
            }
            _ => self.leaf(ty.clone()),
        }
    }

    /// Elements of `whole` that fill `ty`, if it has enough of that dtype.
    pub fn part(&mut self, mut whole: Id, ty: &Type) -> Option<Id> {
        let (mut from, mut to) = (self.ty(whole), ty.shape.clone());
        if from.dtype != ty.dtype || from.elements() < ty.elements() {
            return None;
        }
        if from.rank() != ty.rank() || from.shape.iter().zip(&to).any(|(from, to)| from < to) {
            (from.shape, to) =
                ([from.elements()].into_iter().collect(), [ty.elements()].into_iter().collect());
            whole = self.push(Op::Reshape(from.shape.clone()), &[whole])?;
        }
        for (axis, (&size, &len)) in from.shape.iter().zip(&to).enumerate().filter(|(_, (a, b))| a != b) {
            let start = self.below(size - len + 1);
            whole = self.push(Op::Slice { axis, start, len, stride: 1 }, &[whole])?;
        }
        if to == ty.shape { Some(whole) } else { self.push(Op::Reshape(ty.shape.clone()), &[whole]) }
    }

    pub fn subset(&mut self, rank: usize) -> Axes {
        let mask = self.below(1 << rank);
        (0..rank).filter(|axis| mask >> axis & 1 == 1).collect()
    }

    pub fn permutation(&mut self, rank: usize) -> Axes {
        let mut left: Vec<usize> = (0..rank).collect();
        (0..rank).map(|_| left.remove(self.below(left.len()))).collect()
    }

    /// Adds a node, unless it is ill typed, too large or not exact enough.
    pub fn push(&mut self, op: Op, operands: &[Id]) -> Option<Id> {
        let graph = &self.program.graph;
        let types: Vec<&Type> = operands.iter().map(|&id| &graph[id].ty).collect();
        let max_elements = if self.sizes == SMALL_SIZES { 400 } else { 3_000 };
        let ty = infer(&op, &types).ok().filter(|ty| {
            ty.rank() <= 5 && ty.shape.iter().map(|&size| size.max(1)).product::<usize>() <= max_elements
        })?;
        if self.values == Values::Finite {
            let bounds: Vec<f64> = operands.iter().map(|id| self.bounds[id.index()]).collect();
            let bound = bound_of(&op, &bounds, &types, &ty);
            self.bounds
                .push(bound.filter(|&bound| !ty.dtype.is_float() || bound <= whole_numbers_in(ty.dtype))?);
        }
        let id = self.program.graph.push(op, operands);
        self.pool.push(id);
        Some(id)
    }

    /// Adds a loop or a branch that only chooses among the elements of its float operands, and some of its results.
    pub fn push_tuple(&mut self, op: Op, operands: &[Id]) -> Id {
        let floats = operands.iter().filter(|&&id| self.ty(id).dtype.is_float());
        let bound = floats.filter_map(|id| self.bounds.get(id.index()).copied()).fold(1.0, f64::max);
        let (tuple, count) = (self.program.graph.push(op.clone(), operands), op.results().count());
        let read = 1 + self.below((1 << count.min(8)) - 1);
        for (_, result) in op.results().enumerate().filter(|(number, _)| read >> (number % 8) & 1 == 1) {
            let id = self.program.graph.push(result, &[tuple]);
            self.bounds.resize(id.index(), bound);
            self.bounds.push(if self.ty(id).dtype.is_float() { bound } else { f64::INFINITY });
            self.pool.push(id);
        }
        self.pool[self.pool.len() - 1]
    }
}

/// A number near an end of the range of `dtype`, or one whose products and quotients leave it.
fn extreme(dtype: DType, choice: usize, fraction: f64) -> f64 {
    let largest = largest(dtype);
    match choice % 8 {
        0 => largest.copysign(fraction),
        power => fraction * largest.powf([0.8, 0.55, 0.27, 0.13, -0.27, -0.6, -0.8][power - 1]),
    }
}

pub fn largest(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => markstep::f16::MAX.to_f64(),
        DType::BF16 => markstep::bf16::MAX.to_f64(),
        DType::F32 => f32::MAX.into(),
        _ => f64::MAX,
    }
}

fn whole_numbers_in(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 256.0,
        DType::F16 => 2048.0,
        _ => 1e6,
    }
}

fn bound_of(op: &Op, bounds: &[f64], types: &[&Type], ty: &Type) -> Option<f64> {
    if !ty.dtype.is_float() {
        // Integers wrap, which is exact, but they may be too large to become floats.
        return Some(if ty.dtype == DType::Bool { 1.0 } else { f64::INFINITY });
    }
    let floats = bounds.iter().zip(types).filter(|(_, ty)| ty.dtype.is_float());
    let (largest, terms) =
        (floats.fold(1.0, |largest, (&bound, _)| bound.max(largest)), |ty: &Type| ty.elements() as f64);
    Some(match op {
        &Op::Constant(bits, _) => {
            let value = Literal::from_bits(Type::scalar(ty.dtype), [bits]).ok()?.number(0).as_f64();
            (value.fract() == 0.0).then(|| value.abs().max(LEAF_BOUND as f64))?
        }
        Op::Input(..) | Op::Scalar(..) => LEAF_BOUND as f64,
        Op::Convert(_) => bounds[0],
        Op::Unary(Unary::Neg | Unary::Abs | Unary::Sign | Unary::Floor | Unary::Ceil | Unary::Round) => {
            largest
        }
        Op::Unary(_) | Op::Binary(Binary::Div | Binary::Pow | Binary::Atan2 | Binary::Rem) => return None,
        Op::Binary(Binary::Add | Binary::Sub) => bounds[0] + bounds[1],
        Op::Binary(Binary::Mul) => bounds[0] * bounds[1],
        Op::Reduce(Reduction::Sum, _) => largest * (terms(types[0]) / terms(ty).max(1.0)).max(1.0),
        // The identity of an empty maximum is infinite.
        Op::Reduce(..) if types[0].elements() == 0 => return None,
        Op::Cumsum(axis) => largest * (1 + ty.shape[*axis]) as f64,
        Op::ScatterAdd(_) => largest * (1.0 + terms(types[1])),
        Op::Dot(dot) => {
            bounds[0]
                * bounds[1]
                * dot.contract[0].sizes(&types[0].shape).iter().product::<usize>().max(1) as f64
        }
        Op::Conv(_) => bounds[0] * bounds[1] * (1.0 + terms(types[1])),
        _ => largest,
    })
}
