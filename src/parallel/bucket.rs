//! Packs many tensors into few arrays, so that each collective takes one parameter and is worth its meeting.
//!
//! Buckets depend only on the tensors' names and types, so every rank forms the same ones. They end where a
//! submodule does, so that equal submodules are bucketed alike and compile once.

use std::sync::Arc;

use indexmap::IndexMap;

use crate::distributed::Request;
use crate::ir::{Exchange, Fingerprint};
use crate::tensor::{Macro, Tensor};
use crate::trace::Kind;
use crate::types::DType;

const FULL_BYTES: usize = 4 << 20;
const FULL_COUNT: usize = 64;

/// Each tensor's part of the result of its bucket's collective.
#[track_caller]
pub fn exchange_all(
    tensors: Vec<Tensor>,
    names: &[String],
    exchange: Exchange,
    request: &Arc<Request>,
) -> Vec<Tensor> {
    let buckets = buckets(&tensors, names);
    if buckets.len() == tensors.len() {
        let mut results = tensors;
        for bucket in buckets {
            results[bucket[0]] = results[bucket[0]].exchanged(exchange, request);
        }
        return results;
    }
    // The axis that runs over the ranks, if there is one, stays apart.
    let leading = usize::from(exchange.has_member_axes()[0]);
    let len = |tensor: &Tensor| tensor.shape()[leading..].iter().product::<usize>();
    let flat = |tensor: &Tensor| tensor.with_axes_resized(leading..tensor.rank(), &[len(tensor)]);
    let key = Fingerprint::of(&(&buckets, leading, Kind::key_of_types(tensors.iter().map(Tensor::kind))));
    // Packing all before exchanging any leaves no scraps of work between the collectives.
    let packed = Macro::map(("pack", key), &tensors, |tensors| {
        let pack = |bucket: &Vec<usize>| match bucket[..] {
            [only] => tensors[only].clone(),
            _ => Tensor::cat(bucket.iter().map(|&index| flat(&tensors[index])), leading),
        };
        buckets.iter().map(pack).collect()
    });
    let wholes = Vec::from_iter(packed.iter().map(|packed| packed.exchanged(exchange, request)));
    Macro::map(("unpack", key), &wholes, |wholes| {
        let mut parts = Vec::new();
        for (bucket, whole) in buckets.iter().zip(wholes) {
            if let [only] = bucket[..] {
                parts.push((only, whole.clone()));
                continue;
            }
            let last = whole.rank() - 1;
            let mut start = 0;
            for &index in bucket {
                let (shape, len) = (&tensors[index].ty().shape[leading..], len(&tensors[index]));
                parts.push((index, whole.window(last, start, len).with_axes_resized(last..last + 1, shape)));
                start += len;
            }
        }
        parts.sort_by_key(|&(index, _)| index);
        parts.into_iter().map(|(_, part)| part).collect()
    })
}

/// Positions in `tensors`, in the order that the buckets fill.
fn buckets(tensors: &[Tensor], names: &[String]) -> Vec<Vec<usize>> {
    let (mut full, mut open) = (Vec::new(), IndexMap::<DType, (Vec<usize>, usize)>::new());
    // Since the last submodule that ended its buckets.
    let (mut count, mut total_bytes) = (0, 0);
    for (index, tensor) in tensors.iter().enumerate() {
        let (size, (bucket, bytes)) = (tensor.ty().bytes(), open.entry(tensor.dtype()).or_default());
        // A large tensor is not worth copying.
        if size >= FULL_BYTES {
            full.push(vec![index]);
        } else {
            bucket.push(index);
            *bytes += size;
        }
        if *bytes >= FULL_BYTES || bucket.len() == FULL_COUNT {
            full.push(std::mem::take(bucket));
            *bytes = 0;
        }
        (count, total_bytes) = (count + 1, total_bytes + size);
        let is_enough = 2 * count >= FULL_COUNT || total_bytes >= FULL_BYTES;
        if names.get(index + 1).is_none_or(|next| is_enough && submodule(next) != submodule(&names[index])) {
            full.extend(open.drain(..).map(|(_, (bucket, _))| bucket).filter(|bucket| !bucket.is_empty()));
            (count, total_bytes) = (0, 0);
        }
    }
    full
}

/// The position in the outermost list that a name leads through: 3 for `blocks.3.norm.weight`.
fn submodule(name: &str) -> Option<usize> {
    name.split('.').find_map(|part| part.parse().ok())
}
