//! What a GPU would do to run a program.

use std::iter::Sum;
use std::ops::Add;
use std::time::Duration;

use crate::target::Rates;

/// Arithmetic is that of products, convolutions and attention, at two operations for each multiply-add.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Work {
    pub kernels: u64,
    /// On the tensor cores, with operands of at most 16 bits.
    pub half_flop: u64,
    pub tf32_flop: u64,
    /// Off the tensor cores, in whatever dtype.
    pub f32_flop: u64,
    /// Read from and written to the device's memory.
    pub bytes: u64,
    /// A loop whose length only a run can tell was counted for one iteration.
    pub has_open_loop: bool,
}

impl Work {
    /// As if nothing overlapped.
    pub fn estimate(&self, rates: &Rates) -> Duration {
        let at = |amount: u64, per_ns: u64| amount as f64 / per_ns as f64;
        let ns = at(self.half_flop, rates.half_flop_per_ns)
            + at(self.tf32_flop, rates.tf32_flop_per_ns)
            + at(self.f32_flop, rates.f32_flop_per_ns)
            + at(self.bytes, rates.bytes_per_ns)
            + self.kernels as f64 * rates.kernel_ns as f64;
        Duration::from_secs_f64(ns / 1e9)
    }

    pub fn times(self, count: u64) -> Work {
        self.combined(self, |figure, _| figure.saturating_mul(count))
    }

    fn combined(self, other: Work, combine: impl Fn(u64, u64) -> u64) -> Work {
        Work {
            kernels: combine(self.kernels, other.kernels),
            half_flop: combine(self.half_flop, other.half_flop),
            tf32_flop: combine(self.tf32_flop, other.tf32_flop),
            f32_flop: combine(self.f32_flop, other.f32_flop),
            bytes: combine(self.bytes, other.bytes),
            has_open_loop: self.has_open_loop || other.has_open_loop,
        }
    }
}

impl Add for Work {
    type Output = Work;

    fn add(self, other: Work) -> Work {
        self.combined(other, u64::saturating_add)
    }
}

impl Sum for Work {
    fn sum<I: Iterator<Item = Work>>(parts: I) -> Work {
        parts.fold(Work::default(), Add::add)
    }
}
