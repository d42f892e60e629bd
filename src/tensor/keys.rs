//! Random keys. Each is the Threefry block of a stream at a counter, which goes up by one for each draw.
//!
//! The host computes them, but in the body of a transform. There the stream and the counter are tensors, so that a body draws
//! what its code would have drawn if it had been run in a plain loop. In an exported function, the stream is a parameter.

use super::Tensor;
use crate::ir::{Binary, Op};
use crate::trace::{Draws, Generator, context};
use crate::types::{DType, Type};

/// A stream, and the counter of its next draw.
pub type Position = [Tensor; 2];

#[track_caller]
pub fn word(value: u64) -> Tensor {
    Tensor::splat(value, &Type::scalar(DType::U64))
}

#[track_caller]
pub fn block([stream, counter]: &Position) -> Tensor {
    Tensor::apply(Op::Binary(Binary::Threefry), &[stream, counter])
}

pub fn next_sample_key() -> u64 {
    let rank = context::rank();
    context::generator(|generator| generator.next_sample_key(rank))
}

#[track_caller]
pub fn next_key() -> Tensor {
    let is_traced = context::with(|context| context.draws.is_some());
    if !is_traced && context::generator(|generator| generator.exported_key.is_none()) {
        return word(next_sample_key());
    }
    let key = block(&position());
    advance(1);
    key
}

#[track_caller]
pub fn position() -> Position {
    let traced =
        context::with(|it| it.draws.as_ref().map(|it| (it.stream.clone(), it.counter.clone(), it.count)));
    match traced {
        Some((stream, counter, count)) => [Tensor::plain(stream), Tensor::plain(counter) + word(count)],
        None => {
            let generator = context::generator(|it| it.clone());
            let stream = match &generator.exported_key {
                Some(key) => Tensor::plain(key.clone()),
                None => word(generator.sample_stream(context::rank())),
            };
            [stream, word(generator.samples)]
        }
    }
}

pub fn advance(draws: u64) {
    let add = |counter: &mut u64| *counter = counter.wrapping_add(draws);
    if context::with(|context| context.draws.as_mut().map(|it| add(&mut it.count))).is_none() {
        context::generator(|generator| add(&mut generator.samples));
    }
}

/// Runs `body` with its draws starting at a position, and also gives their number.
pub fn drawing_from<R>(position: &[Tensor], body: impl FnOnce() -> R) -> (R, u64) {
    let draws = Draws { stream: position[0].handle.clone(), counter: position[1].handle.clone(), count: 0 };
    let _drawing = context::scoped(|context| &mut context.draws, Some(draws));
    (body(), context::with(|context| context.draws.as_ref().map_or(0, |draws| draws.count)))
}

/// Runs `body` with `key` as its stream, and also gives whether it may have drawn from that.
pub fn drawing_from_parameter<R>(key: &Tensor, body: impl FnOnce() -> R) -> (R, bool) {
    let outer = context::generator(|it| it.clone());
    let inner = Generator { samples: 0, exported_key: Some(key.handle.clone()), ..outer };
    let _drawing = context::scoped(|context| &mut context.generator, Some(inner));
    let result = body();
    (result, context::generator(|it| it.samples > 0 || it.exported_key.is_none()))
}

/// Gives this thread a generator, from which threads that have yet to draw take their seeds. Ranks and jobs leave those threads
/// alone, since they would race to seed them.
pub fn install(generator: Generator, steps: u64) {
    if context::with(|context| context.rank.is_none() && context.job.is_none()) {
        generator.seed_new_threads(steps);
    }
    context::with(|context| context.generator = Some(generator));
}
