//! Sets of ranks, and the collectives among them.

use std::marker::PhantomData;
use std::panic::Location;
use std::sync::Arc;

use super::bucket;
use crate::autodiff::Gradients;
use crate::distributed::Request;
use crate::ir::{Exchange, Fingerprint, Reduction};
use crate::module::{Module, replaced, tensors_of};
use crate::tensor::{Macro, Tensor, lit};
use crate::trace::{Kind, attribute_to_caller, context};
use crate::types::{DType, Result};

/// How an all-reduce combines the members' values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceOp {
    /// For numbers. The result keeps their dtype.
    Sum,
    /// For floats.
    Mean,
    /// NaN wins, as in [`Tensor::min`].
    Min,
    /// NaN wins, as in [`Tensor::max`].
    Max,
}

/// Some ranks of a world, as one of them sees them. It stays on that rank's thread.
///
/// A collective takes anything that holds tensors and returns it with each one replaced: a tensor, a `Vec` or tuple
/// of them, gradients, or `&mut model`. It is recorded like any op, and can be differentiated. Collectives run in
/// the order that they were recorded, when a result is read or at the next step, even if their results are dropped.
///
/// Every member must make the same calls, on tensors of the same names and types. If one does not, or fails or
/// returns first, the step gives each of the others an [`Error::Replica`](crate::Error::Replica), and they can join
/// no more collectives. A member that is merely slow is waited for.
#[derive(Clone, Debug)]
pub struct Group {
    ranks: Arc<[usize]>,
    position: usize,
    stays_on_its_thread: PhantomData<*const ()>,
}

/// All the ranks of the [`spawn`](super::spawn) that started this thread. Any other thread is alone in its world.
pub fn world() -> Group {
    let (position, size) =
        context::with(|it| it.rank.as_ref().map(|rank| (rank.index, rank.world.size))).unwrap_or((0, 1));
    Group { ranks: (0..size).collect(), position, stays_on_its_thread: PhantomData }
}

