//! Random training loops, whose steps follow the last for a while and then part from it.
//!
//! A loop is run twice. Once it is run as users would, with its tensors cloned, read, dropped and sent to other threads at any
//! point. The reference records op by op, finds its optimizer's state anew at every step, and reads nothing until the end.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;

use arbitrary::Unstructured;
use markstep::internals::without_macros;
use markstep::nn::CrossEntropy;
use markstep::optim::{Average, Group, Muon, Optimizer, Rule, Step};
use markstep::parallel::{self, ReduceOp};
use markstep::prelude::*;
use markstep::{Runtime, recompute, scan};
use xxhash_rust::xxh3::xxh3_64_with_seed;

const STEPS: usize = 9;
const WIDTH: usize = 3;
/// Models are in `f64`, so that reordered sums stay far inside this.
const TOLERANCE: f64 = 1e-6;
/// A summed loss can curve by about 300, and a loop that diverges would grow its rounding past any tolerance.
const SGD_RATE: f64 = 0.002;

/// Panics unless the loop gives on `runtime` what its reference gives on `reference`. Both need two devices.
pub fn training_equals_its_reference(runtime: &Runtime, reference: &Runtime, bytes: &[u8]) {
    let ranks = if bytes.first().is_some_and(|byte| byte % 8 == 7) { 2 } else { 1 };
    let run = |runtime: &Runtime, is_reference: bool| {
        let job = || if is_reference { without_macros(|| train(bytes, true)) } else { train(bytes, false) };
        runtime.enter(|| {
            if ranks == 1 { vec![job()] } else { parallel::spawn(0..ranks, |_| Ok(job())).unwrap() }
        })
    };
    for ((expected, _), (actual, log)) in run(reference, true).into_iter().zip(run(runtime, false)) {
        assert_eq!(expected.len(), actual.len(), "{log}");
        for (number, (expected, actual)) in expected.iter().zip(&actual).enumerate() {
            let is_close = |(a, b): (&f64, &f64)| (a - b).abs() <= TOLERANCE * (1.0 + a.abs());
            let agrees = expected.len() == actual.len() && expected.iter().zip(actual).all(is_close);
            assert!(agrees, "observation {number} is {actual:?}, not {expected:?}, in\n{log}");
        }
    }
}

module! {
    #[derive(Clone)]
    struct Member { hidden: Linear, batch_norm: Option<BatchNorm>, layer_norm: Option<LayerNorm>, out: Linear }
}

/// A user's rule, whose step depends on a number that the optimizer cannot see.
#[derive(Clone)]
struct Hidden(Arc<AtomicU32>);

impl PartialEq for Hidden {
    fn eq(&self, _: &Hidden) -> bool {
        true
    }
}

impl Rule for Hidden {
    const STATE: &[&str] = &["sum"];

    fn update(&self, step: &Step, state: &mut [Tensor]) -> Tensor {
        state[0] += step.gradient.square();
        step.parameter - step.gradient * step.learning_rate / (state[0].sqrt() + 1 + self.0.load(Relaxed))
    }
}

#[derive(Clone)]
enum AnyOptimizer {
    Sgd(Sgd),
    AdamW(AdamW),
    Muon(Muon),
    Hidden(Optimizer<Hidden>),
}

/// Evaluates `$body` with `$it` as the optimizer, whichever it is.
macro_rules! each {
    ($optimizer:expr, |$it:ident| $body:expr) => {
        match $optimizer {
            AnyOptimizer::Sgd($it) => $body,
            AnyOptimizer::AdamW($it) => $body,
            AnyOptimizer::Muon($it) => $body,
            AnyOptimizer::Hidden($it) => $body,
        }
    };
}

/// What a step does. Each is changed on its own, so that two steps may differ in one entry.
#[derive(Clone, Copy, Debug)]
enum Choice {
    Rows,
    Activation,
    Loss,
    Number,
    Wrapper,
    Detached,
    SwappedOperands,
    Clip,
    Scale,
    Accumulate,
    Freeze,
    EditGradient,
    SkipMarkStep,
}

const CHOICES: [Choice; 13] = {
    use Choice::*;
    [
        Rows,
        Activation,
        Loss,
        Number,
        Wrapper,
        Detached,
        SwappedOperands,
        Clip,
        Scale,
        Accumulate,
        Freeze,
        EditGradient,
        SkipMarkStep,
    ]
};

#[derive(Clone, Copy, Default)]
struct Recipe([usize; CHOICES.len()]);

impl Recipe {
    fn of(self, choice: Choice, count: usize) -> usize {
        self.0[choice as usize] % count
    }

