//! What the passes and the lowering make of a step for a GPU. None of it needs one, or its compiler.

use std::cell::Cell;
use std::collections::BTreeSet;

use markstep::RewriteLevel;
use markstep::internals::{
    Function, Graph, Id, Op, Pipeline, Target, lower_for, pending_step, recorded_step,
};
use markstep::prelude::*;

use crate::properties::for_any_bytes;
use crate::support::properties::{fused_equals_original, rematerialized_equals_original};

const GPU: Target = Target::gpu([9, 0]);

/// The program of each launch of what is pending.
fn programs(target: &Target) -> Vec<Graph> {
    let mut passes = Pipeline::new(target, RewriteLevel::Default);
    let cut = passes.on_step(&mut recorded_step());
    cut.invocations.iter().map(|it| passes.on_segment(&cut.segments[it.segment].graph).0).collect()
}

/// Tensors that are stored already, so that a step has nothing to do with making them.
fn stored<const N: usize>(shape: &[usize]) -> [Tensor; N] {
    let tensors = [(); N].map(|()| Tensor::zeros(shape));
    mark_step().unwrap();
    tensors
}

fn is_guarded(expression: impl FnOnce(Tensor, Tensor, Tensor) -> Tensor) -> bool {
    let [x, y, z] = stored(&[8]);
    let _alive = expression(x, y, z);
    let hlo = lower_for(&pending_step().graph, &[], &GPU);
    hlo.windows(11).any(|bytes| bytes == b"opt-barrier")
}

#[test]
fn a_gpu_is_guarded_where_its_simplifier_would_change_a_result() {
    assert!(is_guarded(|x, y, z| x / y / z));
    assert!(is_guarded(|x, y, z| x / (y / z).unsqueeze(0)));
    assert!(is_guarded(|x, y, _| x.exp() / y.exp()));
    assert!(is_guarded(|x, y, _| x.exp() * y.exp()));
    assert!(is_guarded(|x, y, _| x.pow(y).log()));
    assert!(is_guarded(|x, _, _| x.exp().detach().log()));
    assert!(is_guarded(|x, _, _| x.unsqueeze(0).slice_update(1, 1, &(x.i(..7) * 2.0).unsqueeze(0))));
}

#[test]
fn a_gpu_is_not_guarded_anywhere_else() {
    assert!(!is_guarded(|x, y, z| x * y + z));
    assert!(!is_guarded(|x, y, z| (x.layer_norm(8, 1e-5) * y + z).gelu_tanh().softmax(-1)));
    assert!(!is_guarded(|x, y, _| x.slice_update(0, 1, &(y.i(..2) * 2.0))));
}

#[test]
fn a_sum_after_a_fused_product_is_kept_from_cublas() {
    let [x, weight, bias, wide] = stored(&[1024, 1024]);
    let [x, weight, bias] = [x, weight, bias.i(0)].map(|it| it.cast(DType::BF16));
    mark_step().unwrap();
    let _alive = (x.linear(&weight, None) + bias).cast(DType::F32) + wide;
    let program = programs(&GPU).remove(0);
    assert_eq!(fused_products(&program).len(), 1);
    assert!(lower_for(&program, &[], &GPU).windows(6).any(|bytes| bytes == b"negate"));
}

/// `[inputs, hidden, inputs]` layers in `bf16`, with their gradients left pending.
fn block_gradients(depth: usize, activation: fn(&Tensor) -> Tensor) -> Gradients {
    let mut blocks = Vec::from_iter((0..depth).map(|_| {
        (LayerNorm::new(256), [(256, 1024), (1024, 256)].map(|(i, o)| Linear::new(i, o).without_bias()))
    }));
    let [x] = stored(&[512, 256]);
    let (_, grads) = value_and_grad(&mut blocks, |blocks| {
        let mut x = x.cast(DType::BF16);
        for (norm, [up, down]) in blocks.iter() {
            x += down.forward(&activation(&up.forward(&norm.forward(&x))));
        }
        x.cast(DType::F32).square().sum(..)
    });
    grads
}

