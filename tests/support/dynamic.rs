//! Programs whose masks, wiring or jobs keep changing, against the same code run as it was recorded.
//!
//! They compute in `f64` on numbers near 1, so any order of summing gives nearly the same.

use arbitrary::Unstructured;
use markstep::parallel::{JobError, Jobs};
use markstep::prelude::*;
use markstep::{BackendKind, Runtime, value_and_grad_aux};

use super::properties::runtime;

const WIDTH: usize = 3;
const WORDS: usize = 5;

/// Gives choices from its bytes, and then from a generator, so that a short input still makes a large program.
#[derive(Clone)]
pub struct Choices<'a> {
    bytes: &'a [u8],
    state: u64,
}

impl Choices<'_> {
    pub fn new(bytes: &[u8]) -> Choices<'_> {
        Choices { bytes, state: Unstructured::new(bytes).arbitrary().unwrap_or(0) }
    }

    pub fn below(&mut self, count: usize) -> usize {
        self.state =
            self.state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        let drawn = (self.state >> 33) as usize;
        self.bytes.split_off_first().map_or(drawn, |&byte| byte.into()) % count
    }

    fn chance(&mut self, one_in: usize) -> bool {
        self.below(one_in) == 0
    }

    fn floats(&mut self, shape: &[usize]) -> Tensor {
        let elements = Vec::from_iter((0..shape.iter().product()).map(|_| self.below(17) as f64 / 8.0 - 1.0));
        Tensor::from_slice(&elements, shape)
    }

    fn integers(&mut self, len: usize, count: usize) -> Tensor {
        Tensor::from_slice(&Vec::from_iter((0..len).map(|_| self.below(count) as i64)), len)
    }
}

module! {
    #[derive(Clone)]
    struct Model { table: Tensor, start: Tensor, layers: Vec<Linear> }
}

impl Model {
    fn new(layers: usize, choices: &mut Choices) -> Model {
        let mut model = Model {
            table: Tensor::zeros([WORDS, WIDTH]),
            start: Tensor::zeros([1, WIDTH]),
            layers: (0..layers).map(|_| Linear::new(WIDTH, WIDTH)).collect(),
        };
        model.visit_mut(&mut Default::default(), &mut |_, tensor| *tensor = choices.floats(tensor.shape()));
        model
    }
}

/// What a run has read.
#[derive(Default)]
struct Readings(Vec<(String, Vec<f64>)>);

impl Readings {
    fn read(&mut self, name: &str, tensor: &Tensor) {
        self.0.push((format!("{name} {:?}", tensor.shape()), tensor.to_vec().unwrap()));
    }

    #[track_caller]
    fn assert_equal(&self, expected: &Readings) {
        assert_eq!(self.0.len(), expected.0.len());
        for (number, ((name, actual), (expected_name, expected))) in
            self.0.iter().zip(&expected.0).enumerate()
        {
            let is_close = actual.iter().zip(expected).all(|(a, b)| (a - b).abs() <= 1e-7 * (1.0 + b.abs()));
            assert!(
                name == expected_name && is_close,
                "reading {number}: {name} is {actual:?}, but {expected_name} is {expected:?}"
            );
        }
    }
}

/// A loss, and other tensors that the program keeps.
type Forward = dyn Fn(&Model, &mut Choices) -> (Tensor, Vec<Tensor>);

/// Trains for some steps, or only evaluates, and reads all that it can.
fn equals_recorded(backend: BackendKind, choices: &Choices, layers: usize, steps: usize, forward: &Forward) {
    let run = |runtime: Runtime| {
        let mut choices = choices.clone();
        let mut model = Model::new(layers, &mut choices);
        let mut optimizer = Sgd::new(0.01).momentum(0.5);
        let trains = !choices.chance(4);
        let clips = choices.chance(4);
        let mut readings = Readings::default();
        for _ in 0..steps {
            runtime.enter(|| {
                let (loss, kept) = if trains {
                    let (results, mut grads) =
                        value_and_grad_aux(&mut model, |model| forward(model, &mut choices));
                    if clips {
                        _ = grads.clip_norm(1.0);
                    }
                    optimizer.step(&mut model, grads);
                    results
                } else {
                    forward(&model, &mut choices)
                };
                mark_step().unwrap();
                readings.read("the loss", &loss);
                kept.iter().for_each(|tensor| readings.read("a kept tensor", tensor));
                model.named_tensors().iter().for_each(|(name, tensor)| readings.read(name, tensor));
            });
        }
        readings
    };
    run(runtime(backend, |_| {}))
        .assert_equal(&run(runtime(BackendKind::Interpreter, |config| config.dynamic_batching = false)));
}

