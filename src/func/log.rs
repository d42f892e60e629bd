//! The messages of a `while_loop`. How many there will be is not known, so the loop carries room for some: the first, and the last.

use crate::ir::Op;
use crate::tensor::{Effect, Effects, Tensor, lit};
use crate::types::{DType, Type};

/// The most iterations whose messages are kept.
const MAX_ENTRIES: usize = 1_000;
/// Fewer are kept if they would have more elements than this, as they do for a loop in a loop.
const MAX_ELEMENTS: usize = 1 << 22;

pub struct Log {
    /// Those of the tensors of one iteration's effects.
    types: Vec<Type>,
    entries: usize,
    /// Whether the loop's condition has some of those.
    pub has_condition: bool,
}

impl Log {
    pub fn new(of_condition: &Effects, of_body: &Effects) -> Log {
        let tensors = [of_condition.tensors(), of_body.tensors()].concat();
        let elements: usize = tensors.iter().map(Tensor::numel).sum();
        Log {
            types: tensors.iter().map(|tensor| tensor.ty().clone()).collect(),
            entries: (MAX_ELEMENTS / elements).clamp(2, MAX_ENTRIES),
            has_condition: !of_condition.is_empty(),
        }
    }

    /// What the loop carries: its iteration, whether an assertion has failed, and the tensors of an [`Effect::Logged`].
    pub fn start(&self) -> Vec<Tensor> {
        let number = Type::scalar(DType::I64);
        let stacks = [&number].into_iter().chain(&self.types).map(|ty| ty.stacked(self.entries + 1));
        let types = [number.clone(), Type::scalar(DType::Bool), number.clone()].into_iter().chain(stacks);
        types.map(|ty| Tensor::constant(0.0, ty)).collect()
    }

    /// What it carries after an iteration with these effects. Once an assertion has failed, the log stays as it is.
    pub fn append(&self, carried: &[Tensor], effects: &Effects) -> Vec<Tensor> {
        let [iteration, has_failed, count, stacks @ ..] = carried else { unreachable!("they were started") };
        let is_kept = effects.any_message(&|_| true) & !has_failed;
        let row = is_kept.if_else(count.minimum(lit(self.entries as f64 - 1.0)), lit(self.entries as f64));
        let mut next = vec![
            iteration + lit(1),
            has_failed | effects.any_message(&|message| message.is_assertion),
            count + is_kept.cast(DType::I64),
        ];
        for (stack, entry) in stacks.iter().zip([vec![iteration.clone()], effects.tensors()].concat()) {
            next.push(Tensor::apply(Op::DynamicUpdate(0), &[stack, &entry.unsqueeze(0), &row]));
        }
        next
    }

    /// After the loop. `effects` are those of its body.
    pub fn emit(mut carried: Vec<Tensor>, effects: Effects) {
        let effects = effects.with_last_of(&mut carried);
        let [_, _, count, iterations] = carried.try_into().expect("the rest were the effects'");
        Effect::Logged { count, iterations, effects }.emit();
    }
}
