//! Data that an op cannot take is an error for all that depends on it, and for nothing else.

use std::sync::Barrier;

use markstep::checkpoint::{load, save, save_training};
use markstep::internals::{Literal, run_hlo};
use markstep::nn::{EmbeddingBag, Lstm, Sampler, nll_loss};
use markstep::parallel::{Mesh, Published, ReduceOp, spawn};
use markstep::prelude::*;
use markstep::{Combine, Error, assert_no_recompile, cond, export, jvp, recompute, scan, vmap, while_loop};

use crate::helpers::*;

fn table() -> Tensor {
    Tensor::new([5f32, 6.0])
}

fn ints<const N: usize>(values: [i64; N]) -> Tensor {
    Tensor::new(values)
}

#[track_caller]
fn complaint(tensor: &Tensor) -> String {
    match tensor.cast(DType::F64).to_vec::<f64>() {
        Err(Error::Data(message)) => message,
        other => panic!("{other:?} is no error of bad data"),
    }
}

/// Reading the expression gives an error that names the op and this line.
macro_rules! refused {
    ($op:literal, $what:literal, $tensor:expr) => {{
        let message = complaint(&$tensor);
        let start = format!("{} at {}:{}:", $op, file!(), line!());
        assert!(message.starts_with(&start) && message.ends_with($what), "{message}");
    }};
}

#[test]
#[rustfmt::skip]
fn the_error_names_the_op_the_line_the_value_and_the_size() {
    on_both(|| {
        let (bad, ones, logits) = (ints([2, 0, 2]), Tensor::ones(3), Tensor::zeros([3, 2]));
        refused!("index_select", "index 2 is out of range for size 2", table().index_select(0, &bad).sum(..));
        refused!("index_select", "index -1 is out of range for size 2", ints([5, 6]).index_select(0, &ints([-1])));
        refused!("index", "index -3 is out of range for size 2", table().i(&ints([-2, -3])).gt(0));
        refused!("gather", "index 2 is out of range for size 2", table().gather(0, &bad));
        refused!("one_hot", "index 2 is out of range for size 2", bad.one_hot(2).argmax(1));
        refused!("scatter", "index 2 is out of range for size 2", table().scatter(0, &bad, 1));
        refused!("scatter_add", "index 2 is out of range for size 2", table().scatter_add(0, &bad, &ones));
        refused!("scatter_reduce", "size 2", table().scatter_reduce(0, &bad, &ones, Combine::Max, true));
        refused!("index_add", "index 2 is out of range for size 2", table().index_add(0, &bad, &ones));
        refused!("index_put", "index 2 is out of range for size 2", logits.index_put([&bad, &bad], 1, false));
        refused!("bincount", "index 2 is out of range for size 2", bad.bincount(None, 2));
        refused!("narrow", "2 elements from -1 do not fit in size 3", ones.narrow(0, ints([-1]), 2));
        refused!("slice_update", "2 elements from 2 do not fit in size 3", ones.slice_update(0, ints([2]), &table()));
        refused!("Embedding", "index 2 is out of range for size 2", Embedding::new(2, 4).forward(&bad));
        refused!("cross_entropy", "label 2 is out of range for 2 classes", cross_entropy(&logits, &bad));
        refused!("nll_loss", "index 2 is out of range for size 2", nll_loss(&logits, &bad, Reduction::Sum));
        refused!("floor_div", "an integer cannot be divided by 0", ints([7, 7, 7]).floor_div(&bad));
        refused!("remainder", "an integer cannot be divided by 0", 7 % &bad);
        assert!(panic_message(|| &bad % 0).contains("remainder: an integer cannot be divided by 0"));
        refused!("bernoulli", "from 0 to 1, got 1.1", Tensor::new([0.5f32, 1.1]).bernoulli());
        refused!("bernoulli", "from 0 to 1, got inf", Tensor::new([f32::INFINITY]).bernoulli());
        refused!("categorical", "greatest logit is NaN", Tensor::new([0f32, f32::NAN]).categorical());
        refused!("sample", "greatest logit is -inf", Sampler::new().top_p(0.5).sample(&(table() - f32::INFINITY)));
        refused!("Lstm", "from 0 to 1, got 2", Lstm::new(2, 2, 1).forward_padded(&logits.unsqueeze(1), &bad, None).0);
        let bag = EmbeddingBag::new(3, 2, Combine::Sum);
        refused!("EmbeddingBag", "from 0 to 3, got -1", bag.forward_ragged(&bad, &ints([0, 2, 1]), None));
        refused!("EmbeddingBag", "from 0 to 3, got 4", bag.forward_ragged(&bad, &ints([0, 4]), None));
        refused!("EmbeddingBag", "from 0 to 0, got 1", bag.forward_ragged(&bad, &ints([1, 2]), None));
        refused!("index", "index 1.844674e19 is out of range for size 2", table().i(&Tensor::new([u64::MAX])));
    });
}

