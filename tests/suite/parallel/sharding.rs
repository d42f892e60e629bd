//! Tensors that are spread over a mesh.

mod hangs;
mod partitions;

use std::collections::BTreeSet;

use markstep::internals::{Graph, Literal, Type};
use markstep::parallel::{Mesh, ReduceOp, spawn, unshard};
use markstep::prelude::*;
use markstep::{BackendKind, Error, RewriteLevel, assert_no_recompile, checkpoint, jit_mut, jvp, scan, vmap};

use crate::helpers::*;
use crate::support::generate::Program;
use crate::support::properties::{Match, runtime};

fn grid() -> Mesh {
    Mesh::new([("data", 2), ("model", 2)]).unwrap()
}

fn tiles(module: &impl Module) -> Vec<Vec<usize>> {
    module.named_tensors().iter().map(|(_, tensor)| tensor.shard_shape()).collect()
}

fn all_values(module: &impl Module) -> Vec<f64> {
    module.named_tensors().iter().flat_map(|(_, tensor)| values(tensor)).collect()
}

fn fresh() -> (Mlp, AdamW) {
    markstep::seed(0);
    (mlp(&[8, 16, 4]), AdamW::new(1e-2))
}

fn loss_of(model: &Mlp, x: &Tensor) -> Tensor {
    forward(model, x).dropout(0.25).square().mean(..)
}

/// The losses. `place` is for the batch.
fn three_steps((model, optimizer): &mut (Mlp, AdamW), place: impl Fn(Tensor) -> Tensor) -> Vec<f64> {
    let step = |seed: i32| {
        let x = place(wave(seed.into(), &[8, 8]));
        train(model, optimizer, |model| loss_of(model, &x))
    };
    (0..3).map(step).collect()
}

#[track_caller]
fn assert_alike(actual: &[f64], expected: &[f64]) {
    assert_close(&Tensor::new(actual), expected, 1e-5);
}

#[test]
fn a_tensor_comes_back_whole_however_it_is_split() {
    on_devices(|_| {
        let mesh = Mesh::on([5, 1, 7, 3, 0, 2, 6, 4], [("a", 2), ("b", 2), ("c", 2)]).unwrap();
        let x = wave(0.0, &[4, 2, 8]);
        let expected = values(&x);
        for (spec, tile) in [
            (&[][..], [4, 2, 8]),
            (&["c"], [2, 2, 8]),
            (&["_", "b", "c+a"], [4, 1, 2]),
            (&["c+b", "_", "a"], [1, 2, 4]),
        ] {
            // One is cut on the host and joined on the devices, and the other the other way about.
            let (placed, constrained) = (x.shard(&mesh, spec), (&x * 1).shard(&mesh, spec));
            let gathered = (&placed * 1).shard(&mesh, &[]);
            mark_step().unwrap();
            assert_eq!([placed.shard_shape(), constrained.shard_shape()], [tile; 2]);
            [placed, constrained, gathered]
                .iter()
                .for_each(|it| assert_eq!(it.to_vec::<f64>().unwrap(), expected));
        }
        assert!(values(&(Tensor::zeros([0, 4]).shard(&mesh, &["a", "b"]) + 1)).is_empty());
    });
}

#[test]
fn a_result_stays_sharded_as_it_was_computed() {
    on_devices(|_| {
        let (mesh, a, b) = (grid(), wave(0.0, &[8, 6]), wave(1.0, &[6, 4]));
        let expected = values(&a.matmul(&b).t());
        let product = a.shard(&mesh, &["model"]).matmul(&b.shard(&mesh, &["_", "data"])).t();
        mark_step().unwrap();
        assert_eq!(product.shard_shape(), [2, 4]);
        assert_close(&product, &expected, 1e-6);
        let alone = unshard(product).unwrap() + 0;
        assert_close(&alone, &expected, 1e-6);
        assert_eq!(alone.shard_shape(), [4, 8]);
    });
}

