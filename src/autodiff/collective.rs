//! The derivatives of collectives. What is differentiated is the sum of every member's loss.

use std::sync::Arc;

use crate::distributed::Request;
use crate::ir::{Exchange, Fingerprint, Reduction};
use crate::tensor::{Tensor, lit};
use crate::trace::context;

/// For a pass over the collective that made `y`. Its number keeps a rank from pairing this with that of a similar one.
fn request(pass: &str, y: &Tensor) -> Arc<Request> {
    let forward = y.kind().request.as_ref().expect("a collective has its request");
    let number = y.kind().number.expect("a collective has its number");
    Arc::new(Request {
        ranks: forward.ranks.clone(),
        digest: Fingerprint::of(&(pass, forward.digest, number)).0,
        summary: format!("the {pass} of collective {number}, {}", forward.summary),
    })
}

pub fn tangent(exchange: Exchange, x: &Tensor, y: &Tensor, t: &Tensor) -> Tensor {
    let request = request("tangent", y);
    let Exchange::AllReduce(Reduction::Max | Reduction::Min) = exchange else {
        return t.exchanged(exchange, &request);
    };
    let (is_chosen, sum) = (x.eq(y), Exchange::AllReduce(Reduction::Sum));
    is_chosen.if_else(t, lit(0)).exchanged(sum, &request) / is_chosen.cast(t.dtype()).exchanged(sum, &request)
}

pub fn gradient(exchange: Exchange, x: &Tensor, y: &Tensor, g: &Tensor) -> Tensor {
    let request = request("backward pass", y);
    let exchanged = |part: &Tensor, exchange| part.widened().exchanged(exchange, &request).cast(part.dtype());
    let total = |part: &Tensor| exchanged(part, Exchange::AllReduce(Reduction::Sum));
    match exchange {
        Exchange::AllReduce(Reduction::Sum) => total(g),
        Exchange::AllReduce(Reduction::Max | Reduction::Min) => {
            let is_chosen = x.eq(y).cast(g.dtype());
            total(g) / total(&is_chosen) * is_chosen
        }
        Exchange::Broadcast { root } => {
            Tensor::new(request.ranks[root] == context::rank()).if_else(total(g), lit(0))
        }
        Exchange::AllGather => exchanged(g, Exchange::ReduceScatter),
        Exchange::ReduceScatter => exchanged(g, Exchange::AllGather),
        Exchange::AllToAll => g.exchanged(exchange, &request),
    }
}