/// Random expressions over a few of the same functions.
pub fn changing_wiring_equals_recorded(backend: BackendKind, bytes: &[u8], steps: usize) {
    let mut choices = Choices::new(bytes);
    let functions = Vec::from_iter((0..2 + choices.below(4)).map(|_| choices.below(Expression::FUNCTIONS)));
    let ending = choices.below(5);
    let reads = choices.chance(8);
    let forward = move |model: &Model, choices: &mut Choices| {
        let mut expression =
            Expression { model, functions: &functions, made: Vec::new(), scale: model.start.tanh() };
        let roots = Vec::from_iter((0..2 + choices.below(12)).map(|_| expression.grow(4, choices)));
        if reads {
            roots[0].to_vec::<f64>().unwrap();
        }
        let total = match ending {
            0 => Tensor::cat(&roots, 0).square().sum(..),
            1 => Tensor::stack(&roots, 2).cumsum(2).sum(..),
            2 => roots.iter().fold(Tensor::new(0.0), |total, root| total - root.sum(..) + 0.5),
            3 => roots
                .iter()
                .fold(Tensor::new(1.0) - roots[0].sum(..).detach(), |total, root| total + root.sum(..)),
            _ => expression
                .made
                .iter()
                .chain(&roots)
                .map(|node| cross_entropy(node, &choices.integers(1, WIDTH)))
                .sum(),
        };
        let kept = expression.made.iter().filter(|_| choices.chance(16)).cloned().collect();
        (total + model.start.sum(..), kept)
    };
    equals_recorded(backend, &choices, 3, steps, &forward);
}

struct Expression<'a> {
    model: &'a Model,
    functions: &'a [usize],
    /// Each inner node so far.
    made: Vec<Tensor>,
    /// Computed once for all.
    scale: Tensor,
}

impl Expression<'_> {
    const FUNCTIONS: usize = 12;

    fn grow(&mut self, depth: usize, choices: &mut Choices) -> Tensor {
        let model = self.model;
        if depth == 0 || choices.chance(5) {
            return match choices.below(6) {
                0 => model.start.clone(),
                1 => choices.floats(&[1, WIDTH]),
                2 => model.start.zeros_like(),
                3 if !self.made.is_empty() => self.made[choices.below(self.made.len())].clone(),
                _ => model.table.index_select(0, &choices.integers(1, WORDS)),
            };
        }
        let function = self.functions[choices.below(self.functions.len())];
        let x = self.grow(depth - 1, choices);
        let node = match function {
            0 => model.layers[choices.below(model.layers.len())].forward(&x).tanh(),
            1 => (&x * self.grow(depth - 1, choices)).sin(),
            2 => &x * 0.5 + self.grow(depth - 1, choices) * (choices.below(4) as f64 / 8.0) + &x * 0.25,
            3 => (x.detach() * &x).cos(),
            4 => x.softmax(-1) * &self.scale,
            5 => Tensor::cat([x, self.grow(depth - 1, choices)], 1).i((.., 2..2 + WIDTH)),
            6 => {
                Tensor::stack((0..1 + choices.below(3)).map(|_| self.grow(depth / 2, choices)), 0).mean(0) - x
            }
            7 => model.layers.iter().fold(x, |x, layer| layer.forward(&x).sigmoid()),
            8 => {
                model.layers.iter().filter(|_| choices.chance(2)).fold(x, |x, layer| layer.forward(&x.tanh()))
            }
            9 => markstep::scan(&x, &model.table, |state, row| ((state + row).sin(), ())).0,
            10 => x.matmul(&model.layers[0].weight.t()).tanh() + model.table.i(choices.below(WORDS)),
            _ => model.table.i(..1 + choices.below(WORDS)).sum(Keep(0)).sin() * x.sin().detach(),
        };
        self.made.push(node.clone());
        node
    }
}

