//! What must hold for any bytes. Each function is a property test and a fuzz target.

use arbitrary::Unstructured;
use markstep::internals::*;
use markstep::{BackendKind, Config, DType, RewriteLevel, Runtime, Tensor, mark_step};

use super::generate::{self, Generator, Program, Values};
use super::generate_ops::Kind;

/// Without the disk cache, so that compiles are real and can be counted. `MARKSTEP_BACKEND=xla-rs` replaces PJRT.
pub fn config(backend: BackendKind) -> Config {
    let mut config = Config::from_env().unwrap();
    let is_replaced = (backend, config.backend) == (BackendKind::Pjrt, BackendKind::XlaRs);
    (config.backend, config.cache_dir) = (if is_replaced { BackendKind::XlaRs } else { backend }, None);
    config
}

pub fn runtime(backend: BackendKind, change: impl FnOnce(&mut Config)) -> Runtime {
    let mut config = config(backend);
    change(&mut config);
    Runtime::new(config).unwrap()
}

impl Program {
    /// The outputs of `graph`, which takes this program's inputs.
    pub fn interpret(&self, graph: &Graph) -> Vec<Literal> {
        interpret(graph, &self.inputs.iter().collect::<Vec<_>>(), &self.scalars).unwrap()
    }

    pub fn compare(&self, actual: &[Literal], level: Match) -> Result<(), String> {
        let expected = self.interpret(&self.graph);
        assert_eq!(expected.len(), actual.len());
        let numbers = |literal: &Literal| literal.numbers().map(Number::as_f64).collect::<Vec<_>>();
        expected.iter().zip(actual).zip(&self.graph.outputs).try_for_each(|((expected, actual), id)| {
            let error = || format!("{id} is {:?}, not {:?}", numbers(actual), numbers(expected));
            agree(expected, actual, level).then_some(()).ok_or_else(error)
        })
    }

