//! Says what an export takes, and records it.

use std::ops::RangeInclusive;

use rustc_hash::FxHashSet;

use super::exported::Exported;
use super::formula::{Formula, Samples};
use super::program::{self, Axis, Input, POSITION, Program, scalar_dtypes};
use super::record::{Arguments, Recording, UserFunction, record};
use super::template::{self, Substitution};
use crate::module::Module;
use crate::nn::KvCache;
use crate::tensor::Tensor;
use crate::trace::{self, context};
use crate::types::{Error, MAX_ELEMENTS, Result};

/// Each triples the number of times that the function is recorded.
const MAX_AXES: usize = 3;
/// An axis needs a grid of three sizes from 2 on, and one more above those. At that one a slice may be all of a table, and record nothing.
const MIN_SPAN: usize = 3;
/// JAX gives these a meaning in a shape.
const RESERVED_NAMES: [&str; 5] = ["_", "floordiv", "max", "min", "mod"];

/// Records `function` as an XLA program for the shapes and dtypes of `model` and `inputs`, without running it.
///
/// The program's parameters are the model's tensors, named and ordered as in [`Module::named_tensors`], and then the
/// inputs. If `function` draws random numbers, a last parameter, the `u64` scalar `random_key`, decides them. Its result is a
/// tuple of what `function` returns. Everything else is fixed in the program: numbers and the values of captured tensors.
/// `function` gets a copy of the model, so its changes do not last. For axes that vary, and for caches, use [`Export`].
///
/// ```
/// # use markstep::prelude::*;
/// let (layer, x) = (Linear::new(4, 2), Tensor::zeros([8, 4]));
/// let exported = markstep::export(&layer, [("x", &x)], |layer, [x]| vec![layer.forward(x).softmax(-1)])?;
/// assert_eq!(exported.parameter_names(), ["weight", "bias", "x"]);
/// # let folder = tempfile::tempdir()?;
/// std::fs::write(folder.path().join("layer.hlo.pb"), exported.hlo_proto())?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// If a captured tensor cannot be read or is the result of a dry run, or if the program would be longer than 2 GiB.
///
/// # Panics
/// If a name is empty or used twice, or if `function` returns nothing, holds a collective, or captures one of the
/// model's tensors or an input instead of using its arguments.
#[track_caller]
pub fn export<M: Module + Clone, const N: usize>(
    model: &M,
    inputs: [(&str, &Tensor); N],
    function: impl FnOnce(&mut M, [&Tensor; N]) -> Vec<Tensor>,
) -> Result<Exported> {
    let export =
        inputs.into_iter().fold(Export::new(model), |export, (name, input)| export.input(name, input, &[]));
    let mut function = Some(function);
    export.record_with(&mut |model, inputs, _| {
        function.take().expect("fixed shapes are recorded once")(
            model,
            std::array::from_fn(|number| &inputs[number]),
        )
    })
}

/// As [`export`], for a function whose axes vary, or that keeps [`KvCache`]s.
///
/// ```
/// # use markstep::{Export, Imported, prelude::*};
/// let model = (Embedding::new(100, 8), MultiheadAttention::new(8, 2));
/// let exported = Export::new(&model)
///     .axis("batch", 1..=16)
///     .axis("length", 1..=32)
///     .input("tokens", &Tensor::new([[1, 2, 3]]), &["batch", "length"])
///     .caches(1, 32)
///     .record(|(table, attention), inputs, caches| {
///         let causal = Attention::new().causal(true);
///         vec![attention.forward_cached(&table.forward(&inputs[0]), &causal, &mut caches[0])]
///     })?;
/// # let folder = tempfile::tempdir()?;
/// exported.save(&folder, &model)?;
///
/// let decoder = Imported::load(&folder)?;
/// let mut caches = decoder.caches();
/// assert_eq!(decoder.call_cached(&[&Tensor::new([[5, 6]])], &mut caches)[0].shape(), [1, 2, 8]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Export<'a, M> {
    model: &'a M,
    axes: Vec<Axis>,
    inputs: Vec<(Input, Tensor)>,
    caches: usize,
    capacity: usize,
}

