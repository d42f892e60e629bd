//! Shares a kernel among threads. Work is split by its shape and their number alone, so no result depends on timing.

use std::ops::Range;

#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    Single,
    /// The kernel takes microseconds and more like it follow at once, as when a token is decoded. Its helpers wait for those.
    Burst,
}

impl Pace {
    /// How many parts `work` multiplications are worth splitting into.
    fn parts_for(self, pool: &dyn Pool, work: usize) -> usize {
        // Each is about the cost of reaching another thread, which in a burst is still waiting after the kernel before.
        let least = if self == Pace::Burst { 1 << 19 } else { 1 << 21 };
        (work / least).clamp(1, pool.threads())
    }
}

pub trait Pool {
    fn threads(&self) -> usize;

    /// Runs `task` once for each of `0..count`, and returns when all have ended.
    fn run_at(&self, pace: Pace, count: usize, task: &(dyn Fn(usize) + Sync));

    fn run(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        self.run_at(Pace::Single, count, task);
    }
}

pub fn parts_for(pool: &dyn Pool, work: usize) -> usize {
    Pace::Single.parts_for(pool, work)
}

/// Part `index` of `0..len`. Parts are whole cache lines where `len` allows, and the last ones may be empty.
pub fn part(len: usize, parts: usize, index: usize) -> Range<usize> {
    let step = len.div_ceil(parts).next_multiple_of(if len >= 32 * parts { 16 } else { 1 });
    (index * step).min(len)..((index + 1) * step).min(len)
}

/// `0..len`, `piece` at a time. The last may be shorter.
#[inline(always)]
pub fn pieces(len: usize, piece: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(piece).map(move |start| start..len.min(start + piece))
}

/// Runs `task` for each of `0..count`: on every thread if all of them come to enough `work`, and otherwise on this one.
pub fn share(pool: &dyn Pool, work: usize, count: usize, task: &(dyn Fn(usize) + Sync)) {
    share_at(Pace::Single, pool, work, count, task);
}

pub fn share_at(pace: Pace, pool: &dyn Pool, work: usize, count: usize, task: &(dyn Fn(usize) + Sync)) {
    if pace.parts_for(pool, work) > 1 { pool.run_at(pace, count, task) } else { (0..count).for_each(task) }
}

/// For a task that is itself one of several.
pub struct OneThread;

impl Pool for OneThread {
    fn threads(&self) -> usize {
        1
    }

    fn run_at(&self, _: Pace, count: usize, task: &(dyn Fn(usize) + Sync)) {
        (0..count).for_each(task);
    }
}