#[test]
fn gradients_and_state_follow_their_parameters_and_are_updated_in_place() {
    let expected = on_xla(|_| three_steps(&mut fresh(), |x| x));
    for limit in [8, 3200] {
        on_xla_with(
            |config| (config.cpu_devices, config.parameter_limit) = (4, limit),
            |runtime| {
                let (mesh, mut state) = (grid(), fresh());
                mesh.place_by_name(&mut state.0, &[("0.*", &["model"]), ("1.w*t", &["_", "model"])]);
                mesh.fully_shard(&mut state.0, "data");
                let parameters = [&[4, 8][..], &[4], &[4, 4], &[2]];
                assert_eq!(tiles(&state.0), parameters);
                assert_alike(&three_steps(&mut state, |x| x.shard(&mesh, &["data"])), &expected);
                assert_eq!(tiles(&state.1), parameters.map(|it| [it; 2]).concat());
                let before = runtime.metrics();
                assert!(before.max_segment_inputs <= limit && before.live_bytes < 4 * 3 * 54 * 4 + 1000);
                assert_no_recompile(|| three_steps(&mut state, |x| x.shard(&mesh, &["data"])));
                assert!(runtime.metrics().donations - before.donations >= 3 * 8);
                if limit > 8 {
                    let (_, gradients) =
                        value_and_grad(&mut state.0, |model| loss_of(model, &wave(0.0, &[8, 8])));
                    mark_step().unwrap();
                    assert_eq!(tiles(&gradients), parameters);
                }
            },
        );
    }
}

#[test]
fn a_clone_of_a_sharded_model_stays_as_it_was() {
    on_devices(|_| {
        let (mesh, mut state) = (grid(), fresh());
        mesh.fully_shard(&mut state.0, "data");
        three_steps(&mut state, |x| x);
        let (snapshot, before) = (state.0[0].clone(), all_values(&state.0[0]));
        three_steps(&mut state, |x| x);
        assert!(all_values(&snapshot) == before && all_values(&state.0[0]) != before);
    });
}

#[test]
fn a_jitted_step_keeps_its_state_sharded() {
    let expected = on_xla(|_| three_steps(&mut fresh(), |x| x));
    on_devices(|_| {
        let step = jit_mut(|(model, optimizer): &mut (Mlp, AdamW), x: &Tensor| {
            let (loss, gradients) = value_and_grad(model, |model| loss_of(model, x));
            optimizer.step(model, gradients);
            loss
        });
        for (is_sharded, tile) in [(true, [8, 8]), (false, [16, 8])] {
            let mut state = fresh();
            if is_sharded {
                grid().fully_shard(&mut state.0, "model");
            }
            let losses = [0.0, 1.0, 2.0].map(|seed| step(&mut state, &wave(seed, &[8, 8])));
            mark_step().unwrap();
            assert_alike(&losses.each_ref().map(value), &expected);
            assert_eq!([&tiles(&state.0)[0], &tiles(&state.1)[0]], [&tile; 2]);
        }
    });
}

#[test]
fn constraints_pass_through_transforms_and_rolled_loops() {
    let compute = |constrain: &(dyn Fn(&Tensor) -> Tensor + Sync)| {
        let (weight, rows) = (wave(0.0, &[4, 4]), wave(1.0, &[100, 4]));
        let cell = |w: &Tensor, h: &Tensor, x: &Tensor| constrain(&(w.matmul(h) + x).tanh());
        let looped = |w: &Tensor| (0..100).fold(rows.i(0), |h, at| cell(w, &h, &rows.i(at))).sum(..);
        let scanned = |w: &Tensor| scan(&rows.i(0), &rows, |h, x| (cell(w, &h, &x), ())).0.sum(..);
        let mapped = vmap(&rows, |x| cell(&weight, x, x));
        let tangent = jvp(&weight, &weight, |w| cell(w, &rows.i(0), &rows.i(1))).1;
        let results = (grad(&weight, looped), grad(&weight, scanned), mapped, tangent);
        mark_step().unwrap();
        results
    };
    let expected = on_xla(|_| all_values(&compute(&Tensor::clone)));
    on_devices(|runtime| {
        let mesh = grid();
        let results = compute(&|x| x.shard(&mesh, &["model"]));
        assert_eq!(results.2.shard_shape(), [100, 2]);
        assert!(runtime.recompiles().iter().flat_map(|it| &it.loops).any(|it| it.contains("was rolled")));
        assert_alike(&all_values(&results), &expected);
    });
}

