//! Sorts, `topk` and `argmax` in the forms that each target gets, run on the CPU plugin and judged by the interpreter.

use markstep::internals::*;
use markstep::{DType, Order, Tensor};

use crate::helpers::*;

const TARGETS: [Target; 2] = [Target::CPU, Target::gpu([9, 0])];

/// Many ties, among zeros and NaNs of both signs, subnormals and extremes.
fn awkward(dtype: DType, shape: &[usize]) -> Literal {
    let ty = Type::new(dtype, shape);
    let sign = 1u64 << (8 * dtype.size() - 1);
    let [one, infinity] = [1.0, f64::INFINITY].map(|it| encode(dtype, Number::Float(it)));
    let magnitudes =
        [0, 1, 2, one, one + 1, infinity & (sign - 1), infinity.wrapping_add(1) & (sign - 1), sign - 1];
    let bits = (0..ty.elements()).map(|index| {
        // The first row has few kinds of value, and so no NaN.
        let kinds = if index < shape[shape.len() - 1] { 4 } else { magnitudes.len() };
        let random = (index as u64 + 1)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            .rotate_left(23)
            .wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = magnitudes[(random >> 40) as usize % kinds] | ((random >> 63) * sign);
        if dtype == DType::Bool { bits & 1 } else { bits }
    });
    Literal::from_bits(ty, bits).unwrap()
}

fn contains(hlo: &[u8], word: &str) -> bool {
    hlo.windows(word.len()).any(|it| it == word.as_bytes())
}

/// Returns the program.
#[track_caller]
fn assert_agrees(graph: &Graph, inputs: &[Literal], target: &Target) -> Vec<u8> {
    let (optimized, _) = Pipeline::new(target, markstep::RewriteLevel::Default).on_segment(graph);
    let hlo = lower_for(&optimized, &[], target);
    let actual = run_hlo(&hlo, inputs, &graph.output_types()).unwrap();
    let expected = interpret(graph, &Vec::from_iter(inputs), &[]).unwrap();
    for ((actual, expected), &id) in actual.iter().zip(&expected).zip(&graph.outputs) {
        let operands = graph.types_of(&graph[id].operands);
        assert!(
            actual.bytes() == expected.bytes(),
            "{:?} of {operands:?} on {:?}",
            graph[id].op,
            target.capability
        );
    }
    hlo
}

#[test]
fn sorts_agree_with_the_interpreter_on_every_dtype() {
    let mut graph = Graph::default();
    let inputs = DTYPES.map(|dtype| awkward(dtype, &[3, 2, 70]));
    for input in &inputs {
        let x = graph.push_input(input.ty().clone());
        for descending in [false, true] {
            for (axis, first) in [(2, None), (2, Some(50)), (2, Some(3)), (0, Some(2))] {
                let positions = graph.push(Op::Argsort { axis, descending, first }, &[x]);
                graph.outputs.push(positions);
            }
        }
    }
    for (target, fast_form) in TARGETS.iter().zip(["TopK", "topk"]) {
        assert!(contains(&assert_agrees(&graph, &inputs, target), fast_form));
    }
}

#[test]
fn a_cpu_picks_a_few_of_a_short_row_without_sorting() {
    let input = awkward(DType::F32, &[5, 8]);
    let mut graph = Graph::default();
    let x = graph.push_input(input.ty().clone());
    graph.outputs = vec![graph.push(Op::Argsort { axis: 1, descending: true, first: Some(2) }, &[x])];
    let hlo = assert_agrees(&graph, &[input], &Target::CPU);
    assert!(!contains(&hlo, "TopK") && !contains(&hlo, "sort"));
}

/// The pending step that `body` records on an input like `like`.
fn recorded(like: &Literal, body: impl FnOnce(&Tensor) -> Vec<Tensor>) -> Graph {
    on_interpreter(|| {
        let x = Tensor::zeros(&like.ty().shape[..]).cast(like.ty().dtype);
        markstep::mark_step().unwrap();
        let _results = body(&x);
        canonicalize(&pending_step().graph, markstep::RewriteLevel::Default, &TARGETS[1]).into_owned()
    })
}

#[test]
fn a_gpu_finds_an_extreme_in_one_reduction() {
    for dtype in [DType::F32, DType::BF16, DType::F16, DType::I8, DType::U32, DType::I64] {
        let input = awkward(dtype, &[9, 6]);
        let graph = recorded(&input, |x| vec![x.argmax(1), x.argmin(1), x.argmax(0), x.argmin(0)]);
        let hlo = assert_agrees(&graph, &[input], &TARGETS[1]);
        // A word has no room for a position beside a key of 64 bits.
        let packings = hlo.windows(11).filter(|it| it == b"shift-left.").count();
        assert_eq!(packings, if dtype == DType::I64 { 0 } else { 4 }, "{graph}");
    }
}

#[test]
fn topk_sorts_no_more_than_it_gives() {
    let graph = recorded(&awkward(DType::BF16, &[4, 2000]), |x| vec![x.topk(10, 1, Order::Ascending).1]);
    let hlo = markstep::internals::without_metadata(&lower_for(&graph, &[], &TARGETS[1]));
    assert!(contains(&hlo, "topk") && !contains(&hlo, "sort"));
}

#[test]
fn a_gpu_divides_in_f64_only_where_the_quotient_is_rounded() {
    let numbers = Vec::from_iter((1..=600).map(|it| it as f32 * 7.0));
    let input = Literal::from_slice(&numbers, &[numbers.len()]);
    type Body = fn(&Tensor) -> Tensor;
    let cases: [(Body, bool); 5] = [
        (|x| (x / x.flip(0)).floor(), true),
        (|x| (x / x.flip(0)).abs().ceil(), true),
        (|x| (x / x.flip(0)).cast(DType::I32), true),
        (|x| x.floor_div(x.flip(0)), true),
        (|x| x / x.flip(0), false),
    ];
    for (body, is_widened) in cases {
        let graph = recorded(&input, |x| vec![body(x)]);
        for (target, expected) in TARGETS.iter().zip([false, is_widened]) {
            let (optimized, _) = Pipeline::new(target, markstep::RewriteLevel::Default).on_segment(&graph);
            assert_eq!(optimized.to_string().contains("f64"), expected, "{optimized}");
        }
        assert_agrees(&graph, std::slice::from_ref(&input), &TARGETS[1]);
    }
}

#[test]
fn a_few_of_a_long_row_are_the_first_of_its_sort() {
    let odd = [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, -0.0];
    // Rising, falling, with many ties, with a few odd values, and with nothing else.
    let element = |row: usize, i: usize| match row {
        0 => i as f32,
        1 => -(i as f32),
        2 => (i * i % 7) as f32,
        3 if !i.is_multiple_of(211) => (i as f32).sin(),
        _ => odd[i % odd.len()],
    };
    on_xla(|_| {
        let rows = Tensor::from_slice(
            &Vec::from_iter((0..5 * 1000).map(|at| element(at / 1000, at % 1000))),
            [5, 1000],
        );
        for dtype in [DType::F32, DType::BF16, DType::F16] {
            for order in [Order::Ascending, Order::Descending] {
                let x = rows.cast(dtype);
                let expected = on_interpreter(|| values(&x.argsort(-1, order).narrow(1, 0, 9)));
                assert_eq!(values(&x.topk(9, -1, order).1), expected, "{dtype} {order:?}");
            }
        }
    });
}
