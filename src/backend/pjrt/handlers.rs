//! The custom calls of [`target::kernel`](crate::target::kernel), each unpacked and passed on.

use std::borrow::Cow;

use super::api::{Api, Failure};
use super::ffi::{Array, Frame, Handler, register};
use crate::backend::cpu::kernels::{self, Address, Available, Matrices, Real, Rows, bounds};
use crate::target::Routine;
use crate::target::kernel::arguments::{Input, Output};
use crate::target::kernel::attention::{Operands, Options};
use crate::target::kernel::custom;
use crate::target::kernel::{self, Decoding, Encoding};
use crate::types::DType;

pub fn register_all(api: &Api) -> Result<(), Failure> {
    let kernels = [
        register::<Product>,
        register::<Convolution>,
        register::<Fold>,
        register::<Sparse>,
        register::<Custom>,
        register::<Linear>,
        register::<Lookup>,
        register::<Attention>,
        register::<AttentionGradients>,
        register::<AttentionMaskGradient>,
        register::<Algebra<0>>,
        register::<Algebra<1>>,
        register::<Algebra<2>>,
        register::<Algebra<3>>,
        register::<Algebra<4>>,
    ];
    kernels.iter().try_for_each(|register| register(api))
}

type Outcome = Result<(), Cow<'static, str>>;

/// A kernel's description, and then its operands and its result. A lone operand is given twice.
fn unpack(frame: &Frame) -> (&[u8], [&Array; 3]) {
    let (mut arguments, result) = (frame.arguments(), frame.results().next());
    let (description, first) = arguments.next().zip(arguments.next()).expect("a kernel has an operand");
    let arrays = [first, arguments.next().unwrap_or(first), result.expect("a kernel has a result")];
    // SAFETY: a description is a constant of `i64`s.
    (bytemuck::cast_slice(unsafe { description.as_slice::<i64>() }), arrays)
}

const OUT_OF_BOUNDS: Cow<str> =
    Cow::Borrowed("a kernel would reach outside its arrays, which is a bug in markstep");

fn require(fits: bool) -> Outcome {
    if fits { Ok(()) } else { Err(OUT_OF_BOUNDS) }
}

fn address(array: &Array) -> Address {
    Address(array.data.cast())
}

struct Product;

impl Handler for Product {
    const NAME: &str = kernel::PRODUCT;

    unsafe fn call(frame: &Frame) -> Outcome {
        let (description, arrays) = unpack(frame);
        let (product, loops) = description.split_at(size_of::<kernel::Product>());
        let (product, loops) = (bytemuck::from_bytes(product), bytemuck::cast_slice(loops));
        require(bounds::product_fits(product, loops, arrays.map(Array::floats)))?;
        // SAFETY: the description fits these arrays.
        unsafe { kernels::product(frame, product, loops, arrays.map(address)) };
        Ok(())
    }
}

/// The unit to use, the array as rows of `stride`, and how many elements it holds.
fn encoded(
    decoding: &Decoding,
    array: &Array,
    stride: usize,
) -> Result<(Available, Rows, usize), Cow<'static, str>> {
    let encoding = Encoding::all().nth(decoding.encoding).ok_or(OUT_OF_BOUNDS)?;
    let ((len, bytes), start) = (encoding.block(), array.data.cast_const());
    let rows = Rows { start, encoding, stride: stride as isize };
    Ok((Available::up_to(decoding.unit), rows, array.bytes().len() / bytes * len))
}

struct Linear;

impl Handler for Linear {
    const NAME: &str = kernel::LINEAR;

    unsafe fn call(frame: &Frame) -> Outcome {
        let (description, [x, weights, result]) = unpack(frame);
        let kernel::Linear { decoding, product, may_round } = bytemuck::from_bytes(description);
        let (unit, weights, len) = encoded(decoding, weights, 0)?;
        let fits = bounds::product_fits(product, &[], [x.floats(), len, result.floats()]);
        require(fits && product.reads_whole_blocks(weights.encoding))?;
        // SAFETY: the description fits these arrays.
        unsafe { kernels::linear(frame, unit, product, *may_round == 1, weights, [x, result].map(address)) };
        Ok(())
    }
}

struct Lookup;

impl Handler for Lookup {
    const NAME: &str = kernel::LOOKUP;

    unsafe fn call(frame: &Frame) -> Outcome {
        let (description, [table, indices, result]) = unpack(frame);
        require(indices.dtype() == DType::I64 && indices.elements() > 0)?;
        let width = result.floats() / indices.elements();
        let (unit, table, len) = encoded(bytemuck::from_bytes(description), table, width)?;
        require((1..=len).contains(&width) && width.is_multiple_of(table.encoding.block().0))?;
        // SAFETY: the table has that many rows, and XLA gives the result aligned memory of its own.
        unsafe {
            let result = bytemuck::cast_slice_mut(&mut *result.bytes());
            kernels::lookup(unit, table, len / width, indices.as_slice(), result);
        }
        Ok(())
    }
}

