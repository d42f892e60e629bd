//! The positions of each row's few greatest or least elements. XLA's own code compares them one at a time.

use std::cmp::Reverse;

use half::{bf16, f16};

use crate::target::kernel::arguments::{Input, Output};
use crate::types::DType;

/// Elements are compared this many at a time, in a loop that the compiler vectorises.
const RUN: usize = 32;

pub fn topk(x: &Input, descending: bool, positions: &mut Output) -> Result<(), String> {
    let lens = [x.shape(), positions.shape()].map(|shape| shape[shape.len() - 1]);
    let positions = positions.as_mut_slice();
    // Flipping a key's bits reverses the order.
    let flip = if descending { 0 } else { -1 };
    let wide = |bits: u16| u32::from(bits) << 16;
    match x.dtype() {
        DType::F32 => {
            choose(x.as_slice(), lens, positions, |x: f32| key(x.to_bits(), f32::INFINITY.to_bits()) ^ flip)
        }
        DType::BF16 => choose(x.as_slice(), lens, positions, |x: bf16| {
            key(wide(x.to_bits()), wide(bf16::INFINITY.to_bits())) ^ flip
        }),
        DType::F16 => choose(x.as_slice(), lens, positions, |x: f16| {
            key(wide(x.to_bits()), wide(f16::INFINITY.to_bits())) ^ flip
        }),
        other => return Err(format!("topk has no code for {other}")),
    }
    Ok(())
}

/// Orders as a float does, with both zeros equal, and every NaN last.
#[inline(always)]
fn key(bits: u32, infinity: u32) -> i32 {
    let magnitude = bits as i32 & i32::MAX;
    let sign = bits as i32 >> 31;
    if magnitude > infinity as i32 { i32::MAX } else { (magnitude ^ sign) - sign }
}

/// The `k` greatest keys of each row of `len`. Ties go to the earlier element.
fn choose<T: Copy>(x: &[T], [len, k]: [usize; 2], positions: &mut [i64], key: impl Fn(T) -> i32) {
    let mut candidates = Vec::with_capacity(2 * k + RUN);
    for (row, positions) in x.chunks_exact(len).zip(positions.chunks_exact_mut(k)) {
        candidates.clear();
        // There are `k` candidates at least as great as this.
        let mut threshold = None;
        for (number, run) in row.chunks(RUN).enumerate() {
            if threshold.is_some_and(|least| !run.iter().fold(false, |any, &x| any | (key(x) > least))) {
                continue;
            }
            for (position, &x) in (number * RUN..).zip(run) {
                if Some(key(x)) > threshold {
                    candidates.push((Reverse(key(x)), position));
                }
            }
            if candidates.len() >= 2 * k {
                let (_, &mut (Reverse(least), _), _) = candidates.select_nth_unstable(k - 1);
                threshold = Some(least);
                candidates.truncate(k);
            }
        }
        candidates.sort_unstable();
        for (to, &(_, position)) in positions.iter_mut().zip(&candidates) {
            *to = position as i64;
        }
    }
}
