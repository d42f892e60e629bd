//! Training steps made of long `for` loops, wired in every way that rolling must take or leave.

use arbitrary::Unstructured;
use markstep::internals::{Target, with_target};
use markstep::parallel::Mesh;
use markstep::{BackendKind, DType, RewriteLevel, Tensor, mark_step, value_and_grad};

use super::properties::{runtime, with_slow_compiles};

const MEMBERS: usize = 48;
/// Every value has this shape.
const SHAPE: [usize; 2] = [2, 2];

#[derive(Clone, Copy, Debug)]
enum Operand {
    /// A value of this iteration, or of one so many before it.
    Local {
        back: usize,
        statement: usize,
    },
    Shared,
    Member(Order),
    /// What an iteration of the loop before ended with.
    Earlier(Order),
    TableRow(Order),
    Number,
    Random,
}

/// Which of several things each iteration takes.
#[derive(Clone, Copy, Debug)]
struct Order {
    start: usize,
    step: usize,
    is_reversed: bool,
}

#[derive(Debug)]
enum Statement {
    Op(u8, [Operand; 2]),
    Inner(Operand, Loop),
}

#[derive(Debug)]
struct Loop {
    count: usize,
    body: Vec<Statement>,
    /// How its iterations' results become one.
    ending: u8,
}

fn pick(bytes: &mut Unstructured, count: usize) -> usize {
    bytes.int_in_range(0..=count - 1).unwrap_or(0)
}

impl Order {
    fn new(bytes: &mut Unstructured) -> Order {
        let (start, step) = [(1, 1), (5, 1), (0, 2), (3, 7)].get(pick(bytes, 16)).copied().unwrap_or((0, 1));
        Order { start, step, is_reversed: pick(bytes, 6) == 0 }
    }

    fn among(self, count: usize, iteration: usize) -> usize {
        let index = (self.start + self.step * iteration) % count;
        if self.is_reversed { count - 1 - index } else { index }
    }
}

impl Loop {
    fn new(bytes: &mut Unstructured, is_outer: bool) -> Loop {
        let (count, len) = match is_outer {
            true => ([9, 24, 37, MEMBERS, MEMBERS][pick(bytes, 5)], 3 + pick(bytes, 4)),
            false => ([3, 8, 9][pick(bytes, 3)], 1 + pick(bytes, 3)),
        };
        let is_chain = pick(bytes, 2) == 0;
        let statement = |number: usize| {
            let mut operand = |is_last_value: bool| match pick(bytes, 16) {
                _ if is_last_value => Operand::Local { back: 0, statement: number - 1 },
                0..4 if is_chain => {
                    Operand::Local { back: 1 + pick(bytes, 9) / 8, statement: pick(bytes, len) }
                }
                4..6 if number > 0 => Operand::Local { back: 0, statement: pick(bytes, number) },
                0..3 | 6 | 7 => Operand::Member(Order::new(bytes)),
                8..11 => Operand::Earlier(Order::new(bytes)),
                11 => Operand::TableRow(Order::new(bytes)),
                12 => Operand::Number,
                13 => Operand::Random,
                _ => Operand::Shared,
            };
            let operands = [operand(number > 0), operand(false)];
            match pick(bytes, 24) as u8 {
                23 if is_outer => Statement::Inner(operands[0], Loop::new(bytes, false)),
                kind => Statement::Op(kind % 6, operands),
            }
        };
        Loop { count, body: (0..len).map(statement).collect(), ending: pick(bytes, 7) as u8 }
    }

