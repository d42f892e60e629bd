//! The fields of XLA's `HloModuleProto` that markstep writes or reads. Field numbers are those of OpenXLA's
//! `xla/service/hlo.proto` and `xla/xla_data.proto`.

use std::collections::BTreeMap;

use crate::target::MatmulPrecision;
use crate::types::{DType, Type};

/// Declares protocol buffer messages. A field is its number, its name, its type and how `prost` encodes that.
macro_rules! messages {
    ($($(#[$doc:meta])* $name:ident {
        $($(#[$field_doc:meta])* $tag:literal $field:ident: $ty:ty as ($($encoding:tt)*)),* $(,)?
    })*) => {$(
        $(#[$doc])*
        #[derive(Clone, PartialEq, prost::Message)]
        pub struct $name { $($(#[$field_doc])* #[prost($($encoding)*, tag = $tag)] pub $field: $ty),* }
    )*};
}
pub(crate) use messages;

messages! {
    Module {
        1 name: String as (string),
        2 entry_computation_name: String as (string),
        3 computations: Vec<Computation> as (message, repeated),
        4 host_program_shape: Option<ProgramShape> as (message, optional),
        6 entry_computation_id: i64 as (int64),
        8 input_output_alias: Option<Aliases> as (message, optional),
    }
    Computation {
        1 name: String as (string),
        2 instructions: Vec<Instruction> as (message, repeated),
        4 program_shape: Option<ProgramShape> as (message, optional),
        5 id: i64 as (int64),
        6 root_id: i64 as (int64),
    }
    Instruction {
        1 name: String as (string),
        2 opcode: String as (string),
        3 shape: Shape as (message, required),
        7 metadata: Option<Box<Metadata>> as (message, optional, boxed),
        8 literal: Option<Box<Literal>> as (message, optional, boxed),
        9 parameter_number: i64 as (int64),
        11 fusion_kind: String as (string),
        13 tuple_index: i64 as (int64),
        14 dimensions: Vec<i64> as (int64, repeated),
        15 window: Option<Window> as (message, optional),
        16 convolution_dimension_numbers: Option<Box<ConvolutionDimensions>> as (message, optional, boxed),
        17 slice_dimensions: Vec<SliceDimension> as (message, repeated),
        20 dynamic_slice_sizes: Vec<i64> as (int64, repeated),
        21 padding_config: Option<Padding> as (message, optional),
        28 custom_call_target: String as (string),
        30 dot_dimension_numbers: Option<Box<DotDimensions>> as (message, optional, boxed),
        31 fft_type: i32 as (int32),
        32 fft_length: Vec<i64> as (int64, repeated),
        33 gather_dimension_numbers: Option<Box<IndexDimensions>> as (message, optional, boxed),
        34 gather_slice_sizes: Vec<i64> as (int64, repeated),
        35 id: i64 as (int64),
        36 operand_ids: Vec<i64> as (int64, repeated),
        38 called_computation_ids: Vec<i64> as (int64, repeated),
        43 backend_config: Vec<u8> as (bytes),
        48 scatter_dimension_numbers: Option<Box<IndexDimensions>> as (message, optional, boxed),
        49 replica_groups: Vec<ReplicaGroup> as (message, repeated),
        50 feature_group_count: i64 as (int64),
        51 precision_config: Option<Precision> as (message, optional),
        56 constrain_layout: bool as (bool),
        57 operand_shapes_with_layout: Vec<Shape> as (message, repeated),
        58 batch_group_count: i64 as (int64),
        59 triangular_solve_options: Option<TriangularSolveOptions> as (message, optional),
        60 is_stable: bool as (bool),
        62 cholesky_options: Option<CholeskyOptions> as (message, optional),
        63 comparison_direction: String as (string),
        68 frontend_attributes: Option<Attributes> as (message, optional),
        77 custom_call_api_version: i32 as (int32),
        81 k: i64 as (int64),
        85 largest: bool as (bool),
    }
    Metadata {
        1 op_type: String as (string),
        2 op_name: String as (string),
        3 source_file: String as (string),
        4 source_line: i32 as (int32),
    }
    ReplicaGroup { 1 replica_ids: Vec<i64> as (int64, repeated) }
    Attributes { 1 map: BTreeMap<String, String> as (btree_map = "string, string") }
    Shape {
        2 element_type: i32 as (int32),
        3 dimensions: Vec<i64> as (int64, repeated),
        4 tuple_shapes: Vec<Shape> as (message, repeated),
        5 layout: Option<Layout> as (message, optional),
        6 is_dynamic_dimension: Vec<bool> as (bool, repeated),
    }
    Layout {
        1 minor_to_major: Vec<i64> as (int64, repeated),
        16 tail_padding_alignment_in_elements: i64 as (int64),
    }
    ProgramShape {
        1 parameters: Vec<Shape> as (message, repeated),
        2 result: Shape as (message, required),
        3 parameter_names: Vec<String> as (string, repeated),
    }
    /// Floats are declared by their bits, which is the same on the wire and keeps every NaN as it is.
    Literal {
        1 shape: Shape as (message, required),
        2 preds: Vec<bool> as (bool, repeated),
        3 u8s: Vec<u8> as (bytes),
        4 s32s: Vec<i32> as (int32, repeated),
        5 s64s: Vec<i64> as (int64, repeated),
        6 u32s: Vec<u32> as (uint32, repeated),
        7 u64s: Vec<u64> as (uint64, repeated),
        8 f32s: Vec<u32> as (fixed32, repeated),
        9 f64s: Vec<u64> as (fixed64, repeated),
        11 f16s: Vec<u8> as (bytes),
        13 bf16s: Vec<u8> as (bytes),
        15 s8s: Vec<u8> as (bytes),
        17 s16s: Vec<u8> as (bytes),
    }
    Window { 1 dimensions: Vec<WindowDimension> as (message, repeated) }
    WindowDimension {
        1 size: i64 as (int64),
        2 stride: i64 as (int64),
        3 padding_low: i64 as (int64),
        4 padding_high: i64 as (int64),
        5 window_dilation: i64 as (int64),
        6 base_dilation: i64 as (int64),
    }
    ConvolutionDimensions {
        3 kernel_input_feature: i64 as (int64),
        4 kernel_output_feature: i64 as (int64),
        6 kernel_spatial: Vec<i64> as (int64, repeated),
        7 input_batch: i64 as (int64),
        8 input_feature: i64 as (int64),
        9 output_batch: i64 as (int64),
        10 output_feature: i64 as (int64),
        11 input_spatial: Vec<i64> as (int64, repeated),
        12 output_spatial: Vec<i64> as (int64, repeated),
    }
    SliceDimension {
        1 start: i64 as (int64),
        2 limit: i64 as (int64),
        3 stride: i64 as (int64),
    }
    Padding { 1 dimensions: Vec<PaddingDimension> as (message, repeated) }
    PaddingDimension {
        1 low: i64 as (int64),
        2 high: i64 as (int64),
        3 interior: i64 as (int64),
    }
    DotDimensions {
        1 lhs_contracting: Vec<i64> as (int64, repeated),
        2 rhs_contracting: Vec<i64> as (int64, repeated),
        3 lhs_batch: Vec<i64> as (int64, repeated),
        4 rhs_batch: Vec<i64> as (int64, repeated),
    }
    /// `GatherDimensionNumbers` and `ScatterDimensionNumbers`, which agree field for field.
    IndexDimensions {
        1 window: Vec<i64> as (int64, repeated),
        2 collapsed: Vec<i64> as (int64, repeated),
        3 index_map: Vec<i64> as (int64, repeated),
        4 index_vector_dim: i64 as (int64),
        5 operand_batching: Vec<i64> as (int64, repeated),
        6 indices_batching: Vec<i64> as (int64, repeated),
    }
    TriangularSolveOptions { 1 left_side: bool as (bool), 2 lower: bool as (bool), 4 transpose_a: i32 as (int32) }
    CholeskyOptions { 1 lower: bool as (bool) }
    Precision { 1 operand_precision: Vec<i32> as (int32, repeated), 2 algorithm: i32 as (int32) }
    Aliases { 1 entries: Vec<Alias> as (message, repeated) }
    Alias {
        1 output_shape_index: Vec<i64> as (int64, repeated),
        2 parameter_number: i64 as (int64),
        4 kind: i32 as (int32),
    }
}

impl Shape {
    /// A row-major array.
    pub fn array(ty: &Type) -> Shape {
        let minor_to_major = int64s((0..ty.rank()).rev());
        Shape {
            element_type: primitive_type(ty.dtype),
            dimensions: int64s(ty.shape.iter().copied()),
            tuple_shapes: Vec::new(),
            layout: Some(Layout { minor_to_major, tail_padding_alignment_in_elements: 1 }),
            is_dynamic_dimension: vec![false; ty.rank()],
        }
    }

    /// This array's shape, whatever layout it had.
    pub fn row_major(mut self) -> Shape {
        self.layout.get_or_insert_default().minor_to_major = int64s((0..self.dimensions.len()).rev());
        self
    }

    /// An array of unsigned integers as wide as `ty`'s elements. One of the widths is no dtype of ours.
    pub fn unsigned(ty: &Type) -> Shape {
        let element_type = primitive_type(DType::U8) + ty.dtype.size().ilog2() as i32;
        Shape { element_type, ..Shape::array(ty) }
    }

    pub fn tuple(tuple_shapes: Vec<Shape>) -> Shape {
        const TUPLE: i32 = 13;
        Shape { element_type: TUPLE, tuple_shapes, ..Shape::default() }
    }
}

pub fn primitive_type(dtype: DType) -> i32 {
    match dtype {
        DType::Bool => 1,
        DType::I8 => 2,
        DType::I16 => 3,
        DType::I32 => 4,
        DType::I64 => 5,
        DType::U8 => 6,
        DType::U32 => 8,
        DType::U64 => 9,
        DType::F16 => 10,
        DType::F32 => 11,
        DType::F64 => 12,
        DType::BF16 => 16,
    }
}

pub fn int64s(values: impl IntoIterator<Item = usize>) -> Vec<i64> {
    values.into_iter().map(|value| value as i64).collect()
}

impl Literal {
    pub fn array(ty: &Type, elements: impl Iterator<Item = u64>) -> Literal {
        let mut literal = Literal { shape: Shape::array(ty), ..Literal::default() };
        for bits in elements {
            let bytes = &bits.to_le_bytes()[..ty.dtype.size()];
            match ty.dtype {
                DType::Bool => literal.preds.push(bits != 0),
                DType::U8 => literal.u8s.extend(bytes),
                DType::I8 => literal.s8s.extend(bytes),
                DType::I16 => literal.s16s.extend(bytes),
                DType::I32 => literal.s32s.push(bits as i32),
                DType::U32 => literal.u32s.push(bits as u32),
                DType::I64 => literal.s64s.push(bits as i64),
                DType::U64 => literal.u64s.push(bits),
                DType::F16 => literal.f16s.extend(bytes),
                DType::BF16 => literal.bf16s.extend(bytes),
                DType::F32 => literal.f32s.push(bits as u32),
                DType::F64 => literal.f64s.push(bits),
            }
        }
        literal
    }

    /// Those of its first element. It has one, of at most 64 bits.
    pub fn first_bits(&self) -> u64 {
        let narrow =
            [&self.u8s, &self.s8s, &self.s16s, &self.f16s, &self.bf16s].into_iter().find(|it| !it.is_empty());
        let is_byte = !(self.u8s.is_empty() && self.s8s.is_empty());
        let narrow = narrow.map(|bytes| {
            if is_byte { bytes[0].into() } else { u16::from_le_bytes([bytes[0], bytes[1]]).into() }
        });
        let words = self
            .s32s
            .iter()
            .map(|&it| it as u32)
            .chain(self.u32s.iter().chain(&self.f32s).copied())
            .map(u64::from);
        let wide = self.s64s.iter().map(|&it| it as u64).chain(self.u64s.iter().chain(&self.f64s).copied());
        let flags = self.preds.iter().map(|&it| it.into());
        narrow.into_iter().chain(words).chain(wide).chain(flags).next().expect("it has an element")
    }
}

impl Precision {
    pub fn of(precision: MatmulPrecision) -> Precision {
        let [default, high, highest] = [0, 1, 2];
        let level = match precision {
            MatmulPrecision::F32 => highest,
            MatmulPrecision::Tf32 => high,
            MatmulPrecision::Bf16 | MatmulPrecision::Int8 => default,
        };
        Precision { operand_precision: vec![level; 2], ..Precision::default() }
    }
}

impl Alias {
    /// The output reuses the parameter's memory if the caller gives it up, and is a copy otherwise.
    pub const MAY_ALIAS: i32 = 1;
}
