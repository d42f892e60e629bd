//! Kernels that read weights in half precision or in blocks, in place of the `f32`s that those are widened to.

use super::call::Claim;
use crate::ir::{Graph, Id, Indexing, Numerics, Op, Precision};
use crate::target::kernel::{self, Decoding, Encoding, Linear, Product};
use crate::target::{MatmulPrecision, Target};
use crate::types::DType;

/// The kernels multiply `f32`s. To them a product in half precision is one of widened operands, as it is to XLA on the CPU.
pub fn widen_products(graph: &Graph, target: &Target) -> Graph {
    graph.map_nodes(|new, id, renamed| {
        let node = &graph[id];
        let is_half_product = node.op.numerics().is_some() && graph[node.operands[0]].ty.dtype.is_half();
        if !(is_half_product && target.offers(kernel::LINEAR)) {
            return new.push_renamed(node, renamed);
        }
        let operands = [0, 1].map(|side| new.push(Op::Convert(DType::F32), &[renamed[node.operands[side]]]));
        let product = new.push(node.op.map_numerics(Numerics::rounded), &operands);
        if node.ty.dtype.is_half() { new.push(Op::Convert(node.ty.dtype), &[product]) } else { product }
    })
}

/// The array that an `f32` value is widened from, and how.
fn source(graph: &Graph, id: Id) -> Option<(Id, Encoding)> {
    let (node, &stored) = (&graph[id], graph[id].operands.first()?);
    let encoding = match node.op {
        Op::Convert(_) => Encoding::of(graph[stored].ty.dtype)?,
        _ => Encoding::Blocks(node.op.dequantizes()?),
    };
    Some((stored, encoding))
}

fn may_round(graph: &Graph, allowed: MatmulPrecision, x: Id, weights: Encoding) -> bool {
    match weights {
        Encoding::Bf16 => allowed.allows_bf16() || source(graph, x).is_some_and(|it| it.1 == weights),
        Encoding::Blocks(_) => allowed == MatmulPrecision::Int8,
        Encoding::F32 | Encoding::F16 => false,
    }
}

fn decoding(target: &Target, encoding: Encoding) -> Decoding {
    Decoding { unit: target.widest_unit as usize, encoding: encoding.number() }
}

/// If both operands are encoded, the smaller is widened.
pub fn linear(
    graph: &Graph,
    target: &Target,
    product: Product,
    [a, b]: [Id; 2],
    precision: Precision,
) -> Option<Claim> {
    let allowed = match precision {
        Precision::Default => target.precision,
        Precision::Highest => MatmulPrecision::F32,
    };
    let candidates =
        [(product.swapped(), b, a), (product, a, b)].into_iter().filter_map(|(product, x, weights)| {
            let is_streamed = matches!(graph[weights].op, Op::Input(..)) && product.waits_for_weights();
            let source = source(graph, weights).or(is_streamed.then_some((weights, Encoding::F32)));
            let (stored, encoding) = source.filter(|it| product.reads_whole_blocks(it.1))?;
            let may_round = may_round(graph, allowed, x, encoding).into();
            Some((Linear { decoding: decoding(target, encoding), product, may_round }, [x, stored]))
        });
    let (description, operands) = candidates.max_by_key(|(it, _)| it.product.columns.size)?;
    target
        .offers(kernel::LINEAR)
        .then(|| (kernel::LINEAR, bytemuck::cast_slice(&[description]).to_vec(), operands))
}

/// A gather of the rows of a quantized table. XLA fuses one in half precision.
pub fn lookup(graph: &Graph, target: &Target, id: Id) -> Option<Claim> {
    let (node, &[table, indices]) = (&graph[id], graph[id].operands.as_slice().try_into().ok()?);
    let format = graph[table].op.dequantizes()?;
    let takes_rows = node.op == Op::Gather(Indexing { axis: 0, batch: 0 }) && graph[table].ty.rank() > 1;
    let fits = takes_rows
        && graph[indices].ty.dtype == DType::I64
        && node.ty.elements().min(graph[table].ty.elements()) > 0;
    let description = bytemuck::cast_slice(&[decoding(target, Encoding::Blocks(format))]).to_vec();
    (fits && target.offers(kernel::LOOKUP))
        .then(|| (kernel::LOOKUP, description, [graph[table].operands[0], indices]))
}
