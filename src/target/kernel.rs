//! The kernels that a target may register: their names, and the description that each of the CPU's is given as `i64` words.
//!
//! A kernel for primitives takes `f32`s unless they have an [`Encoding`], and addresses them by an offset and strides, counted in
//! elements. So it reads through transposes, slices and reversals, and writes its result in any order, without a copy.

pub mod arguments;
mod arrays;
pub mod attention;
pub mod call;
pub mod cudnn;
pub mod custom;
pub mod few_queries;
pub mod half_products;
pub mod host;
pub mod pivot;
mod problem;

use bytemuck::{Pod, Zeroable};

use crate::types::{DType, Quantization};

/// XLA fuses work on fewer elements than this with whatever computes them, which is quicker than calling a kernel.
pub const MIN_ELEMENTS: usize = 128;

/// What the name of each of markstep's own custom calls starts with.
pub const PREFIX: &str = "markstep_";

pub const PRODUCT: &str = "markstep_product";
pub const LINEAR: &str = "markstep_linear";
pub const LOOKUP: &str = "markstep_lookup";
pub const CONVOLUTION: &str = "markstep_convolution";
pub const FOLD: &str = "markstep_fold";
pub const SPARSE: &str = "markstep_sparse";
/// Stands in for a call of a [`custom`] kernel.
pub const CUSTOM: &str = "markstep_custom";
/// Stands in for the function of this name: any value near the mean of each row, which of equal elements is that element.
pub const PIVOT: &str = "markstep_pivot";
/// Stand in for the functions of these names, which [`attention`] describes.
pub const ATTENTION: &str = "markstep_attention";
pub const ATTENTION_GRADIENTS: &str = "markstep_attention_gradients";
/// Stands in for the last result of that, if its mask is of floats.
pub const ATTENTION_MASK_GRADIENT: &str = "markstep_attention_mask_gradient";
/// Stand in for the [`Routine`](super::Routine)s of these names, in `f64` too.
pub const CHOLESKY: &str = "markstep_cholesky";
pub const SOLVE_LOWER: &str = "markstep_solve_lower";
pub const SOLVE_UPPER: &str = "markstep_solve_upper";
pub const LU: &str = "markstep_lu";
pub const JACOBI: &str = "markstep_jacobi";

/// The vector instructions that a kernel may use, if the processor has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unit {
    /// What every processor of the architecture has: SSE2, or NEON.
    Portable,
    Avx2,
    Avx512,
}

impl Unit {
    pub const ALL: [Unit; 3] = [Unit::Portable, Unit::Avx2, Unit::Avx512];
}

/// How an array stores the elements that a kernel reads as `f32`s.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    F32,
    F16,
    Bf16,
    Blocks(Quantization),
}

impl Encoding {
    pub fn all() -> impl Iterator<Item = Encoding> {
        [Encoding::F32, Encoding::F16, Encoding::Bf16]
            .into_iter()
            .chain(Quantization::ALL.map(Encoding::Blocks))
    }

    pub fn of(dtype: DType) -> Option<Encoding> {
        match dtype {
            DType::F32 => Some(Encoding::F32),
            DType::F16 => Some(Encoding::F16),
            DType::BF16 => Some(Encoding::Bf16),
            _ => None,
        }
    }

    /// Its position in [`all`](Encoding::all).
    pub fn number(self) -> usize {
        Encoding::all().take_while(|&other| other != self).count()
    }

    /// The fewest elements that can be read alone, and their bytes.
    #[inline(always)]
    pub const fn block(self) -> (usize, usize) {
        match self {
            Encoding::F32 => (1, 4),
            Encoding::F16 | Encoding::Bf16 => (1, 2),
            Encoding::Blocks(format) => (format.block_len(), format.block_bytes()),
        }
    }
}

/// The numbers of a [`Unit`] and an [`Encoding`]. Alone, it describes the rows of a table that `i64` indices choose.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Decoding {
    pub unit: usize,
    pub encoding: usize,
}

