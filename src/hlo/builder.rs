//! Appends instructions to a module, and gives each instruction and computation a unique id and name.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::proto::{self, Computation, Instruction, ProgramShape, Shape, int64s};
use crate::ir::Function;
use crate::ir::{Node, Origin};
use crate::target::Target;
use crate::types::{Axes, DType, Number, Type};

/// An instruction of the computation being built.
#[derive(Clone, Copy)]
pub struct Value(usize);

/// Sets an instruction's attributes.
pub trait Setter: FnOnce(&mut Instruction) {}
impl<F: FnOnce(&mut Instruction)> Setter for F {}

/// Gives a computation's result, from its parameters.
pub trait Body: FnOnce(&mut Builder, &[Value]) -> Value {}
impl<F: FnOnce(&mut Builder, &[Value]) -> Value> Body for F {}

pub struct Builder {
    pub target: Target,
    pub computations: Vec<Computation>,
    instructions: Vec<Instruction>,
    /// Those that the [guards](super::guard) have made in the computation being built.
    pub hidden_zeros: FxHashMap<DType, Value>,
    /// The computation of each function that has been lowered.
    pub callees: FxHashMap<Arc<Function>, i64>,
    /// What the next collective of the computation being built must wait for, if they take turns.
    pub turn: Option<Value>,
    /// What the instructions that come next say of where they are from.
    pub metadata: Option<Box<proto::Metadata>>,
    last_id: i64,
}

impl Builder {
    pub fn new(target: &Target) -> Builder {
        Builder {
            target: *target,
            computations: Vec::new(),
            instructions: Vec::new(),
            hidden_zeros: FxHashMap::default(),
            callees: FxHashMap::default(),
            turn: None,
            metadata: None,
            last_id: 0,
        }
    }

    /// The instructions that come next are for this node. One with no origin keeps that of its call.
    pub fn attribute_to(&mut self, node: &Node) {
        let Some(Origin { site, is_backward, .. }) = node.origin else { return };
        // Profilers show the name as a path of scopes, as they do JAX's.
        let file = site.file().rsplit(['/', '\\']).next().unwrap_or_default();
        let pass = if is_backward { "backward/" } else { "" };
        self.metadata = Some(Box::new(proto::Metadata {
            op_type: node.op.name().into(),
            op_name: format!("{pass}{file}:{}/{}", site.line(), node.op.name()),
            source_file: site.file().into(),
            source_line: site.line() as i32,
        }));
    }

    pub fn emit_shaped(&mut self, opcode: &str, shape: Shape, operands: &[Value], set: impl Setter) -> Value {
        self.last_id += 1;
        let mut instruction = Instruction {
            id: self.last_id,
            name: format!("{opcode}.{}", self.last_id),
            opcode: opcode.into(),
            shape,
            metadata: self.metadata.clone(),
            operand_ids: operands.iter().map(|operand| self.instructions[operand.0].id).collect(),
            ..Instruction::default()
        };
        set(&mut instruction);
        self.instructions.push(instruction);
        Value(self.instructions.len() - 1)
    }

    pub fn emit_with(&mut self, opcode: &str, ty: &Type, operands: &[Value], set: impl Setter) -> Value {
        self.emit_shaped(opcode, Shape::array(ty), operands, set)
    }

    pub fn emit(&mut self, opcode: &str, ty: &Type, operands: &[Value]) -> Value {
        self.emit_with(opcode, ty, operands, |_| {})
    }

    /// An instruction whose one attribute is a list of axes.
    pub fn emit_along(&mut self, opcode: &str, ty: &Type, operands: &[Value], axes: Axes) -> Value {
        self.emit_with(opcode, ty, operands, |instruction| instruction.dimensions = int64s(axes.iter()))
    }

    pub fn shape_of(&self, value: Value) -> Shape {
        self.instructions[value.0].shape.clone()
    }

    /// Repeats a scalar to fill `ty`.
    pub fn splat(&mut self, scalar: Value, ty: &Type) -> Value {
        if ty.rank() == 0 { scalar } else { self.emit("broadcast", ty, &[scalar]) }
    }