/// Each row goes through the layer that a gate or the data chooses for it. Some layers get one row, or none.
pub fn routed_rows_equal_recorded(backend: BackendKind, bytes: &[u8], steps: usize) {
    let mut choices = Choices::new(bytes);
    let experts = 4 + choices.below(3);
    let rows = [6, 20, 70][choices.below(3)];
    let [style, body] = [6, 8].map(|count| choices.below(count));
    let depth = 1 + usize::from(choices.chance(3));
    let skips_empty = choices.chance(8);
    let forward = move |model: &Model, choices: &mut Choices| {
        let mut x = choices.floats(&[rows, WIDTH]) + &model.start;
        for _ in 0..depth {
            // It depends on the layer before, and no rounding can change it.
            let gate = choices.integers(rows, experts) + x.sum(1).gt(1e9).cast(DType::I64);
            let expert = |number: usize, x: &Tensor| {
                let layer = &model.layers[number];
                match body {
                    0 => layer.forward(x).tanh(),
                    1 => layer.forward(x).softmax(-1) * (number as f64 + 1.0),
                    2 => (x.matmul(&layer.weight.t()) * x.detach()).gelu(),
                    3 => model.layers[0].forward(&layer.forward(x).silu()).flip(1) + &model.start,
                    4 => x.unsqueeze(2).matmul(&layer.forward(x).unsqueeze(1)).sum(1).sin(),
                    // No group can take these three, whose rows are not apart.
                    6 if x.size(0) > 0 => {
                        layer.forward(x).index_add(0, &Tensor::new([0]), &model.start).sin()
                    }
                    5 => (layer.forward(x).cumsum(0) / 8.0).sin(),
                    _ => layer.forward(x).sin() * (x.sum(Keep(0)) / 8.0).cos(),
                }
            };
            x = route(
                &x,
                &gate,
                style,
                (0..experts).filter(|&it| !skips_empty || gate.eq(it).nonzero().size(0) > 0),
                expert,
            );
        }
        let kept = if choices.chance(4) { vec![x.clone()] } else { Vec::new() };
        ((x.cumsum(0) / (rows as f64).sqrt() + &model.start).sin().mean(..), kept)
    };
    equals_recorded(backend, &choices, experts, steps, &forward);
}

/// The ways that people write it.
fn route(
    x: &Tensor,
    gate: &Tensor,
    style: usize,
    experts: impl Iterator<Item = usize>,
    expert: impl Fn(usize, &Tensor) -> Tensor,
) -> Tensor {
    if style == 5 {
        let order = gate.argsort(0, markstep::Order::Ascending);
        let experts = Vec::from_iter(experts);
        let counts = Vec::from_iter(experts.iter().map(|&number| gate.eq(number).nonzero().size(0)));
        let parts = x.i(&order).split_with_sizes(&counts[..], 0);
        let outputs = experts.iter().zip(&parts).map(|(&number, part)| expert(number, part));
        return Tensor::cat(outputs, 0).i(&order.argsort(0, markstep::Order::Ascending));
    }
    let mut y = if style.is_multiple_of(2) { x.zeros_like() } else { x.clone() };
    let halves = |x: &Tensor| x.reshape([&[2, x.size(0) / 2], &x.shape()[1..]].concat().as_slice());
    for number in experts {
        let mask = gate.eq(number);
        y = match style {
            0 | 1 => y.index_put([&mask], expert(number, &x.i(&mask)), style == 0),
            2 => {
                let rows = mask.nonzero().i((.., 0));
                y.index_add(
                    0,
                    &rows,
                    &(expert(number, &x.i(&rows)) * x.i((.., 0)).masked_select(&mask).unsqueeze(1)),
                )
            }
            // These rows overlap, so the order of the experts counts.
            3 => y.index_put([gate.le(number)], expert(number, &x.i(&gate.le(number))), false),
            _ => halves(&y)
                .index_put([halves(&mask)], expert(number, &halves(x).i(&halves(&mask))), true)
                .flatten(0, 1),
        };
    }
    y
}

/// Jobs of two kinds that start, pause, evaluate, meet bad data and end at any step, against each by itself.
pub fn jobs_equal_solo_runs(backend: BackendKind, bytes: &[u8]) {
    let mut choices = Choices::new(bytes);
    let shared = choices.floats(&[4, WIDTH]);
    let seeds =
        Vec::from_iter((0..2 + choices.below(11)).map(|_| [(); 4].map(|()| choices.below(256) as u8)));
    let at_once = 2 + choices.below(12);
    let job = |seed: &[u8; 4]| -> Result<Readings, JobError> {
        let mut choices = Choices::new(seed);
        markstep::seed(choices.below(100) as u64);
        let mut model = Model::new(1 + usize::from(choices.chance(4)), &mut choices);
        let mut optimizer = Sgd::new(0.01 * choices.below(8) as f64).momentum(0.5);
        let own = choices.floats(&[6, WIDTH]);
        let mut snapshots = Vec::new();
        let mut readings = Readings::default();
        for _ in 0..choices.below(12) {
            let labels = choices.integers(4, WIDTH) + if choices.chance(64) { WIDTH } else { 0 };
            let start = choices.below(3);
            let (loss, grads) = value_and_grad(&mut model, |model| {
                let x = &shared * own.i(start..start + 4) + Tensor::rand([4, WIDTH]).cast(DType::F64);
                cross_entropy(&model.layers.iter().fold(x, |x, layer| layer.forward(&x).tanh()), &labels)
            });
            optimizer.step(&mut model, grads);
            // Whether a step reports its own bad data or leaves that to the next is a matter of timing.
            mark_step().ok();
            readings.0.push(("the loss".into(), loss.to_vec()?));
            match choices.below(24) {
                0 => std::thread::sleep(std::time::Duration::from_millis(7)),
                1..4 => readings.read("an evaluation", &model.layers[0].forward(&shared)),
                4 | 5 => snapshots.push(model.layers[0].weight.clone()),
                6 => return Err("it gave up".into()),
                _ => {}
            }
        }
        snapshots
            .iter()
            .chain([&model.layers[0].weight, &own])
            .for_each(|tensor| readings.read("an array", tensor));
        Ok(readings)
    };
    let outcomes = runtime(backend, |_| {})
        .enter(|| Jobs::new().at_once(at_once).show_progress(false).run(&seeds, job))
        .unwrap();
    for (seed, outcome) in seeds.iter().zip(outcomes) {
        let solo = std::thread::scope(|scope| {
            scope.spawn(|| runtime(BackendKind::Interpreter, |_| {}).enter(|| job(seed))).join()
        });
        match (outcome, solo.unwrap()) {
            (Ok(actual), Ok(expected)) => actual.assert_equal(&expected),
            (actual, expected) => {
                assert_eq!(actual.err().map(|it| it.to_string()), expected.err().map(|it| it.to_string()))
            }
        }
    }
}

