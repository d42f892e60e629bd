//! The parts of the DSL that PyTorch's op cases do not reach.

use markstep::data::Batcher;
use markstep::internals::DTYPES;
use markstep::prelude::*;
use markstep::{Order, Padding};

use crate::helpers::*;

fn ints(tensor: Tensor) -> Vec<i64> {
    tensor.to_vec().unwrap()
}

#[test]
fn indexing_follows_python() {
    on_interpreter(|| {
        let x = Tensor::arange(12).reshape((3, -1));
        assert_eq!(ints(x.i((.., -1))), [3, 7, 11]);
        assert_eq!(ints(x.i((1.., 1..=2))), [5, 6, 9, 10]);
        assert_eq!(ints(x.i((-1, ..-2))), [8, 9]);
        assert_eq!(ints(x.i((..=-1, 3..99))), [3, 7, 11]);
        assert_eq!(x.i((5.., ..)).shape(), [0, 4]);
        assert_eq!(ints(x.i((1, &Tensor::new([[0u8], [3]])))), [4, 7]);
        assert_eq!(ints(x.step_by(1, 3)), [0, 3, 4, 7, 8, 11]);
        assert_eq!(ints(x.diagonal()), [0, 5, 10]);
    });
}

#[test]
fn padding_modes_follow_pytorch() {
    on_interpreter(|| {
        let padded = |amounts: [i32; 2], padding| ints(Tensor::arange(4).pad(amounts, padding));
        assert_eq!(padded([2, 1], Padding::Reflect), [2, 1, 0, 1, 2, 3, 2]);
        assert_eq!(padded([2, -1], Padding::Replicate), [0, 0, 0, 1, 2]);
        assert_eq!(padded([1, 2], Padding::Circular), [3, 0, 1, 2, 3, 0, 1]);
    });
}

#[test]
fn promotion_follows_pytorch() {
    use DType::*;
    let (vector, scalar) = (|dtype| Tensor::zeros(2).cast(dtype), |dtype| Tensor::zeros(()).cast(dtype));
    for (a, b, expected) in
        [(U8, I8, I16), (Bool, I32, I32), (I64, F16, F16), (F16, BF16, F32), (U32, I32, I64), (F32, F64, F64)]
    {
        assert_eq!((vector(a) + vector(b)).dtype(), expected);
    }
    let results = [
        vector(F32) * scalar(F64),
        vector(I32) * scalar(F64),
        vector(BF16) * 0.5,
        vector(U8) * 0.5,
        vector(U8) + 1,
        vector(I32) / 2,
    ];
    assert_eq!(results.map(|result| result.dtype()), [F32, F64, BF16, F32, U8, F32]);
}

#[test]
fn every_dtype_computes_on_xla() {
    on_xla(|_| {
        let results = DTYPES.map(|dtype| {
            let x = Tensor::new([3f32, 0.0, 2.0]).cast(dtype);
            Tensor::cat(
                [(&x * &x + true).cast(DType::F64), x.sort(0, Order::Ascending).0.cumsum(0).cast(DType::F64)],
                0,
            )
        });
        mark_step().unwrap();
        assert_eq!(values(&results[0]), [1.0, 1.0, 1.0, 0.0, 1.0, 2.0]);
        results[1..].iter().for_each(|result| assert_eq!(values(result), [10.0, 1.0, 5.0, 0.0, 2.0, 5.0]));
    });
}

#[test]
fn integer_arithmetic_follows_python() {
    on_both(|| {
        let x = Tensor::new([-7i64, 7, -1, 3]);
        assert_eq!(
            [ints(x.floor_div(2)), ints(&x % -3), ints(x.pow(3))],
            [[-4, 3, -1, 1], [-1, -2, -1, 0], [-343, 343, -1, 27]]
        );
        assert_eq!(ints(Tensor::new([-128i8, 127]).floor_div(Tensor::new([3i8, -3]))), [-43, -43]);
        assert_eq!(ints(x.pow(Tensor::new([2i64, -1, 65, 39]))), [49, 0, -1, 3i64.pow(39)]);
        assert_eq!(Tensor::new([f32::NAN, 1e10, -1.9]).cast(DType::I8).to_vec::<i8>().unwrap(), [0, 127, -1]);
    });
}

#[test]
fn printing_is_aligned_and_abridged() {
    on_interpreter(|| {
        assert_eq!(
            Tensor::new([[1f32, -2.5], [30.0, f32::NAN]]).to_string(),
            "[[ 1.0000, -2.5000],\n [30.0000,     NaN]]"
        );
        assert_eq!(
            format!("{:.1} {:?}", Tensor::new([1e-6f32, 1.0]), Tensor::ones([2, 3])),
            "[1.0e-6,  1.0e0] Tensor(f32[2, 3])"
        );
        assert_eq!(Tensor::arange(2000).to_string(), "[   0,    1,    2, ..., 1997, 1998, 1999]");
        assert_eq!(Tensor::new([[[true]], [[false]]]).to_string(), "[[[ true]],\n\n [[false]]]");
    });
}

#[test]
fn ndarrays_convert_in_logical_order() {
    let array = ndarray::array![[1, 2, 3], [4, 5, 6]];
    let tensor = Tensor::from(&array.t());
    assert_eq!(tensor.to_vec::<i32>().unwrap(), [1, 4, 2, 5, 3, 6]);
    assert_eq!(tensor.to_ndarray::<i32>().unwrap(), array.t().into_dyn());
}

#[test]
fn shards_of_an_epoch_are_disjoint_equal_and_repeatable() {
    let rows = |shard, epoch| -> Vec<Vec<i64>> {
        Batcher::new(21, 4).shuffled(1).shard(shard, 2).epoch(epoch).map(ints).collect()
    };
    assert_eq!(rows(0, 0).iter().map(Vec::len).collect::<Vec<_>>(), [4, 4, 2]);
    let seen: std::collections::BTreeSet<i64> =
        [rows(0, 0), rows(1, 0)].concat().concat().into_iter().collect();
    assert!(seen.len() == 20 && rows(0, 0) == rows(0, 0) && rows(0, 0) != rows(0, 1));
    let padded = |rows, shard| {
        Batcher::new(rows, 9).shard(shard, 3).pad_shards().epoch(0).flat_map(ints).collect::<Vec<_>>()
    };
    assert_eq!([0, 1, 2].map(|shard| padded(4, shard)), [[0, 3], [1, 0], [2, 1]]);
    assert!(padded(1, 2) == [0] && padded(0, 1).is_empty());
    assert_eq!(Batcher::new(5, 2).drop_last().epoch(0).map(ints).collect::<Vec<_>>(), [[0, 1], [2, 3]]);
}