#[test]
fn a_step_of_many_layers_is_one_program_on_a_gpu() {
    let _alive = block_gradients(12, Tensor::gelu_tanh);
    assert_eq!(programs(&GPU).len(), 1);
}

/// The activations in `f32` that are needed both before a product and after it.
fn wide_values_kept(graph: &Graph) -> Vec<Id> {
    let mut products_before = graph.per_node(0);
    for (id, node) in graph.iter() {
        let of_operands = node.operands.iter().map(|&operand| products_before[operand]).max().unwrap_or(0);
        products_before[id] = of_operands + usize::from(matches!(node.op, Op::Dot(_)));
    }
    let is_wide = |id: Id| graph[id].ty.dtype == DType::F32 && matches!(graph[id].ty.shape[..], [512, _]);
    let mut needed_at = graph.per_node(BTreeSet::new());
    for (id, node) in graph.iter().rev() {
        // A product is not yet among those before its own operands.
        let position = products_before[id] - usize::from(matches!(node.op, Op::Dot(_)));
        let own = match needed_at[id].first() {
            _ if is_wide(id) && node.op.is_elementwise() => needed_at[id].clone(),
            // A narrow value is computed once, for its first reader.
            Some(&first) if node.op.is_elementwise() => [first].into(),
            _ => [position].into(),
        };
        node.operands.iter().for_each(|&operand| needed_at[operand].extend(&own));
    }
    let is_computed = |id: Id| !graph[id].op.is_view() && !matches!(graph[id].op, Op::Input(..));
    graph
        .iter()
        .map(|(id, _)| id)
        .filter(|&id| is_wide(id) && is_computed(id) && needed_at[id].len() > 1)
        .collect()
}

#[test]
fn a_backward_pass_on_a_gpu_reads_no_wide_copy_of_an_activation() {
    for activation in [Tensor::gelu_tanh, Tensor::gelu, Tensor::silu] {
        let _alive = block_gradients(2, activation);
        let keeping = Target { is_bound_by_memory: false, ..GPU };
        assert!(!wide_values_kept(&programs(&keeping)[0]).is_empty());
        let _alive = block_gradients(2, activation);
        let program = programs(&GPU).remove(0);
        assert_eq!(wide_values_kept(&program), [], "in\n{program}");
    }
}

#[test]
fn computing_values_again_keeps_every_bit() {
    let changed = Cell::new(0);
    for_any_bytes(200, 600, |bytes| {
        changed.set(changed.get() + usize::from(rematerialized_equals_original(bytes)))
    });
    assert!(changed.get() > 20, "only {} programs got a barrier", changed.get());
}

/// The calls that are one kernel each.
fn fused_products(graph: &Graph) -> Vec<&Graph> {
    graph.callees().filter(|it| it.name == Function::FUSED_PRODUCT).map(|it| &it.body).collect()
}

fn count(graph: &Graph, name: &str) -> usize {
    graph.iter().filter(|(_, node)| node.op.name() == name).count()
}

#[test]
fn a_product_is_one_kernel_with_its_bias_its_residual_and_the_gradient_of_an_activation() {
    let mut layers = [(1024, 2048), (2048, 1024)].map(|(inputs, outputs)| Linear::new(inputs, outputs));
    let [x] = stored(&[4, 256, 1024]);
    let _alive = value_and_grad(&mut layers, |[up, down]| {
        let x = x.cast(DType::BF16);
        (down.forward(&up.forward(&x).gelu_tanh()) + x).cast(DType::F32).square().sum(..)
    });
    let program = programs(&GPU).remove(0);
    let fused = fused_products(&program);
    assert!(fused.iter().all(|body| body.output_types()[0].dtype == DType::BF16));
    let [up, down, gradient] = fused[..] else { panic!("{} fused products in\n{program}", fused.len()) };
    assert_eq!([count(up, "add"), count(down, "add"), count(gradient, "tanh")], [1, 2, 1]);
}

#[test]
fn fusing_products_keeps_every_bit() {
    let changed = Cell::new(0);
    for_any_bytes(200, 300, |bytes| changed.set(changed.get() + usize::from(fused_equals_original(bytes))));
    assert!(changed.get() > 20, "only {} programs got a fused product", changed.get());
}
