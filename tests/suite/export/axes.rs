//! Exports whose axes vary, loaded back into markstep.

use std::path::Path;

use markstep::nn::{KvCache, Lstm, RmsNorm, Rotary};
use markstep::{Error, Export, Imported, Order, Padding, scan};

use super::*;
use crate::workloads::models::gpt2::{Gpt, GptSize};

const CAPACITY: usize = 48;

pub fn tokens(batch: usize, length: usize) -> Tensor {
    Tensor::from_slice(&Vec::from_iter((0..batch * length).map(|at| (at * at % 47) as i32)), [batch, length])
}

pub fn gpt() -> Gpt {
    markstep::seed(0);
    Gpt::new(GptSize { vocabulary: 50, positions: CAPACITY, width: 16, heads: 2, layers: 2 })
}

/// With `caches` for its two layers, or with none.
pub fn export_decoder<M: Module + Clone>(
    model: &M,
    caches: usize,
    forward: impl Fn(&M, &Tensor, &mut [KvCache]) -> Tensor,
) -> Exported {
    let export = Export::new(model).axis("batch", 1..=8).axis("length", 1..=CAPACITY);
    let export = export.input("tokens", &tokens(1, 3), &["batch", "length"]).caches(caches, CAPACITY);
    export.record(|model, inputs, caches| vec![forward(model, &inputs[0], caches)]).unwrap()
}

pub type Rotated = (Embedding, Vec<(RmsNorm, MultiheadAttention, Linear)>);

/// Like Llama, it has rotary positions and shares its keys among heads.
pub fn rotated() -> Rotated {
    markstep::seed(0);
    let attention = || MultiheadAttention::grouped(16, 4, 2).with_rotary(Rotary::new(1e4));
    (Embedding::new(50, 16), (0..2).map(|_| (RmsNorm::new(16), attention(), Linear::new(16, 16))).collect())
}

pub fn rotated_logits((table, blocks): &Rotated, tokens: &Tensor, caches: &mut [KvCache]) -> Tensor {
    let mut x = table.forward(tokens);
    for ((norm, attention, linear), cache) in blocks.iter().zip(caches) {
        x = &x + attention.forward_cached(&norm.forward(&x), &Attention::new().causal(true), cache);
        x = &x + linear.forward(&x).silu();
    }
    x.linear(&table.weight, None)
}

type Function = fn(&Tensor) -> Tensor;

/// Functions of `[rows, columns]` floats, which between them lower to every kind of instruction.
pub const FUNCTIONS: &[(&str, Function)] = &[
    ("mean", |x| x.mean(..) + x.var(-1, 0)),
    ("softmax", |x| x.t().softmax(0).flatten(0, 1)),
    ("erf", |x| x.gelu() + x.sigmoid() + x.tanh()),
    ("join", |x| Tensor::cat([x.flip(1), x.i((.., 1..)), x.pad([1, 2], Padding::Constant(0.0))], 1)),
    ("cumsum", |x| x.abs().cumsum(1) / (Tensor::arange(x.size(1)) + 1)),
    ("sort", |x| x.sort(1, Order::Descending).0 + x.argmax(0).cast(DType::F32)),
    ("gather", |x| x.gather(1, &x.argmin(1).unsqueeze(1))),
    ("gradient", |x| grad(x, |x| x.index_select(0, &Tensor::new([0, 1, 0])).exp().sum(..))),
    ("product", |x| x.matmul(&x.t()).tril(0)),
    ("scan", |x| scan(&x.i(0), x, |sum, row| (&sum * 0.5 + row, sum)).1),
    ("while", |x| markstep::while_loop(&x.exp(), |x| x.sum(..).gt(1), |x| x * 0.5)),
    ("cond", |x| markstep::cond(&x.sum(..).gt(0), || x.sin(), || x.cos())),
    ("convolution", |x| x.unsqueeze(1).conv(&wave(0.0, &[2, 1, 3]), None, &ConvOptions::new().padding(1))),
    ("maximum", |x| x.sqrt().max(1).maximum(0.5)),
    ("half", |x| ((x.cast(DType::BF16) + 100.0) - 100.0).cast(DType::F32)),
];

pub fn export_function(function: Function) -> markstep::Result<Exported> {
    let export = Export::new(&()).axis("rows", 2..=100).axis("columns", 2..=5_000);
    export.input("x", &Tensor::zeros([2, 3]), &["rows", "columns"]).record(|_, x, _| vec![function(&x[0])])
}

fn reloaded(exported: &Exported, model: &impl Module) -> Imported {
    let folder = tempfile::tempdir().unwrap();
    exported.save(&folder, model).unwrap();
    Imported::load(&folder).unwrap()
}

fn assert_decodes<M: Module + Clone>(model: M, forward: fn(&M, &Tensor, &mut [KvCache]) -> Tensor) {
    let decoder = reloaded(&export_decoder(&model, 2, forward), &model);
    for (batch, lengths) in [(1, [7, 1, 1]), (8, [1, 46, 1])] {
        let mut caches = decoder.caches();
        let mut own_caches = vec![KvCache::new(CAPACITY); 2];
        for tokens in lengths.map(|length| tokens(batch, length)) {
            let expected = values(&forward(&model, &tokens, &mut own_caches));
            assert_close(&decoder.call_cached(&[&tokens], &mut caches)[0], &expected, 1e-5);
        }
    }
}