#[test]
fn lines_that_share_a_plan_are_told_apart() {
    on_xla(|_| {
        refused!("gather", "size 2", table().gather(0, &ints([7])));
        assert_no_recompile(|| refused!("gather", "size 2", table().gather(0, &ints([8]))));
    });
}

#[test]
fn only_what_depends_on_bad_data_fails() {
    on_both(|| {
        let picked = [0, 9, 1, 8].map(|index| table().index_select(0, &ints([index])) * 2);
        mark_step().unwrap();
        let later = picked.each_ref().map(|it| it + 1);
        assert!(matches!(mark_step(), Err(Error::Data(message)) if message.contains("index 9")));
        assert_eq!([values(&later[0]), values(&later[2])], [[11.0], [13.0]]);
        assert!(complaint(&later[1]).contains("index 9"));
        assert!(complaint(&later[3]).contains("index 8"));
        assert!(std::thread::scope(|it| it.spawn(|| picked[3].to_vec::<f32>()).join()).unwrap().is_err());
        mark_step().unwrap();
    });
}

#[test]
fn a_bad_label_never_replaces_a_good_checkpoint_or_a_published_model() {
    on_both(|| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model");
        let mut model = Linear::new(2, 3);
        let mut optimizer = AdamW::new(0.1);
        let good = values(&model.weight);
        save(&path, &model).unwrap();
        let published = Published::new(&model).unwrap();
        let mut step = |model: &mut Linear, label: i64| {
            let x = Tensor::ones([1, 2]);
            let (_, gradients) = value_and_grad(model, |it| cross_entropy(&it.forward(&x), &ints([label])));
            optimizer.step(model, gradients);
            mark_step()
        };
        step(&mut model, 3).unwrap();
        assert!(matches!(save(&path, &model), Err(Error::Data(_))));
        assert!(
            step(&mut model, 0).unwrap_err().to_string().contains("label 3 is out of range for 3 classes")
        );
        assert!(matches!(save_training(&path, &model, &optimizer), Err(Error::Data(_))));
        assert!(matches!(published.publish(&model), Err(Error::Data(_))));
        assert_eq!(published.latest().number(), 0);
        load(&path, &mut model).unwrap();
        assert_eq!(values(&model.weight), good);
    });
}

#[test]
fn a_verdict_outlasts_many_steps_and_threads_that_never_ask() {
    on_xla(|runtime| {
        let mut x = table().index_select(0, &ints([2]));
        for _ in 0..200 {
            let step = || {
                x = &x + table().index_select(0, &ints([0]));
                mark_step().unwrap();
            };
            std::thread::scope(|scope| scope.spawn(|| runtime.enter(step)).join()).unwrap();
        }
        assert!(runtime.metrics().live_buffers < 50);
        assert!(complaint(&x).contains("index 2"));
    });
}