/// The losses of 64 members in three steps, and the members. `place` is for the members and for each batch.
fn ensemble_run(place: impl Fn(&mut Vec<Mlp>), batch: impl Fn(Tensor) -> Tensor) -> (Vec<f64>, Vec<Mlp>) {
    markstep::seed(0);
    let mut members = Vec::from_iter((0..64).map(|_| mlp(&[8, 16, 4])));
    let mut optimizer = AdamW::new(1e-2);
    place(&mut members);
    let mut step = |seed: i32| {
        let x = batch(wave(seed.into(), &[8, 8]));
        train(&mut members, &mut optimizer, |all| {
            all.iter().map(|it| forward(it, &x).square().mean(..)).sum()
        })
    };
    (Vec::from_iter((0..3).map(&mut step)), members)
}

#[test]
fn members_are_a_map_on_a_mesh() {
    let (expected, plain) = on_interpreter(|| ensemble_run(|_| {}, |x| x));
    let expected_weights = on_interpreter(|| all_values(&plain));
    for weights in [None, Some(&["model"][..])] {
        on_devices(|runtime| {
            let mesh = grid();
            let place = |members: &mut Vec<Mlp>| {
                if let Some(spec) = weights {
                    members.visit_mut(&mut Default::default(), &mut |_, it| *it = it.shard(&mesh, spec));
                }
            };
            let (actual, members) = ensemble_run(place, |x| x.shard(&mesh, &["data"]));
            let last = runtime.recompiles().pop().unwrap();
            assert!(last.loops.iter().any(|it| it.contains("rolled as a map")), "{last}");
            let metrics = runtime.metrics();
            assert!(metrics.last_step_segments <= 2 && metrics.max_segment_inputs < 64, "{metrics}");
            assert_eq!(members[5][0].weight.shard_shape(), if weights.is_some() { [8, 8] } else { [16, 8] });
            assert_alike(&actual, &expected);
            assert_alike(&all_values(&members), &expected_weights);
        });
    }
}

#[test]
fn members_that_a_mesh_only_reads_stay_unsharded() {
    on_devices(|runtime| {
        let members = Vec::from_iter((0..64).map(|_| mlp(&[8, 16, 4])));
        let mean = |x: &Tensor| members.iter().map(|it| forward(it, x).tanh()).sum::<Tensor>() / 64.0;
        let x = wave(0.0, &[8, 8]);
        let expected = values(&mean(&x));
        let spread = x.shard(&grid(), &["data"]);
        assert_alike(&values(&mean(&spread)), &expected);
        assert!(runtime.recompiles().pop().unwrap().loops.iter().any(|it| it.contains("rolled as a map")));
        let again = assert_no_recompile(|| [values(&mean(&spread)), values(&mean(&spread))]);
        assert_alike(&again[1], &expected);
        assert_eq!(values(&mean(&x)), expected);
    });
}

#[test]
fn a_checkpoint_resumes_on_the_same_mesh_on_another_or_on_none() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.safetensors");
    let (expected, meshes) = on_devices(|_| {
        let mut state = fresh();
        grid().fully_shard(&mut state.0, "data");
        three_steps(&mut state, |x| x);
        checkpoint::save_training(&path, &state.0, &state.1).unwrap();
        let other = Mesh::on(4..8, [("data", 4)]).unwrap();
        (three_steps(&mut state, |x| x), [(Some(grid()), [8, 8]), (Some(other), [4, 8]), (None, [16, 8])])
    });
    for (mesh, tile) in meshes {
        // A runtime that has run steps gets its lent inputs back from XLA's threads, so its count of bytes may still fall.
        on_devices(|runtime| {
            let (mut state, live) = (fresh(), runtime.metrics().live_bytes);
            mesh.iter().for_each(|mesh| mesh.fully_shard(&mut state.0, "data"));
            checkpoint::resume(&path, &mut state.0, &mut state.1).unwrap();
            assert_eq!(tiles(&state.0)[0], tile);
            assert_eq!(BTreeSet::from_iter(tiles(&state.1)), BTreeSet::from_iter(tiles(&state.0)));
            assert_eq!(runtime.metrics().live_bytes, live, "nothing goes to a device whole");
            let losses = three_steps(&mut state, |x| x);
            assert_alike(&losses, &expected);
            assert!(tile != [8, 8] || losses == expected);
        });
    }
    on_devices(|_| {
        let mut narrow = fresh().0;
        narrow.cast_floats(DType::BF16);
        grid().fully_shard(&mut narrow, "data");
        checkpoint::load(&path, &mut narrow).unwrap();
        assert_eq!((narrow[0].weight.dtype(), narrow[0].weight.shard_shape()), (DType::BF16, vec![8, 8]));
    });
}

