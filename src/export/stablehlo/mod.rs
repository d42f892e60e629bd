//! Translates HLO into StableHLO, so that an export has every guard that the lowering has.
//!
//! It is given the lowering at each of an export's samples. They have the same instructions, and a size or a constant in which they differ
//! becomes code that computes it from the variables. A tuple becomes its arrays, and a computation a region.

mod ops;
mod samples;
mod writer;

use std::fmt::Write;

use prost::Message;
use rustc_hash::FxHashMap;

use self::samples::{Outcome, Sampled};
use self::writer::{TensorType, Value, Writer, declared, fixed, list};
use super::formula::{Formula, Samples};
use super::program::{POSITION, Program};
use crate::hlo::proto::{Instruction, Module};
use crate::ir::mlir_string;
use crate::types::{DType, Literal};

/// A parameter or a result of `main`.
pub struct Port {
    pub name: String,
    pub ty: TensorType,
}

pub struct Translation {
    pub text: String,
    /// In the order of their names.
    pub parameters: Vec<Port>,
    pub results: Vec<Port>,
    /// The results for the caches, in the order of their names.
    pub state: Vec<Port>,
}

/// `lowerings` are of the program's graph, one for each sample.
pub fn translate(
    program: &Program,
    lowerings: &[Vec<u8>],
    samples: &Samples,
    constants: &[Literal],
) -> Outcome<Translation> {
    let modules =
        Vec::from_iter(lowerings.iter().map(|hlo| Module::decode(&hlo[..]).expect("markstep lowered it")));
    require_same_instructions(&modules)?;
    let mut translator = Translator { modules: &modules, samples, writer: Writer::default() };
    let entry = modules[0].entry_computation_id;
    let names = program.parameter_names();
    let mut parameters = Vec::new();
    for (name, mut types) in names.iter().zip(translator.parameter_types(entry)?) {
        parameters.push((name.clone(), translator.writer.new_value(types.remove(0))));
    }
    let writer = &mut translator.writer;
    let mut arguments = Vec::from_iter(parameters.iter().map(|(_, value)| vec![value.clone()]));
    arguments.extend(constants.iter().map(|constant| vec![writer.literal(constant)]));
    read_axes(writer, program, &parameters[program.weights.len()..]);
    if !program.caches.is_empty() {
        let position = writer.new_value(TensorType::fixed(DType::I32, &[]));
        let variable =
            writer.in_prelude(POSITION.into(), |writer| writer.convert(position.clone(), DType::I64));
        writer.variables.push(variable);
        parameters.push((POSITION.into(), position));
    }

    let mut results = translator.computation(entry, &arguments)?;
    let state_names =
        (!program.caches.is_empty()).then(|| POSITION.into()).into_iter().chain(program.cache_names());
    let state_names = Vec::from_iter(state_names);
    let mut state =
        Vec::from_iter(state_names.iter().cloned().zip(results.split_off(results.len() - state_names.len())));
    let results = Vec::from_iter(results.into_iter().map(|result| (String::new(), result)));
    parameters.sort_by(|a, b| a.0.cmp(&b.0));
    state.sort_by(|a, b| a.0.cmp(&b.0));

    let mut writer = translator.writer;
    let returned = Vec::from_iter(results.iter().chain(&state).map(|(_, value)| value.clone()));
    writer.ops("func.return", &returned, &[], "", &[]);
    let located = |(name, value): &(String, Value)| {
        format!("\n    {}: {} loc({})", value.name, value.ty, mlir_string(name))
    };
    let text = format!(
        "module @markstep {{\nfunc.func public @main({}\n) -> ({}) {{\n{}{}}}\n{}}}\n",
        Vec::from_iter(parameters.iter().map(located)).join(","),
        list(returned.iter().map(|value| &value.ty)),
        writer.prelude,
        writer.block,
        writer.functions,
    );
    let ports = |values: Vec<(String, Value)>| {
        values.into_iter().map(|(name, value)| Port { name, ty: value.ty }).collect()
    };
    Ok(Translation { text, parameters: ports(parameters), results: ports(results), state: ports(state) })
}

