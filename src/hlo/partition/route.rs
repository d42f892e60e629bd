//! The moves that turn one tiling of an array into another.

use super::tiling::{Split, Tiling};

pub enum Move {
    /// Each device keeps a part of its tile.
    Slice,
    /// An all-to-all: the innermost cut of one axis becomes that of another.
    Swap { from: usize, to: usize },
    /// An all-gather along this axis.
    Gather(usize),
}

/// Each move, with the tiling that it leaves. Slicing comes first, so that less is sent.
pub fn route(from: &Tiling, to: &Tiling) -> Vec<(Move, Tiling)> {
    let mut moves: Vec<(Move, Tiling)> = Vec::new();
    loop {
        let now = moves.last().map_or(from, |(_, tiling)| tiling);
        if now == to {
            return moves;
        }
        moves.push(next_move(now, to));
    }
}

/// About how much each device receives, of an array of `bytes`.
pub fn bytes_received(from: &Tiling, to: &Tiling, bytes: usize) -> usize {
    let exchanges = route(from, to).into_iter().filter(|(it, _)| !matches!(it, Move::Slice));
    exchanges.map(|(_, tiling)| bytes / tiling.tiles()).sum()
}

fn next_move(now: &Tiling, to: &Tiling) -> (Move, Tiling) {
    let sliced = now.refined_by(to);
    if sliced != *now {
        return (Move::Slice, sliced);
    }
    let axes = 0..now.0.len();
    let mut wrong = axes.clone().filter(|&axis| !to.0[axis].starts_with(&now.0[axis]));
    let kept = |axis: usize| now.0[axis].common_prefix(&to.0[axis]);
    let swap = |from: usize| {
        let unwanted = now.0[from].after(&kept(from));
        let with_it = |axis: usize| Split::then(&now.0[axis], &unwanted);
        let taker = axes.clone().find(|&axis| axis != from && to.0[axis].starts_with(&with_it(axis)))?;
        Some((Move::Swap { from, to: taker }, now.with(from, kept(from)).with(taker, with_it(taker))))
    };
    wrong.clone().find_map(swap).unwrap_or_else(|| {
        let axis = wrong.next().expect("slicing is enough unless an axis is cut in the wrong way");
        (Move::Gather(axis), now.with(axis, kept(axis)))
    })
}
