//! Functions in the IR, and the composites that are calls of them.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use markstep::internals::*;
use markstep::parallel::Published;
use markstep::prelude::*;

use crate::helpers::*;

const NESTED: &str = "\
function @0 name=twice
%0 = input number=0 : f32[2]
%1 = input number=1 : f32[2]
%2 = input number=2 : f32[2]
%3 = add %0 %0 : f32[2]
return %3

function @1 name=square gradient=@0
%0 = input number=0 : f32[2]
%1 = mul %0 %0 : f32[2]
return %1

function @2 name=fourth
%0 = input number=0 : f32[2]
%1 = call %0 function=@1 : f32[2]
%2 = stop_gradient %1 : f32[2]
%3 = call %1 function=@1 : f32[2]
%4 = sub %3 %2 : f32[2]
return %4

%0 = input number=0 : f32[2]
%1 = call %0 function=@2 : f32[2]
%2 = call %1 function=@1 : f32[2]
return %1 %2
";

fn nested() -> Graph {
    NESTED.parse().unwrap()
}

#[test]
fn calls_print_as_they_parse() {
    assert_eq!(nested().to_string(), NESTED);
}

#[test]
fn a_call_computes_its_body_interpreted_lowered_and_inlined() {
    let (graph, x) = (nested(), Literal::from_slice(&[2f32, -3.0], &[2]));
    let inlined = inline(&graph, &|_| false);
    assert_eq!(inlined.callees().count(), 0);
    let types = [x.ty().clone(), x.ty().clone()];
    for results in [
        interpret(&graph, &[&x], &[]),
        interpret(&inlined, &[&x], &[]),
        run_hlo(&lower(&graph, &[]), std::slice::from_ref(&x), &types),
    ] {
        let results: Vec<Vec<f32>> = results.unwrap().iter().map(|it| it.to_vec().unwrap()).collect();
        assert_eq!(results, [[12.0, 72.0], [144.0, 5184.0]]);
    }
    assert!(
        (cost::of_graph(&Target::CPU, &inlined)..2 * cost::of_graph(&Target::CPU, &inlined))
            .contains(&cost::of_graph(&Target::CPU, &graph))
    );
    let kept = inline(&graph, &|function| function.name == "square");
    assert_eq!(kept.callees().map(|function| &function.name).collect::<Vec<_>>(), ["square"; 3]);
}

#[test]
fn a_gradient_function_replaces_the_bodys_own() {
    let fourth = nested().callees().next().unwrap().clone();
    let derivative = grad(&Tensor::new([2f32, -3.0]), |x| call(&fourth, &[x]).sum(..));
    assert_eq!(on_interpreter(|| values(&derivative)), [4.0, 4.0]);
}

#[test]
fn a_hash_covers_a_functions_name_body_and_gradient() {
    for (old, new) in [("name=square", "name=other"), ("mul %0 %0", "add %0 %0"), ("add %0 %0", "add %0 %1")]
    {
        assert_ne!(NESTED.replace(old, new).parse::<Graph>().unwrap().fingerprint(), nested().fingerprint());
    }
    assert_eq!(
        NESTED.replace("@1", "@label").parse::<Graph>().unwrap().fingerprint(),
        nested().fingerprint()
    );
}

#[test]
fn an_unsound_function_or_call_is_refused() {
    for (old, new, problem) in [
        ("call %0 function=@2", "call %0 %0 function=@2", "those that fourth takes"),
        ("function=@2", "function=@3", "@3 is not defined"),
        ("return %4", "return %4 %3", "the result is bool[0]"),
        ("return %3", "return %3 %3", "each gradient must have the type"),
        ("stop_gradient %1", "scalar number=0", "can hold no run-time scalar"),
        ("stop_gradient %1", "result %1 number=0", "the operand must be a tuple"),
        ("function @2", "function @1", "@1 is defined twice"),
        ("return %1\n", "", "inside a graph"),
    ] {
        let error = NESTED.replace(old, new).parse::<Graph>().unwrap_err();
        assert!(error.contains(problem), "{error}");
    }
    let wrap = |callee: Arc<Function>, _| {
        let mut body = Graph::default();
        let x = body.push_input(Type::new(DType::F32, &[2]));
        body.outputs = vec![body.push(Op::Call(callee), &[x])];
        Function::new("wrapper", body, None)
    };
    let innermost = nested().callees().next().unwrap().clone();
    assert!((0..100).try_fold(innermost, wrap).unwrap_err().contains("nest at most 64 deep"));
}

