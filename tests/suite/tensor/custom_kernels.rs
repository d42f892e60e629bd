//! Kernels that users define.

#[path = "../../../examples/kernel.rs"]
pub mod example;

use markstep::kernel::{ArrayType, Input, Kernel, Output};
use markstep::parallel::Mesh;
use markstep::prelude::*;
use markstep::{Error, export, hessian, jvp, recompute, scan, vmap};

use crate::helpers::*;

/// Gives the greatest of each row, and its position.
fn peaks(inputs: &[Input], outputs: &mut [Output]) -> Result<(), String> {
    let len = inputs[0].shape()[inputs[0].shape().len() - 1];
    for (number, row) in inputs[0].as_slice::<f32>().chunks(len).enumerate() {
        let position = (0..len).max_by(|&a, &b| row[a].total_cmp(&row[b])).ok_or("a row is empty")?;
        outputs[0].as_mut_slice::<f32>()[number] = row[position];
        outputs[1].as_mut_slice::<i64>()[number] = position as i64;
    }
    Ok(())
}

fn peak_types(x: &[ArrayType]) -> Vec<ArrayType> {
    let shape = &x[0].shape[..x[0].shape.len() - 1];
    [DType::F32, DType::I64].map(|dtype| ArrayType { dtype, shape: shape.to_vec() }).into()
}

fn peak_gradient(gradients: &[Tensor], results: &[Tensor], x: &[Tensor]) -> Vec<Tensor> {
    vec![results[1].one_hot(x[0].size(-1)).cast(DType::F32) * gradients[0].unsqueeze(-1)]
}

static PEAKS: Kernel = Kernel::with_types("peaks", peak_types).rows(1, 1).cpu(peaks).gradient(peak_gradient);
static PEAKS_IN_TURN: Kernel = Kernel::with_types("peaks", peak_types).cpu(peaks).gradient(peak_gradient);

/// Its code adds 1 to what its body gives, which shows which has run.
static TELLTALE: Kernel = Kernel::with_body("telltale", |x| vec![&x[0] * 2.0])
    .rows(1, 0)
    .only_if(|x| x[0].dtype == DType::F32)
    .cpu(|x, y| {
        for (x, y) in x[0].as_slice::<f32>().iter().zip(y[0].as_mut_slice::<f32>()) {
            *y = x * 2.0 + 1.0;
        }
        Ok(())
    });

fn telltale(x: &Tensor) -> Tensor {
    TELLTALE.call(&[x]).remove(0)
}

#[test]
fn the_example_matches_its_body() {
    example::main().unwrap();
}

#[test]
fn the_code_runs_where_it_can_and_the_body_elsewhere() {
    let x = || Tensor::new([[1f32, 2.0], [3.0, 4.0]]);
    let by_code = [3.0, 5.0, 7.0, 9.0];
    let by_body = [2.0, 4.0, 6.0, 8.0];
    on_devices(|_| {
        assert_close(&telltale(&x()), &by_code, 0.0);
        assert_close(&vmap(&x(), telltale), &by_code, 0.0);
        assert_close(&scan(&(), &x(), |(), row| ((), telltale(&row))).1, &by_code, 0.0);
        assert_close(&recompute(|| telltale(&x())), &by_code, 0.0);
        assert_close(&grad(&x(), |x| telltale(x).square().sum(..)), &by_code.map(|y| 4.0 * y), 0.0);
        assert_close(&telltale(&x().cast(DType::F64)), &by_body, 0.0);
        assert_close(&telltale(&x().shard(&Mesh::new([("data", 2)]).unwrap(), &["data"])), &by_body, 0.0);
        assert_close(&telltale(&Tensor::zeros([0, 3])), &[], 0.0);
    });
    on_xla_with(|config| config.kernels = false, |_| assert_close(&telltale(&x()), &by_body, 0.0));
    on_interpreter(|| assert_close(&telltale(&x()), &by_body, 0.0));
}

#[test]
fn one_with_no_body_works_under_every_transform() {
    let outcomes = |peak: &dyn Fn(&Tensor) -> Tensor| {
        let x = wave(0.0, &[3, 4, 5]);
        let loss = |x: &Tensor| peak(x).square().sum(..);
        [
            peak(&x),
            vmap(&x, |rows| vmap(rows, peak)),
            grad(&x, loss),
            vmap(&x, |rows| grad(rows, loss)),
            grad(&x, |x| vmap(x, loss).sum(..)),
            grad(&x, |x| scan(&Tensor::new(0f32), x, |sum, rows| (loss(&(rows + sum)), ())).0),
            grad(&x, |x| recompute(|| loss(x))),
            jvp(&x, &x.cos(), peak).1,
            hessian(&x.i((0, 0)), loss),
        ]
    };
    on_both(|| {
        for kernel in [&PEAKS, &PEAKS_IN_TURN] {
            let own = outcomes(&|x| kernel.call(&[x]).remove(0));
            for (own, expected) in own.iter().zip(outcomes(&|x| x.max(-1))) {
                assert_close(own, &values(&expected), 1e-5);
            }
        }
    });
}