/// Each op whose size depends on data, against plain loops over the elements.
pub fn selections_equal_loops(bytes: &[u8]) {
    let mut choices = Choices::new(bytes);
    let [rows, columns] = [5, 4].map(|count| choices.below(count));
    let x = choices.integers(rows * columns, 4).reshape([rows, columns]);
    let elements = x.to_vec::<i64>().unwrap();
    let bound = choices.below(5) as i64;
    let style = choices.below(4);
    let mask = match style {
        0 => x.lt(bound),
        1 => !x.t().ge(bound).t(),
        2 => (x.unsqueeze(2).lt(bound) & x.unsqueeze(2).expand([rows, columns, 2]).ge(0)).all(2),
        _ => (&x * 2).lt(2 * bound),
    };
    let read = |tensor: &Tensor| tensor.to_vec::<i64>().unwrap();
    let chosen = Vec::from_iter((0..elements.len()).filter(|&position| elements[position] < bound));
    let values = Vec::from_iter(chosen.iter().map(|&position| elements[position]));
    assert_eq!([read(&x.i(&mask)), read(&x.masked_select(&mask))], [values.clone(), values.clone()]);
    let coordinates = Vec::from_iter(
        chosen.iter().flat_map(|position| [position / columns, position % columns].map(|it| it as i64)),
    );
    assert_eq!(read(&mask.nonzero()), coordinates);
    let size = choices.below(8);
    let filled =
        |all: &[i64], len: usize| Vec::from_iter(all.iter().copied().chain(std::iter::repeat(-7)).take(len));
    assert_eq!(read(&mask.nonzero_static(size, -7)), filled(&coordinates, 2 * size));
    assert_eq!(read(&x.masked_select_static(&mask, size, -7)), filled(&values, size));

    let mut written = elements.clone();
    (10..).zip(&chosen).for_each(|(value, &position)| written[position] = value);
    assert_eq!(read(&x.index_put([&mask], Tensor::arange(chosen.len()) + 10, false)), written);
    assert_eq!(read(&x.masked_scatter(&mask, &(Tensor::arange(chosen.len() + size) + 10))), written);

    let mut sorted = elements.clone();
    sorted.sort_unstable();
    for (unique, fixed, ordered) in [
        (x.unique(), x.unique_static(size, -7), &sorted),
        (x.unique_consecutive(), x.unique_consecutive_static(size, -7), &elements),
    ] {
        let runs = Vec::from_iter(ordered.chunk_by(|a, b| a == b));
        let firsts = Vec::from_iter(runs.iter().map(|run| run[0]));
        assert_eq!([read(&unique.values), read(&fixed.values)], [firsts.clone(), filled(&firsts, size)]);
        assert_eq!(read(&unique.counts), Vec::from_iter(runs.iter().map(|run| run.len() as i64)));
        assert_eq!(read(&unique.values.i(&unique.inverse)), elements);
    }
    let distinct_rows =
        std::collections::BTreeSet::from_iter((0..rows).map(|row| &elements[row * columns..][..columns]));
    assert_eq!(read(&x.unique_along(0).values), Vec::from_iter(distinct_rows.into_iter().flatten().copied()));

    let counts = choices.integers(rows, 3);
    let each = read(&counts).into_iter().enumerate();
    let repeated = each.flat_map(|(row, count)| elements[row * columns..][..columns].repeat(count as usize));
    assert_eq!(read(&x.repeat_interleave(&counts, 0)), Vec::from_iter(repeated));
}
