//! The StableHLO for each instruction that has no computation. One with a number that varies has a dynamic form, which takes that as an operand.

use super::samples::{Outcome, Sampled};
use super::writer::{TensorType, Value, Writer, array, fixed, list};
use crate::export::formula::Formula;
use crate::hlo::proto::{IndexDimensions, Instruction, Literal, WindowDimension};
use crate::types::DType;

pub fn plain(writer: &mut Writer, it: &Sampled, mut x: Vec<Value>, ty: &TensorType) -> Outcome<Value> {
    let first = it.first();
    let dimensions = &first.dimensions;
    let (op, attributes) = match first.opcode.as_str() {
        "constant" => return constant(writer, it, ty),
        "slice" => return slice(writer, it, x, ty),
        "dynamic-slice" if fixed(&ty.sizes).is_none() => return Ok(slice_at(writer, &x, ty)),
        "pad" => return pad(writer, it, x, ty),
        "gather" => return gather(writer, it, x, ty),
        "broadcast" => ("broadcast_in_dim".into(), format!("broadcast_dimensions = {}", array(dimensions))),
        "iota" => ("iota".into(), format!("iota_dimension = {} : i64", dimensions[0])),
        "transpose" => ("transpose".into(), format!("permutation = {}", array(dimensions))),
        "reverse" => ("reverse".into(), format!("dimensions = {}", array(dimensions))),
        "concatenate" => ("concatenate".into(), format!("dimension = {} : i64", dimensions[0])),
        "dynamic-slice" => {
            ("dynamic_slice".into(), format!("slice_sizes = {}", array(&first.dynamic_slice_sizes)))
        }
        "compare" => {
            let direction = &first.comparison_direction;
            ("compare".into(), format!("comparison_direction = #stablehlo<comparison_direction {direction}>"))
        }
        "dot" => ("dot_general".into(), dot_attributes(first)),
        "convolution" => ("convolution".into(), convolution_attributes(it)?),
        // StableHLO leaves it to the dialect of its clients.
        "erf" => ("chlo.erf".into(), String::new()),
        opcode => (opcode.replace('-', "_"), String::new()),
    };
    if ["broadcast_in_dim", "iota", "reshape"].contains(&op.as_str()) && fixed(&ty.sizes).is_none() {
        x.push(writer.numbers(&ty.sizes));
        return Ok(writer.op(&format!("dynamic_{op}"), &x, &attributes, ty));
    }
    Ok(writer.op(&op, &x, &attributes, ty))
}

/// The lowering makes only single elements.
fn constant(writer: &mut Writer, it: &Sampled, ty: &TensorType) -> Outcome<Value> {
    let bits = Vec::from_iter(it.each.iter().filter_map(|it| it.literal.as_deref().map(Literal::first_bits)));
    if bits.iter().all(|&own| own == bits[0]) {
        return Ok(writer.element(bits[0], ty));
    }
    let fit = |dtype| Some((dtype, it.samples.fit_elements(&bits, dtype)?));
    let (dtype, formula) = ty.dtype().and_then(fit).ok_or_else(|| it.varies_too_much())?;
    let mut number = writer.number(&formula);
    if formula.is_reciprocal {
        let divisor = writer.convert(number, DType::F64);
        let one = writer.element(1f64.to_bits(), &divisor.ty);
        number = writer.op("divide", &[one, divisor.clone()], "", &divisor.ty);
    }
    Ok(writer.convert(number, dtype))
}

/// An op with three lists of numbers, as its attributes or else as the operands of its `dynamic` form.
fn with_lists(
    writer: &mut Writer,
    [op, dynamic]: [&str; 2],
    lists: [(&str, Vec<Formula>); 3],
    mut x: Vec<Value>,
    ty: &TensorType,
) -> Value {
    let attribute =
        |(name, numbers): &(&str, Vec<Formula>)| Some(format!("{name} = {}", array(&fixed(numbers)?)));
    if let Some(attributes) = lists.iter().map(attribute).collect::<Option<Vec<_>>>() {
        return writer.op(op, &x, &list(attributes), ty);
    }
    for (_, numbers) in &lists {
        x.push(writer.numbers(numbers));
    }
    writer.op(dynamic, &x, "", ty)
}

fn slice(writer: &mut Writer, it: &Sampled, x: Vec<Value>, ty: &TensorType) -> Outcome<Value> {
    let lists = [
        ("start_indices", it.numbers(|it| it.slice_dimensions.iter().map(|axis| axis.start).collect())?),
        ("limit_indices", it.numbers(|it| it.slice_dimensions.iter().map(|axis| axis.limit).collect())?),
        ("strides", it.numbers(|it| it.slice_dimensions.iter().map(|axis| axis.stride).collect())?),
    ];
    Ok(with_lists(writer, ["slice", "real_dynamic_slice"], lists, x, ty))
}

fn pad(writer: &mut Writer, it: &Sampled, x: Vec<Value>, ty: &TensorType) -> Outcome<Value> {
    let axes = |it: &Instruction| it.padding_config.clone().unwrap_or_default().dimensions;
    let lists = [
        ("edge_padding_low", it.numbers(|it| axes(it).iter().map(|axis| axis.low).collect())?),
        ("edge_padding_high", it.numbers(|it| axes(it).iter().map(|axis| axis.high).collect())?),
        ("interior_padding", it.numbers(|it| axes(it).iter().map(|axis| axis.interior).collect())?),
    ];
    Ok(with_lists(writer, ["pad", "dynamic_pad"], lists, x, ty))
}