    /// Gives one result, and what each iteration ended with.
    fn record(&self, model: &Model, start: &Tensor, earlier: &[Tensor]) -> (Tensor, Vec<Tensor>) {
        let (members, [shared, table]) = model;
        let mut values: Vec<Vec<Tensor>> = Vec::new();
        for iteration in 0..self.count {
            values.push(Vec::new());
            for statement in &self.body {
                let operand = |operand: Operand| match operand {
                    Operand::Local { back, statement } => {
                        iteration.checked_sub(back).map_or(start, |it| &values[it][statement]).clone()
                    }
                    Operand::Shared => shared.clone(),
                    Operand::Member(order) => members[order.among(members.len(), iteration)].clone(),
                    Operand::Earlier(order) => earlier[order.among(earlier.len(), iteration)].clone(),
                    Operand::TableRow(order) => table.i(order.among(MEMBERS, iteration)),
                    Operand::Number => Tensor::full(SHAPE, 0.3 + iteration as f64 / 64.0),
                    Operand::Random => Tensor::rand(SHAPE).cast(DType::F64),
                };
                let value = match statement {
                    Statement::Op(kind, operands) => apply(*kind, operands.map(operand)),
                    Statement::Inner(start, inner) => inner.record(model, &operand(*start), earlier).0,
                };
                values[iteration].push(value);
            }
        }
        let ends = Vec::from_iter(values.iter().map(|it| it[it.len() - 1].clone()));
        let weighted = |stack: Tensor, axis: usize| {
            let mut shape = [1; 3];
            shape[axis] = self.count;
            (stack * Tensor::arange(self.count as i64).cast(DType::F64).cos().reshape(shape)).mean(axis)
        };
        let result = match self.ending {
            0 => ends[self.count - 1].clone(),
            1 => &ends[self.count / 2] + &ends[0] * &ends[self.count - 1],
            2 => weighted(Tensor::stack(&ends, 0), 0),
            3 => weighted(Tensor::stack(ends.iter().rev(), 2), 2),
            4 => values.iter().flatten().fold(start.clone(), |sum, term| sum + term) / 64.0,
            _ => ends.iter().cloned().sum::<Tensor>() / 16.0,
        };
        (result, ends)
    }
}

/// Each is smooth, and does not magnify a rounding error.
fn apply(kind: u8, [a, b]: [Tensor; 2]) -> Tensor {
    match kind {
        0 => (a + b) * 0.5,
        1 => (a.matmul(&b) * 0.25).tanh(),
        2 => (a * b * 0.5).sin(),
        3 => (a.t() - b.sum(0) * 0.5) * 0.4,
        4 => a.softmax(1) * b * 0.5,
        _ => (b.t().matmul(&a.flip(0)) * 0.25).cos(),
    }
}

/// The members, a shared weight and a table.
type Model = (Vec<Tensor>, [Tensor; 2]);

/// What a user may do to members between steps. Gives a tensor to keep.
fn meddle(kind: usize, members: &mut Vec<Tensor>) -> Tensor {
    match kind {
        0 => members.swap(1, 6),
        1 => members[4] = members[5].clone(),
        2 => members[0] = &members[0] * 0.5,
        3 => drop(members.remove(5)),
        4 => members.truncate(9),
        5 => members.reverse(),
        6 => return members[2].clone(),
        _ => {}
    }
    Tensor::zeros(())
}

/// What is split between two devices.
#[derive(Clone, Copy, Debug)]
pub enum Sharded {
    Nothing,
    SharedWeight,
    Members,
    /// Most members by their rows, a few by their columns, and a few not at all.
    UnlikeMembers,
}

impl Sharded {
    pub const ON_A_MESH: [Sharded; 3] = [Sharded::SharedWeight, Sharded::Members, Sharded::UnlikeMembers];

    fn place(self, (members, [shared, _]): &mut Model) {
        let by_rows = |tensor: &Tensor| tensor.shard(&Mesh::new([("half", 2)]).unwrap(), &["half"]);
        for (number, member) in members.iter_mut().enumerate() {
            *member = match (self, number % 20) {
                (Sharded::Nothing | Sharded::SharedWeight, _) | (Sharded::UnlikeMembers, 3) => continue,
                (Sharded::UnlikeMembers, 10) => by_rows(&member.t()).t(),
                _ => by_rows(member),
            };
        }
        if let Sharded::SharedWeight = self {
            *shared = by_rows(shared);
        }
    }
}

