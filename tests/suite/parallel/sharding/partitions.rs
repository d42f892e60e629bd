//! A step computes the same however its values are split, and moves no more than it must.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use markstep::parallel::Mesh;
use markstep::prelude::*;
use markstep::{Combine, Order, Quantization, fft, linalg};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::helpers::*;
use crate::properties::for_any_bytes;
use crate::support::sharding::sharded_equals_the_interpreter;

fn square() -> Mesh {
    Mesh::new([("p", 2), ("q", 2)]).unwrap()
}

fn line() -> Mesh {
    Mesh::new([("p", 8)]).unwrap()
}

#[test]
fn random_programs_compute_the_same_on_random_meshes() {
    static OUTPUTS: AtomicUsize = AtomicUsize::new(0);
    static JUDGED: AtomicUsize = AtomicUsize::new(0);
    for_any_bytes(effort(3, 10), 256, |bytes| {
        let bytes = bytes.to_vec();
        within_a_minute(move || {
            let coverage = sharded_equals_the_interpreter(&bytes);
            OUTPUTS.fetch_add(coverage.outputs, Relaxed);
            JUDGED.fetch_add(coverage.judged, Relaxed);
        });
    });
    let [outputs, judged] = [&OUTPUTS, &JUDGED].map(|count| count.load(Relaxed));
    assert!(judged * 10 > outputs * 8, "only {judged} of {outputs} outputs had a right answer");
}

#[test]
fn a_scatter_on_a_mesh_of_two_axes_keeps_its_base() {
    on_devices(|_| {
        let mesh = square();
        let base = Tensor::from_slice(&[10f32; 16], [4, 4]).shard(&mesh, &["p+q"]);
        let indices = Tensor::new([[0i64, 1, 2, 3]; 4]).shard(&mesh, &["p", "q"]);
        let ones = Tensor::from_slice(&[1f32; 16], [4, 4]).shard(&mesh, &["p", "q"]);
        assert_close(&base.scatter_add(1, &indices, &ones), &[11.0; 16], 0.0);
    });
}

#[test]
fn the_gradient_of_a_gather_adds_to_another_on_a_mesh_of_two_axes() {
    on_devices(|_| {
        let mesh = square();
        let tens = Tensor::from_slice(&[10f32; 16], [4, 4]).shard(&mesh, &["p+q"]);
        let indices = Tensor::new([[0i64, 1, 2, 3]; 4]).shard(&mesh, &["p", "q"]);
        let ones = Tensor::from_slice(&[1f32; 16], [4, 4]).shard(&mesh, &["p", "q"]);
        let loss = |x: &Tensor| (x.gather(1, &indices) * &ones).sum(..) + (x * &tens).sum(..);
        assert_close(&grad(&wave(0.0, &[4, 4]), loss), &[11.0; 16], 0.0);
    });
}

#[test]
fn a_nan_on_one_device_wins_as_it_does_on_a_single_device() {
    let results = |x: &Tensor| {
        let sorted = x.sort(0, Order::Ascending).0;
        let largest = x.topk(2, 0, Order::Descending).0;
        let halves = Tensor::new([0i64, 0, 0, 0, 1, 1, 1, 1]);
        let scattered = x.i(..2).scatter_reduce(0, &halves, x, Combine::Max, true);
        let results =
            [x.max(0), x.min(0), x.argmax(0), x.argmin(0), sorted, largest, x.cummax(0).0, scattered];
        values(&Tensor::cat(results.map(|it| it.cast(DType::F64).reshape(-1)), 0))
    };
    on_devices(|_| {
        for dtype in [DType::F32, DType::BF16, DType::F64] {
            let x = Tensor::new([1.0, 9.0, 3.0, f64::NAN, 5.0, 6.0, 7.0, 8.0]).cast(dtype);
            let actual = results(&x.shard(&line(), &["p"]));
            assert!(actual[0].is_nan() && actual[1].is_nan(), "{dtype}: {actual:?}");
            assert_close(&Tensor::new(&actual[..]), &results(&x), 0.0);
        }
    });
}

