//! Each transform against the plain code that it stands for.

use std::sync::{Arc, LazyLock};

use arbitrary::Unstructured;
use markstep::internals::*;
use markstep::{BackendKind, DType, RewriteLevel, Runtime, Tensor, vjp};

use super::generate::{Generator, Program, Values};
use super::generate_ops::{EVERY_KIND, Kind};
use super::properties::{Match, agree, runtime};
use super::scripts;

/// From an `f64` tensor to one of the same shape.
pub type Function = Arc<dyn Fn(&Tensor) -> Tensor + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transform {
    Grad,
    Jvp,
    Vmap,
    Jit,
    Scan,
    Remat,
    ReverseScan,
    Cond,
    While,
}

use Transform as T;

pub const TRANSFORMS: [Transform; 9] =
    [T::Grad, T::Jvp, T::Vmap, T::Jit, T::Scan, T::Remat, T::ReverseScan, T::Cond, T::While];

/// 1, -2, 3 and so on, in the shape of `x`.
pub fn ramp(x: &Tensor) -> Tensor {
    let numbers =
        (0..x.numel()).map(|index| (1 + index % 3) as f64 * if index % 2 == 0 { 1.0 } else { -1.0 });
    Tensor::new(numbers.collect::<Vec<f64>>()).reshape(x.shape())
}

fn rows(x: &Tensor) -> Tensor {
    Tensor::stack([x, &(x + 1), &-x], 0)
}

/// Each row counts differently, so that their order shows.
fn total(rows: &Tensor) -> Tensor {
    rows.i(0) + rows.i(1) * 2 - rows.i(2)
}

/// Keeps a carry small and whole, and has the derivative 1.
fn wrapped(x: Tensor) -> Tensor {
    &x - (x.detach() / 8.0 + 0.001).round() * 8.0
}

fn is_positive(x: &Tensor) -> Tensor {
    x.sum(..).gt(0.25)
}

impl Transform {
    pub fn apply(self, f: Function) -> Function {
        match self {
            T::Grad => Arc::new(move |x| markstep::grad(x, |x| (f(x) * ramp(x)).sum(..))),
            T::Jvp => Arc::new(move |x| markstep::jvp(x, &ramp(x), |x| f(x)).1),
            T::Vmap => Arc::new(move |x| total(&markstep::vmap(&rows(x), |row| f(row)))),
            T::Jit => Arc::new(markstep::jit(move |x| f(x))),
            T::Remat => Arc::new(move |x| {
                let f = f.clone();
                markstep::remat(x.clone(), move |x| f(x))
            }),
            T::Scan | T::ReverseScan => Arc::new(move |x| {
                let step = |carry: Tensor, row: Tensor| (wrapped(f(&carry) + &row), carry * row + x);
                let scan = if self == T::Scan { markstep::scan } else { markstep::scan_reverse };
                let (last, outputs) = scan(x, &rows(x), step);
                last + total(&outputs)
            }),
            T::Cond => Arc::new(move |x| markstep::cond(&is_positive(x), || f(x), || x * x)),
            T::While => Arc::new(move |x| {
                let start = (is_positive(x).cast(DType::I32), x.clone());
                markstep::while_loop(
                    &start,
                    |(count, _)| count.lt(2),
                    |(count, y)| (count + 1, wrapped(f(&y) + x)),
                )
                .1
            }),
        }
    }

    /// The same with nothing but loops on the host and reverse-mode gradients.
    pub fn plain(self, f: Function) -> Function {
        match self {
            T::Grad => self.apply(f),
            T::Jvp => Arc::new(move |x| {
                let (y, pullback) = vjp(std::slice::from_ref(x), |x| f(&x[0]));
                markstep::grad(&y.zeros_like(), |gradient| (&pullback(gradient)[0] * ramp(x)).sum(..))
            }),
            T::Vmap => Arc::new(move |x| total(&Tensor::stack([0, 1, 2].map(|row| f(&rows(x).i(row))), 0))),
            T::Jit | T::Remat => f,
            T::Scan | T::ReverseScan => Arc::new(move |x| {
                let (mut carry, mut outputs) = (x.clone(), vec![x.clone(); 3]);
                for index in if self == T::Scan { [0, 1, 2] } else { [2, 1, 0] } {
                    let row = rows(x).i(index);
                    (carry, outputs[index]) = (wrapped(f(&carry) + &row), carry * row + x);
                }
                carry + total(&Tensor::stack(outputs, 0))
            }),
            T::Cond => Arc::new(move |x| is_positive(x).if_else(f(x), x * x)),
            T::While => Arc::new(move |x| {
                let once = wrapped(f(x) + x);
                is_positive(x).if_else(&once, wrapped(f(&once) + x))
            }),
        }
    }
}

/// `chain` is innermost first. Reverse mode cannot go through a `while_loop`.
pub fn is_possible(chain: &[Transform]) -> bool {
    !chain.iter().skip_while(|&&it| it != T::While).any(|&it| it == T::Grad)
}

