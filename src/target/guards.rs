//! The faults of a target's compiler, which lowering must write its way around.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Guards {
    /// Where to guard against the passes that every backend of XLA shares.
    pub scope: Scope,
    /// The emitter contracts a product and an addition in one of the product's copies, but not in another.
    pub contracts_products: bool,
    /// The emitter's `exp` loses a NaN that is known while compiling.
    pub loses_nan_in_exp: bool,
    /// A barrier is gone before ops are fused, so only a call keeps them apart.
    pub drops_barriers_early: bool,
    /// A dot adds all of its terms to one running total.
    pub sums_dots_in_a_row: bool,
    /// A quotient in `f32` may be off by two units in the last place, and one in `f64` is exact.
    pub approximates_division: bool,
    /// The kernel of `topk` compares floats, so a NaN is lost or blocks the others.
    pub loses_nan_in_topk: bool,
    /// A product's bias is read as the wrong type, if a cast and a sum follow.
    pub misreads_cast_biases: bool,
    /// The program is compiled with XLA's default options. A maximum may then skip a NaN, and a half-precision value may go unrounded.
    pub lacks_options: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// At every op of a kind that can go wrong. In a CPU's loops that costs next to nothing.
    EveryOp,
    /// Only where the graph has the pattern that goes wrong. On an accelerator a guard can split a fused kernel.
    KnownPatterns,
}
