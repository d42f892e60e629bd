//! Padding on the host. On the device it would need a program for each length.

use std::borrow::Borrow;

use crate::tensor::{Int, Tensor, require};
use crate::types::{Element, Result};

/// Stacks tensors whose first axes differ in length, each followed by `fill` up to the longest: PyTorch's `pad_sequence` with
/// `batch_first`. Also returns the `[batch, longest]` mask that is true at the original positions.
///
/// # Errors
/// If one cannot be read.
///
/// # Panics
/// If there is none, or they differ in another axis, or one has another dtype than `fill`.
#[track_caller]
pub fn pad_batch<T: Element>(
    sequences: impl IntoIterator<Item = impl Borrow<Tensor>>,
    fill: T,
) -> Result<(Tensor, Tensor)> {
    let sequences = Vec::from_iter(sequences.into_iter().map(|sequence| sequence.borrow().clone()));
    assert!(!sequences.is_empty(), "pad_batch: needs at least one sequence");
    let first = &sequences[0];
    for sequence in &sequences {
        let fits = sequence.rank() > 0 && sequence.shape()[1..] == first.shape()[1..];
        require!(fits, [first, sequence], "pad_batch: needs a first axis, and the others equal");
        require!(
            sequence.dtype() == T::DTYPE,
            [sequence],
            "pad_batch: needs the dtype of the fill, {}",
            T::DTYPE
        );
    }
    let longest = sequences.iter().map(|sequence| sequence.size(0)).max().unwrap_or(0);
    let item = &first.shape()[1..];
    let mut elements = Vec::new();
    let mut is_original = Vec::new();
    for sequence in &sequences {
        elements.extend(sequence.to_vec::<T>()?);
        is_original.extend((0..longest).map(|position| position < sequence.size(0)));
        elements.resize(is_original.len() * item.iter().product::<usize>(), fill);
    }
    let rows = [sequences.len(), longest];
    Ok((Tensor::from_slice(&elements, [&rows, item].concat()), Tensor::from_slice(&is_original, rows)))
}

/// Pads `axis` of `x` with `fill` up to the smallest of `buckets` that holds it. Also returns a `bool` vector
/// that is true at the original positions.
///
/// # Errors
/// If `x` cannot be read.
///
/// # Panics
/// If no bucket is large enough.
#[track_caller]
pub fn pad_to_bucket<T: Element>(
    x: &Tensor,
    axis: impl Int,
    buckets: &[usize],
    fill: T,
) -> Result<(Tensor, Tensor)> {
    let axis = x.axis("pad_to_bucket", axis);
    assert!(x.dtype() == T::DTYPE, "pad_to_bucket: the fill must be {}, got {}", x.dtype(), T::DTYPE);
    let len = x.shape()[axis];
    let Some(&bucket) = buckets.iter().filter(|&&bucket| bucket >= len).min() else {
        panic!("pad_to_bucket: axis {axis} of {} is longer than every bucket in {buckets:?}", x.ty());
    };
    let mut padded = Tensor::full(&x.ty().with_size(axis, bucket).shape[..], fill).to_vec::<T>()?;
    let elements = x.to_vec::<T>()?;
    let inner: usize = x.shape()[axis + 1..].iter().product();
    if !elements.is_empty() {
        for (to, from) in padded.chunks_mut(bucket * inner).zip(elements.chunks(len * inner)) {
            to[..from.len()].copy_from_slice(from);
        }
    }
    let is_original: Vec<bool> = (0..bucket).map(|position| position < len).collect();
    Ok((Tensor::from_slice(&padded, &x.ty().with_size(axis, bucket).shape[..]), Tensor::new(is_original)))
}