    pub fn run(&self, runtime: &Runtime) -> Vec<Literal> {
        run(runtime, &self.graph, &self.inputs, &self.scalars)
            .unwrap_or_else(|error| panic!("{error}\n{}", self.graph))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Match {
    /// The same bits, or both NaN.
    Bits,
    /// As `Bits`, but the two zeros are equal.
    Value,
}

pub fn agree(a: &Literal, b: &Literal, level: Match) -> bool {
    a.ty() == b.ty()
        && a.numbers().zip(b.numbers()).all(|pair| match pair {
            (Number::Float(a), Number::Float(b)) if a.is_nan() || b.is_nan() => a.is_nan() && b.is_nan(),
            (Number::Float(a), Number::Float(b)) if level == Match::Bits => a.to_bits() == b.to_bits(),
            (a, b) => a == b,
        })
}

fn assert_outputs(program: &Program, actual: &[Literal], level: Match) {
    program.compare(actual, level).unwrap_or_else(|error| panic!("{error} in\n{}", program.graph));
}

/// Checks every equality that the rules find, not only those that the extractor takes.
pub fn assert_rules_hold(program: &Program, rules: &[&rules::Rule], level: Match) {
    let pairs = equalities(&program.graph, rules);
    for (outputs, ids) in program.interpret(&pairs).chunks(2).zip(pairs.outputs.chunks(2)) {
        assert!(
            agree(&outputs[0], &outputs[1], level),
            "{} and {} differ in\n{pairs}\nfrom\n{}",
            ids[0],
            ids[1],
            program.graph
        );
    }
}

pub fn rewritten_equals_original(bytes: &[u8]) {
    for (level, values, matching) in [
        (RewriteLevel::Exact, Values::Any, Match::Bits),
        (RewriteLevel::Default, Values::Finite, Match::Value),
    ] {
        let program = generate::program(bytes, values, 12);
        let (rewritten, report) = rewrite(&program.graph, level, &Target::CPU);
        assert!(report.cost_after_ns <= report.cost_before_ns, "{report:?} for\n{}", program.graph);
        assert_eq!(rewritten, rewrite(&program.graph, level, &Target::CPU).0, "rewriting must be repeatable");
        assert_outputs(&program, &program.interpret(&rewritten), matching);
        assert_outputs(
            &program,
            &program.interpret(&canonicalize(&program.graph, level, &Target::CPU)),
            matching,
        );
        assert_outputs(&program, &program.interpret(&inline(&program.graph, &|_| false)), Match::Bits);
        assert_rules_hold(
            &program,
            &rules::all().filter(|rule| rule.level <= level).collect::<Vec<_>>(),
            matching,
        );
    }
}

/// Reads a function of the latest value on both sides of a product, as an activation and its gradient do.
fn gated_product(generator: &mut Generator) -> Option<Id> {
    let x = *generator.pool.last()?;
    let ty = generator.ty(x);
    let &width = ty.shape.last()?;
    let gate = generator.push(Op::Binary(Binary::Mul), &[x, x])?;
    let activation = generator.push(Op::Binary(Binary::Add), &[gate, x])?;
    let weight = generator.leaf(Type::new(ty.dtype, &[width, width]))?;
    let product = generator.push(Op::Dot(Dot::over(ty.rank() - 1, 0)), &[activation, weight])?;
    generator.push(Op::Binary(Binary::Mul), &[product, gate])
}

/// Gives whether any value is computed again.
pub fn rematerialized_equals_original(bytes: &[u8]) -> bool {
    let mut generator = Generator::new(bytes, Values::Any);
    for _ in 0..5 {
        generator.grow(6);
        gated_product(&mut generator);
    }
    let program = generator.finish();
    let graph = rematerialize(&program.graph, &Target { min_fused_bytes: 8, ..Target::ACCELERATOR });
    assert_outputs(&program, &program.interpret(&graph), Match::Bits);
    let barriers = |graph: &Graph| graph.iter().filter(|(_, node)| node.op == Op::Barrier).count();
    barriers(&graph) > barriers(&program.graph)
}

/// Gives whether any product is fused.
pub fn fused_equals_original(bytes: &[u8]) -> bool {
    let mut generator = Generator::new(bytes, Values::Any);
    generator.kinds =
        &[Kind::Ring, Kind::Ring, Kind::Convert, Kind::Unary, Kind::Select, Kind::Reshape, Kind::Binary];
    let rank = 2 + generator.below(2);
    let rows = Type { dtype: DType::BF16, shape: generator.sizes(rank) };
    let width = rows.shape[rank - 1];
    for _ in 0..2 {
        let Some(x) = generator.like(&rows) else { return false };
        let Some(weight) = generator.leaf(Type::new(rows.dtype, &[width, width])) else { return false };
        let side = generator.below(2);
        generator.push(Op::Dot(Dot::over(rank - 1, side)), &[x, weight]);
        generator.grow(5);
    }
    let program = generator.finish();
    let limits = FusionLimits { min_elements: 1, min_side: 1, min_row: 1 };
    let graph = fuse_epilogues(&program.graph, &Target::gpu([9, 0]), limits);
    assert_outputs(&program, &program.interpret(&graph), Match::Bits);
    graph.callees().any(|function| function.name == Function::FUSED_PRODUCT)
}

/// A target on which even the smallest repeats are worth rolling, or cutting out.
pub fn with_slow_compiles(mut target: Target) -> Target {
    target.rates.compile_op_ns *= 1_000;
    target.rates.launch_ns *= 100;
    target
}

/// The step's segments on such a CPU, with nothing rewritten.
pub fn cut(mut step: Step, parameter_limit: usize) -> Cut {
    let target = Target { parameter_limit, ..with_slow_compiles(Target::CPU.with_kernels()) };
    Pipeline::new(&target, RewriteLevel::Off).on_step(&mut step)
}

fn assert_cut_equals_uncut(program: &Program, limit: usize) {
    for segment in cut(step_of(&program.graph), limit).segments {
        let widths = [segment.graph.parameter_count(), segment.graph.outputs.len()];
        assert!(
            widths.iter().all(|&width| width <= limit),
            "{widths:?} is past the limit of {limit} in\n{}",
            program.graph
        );
    }
    let runtime = runtime(BackendKind::Interpreter, |config| {
        *config = with_target(config.clone(), with_slow_compiles);
        (config.parameter_limit, config.rewrite) = (limit, RewriteLevel::Off)
    });
    assert_outputs(program, &program.run(&runtime), Match::Bits);
}

pub fn cut_equals_uncut(bytes: &[u8]) {
    let Some((&limit, bytes)) = bytes.split_first() else { return };
    assert_cut_equals_uncut(&generate::program(bytes, Values::Any, 120), 8 + usize::from(limit % 24));
}

/// Many copies of up to three blocks, side by side or chained, in any order and with some copies altered.
pub fn planted_repeats(bytes: &[u8]) -> Program {
    let (plan, blocks) = bytes.split_at(bytes.len() / 4);
    let mut plan = Unstructured::new(plan);
    let mut choose = |count: usize| plan.choose_index(count).unwrap_or(0);
    let (kinds, is_chain, copies, ops) = (1 + choose(3), choose(2) == 1, 10 + choose(40), 4 + choose(24));
    let sources: Vec<Vec<u8>> = (0..copies)
        .map(|_| {
            let mut source = blocks[choose(kinds) * blocks.len() / 3..].to_vec();
            if choose(16) == 15 && !source.is_empty() {
                let position = choose(source.len().min(8 * ops));
                source[position] ^= 1;
            }
            source
        })
        .collect();
    let (mut generator, carried) = (Generator::new(&[], Values::Any), Type::new(DType::F32, &[3, 2]));
    let shared = generator.input(carried.clone(), true).unwrap();
    let mut total = shared;
    for source in &sources {
        (generator.bytes, generator.pool) =
            (Unstructured::new(source), vec![shared, if is_chain { total } else { shared }]);
        generator.grow(ops);
        let mut join = || {
            let last = generator.push(Op::Convert(DType::F32), &[*generator.pool.last()?])?;
            let sum =
                generator.push(Op::Reduce(Reduction::Sum, Axes::all(generator.ty(last).rank())), &[last])?;
            let spread = generator
                .push(Op::Broadcast { axes: Axes::default(), shape: carried.shape.clone() }, &[sum])?;
            generator.push(Op::Binary(Binary::Max), &[total, spread])
        };
        total = join().expect("any value can be summed");
    }
    generator.bytes = Unstructured::new(&[]);
    generator.finish()
}

pub fn cut_repeats_equal_uncut(bytes: &[u8]) {
    let Some((&limit, bytes)) = bytes.split_first() else { return };
    assert_cut_equals_uncut(&planted_repeats(bytes), [3_200, 8, 3_200, 13, 50][usize::from(limit % 5)]);
}

pub fn text_round_trips(bytes: &[u8]) {
    let graph = generate::program(bytes, Values::Any, 30).graph;
    assert_eq!(graph.to_string().parse(), Ok(graph));
}

/// Whatever parses prints as something that parses to the same.
pub fn parser_accepts_only_valid_graphs(text: &str) {
    if let Ok(graph) = text.parse::<Graph>() {
        assert_eq!(graph.to_string().parse(), Ok(graph));
    }
}

/// A changed entry of the disk cache is a miss, never other bytes.
pub fn damaged_entries_miss(bytes: &[u8]) {
    let Ok((key, program, edits, length)) =
        Unstructured::new(bytes).arbitrary::<(u128, Vec<u8>, Vec<(u16, u8)>, u16)>()
    else {
        return;
    };
    let entry = disk::encode(key, &program);
    assert_eq!(disk::decode(key, &entry), Some(&program[..]));
    assert_eq!(disk::decode(key ^ 1, &entry), None);
    let mut damaged = entry.clone();
    edits.iter().for_each(|&(position, flip)| damaged[usize::from(position) % entry.len()] ^= flip);
    if length % 2 == 1 {
        damaged.resize(usize::from(length / 2) % (2 * entry.len()), 0);
    }
    assert!(damaged == entry || disk::decode(key, &damaged).is_none());
}

/// Any sequence of recording, cloning, dropping, reading and stepping gives what eager arithmetic gives. This
/// is what a wrong cache key or an unsafe donation would break.
pub fn lazy_equals_eager(runtime: &Runtime, bytes: &[u8]) {
    const SLOTS: usize = 5;
    let fresh = |value: i64| (Tensor::new([value, 1 - value]), [value, 1 - value]);
    let mut slots: Vec<(Tensor, [i64; 2])> = (0..SLOTS as i64).map(fresh).collect();
    runtime.enter(|| {
        // Repeating the script makes later rounds hit the cache with other values and other handles alive.
        for round in 0..3 {
            for &[action, to, a, b] in bytes.as_chunks().0.iter().take(24) {
                let number = i64::from(b) + round;
                let ([to, a, b], zip) = (
                    [to, a, b].map(|slot| usize::from(slot) % SLOTS),
                    |f: fn(i64, i64) -> i64, x: [i64; 2], y: [i64; 2]| [f(x[0], y[0]), f(x[1], y[1])],
                );
                let ((x, xs), (y, ys)) = (&slots[a], &slots[b]);
                slots[to] = match action % 10 {
                    0 | 1 => (x + y, zip(i64::wrapping_add, *xs, *ys)),
                    2 => (x * y, zip(i64::wrapping_mul, *xs, *ys)),
                    3 => (x - number, zip(i64::wrapping_sub, *xs, [number; 2])),
                    4 => (x.i(number % 2).expand(2), [xs[number as usize % 2]; 2]),
                    5 => (
                        x.slice_update(0, number % 2, &y.i(..1)),
                        if number % 2 == 0 { [ys[0], xs[1]] } else { [xs[0], ys[0]] },
                    ),
                    6 => slots[a].clone(),
                    7 => fresh(number),
                    8 => {
                        assert_eq!(x.to_vec::<i64>().unwrap(), xs);
                        continue;
                    }
                    _ => {
                        mark_step().unwrap();
                        continue;
                    }
                };
            }
        }
        mark_step().unwrap();
        slots.iter().for_each(|(tensor, values)| assert_eq!(tensor.to_vec::<i64>().unwrap(), values));
    });
}