static XLA: LazyLock<Runtime> =
    LazyLock::new(|| runtime(BackendKind::Pjrt, |config| config.cache_entries = 16));

/// One input in sixteen goes to XLA, which takes far longer.
fn runtime_for(choice: u8) -> Runtime {
    let limited =
        |config: &mut markstep::Config| config.parameter_limit = [3_200, 8, 12][usize::from(choice % 3)];
    if choice % 16 == 15 { XLA.clone() } else { runtime(BackendKind::Interpreter, limited) }
}

/// Up to three transforms of random tensor code give what plain code gives.
pub fn transformed_equals_plain(bytes: &[u8]) {
    let Some((&[choice, shape, a, b, c], bytes)) = bytes.split_first_chunk() else { return };
    let chain: Vec<Transform> =
        [a, b, c].iter().filter_map(|&it| TRANSFORMS.get(usize::from(it % 10)).copied()).collect();
    if !is_possible(&chain) {
        return;
    }
    let (bytes, shape) = (bytes.to_vec(), [&[3][..], &[2, 3], &[4, 1], &[2, 2, 3]][usize::from(shape % 4)]);
    let f: Function = Arc::new(move |x| scripts::function(&bytes, x));
    let [transformed, plain] =
        [Transform::apply, Transform::plain].map(|how| chain.iter().fold(f.clone(), |f, &it| how(it, f)));
    let (runtime, reference) = (runtime_for(choice), runtime_for(0));
    // The second call meets the traces and the caches with other values.
    for shift in [0.0, -1.0] {
        let x = ramp(&Tensor::zeros(shape)) + shift;
        let actual: Vec<f64> = runtime.enter(|| transformed(&x).to_vec().unwrap());
        let expected: Vec<f64> = reference.enter(|| plain(&x).to_vec().unwrap());
        assert_whole_numbers_agree(&actual, &expected, &chain);
    }
}

/// They are exact, unless the derivatives grow very large.
fn assert_whole_numbers_agree(actual: &[f64], expected: &[f64], program: &dyn std::fmt::Debug) {
    let tolerance = 1e-12 * expected.iter().fold(0f64, |largest, it| largest.max(it.abs()));
    for (place, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!(
            (actual - expected).abs() <= tolerance,
            "{program:?} gives {actual} at {place}, not {expected}"
        );
    }
}

pub fn program_with_control_flow(bytes: &[u8], values: Values) -> Program {
    static KINDS: LazyLock<Vec<Kind>> =
        LazyLock::new(|| [EVERY_KIND, &[Kind::ControlFlow; 6], &[Kind::Update; 2]].concat());
    let mut generator = Generator::new(bytes, values);
    generator.kinds = &KINDS;
    generator.grow(10);
    generator.finish()
}

/// Loops and branches keep their results through the text form and through every pass.
pub fn control_flow_survives_the_pipeline(bytes: &[u8]) {
    let Some((&choice, bytes)) = bytes.split_first() else { return };
    let program = program_with_control_flow(bytes, Values::Finite);
    assert_eq!(program.graph.to_string().parse().as_ref(), Ok(&program.graph));
    let runtime = runtime_for(choice);
    program
        .compare(&program.run(&runtime), Match::Value)
        .unwrap_or_else(|error| panic!("{error} in\n{}", program.graph));

    let program = program_with_control_flow(bytes, Values::Any);
    let runtime = self::runtime(BackendKind::Interpreter, |it| {
        (it.parameter_limit, it.rewrite) = (8, RewriteLevel::Exact)
    });
    program
        .compare(&program.run(&runtime), Match::Bits)
        .unwrap_or_else(|error| panic!("{error} in\n{}", program.graph));
    assert!(runtime.metrics().max_segment_inputs.max(runtime.metrics().max_segment_outputs) <= 8);
}

/// A random graph, with any of its inputs batched, gives each row what that row gives alone.
pub fn batched_equals_looped(bytes: &[u8]) {
    let Some((choices, bytes)) = bytes.split_first_chunk::<24>() else { return };
    let (mut choices, mut data) = (Unstructured::new(choices), Generator::new(&[], Values::Any));
    let program = program_with_control_flow(bytes, Values::Any);
    let size = [3, 2, 1, 0][choices.choose_index(4).unwrap_or(0)];
    let is_batched: Vec<bool> = program.inputs.iter().map(|_| choices.choose_index(3) != Ok(1)).collect();
    let mut rows = vec![program.clone(); size];
    for (input, _) in
        rows.iter_mut().flat_map(|row| row.inputs.iter_mut().zip(&is_batched)).filter(|it| *it.1)
    {
        data.input(input.ty().clone(), false).expect("the program has one like it");
        input.clone_from(&data.program.inputs[data.program.inputs.len() - 1]);
    }
    let stacked = |like: &Literal, rows: Vec<&Literal>| {
        Literal::from_bits(like.ty().stacked(size), rows.into_iter().flat_map(Literal::bits)).unwrap()
    };
    let input = |(number, own): (usize, &Literal)| match is_batched[number] {
        true => stacked(own, rows.iter().map(|row| &row.inputs[number]).collect()),
        false => own.clone(),
    };
    let (graph, outputs) = batch(&program.graph, size, &is_batched).unwrap();
    let batched =
        Program { inputs: program.inputs.iter().enumerate().map(input).collect(), ..program.clone() };
    let expected: Vec<Vec<Literal>> = rows.iter().map(|row| row.interpret(&row.graph)).collect();
    for (number, (actual, alone)) in
        batched.interpret(&graph).iter().zip(program.interpret(&program.graph)).enumerate()
    {
        let each = expected.iter().map(|row| &row[number]).collect();
        let expected = if outputs[number] { stacked(&alone, each) } else { alone };
        assert!(
            agree(actual, &expected, Match::Value),
            "output {number} of {is_batched:?} in\n{}\n{graph}",
            program.graph
        );
    }
}

