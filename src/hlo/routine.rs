//! XLA's own ops for linear algebra.

use super::builder::{Builder, Value};
use super::proto::{CholeskyOptions, Shape, TriangularSolveOptions};
use crate::ir::Function;
use crate::target::Routine;
use crate::types::{DType, Type};

/// The routine that `function` is, if XLA has an op for it.
pub fn of(function: &Function) -> Option<Routine> {
    Routine::named(&function.name).filter(|it| !matches!(it, Routine::Lu | Routine::Jacobi))
}

/// `first` is the first operand's type, and `ty` the result's.
pub fn lower(b: &mut Builder, routine: Routine, x: &[Value], first: &Type, ty: &Type) -> Value {
    const NO_TRANSPOSE: i32 = 1;
    match routine {
        Routine::Cholesky => {
            b.emit_with("cholesky", ty, x, |it| it.cholesky_options = Some(CholeskyOptions { lower: true }))
        }
        Routine::SolveLower | Routine::SolveUpper => {
            let lower = routine == Routine::SolveLower;
            let options = TriangularSolveOptions { left_side: true, lower, transpose_a: NO_TRANSPOSE };
            b.emit_with("triangular-solve", ty, x, |it| it.triangular_solve_options = Some(options))
        }
        Routine::Householder => expanded(b, "Qr", String::new(), x[0], first, ty),
        Routine::Eigh => {
            let tolerance = if ty.dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
            // It reads the lower triangle, and does not sort.
            expanded(b, "Eigh", format!("1,0,{},{tolerance:e}", Routine::MAX_SWEEPS), x[0], first, ty)
        }
        Routine::Fft | Routine::Rfft => fourier(b, x, first, ty),
        Routine::Lu | Routine::Jacobi => unreachable!("XLA has no op for it"),
    }
}

/// A custom call that every backend expands to plain HLO. It gives a matrix like its operand, and a number for each column.
fn expanded(b: &mut Builder, target: &str, config: String, x: Value, matrix: &Type, ty: &Type) -> Value {
    const ORIGINAL_API: i32 = 1;
    // Without a batch axis, `Eigh` expands to a reduction over no axes, which crashes the emitters.
    let (height, width) = (matrix.shape[ty.rank() - 2], matrix.shape[ty.rank() - 1]);
    let count = matrix.elements() / (height * width);
    let [matrices, vectors] =
        [&[count, height, width][..], &[count, width]].map(|shape| Type::new(ty.dtype, shape));
    let (x, shape) = (
        b.emit("reshape", &matrices, &[x]),
        Shape::tuple(vec![Shape::array(&matrices), Shape::array(&vectors)]),
    );
    let pair = b.emit_shaped("custom-call", shape, &[x], |it| {
        (it.custom_call_target, it.custom_call_api_version) = (target.into(), ORIGINAL_API);
        it.backend_config = config.into();
    });
    let parts = b.elements(pair);
    let row = b.emit("reshape", &matrices.with_size(1, 1), &[parts[1]]);
    let both = b.emit_along("concatenate", &matrices.with_size(1, height + 1), &[parts[0], row], [1].into());
    b.emit("reshape", ty, &[both])
}

/// Of one real operand, or of two parts.
fn fourier(b: &mut Builder, x: &[Value], signal: &Type, ty: &Type) -> Value {
    const FFT: i32 = 0;
    const RFFT: i32 = 2;
    const C64: i32 = 15;
    const C128: i32 = 18;
    let complex = |ty: &Type| Shape {
        element_type: if ty.dtype == DType::F64 { C128 } else { C64 },
        ..Shape::array(ty)
    };
    let last = signal.rank() - 1;
    let (kind, operand) = match x {
        [real] => (RFFT, *real),
        parts => (FFT, b.emit_shaped("complex", complex(signal), parts, |_| {})),
    };
    let part = signal.with_size(last, ty.shape[last + 1]);
    let spectrum = b.emit_shaped("fft", complex(&part), &[operand], |it| {
        (it.fft_type, it.fft_length) = (kind, vec![signal.shape[last] as i64]);
    });
    let parts = ["real", "imag"].map(|opcode| {
        let part = b.emit(opcode, &part, &[spectrum]);
        b.emit("reshape", &ty.with_size(last, 1), &[part])
    });
    b.emit_along("concatenate", ty, &parts, [last].into())
}