/// A slice whose sizes vary, from a start that is data. Once the sizes are known, this very form becomes a `dynamic_slice` again.
fn slice_at(writer: &mut Writer, x: &[Value], ty: &TensorType) -> Value {
    let [zeros, ones] = [0, 1].map(|number| writer.numbers(&vec![Formula::fixed(number); ty.sizes.len()]));
    let sizes = writer.numbers(&ty.sizes);
    let whole = writer.numbers(&x[0].ty.sizes);
    let vector = sizes.ty.clone();
    let last = writer.op("subtract", &[whole, sizes.clone()], "", &vector);
    let start = writer.vector(&x[1..]);
    let start = writer.op("clamp", &[zeros, start, last], "", &vector);
    let limit = writer.op("add", &[start.clone(), sizes], "", &vector);
    writer.op("real_dynamic_slice", &[x[0].clone(), start, limit, ones], "", ty)
}

/// `names` are those of the lists, in the order of their fields.
fn index_dimensions(dimensions: &Option<Box<IndexDimensions>>, names: [&str; 5]) -> String {
    let IndexDimensions {
        window,
        collapsed,
        index_map,
        index_vector_dim,
        operand_batching,
        indices_batching,
    } = dimensions.as_deref().expect("the lowering sets them");
    let lists = names.into_iter().zip([window, collapsed, operand_batching, indices_batching, index_map]);
    let lists = lists.filter(|(_, axes)| !axes.is_empty()).map(|(name, axes)| format!("{name} = {axes:?}"));
    format!("{}, index_vector_dim = {index_vector_dim}", list(lists))
}

fn gather(writer: &mut Writer, it: &Sampled, mut x: Vec<Value>, ty: &TensorType) -> Outcome<Value> {
    let names = [
        "offset_dims",
        "collapsed_slice_dims",
        "operand_batching_dims",
        "start_indices_batching_dims",
        "start_index_map",
    ];
    let dimensions = format!(
        "dimension_numbers = #stablehlo.gather<{}>",
        index_dimensions(&it.first().gather_dimension_numbers, names)
    );
    let sizes = it.numbers(|it| it.gather_slice_sizes.clone())?;
    if let Some(sizes) = fixed(&sizes) {
        return Ok(writer.op("gather", &x, &format!("{dimensions}, slice_sizes = {}", array(&sizes)), ty));
    }
    x.push(writer.numbers(&sizes));
    Ok(writer.op("dynamic_gather", &x, &dimensions, ty))
}

pub fn scatter_attributes(it: &Instruction) -> String {
    let names = [
        "update_window_dims",
        "inserted_window_dims",
        "input_batching_dims",
        "scatter_indices_batching_dims",
        "scatter_dims_to_operand_dims",
    ];
    format!(
        "scatter_dimension_numbers = #stablehlo.scatter<{}>",
        index_dimensions(&it.scatter_dimension_numbers, names)
    )
}

fn precision(it: &Instruction) -> String {
    let levels = it.precision_config.iter().flat_map(|config| &config.operand_precision);
    let name =
        |&level: &i32| format!("#stablehlo<precision {}>", ["DEFAULT", "HIGH", "HIGHEST"][level as usize]);
    format!("precision_config = [{}]", list(levels.map(name)))
}

fn dot_attributes(it: &Instruction) -> String {
    let axes = it.dot_dimension_numbers.as_deref().expect("the lowering sets them");
    let lists = [
        ("lhs_batching", &axes.lhs_batch),
        ("rhs_batching", &axes.rhs_batch),
        ("lhs_contracting", &axes.lhs_contracting),
        ("rhs_contracting", &axes.rhs_contracting),
    ];
    let lists = lists
        .iter()
        .filter(|(_, axes)| !axes.is_empty())
        .map(|(name, axes)| format!("{name}_dimensions = {axes:?}"));
    format!("dot_dimension_numbers = #stablehlo.dot<{}>, {}", list(lists), precision(it))
}

/// The attribute for the padding before and after each axis.
pub fn pairs(padding: &[i64]) -> String {
    format!("dense<{:?}> : tensor<{}x2xi64>", padding.as_chunks::<2>().0, padding.len() / 2)
}

fn convolution_attributes(it: &Sampled) -> Outcome<String> {
    let each = |read: fn(&WindowDimension) -> Vec<i64>| {
        let numbers =
            it.numbers(|it| it.window.iter().flat_map(|window| &window.dimensions).flat_map(read).collect())?;
        fixed(&numbers).ok_or_else(|| it.varies_too_much())
    };
    let groups =
        fixed(&it.numbers(|it| vec![it.feature_group_count])?).ok_or_else(|| it.varies_too_much())?[0];
    let strides = each(|window| vec![window.stride])?;
    let spatial = list(0..strides.len());
    Ok(list([
        format!("window_strides = {}", array(&strides)),
        format!("padding = {}", pairs(&each(|window| vec![window.padding_low, window.padding_high])?)),
        format!("lhs_dilation = {}", array(&each(|window| vec![window.base_dilation])?)),
        format!("rhs_dilation = {}", array(&each(|window| vec![window.window_dilation])?)),
        format!(
            "dimension_numbers = #stablehlo.conv<[b, {spatial}, f]x[{spatial}, i, o]->[b, {spatial}, f]>"
        ),
        format!("feature_group_count = {groups} : i64, batch_group_count = 1 : i64"),
        precision(it.first()),
    ]))
}