#[test]
#[rustfmt::skip]
fn checks_hold_inside_loops_branches_and_transforms() {
    on_both(|| {
        let (bad, zero, at) = (ints([0, 2, 1]), Tensor::new(0f32), Tensor::new(0i64));
        refused!("index", "size 2", scan(&zero, &bad, |sum, i| (sum + table().i(&i), ())).0);
        refused!("index", "size 2", vmap(&bad, |i| table().i(i)));
        refused!("index", "size 2", vmap(&bad, |i| scan(&(), &i.expand(2), |(), i| ((), table().i(&i))).1));
        refused!("index", "size 2", recompute(|| table().i(&bad)));
        refused!("index", "size 2", grad(&table(), |table| table.i(&bad).sum(..)));
        refused!("index", "size 2", jvp(&table(), &table(), |table| table.i(&bad)).1);
        refused!("index", "size 2", cond(&zero.gt(0), table, || table().i(&bad.i(1..))));
        // Neither of these would end.
        refused!("index", "index 2 is out of range for size 2", while_loop(&at, |i| table().i(i).gt(0), |i| i + 1));
        refused!("index", "index 2 is out of range for size 2", while_loop(&at, |i| i.ge(0), |i| table().i(&i).gt(0) + i));
        refused!("index", "index 2 is out of range for size 2", while_loop(&at, |i| table().i(i).gt(0) & i.lt(2), |i| i + 1));
    });
}

#[test]
fn a_loop_is_not_run_on_bad_data() {
    let step_size = |index: i64| Tensor::new([0.5f32, 0.25]).matmul(&Tensor::new(index).one_hot(2));
    let end = |step: &Tensor| while_loop(&Tensor::new(0f32), |t| t.lt(1), |t| t + step);
    within_a_minute(move || {
        on_both(|| {
            let [good, bad] = [1, 2].map(|index| end(&(end(&step_size(index)) * step_size(index))));
            mark_step().unwrap();
            assert_eq!(value(&good), 1.0);
            assert!(complaint(&bad).contains("index 2"));
            assert!(mark_step().is_err());
            let in_a_scan = scan(&(), &ints([1, 2]), |(), i| ((), end(&i.one_hot(2).sum(..)))).1;
            assert!(complaint(&in_a_scan).contains("index 2"));

            let earlier = step_size(2);
            mark_step().unwrap();
            assert!(complaint(&end(&earlier)).contains("index 2"));
            assert!(mark_step().is_err());
        })
    });
}

#[test]
fn what_is_not_run_is_not_checked() {
    on_both(|| {
        let looked_up = |i: &Tensor| cond(&i.lt(2), || table().i(i), || Tensor::new(-1f32));
        assert_eq!(value(&looked_up(&Tensor::new(7i64))), -1.0);
        assert_eq!(values(&vmap(&ints([7, 1, 0]), looked_up)), [-1.0, 6.0, 5.0]);
        assert_eq!(values(&vmap(&ints([7, 8]), looked_up)), [-1.0, -1.0]);
        let total_from = |start: &Tensor| {
            let next = |(i, sum): (Tensor, Tensor)| (&i + 1, sum + table().i(&i));
            while_loop(&(start.clone(), Tensor::new(0f32)), |(i, _)| i.lt(2), next).1
        };
        assert_eq!(values(&vmap(&ints([0, 1, 9]), total_from)), [11.0, 6.0, 0.0]);
    });
}

#[test]
fn a_rolled_loop_and_an_ensemble_blame_the_right_member() {
    on_xla(|runtime| {
        let members = Vec::from_iter((0..300).map(|_| Linear::new(2, 3)));
        let losses = |bad: usize| {
            let loss = |(number, member): (usize, &Linear)| {
                let label = ints([if number == bad { 5 } else { 1 }]);
                cross_entropy(&member.forward(&Tensor::ones([1, 2])), &label)
            };
            Vec::from_iter(members.iter().enumerate().map(loss))
        };
        mark_step().unwrap();
        let before = runtime.metrics().compiles;
        let losses = losses(123);
        mark_step().unwrap();
        assert!(runtime.metrics().compiles - before <= 8);
        let failed = Vec::from_iter((0..300).filter(|&number| losses[number].item::<f32>().is_err()));
        assert_eq!(failed, [123]);
        assert!(mark_step().is_err());

        let indices = Tensor::arange(400).eq(321) * 2;
        let last = (0..400).fold(Tensor::new(0f32), |x, t| (x + table().i(&indices.i(t))).tanh());
        assert!(complaint(&last).ends_with("index 2 is out of range for size 2"));
    });
}