/// Every number that three steps give.
fn train(loops: &[Loop], meddlings: [usize; 3], keeps_ends: bool, sharded: Sharded) -> Vec<f64> {
    markstep::seed(0);
    let draw = |shape: &[usize]| Tensor::rand(shape).cast(DType::F64) - 0.5;
    let members =
        Vec::from_iter((0..MEMBERS).map(|member| {
            Tensor::from_slice(&[0, 1, 2, 3].map(|it| ((4 * member + it) as f64).sin()), SHAPE)
        }));
    let (mut model, mut kept): (Model, _) = ((members, [draw(&SHAPE), draw(&[MEMBERS, 2, 2])]), Vec::new());
    sharded.place(&mut model);
    mark_step().unwrap();
    for meddling in meddlings {
        let (loss, grads) = value_and_grad(&mut model, |model| {
            let start = (model.1[0].clone(), model.0.clone());
            let (result, ends) = loops.iter().fold(start, |(result, ends), it| {
                let (next, ends) = it.record(model, &result, &ends);
                (next + result.sin(), ends)
            });
            kept.extend(ends.iter().filter(|_| keeps_ends).map(Tensor::detach));
            result.square().sum(..)
        });
        markstep::optim::Sgd::new(0.05).step(&mut model, grads);
        mark_step().unwrap();
        kept.extend([loss, meddle(meddling, &mut model.0)]);
    }
    let all = kept.iter().chain(&model.0).chain(&model.1);
    all.flat_map(|tensor| tensor.cast(DType::F64).to_vec::<f64>().unwrap()).collect()
}

/// Against the interpreter with nothing rolled. Returns whether anything was.
pub fn rolled_equals_unrolled_on(backend: BackendKind, sharded: Sharded, bytes: &[u8]) -> bool {
    let bytes = &mut Unstructured::new(bytes);
    let (meddlings, keeps_ends) = ([(); 3].map(|()| pick(bytes, 14)), pick(bytes, 3) == 0);
    let (limit, kernels) = ([3_200, 3_200, 12][pick(bytes, 3)], pick(bytes, 2) == 0);
    let loops = Vec::from_iter((0..1 + pick(bytes, 3)).map(|_| Loop::new(bytes, true)));
    let plain = runtime(BackendKind::Interpreter, |config| config.rewrite = RewriteLevel::Off);
    let expected = plain.enter(|| train(&loops, meddlings, keeps_ends, Sharded::Nothing));
    let is_rolled_on = |retarget: fn(Target) -> Target| {
        let rolling = runtime(backend, |config| {
            *config = with_target(config.clone(), retarget);
            config.parameter_limit = limit;
            config.kernels = kernels;
            config.cpu_devices = 2;
        });
        let actual = rolling.enter(|| train(&loops, meddlings, keeps_ends, sharded));
        let differs = |(a, b): &(&f64, &f64)| !(0.0..=1e-9).contains(&((*a - *b).abs() / (1.0 + a.abs())));
        assert_eq!(expected.len(), actual.len());
        assert_eq!(
            expected.iter().zip(&actual).find(differs),
            None,
            "{loops:?} with {meddlings:?} and {sharded:?}"
        );
        let metrics = rolling.metrics();
        assert!(metrics.max_segment_inputs.max(metrics.max_segment_outputs) <= limit, "{metrics}");
        rolling.recompiles().iter().flat_map(|it| &it.loops).any(|note| note.contains("was rolled"))
    };
    let is_rolled = is_rolled_on(with_slow_compiles);
    if is_rolled {
        // In so little memory, a map runs in parts.
        is_rolled_on(|target| Target { max_scratch_bytes: 3_000, ..with_slow_compiles(target) });
    }
    is_rolled
}