#[test]
fn a_composite_is_one_node_each_way() {
    let x = wave(0.0, &[2, 3]);
    let (function, _) =
        traced(&x, |x| markstep::vjp(std::slice::from_ref(x), |x| x[0].softmax(-1)).1(x).remove(0));
    let names: Vec<_> = function.body.callees().map(|function| &function.name).collect();
    assert_eq!(names, ["softmax", "with_grad_gradient"]);
    assert_eq!(function.body.len(), 3);
}

#[test]
fn a_function_is_freed_once_nothing_uses_it() {
    let softmax = |len: usize| {
        traced(&Tensor::zeros([len]), |x| x.softmax(0)).0.body.callees().next().cloned().unwrap()
    };
    let (unused, used) = (Arc::downgrade(&softmax(1)), Arc::downgrade(&softmax(2)));
    let user = Tensor::ones([2]).softmax(0);
    // A thread's table keeps some thousands of ops that nothing uses, in case they come again.
    (3..1_000).for_each(|len| drop(softmax(len)));
    assert_eq!((unused.strong_count(), used.strong_count()), (0, 1));
    assert_eq!(on_interpreter(|| values(&user)), [0.5, 0.5]);
    assert_eq!(std::thread::spawn(move || Arc::downgrade(&softmax(5))).join().unwrap().strong_count(), 0);
}

#[test]
fn threads_that_trace_a_composite_apart_share_its_plan() {
    on_xla(|runtime| {
        let step = || runtime.enter(|| values(&wave(0.0, &[4]).sigmoid()));
        let first = step();
        assert_eq!(
            std::thread::scope(|scope| scope.spawn(|| markstep::assert_no_recompile(step)).join()).unwrap(),
            first
        );
    });
}

#[test]
fn a_call_that_only_passes_on_an_operand_leaves_both_readable() {
    on_both(|| {
        let (identity, _) = traced(&wave(0.0, &[3]), Tensor::clone);
        let x = Tensor::new([1f32, 2.0, 3.0]) * 1;
        mark_step().unwrap();
        let (same, twin, next) = (call(&identity, &[&x]), call(&identity, &[&x]), x + 1);
        mark_step().unwrap();
        let doubled = twin * 2;
        mark_step().unwrap();
        assert_eq!(
            [same, next, doubled].map(|it| values(&it)),
            [[1.0, 2.0, 3.0], [2.0, 3.0, 4.0], [2.0, 4.0, 6.0]]
        );
    });
}

#[test]
fn tensors_can_be_used_across_a_caught_panic() {
    fn passes<T: UnwindSafe + RefUnwindSafe>(value: T) -> T {
        std::panic::catch_unwind(|| value).unwrap()
    }
    let published = passes(on_interpreter(|| Published::new(&passes(Tensor::new(1f32))).unwrap()));
    assert_eq!(published.latest().number(), 0);
}

#[test]
fn attributes_and_kernels_survive_the_text_form() {
    let text = r#"function @0 name=scaled causal=true scale=0.125
%0 = input number=0 : f32[2, 3]
return %0

%0 = input number=0 : f32[2, 3]
%1 = call %0 function=@0 : f32[2, 3]
%2 = kernel %1 name=pair config="{\"a\":\u0020\"b\/\/c\"}" results=bf16[3,2];u8[0] layout0=1,0 : bool[0]
%3 = result %2 number=0 : bf16[3, 2]
%4 = kernel %3 name=single description=1,-2 : i64[3]
return %4
"#;
    let graph: Graph = text.parse().unwrap();
    assert_eq!(graph.to_string(), text);
    let other: Graph = text.replace("0.125", "0.25").parse().unwrap();
    assert_ne!(graph.fingerprint(), other.fingerprint());
    assert!(text.replace("layout0=1,0", "layout0=1,1").parse::<Graph>().unwrap_err().contains("each axis"));
}

#[test]
fn a_call_that_a_kernel_claims_keeps_to_the_parameter_limit() {
    let (mut body, mut graph, ty) = (Graph::default(), Graph::default(), Type::new(DType::F32, &[128]));
    let terms = Vec::from_iter((0..20).map(|_| body.push_input(ty.clone())));
    body.outputs =
        Vec::from_iter(terms.into_iter().reduce(|a, b| body.push(Op::Binary(Binary::Sub), &[a, b])));
    let operands = Vec::from_iter((0..20).map(|_| graph.push_input(ty.clone())));
    let call = Op::Call(Function::new("markstep_cholesky", body, None).unwrap());
    graph.outputs = vec![graph.push(call, &operands)];
    let segments = crate::support::properties::cut(step_of(&graph), 8).segments;
    assert!(segments.iter().all(|segment| segment.graph.parameter_count() <= 8));
    assert!(segments.iter().any(|segment| segment.graph.to_string().contains("markstep_cholesky")));
}
