//! A scan as a `while`, whose state is the operands, the stacked results and the count of iterations.
//!
//! One turn of the loop may run several iterations. They share its counter, its copies of what is carried, and one read or write of
//! each stack, all of which are kernels on a GPU. The [guards](super::guard) see one iteration at a time, so barriers keep XLA from
//! simplifying across them.

use super::builder::{Builder, Value};
use super::guard;
use super::state::{Lower, repeat};
use crate::ir::Scan;
use crate::types::{DType, Number, Type};

pub struct ScanLowering<'a> {
    pub scan: Scan,
    /// For each operand that is a stack, the row at which the scan starts to read it.
    pub first_rows: &'a [usize],
    /// Of the operands, and of the stacked results.
    pub types: &'a [&'a Type],
    pub stacks: &'a [Type],
    pub lower: Lower<'a>,
}

impl ScanLowering<'_> {
    /// Each turn runs `per_turn` iterations. Those that are left over follow the loop.
    pub fn emit(&self, b: &mut Builder, x: &[Value], per_turn: usize) -> Value {
        let Scan { length, carries, .. } = self.scan;
        let mut state = x.to_vec();
        state.extend(self.stacks.iter().map(|ty| b.constant_bits(0, ty)));
        let counter = state.len();
        let looped = length - length % per_turn;
        if looped > 0 {
            state.push(number(b, 0));
            let continues = |b: &mut Builder, state: &[Value]| {
                let end = number(b, looped);
                b.compare("lt", &[], [state[counter], end])
            };
            let turn = |b: &mut Builder, state: &[Value]| {
                let mut next = self.iterations(b, &state[..counter], state[counter], per_turn, per_turn > 1);
                next.push(plus(b, state[counter], per_turn));
                next
            };
            state = repeat(b, &state, continues, turn);
        }
        if looped < length {
            let done = number(b, looped);
            state = guard::barriers(b, &state[..counter]);
            state = self.iterations(b, &state, done, length - looped, true);
        }
        b.tuple(&[&state[..carries], &state[x.len()..counter]].concat())
    }

    /// The state after `count` more iterations than the `done` ones. Unless one is alone in its turn, it `is_inline` with other code.
    fn iterations(
        &self,
        b: &mut Builder,
        state: &[Value],
        done: Value,
        count: usize,
        is_inline: bool,
    ) -> Vec<Value> {
        let Scan { length, carries, reverse, .. } = self.scan;
        let operands = self.types.len();
        let index = Type::scalar(DType::I64);
        let start = if reverse {
            let last = number(b, length - count);
            b.emit("subtract", &index, &[last, done])
        } else {
            done
        };
        let has_rows = |side: usize| self.scan.is_stacked(side) && self.types[side].elements() > 0;
        let mut blocks = state[..operands].to_vec();
        for side in (0..operands).filter(|&side| has_rows(side)) {
            let ty = self.types[side];
            let first = plus(b, start, self.first_rows[side]);
            let corner = b.corner(first, &index, 0, ty.rank());
            blocks[side] = b.dynamic_slice(state[side], &corner, &ty.with_size(0, count));
        }

        let mut next = state.to_vec();
        let mut outputs = Vec::new();
        for iteration in 0..count {
            let row = if reverse { count - 1 - iteration } else { iteration };
            let argument = |(side, ty): (usize, &&Type)| match self.scan.is_stacked(side) {
                false => next[side],
                true if !has_rows(side) => b.constant_bits(0, &ty.row()),
                true if count == 1 => b.emit("reshape", &ty.row(), &[blocks[side]]),
                true => {
                    let row = b.slice(blocks[side], 0, row, 1, &ty.with_size(0, 1));
                    b.emit("reshape", &ty.row(), &[row])
                }
            };
            let arguments = Vec::from_iter(self.types.iter().enumerate().map(argument));
            let mut results = (self.lower)(b, 0, &arguments);
            outputs.push(results.split_off(carries));
            if is_inline && carries > 0 {
                results = guard::barriers(b, &results);
            }
            next[..carries].copy_from_slice(&results);
        }
        if reverse {
            outputs.reverse();
        }

        for (result, ty) in self.stacks.iter().enumerate().filter(|(_, ty)| ty.elements() > 0) {
            let rows = Vec::from_iter(
                outputs.iter().map(|own| b.emit("reshape", &ty.with_size(0, 1), &[own[result]])),
            );
            let block = match rows[..] {
                [only] => only,
                _ => b.emit_along("concatenate", &ty.with_size(0, count), &rows, [0].into()),
            };
            let stack = &mut next[operands + result];
            let update = [vec![*stack, block], b.corner(start, &index, 0, ty.rank())].concat();
            *stack = b.emit("dynamic-update-slice", ty, &update);
        }
        next
    }
}

fn number(b: &mut Builder, number: usize) -> Value {
    b.constant(Number::Int(number as i128), &Type::scalar(DType::I64))
}

fn plus(b: &mut Builder, x: Value, amount: usize) -> Value {
    if amount == 0 {
        return x;
    }
    let amount = number(b, amount);
    b.emit("add", &Type::scalar(DType::I64), &[x, amount])
}
