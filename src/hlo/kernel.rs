//! Kernels as custom calls.

use super::builder::{Builder, Value};
use super::proto::{Shape, int64s};
use crate::ir::{Kernel, Settings};
use crate::types::{DType, Type};

/// `API_VERSION_STATUS_RETURNING`
const STATUS_RETURNING: i32 = 2;

pub fn lower(b: &mut Builder, kernel: &Kernel, operands: &[Value]) -> Value {
    let mut results = Vec::from_iter(kernel.results.iter().map(Shape::array));
    for (result, order) in results.iter_mut().zip(&kernel.layouts) {
        result.layout.get_or_insert_default().minor_to_major = int64s(order.iter().rev());
    }
    let shape = if results.len() == 1 { results.remove(0) } else { Shape::tuple(results) };
    match &kernel.settings {
        Settings::Description(words) => {
            let ty = Type::new(DType::I64, &[words.len()]);
            let description = b.array(&ty, words.iter().map(|&word| word as u64));
            b.custom_call(&kernel.name, &[&[description], operands].concat(), shape)
        }
        Settings::Config(config) => {
            let layouts = operands.iter().map(|&operand| b.shape_of(operand).row_major()).collect();
            b.emit_shaped("custom-call", shape, operands, |call| {
                call.custom_call_target = kernel.name.clone();
                call.custom_call_api_version = STATUS_RETURNING;
                call.backend_config = config.clone().into();
                call.constrain_layout = true;
                call.operand_shapes_with_layout = layouts;
            })
        }
    }
}