#[test]
fn the_caches_tell_shardings_apart() {
    let folder = tempfile::tempdir().unwrap();
    let run = || {
        let change = |config: &mut markstep::Config| {
            (config.cpu_devices, config.cache_dir) = (8, Some(folder.path().into()))
        };
        on_xla_with(change, |runtime| {
            let other = Mesh::on(4..8, [("data", 2), ("model", 2)]).unwrap();
            for (mesh, spec, tile) in [
                (grid(), ["data", "_"], [2, 4]),
                (grid(), ["_", "data"], [4, 2]),
                (other, ["data", "_"], [2, 4]),
            ] {
                let doubled = Tensor::from_slice(&Vec::from_iter(0..16), [4, 4]).shard(&mesh, &spec) * 2;
                assert_eq!(doubled.to_vec::<i32>().unwrap(), Vec::from_iter((0..32).step_by(2)));
                assert_eq!(doubled.shard_shape(), tile);
            }
            assert_eq!(runtime.recompiles()[1].difference, "input 0 is sharded in another way");
            (runtime.metrics().compiles, runtime.metrics().disk_hits)
        })
    };
    assert_eq!([run(), run()], [(3, 0), (0, 3)]);
}

#[test]
fn a_backend_that_cannot_partition_runs_a_sharded_step_whole() {
    runtime(BackendKind::Interpreter, |config| config.cpu_devices = 4).enter(|| {
        let (mesh, mut state) = (grid(), fresh());
        mesh.fully_shard(&mut state.0, "data");
        let losses = three_steps(&mut state, |x| x.shard(&mesh, &["data"]));
        assert_eq!(losses, three_steps(&mut fresh(), |x| x));
    });
}

#[test]
fn what_one_step_cannot_do_is_an_error_that_loses_nothing() {
    on_devices(|_| {
        let meshes = [0..2, 2..4].map(|devices| Mesh::on(devices, [("a", 2)]).unwrap());
        let [a, b] = meshes.each_ref().map(|mesh| Tensor::new([1, 2]).shard(mesh, &["a"]) * 2);
        assert!(mark_step().unwrap_err().to_string().contains("[0, 1] and others on [2, 3]"));
        assert_eq!([&a, &b].map(|it| it.to_vec::<i32>().unwrap()), [[2, 4]; 2]);
        assert_eq!((a.shard(&meshes[1], &[]) + &b).to_vec::<i32>().unwrap(), [4, 8]);
        let mixed = spawn(4..6, |world| Ok(world.all_reduce(&a + 1, ReduceOp::Sum).to_vec::<i32>()?));
        assert!(mixed.unwrap_err().to_string().contains("both sharded tensors and a group's collectives"));
    });
}