fn require_same_instructions(modules: &[Module]) -> Outcome<()> {
    fn outline(module: &Module) -> impl Iterator<Item = (&str, i32, &[i64], &[i64])> {
        let instructions = module.computations.iter().flat_map(|computation| &computation.instructions);
        instructions
            .map(|it| (it.opcode.as_str(), it.shape.element_type, &it.operand_ids[..], &it.dimensions[..]))
    }
    for other in &modules[1..] {
        if let Some((first, _)) =
            outline(&modules[0]).zip(outline(other)).find(|(first, other)| first != other)
        {
            return Err(format!("it needs other instructions at some sizes, near a `{}`", first.0));
        }
    }
    Ok(())
}

/// Each axis is read from the first of the `inputs` that has it.
fn read_axes(writer: &mut Writer, program: &Program, inputs: &[(String, Value)]) {
    for (number, axis) in (0..).zip(&program.axes) {
        let place = |(input, (_, value)): (&super::program::Input, &(String, Value))| {
            Some((value.clone(), input.axes.iter().position(|&own| own == number)?))
        };
        let (input, dimension) =
            program.inputs.iter().zip(inputs).find_map(place).expect("some input has it");
        let size = writer.in_prelude(axis.name.clone(), |writer| {
            let ty = TensorType::fixed(DType::I32, &[]);
            let size =
                writer.op("get_dimension_size", &[input], &format!("dimension = {dimension} : i64"), &ty);
            writer.convert(size, DType::I64)
        });
        writer.variables.push(size);
    }
}

struct Translator<'a> {
    modules: &'a [Module],
    samples: &'a Samples,
    writer: Writer,
}

impl<'a> Translator<'a> {
    /// Those of the computation with this id, and the id of its root.
    fn instructions(&self, id: i64) -> (Vec<Sampled<'a>>, i64) {
        let computations = &self.modules[0].computations;
        let number =
            computations.binary_search_by_key(&id, |computation| computation.id).expect("it is called");
        let sampled = |position: usize| Sampled {
            each: self
                .modules
                .iter()
                .map(|module| &module.computations[number].instructions[position])
                .collect(),
            samples: self.samples,
        };
        ((0..computations[number].instructions.len()).map(sampled).collect(), computations[number].root_id)
    }

    fn parameter_types(&self, id: i64) -> Outcome<Vec<Vec<TensorType>>> {
        let (instructions, _) = self.instructions(id);
        instructions.iter().filter(|it| it.first().opcode == "parameter").map(Sampled::types).collect()
    }

    /// Adds its ops to the block, and gives its results. Each argument is the arrays of a tuple, or one array.
    fn computation(&mut self, id: i64, arguments: &[Vec<Value>]) -> Outcome<Vec<Value>> {
        let (instructions, root) = self.instructions(id);
        let mut values = FxHashMap::<i64, Vec<Value>>::default();
        for instruction in &instructions {
            let Instruction { id, opcode, operand_ids, parameter_number, tuple_index, .. } =
                instruction.first();
            let operand = |side: usize| &values[&operand_ids[side]];
            let results = match opcode.as_str() {
                "parameter" => arguments[*parameter_number as usize].clone(),
                "get-tuple-element" => vec![operand(0)[*tuple_index as usize].clone()],
                _ => self
                    .instruction(instruction, (0..operand_ids.len()).flat_map(operand).cloned().collect())?,
            };
            values.insert(*id, results);
        }
        Ok(values.remove(&root).expect("the root is one of them"))
    }

    /// `x` are the arrays of all of its operands.
    fn instruction(&mut self, it: &Sampled, x: Vec<Value>) -> Outcome<Vec<Value>> {
        let Instruction { opcode, called_computation_ids: callees, dimensions, .. } = it.first();
        if opcode == "tuple" {
            return Ok(x);
        }
        let types = it.types()?;
        let mut operands = &x[..];
        let (op, regions, attributes) = match opcode.as_str() {
            "opt-barrier" => ("optimization_barrier", Vec::new(), String::new()),
            "while" => ("while", vec![self.region(callees[1])?, self.region(callees[0])?], String::new()),
            "conditional" => {
                // A branch takes no arguments, and reads the values round it.
                let arguments = [x[1..][..x.len() / 2].to_vec()];
                operands = &x[..1];
                let branches = callees.iter().map(|&branch| self.block(branch, &arguments, "return"));
                (
                    "if",
                    branches.map(|branch| Ok(format!("{{\n{}  }}", branch?.0))).collect::<Outcome<_>>()?,
                    String::new(),
                )
            }
            // Only a guard makes one.
            "call" => {
                let callee = self.function(callees[0])?;
                (
                    "func.call",
                    Vec::new(),
                    format!("callee = {callee}, mhlo.frontend_attributes = {{inlineable = \"false\"}}"),
                )
            }
            "reduce" => (
                "reduce",
                vec![self.region(callees[0])?],
                format!("dimensions = {}", writer::array(dimensions)),
            ),
            "sort" => {
                let attributes =
                    format!("dimension = {} : i64, is_stable = {}", dimensions[0], it.first().is_stable);
                ("sort", vec![self.region(callees[0])?], attributes)
            }
            "scatter" => ("scatter", vec![self.region(callees[0])?], ops::scatter_attributes(it.first())),
            "reduce-window" => return self.running_sum(it, x, &types[0]).map(|sums| vec![sums]),
            _ => return ops::plain(&mut self.writer, it, x, &types[0]).map(|value| vec![value]),
        };
        Ok(self.writer.ops(op, operands, &regions, &attributes, &types))
    }