impl Group {
    /// This thread's position among the members, from 0.
    pub fn rank(&self) -> usize {
        self.position
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    /// The group of some of these members, which keep their order, or `None` if this thread is not one of them.
    /// Nothing is communicated, so only they need to ask.
    ///
    /// # Panics
    /// If a rank is not below [`size`](Group::size).
    #[track_caller]
    pub fn subgroup(&self, ranks: impl IntoIterator<Item = usize>) -> Option<Group> {
        let mut chosen = vec![false; self.size()];
        for rank in ranks {
            chosen[self.member("subgroup", rank)] = true;
        }
        let ranks: Arc<[usize]> =
            (0..self.size()).filter(|&it| chosen[it]).map(|it| self.ranks[it]).collect();
        let position = ranks.binary_search(&self.ranks[self.position]).ok()?;
        Some(Group { ranks, position, stays_on_its_thread: PhantomData })
    }

    /// Combines each tensor with the other members'. Half-precision floats are added in `f32`.
    #[track_caller]
    pub fn all_reduce<M: Module>(&self, tensors: M, op: ReduceOp) -> M {
        let kind = match op {
            ReduceOp::Sum | ReduceOp::Mean => Reduction::Sum,
            ReduceOp::Min => Reduction::Min,
            ReduceOp::Max => Reduction::Max,
        };
        let (name, originals) = (format!("all_reduce({op:?})"), tensors_of(&tensors));
        // Neither XLA nor MPI promises to keep a NaN through these, so each element travels with a flag for one.
        let is_flagged = |x: &Tensor| kind != Reduction::Sum && x.dtype().is_float();
        let mut sent = Vec::new();
        for x in &originals {
            let is_defined = kind != Reduction::Sum
                || x.dtype().is_float()
                || (op == ReduceOp::Sum && x.dtype() != DType::Bool);
            assert!(is_defined, "all_reduce: {op:?} is not defined for {}; cast it first", x.ty());
            let wide = if x.dtype() == DType::Bool { x.cast(DType::U8) } else { x.widened() };
            let flag = || x.ne(x).cast(wide.dtype()) * lit(if op == ReduceOp::Max { 1 } else { -1 });
            sent.push(if is_flagged(x) { Tensor::stack([&wide, &flag()], 0) } else { wide });
        }
        let finish = |(reduced, x): (Tensor, &Tensor)| match op {
            ReduceOp::Mean => (reduced / lit(self.size() as f64)).cast(x.dtype()),
            _ if is_flagged(x) => {
                reduced.i(1).eq(lit(0)).if_else(reduced.i(0), lit(f64::NAN)).cast(x.dtype())
            }
            _ => reduced.cast(x.dtype()),
        };
        let received = self.exchange(Exchange::AllReduce(kind), &name, &tensors, sent);
        let _site = attribute_to_caller();
        let key = ("all_reduce", op, self.size(), Kind::key_of_types(originals.iter().map(Tensor::kind)));
        let finish_all = |received: &[Tensor]| received.iter().cloned().zip(&originals).map(finish).collect();
        let is_finished =
            op != ReduceOp::Mean && received.iter().zip(&originals).all(|(a, b)| a.ty() == b.ty());
        replaced(tensors, if is_finished { received } else { Macro::map(key, &received, finish_all) })
    }

    /// Replaces each tensor by that of the member with rank `root`, bit for bit.
    #[track_caller]
    pub fn broadcast<M: Module>(&self, tensors: M, root: usize) -> M {
        let root = self.member("broadcast", root);
        let name = format!("broadcast(root {root})");
        let received = self.exchange(Exchange::Broadcast { root }, &name, &tensors, tensors_of(&tensors));
        replaced(tensors, received)
    }

    /// Stacks the members' values of each tensor along a new first axis, in rank order.
    #[track_caller]
    pub fn all_gather<M: Module>(&self, tensors: M) -> M {
        let received = self.exchange(Exchange::AllGather, "all_gather", &tensors, tensors_of(&tensors));
        replaced(tensors, received)
    }

    /// Gives the member with rank `i` the sum of everyone's `tensor.i(i)`. The first axis of each tensor must have
    /// an entry for each member.
    #[track_caller]
    pub fn reduce_scatter<M: Module>(&self, tensors: M) -> M {
        let originals = tensors_of(&tensors);
        for tensor in &originals {
            let ty = tensor.ty();
            assert!(ty.dtype != DType::Bool, "reduce_scatter: not defined for {ty}; cast it first");
            self.require_member_axis("reduce_scatter", tensor);
        }
        let _site = attribute_to_caller();
        let sent = originals.iter().map(Tensor::widened).collect();
        let sums = self.exchange(Exchange::ReduceScatter, "reduce_scatter", &tensors, sent);
        replaced(tensors, sums.iter().zip(&originals).map(|(sum, x)| sum.cast(x.dtype())))
    }

    /// Gives the member with rank `i` everyone's `tensor.i(i)`, stacked in rank order. The first axis of each tensor must have
    /// an entry for each member.
    #[track_caller]
    pub fn all_to_all<M: Module>(&self, tensors: M) -> M {
        let sent = tensors_of(&tensors);
        for tensor in &sent {
            self.require_member_axis("all_to_all", tensor);
        }
        let received = self.exchange(Exchange::AllToAll, "all_to_all", &tensors, sent);
        replaced(tensors, received)
    }

    /// Gives the tensors to the member with rank `to`, which calls [`recv`](Group::recv). The two wait for each other, as in any
    /// collective, so in a ring someone must receive first.
    ///
    /// The result is an `f32` zero. Add it to this rank's loss, and the receiver's gradients come back through it.
    #[track_caller]
    pub fn send(&self, tensors: &(impl Module + ?Sized), to: usize) -> Tensor {
        let _site = attribute_to_caller();
        let sent = self.pass([self.position, self.other("send", to)], tensors, tensors_of(tensors));
        depending_on(Tensor::full((), 0f32), &sent)
    }

    /// Replaces each tensor of `like` by the one that the member with rank `from` [sends](Group::send), bit for bit. Only their
    /// names and types matter.
    ///
    /// For gradients to go back to the sender, `model` is the one that this rank is differentiating. Otherwise pass `&()`.
    #[track_caller]
    pub fn recv<M: Module>(&self, like: M, from: usize, model: &(impl Module + ?Sized)) -> M {
        let _site = attribute_to_caller();
        let anchor = Vec::from_iter(tensors_of(model).into_iter().find(Tensor::is_watched));
        let blanks = tensors_of(&like).iter().map(|it| depending_on(it.zeros_like(), &anchor)).collect();
        let received = self.pass([self.other("recv", from), self.position], &like, blanks);
        replaced(like, received)
    }

    /// A broadcast between two members, which are given by their ranks.
    #[track_caller]
    fn pass(&self, [from, to]: [usize; 2], given: &(impl Module + ?Sized), sent: Vec<Tensor>) -> Vec<Tensor> {
        let pair = self.subgroup([from, to]).expect("this thread is one of them");
        let name = format!("send({} to {})", self.ranks[from], self.ranks[to]);
        pair.exchange(Exchange::Broadcast { root: usize::from(from > to) }, &name, given, sent)
    }

    /// Replaces each gradient by its mean over the group. An optimizer never does this by itself.
    ///
    /// It goes from the model's first parameters to its last. For an ensemble that is the order in which the gradients are
    /// computed, so each model's are exchanged and freed before the next one runs.
    #[track_caller]
    pub fn average_gradients(&self, gradients: &mut Gradients) {
        self.all_reduce(gradients, ReduceOp::Mean);
    }

    /// As [`average_gradients`](Group::average_gradients), but from the model's last parameters to its first. For a chain of
    /// layers that is the order of the backward pass, which then goes on while each bucket is exchanged. The ranks must agree on
    /// the order from the parameters' names alone, and those do not tell a chain from an ensemble.
    #[track_caller]
    pub fn average_gradients_overlapped(&self, gradients: &mut Gradients) {
        let mut reversed = Gradients::from_iter(gradients.named_tensors().into_iter().rev());
        self.average_gradients(&mut reversed);
        gradients.iter_mut().for_each(|(name, gradient)| gradient.clone_from(&reversed[name]));
    }

    /// Waits until every member has got here. The collectives recorded earlier run first.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        let token = Tensor::new(0);
        let sums = self.exchange(Exchange::AllReduce(Reduction::Sum), "barrier", &token, vec![token.clone()]);
        sums[0].read("barrier").map(drop)
    }