    fn has(self, choice: Choice) -> bool {
        self.of(choice, 2) == 1
    }
}

enum Observation {
    Read(Vec<f64>),
    Kept(Tensor),
    OnAThread(JoinHandle<Vec<f64>>),
}

/// The loop's choices and data, and what it has seen.
struct Script<'a> {
    bytes: Unstructured<'a>,
    draws: u64,
    is_reference: bool,
    observations: Vec<Observation>,
    log: String,
}

impl Script<'_> {
    fn below(&mut self, count: usize) -> usize {
        self.bytes.choose_index(count).unwrap_or(0)
    }

    fn note(&mut self, text: std::fmt::Arguments) {
        writeln!(self.log, "{text}").unwrap();
    }

    fn data(&mut self, shape: &[usize]) -> Tensor {
        let draw = |_| {
            self.draws = xxh3_64_with_seed(&[], self.draws);
            self.draws as i32 as f64 / 3e9
        };
        Tensor::from_slice(&Vec::from_iter((0..shape.iter().product()).map(draw)), shape)
    }

    fn member(&mut self, norms: usize) -> Member {
        let mut member = Member {
            hidden: Linear::new(WIDTH, WIDTH),
            batch_norm: (norms % 2 == 1).then(|| BatchNorm::new(WIDTH)),
            layer_norm: (norms >= 2).then(|| LayerNorm::new(WIDTH)),
            out: Linear::new(WIDTH, WIDTH),
        };
        // The norm would leave this bias a gradient of only rounding, which Muon's AdamW scales up by 1e8.
        if member.batch_norm.is_some() {
            member.hidden.bias = None;
        }
        member.cast_floats(DType::F64);
        for layer in [&mut member.hidden, &mut member.out] {
            layer.visit_mut(&mut Default::default(), &mut |_, tensor| *tensor = self.data(tensor.shape()));
        }
        member
    }

    /// Now and then does something to a tensor that must change no result. It may give the tensor back from another thread.
    fn observe(&mut self, what: &str, tensor: &Tensor) -> Tensor {
        let action = self.below(32);
        if !(1..7).contains(&action) {
            return tensor.clone();
        }
        self.note(format_args!("  action {action} on {what}"));
        // Only a rank's own thread can run its collectives.
        let may_share = !self.is_reference && parallel::world().size() == 1;
        let runtime = Runtime::current().unwrap();
        let sent = tensor.clone();
        let observation = match action {
            1 if !self.is_reference => Observation::Read(tensor.to_vec().unwrap()),
            2 if may_share => {
                Observation::OnAThread(std::thread::spawn(move || runtime.enter(|| sent.to_vec().unwrap())))
            }
            3 => {
                drop(tensor.exp().sum(..));
                return sent;
            }
            4 if may_share => return std::thread::spawn(move || sent * 1.0).join().unwrap(),
            4 => return sent,
            5 if may_share => {
                let read = move || runtime.enter(|| (-(-sent)).to_vec().unwrap());
                Observation::Read(std::thread::spawn(read).join().unwrap())
            }
            _ => Observation::Kept(sent),
        };
        self.observations.push(observation);
        tensor.clone()
    }

    fn observe_one_of(&mut self, what: &str, module: &impl Module) {
        if self.below(4) != 1 {
            return;
        }
        let tensors = module.named_tensors();
        let floats = Vec::from_iter(tensors.iter().filter(|(_, tensor)| tensor.dtype().is_float()));
        if let Some((name, tensor)) = floats.get(self.below(floats.len())) {
            drop(self.observe(&format!("{what} {name}"), tensor));
        }
    }

    fn loss(&mut self, recipe: Recipe, members: &mut [Member], x: &Tensor, target: &Tensor) -> Tensor {
        let number = 1.0 + recipe.of(Choice::Number, 4) as f64 / 4.0;
        let observed = self.below(members.len());
        let mut total = Tensor::new(0f64);
        for (position, member) in members.iter_mut().enumerate() {
            let mut y = member.hidden.forward(x);
            y = member.batch_norm.as_mut().map_or(y.clone(), |norm| norm.forward(&y));
            y = [Tensor::tanh, Tensor::sigmoid, Tensor::sin][recipe.of(Choice::Activation, 3)](&y);
            y = member.layer_norm.as_ref().map_or(y.clone(), |norm| norm.forward(&y));
            if position == observed {
                y = self.observe("an activation", &y);
            }
            if position == 0 && recipe.has(Choice::Detached) {
                y = y.detach();
            }
            y = wrapped(recipe.of(Choice::Wrapper, 7), &member.out, &y, number);
            let y = if recipe.has(Choice::SwappedOperands) { x - y } else { y - x } * number;
            total += match recipe.of(Choice::Loss, 4) {
                0 => mse_loss(&y, target, Reduction::Mean),
                1 => mse_loss(&y, target, Reduction::Sum),
                2 => cross_entropy(&y, &target.argmax(-1)),
                _ => CrossEntropy::default().reduction(Reduction::Sum).loss(&y, &target.argmax(-1)),
            };
        }
        self.observe("the loss", &total)
    }

    fn gradients(&mut self, recipe: Recipe, members: &mut Vec<Member>) -> Gradients {
        let shape = [4 + recipe.of(Choice::Rows, 3), WIDTH];
        let (x, target) = (self.data(&shape), self.data(&shape));
        let (loss, gradients) = value_and_grad(members, |members| self.loss(recipe, members, &x, &target));
        drop(self.observe("the returned loss", &loss));
        self.observe_one_of("the gradient of", &gradients);
        gradients
    }
}