#[test]
fn a_changing_number_of_rows_is_padded() {
    let functions: [fn(&Tensor) -> [Tensor; 2]; 2] =
        [|x| [PEAKS.call(&[x]).remove(0), x.max(-1)], |x| [telltale(x), x * 2.0 + 1.0]];
    for function in functions {
        on_xla(|runtime| {
            let mut compiles = Vec::new();
            for rows in [32, 17, 31, 29, 18, 23] {
                let means = Tensor::stack(function(&wave(0.0, &[rows, 6])).map(|y| y.mean(..)), 0);
                let means = means.to_vec::<f32>().unwrap();
                assert!((means[0] - means[1]).abs() < 1e-5, "{means:?}");
                compiles.push(runtime.metrics().compiles);
            }
            assert_eq!(compiles[3], compiles[5]);
        });
    }
}

#[test]
fn a_changing_length_of_row_never_shows_it_padding() {
    on_xla(|_| {
        for len in [32, 17, 31, 29, 18, 23] {
            let x = wave(0.0, &[3, len]) - 2.0;
            assert_close(&(PEAKS.call(&[&x]).remove(0) - x.max(-1)), &[0.0; 3], 0.0);
        }
    });
}

#[test]
fn a_loop_of_calls_gives_each_its_own_result() {
    on_xla(|_| {
        let members = Vec::from_iter((0..300).map(|member| wave(member.into(), &[4, 6])));
        for kernel in [&PEAKS, &PEAKS_IN_TURN] {
            let total: Tensor = members.iter().map(|x| kernel.call(&[&x.tanh()])[0].square().sum(..)).sum();
            let expected: Tensor = members.iter().map(|x| x.tanh().max(-1).square().sum(..)).sum();
            assert_close(&total, &[value(&expected)], 1e-5);
        }
    });
}

#[test]
fn a_failure_is_an_error_that_names_the_kernel() {
    static REFUSES: Kernel = Kernel::with_types("refuses", |x| x.to_vec()).cpu(|_, _| Err("no".into()));
    static MISREADS: Kernel = Kernel::with_types("misreads", |x| x.to_vec()).cpu(|x, y| {
        y[0].as_mut_slice::<f64>().copy_from_slice(x[0].as_slice());
        Ok(())
    });
    static NO_RULE: Kernel = Kernel::with_types("no_rule", peak_types).cpu(peaks);
    let error = |tensor: Tensor| tensor.to_vec::<f32>().unwrap_err().to_string();
    on_both(|| {
        let x = wave(0.0, &[3]);
        assert!(error(REFUSES.call(&[&x]).remove(0)).contains("the kernel `refuses` failed: no"));
        assert!(error(MISREADS.call(&[&x]).remove(0)).contains("it panicked: the array is f32, not f64"));
        let slopes = grad(&x, |x| NO_RULE.call(&[x]).remove(0));
        assert!(error(slopes).contains("`no_rule` has neither a body nor a gradient rule"));
        assert_close(&PEAKS.call(&[&x])[1], &[2.0], 0.0);
    });
    let x = wave(0.0, &[3]);
    on_xla_with(
        |config| config.kernels = false,
        |_| assert!(error(PEAKS.call(&[&x]).remove(0)).contains("no body")),
    );
    let exported = export(&(), [("x", &x)], |_, [x]| PEAKS.call(&[x]));
    assert!(matches!(exported, Err(Error::Compile(message)) if message.contains("`peaks` has no body")));
}

#[test]
fn a_nan_that_it_makes_is_traced_to_its_call() {
    static SPOILS: Kernel = Kernel::with_body("spoils", |x| vec![-&x[0]]).cpu(|_, y| {
        y[0].as_mut_slice::<f32>()[1] = f32::NAN;
        Ok(())
    });
    let test = |_: &_| SPOILS.call(&[&wave(0.0, &[3])])[0].sum(..).item::<f32>().unwrap_err().to_string();
    let expected = format!("not finite: spoils at {}:{}:", file!(), line!() - 1);
    let report = on_xla_with(|config| config.check_nan = true, test);
    assert!(report.starts_with(&expected), "{report}");
}