/// A product whose right operand is encoded weights.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Linear {
    pub decoding: Decoding,
    pub product: Product,
    /// 1 if the left operand may be rounded: to `bf16` for weights in that, and to 8 bits for weights in blocks.
    pub may_round: usize,
}

/// One loop of a product.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Axis {
    pub size: usize,
    /// In the left operand, the right operand and the result. The last is 0 if the axis is summed.
    pub strides: [isize; 3],
}

/// A matrix product, inside the loops of any further [`Axis`]es that follow it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Product {
    pub offsets: [isize; 2],
    pub rows: Axis,
    pub columns: Axis,
    pub depth: Axis,
}

impl Product {
    /// Whether it would wait on memory for its right operand, if that were a layer's `f32` weights. `gemm` does not prefetch them.
    pub fn waits_for_weights(&self) -> bool {
        /// So many fit in a core's second cache. A model that multiplies single rows has many layers, and so leaves less for each.
        const MAX_CACHED_WEIGHTS: usize = 1 << 18;
        /// With fewer rows or a shorter depth, `gemm` makes better use of its lanes.
        const MIN_PANEL_USES: usize = 64;
        let Product { rows, columns, depth, .. } = self;
        let cached = if rows.size == 1 { MAX_CACHED_WEIGHTS / 4 } else { MAX_CACHED_WEIGHTS };
        let is_layer = depth.strides[1] == 1 && rows.size <= columns.size;
        is_layer
            && columns.size * depth.size > cached
            && (rows.size == 1 || rows.size.min(depth.size) >= MIN_PANEL_USES)
    }

    /// Its multiplications, up to the number past which a larger product is no quicker for each.
    pub fn useful_volume(&self) -> usize {
        self.rows.size.saturating_mul(self.columns.size * self.depth.size).min(1 << 16)
    }

    /// The same product, with the operands the other way round.
    pub fn swapped(self) -> Product {
        let swap = |Axis { size, strides: [a, b, c] }| Axis { size, strides: [b, a, c] };
        let Product { offsets: [a, b], rows, columns, depth } = self;
        Product { offsets: [b, a], rows: swap(columns), columns: swap(rows), depth: swap(depth) }
    }

    /// Whether the right operand is runs of whole blocks, along the depth or along the columns.
    pub fn reads_whole_blocks(&self, encoding: Encoding) -> bool {
        let (along, across) =
            if self.depth.strides[1] == 1 { (self.depth, self.columns) } else { (self.columns, self.depth) };
        let spans = [self.offsets[1], along.size as isize, across.strides[1]];
        along.strides[1] == 1 && spans.iter().all(|span| span % encoding.block().0 as isize == 0)
    }
}

/// An array with the axes of a 3-D convolution's image, kernel or result. Missing spatial axes have size 1.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Grid {
    pub offset: isize,
    pub sizes: [usize; 5],
    pub strides: [isize; 5],
}

/// An ungrouped [`Op::Conv`](crate::ir::Op::Conv).
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Convolution {
    pub image: Grid,
    pub kernel: Grid,
    pub result: Grid,
    pub stride: [isize; 3],
    pub low: [isize; 3],
    pub input_dilation: [isize; 3],
    pub kernel_dilation: [isize; 3],
    /// The number of the widest [`Unit`] that it may use.
    pub unit: usize,
}

/// Removes the middle axis of a dense `[outer, len, inner]`. With two operands it sums their products.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Fold {
    pub outer: usize,
    pub len: usize,
    pub inner: usize,
    /// 1 for the maximum, 0 for the sum.
    pub is_max: usize,
}

/// Takes `start, places, table, sources, scales, is_kept, fills`. To row `places[i]` of `start` it adds
/// `table[sources[i]] * scales[i]` where `is_kept[i]`, and otherwise `fills[i]`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Sparse {
    /// The elements of a row.
    pub width: usize,
    /// 1 if the sums are kept in `f64`.
    pub is_wide: usize,
}
