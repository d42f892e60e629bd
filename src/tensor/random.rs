//! Random tensors. Each draw takes a fresh key from its thread's generator and passes it as data, so a value is
//! the same however often it is read, and neither a new draw nor a new seed recompiles.

use std::f64::consts::TAU;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use super::arguments::sizes;
use super::{Ints, Keep, Tensor, broadcast_shapes, keys, lit, require};
use crate::ir::{Binary, Op, Requirement};
use crate::trace::{self, Generator, context};
use crate::types::{DType, Literal, Number, Type, threefry};

/// Restarts the program's random numbers: initial weights, dropout masks and samples.
///
/// This thread starts again from `seed`. Each other thread that has yet to draw gets a stream of its own, which depends on `seed`
/// and on how many such threads drew before it. For one that does not depend on that order, use a [`RandomStream`].
///
/// Ranks with the same seed draw the same initial weights, but different masks and samples.
#[track_caller]
pub fn seed(seed: u64) {
    refuse_while_traced("seed");
    keys::install(Generator::new(seed), 0);
}

#[track_caller]
fn refuse_while_traced(action: &str) {
    let is_traced = context::with(|context| context.draws.is_some());
    assert!(!is_traced, "{action}: not possible inside vmap or a loop on the device; do it outside");
}

/// Random numbers for one worker or task, which are the same whichever thread runs it, and whenever.
///
/// ```
/// use markstep::{RandomStream, Tensor};
///
/// markstep::seed(0);
/// std::thread::scope(|scope| {
///     for _ in 0..4 {
///         let mut stream = RandomStream::split();
///         scope.spawn(move || stream.enter(|| Tensor::randn(8).to_vec::<f32>()));
///     }
/// });
/// ```
#[derive(Clone)]
pub struct RandomStream(Generator);

impl RandomStream {
    /// A new stream, whose seed is the next draw of this thread. So it follows [`seed`] and a
    /// [resumed](crate::checkpoint::resume) run.
    #[track_caller]
    pub fn split() -> RandomStream {
        refuse_while_traced("RandomStream::split");
        let is_exported = context::generator(|generator| generator.exported_key.is_some());
        let exported_key = is_exported.then(|| keys::block(&keys::position()).handle);
        RandomStream(Generator { exported_key, ..Generator::new(keys::next_sample_key()) })
    }

    pub(crate) fn from_seed(seed: u64) -> RandomStream {
        RandomStream(Generator::new(seed))
    }

    /// Runs `body` with the calling thread drawing from this stream. The next call goes on where this one stops.
    #[track_caller]
    pub fn enter<R>(&mut self, body: impl FnOnce() -> R) -> R {
        refuse_while_traced("RandomStream::enter");
        let _entered = context::scoped(|context| &mut context.generator, Some(self.0.clone()));
        let outcome = catch_unwind(AssertUnwindSafe(body));
        self.0 = context::generator(|generator| generator.clone());
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }
}

impl fmt::Debug for RandomStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RandomStream").field("seed", &self.0.seed).finish_non_exhaustive()
    }
}

/// `f32` initial values, computed on the host from 64 random bits each, and only if nothing replaces them first.
#[track_caller]
pub fn initial_values(shape: impl Ints, value: impl Fn(u64) -> f32 + Send + Sync + 'static) -> Tensor {
    let key = context::generator(Generator::next_initialisation_key);
    let generate = move |ty: &Type| {
        let bits = (0..).map(|position| value(threefry::block(key, position)).to_bits().into());
        Literal::from_bits(ty.clone(), bits)
    };
    let ty = Type::new(DType::F32, &sizes("init", &shape.list()));
    let weights = trace::deferred(ty, Arc::new(generate));
    context::with(|context| {
        if let Some(frame) = context.recorder.frame.as_mut().filter(|_| context.draws.is_some()) {
            frame.initial_weights.push(weights.clone());
        }
    });
    Tensor::plain(weights)
}

/// Random tensors, from this thread's generator. See [`seed`].
impl Tensor {
    /// `f32`s, uniform in `[0, 1)`.
    #[track_caller]
    pub fn rand(shape: impl Ints) -> Tensor {
        let bits = Tensor::random_bits("rand", shape);
        let mantissa = Tensor::apply(Op::Binary(Binary::Div), &[&bits, &bits.filled(256.0)]);
        mantissa.cast(DType::I32).cast(DType::F32) * lit(0.5f64.powi(24))
    }

    /// `f32`s from the standard normal distribution.
    #[track_caller]
    pub fn randn(shape: impl Ints) -> Tensor {
        let shape = shape.list();
        let radius = ((-Tensor::rand(&shape[..]) + lit(1)).log() * lit(-2)).sqrt();
        radius * (Tensor::rand(&shape[..]) * lit(TAU)).cos()
    }

    /// Uniform in `[0, 1)`, with this tensor's shape and float dtype.
    #[track_caller]
    pub fn rand_like(&self) -> Tensor {
        self.require_float("rand_like");
        let uniform = Tensor::rand(self.shape());
        let steps = match self.dtype() {
            DType::BF16 => 1 << half::bf16::MANTISSA_DIGITS,
            DType::F16 => 1 << half::f16::MANTISSA_DIGITS,
            DType::F64 => {
                return uniform.cast(DType::F64)
                    + Tensor::rand(self.shape()).cast(DType::F64) * lit(0.5f64.powi(24));
            }
            _ => return uniform,
        };
        // Rounding to the nearest could give 1.
        ((uniform * lit(steps)).floor() / lit(steps)).cast(self.dtype())
    }