/// The operands, the array that has the shape of the attended values, and the results. That array is the gradient that follows
/// the operands, or else the first result.
fn attention(frame: &Frame) -> Option<(kernels::Attention<'_>, Matrices<'_>, Vec<Matrices<'_>>)> {
    let (description, [.., first]) = unpack(frame);
    let (unit, rest) = bytemuck::cast_slice::<u8, usize>(description).split_first()?;
    let (options, sizes) = rest.split_first_chunk::<2>()?;
    let options: Options = bytemuck::cast(*options);
    let matrices = |array: &Array, shape| Matrices { data: array.data, dtype: array.dtype(), shape };
    let mut arrays = Vec::with_capacity(frame.arguments().len());
    for (array, shape) in frame.arguments().skip(1).zip(sizes.chunks_exact(first.shape().len().max(1))) {
        if array.elements() != shape.iter().product::<usize>() {
            return None;
        }
        arrays.push(matrices(array, shape));
    }
    let results = Vec::from_iter(frame.results().map(|array| matrices(array, array.shape())));
    let mut arrays = arrays.into_iter();
    let operands = Operands::take(options, &mut arrays)?;
    let attended = arrays.next().unwrap_or(results[0]);
    Some((
        kernels::Attention::new(Available::up_to(*unit), options, operands, &attended, &results)?,
        attended,
        results,
    ))
}

struct Attention;

impl Handler for Attention {
    const NAME: &str = kernel::ATTENTION;

    unsafe fn call(frame: &Frame) -> Outcome {
        let (it, attended, results) = attention(frame).ok_or(OUT_OF_BOUNDS)?;
        // SAFETY: each array has as many elements as its shape says.
        require(results.len() == 2 && unsafe { kernels::attention(frame, &it, &attended, &results[1]) })
    }
}

struct AttentionGradients;

impl Handler for AttentionGradients {
    const NAME: &str = kernel::ATTENTION_GRADIENTS;

    unsafe fn call(frame: &Frame) -> Outcome {
        let (it, gradient, results) = attention(frame).ok_or(OUT_OF_BOUNDS)?;
        let results = results.try_into().map_err(|_| OUT_OF_BOUNDS)?;
        // SAFETY: each array has as many elements as its shape says.
        require(unsafe { kernels::attention_gradients(frame, &it, &gradient, &results) })
    }
}

struct AttentionMaskGradient;

impl Handler for AttentionMaskGradient {
    const NAME: &str = kernel::ATTENTION_MASK_GRADIENT;

    unsafe fn call(frame: &Frame) -> Outcome {
        let (it, gradient, results) = attention(frame).ok_or(OUT_OF_BOUNDS)?;
        // SAFETY: each array has as many elements as its shape says.
        require(unsafe { kernels::attention_mask_gradient(frame, &it, &gradient, &results[0]) })
    }
}

struct Convolution;

impl Handler for Convolution {
    const NAME: &str = kernel::CONVOLUTION;

    unsafe fn call(frame: &Frame) -> Outcome {
        let (description, arrays) = unpack(frame);
        let conv = bytemuck::from_bytes(description);
        require(bounds::convolution_fits(conv, arrays.map(Array::floats)))?;
        // SAFETY: the description fits these arrays.
        unsafe { kernels::convolution(frame, conv, arrays.map(address)) };
        Ok(())
    }
}

struct Fold;

impl Handler for Fold {
    const NAME: &str = kernel::FOLD;

    unsafe fn call(frame: &Frame) -> Outcome {
        let (description, arrays @ [x, other, result]) = unpack(frame);
        let (fold, has_other) = (bytemuck::from_bytes(description), frame.arguments().len() == 3);
        require(bounds::fold_fits(fold, arrays.map(Array::floats)))?;
        // SAFETY: all are `f32`, none is empty, and XLA gives the result memory of its own.
        let (x, other, result) = unsafe { (x.as_slice(), other.as_slice(), &mut *result.bytes()) };
        kernels::fold(frame, fold, x, has_other.then_some(other), bytemuck::cast_slice_mut(result));
        Ok(())
    }
}

struct Sparse;

impl Handler for Sparse {
    const NAME: &str = kernel::SPARSE;

