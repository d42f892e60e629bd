//! What leaves a scan, and what must stay in it.

use markstep::internals::{Graph, Op, Pipeline, Target, pending_step};
use markstep::prelude::*;
use markstep::{RewriteLevel, recompute, scan};

/// For each scan of the pending step, how many of its ops have this name.
fn left_in_scans(name: &str) -> Vec<usize> {
    let cut = Pipeline::new(&Target::CPU, RewriteLevel::Default).on_step(&mut pending_step());
    let count = |body: &Graph| body.iter().filter(|(_, node)| node.op.name() == name).count();
    let nodes = cut.invocations.iter().flat_map(|call| cut.segments[call.segment].graph.iter());
    nodes
        .filter(|(_, node)| matches!(node.op, Op::Scan(..)))
        .map(|(_, node)| count(&node.op.functions()[0].body))
        .collect()
}

/// `[input weights, state weights]`, whose gradients are left pending.
fn recurrent_gradients(
    xs: &Tensor,
    widths: [usize; 2],
    wrap: fn(&dyn Fn() -> Tensor) -> Tensor,
) -> Gradients {
    let (mut layers, start) = (
        widths.map(|it| Linear::new(it, widths[1])),
        Tensor::zeros([xs.size(1), widths[1]]).cast(xs.dtype()),
    );
    let (_, grads) = value_and_grad(&mut layers, |[input, hidden]| {
        let step =
            |state: Tensor, x: Tensor| (wrap(&|| (input.forward(&x) + hidden.forward(&state)).tanh()), ());
        scan(&start, xs, step).0.sum(..)
    });
    grads
}

#[test]
fn only_the_product_with_the_state_stays_in_a_recurrent_network() {
    let _alive = recurrent_gradients(&Tensor::randn([50, 8, 64]), [64, 128], |f| f());
    assert_eq!(left_in_scans("dot"), [1, 1]);
}

#[test]
fn half_precision_sums_its_weight_gradients_behind_the_scan_too() {
    let _alive = recurrent_gradients(&Tensor::randn([50, 8, 64]).cast(DType::BF16), [64, 128], |f| f());
    assert_eq!(left_in_scans("dot"), [1, 1]);
}

#[test]
fn a_recomputed_body_stores_no_factors() {
    let _alive = recurrent_gradients(&Tensor::randn([50, 8, 64]), [64, 128], |f| recompute(f));
    assert_eq!(left_in_scans("dot"), [1, 5]);
}

#[test]
fn a_scan_that_bounds_memory_still_does() {
    let (layer, left) = (Linear::new(256, 4096), |rows: usize, layer: &Linear| {
        let _alive = scan(&Tensor::zeros(()), &Tensor::randn([rows, 256]), |sum, x| {
            (sum + layer.forward(&x).max(..), ())
        });
        left_in_scans("dot")
    });
    assert_eq!([left(1_000, &layer), left(100_000, &layer)], [vec![], vec![1]]);
}

#[test]
fn work_on_weights_alone_is_done_once() {
    let (weight, steps) = (Tensor::randn([16, 16]), Tensor::arange(9));
    let _alive = scan(&Tensor::ones(16), &steps, |state, _| (state.matmul(&weight.tanh()).tanh(), ()));
    assert_eq!(left_in_scans("tanh"), [1]);
}

#[test]
fn stacking_what_every_iteration_shares_needs_no_loop() {
    let (weight, steps) = (Tensor::randn([2, 3]), Tensor::arange(9));
    let (_, stacked) = scan(&Tensor::zeros(()), &steps, |state, _| (state, weight.tanh()));
    assert_eq!(left_in_scans("input"), [0; 0]);
    assert_eq!(stacked.to_vec::<f32>().unwrap(), weight.tanh().to_vec::<f32>().unwrap().repeat(9));
}