/// `layer.forward(x)`, or something near it, by way of each kind of entry that a tape can have.
fn wrapped(wrapper: usize, layer: &Linear, x: &Tensor, number: f64) -> Tensor {
    match wrapper {
        1 => layer.forward(x).with_grad([&layer.forward(x)], move |grad, _| [grad * number]),
        2 => recompute(|| layer.forward(x).tanh()),
        3 => scan(&x.i(0), x, |state, row| ((layer.forward(&state) + row).tanh(), state)).1,
        4 => layer.forward(x) + grad(x, |x| layer.forward(x).sin().sum(..)),
        5 => {
            let mut adapted = layer.clone();
            let (_, gradients) = value_and_grad(&mut adapted, |it| it.forward(x).square().mean(..));
            Sgd::new(0.1).momentum(0.5).step(&mut adapted, gradients);
            adapted.forward(x)
        }
        6 => parallel::world().all_reduce(layer.forward(x), ReduceOp::Mean),
        _ => layer.forward(x),
    }
}

struct Training {
    members: Vec<Member>,
    optimizer: AnyOptimizer,
    average: Option<Average<Vec<Member>>>,
    snapshot: Option<(Vec<Member>, AnyOptimizer)>,
    /// An optimizer drops a parameter's state with its last tensor, which must not depend on how long an observer holds one.
    earlier_models: Vec<Vec<Member>>,
    hidden_number: Arc<AtomicU32>,
    norms: usize,
}

impl Training {
    fn new(script: &mut Script) -> Training {
        // Enough members are stored as stacks.
        let count = [1, 2, 3, 24][script.below(4)];
        let norms = script.below(4);
        let hidden_number = Arc::<AtomicU32>::default();
        let kind = script.below(5);
        let optimizer = match kind {
            0 => AnyOptimizer::AdamW(AdamW::new(0.02).eps(1e-4)),
            1 => AnyOptimizer::Sgd(Sgd::new(SGD_RATE)),
            2 => AnyOptimizer::Sgd(Sgd::new(SGD_RATE).momentum(0.9)),
            3 => AnyOptimizer::Muon(Muon::new(0.02)),
            _ => AnyOptimizer::Hidden(Optimizer::custom(Hidden(hidden_number.clone()), 0.02)),
        };
        script.note(format_args!("{count} members with norms {norms}, and optimizer {kind}"));
        let members = Vec::from_iter((0..count).map(|_| script.member(norms)));
        let average = match script.below(4) {
            1 => Some(Average::equal(&members)),
            2 => Some(Average::exponential(&members, 0.75)),
            _ => None,
        };
        Training {
            members,
            optimizer,
            average,
            snapshot: None,
            earlier_models: Vec::new(),
            hidden_number,
            norms,
        }
    }

