//! Packs many tensors into few arrays, so that each collective takes one parameter and is worth its meeting.
//!
//! Buckets depend only on the tensors' names and types, so every rank forms the same ones. They end where a
//! submodule does, so that equal submodules are bucketed alike and compile once. Many small members are bucketed the other way: the
//! same tensor of each goes into one array, which is the stack that a map over them computes anyway.

use std::sync::Arc;

use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::distributed::Request;
use crate::ir::{Exchange, Fingerprint};
use crate::tensor::{Macro, Tensor};
use crate::trace::Kind;
use crate::types::DType;

const FULL_BYTES: usize = 4 << 20;
const FULL_COUNT: usize = 64;
/// A list with so many members, each this small, would need many collectives for few bytes.
const MIN_MEMBERS: usize = 32;
const MAX_MEMBER_BYTES: usize = FULL_BYTES / 4;
/// All of such a list's tensors are held at once. A stack is not divided, since the members' loop would then not roll.
const MAX_LIST_BYTES: usize = 1 << 30;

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
            let shapes = Vec::from_iter(bucket.iter().map(|&index| &tensors[index].ty().shape[leading..]));
            parts.extend(bucket.iter().copied().zip(unpack(whole, &shapes)));
        }
        parts.sort_by_key(|&(index, _)| index);
        parts.into_iter().map(|(_, part)| part).collect()
    })
}

/// The parts of the last axis that have these shapes, unless there is only one.
#[track_caller]
fn unpack(whole: &Tensor, shapes: &[&[usize]]) -> Vec<Tensor> {
    if shapes.len() == 1 {
        return vec![whole.clone()];
    }
    let last = whole.rank() - 1;
    // As rows, a map over them reads each in one piece.
    if shapes.iter().all(|shape| shape == &shapes[0]) {
        let rows = whole.with_axes_resized(last..last + 1, &[shapes.len(), shapes[0].iter().product()]);
        let row = |index: usize| rows.window(last, index, 1).with_axes_resized(last..last + 2, shapes[0]);
        return (0..shapes.len()).map(row).collect();
    }
    let mut parts = Vec::new();
    let mut start = 0;
    for shape in shapes {
        let len = shape.iter().product();
        parts.push(whole.window(last, start, len).with_axes_resized(last..last + 1, shape));
        start += len;
    }
    parts
}

/// Positions in `tensors`, in the order that the buckets fill.
fn buckets(tensors: &[Tensor], names: &[String]) -> Vec<Vec<usize>> {
    let mut full = stacks(tensors, names);
    let stacked = FxHashSet::from_iter(full.iter().flatten().copied());
    let others = Vec::from_iter((0..tensors.len()).filter(|index| !stacked.contains(index)));
    let mut open = IndexMap::<DType, (Vec<usize>, usize)>::new();
    // Since the last submodule that ended its buckets.
    let (mut count, mut total_bytes) = (0, 0);
    for (position, &index) in others.iter().enumerate() {
        let tensor = &tensors[index];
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
        let is_apart = |&next: &usize| submodule(&names[next]).0 != submodule(&names[index]).0;
        if others.get(position + 1).is_none_or(|next| is_enough && is_apart(next)) {
            full.extend(open.drain(..).map(|(_, (bucket, _))| bucket).filter(|bucket| !bucket.is_empty()));
            (count, total_bytes) = (0, 0);
        }
    }
    full
}

/// For each place in the members of a long list, the positions in `tensors` of those that have one type.
fn stacks(tensors: &[Tensor], names: &[String]) -> Vec<Vec<usize>> {
    let places = Vec::from_iter(names.iter().map(|name| submodule(name)));
    let mut member_bytes = FxHashMap::<&str, usize>::default();
    let mut list_bytes = FxHashMap::<&str, usize>::default();
    for (tensor, (member, _)) in tensors.iter().zip(&places) {
        *member_bytes.entry(member).or_default() += tensor.ty().bytes();
        *list_bytes.entry(list_of(member)).or_default() += tensor.ty().bytes();
    }
    let mut alike = IndexMap::<_, Vec<usize>, FxBuildHasher>::default();
    for (index, &(member, within)) in places.iter().enumerate() {
        let list = list_of(member);
        if !member.is_empty()
            && member_bytes[member] <= MAX_MEMBER_BYTES
            && list_bytes[list] <= MAX_LIST_BYTES
        {
            alike.entry((list, within, tensors[index].ty())).or_default().push(index);
        }
    }
    alike.into_values().filter(|stack| stack.len() >= MIN_MEMBERS).collect()
}

/// `blocks.` for `blocks.3`.
fn list_of(member: &str) -> &str {
    member.trim_end_matches(|it: char| it.is_ascii_digit())
}

/// A name, split after the outermost list that it leads through: `blocks.3` and `.norm.weight`. The first is empty if it has none.
fn submodule(name: &str) -> (&str, &str) {
    let mut end = 0;
    for part in name.split('.') {
        end += part.len();
        if part.parse::<usize>().is_ok() {
            return name.split_at(end);
        }
        end += 1;
    }
    ("", name)
}
