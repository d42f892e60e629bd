//! The text form, one node a line:
//!
//! ```text
//! function @0 name=total
//! %0 = input number=0 : f32[2, 3]
//! %1 = reduce_sum %0 axes=1 : f32[2]
//! return %1
//!
//! %0 = iota axis=0 : i32[2, 3]
//! %1 = convert %0 : f32[2, 3]
//! %2 = call %1 function=@0 : f32[2]
//! return %2
//! ```
//!
//! Functions come before their users, and may have a `gradient` and attributes of their own. Whatever the result type says,
//! such as a reshape's shape, is not repeated as an attribute. A tuple's type is written as `bool[0]`.

use std::fmt::{self, Display, Formatter};

use indexmap::IndexMap;

use super::{Check, Requirement};
use super::{Exchange, Function, Graph, Indexing, Kernel, Numerics, Op, Precision, Scan, Settings, Window};
use crate::types::Number;

/// The number of each function that has been written.
type Numbers<'a> = IndexMap<&'a Function, usize>;

impl Display for Graph {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut numbers = Numbers::new();
        self.callees().try_for_each(|callee| write_function(f, callee, &mut numbers))?;
        write_nodes(f, self, &numbers)
    }
}

fn write_function<'a>(f: &mut Formatter, function: &'a Function, numbers: &mut Numbers<'a>) -> fmt::Result {
    if numbers.contains_key(function) {
        return Ok(());
    }
    function
        .body
        .callees()
        .chain(&function.gradient)
        .try_for_each(|used| write_function(f, used, numbers))?;
    write!(f, "function @{} name={}", numbers.len(), function.name)?;
    function.gradient.iter().try_for_each(|gradient| write!(f, " gradient=@{}", numbers[&**gradient]))?;
    function.attributes.iter().try_for_each(|(name, value)| write!(f, " {name}={value}"))?;
    numbers.insert(function, numbers.len());
    writeln!(f).and_then(|()| write_nodes(f, &function.body, numbers))?;
    writeln!(f)
}

fn write_nodes(f: &mut Formatter<'_>, graph: &Graph, numbers: &Numbers) -> fmt::Result {
    for (id, node) in graph.iter() {
        write!(f, "{id} = {}", node.op.name())?;
        node.operands.iter().try_for_each(|operand| write!(f, " {operand}"))?;
        write_attributes(f, &node.op, numbers)?;
        writeln!(f, " : {}", node.ty)?;
    }
    write!(f, "return")?;
    graph.outputs.iter().try_for_each(|output| write!(f, " {output}"))?;
    writeln!(f)
}

fn write_attributes(f: &mut Formatter<'_>, op: &Op, numbers: &Numbers) -> fmt::Result {
    match op {
        Op::Input(number, _) | Op::Scalar(number, _) | Op::Result(number, _) => write!(f, " number={number}"),
        Op::Scalars(first, _) => write!(f, " first={first}"),
        Op::Constant(bits, ty) => match ty.dtype.decode(*bits) {
            Number::Int(value) => write!(f, " value={value}"),
            // Decimal text cannot tell one NaN from another.
            Number::Float(value) if value.is_nan() => write!(f, " bits={bits}"),
            Number::Float(value) => write!(f, " value={value:?}"),
        },
        Op::Iota(axis, _)
        | Op::Concat(axis)
        | Op::DynamicSlice { axis, .. }
        | Op::DynamicUpdate(axis)
        | Op::Cumsum(axis) => write!(f, " axis={axis}"),
        Op::Broadcast { axes, .. } | Op::Transpose(axes) | Op::Reverse(axes) | Op::Reduce(_, axes) => {
            write_list(f, "axes", axes.iter())
        }
        Op::Slice { axis, start, stride, .. } => write!(f, " axis={axis} start={start} stride={stride}"),
        Op::Pad { axis, low, high, interior } => {
            write!(f, " axis={axis} low={low} high={high} interior={interior}")
        }
        Op::Gather(Indexing { axis, batch })
        | Op::ScatterAdd(Indexing { axis, batch })
        | Op::ScatterMax(Indexing { axis, batch }) => {
            write!(f, " axis={axis} batch={batch}")
        }
        Op::Argsort { axis, descending, first } => {
            write!(f, " axis={axis} descending={descending}")?;
            first.map_or(Ok(()), |first| write!(f, " first={first}"))
        }
        Op::Dot(dot) => {
            write_list(f, "lhs_batch", dot.batch[0].iter())?;
            write_list(f, "rhs_batch", dot.batch[1].iter())?;
            write_list(f, "lhs", dot.contract[0].iter())?;
            write_list(f, "rhs", dot.contract[1].iter())?;
            write_numerics(f, dot.numerics)
        }
        Op::Conv(conv) => {
            write!(f, " groups={}", conv.groups)?;
            let mut field = |name, get: fn(&Window) -> i64| write_list(f, name, conv.windows.iter().map(get));
            field("stride", |window| window.stride as i64)?;
            field("low", |window| window.low)?;
            field("high", |window| window.high)?;
            field("input_dilation", |window| window.input_dilation as i64)?;
            field("kernel_dilation", |window| window.kernel_dilation as i64)?;
            write_numerics(f, conv.numerics)
        }
        Op::Collective(collective) => {
            if let Exchange::Broadcast { root } = collective.exchange {
                write!(f, " root={root}")?;
            }
            write_list(f, "ranks", collective.ranks.iter())
        }
        Op::Shard(sharding) => {
            write_list(f, "parts", sharding.parts().iter())?;
            write_list(f, "devices", sharding.holders().iter())
        }
        Op::Check(check) => write_check(f, check),
        Op::Kernel(kernel) => write_kernel(f, kernel),
        Op::Call(_) | Op::Scan(..) | Op::While(_) | Op::Cond(_) => {
            write_list(f, "function", op.functions().iter().map(|it| format!("@{}", numbers[&**it])))?;
            let Op::Scan(_, Scan { length, carries, stacks, reverse }) = op else { return Ok(()) };
            write!(f, " length={length} carries={carries} stacks={stacks} reverse={reverse}")
        }
        Op::Random(_) | Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select => Ok(()),
        Op::Convert(_) | Op::Reshape(_) | Op::StopGradient | Op::Barrier => Ok(()),
    }
}