    /// From the standard normal distribution, with this tensor's shape and float dtype.
    #[track_caller]
    pub fn randn_like(&self) -> Tensor {
        self.require_float("randn_like");
        Tensor::randn(self.shape()).cast(self.dtype())
    }

    /// A sample for each mean and standard deviation, which broadcast. It has no gradient, unlike a
    /// [reparameterised](crate::distributions::Reparameterized) one.
    #[track_caller]
    pub fn normal(mean: &Tensor, std: &Tensor) -> Tensor {
        mean.require_float("normal");
        require!(
            broadcast_shapes(mean.shape(), std.shape()).is_some(),
            [mean, std],
            "normal: the shapes must broadcast"
        );
        let std = std.checked("normal", Requirement::NotNegative);
        (mean + (mean + &std).randn_like() * &std).detach()
    }

    /// `i64`s, uniform in `range`.
    #[track_caller]
    pub fn randint(range: std::ops::Range<i64>, shape: impl Ints) -> Tensor {
        assert!(!range.is_empty(), "randint: the range {range:?} is empty");
        let shape = sizes("randint", &shape.list());
        let word = || Tensor::random_bits("randint", &shape[..]).cast(DType::U64);
        let (width, base) = (range.end.abs_diff(range.start), lit(2f64.powi(32)));
        let _site = trace::attribute_to_caller();
        let offset = if width <= 1 << 32 {
            ((word() * base) | word()) % width
        } else {
            // The remainder of 64 bits would favour the low numbers. This is `width` times a fraction of 96 bits, by
            // long multiplication from the last word.
            (0..3).fold(Tensor::constant(0.0, Type::scalar(DType::U64)), |carry, _| {
                let word = word();
                let low = &word * (width & 0xffff_ffff) + &carry % base;
                word * (width >> 32) + carry.floor_div(base) + low.floor_div(base)
            })
        };
        offset.cast(DType::I64) + range.start
    }

    /// For each probability, a `bool` that is true that often.
    #[track_caller]
    pub fn bernoulli(&self) -> Tensor {
        self.require_float("bernoulli");
        Tensor::rand(self.shape()).lt(self.checked("bernoulli", Requirement::Probability).widened())
    }

    /// Samples an `i64` position along the last axis, with the probabilities `self.softmax(-1)`. A row that has
    /// a NaN, or nothing but `-inf`, is an [`Error::Data`](crate::Error::Data).
    #[track_caller]
    pub fn categorical(&self) -> Tensor {
        self.require_float("categorical");
        let logits = self.detach().widened().below_finite_peak("categorical");
        (logits + Tensor::gumbel(self.shape())).argmax(-1)
    }

    /// The noise after which the greatest logit is a sample.
    #[track_caller]
    pub(crate) fn gumbel(shape: &[usize]) -> Tensor {
        -(-Tensor::rand(shape).maximum(lit(0.5f64.powi(25))).log()).log()
    }

    /// Logits less their row's greatest, since large ones would absorb the noise. Each row must be fit to sample.
    #[track_caller]
    pub(crate) fn below_finite_peak(&self, op: &'static str) -> Tensor {
        let peak = self.max(Keep(-1)).checked(op, Requirement::GreatestLogit);
        self - peak.isfinite().if_else(&peak, lit(0))
    }

    /// Zeroes each element with probability `p`, and scales the others to keep the mean. A dropped
    /// element that is not finite gives NaN, so dropout hides no overflow.
    #[track_caller]
    pub fn dropout(&self, p: f64) -> Tensor {
        self.require_float("dropout");
        assert!((0.0..=1.0).contains(&p), "dropout: the probability must be from 0 to 1, got {p}");
        let (threshold, scale) = (
            DType::U32.encode(Number::Float(p * 2f64.powi(32))),
            if p < 1.0 { 1.0 / (1.0 - p) } else { 0.0 },
        );
        Tensor::random_bits("dropout", self.shape()).ge(threshold).if_else(self * scale, self * lit(0))
    }

    /// As [`dropout`](Tensor::dropout), for whole channels of `[batch, channels, ..]`.
    #[track_caller]
    pub fn dropout2d(&self, p: f64) -> Tensor {
        self.require_float("dropout2d");
        require!(self.rank() >= 2, [self], "dropout2d: needs [batch, channels, ..]");
        let x = self.widened();
        let mut shape = self.shape().to_vec();
        shape[2..].fill(1);
        (Tensor::constant(1.0, Type::new(x.dtype(), &shape)).dropout(p) * x).cast(self.dtype())
    }

    /// A `u64` Threefry key in each element, all from one draw.
    #[track_caller]
    pub(crate) fn random_keys(shape: &[usize]) -> Tensor {
        let counters = Tensor::iota(0, &[shape.iter().product()]).cast(DType::U64);
        keys::block(&[keys::next_key().broadcast_to(counters.shape()), counters]).reshaped(shape)
    }

    #[track_caller]
    fn random_bits(op: &str, shape: impl Ints) -> Tensor {
        let shape = sizes(op, &shape.list());
        Tensor::apply(Op::Random(shape), &[&keys::next_key()])
    }
}