#[test]
fn a_decoder_serves_without_its_code() {
    on_xla(|_| assert_decodes(gpt(), Gpt::forward));
    on_interpreter(|| assert_decodes(rotated(), rotated_logits));
}

#[test]
fn decoding_compiles_nothing_for_a_new_position() {
    on_xla(|_| {
        let decoder = reloaded(&export_decoder(&gpt(), 2, Gpt::forward), &gpt());
        let mut caches = decoder.caches();
        let mut step = || {
            let _logits = decoder.call_cached(&[&tokens(1, 1)], &mut caches);
            mark_step().unwrap();
        };
        (0..3).for_each(|_| step());
        markstep::assert_no_recompile(|| (0..10).for_each(|_| step()));
    });
}

#[test]
fn functions_give_their_results_at_sizes_that_were_never_recorded() {
    on_interpreter(|| {
        for &(name, function) in FUNCTIONS {
            let exported = export_function(function).unwrap_or_else(|error| panic!("{name}: {error}"));
            let imported = reloaded(&exported, &());
            for shape in [[2, 2], [17, 23]] {
                let x = wave(0.0, &shape);
                assert_close(&imported.call(&[&x])[0], &values(&function(&x)), 1e-6);
            }
        }
    });
}

#[test]
fn a_recurrent_layer_takes_any_length() {
    on_interpreter(|| {
        let model = Lstm::new(3, 4, 1);
        let export =
            Export::new(&model).axis("length", 1..=64).input("x", &wave(0.0, &[2, 5, 3]), &["", "length"]);
        let exported = export.record(|model, x, _| vec![model.forward(&x[0], None).0]).unwrap();
        let x = wave(0.0, &[2, 31, 3]);
        assert_close(&reloaded(&exported, &model).call(&[&x])[0], &values(&model.forward(&x, None).0), 1e-6);
    });
}

#[test]
fn a_function_that_no_formula_fits_is_refused_with_its_line() {
    let refusals: [(Function, &str); 4] = [
        (|x| (0..x.size(0)).map(|row| x.i(row)).sum(), "records other ops"),
        (|x| if x.size(1) > 1_000 { x.sin() } else { x.cos() }, "records other ops"),
        (|x| x * (x.size(1) as f64).sqrt(), "not as a sum of their products"),
        (|x| x + Tensor::new(Vec::from_iter((0..x.size(1)).map(|at| at as f32))), "the data that it makes"),
    ];
    for (function, cause) in refusals {
        let message = on_interpreter(|| export_function(function)).unwrap_err().to_string();
        assert!(message.contains(cause) && message.contains(file!()), "{message}");
    }
}

#[test]
fn a_wrong_call_is_named() {
    on_interpreter(|| {
        let decoder = reloaded(&export_decoder(&gpt(), 2, Gpt::forward), &gpt());
        let message = |tokens: Tensor| panic_message(|| decoder.call(&[&tokens]));
        assert!(message(tokens(9, 2)).contains("`batch` must be from 1 to 8, got 9"));
        assert!(message(Tensor::zeros([2, 2])).contains("`tokens` must be i32[2, 2], got f32[2, 2]"));
        let mut caches = decoder.caches();
        decoder.call_cached(&[&tokens(1, 40)], &mut caches);
        let overflow = panic_message(|| decoder.call_cached(&[&tokens(1, 9)], &mut caches));
        assert!(overflow.contains("49 positions exceed the capacity of 48"), "{overflow}");
        let logits = decoder.call(&[&Tensor::new([[50]])]);
        assert!(matches!(logits[0].to_vec::<f32>(), Err(Error::Data(_))));
    });
}

#[test]
fn a_damaged_program_is_an_error() {
    on_interpreter(|| {
        let folder = tempfile::tempdir().unwrap();
        export_function(FUNCTIONS[0].1).unwrap().save(&folder, &()).unwrap();
        let path = folder.path().join("program.markstep");
        let whole = std::fs::read(&path).unwrap();
        for position in (0..whole.len()).step_by(7) {
            let mut flipped = whole.clone();
            flipped[position] ^= 4;
            for bytes in [&whole[..position], &flipped] {
                std::fs::write(&path, bytes).unwrap();
                assert!(Imported::load(&folder).unwrap_err().to_string().contains("program.markstep: it "));
            }
        }
    });
}

/// That of `rotated`, with caches.
#[test]
fn format_1_still_loads() {
    on_xla(|_| {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/export_format_1");
        let mut model = rotated();
        markstep::checkpoint::load(folder.join("weights.safetensors"), &mut model).unwrap();
        let decoder = Imported::load(&folder).unwrap();
        let mut caches = decoder.caches();
        let mut own_caches = vec![KvCache::new(CAPACITY); 2];
        for tokens in [tokens(3, 11), tokens(3, 1)] {
            let expected = values(&rotated_logits(&model, &tokens, &mut own_caches));
            assert_close(&decoder.call_cached(&[&tokens], &mut caches)[0], &expected, 1e-5);
        }
    });
}
