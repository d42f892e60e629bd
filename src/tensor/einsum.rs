//! Einstein summation.

use std::borrow::Borrow;

use super::operand::promote;
use super::{Autocast, Tensor};
use crate::ir::{Labels, Numerics};
use crate::types::{Axes, MAX_RANK};

/// A letter's label is its ASCII code. The axes that `...` covers take the labels just below this, so that
/// they line up from the right as in broadcasting.
const ELLIPSIS_END: usize = MAX_RANK;

impl Tensor {
    /// Cotangents products over labelled axes, as PyTorch's `einsum`: `Tensor::einsum("bij,bjk->bik", [&a, &b])`.
    ///
    /// It supports `...`, repeated labels, axes of size 1 that broadcast, and leaving out `->`. Operands are
    /// multiplied from left to right, and the rewrite stage may then choose a cheaper order.
    #[track_caller]
    pub fn einsum(equation: &str, operands: impl IntoIterator<Item = impl Borrow<Tensor>>) -> Tensor {
        let mut cast = Vec::new();
        for operand in operands {
            cast.push(Autocast::Half.apply(operand.borrow()));
        }
        let operands = cast;
        let (terms, output) = match parse(equation, &operands) {
            Ok(parsed) => parsed,
            Err(rule) => {
                let types: Vec<String> = operands.iter().map(|operand| operand.ty().to_string()).collect();
                panic!("einsum: in {equation:?}, {rule}; got {}", types.join(" and "));
            }
        };
        let mut dtype = operands[0].dtype();
        for operand in &operands {
            dtype = promote("einsum", dtype, operand.dtype());
        }
        let mut product: Option<(Tensor, Labels)> = None;
        for (index, operand) in operands.iter().enumerate() {
            let is_needed_later =
                |label| output.contains(label) || terms[index + 1..].iter().any(|term| term.contains(label));
            let is_needed = |label| {
                is_needed_later(label) || product.as_ref().is_some_and(|(_, labels)| labels.contains(label))
            };
            let (x, labels) = without_repeats(operand.cast(dtype), terms[index]);
            // An axis of size 1 broadcasts, which is the same as not having it.
            let broadcasts =
                |axis: usize| x.shape()[axis] == 1 && size_of(labels.at(axis), &terms, &operands) != 1;
            let summed: Axes =
                (0..x.rank()).filter(|&axis| broadcasts(axis) || !is_needed(labels.at(axis))).collect();
            let (x, labels) = (
                x.summed(summed),
                summed.complement(x.rank()).iter().map(|axis| labels.at(axis)).collect::<Labels>(),
            );
            product = Some(match product {
                None => (x, labels),
                Some((left, left_labels)) => {
                    let is_shared = |label| left_labels.contains(label) && labels.contains(label);
                    let all =
                        left_labels.iter().chain(labels.iter().filter(|&label| !left_labels.contains(label)));
                    let mut kept: Vec<usize> =
                        all.filter(|&label| is_needed_later(label) || !is_shared(label)).collect();
                    assert!(
                        kept.len() <= MAX_RANK,
                        "einsum: {equation:?} needs more than {MAX_RANK} axes at once"
                    );
                    kept.sort_by_key(|&label| output.position(label));
                    let kept = kept.into_iter().collect();
                    (Tensor::contract((&left, left_labels), (&x, labels), kept, Numerics::default()), kept)
                }
            });
        }
        let (product, labels) = product.expect("an equation has at least one operand");
        let left_over: Axes = (0..labels.len()).filter(|&axis| !output.contains(labels.at(axis))).collect();
        let labels: Labels = labels.iter().filter(|&label| output.contains(label)).collect();
        product.summed(left_over).transposed(labels.positions(output))
    }
}

/// Takes the diagonal for each label that occurs twice.
#[track_caller]
fn without_repeats(mut x: Tensor, mut labels: Labels) -> (Tensor, Labels) {
    while let Some((first, second)) = labels
        .iter()
        .enumerate()
        .find_map(|(axis, label)| labels.position(label).filter(|&first| first < axis).zip(Some(axis)))
    {
        let others = Axes::from([first, second]).complement(labels.len());
        x = x.transposed(others.then([first, second].into())).diagonal();
        labels = others.iter().chain([first]).map(|axis| labels.at(axis)).collect();
    }
    (x, labels)
}

fn sizes_of(label: usize, terms: &[Labels], operands: &[Tensor]) -> impl Iterator<Item = usize> {
    let axes = terms.iter().zip(operands).flat_map(|(term, operand)| term.iter().zip(operand.shape()));
    axes.filter(move |&(other, _)| other == label).map(|(_, &size)| size)
}

fn size_of(label: usize, terms: &[Labels], operands: &[Tensor]) -> usize {
    sizes_of(label, terms, operands).find(|&size| size != 1).unwrap_or(1)
}

/// The labels of each operand and of the output.
fn parse(equation: &str, operands: &[Tensor]) -> Result<(Vec<Labels>, Labels), String> {
    let equation: String = equation.split_whitespace().collect();
    let (inputs, output) =
        equation.split_once("->").map_or((&*equation, None), |(inputs, output)| (inputs, Some(output)));
    if inputs.split(',').count() != operands.len() {
        return Err("there must be one term for each operand".into());
    }
    let mut terms = Vec::new();
    for (text, operand) in inputs.split(',').zip(operands) {
        let term = parse_term(text, |letters| operand.rank().saturating_sub(letters))?;
        let size_at_first = |label| term.position(label).map(|axis| operand.shape()[axis]);
        if term.len() != operand.rank()
            || term.iter().zip(operand.shape()).any(|(label, &size)| size_at_first(label) != Some(size))
        {
            return Err(format!(
                "{text:?} must have a label for each axis, and equal sizes where one repeats"
            ));
        }
        terms.push(term);
    }
    let count = |label| sizes_of(label, &terms, operands).count();
    let agrees = |label| {
        sizes_of(label, &terms, operands).all(|size| size == 1 || size == size_of(label, &terms, operands))
    };
    if !terms.iter().all(|term| term.iter().all(agrees)) {
        return Err("axes with the same label must have the same size, or size 1".into());
    }
    let once = (b'A'..=b'z').filter(|&letter| count(letter.into()) == 1).map(char::from);
    let implied: String = "...".chars().chain(once).collect();
    let output = parse_term(output.unwrap_or(&implied), |_| {
        (0..ELLIPSIS_END).filter(|&label| count(label) > 0).count()
    })?;
    if output
        .iter()
        .enumerate()
        .any(|(axis, label)| count(label) == 0 || output.position(label) != Some(axis))
    {
        return Err("each label of the output must occur once there, and in some operand".into());
    }
    Ok((terms, output))
}

/// `covered` gives the number of axes that `...` stands for, from the number of letters.
fn parse_term(text: &str, covered: impl FnOnce(usize) -> usize) -> Result<Labels, String> {
    let (before, after, covered) = match text.split_once("...") {
        Some((before, after)) => (before, after, covered(before.len() + after.len())),
        None => (text, "", 0),
    };
    if !before.chars().chain(after.chars()).all(|label| label.is_ascii_alphabetic()) {
        return Err(format!("{text:?} may hold only letters and one \"...\""));
    }
    if before.len() + covered + after.len() > MAX_RANK {
        return Err(format!("{text:?} has more than {MAX_RANK} axes"));
    }
    let [before, after] = [before, after].map(|letters| letters.bytes().map(usize::from));
    Ok(before.chain(ELLIPSIS_END - covered..ELLIPSIS_END).chain(after).collect())
}