/// Products and sums of earlier values, each `[2, 64]`. It starts from two states and two rows, and gives the last three.
fn cell(code: &[u8], weights: &[Tensor], mut values: Vec<Tensor>) -> [Tensor; 3] {
    for &[op, a, b] in code.as_chunks().0 {
        let weight = &weights[usize::from(b) % weights.len()];
        let [a, b] = [a, b].map(|it| &values[usize::from(it) % values.len()]);
        values.push(wrapped(match op % 8 {
            0 | 1 => a.matmul(weight),
            2 => a.linear(weight, None) + b,
            3 => a.matmul(&(weight * weight).t()),
            4 => a.matmul(&b.t()).matmul(a),
            5 => a.reshape([2, 1, 64]).matmul(&weight.expand([2, 64, 64])).squeeze(1),
            6 => a * weight.sum(0),
            _ => a + b,
        }));
    }
    std::array::from_fn(|back| values[values.len() - 1 - back].clone())
}

/// A random recurrent network, whose products are large enough to be hoisted, has the value and gradients of its plain loop.
pub fn scanned_equals_looped(bytes: &[u8]) {
    let Some((&[choice, flags], code)) = bytes.split_first_chunk() else { return };
    let (code, length, is_reversed) =
        (&code[..code.len().min(15)], 2 + usize::from(flags % 2), flags & 2 > 0);
    let numbers = |seed: usize, shape: &[usize]| {
        let number = |index: usize| ((index + seed).pow(2) * 48_271 % 65_521 % 3) as f64 - 1.0;
        Tensor::from_slice(&Vec::from_iter((0..shape.iter().product()).map(number)), shape)
    };
    // The carry also adds up products, which nothing in the loop reads unless the flag says so.
    type Carry = [Tensor; 3];
    let step = |weights: &[Tensor], [first, second, total]: Carry, [x, y]: [Tensor; 2]| {
        let [first, second, mut output] = cell(code, weights, vec![x, first, y.clone(), second]);
        let total = total + first.t().matmul(&y) + output.t().matmul(&second).t();
        if flags & 12 == 12 {
            output += total.i(..2);
        }
        ([first, second, total], output)
    };
    let scanned = |weights: &[Tensor], start: Carry, xs: [Tensor; 2]| {
        let scan = if is_reversed { markstep::scan_reverse } else { markstep::scan };
        scan(&start, &xs, |carry, rows| step(weights, carry, rows))
    };
    let looped = |weights: &[Tensor], mut carry: Carry, xs: [Tensor; 2]| {
        let mut outputs = vec![Tensor::zeros(()); length];
        for row in (0..length).map(|row| if is_reversed { length - 1 - row } else { row }) {
            (carry, outputs[row]) = step(weights, carry, xs.each_ref().map(|x| x.i(row)));
        }
        (carry, Tensor::stack(outputs, 0))
    };
    type Run<'a> = &'a dyn Fn(&[Tensor], Carry, [Tensor; 2]) -> (Carry, Tensor);
    let results = |run: Run| {
        let mut inputs = (
            [1, 2].map(|seed| numbers(seed, &[64, 64])),
            [numbers(3, &[2, 64]), numbers(4, &[2, 64]), numbers(5, &[64, 64])],
            [6, 7].map(|seed| numbers(seed, &[length, 2, 64])),
        );
        let (loss, grads) = markstep::value_and_grad(&mut inputs, |(weights, start, xs)| {
            let (last, outputs) = run(weights, start.clone(), xs.clone());
            last.iter().chain([&outputs]).map(|it| (it * numbers(8, it.shape())).sum(..)).sum()
        });
        // A gradient of zeros may be absent.
        let gradient =
            |(name, like): (String, Tensor)| grads.get(&name).cloned().unwrap_or(like.zeros_like());
        let all = markstep::Module::named_tensors(&inputs).into_iter().map(gradient).chain([loss]);
        Tensor::cat(all.map(|it| it.reshape(-1)), 0).to_vec::<f64>().unwrap()
    };
    let actual = runtime_for(choice).enter(|| results(&scanned));
    assert_whole_numbers_agree(&actual, &runtime_for(0).enter(|| results(&looped)), &code);
}