    /// A window of unknown size needs the custom call that StableHLO defines for it.
    fn running_sum(&mut self, it: &Sampled, mut x: Vec<Value>, ty: &TensorType) -> Outcome<Value> {
        let windows = |instruction: &Instruction| instruction.window.clone().unwrap_or_default().dimensions;
        let sizes = it.numbers(|it| windows(it).iter().map(|window| window.size).collect())?;
        let padding =
            it.numbers(|it| windows(it).iter().flat_map(|it| [it.padding_low, it.padding_high]).collect())?;
        let combiner = it.first().called_computation_ids[0];
        let pairs = TensorType::fixed(DType::I64, &[sizes.len(), 2]);
        if let Some((sizes, padding)) = fixed(&sizes).zip(fixed(&padding)) {
            let attributes =
                format!("window_dimensions = {}, padding = {}", writer::array(&sizes), ops::pairs(&padding));
            let regions = [self.region(combiner)?];
            return Ok(self
                .writer
                .ops("reduce_window", &x, &regions, &attributes, std::slice::from_ref(ty))
                .remove(0));
        }
        let combiner = self.function(combiner)?;
        let writer = &mut self.writer;
        let ones = writer.numbers(&vec![Formula::fixed(1); sizes.len()]);
        let padding = writer.numbers(&padding);
        x.extend([
            writer.numbers(&sizes),
            ones.clone(),
            ones.clone(),
            ones,
            writer.op("reshape", &[padding], "", &pairs),
        ]);
        let attributes = format!(
            "call_target_name = \"stablehlo.dynamic_reduce_window\", called_computations = [{combiner}]"
        );
        Ok(writer.op("custom_call", &x, &attributes, ty))
    }

    /// The ops of a computation, which end with `terminator`, and its results.
    fn block(
        &mut self,
        id: i64,
        arguments: &[Vec<Value>],
        terminator: &str,
    ) -> Outcome<(String, Vec<Value>)> {
        let outer = std::mem::take(&mut self.writer.block);
        let results = self.computation(id, arguments)?;
        self.writer.ops(terminator, &results, &[], "", &[]);
        Ok((std::mem::replace(&mut self.writer.block, outer), results))
    }

    fn new_arguments(&mut self, id: i64) -> Outcome<Vec<Vec<Value>>> {
        let types = self.parameter_types(id)?;
        Ok(types
            .into_iter()
            .map(|types| types.into_iter().map(|ty| self.writer.new_value(ty)).collect())
            .collect())
    }

    fn region(&mut self, id: i64) -> Outcome<String> {
        let arguments = self.new_arguments(id)?;
        let (block, _) = self.block(id, &arguments, "return")?;
        Ok(format!("{{\n  ^start({}):\n{block}  }}", declared(&arguments.concat())))
    }

    /// Gives its name. It cannot use the variables.
    fn function(&mut self, id: i64) -> Outcome<String> {
        let arguments = self.new_arguments(id)?;
        let (block, results) = self.block(id, &arguments, "func.return")?;
        let name = self.writer.new_name("@f");
        let types = list(results.iter().map(|result| &result.ty));
        let parameters = declared(&arguments.concat());
        _ = writeln!(
            self.writer.functions,
            "func.func private {name}({parameters}) -> ({types}) {{\n{block}}}"
        );
        Ok(name)
    }
}
