//! The instructions that move tiles between devices, and combine partial results. `ty` is the whole array's type.

use super::route::{Move, route};
use super::tiling::{Split, Tiling};
use super::turns::in_turn;
use crate::hlo::builder::{Builder, Value};
use crate::hlo::proto::{ReplicaGroup, int64s};
use crate::hlo::sum::combiner;
use crate::ir::Reduction;
use crate::types::{DType, Number, Type};

struct Collective {
    opcode: &'static str,
    groups: Vec<Vec<usize>>,
    axis: Option<usize>,
    combiner: Option<i64>,
}

impl Collective {
    /// `tiles` are the types of `x` and of the result.
    fn emit(self, b: &mut Builder, x: Value, tiles: [&Type; 2]) -> Value {
        in_turn(b, x, tiles, |b, x| {
            b.emit_with(self.opcode, tiles[1], &[x], |it| {
                let group = |devices: Vec<usize>| ReplicaGroup { replica_ids: int64s(devices) };
                it.replica_groups = self.groups.into_iter().map(group).collect();
                it.dimensions = int64s(self.axis);
                it.called_computation_ids.extend(self.combiner);
            })
        })
    }
}

/// Where this device's part starts, as a scalar, in a range of `size`.
pub fn offset(b: &mut Builder, split: &Split, size: usize, dtype: DType) -> Value {
    if split.is_whole() {
        return b.constant_bits(0, &Type::scalar(dtype));
    }
    let starts = split.places().iter().map(|place| (place * (size / split.parts())) as u64);
    let starts = b.array(&Type::new(dtype, &[split.places().len()]), starts);
    let device = b.emit("replica-id", &Type::scalar(DType::U32), &[]);
    let own = b.dynamic_slice(starts, &[device], &Type::new(dtype, &[1]));
    b.emit("reshape", &Type::scalar(dtype), &[own])
}

pub fn retile(b: &mut Builder, mut x: Value, ty: &Type, from: &Tiling, to: &Tiling) -> Value {
    if ty.elements() == 0 {
        return b.constant_bits(0, &to.tile(ty));
    }
    let mut now = from.clone();
    for (step, next) in route(from, to) {
        let (tile, next_tile) = (now.tile(ty), next.tile(ty));
        x = match step {
            Move::Slice => {
                let start =
                    |axis: usize| offset(b, &next.0[axis].after(&now.0[axis]), tile.shape[axis], DType::I64);
                let corner = Vec::from_iter((0..ty.rank()).map(start));
                b.dynamic_slice(x, &corner, &next_tile)
            }
            Move::Gather(axis) => {
                let groups = now.0[axis].after(&next.0[axis]).groups(&Split::joined(&next.0));
                Collective { opcode: "all-gather", groups, axis: Some(axis), combiner: None }.emit(
                    b,
                    x,
                    [&tile, &next_tile],
                )
            }
            Move::Swap { from, to } => {
                let moved = now.0[from].after(&next.0[from]);
                let groups = moved.groups(&Split::joined(&now.with(from, next.0[from].clone()).0));
                let swapped = all_to_all(b, x, &tile, [from, to], groups);
                b.emit("reshape", &next_tile, &[swapped])
            }
        };
        now = next;
    }
    x
}

/// Deals `tile` out along `to`. What each member sent is listed along a new axis, just before `from`.
fn all_to_all(
    b: &mut Builder,
    x: Value,
    tile: &Type,
    [from, to]: [usize; 2],
    groups: Vec<Vec<usize>>,
) -> Value {
    let members = groups[0].len();
    let mut dealt = tile.with_size(to, tile.shape[to] / members);
    dealt.shape.insert(to, members);
    let x = b.emit("reshape", &dealt, &[x]);
    let received =
        Collective { opcode: "all-to-all", groups, axis: Some(to), combiner: None }.emit(b, x, [&dealt; 2]);
    // It may have one axis more than `Axes` can list.
    let mut order = Vec::from_iter((0..dealt.rank()).filter(|&axis| axis != to));
    order.insert(from, to);
    if order.is_sorted() {
        return received;
    }
    let arranged = Type { dtype: tile.dtype, shape: order.iter().map(|&axis| dealt.shape[axis]).collect() };
    b.emit_with("transpose", &arranged, &[received], |it| it.dimensions = int64s(order))
}

/// Combines the devices' partial results across `reduced`, and leaves them tiled as `to`, which is a refinement of `from`.
pub fn combine(
    b: &mut Builder,
    kind: Reduction,
    mut x: Value,
    ty: &Type,
    reduced: &[Split],
    [from, to]: [&Tiling; 2],
) -> Value {
    // XLA's collectives drop a NaN from a maximum of floats.
    if kind != Reduction::Sum && ty.dtype.is_float() {
        let keys = ordered_key(b, kind, x, &from.tile(ty));
        let integers = signed_like(ty);
        let winners = combine(b, kind, keys, &integers, reduced, [from, to]);
        let bits = with_negatives_reversed(b, winners, &to.tile(&integers));
        return b.emit("bitcast-convert", &to.tile(ty), &[bits]);
    }
    let combiner = Some(combiner(b, kind, ty.dtype));
    let mut now = from.clone();
    let mut left = Vec::new();
    for (number, split) in reduced.iter().enumerate() {
        let Some(axis) = (0..ty.rank()).find(|&axis| to.0[axis].starts_with(&now.0[axis].then(split))) else {
            left.push(split);
            continue;
        };
        let shared = Split::joined(now.0.iter().chain(left.iter().copied()).chain(&reduced[number + 1..]));
        let next = now.with(axis, now.0[axis].then(split));
        let scatter = Collective {
            opcode: "reduce-scatter",
            groups: split.groups(&shared),
            axis: Some(axis),
            combiner,
        };
        x = scatter.emit(b, x, [&now.tile(ty), &next.tile(ty)]);
        now = next;
    }
    if !left.is_empty() {
        let groups = Split::joined(left).groups(&Split::joined(&now.0));
        x = Collective { opcode: "all-reduce", groups, axis: None, combiner }.emit(b, x, [&now.tile(ty); 2]);
    }
    retile(b, x, ty, &now, to)
}

/// Integers that are ordered as the floats are. A NaN gets the one that always wins, whose bits are those of a NaN.
fn ordered_key(b: &mut Builder, kind: Reduction, x: Value, tile: &Type) -> Value {
    let integers = signed_like(tile);
    let (least, greatest) = integers.dtype.bounds();
    let winner = b.constant(if kind == Reduction::Max { greatest } else { least }, &integers);
    let bits = b.emit("bitcast-convert", &integers, &[x]);
    let key = with_negatives_reversed(b, bits, &integers);
    let is_nan = b.compare("ne", &tile.shape, [x, x]);
    b.emit("select", &integers, &[is_nan, winner, key])
}

/// The bits of a negative float grow as it falls. This is its own inverse.
fn with_negatives_reversed(b: &mut Builder, bits: Value, tile: &Type) -> Value {
    let zero = b.constant(Number::Int(0), tile);
    let all_but_the_sign = b.constant(tile.dtype.bounds().1, tile);
    let is_negative = b.compare("lt", &tile.shape, [bits, zero]);
    let reversed = b.emit("xor", tile, &[bits, all_but_the_sign]);
    b.emit("select", tile, &[is_negative, reversed, bits])
}

fn signed_like(floats: &Type) -> Type {
    floats.with_dtype(match floats.dtype {
        DType::F64 => DType::I64,
        DType::F32 => DType::I32,
        _ => DType::I16,
    })
}
