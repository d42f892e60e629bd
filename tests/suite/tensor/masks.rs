//! Indexing by masks and by several tensors, and the other ops whose sizes depend on data.

use markstep::prelude::*;
use markstep::{Error, vmap};
use proptest::prelude::any;

use crate::helpers::*;
use crate::support::dynamic::selections_equal_loops;

fn counting(shape: &[usize]) -> Tensor {
    Tensor::arange(shape.iter().product::<usize>()).reshape(shape)
}

#[track_caller]
fn check(tensor: &Tensor, shape: &[usize], expected: &[i64]) {
    assert_eq!((tensor.shape(), &tensor.to_vec::<i64>().unwrap()[..]), (shape, expected));
}

#[test]
fn random_selections_equal_plain_loops() {
    on_interpreter(|| for_cases(effort(50, 200), any::<[u8; 32]>(), |bytes| selections_equal_loops(&bytes)));
    on_xla(|_| for_cases(effort(1, 2), any::<[u8; 32]>(), |bytes| selections_equal_loops(&bytes)));
}

#[test]
fn the_axes_of_several_indices_go_where_pytorch_puts_them() {
    on_interpreter(|| {
        let x = counting(&[2, 3, 4]);
        let pair = Tensor::new([1, 0]);
        let other = Tensor::new([-1, 2]);
        check(&x.i((.., &pair, &other)), &[2, 2], &[7, 2, 19, 14]);
        check(&x.i((&pair, .., &other)), &[2, 3], &[15, 19, 23, 2, 6, 10]);
        check(&x.i((&pair.unsqueeze(1), &other, 1..2)), &[2, 2, 1], &[21, 21, 9, 9]);
        check(&x.i((&pair, 1, &other)), &[2], &[19, 6]);
        check(&x.i((1, .., &other)), &[3, 2], &[15, 14, 19, 18, 23, 22]);
        check(&x.i((&x.i((.., .., 0)).gt(12), 1..3)), &[2, 2], &[17, 18, 21, 22]);
        check(&x.i((.., &Tensor::new([true, false, true]), &other)), &[2, 2], &[3, 10, 15, 22]);
        check(&pair.cast(DType::I64).i(&Tensor::new(true)), &[1, 2], &[1, 0]);
    });
}

#[test]
fn gradients_reach_the_selected_elements() {
    on_both(|| {
        let x = Tensor::new([3.0f32, -1.0, 3.0, 2.0]);
        let mask = x.gt(0);
        let weighted = |y: Tensor| (&y * (Tensor::arange(y.numel()) + 1)).sum(..);
        let gradient = |f: &dyn Fn(&Tensor) -> Tensor| values(&grad(&x, |x| weighted(f(x))));
        assert_eq!(gradient(&|x| x.i(&mask)), [1.0, 0.0, 2.0, 3.0]);
        assert_eq!(gradient(&|x| x.masked_select_static(&mask, 5, 0.0)), [1.0, 0.0, 2.0, 3.0]);
        assert_eq!(gradient(&|x| x.masked_scatter(&mask, x)), [1.0, 5.0, 4.0, 0.0]);
        assert_eq!(gradient(&|x| x.index_put([&mask], x.i(1..), false)), [0.0, 3.0, 3.0, 4.0]);
        assert_eq!(gradient(&|x| x.index_put([&mask], x.i(1), true)), [1.0, 10.0, 3.0, 4.0]);
        assert_eq!(gradient(&|x| x.unique().values), [3.0, 1.0, 0.0, 2.0]);
        assert_eq!(gradient(&|x| x.repeat_interleave(&Tensor::new([2, 0, 1, 1]), 0)), [3.0, 0.0, 3.0, 4.0]);
    });
}

#[test]
fn no_nan_equals_another() {
    on_both(|| {
        let unique = Tensor::new([f32::NAN, 1.0, f32::NAN, 1.0]).unique();
        assert_close(&unique.values, &[1.0, f64::NAN, f64::NAN], 0.0);
        check(&unique.counts, &[3], &[2, 1, 1]);
    });
}

