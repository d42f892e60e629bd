//! `#[derive(Module)]`, and what else users expect of a module.

use std::marker::PhantomData;

use markstep::nn::{Setting, summary};
use markstep::prelude::*;
use markstep::{Quantization, stack};

use crate::helpers::*;

#[derive(Clone, Copy, PartialEq)]
enum Sign {
    Plus,
    Minus,
}

#[derive(Clone, Module)]
enum Tree<M> {
    Leaf(M),
    Other(M),
    Pair(Box<Tree<M>>, Box<Tree<M>>),
    Scaled {
        r#in: M,
        dropout: Dropout,
        #[module(skip)]
        sign: Sign,
    },
    Empty,
}

#[derive(Module)]
struct Borrowing<'a, M: Module + Clone, T>
where
    T: Copy,
{
    tree: &'a mut Tree<M>,
    path: Tensor,
    #[module(skip)]
    label: &'a str,
    #[module(skip)]
    unit: PhantomData<T>,
}

#[derive(Module)]
enum Never {}

#[test]
fn names_follow_fields_and_not_variants() {
    let scaled = Tree::Scaled { r#in: Tensor::zeros(1), dropout: Dropout::new(0.5), sign: Sign::Plus };
    let mut tree =
        Tree::Pair(Tree::Pair(Tree::Leaf(Tensor::zeros(1)).into(), Tree::Empty.into()).into(), scaled.into());
    let mut all = Borrowing { tree: &mut tree, path: Tensor::zeros(1), label: "a", unit: PhantomData::<u16> };
    let names = Vec::from_iter(all.named_tensors().into_iter().map(|(name, _)| name));
    assert_eq!((names, all.label), (["tree.0.0", "tree.1.in", "path"].map(String::from).into(), "a"));
    all.set_training(false);
    all.cast_floats(DType::F64);
    let Tree::Pair(_, second) = tree else { unreachable!() };
    assert!(
        matches!(*second, Tree::Scaled { r#in, dropout, .. } if r#in.dtype() == DType::F64 && dropout.active_p() == 0.0)
    );
    assert!(None::<Never>.named_tensors().is_empty());
}

#[test]
fn a_stack_tells_variants_and_skipped_fields_apart() {
    #[derive(Clone, Module)]
    struct Signed(Tree<Tensor>, Setting<Sign>);
    let one = || Tensor::new(1f32);
    let scaled = |sign| Tree::Scaled { r#in: one(), dropout: Dropout::new(0.0), sign };
    let trees = [Tree::Leaf(one()), Tree::Other(one()), scaled(Sign::Plus), scaled(Sign::Minus)];
    let members =
        trees.map(|tree| [Sign::Plus, Sign::Minus].map(|sign| Signed(tree.clone(), Setting(sign)))).concat();
    for (position, member) in members.iter().enumerate() {
        assert_eq!(stack(&[member.clone(), member.clone()]).named_tensors()[0].1.shape(), [2]);
        for other in &members[..position] {
            assert!(panic_message(|| stack(&[member.clone(), other.clone()])).contains("must be the same"));
        }
    }
}

#[test]
fn a_stack_refuses_a_skipped_field_that_it_cannot_compare() {
    #[derive(Clone, Module)]
    struct Counted(Tensor, #[module(skip)] std::time::SystemTimeError);
    let error = std::time::UNIX_EPOCH.duration_since(std::time::SystemTime::now()).unwrap_err();
    let message = panic_message(|| stack(&[Counted(Tensor::zeros(1), error)]));
    assert!(message.contains("SystemTimeError"), "{message}");
}

#[test]
fn a_summary_counts_what_is_frozen_and_what_is_quantized() {
    on_interpreter(|| {
        let table = summary(&(
            Frozen(Tensor::zeros([2, 32]).quantize(Quantization::Q8_0).unwrap()),
            Tensor::zeros(3),
        ));
        assert!(table.contains("0     f32[2, 32] as Q8_0        64  no"), "{table}");
        assert!(table.ends_with("67 elements in 2 tensors, of which 3 train; 80 bytes"), "{table}");
    });
}
