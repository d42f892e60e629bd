//! Exported programs, run from their bytes alone on the CPU plugin.

mod axes;
mod jax;

use markstep::internals::{DTYPES, Literal, run_hlo};
use markstep::parallel::{ReduceOp, spawn};
use markstep::prelude::*;
use markstep::{Exported, export};

use crate::helpers::*;

/// Runs the program on `f32` arguments, and requires exactly the bits of `expected`.
#[track_caller]
pub fn assert_computes(exported: &Exported, arguments: &[Tensor], expected: &[Tensor]) {
    let literal = |tensor: &Tensor| Literal::from_slice(&tensor.to_vec::<f32>().unwrap(), tensor.shape());
    let (arguments, expected): (Vec<_>, Vec<_>) =
        (arguments.iter().map(literal).collect(), expected.iter().map(literal).collect());
    let types: Vec<_> = expected.iter().map(|output| output.ty().clone()).collect();
    assert_eq!(run_hlo(exported.hlo_proto(), &arguments, &types).unwrap(), expected);
}

fn tensors(model: &impl Module) -> Vec<Tensor> {
    model.named_tensors().into_iter().map(|(_, tensor)| tensor).collect()
}

/// Small whole numbers, whose sums and products are exact in any order.
fn whole(seed: f64, shape: &[usize]) -> Tensor {
    (wave(seed, shape) * 4.0).round()
}

fn whole_mlp(mut seed: f64) -> Mlp {
    let mut model = mlp(&[3, 5, 2]);
    model.visit_mut(&mut Default::default(), &mut |_, tensor| {
        seed += 7.0;
        *tensor = whole(seed, tensor.shape());
    });
    model
}

#[test]
fn a_program_computes_with_other_weights_and_inputs() {
    let function = |model: &mut Mlp, [x, _]: [&Tensor; 2]| {
        let (loss, grads) = value_and_grad(model, |model| (forward(model, x).i(1..3) * 0.5).sum(..));
        // A step cannot fix what depends on a parameter.
        assert!(mark_step().is_err());
        vec![loss, grads.get("0.weight").unwrap().clone(), x.clone()]
    };
    let (x, unused) = (Tensor::zeros([4, 3]), Tensor::new(0f32));
    let exported = export(&whole_mlp(0.0), [("x", &x), ("unused", &unused)], function).unwrap();
    assert_eq!(exported.parameter_names(), ["0.weight", "0.bias", "1.weight", "1.bias", "x", "unused"]);
    assert!(exported.hlo_proto().windows(8).any(|bytes| bytes == b"1.weight"));

    let (mut model, x) = (whole_mlp(1.0), whole(2.0, &[4, 3]));
    let (loss, grads) = value_and_grad(&mut model, |model| (forward(model, &x).i(1..3) * 0.5).sum(..));
    let arguments = [tensors(&model), vec![x.clone(), unused]].concat();
    assert_computes(&exported, &arguments, &[loss, grads.get("0.weight").unwrap().clone(), x]);
}

#[test]
fn captured_tensors_numbers_and_draws_after_a_seed_are_fixed() {
    let table = whole(0.0, &[2, 3]);
    let mut captured = DTYPES.map(|dtype| table.abs().cast(dtype)).to_vec();
    captured.push(table.cast(DType::I32));
    mark_step().unwrap();
    captured.extend([wave(1.0, &[2, 3]), &table * 2.0]);
    let function = |x: &Tensor| {
        markstep::seed(3);
        let scaled = captured.iter().map(|tensor| (tensor * true).cast(DType::F32) * x);
        scaled.chain([x.dropout(0.5), (x.cast(DType::I8) * -3).cast(DType::F32)]).collect::<Vec<_>>()
    };
    let exported = export(&(), [("x", &Tensor::zeros([2, 3]))], |_, [x]| function(x)).unwrap();
    assert_eq!(exported.parameter_names(), ["x"]);
    let x = whole(5.0, &[2, 3]);
    assert_computes(&exported, std::slice::from_ref(&x), &function(&x));
}

/// What a program of `x` and a key gives for ones.
fn run_with_key(exported: &Exported, key: u64, results: usize) -> Vec<Literal> {
    assert_eq!(exported.parameter_names(), ["x", "random_key"]);
    let ones = Literal::from_slice(&[1f32; 64], &[64]);
    let types = vec![ones.ty().clone(); results];
    run_hlo(exported.hlo_proto(), &[ones, Literal::from_slice(&[key], &[])], &types).unwrap()
}

