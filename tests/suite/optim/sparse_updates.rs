//! An optimizer's step on an embedding works from the rows that were read.

use markstep::Runtime;
use markstep::prelude::*;

use crate::helpers::*;

#[test]
fn gradient_descent_on_an_embedding_touches_only_the_rows_that_were_read() {
    on_xla(|runtime| {
        let (mut table, rows) = (Tensor::ones([100_000, 8]) * 2.0, Tensor::new([5i64, 70_000, 5]));
        mark_step().unwrap();
        let (_, grads) = value_and_grad(&mut table, |table| table.i(&rows).square().sum(..));
        Sgd::new(0.125).step(&mut table, grads);
        mark_step().unwrap();
        let metrics = runtime.metrics();
        assert!(metrics.peak_bytes < metrics.live_bytes * 11 / 10, "a dense gradient was made: {metrics}");
        assert_eq!([5, 6, 70_000].map(|row| value(&table.i(row).i(0))), [1.0, 2.0, 1.5]);
    });
}

#[test]
fn adam_on_an_embedding_makes_no_dense_gradient_and_adds_up_repeated_rows() {
    let train = |runtime: &Runtime| {
        let (mut table, rows) = (wave(0.0, &[50_000, 8]), Tensor::new([[5i64, 40_000], [5, 7]]));
        let (mut optimizer, scales) = (AdamW::new(0.1), wave(1.0, &[2, 2, 8]));
        (0..3).for_each(|_| {
            _ = train(&mut table, &mut optimizer, |it| (it.i(&rows).square() * &scales).sum(..))
        });
        let metrics = runtime.metrics();
        (
            values(&table.i(&Tensor::new([5i64, 6, 7, 40_000]))),
            metrics.peak_bytes as f64 / metrics.live_bytes as f64,
        )
    };
    let (dense, _) = on_xla_with(|config| config.rewrite = markstep::RewriteLevel::Off, train);
    let (sparse, excess) = on_xla(train);
    assert_close(&Tensor::new(sparse), &dense, 1e-6);
    assert!(excess < 1.1, "the peak was {excess} times the weights and their moments");
}

#[test]
fn many_small_updates_of_one_row_are_not_rounded_away() {
    on_xla(|_| {
        let (mut table, rows) =
            (Tensor::new(vec![1f32; 1_600_000]).reshape([-1, 16]), Tensor::new(vec![7i64; 4096]));
        let (_, grads) = value_and_grad(&mut table, |table| table.i(&rows).mean(..));
        Sgd::new(1e-3).step(&mut table, grads);
        mark_step().unwrap();
        assert_close(&table.i(7), &[1.0 - 1e-3 / 16.0; 16], 1e-7);
    });
}