    /// Changes the model or the optimizer between two steps.
    fn disturb(&mut self, script: &mut Script) {
        self.earlier_models.push(self.members.clone());
        let change = script.below(13);
        let position = script.below(self.members.len());
        script.note(format_args!("  change {change} at member {position}"));
        let member = &mut self.members[position];
        match change {
            0 => self.members.swap(0, position),
            1 => self.members.insert(position, script.member(self.norms)),
            2 if position > 0 => drop(self.members.remove(position)),
            2 | 3 => member.out.weight = member.out.weight.clamp(-0.5, 0.5),
            4 => member.out.weight = script.data(&[WIDTH, WIDTH]),
            5 => member.out.bias = member.out.bias.is_none().then(|| script.data(&[WIDTH])),
            6 => member.set_training(script.below(2) == 1),
            7 => self.snapshot = Some((self.members.clone(), self.optimizer.clone())),
            8 => {
                if let Some((members, optimizer)) = self.snapshot.clone() {
                    self.members = members;
                    self.optimizer = if script.below(2) == 0 { optimizer } else { self.optimizer.clone() };
                }
            }
            9 => {
                let decay = script.below(3) as f64 / 8.0;
                each!(&mut self.optimizer, |it| *it = it.clone().weight_decay(decay));
            }
            10 => each!(&mut self.optimizer, |it| it.set_learning_rate(SGD_RATE / 2.0)),
            11 => {
                // Only the first group can be sure of a parameter.
                let group = Group::new(|name| name.ends_with("hidden.weight")).rate_scale(0.5);
                if !script.log.contains("a group") {
                    each!(&mut self.optimizer, |it| *it = it.clone().group(group));
                    script.note(format_args!("  a group"));
                }
            }
            _ => {
                self.hidden_number.fetch_add(1, Relaxed);
                if let AnyOptimizer::Sgd(sgd) = &mut self.optimizer {
                    *sgd = sgd.clone().momentum(script.below(2) as f64 / 2.0).nesterov(script.below(2) == 1);
                }
            }
        }
    }

    fn step(&mut self, script: &mut Script, recipe: Recipe) {
        let mut gradients = script.gradients(recipe, &mut self.members);
        if recipe.has(Choice::Accumulate) {
            gradients += script.gradients(recipe, &mut self.members);
        }
        if parallel::world().size() > 1 {
            parallel::world().average_gradients(&mut gradients);
        }
        if recipe.has(Choice::Freeze) {
            gradients.retain(|name| !name.starts_with("0.hidden"));
        }
        if recipe.has(Choice::Scale) {
            gradients.scale(1.0 / (1 + recipe.of(Choice::Number, 4)) as f64);
        }
        if recipe.has(Choice::Clip) {
            let norm = gradients.clip_norm(0.5 + recipe.of(Choice::Number, 4) as f64);
            drop(script.observe("the norm", &norm));
        }
        if let Some((_, last)) = gradients.iter_mut().last().filter(|_| recipe.has(Choice::EditGradient)) {
            *last = last.tanh();
        }
        each!(&mut self.optimizer, |it| {
            if script.is_reference {
                it.visit_mut(&mut Default::default(), &mut |_, _| {});
            }
            it.step(&mut self.members, gradients);
        });
        if let Some(average) = &mut self.average {
            average.update(&self.members);
        }
        self.observe(script);
        if !recipe.has(Choice::SkipMarkStep) {
            mark_step().unwrap();
            self.observe(script);
        }
    }

    fn observe(&self, script: &mut Script) {
        script.observe_one_of("the model's", &self.members);
        each!(&self.optimizer, |it| script.observe_one_of("the optimizer's", it));
    }

    /// All its floats, in one vector.
    fn flattened(&self) -> Tensor {
        let mut tensors = self.members.named_tensors();
        tensors.extend(self.average.named_tensors());
        tensors.extend(each!(&self.optimizer, |it| it.named_tensors()));
        Tensor::cat(tensors.iter().map(|(_, tensor)| tensor.cast(DType::F64).reshape(tensor.numel())), 0)
    }
}

/// What the loop observed, its final state last, and what it did.
fn train(bytes: &[u8], is_reference: bool) -> (Vec<Vec<f64>>, String) {
    let mut script = Script {
        bytes: Unstructured::new(bytes.get(1..).unwrap_or_default()),
        draws: xxh3_64_with_seed(bytes, parallel::world().rank() as u64),
        is_reference,
        observations: Vec::new(),
        log: String::new(),
    };
    let mut training = Training::new(&mut script);
    let mut recipe = Recipe::default();
    for step in 0..STEPS {
        script.note(format_args!("step {step}"));
        let before = recipe;
        let surprise = if step == 0 { 2 } else { script.below(8) };
        for _ in 0..[0, 1, 3, 1, 0, 0, 0, 0][surprise] {
            let choice = CHOICES[script.below(CHOICES.len())];
            recipe.0[choice as usize] += 1 + script.below(7);
            script.note(format_args!("  {choice:?} becomes {}", recipe.0[choice as usize]));
        }
        if surprise == 4 || surprise == 5 {
            training.disturb(&mut script);
        }
        training.step(&mut script, recipe);
        if surprise == 3 {
            recipe = before;
        }
    }
    script.observations.push(Observation::Kept(training.flattened()));
    let read = |observation| match observation {
        Observation::Read(values) => values,
        Observation::Kept(tensor) => tensor.to_vec().unwrap(),
        Observation::OnAThread(thread) => thread.join().unwrap(),
    };
    (script.observations.into_iter().map(read).collect(), script.log)
}