#[test]
fn a_program_that_draws_takes_its_key_as_a_parameter() {
    let functions: [fn(&Tensor) -> Tensor; 5] = [
        |x| x.dropout(0.5),
        |x| markstep::RandomStream::split().enter(|| x.dropout(0.5)),
        |x| markstep::vmap(x, |x| x.dropout(0.5)),
        |x| markstep::scan(&(), x, |(), x| ((), x.dropout(0.5))).1,
        |x| markstep::cond(&x.sum(..).gt(0), || x.dropout(0.5), || x.clone()),
    ];
    for function in functions {
        let exported =
            export(&(), [("x", &Tensor::zeros(64))], |_, [x]| vec![function(x), function(x)]).unwrap();
        let masks = run_with_key(&exported, 1, 2);
        assert_ne!(masks[0], masks[1]);
        assert_eq!(run_with_key(&exported, 1, 2), masks);
        assert_ne!(run_with_key(&exported, 2, 2)[0], masks[0]);
    }
}

#[test]
fn an_exported_gradient_has_the_mask_of_its_forward_pass() {
    let exported = export(&(), [("x", &Tensor::zeros(64))], |_, [x]| {
        let (dropped, pull) =
            markstep::vjp(std::slice::from_ref(x), |x| markstep::remat(x[0].clone(), |x| x.dropout(0.5)));
        vec![dropped, pull(x).remove(0)]
    });
    let results = run_with_key(&exported.unwrap(), 1, 2);
    assert_eq!(results[0], results[1]);
}

#[test]
fn a_program_that_draws_nothing_takes_no_key() {
    markstep::seed(0);
    let noise = Tensor::rand(3);
    let function = |x: &Tensor| markstep::scan(&(), x, |(), x| ((), -x)).1 * &noise;
    let x = whole(0.0, &[3]);
    let exported = export(&(), [("x", &x)], |_, [x]| vec![function(x)]).unwrap();
    assert_eq!(exported.parameter_names(), ["x"]);
    assert_computes(&exported, std::slice::from_ref(&x), &[function(&x)]);
}

#[test]
fn names_may_be_those_of_instructions() {
    let x = Tensor::new(2f32);
    let inputs = ["add.4", "tuple.5", "a b/é"].map(|name| (name, &x));
    let exported = export(&(), inputs, |_, [a, _, c]| vec![a + c]).unwrap();
    assert_computes(&exported, &[1f32, 2.0, 4.0].map(Tensor::new), &[Tensor::new(5f32)]);
}

#[test]
fn exporting_leaves_the_model_and_the_next_step_alone() {
    let (norm, x) = (BatchNorm::new(3), wave(0.0, &[4, 3]));
    let before: Vec<_> = tensors(&norm).iter().map(values).collect();
    export(&norm, [("x", &x)], |norm, [x]| vec![(0..50_000).fold(norm.forward(x), |x, _| -x)]).unwrap();
    mark_step().unwrap();
    assert_eq!(tensors(&norm).iter().map(values).collect::<Vec<_>>(), before);
}

#[test]
fn misuse_is_named() {
    let (layer, x) = (Linear::new(3, 3), Tensor::ones([1, 3]));
    let message = |name, function: &dyn Fn(&Linear, &Tensor) -> Vec<Tensor>| {
        panic_message(|| export(&layer, [(name, &x)], |layer, [x]| function(layer, x)))
    };
    assert!(message("bias", &|_, x| vec![x.clone()]).contains("two parameters are named `bias`"));
    assert!(message("", &|_, x| vec![x.clone()]).contains("has no name"));
    assert!(message("x", &|_, _| vec![]).contains("at least one tensor"));
    assert!(message("x", &|_, x| vec![layer.forward(x)]).contains("captures `weight`"));
    assert!(message("x", &|layer, _| vec![layer.forward(&x)]).contains("captures `x`"));
    let reads = message("x", &|_, x| vec![x * x.sum(..).item::<f32>().unwrap()]);
    assert!(reads.contains("`x` is a parameter of an exported function"), "{reads}");

    let huge = Linear::new(1 << 15, 1 << 15);
    let error = export(&(), [], |_, []| vec![huge.weight.sum(..)]).unwrap_err();
    assert!(error.to_string().contains("longer than 2 GiB"));

    let job = |world: &markstep::parallel::Group| {
        Ok(export(&(), [("x", &x)], |_, [x]| vec![world.all_reduce(x.clone(), ReduceOp::Sum)])?)
    };
    let error = on_devices(|_| spawn(0..2, job)).unwrap_err();
    assert!(error.to_string().contains("holds a collective"), "{error}");
}