#[test]
fn padding_is_not_checked_and_true_sizes_are() {
    on_xla(|runtime| {
        let last_of = |len: usize, index: usize| {
            let indices = Tensor::new(vec![index as i64; len]);
            Tensor::new(vec![1f32; len]).index_select(0, &indices).sum(..)
        };
        for len in 17..30 {
            assert_eq!(value(&last_of(len, len - 1)), len as f64);
            assert!(
                complaint(&last_of(len, len))
                    .ends_with(&format!("index {len} is out of range for size {len}"))
            );
        }
        assert!(runtime.metrics().compiles < 13);
    });
}

#[test]
fn a_bad_index_in_one_shard_is_found() {
    on_devices(|_| {
        let mesh = Mesh::new([("data", 4)]).unwrap();
        let indices = ints([0, 1, 0, 1, 0, 3, 0, 1]).shard(&mesh, &["data"]);
        refused!("index_select", "index 3 is out of range for size 2", table().index_select(0, &indices));
    });
}

#[test]
fn a_bad_value_that_is_sharded_later_fails_only_what_depends_on_it() {
    on_devices(|_| {
        let mesh = Mesh::new([("data", 4)]).unwrap();
        let bad = table().index_select(0, &ints([0, 1, 0, 3]));
        mark_step().unwrap();
        let dependent = bad.shard(&mesh, &["data"]) + 1.0;
        let unrelated = Tensor::new([1f32; 4]).shard(&mesh, &["data"]) + 1.0;
        assert!(matches!(mark_step(), Err(Error::Data(_))));
        assert_eq!(values(&unrelated), [2.0; 4]);
        for tensor in [&dependent, &bad] {
            assert!(complaint(tensor).ends_with("index 3 is out of range for size 2"));
        }
    });
}

#[test]
fn one_ranks_bad_data_reaches_no_other_as_a_number() {
    let job = succeeding(|world| {
        let own = table().index_select(0, &ints([2 * world.rank() as i64]));
        let error = world.all_reduce(own, ReduceOp::Sum).item::<f32>().unwrap_err();
        assert!(error.to_string().contains("index 2 is out of range for size 2"), "{error}");
    });
    let error = on_devices(|_| spawn(0..2, job)).unwrap_err();
    assert!(error.to_string().contains("index 2 is out of range"), "{error}");
}

#[test]
fn a_value_that_is_computed_apart_while_its_step_waits_is_checked() {
    let (shared, recorded) = (std::sync::OnceLock::new(), Barrier::new(2));
    let job = succeeding(|world| {
        let total = world.all_reduce(Tensor::new(1f32), ReduceOp::Sum);
        if world.rank() == 0 {
            shared.set([1, 2].map(|index| table().i(&ints([index])) + 1)).unwrap();
            let _after = table().i(&(total.cast(DType::I64) - 1));
            recorded.wait();
            mark_step().unwrap();
            assert!(mark_step().is_err());
        } else {
            recorded.wait();
            // Long enough for rank 0 to reach its collective, though the results are the same if it has not.
            std::thread::sleep(std::time::Duration::from_millis(300));
            let [good, bad] = shared.get().unwrap();
            assert_eq!(good.to_vec::<f32>().unwrap(), [7.0]);
            assert!(matches!(bad.to_vec::<f32>(), Err(Error::Data(_))));
        }
        assert_eq!(value(&total), 2.0);
    });
    on_devices(|_| spawn(0..2, job)).unwrap();
}

#[test]
fn an_export_has_no_number_for_a_bad_index() {
    let exported = export(&(), [("i", &ints([0]))], |_, [i]| vec![table().i(i).gt(0).cast(DType::F32)]);
    let exported = exported.unwrap();
    let result = Literal::from_slice(&[0f32], &[1]).ty().clone();
    let run = |index: i64| {
        let results = run_hlo(
            exported.hlo_proto(),
            &[Literal::from_slice(&[index], &[1])],
            std::slice::from_ref(&result),
        );
        results.unwrap()[0].number(0).as_f64()
    };
    assert_eq!(run(1), 1.0);
    assert!(run(2).is_nan());
}

#[test]
fn bincount_keeps_every_digit_of_an_integer_weight() {
    on_both(|| assert_eq!(values(&ints([1]).bincount(Some(&ints([16_777_217])), 2)), [0.0, 16_777_217.0]));
}