#[test]
fn a_spec_or_a_mesh_that_does_not_fit_is_refused() {
    on_devices(|_| {
        let (mesh, x) = (grid(), Tensor::zeros([4, 3]));
        for (spec, message) in [
            (&["batch"][..], r#"the mesh {"data": 2, "model": 2} has no axis "batch""#),
            (&["_", "data"], r#"axis 1 does not divide into the 2 parts of "data""#),
            (&["data+data"], r#"the spec ["data+data"] names "data" twice"#),
            (&["_"; 3], r#"the spec ["_", "_", "_"] has more entries than there are axes"#),
        ] {
            assert_eq!(panic_message(|| x.shard(&mesh, spec)), format!("shard: {message}, for f32[4, 3]"));
        }
        let mut model = mlp(&[4, 4, 3]);
        assert!(panic_message(|| mesh.place(&mut model, &["data"])).ends_with("for 1.weight f32[3, 4]"));
        assert!(panic_message(|| mesh.place_by_name(&mut model, &[("*.weights", &[])])).contains("matches"));
        assert_eq!(model[0].weight.shard_shape(), [4, 4]);
        for axes in [
            [("a", 4), ("b", 4)],
            [("a", 2), ("a", 2)],
            [("a", 0), ("b", 2)],
            [("_", 1), ("b", 2)],
            [("a", usize::MAX), ("b", 2)],
        ] {
            assert!(matches!(Mesh::new(axes), Err(Error::Device(_))), "{axes:?}");
        }
        assert!(Mesh::on(0..3, [("a", 2)]).is_err() && Mesh::on([1, 1], [("a", 2)]).is_err());
    });
}

#[test]
fn ops_are_right_along_their_split_axes() {
    let slice_of_padding = "%x = input number=0 : f32[2]
        %split = shard %x parts=2 devices=0,1 : f32[2]
        %fill = constant value=7.0 : f32[]
        %padded = pad %split %fill axis=0 low=2 high=2 interior=0 : f32[6]
        %y = slice %padded axis=0 start=4 stride=1 : f32[1]";
    let update_past_the_end = "%x = input number=0 : f32[4]
        %split = shard %x parts=2 devices=0,1 : f32[4]
        %part = input number=1 : f32[1]
        %start = constant value=9 : i64[]
        %updated = dynamic_update %split %part %start axis=0 : f32[4]
        %y = shard %updated parts=2 devices=0,1 : f32[4]";
    let interior_padding = "%x = input number=0 : f32[3]
        %fill = constant value=7.0 : f32[]
        %padded = pad %x %fill axis=0 low=0 high=1 interior=1 : f32[6]
        %y = shard %padded parts=2 devices=0,1 : f32[6]";
    let grouped_convolution = "%image = input number=0 : f32[3, 2, 2, 4]
        %kernel = input number=1 : f32[2, 2, 2, 2]
        %split = shard %kernel parts=1,1,1,2 devices=0,1 : f32[2, 2, 2, 2]
        %y = conv %image %split groups=2 stride=1,1 low=0,0 high=0,0 input_dilation=1,1 kernel_dilation=1,1 : f32[3, 1, 1, 2]";
    let split_window = "%image = input number=0 : f32[1, 4, 2]
        %kernel = input number=1 : f32[2, 2, 1]
        %features = shard %image parts=1,1,2 devices=0,1,2,3 : f32[1, 4, 2]
        %taps = shard %kernel parts=2,1,1 devices=0,1,2,3 : f32[2, 2, 1]
        %y = conv %features %taps groups=1 stride=1 low=0 high=-1 input_dilation=2 kernel_dilation=2 : f32[1, 4, 1]";
    let uneven_scatter = "%x = input number=0 : f32[4, 5]
        %negative = neg %x : f32[4, 5]
        %split = shard %negative parts=2,1 devices=0,1,2,3 : f32[4, 5]
        %rows = constant value=3 : i32[3]
        %updates = slice %split axis=0 start=1 stride=1 : f32[3, 5]
        %y = scatter_max %split %rows %updates axis=0 batch=0 : f32[4, 5]";
    let product_over_two_axes = "%x = input number=0 : f32[2]
        %vector = shard %x parts=2 devices=1,2,4,7,9,10,0,3,5,6,8,11 : f32[2]
        %m = input number=1 : f32[2, 2]
        %matrix = shard %m parts=2,2 devices=1,2,4,0,6,8,7,9,10,3,5,11 : f32[2, 2]
        %product = dot %vector %matrix lhs=0 rhs=1 : f32[2]
        %y = shard %product parts=2 devices=1,2,4,7,9,10,0,3,5,6,8,11 : f32[2]";
    let runtime = runtime(BackendKind::Pjrt, |it| (it.cpu_devices, it.rewrite) = (12, RewriteLevel::Off));
    for text in [
        slice_of_padding,
        update_past_the_end,
        interior_padding,
        grouped_convolution,
        split_window,
        uneven_scatter,
        product_over_two_axes,
    ] {
        let graph: Graph = format!("{text}\nreturn %y").parse().unwrap();
        let counting = |ty: &Type| {
            Literal::from_slice(&Vec::from_iter((1..=ty.elements()).map(|it| it as f32)), &ty.shape)
        };
        let inputs = graph.inputs().iter().map(|&id| counting(&graph[id].ty)).collect();
        assert_eq!(graph.to_string().parse().as_ref(), Ok(&graph));
        let program = Program { graph, inputs, scalars: Vec::new() };
        let outcome = program.compare(&program.run(&runtime), Match::Value);
        outcome.unwrap_or_else(|error| panic!("{error} in\n{}", program.graph));
    }
}