    /// The scalar that the value repeats, if it is a [splat](Builder::splat).
    pub fn splatted(&self, value: Value) -> Option<Value> {
        let Instruction { opcode, dimensions, operand_ids, .. } = &self.instructions[value.0];
        let scalar = *operand_ids.first().filter(|_| opcode == "broadcast" && dimensions.is_empty())?;
        self.instructions.binary_search_by_key(&scalar, |it| it.id).ok().map(Value)
    }

    pub fn array(&mut self, ty: &Type, bits: impl Iterator<Item = u64>) -> Value {
        self.emit_with("constant", ty, &[], |it| it.literal = Some(Box::new(proto::Literal::array(ty, bits))))
    }

    pub fn constant_bits(&mut self, bits: u64, ty: &Type) -> Value {
        let scalar = self.array(&Type::scalar(ty.dtype), [bits].into_iter());
        self.splat(scalar, ty)
    }

    pub fn constant(&mut self, number: Number, ty: &Type) -> Value {
        self.constant_bits(ty.dtype.encode(number), ty)
    }

    pub fn compare(&mut self, direction: &str, shape: &[usize], operands: [Value; 2]) -> Value {
        self.emit_with("compare", &Type::new(DType::Bool, shape), &operands, |instruction| {
            instruction.comparison_direction = direction.to_uppercase();
        })
    }

    /// `ty` is that of `x`.
    pub fn transpose(&mut self, x: Value, ty: &Type, order: Axes) -> Value {
        let ty = Type { dtype: ty.dtype, shape: order.sizes(&ty.shape) };
        if order.is_increasing() { x } else { self.emit_along("transpose", &ty, &[x], order) }
    }

    /// `ty` gives the slice's length.
    pub fn slice(&mut self, x: Value, axis: usize, start: usize, stride: usize, ty: &Type) -> Value {
        self.emit_with("slice", ty, &[x], |slice| {
            let whole = |&size: &usize| proto::SliceDimension { start: 0, limit: size as i64, stride: 1 };
            slice.slice_dimensions = ty.shape.iter().map(whole).collect();
            let limit = start + (ty.shape[axis] - 1) * stride + 1;
            slice.slice_dimensions[axis] =
                proto::SliceDimension { start: start as i64, limit: limit as i64, stride: stride as i64 };
        })
    }

    /// The start on every axis, which HLO asks for, from the one on `axis`.
    pub fn corner(&mut self, start: Value, index: &Type, axis: usize, rank: usize) -> Vec<Value> {
        let zero = self.constant(Number::Int(0), index);
        (0..rank).map(|it| if it == axis { start } else { zero }).collect()
    }

    /// `corner` has a start for each axis, and `ty` gives the slice's sizes.
    pub fn dynamic_slice(&mut self, x: Value, corner: &[Value], ty: &Type) -> Value {
        self.emit_with("dynamic-slice", ty, &[&[x], corner].concat(), |slice| {
            slice.dynamic_slice_sizes = int64s(ty.shape.iter().copied());
        })
    }

    /// `amounts` go before, after and between the elements.
    pub fn pad(&mut self, x_and_fill: [Value; 2], axis: usize, amounts: [usize; 3], ty: &Type) -> Value {
        self.emit_with("pad", ty, &x_and_fill, |pad| {
            let mut dimensions = vec![proto::PaddingDimension::default(); ty.rank()];
            let [low, high, interior] = amounts.map(|amount| amount as i64);
            dimensions[axis] = proto::PaddingDimension { low, high, interior };
            pad.padding_config = Some(proto::Padding { dimensions });
        })
    }

    /// Calls a handler through XLA's typed FFI, with every array row-major.
    pub fn custom_call(&mut self, target: &str, operands: &[Value], shape: Shape) -> Value {
        const TYPED_FFI: i32 = 4;
        let layouts = operands.iter().map(|&operand| self.shape_of(operand)).collect();
        self.emit_shaped("custom-call", shape, operands, |call| {
            (call.custom_call_target, call.custom_call_api_version) = (target.into(), TYPED_FFI);
            (call.constrain_layout, call.operand_shapes_with_layout) = (true, layouts);
        })
    }