    unsafe fn call(frame: &Frame) -> Outcome {
        use bytemuck::cast_slice as cast;
        let (description, [.., result]) = unpack(frame);
        let kernel::Sparse { width, is_wide } = *bytemuck::from_bytes(description);
        // SAFETY: no operand is written to meanwhile, and XLA gives the result memory of its own.
        let (operands, result) =
            unsafe { (Vec::from_iter(frame.arguments().map(|it| &*it.bytes())), &mut *result.bytes()) };
        let [_, start, places, table, sources, scales, is_kept, fills] = operands[..] else {
            return Err(OUT_OF_BOUNDS);
        };
        let holds_rows = |bytes: &[u8]| !bytes.is_empty() && bytes.len().is_multiple_of(4 * width);
        require(
            [places, sources, scales, fills].map(<[u8]>::len) == [8, 8, 4, 4].map(|it| it * is_kept.len()),
        )?;
        require(holds_rows(start) && holds_rows(table) && start.len() == result.len())?;
        let ([start, table, scales, fills], [places, sources]) =
            ([start, table, scales, fills].map(cast), [places, sources].map(cast));
        let product = kernels::SparseProduct { width, start, places, table, sources, scales, is_kept, fills };
        product.run(frame, is_wide == 1, bytemuck::cast_slice_mut(result));
        Ok(())
    }
}

struct Custom;

impl Handler for Custom {
    const NAME: &str = kernel::CUSTOM;

    unsafe fn call(frame: &Frame) -> Outcome {
        let (description, _) = unpack(frame);
        let (code, shapes) =
            custom::read_description(bytemuck::cast_slice(description)).ok_or(OUT_OF_BOUNDS)?;
        let mut inputs = Vec::with_capacity(shapes.len());
        for (array, shape) in frame.arguments().skip(1).zip(shapes) {
            require(array.elements() == shape.iter().product::<usize>())?;
            // SAFETY: no operand is written to meanwhile.
            inputs.push(Input { dtype: array.dtype(), shape, bytes: unsafe { &*array.bytes() } });
        }
        let mut outputs = Vec::with_capacity(frame.results().len());
        for array in frame.results() {
            // SAFETY: XLA gives each result memory of its own.
            let bytes = unsafe { &mut *array.bytes() };
            outputs.push(Output { dtype: array.dtype(), shape: array.shape(), bytes });
        }
        code.run_on_cpu(&inputs, &mut outputs).map_err(Cow::Owned)
    }
}

const ROUTINES: [Routine; 5] =
    [Routine::Cholesky, Routine::SolveLower, Routine::SolveUpper, Routine::Lu, Routine::Jacobi];

/// The routine with this number.
struct Algebra<const NUMBER: usize>;

impl<const NUMBER: usize> Handler for Algebra<NUMBER> {
    const NAME: &str = ROUTINES[NUMBER].name();

    unsafe fn call(frame: &Frame) -> Outcome {
        let (description, arrays) = unpack(frame);
        let [.., size, width] = *bytemuck::cast_slice::<u8, usize>(description) else {
            return Err(OUT_OF_BOUNDS);
        };
        // SAFETY: XLA gives the result memory of its own.
        let (a, b, result) = unsafe { (&*arrays[0].bytes(), &*arrays[1].bytes(), &mut *arrays[2].bytes()) };
        match arrays[2].dtype() {
            DType::F64 => algebra::<f64>(frame, ROUTINES[NUMBER], [size, width], [a, b], result),
            _ => algebra::<f32>(frame, ROUTINES[NUMBER], [size, width], [a, b], result),
        }
    }
}

/// Each result starts as a copy of the last operand, whose matrices have these sizes.
fn algebra<T: Real>(
    frame: &Frame,
    routine: Routine,
    [size, width]: [usize; 2],
    operands: [&[u8]; 2],
    results: &mut [u8],
) -> Outcome {
    let ([a, b], results) =
        (operands.map(bytemuck::cast_slice::<u8, T>), bytemuck::cast_slice_mut::<u8, T>(results));
    let len = (size + if routine == Routine::Lu { 2 } else { 0 }) * width;
    let count = results.len().checked_div(len).ok_or(OUT_OF_BOUNDS)?;
    require([a.len(), b.len(), results.len()] == [size * size, size * width, len].map(|each| count * each))?;
    kernels::for_each_matrix(frame, results, [len, size * len], |pool, number, result| {
        let [a, b] = [a, b].map(|all| &all[number * (all.len() / count)..][..all.len() / count]);
        result[..b.len()].copy_from_slice(b);
        match routine {
            Routine::Cholesky => kernels::cholesky(pool, size, result),
            Routine::Lu => kernels::lu(pool, size, result),
            Routine::Jacobi => kernels::jacobi(size, result),
            _ => kernels::solve(pool, size, a, result, routine == Routine::SolveLower),
        }
    });
    Ok(())
}
