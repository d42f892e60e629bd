//! A kernel that has no body is defined by its code for the CPU.

use super::array::Array;
use crate::ir::Function;
use crate::target::kernel::arguments::{Input, Output};
use crate::target::kernel::custom;
use crate::types::{Error, Literal, Result, Type};

/// Room for an array, aligned for any dtype.
fn words_for(ty: &Type) -> Vec<u64> {
    vec![0; ty.bytes().div_ceil(size_of::<u64>())]
}

pub fn call(function: &Function, arguments: &[&Array]) -> Result<Vec<Array>> {
    let code = custom::code_for(function).filter(|code| code.cpu.is_some());
    let code = code.ok_or_else(|| Error::Compile(custom::lack_of_code(function)))?;
    let mut operands = Vec::new();
    for Array { ty, bits } in arguments {
        let mut words = words_for(ty);
        let literal = Literal::from_bits(ty.clone(), bits.iter().copied())?;
        bytemuck::cast_slice_mut(&mut words)[..ty.bytes()].copy_from_slice(literal.bytes());
        operands.push(words);
    }
    let mut inputs = Vec::new();
    for (Array { ty, .. }, words) in arguments.iter().zip(&operands) {
        inputs.push(Input {
            dtype: ty.dtype,
            shape: &ty.shape,
            bytes: &bytemuck::cast_slice(words)[..ty.bytes()],
        });
    }
    let types = function.body.output_types();
    let mut results = Vec::from_iter(types.iter().map(words_for));
    let mut outputs = Vec::new();
    for (ty, words) in types.iter().zip(&mut results) {
        let bytes = &mut bytemuck::cast_slice_mut(words)[..ty.bytes()];
        outputs.push(Output { dtype: ty.dtype, shape: &ty.shape, bytes });
    }
    code.run_on_cpu(&inputs, &mut outputs).map_err(Error::Run)?;
    let array = |(ty, output): (&Type, &Output)| {
        Array::collect(ty, Literal::from_bytes(ty.clone(), output.bytes.to_vec()).bits())
    };
    types.iter().zip(&outputs).map(array).collect()
}