    /// What `body` makes of the operands, which have these types. It is one kernel if the target takes fusions.
    /// `config` is what the backend is told about it, as JSON, or is empty.
    pub fn fusion(
        &mut self,
        name: &str,
        config: &str,
        operands: &[Value],
        types: &[Type],
        body: impl Body,
    ) -> Value {
        if !self.target.takes_fusions {
            return body(self, operands);
        }
        let mut shape = Shape::default();
        let computation = self.computation(name, types, |b, parameters| {
            let root = body(b, parameters);
            shape = b.shape_of(root);
            root
        });
        // XLA would give the parameters and the root their neighbours' layouts, and leave the ops between them row-major.
        let operands = Vec::from_iter(operands.iter().map(|&operand| self.row_major(operand)));
        let fusion = self.emit_shaped("fusion", shape, &operands, |fusion| {
            // XLA clears the layouts inside any other kind, and then aborts on a reduction that has none.
            fusion.fusion_kind = "kCustom".into();
            fusion.called_computation_ids.push(computation);
            fusion.backend_config = config.into();
        });
        self.row_major(fusion)
    }

    /// `x`, which XLA copies if it would lie in memory in another order.
    fn row_major(&mut self, x: Value) -> Value {
        let shape = self.shape_of(x).row_major();
        if shape.dimensions.len() < 2 {
            return x;
        }
        self.emit_shaped("custom-call", shape.clone(), &[x], |call| {
            call.custom_call_target = "LayoutConstraint".into();
            call.constrain_layout = true;
            call.operand_shapes_with_layout = vec![shape];
        })
    }

    pub fn tuple(&mut self, elements: &[Value]) -> Value {
        let shapes = elements.iter().map(|&element| self.shape_of(element)).collect();
        self.emit_shaped("tuple", Shape::tuple(shapes), elements, |_| {})
    }

    pub fn element(&mut self, tuple: Value, index: usize) -> Value {
        let shape = self.instructions[tuple.0].shape.tuple_shapes[index].clone();
        self.emit_shaped("get-tuple-element", shape, &[tuple], |get| get.tuple_index = index as i64)
    }

    pub fn elements(&mut self, tuple: Value) -> Vec<Value> {
        (0..self.instructions[tuple.0].shape.tuple_shapes.len())
            .map(|index| self.element(tuple, index))
            .collect()
    }

    /// Builds a computation whose result is what `body` returns, and gives its id.
    pub fn computation(&mut self, name: &str, parameters: &[Type], body: impl Body) -> i64 {
        self.computation_of_shapes(name, &parameters.iter().map(Shape::array).collect::<Vec<_>>(), body)
    }

    pub fn computation_of_shapes(&mut self, name: &str, parameters: &[Shape], body: impl Body) -> i64 {
        let caller = std::mem::take(&mut self.instructions);
        let zeros = std::mem::take(&mut self.hidden_zeros);
        let turn = self.turn.take();
        let metadata = self.metadata.clone();
        let parameter = |(number, shape): (i64, &Shape)| {
            self.emit_shaped("parameter", shape.clone(), &[], |it| it.parameter_number = number)
        };
        let values: Vec<Value> = (0..).zip(parameters).map(parameter).collect();
        let root = body(self, &values);
        let instructions = std::mem::replace(&mut self.instructions, caller);
        self.hidden_zeros = zeros;
        self.turn = turn;
        self.metadata = metadata;
        let program_shape = ProgramShape {
            parameters: parameters.to_vec(),
            parameter_names: values.iter().map(|value| instructions[value.0].name.clone()).collect(),
            result: instructions[root.0].shape.clone(),
        };
        self.last_id += 1;
        self.computations.push(Computation {
            id: self.last_id,
            name: format!("{name}.{}", self.last_id),
            root_id: instructions[root.0].id,
            program_shape: Some(program_shape),
            instructions,
        });
        self.last_id
    }
}