#[test]
fn partial_sums_in_half_precision_are_neither_rounded_nor_infinite() {
    on_devices(|_| {
        let x = Tensor::new([[300f32, 1.0, -300.0, 1.0]]).cast(DType::F16).shard(&square(), &["_", "p"]);
        let y = Tensor::new([[300f32], [1.0], [300.0], [2.0]]).cast(DType::F16).shard(&square(), &["p"]);
        assert_close(&x.matmul(&y), &[3.0], 0.0);
    });
}

#[test]
fn a_sum_that_is_split_among_devices_and_then_into_blocks_is_exact() {
    on_devices(|_| {
        let ones = Tensor::from_slice(&[1f32; 1 << 17], [1 << 17]).cast(DType::BF16).shard(&square(), &["p"]);
        assert_close(&ones.matmul(&ones), &[f64::from(1 << 17)], 0.0);
    });
}

#[test]
fn a_whole_quantized_weight_multiplies_a_sharded_batch() {
    on_devices(|_| {
        let weight = wave(0.0, &[8, 64]).quantize(Quantization::Q4_0).unwrap();
        let x = wave(1.0, &[4, 64]);
        let expected = values(&x.matmul(&weight.t()));
        assert_close(&x.shard(&square(), &["p", "q"]).matmul(&weight.t()), &expected, 1e-4);
    });
}

#[test]
fn factorizations_and_transforms_take_any_split() {
    let results = |a: &Tensor| {
        let definite = a.matmul(&a.transpose(1, 2)) + Tensor::eye(4);
        let spectrum = fft::rfft(a, -1);
        let results =
            [linalg::cholesky(&definite), linalg::inv(&definite), linalg::qr(&definite).1, spectrum.real];
        values(&Tensor::cat(results.map(|it| it.reshape(-1)), 0))
    };
    on_devices(|_| {
        let a = wave(0.0, &[2, 4, 4]);
        let expected = Tensor::new(&results(&a)[..]);
        assert_close(&expected, &results(&a.shard(&square(), &["p", "_", "q"])), 1e-4);
    });
}

#[test]
fn collectives_inside_and_beside_a_loop_never_overlap() {
    // Whether they can depends on how XLA happens to share buffers. In this pack they did, in one run of a few, and crashed.
    let bytes =
        Vec::from_iter((0..32u64).flat_map(|word| xxh3_64_with_seed(&word.to_le_bytes(), 46).to_le_bytes()));
    within_a_minute(move || {
        for _ in 0..8 {
            sharded_equals_the_interpreter(&bytes);
        }
    });
}

/// How many all-gathers and reduce-scatters a training step of an embedding and a layer has.
fn collectives_of_a_step(place: impl Fn(&Mesh, &mut (Embedding, Linear))) -> [usize; 2] {
    let folder = tempfile::tempdir().unwrap();
    let change = |config: &mut markstep::Config| {
        config.cpu_devices = 8;
        config.dump_dir = Some(folder.path().into());
    };
    on_xla_with(change, |_| {
        let mut model = (Embedding::new(64, 16), Linear::new(16, 32));
        place(&line(), &mut model);
        let ids = Tensor::from_slice(&Vec::from_iter((0..512i64).map(|it| it * 7 % 64)), [32, 16]);
        let ids = ids.shard(&line(), &["p"]);
        mark_step().unwrap();
        std::fs::remove_dir_all(folder.path()).unwrap();
        let (_, _gradients) = value_and_grad(&mut model, |(embedding, layer)| {
            layer.forward(&embedding.forward(&ids).dropout(0.5)).tanh().sum(..)
        });
        mark_step().unwrap();
    });
    let files = std::fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path());
    let modules =
        files.filter(|path| path.extension().unwrap() == "pb").map(|path| std::fs::read(path).unwrap());
    let bytes = Vec::from_iter(modules.flatten());
    // Such as `all-gather.12`, which is an instruction's name.
    ["all-gather.", "reduce-scatter."].map(|name| String::from_utf8_lossy(&bytes).matches(name).count())
}

#[test]
fn data_parallelism_gathers_neither_activations_nor_indices() {
    assert_eq!(collectives_of_a_step(|mesh, model| mesh.replicate(model)), [0, 0]);
}

#[test]
fn full_sharding_gathers_only_parameters_and_scatters_their_gradients() {
    // There are three, and both passes read the layer's weight.
    assert_eq!(collectives_of_a_step(|mesh, model| mesh.fully_shard(model, "p")), [4, 3]);
}