    #[track_caller]
    fn member(&self, op: &str, rank: usize) -> usize {
        assert!(rank < self.size(), "{op}: there is no rank {rank} in a group of {}", self.size());
        rank
    }

    #[track_caller]
    fn other(&self, op: &str, rank: usize) -> usize {
        assert!(rank != self.position, "{op}: rank {rank} is this one");
        self.member(op, rank)
    }

    #[track_caller]
    fn require_member_axis(&self, op: &str, tensor: &Tensor) {
        let (size, ty) = (self.size(), tensor.ty());
        assert!(ty.shape.first() == Some(&size), "{op}: the first axis must have size {size}, got {ty}");
    }

    /// Exchanges `sent`, which is made from the tensors of `given`.
    #[track_caller]
    fn exchange(
        &self,
        exchange: Exchange,
        name: &str,
        given: &(impl Module + ?Sized),
        mut sent: Vec<Tensor>,
    ) -> Vec<Tensor> {
        let _site = attribute_to_caller();
        let (names, types): (Vec<_>, Vec<_>) =
            given.named_tensors().into_iter().map(|(name, it)| (name, it.ty().clone())).unzip();
        let elements: usize = types.iter().map(|ty| ty.elements()).sum();
        let operands = match &types[..] {
            [only] => only.to_string(),
            _ => format!("{} tensors with {elements} elements", types.len()),
        };
        let request = Arc::new(Request {
            ranks: self.ranks.clone(),
            digest: Fingerprint::of(&(name, &names, types)).0,
            summary: format!("{name} of {operands} at {}", Location::caller()),
        });
        if sent.is_empty() {
            // Another member may have some, and must hear of the difference.
            _ = Tensor::new(0).exchanged(Exchange::AllReduce(Reduction::Sum), &request);
        } else if self.size() == 1 {
            sent.iter_mut().for_each(|tensor| *tensor = tensor.exchanged(exchange, &request));
        } else {
            sent = bucket::exchange_all(sent, &names, exchange, &request);
        }
        sent
    }
}

/// `value`, from which the backward pass goes on to each of `inputs`, with zeros.
#[track_caller]
fn depending_on(value: Tensor, inputs: &[Tensor]) -> Tensor {
    let inputs = Vec::from_iter(inputs.iter().filter(|it| it.dtype().is_float() && value.dtype().is_float()));
    let types = Vec::from_iter(inputs.iter().map(|input| input.ty().clone()));
    value.with_rule(&inputs, move |_, _| {
        types.iter().map(|ty| Some(Tensor::constant(0.0, ty.clone()))).collect()
    })
}