#[test]
fn the_static_forms_work_in_a_traced_function_and_the_others_name_them() {
    on_both(|| {
        let x = Tensor::new([[0i64, 5, 5], [7, 0, 0]]);
        check(&vmap(&x, |row| row.nonzero_static(2, -1)), &[2, 2, 1], &[1, 2, 0, -1]);
        check(&vmap(&x, |row| row.unique_static(3, 9).counts), &[2, 3], &[1, 2, 0, 2, 1, 0]);
        let counts = Tensor::new([1, 2, 0]);
        check(
            &vmap(&x, |row| row.repeat_interleave_static(&counts, 0, 4)),
            &[2, 4],
            &[0, 5, 5, 5, 7, 0, 0, 0],
        );
        check(&vmap(&x, |row| row.index_put([row.gt(0)], 1, false)), &[2, 3], &[0, 1, 1, 1, 0, 0]);
        let message = panic_message(|| vmap(&x, |row| row.i(&row.gt(0))));
        assert_eq!(
            message,
            "index: the size of its result depends on data, which vmap cannot read. Use nonzero_static"
        );
    });
}

#[test]
fn a_mask_of_bad_data_gives_its_error_to_what_it_selects() {
    on_both(|| {
        let x = Tensor::new([1.0f32, 2.0]);
        let bad = x.index_select(0, &Tensor::new([0, 5]));
        let is_bad = |tensor: Tensor, text: &str| matches!(tensor.to_vec::<f32>(), Err(Error::Data(it)) if it.contains(text));
        assert!(is_bad(x.i(&bad.gt(0)).sum(..), "index 5 is out of range"));
        assert!(is_bad(x.repeat_interleave(&Tensor::new([1, -1]), 0), "a count must be from 0"));
        assert!(is_bad(x.masked_scatter(&x.gt(0), &x.i(..1)), "the mask's count must be from 0 to 1, got 2"));
        assert!(
            panic_message(|| x.i(&Tensor::new([true])))
                .contains("a mask must have the sizes [2] of its axes")
        );
    });
}

#[test]
fn the_masks_of_one_gate_take_one_launch() {
    on_xla(|runtime| {
        let gate = wave(0.0, &[64, 8]).argmax(-1);
        let counts = (0..8).map(|expert| gate.eq(expert).nonzero().size(0));
        assert_eq!((counts.sum::<usize>(), runtime.metrics().launches), (64, 1));
    });
}

#[test]
fn the_host_does_not_round_the_integers_of_a_mask() {
    on_interpreter(|| {
        check(&Tensor::new([1i64 << 60, (1 << 60) + 1]).eq(1i64 << 60).nonzero(), &[1, 1], &[0])
    });
}

#[test]
fn a_large_mask_stays_on_the_device_and_its_counts_share_programs() {
    on_xla(|runtime| {
        let x = Tensor::arange(300_000) * 2;
        mark_step().unwrap();
        let mut compiles = Vec::new();
        for count in 40..46i64 {
            assert_eq!(x.i(&x.lt(2 * count)).sum(..).item::<i64>().unwrap(), count * (count - 1));
            compiles.push(runtime.metrics().compiles);
        }
        assert_eq!(compiles[2], compiles[5]);
    });
}

#[test]
fn a_quantized_tensor_gives_a_mask() {
    on_interpreter(|| {
        let weights = (Tensor::arange(32).cast(DType::F32) - 29.5).reshape([1, 32]);
        let quantized = weights.quantize(markstep::Quantization::Q8_0).unwrap();
        check(&quantized.gt(0).nonzero(), &[2, 2], &[0, 30, 0, 31]);
    });
}

#[test]
fn no_index_fits_an_empty_axis() {
    on_both(|| {
        let added = Tensor::zeros([0, 2]).index_add(0, &Tensor::new([0]), &Tensor::ones([1, 2]));
        assert!(matches!(added.to_vec::<f32>(), Err(Error::Data(_))));
    });
}