/// Its line is left out.
fn write_check(f: &mut Formatter<'_>, Check { op, requirement, .. }: &Check) -> fmt::Result {
    write!(f, " op={} requires=", one_word(op))?;
    match *requirement {
        Requirement::Index { size } => write!(f, "index size={size}"),
        Requirement::SignedIndex { size } => write!(f, "signed_index size={size}"),
        Requirement::Start { size, len } => write!(f, "start size={size} len={len}"),
        Requirement::Label { classes, ignored } => write!(f, "label classes={classes} ignored={ignored}"),
        Requirement::UpTo { noun, most } => write!(f, "up_to noun={} most={most}", one_word(noun)),
        Requirement::Divisor => write!(f, "divisor"),
        Requirement::Mask => write!(f, "mask"),
        Requirement::Probability => write!(f, "probability"),
        Requirement::Positive => write!(f, "positive"),
        Requirement::NotNegative => write!(f, "not_negative"),
        Requirement::GreatestLogit => write!(f, "greatest_logit"),
    }
}

/// As a JSON string that is one word, and starts no comment.
fn one_word(text: &str) -> String {
    serde_json::Value::from(text).to_string().replace(' ', "\\u0020").replace('/', "\\/")
}

/// The defaults are left out.
fn write_numerics(f: &mut fmt::Formatter, numerics: Numerics) -> fmt::Result {
    if let Some(dtype) = numerics.result {
        write!(f, " result={dtype}")?;
    }
    match numerics.precision {
        Precision::Default => Ok(()),
        Precision::Highest => write!(f, " precision=highest"),
    }
}

fn write_kernel(f: &mut Formatter<'_>, kernel: &Kernel) -> fmt::Result {
    write!(f, " name={}", kernel.name)?;
    match &kernel.settings {
        Settings::Description(words) => write_list(f, "description", words.iter())?,
        Settings::Config(text) => write!(f, " config={}", one_word(text))?,
    }
    if kernel.results.len() != 1 {
        let types = Vec::from_iter(kernel.results.iter().map(|ty| ty.to_string().replace(' ', "")));
        write!(f, " results={}", types.join(";"))?;
    }
    for (number, order) in kernel.layouts.iter().enumerate() {
        write_list(f, &format!("layout{number}"), order.iter())?;
    }
    Ok(())
}

/// An empty list is left out.
fn write_list(f: &mut Formatter<'_>, name: &str, items: impl Iterator<Item = impl Display>) -> fmt::Result {
    items.enumerate().try_for_each(|(index, item)| match index {
        0 => write!(f, " {name}={item}"),
        _ => write!(f, ",{item}"),
    })
}
