//! Any graph, with any of its sizes padded with NaN, computes what it did.

use markstep::internals::*;
use markstep::{BackendKind, RewriteLevel, Runtime, Tensor};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::generate::{Program, Values};
use super::properties::{Match, runtime};
use super::scripts;
use super::transforms::program_with_control_flow;

/// `x` with each axis cut or filled to its length in `ty`.
fn resized(x: &Literal, ty: &Type, fill: Number) -> Literal {
    let mut graph = Graph::default();
    let (input, fill) =
        (graph.push_input(x.ty().clone()), graph.push(Op::constant(fill, Type::scalar(ty.dtype)), &[]));
    let resize = |x: Id, (axis, &len): (usize, &usize)| {
        let longer = graph.push(Op::Pad { axis, low: 0, high: len, interior: 0 }, &[x, fill]);
        graph.push(Op::Slice { axis, start: 0, len, stride: 1 }, &[longer])
    };
    graph.outputs = vec![ty.shape.iter().enumerate().fold(input, resize)];
    interpret(&graph, &[x], &[]).unwrap().remove(0)
}

/// Equal sizes are padded alike, as those that must be equal always are.
fn padded(exact: &Program, seed: u64) -> Option<Program> {
    let graph = prune(&inline(&exact.graph, &|_| false)).0;
    let draw = |number: usize| xxh3_64_with_seed(&number.to_le_bytes(), seed) as usize;
    let quantities = Form::of(&graph, Fingerprint(0)).quantities;
    let bucket = |(position, quantity): (usize, &Quantity)| match *quantity {
        Quantity::Size(size) => {
            (draw(size) % 3 > 0).then(|| Bucket { class: size, capacity: size.max(1) + draw(size) % 4 })
        }
        Quantity::Setting(_) => (draw(position) % 2 > 0).then_some(Bucket { class: position, capacity: 0 }),
    };
    let padded = match pad_to(&graph, &Vec::from_iter(quantities.iter().enumerate().map(bucket))) {
        Err(reason) if reason.contains("grouped") => return None,
        outcome => outcome.unwrap_or_else(|reason| panic!("{reason} in\n{graph}")),
    };
    let garbage = |ty: &Type| if ty.dtype.is_float() { Number::Float(f64::NAN) } else { Number::Int(1) };
    let types = padded.graph.types_of(padded.graph.inputs());
    let inputs = exact.inputs.iter().zip(types).map(|(input, ty)| resized(input, ty, garbage(ty))).collect();
    let scalars = padded.scalar_values(&quantities, |number| exact.scalars[number]);
    Some(Program { inputs, scalars, graph: padded.graph })
}

/// Extreme values are only interpreted. Whole numbers also go through the runtime's passes.
pub fn padded_equals_exact(runtime: &Runtime, bytes: &[u8]) {
    let Some((&seed, bytes)) = bytes.split_first() else { return };
    for values in [Values::Finite, Values::Any] {
        let exact = program_with_control_flow(bytes, values);
        let Some(padded) = padded(&exact, seed.into()) else { continue };
        let outputs =
            if values == Values::Finite { padded.run(runtime) } else { padded.interpret(&padded.graph) };
        let types = exact.graph.output_types();
        let cropped =
            Vec::from_iter(outputs.iter().zip(&types).map(|(it, ty)| resized(it, ty, Number::Int(0))));
        let outcome = exact.compare(&cropped, Match::Value);
        outcome.unwrap_or_else(|error| panic!("{error} in\n{}\npadded to\n{}", exact.graph, padded.graph));
    }
}

/// Tensor code, its gradient and a state that it carries give at changing sizes what they give with no padding. Half of the time it
/// has a second branch, with sizes of its own. Returns how many of the steps were padded.
pub fn changing_sizes_equal_exact_ones(backend: BackendKind, bytes: &[u8]) -> usize {
    let draw = |number: usize| xxh3_64_with_seed(bytes, number as u64) as usize;
    let size = |turn: usize, axis: usize| {
        2 + draw(if draw(axis) % 3 == 0 { 3 + axis } else { 6 + 3 * turn + axis }) % 9
    };
    let branches = 1 + draw(101) % 2;
    let run = || {
        let mut states = vec![Tensor::new(1f64); branches];
        let step = |step: usize| {
            let mut results = Vec::new();
            for branch in 0..branches {
                let turn = step * branches + branch;
                let shape = Vec::from_iter((0..=draw(100) % 3).map(|axis| size(turn, axis)));
                let elements =
                    (0..shape.iter().product()).map(|index: usize| (draw(index + turn) % 9) as f64 - 4.0);
                // The second branch reads what the first has just made.
                let carried = states[(branch + 1) % branches].sum(..) % 3.0;
                let x = Tensor::from_slice(&Vec::from_iter(elements), &shape[..]) + carried;
                let (y, pull) = markstep::vjp(std::slice::from_ref(&x), |x| scripts::function(bytes, &x[0]));
                states[branch] = pull(&x).remove(0);
                results.extend([y, states[branch].clone()]);
            }
            markstep::mark_step().unwrap();
            Vec::from_iter(results.iter().map(|it| it.to_vec::<f64>().unwrap()))
        };
        Vec::from_iter((0..6).map(step))
    };
    let exact = runtime(BackendKind::Interpreter, |config| config.rewrite = RewriteLevel::Off);
    let padding = runtime(backend, |config| *config = padding_with_nan(config.clone()));
    assert_eq!(padding.enter(run), exact.enter(run));
    padding.recompiles().iter().filter(|report| report.to_string().contains("so they were padded")).count()
}