impl<'a, M: Module + Clone> Export<'a, M> {
    /// With no input yet.
    pub fn new(model: &'a M) -> Export<'a, M> {
        Export { model, axes: Vec::new(), inputs: Vec::new(), caches: 0, capacity: 0 }
    }

    /// Declares an axis that may have any of these sizes.
    ///
    /// # Panics
    /// If there would be over three, if the name is taken or is no identifier, or unless it has four sizes above 1.
    #[track_caller]
    pub fn axis(mut self, name: &str, sizes: RangeInclusive<usize>) -> Self {
        let is_identifier = name.starts_with(|it: char| !it.is_ascii_digit())
            && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_');
        let is_free = !RESERVED_NAMES.contains(&name) && self.axes.iter().all(|axis| axis.name != name);
        assert!(
            is_identifier && is_free,
            "export: the name of an axis must be a new identifier, got {name:?}"
        );
        assert!(self.axes.len() < MAX_AXES, "export: at most {MAX_AXES} axes can vary");
        let (least, greatest) = sizes.clone().into_inner();
        let is_wide =
            least > 0 && greatest as u64 <= MAX_ELEMENTS && least.max(2).saturating_add(MIN_SPAN) <= greatest;
        assert!(
            is_wide,
            "export: `{name}` needs sizes from 1 or more, with at least four above 1, got {sizes:?}"
        );
        self.axes.push(Axis { name: name.into(), least: least as u64, greatest: greatest as u64 });
        self
    }

    /// Adds an input with the dtype and the shape of `example`, but for its first axes, which are the declared ones that `axes` names.
    /// An empty name leaves an axis as it is.
    ///
    /// # Panics
    /// If an axis has not been declared, or the example has fewer.
    #[track_caller]
    pub fn input(mut self, name: &str, example: &Tensor, axes: &[&str]) -> Self {
        assert!(
            axes.len() <= example.rank(),
            "export: `{name}` is {}, which lacks the axes {axes:?}",
            example.ty()
        );
        let mut numbers = vec![-1; example.rank()];
        for (number, &axis) in numbers.iter_mut().zip(axes).filter(|(_, axis)| !axis.is_empty()) {
            match self.axes.iter().position(|declared| declared.name == axis) {
                Some(position) => *number = position as i32,
                None => panic!("export: `{name}` has the axis `{axis}`, which must be declared first"),
            }
        }
        self.inputs.push((Input { name: name.into(), axes: numbers }, example.clone()));
        self
    }

    /// Gives the function `count` caches of this capacity. They are the program's state: it takes their tensors and their position, and
    /// gives the new ones.
    pub fn caches(self, count: usize, capacity: usize) -> Self {
        Export { caches: count, capacity, ..self }
    }

    /// Records `function` of the model, the inputs and the caches. With axes or caches it runs many times, at several sizes above 1 and several
    /// positions, and must record the same ops at each. A size of 1 then gets those ops too.
    ///
    /// # Errors
    /// As [`export`] does. Also if the ops differ, or if a size or a number in them is not a sum of products of the sizes and the position,
    /// or one over that.
    ///
    /// # Panics
    /// As [`export`] does. Also if no input has one of the axes, or if the function leaves a cache unused or behind the others.
    #[track_caller]
    pub fn record(
        self,
        function: impl Fn(&mut M, &[Tensor], &mut [KvCache]) -> Vec<Tensor>,
    ) -> Result<Exported> {
        self.record_with(&mut |model, inputs, caches| function(model, inputs, caches))
    }

    #[track_caller]
    fn record_with(self, function: UserFunction<M>) -> Result<Exported> {
        trace::refuse_in_a_body("export");
        let mut originals = self.model.named_tensors();
        let weights = Vec::from_iter(originals.iter().map(|(name, _)| name.clone()));
        originals.extend(self.inputs.iter().map(|(input, example)| (input.name.clone(), example.clone())));
        require_distinct(originals.iter().map(|(name, _)| name.as_str()));
        for (number, Axis { name, .. }) in (0..).zip(&self.axes) {
            let is_used = self.inputs.iter().any(|(input, _)| input.axes.contains(&number));
            assert!(is_used, "export: no input has the axis `{name}`");
        }
        // What the thread has traced may suit its own sizes alone.
        let _own_kinds = context::scoped(|context| &mut context.kinds, Default::default());
        let _varying = context::scoped(|context| &mut context.sizes_vary, !self.axes.is_empty());
        let samples = self.samples();
        let mut recordings = Vec::new();
        for point in &samples.points {
            recordings.push(record(&self.arguments(&originals, point), function)?);
        }
        let program = self.program(weights, &recordings, &samples).map_err(|problem| {
            Error::Compile(format!("the function cannot be exported for all sizes: {problem}"))
        })?;
        let position = (!program.caches.is_empty()).then_some(POSITION);
        require_distinct(program.parameter_names().iter().map(String::as_str).chain(position));
        Exported::new(program, recordings.swap_remove(0).graph, samples)
    }

    fn arguments<'b>(&'b self, originals: &'b [(String, Tensor)], point: &[usize]) -> Arguments<'b, M> {
        let mut types = Vec::new();
        for (input, example) in &self.inputs {
            let mut ty = example.ty().clone();
            for (size, &axis) in ty.shape.iter_mut().zip(&input.axes).filter(|&(_, &axis)| axis >= 0) {
                *size = point[axis as usize];
            }
            types.push(ty);
        }
        let position = point.get(self.axes.len()).copied().unwrap_or(0);
        Arguments {
            model: self.model,
            originals,
            types,
            caches: self.caches,
            capacity: self.capacity,
            position,
        }
    }

    /// The tests are near both ends of the ranges. The grid is small, for a cache to have room, and no two axes are equal in it if they can differ.
    fn samples(&self) -> Samples {
        let mut grid = Vec::new();
        let mut lowest = Vec::new();
        let mut highest = Vec::new();
        for (number, axis) in self.axes.iter().enumerate() {
            let least = (axis.least as usize).max(2);
            let greatest = axis.greatest as usize;
            grid.push(((3 + 3 * number).min(greatest - MIN_SPAN - 1).max(least), true));
            lowest.push(least);
            highest.push(greatest - 1);
        }
        let mut tests = vec![lowest.clone(), highest];
        if self.caches > 0 {
            grid.push((1, false));
            tests.iter_mut().for_each(|point| point.push(1));
            let longest = lowest.iter().copied().max().unwrap_or(1);
            tests.push([lowest, vec![self.capacity.saturating_sub(longest) / 2]].concat());
        }
        Samples::new(grid, tests)
    }

    fn program(
        &self,
        weights: Vec<String>,
        recordings: &[Recording],
        samples: &Samples,
    ) -> Result<Program, String> {
        let first = &recordings[0];
        let position = (self.caches > 0).then_some(self.axes.len());
        if let Some(other) = recordings.iter().find(|other| other.constants != first.constants) {
            let changed = first.constants.iter().zip(&other.constants).take_while(|(a, b)| a == b).count();
            let inputs = &first.graph.inputs()[first.graph.inputs().len() - first.constants.len()..];
            let place =
                inputs.get(changed).and_then(|&input| first.graph[input].origin).map(|it| format!(" {it}"));
            return Err(format!(
                "the data that it makes{} changes with them. Compute that with ops, such as `arange`",
                place.unwrap_or_default()
            ));
        }
        let substitutions =
            template::fit(&Vec::from_iter(recordings.iter().map(|it| &it.graph)), samples, position)?;
        let mut scalar_substitutions = Vec::new();
        for (number, (dtype, origin)) in scalar_dtypes(&first.graph).into_iter().enumerate() {
            // One that no op reads has no origin.
            let bits = Vec::from_iter(recordings.iter().map(|recording| recording.scalars[number]));
            if let Some(formula) =
                origin.map_or(Ok(None), |_| template::fit_number(&bits, dtype, origin, samples))?
            {
                scalar_substitutions.push(Substitution { number: number as u64, formula });
            }
        }
        let end: Option<Formula> =
            samples.fit(&Vec::from_iter(recordings.iter().map(|recording| recording.end as i64)));
        Ok(Program {
            format: program::FORMAT,
            axes: self.axes.clone(),
            weights,
            inputs: self.inputs.iter().map(|(input, _)| input.clone()).collect(),
            takes_key: first.takes_key,
            caches: first.caches.clone(),
            capacity: self.capacity as u64,
            end: end.ok_or("the caches do not advance by a sum of their products")?,
            constants: first.constants.iter().map(|constant| constant.bytes().to_vec()).collect(),
            graph: first.graph.to_string(),
            substitutions,
            scalars: first.scalars.clone(),
            scalar_substitutions,
            checksum: 0,
        })
    }
}

#[track_caller]
fn require_distinct<'a>(names: impl Iterator<Item = &'a str>) {
    let mut taken = FxHashSet::default();
    for name in names {
        assert!(
            !name.is_empty(),
            "export: a tensor has no name; pass it as a named input, or as a model's field"
        );
        assert!(taken.insert(name), "export: two parameters are named `{name}`");
    }
}
