//! Runs a saved export, by recording its ops again.

use std::fmt;
use std::path::Path;

use prost::Message;

use super::program::{Axis, FORMAT, PROGRAM_FILE, Program, WEIGHTS_FILE};
use crate::checkpoint::Weights;
use crate::ir::{Fingerprint, Graph, Op};
use crate::nn::KvCache;
use crate::tensor::{Tensor, keys, without_autocast};
use crate::trace;
use crate::trace::memo::{Remembered, remembered};
use crate::types::{Error, Result};

/// A function that [`Exported::save`](crate::Exported::save) wrote, with its weights. It needs none of the model's code.
///
/// A call records ops as that code would, so it is compiled, padded and cached with the rest of its step. It has no gradient.
#[derive(Clone)]
pub struct Imported {
    program: Program,
    graph: Graph,
    key: Fingerprint,
    weights: Vec<Tensor>,
    constants: Vec<Tensor>,
}

/// The graph at one point.
struct Instance(Result<Graph, String>);

impl Remembered for Instance {
    fn size(&self) -> usize {
        self.0
            .iter()
            .flat_map(|graph| graph.callees().map(|callee| &callee.body).chain([graph]))
            .map(Graph::len)
            .sum()
    }
}

impl Imported {
    /// Reads `program.markstep` and `weights.safetensors` from the folder.
    ///
    /// # Errors
    /// If a file is missing or damaged, or is from a later release, or if the weights do not suit the program.
    #[track_caller]
    pub fn load(folder: impl AsRef<Path>) -> Result<Imported> {
        let path = folder.as_ref().join(PROGRAM_FILE);
        let failed =
            |path: &Path, problem: String| Error::Checkpoint(format!("{}: {problem}", path.display()));
        let bytes =
            std::fs::read(&path).map_err(|cause| failed(&path, format!("cannot read it: {cause}")))?;
        let (program, graph) = decode(&bytes).map_err(|problem| failed(&path, problem))?;
        let constants = program.constants(&graph).ok_or_else(|| failed(&path, DAMAGED.into()))?;
        let path = folder.as_ref().join(WEIGHTS_FILE);
        let file = Weights::open(&path)?;
        let mut weights = Vec::new();
        for (name, ty) in program.weights.iter().zip(graph.types_of(graph.inputs())) {
            let weight = file.require(name)?;
            if weight.ty() != ty {
                return Err(failed(
                    &path,
                    format!("`{name}` is {}, and the program needs {ty}", weight.ty()),
                ));
            }
            weights.push(weight.clone());
        }
        let constants = constants.into_iter().map(Tensor::from_literal).collect();
        Ok(Imported { key: Fingerprint::of(&bytes), program, graph, weights, constants })
    }

    /// The names of the inputs, in the order in which a call takes them.
    pub fn input_names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.program.inputs.iter().map(|input| input.name.as_str())
    }

    /// Empty caches, for [`call_cached`](Imported::call_cached).
    pub fn caches(&self) -> Vec<KvCache> {
        vec![KvCache::new(self.program.capacity as usize); self.program.caches.len()]
    }

    /// The function's results. If it keeps caches, it starts with empty ones.
    ///
    /// # Panics
    /// If the inputs are not of the types that were exported, or an axis is out of its range.
    #[track_caller]
    pub fn call(&self, inputs: &[&Tensor]) -> Vec<Tensor> {
        self.call_cached(inputs, &mut self.caches())
    }

    /// As [`call`](Imported::call), for the positions that follow those in the caches, which it adds to them.
    ///
    /// # Panics
    /// Also if the caches are full, are at different positions, or are not its own.
    #[track_caller]
    pub fn call_cached(&self, inputs: &[&Tensor], caches: &mut [KvCache]) -> Vec<Tensor> {
        let _site = trace::attribute_to_caller();
        let _own_dtypes = without_autocast();
        let program = &self.program;
        let mut point = self.sizes_of(inputs);
        let count = program.caches.len();
        assert!(caches.len() == count, "Imported: needs {count} caches, got {}", caches.len());
        point.extend(caches.first().map(KvCache::position));
        let position = point.get(program.axes.len());
        assert!(
            caches.iter().all(|cache| Some(&cache.position()) == position),
            "Imported: the caches must be at one position"
        );
        let capacity = program.capacity as usize;
        let end = program.end.at(&point).unwrap_or(i64::MAX) as usize;
        assert!(end <= capacity, "KvCache: {end} positions exceed the capacity of {capacity}");

        let instance = remembered(self.key_at(&point), || Instance(program.graph_at(&self.graph, &point)));
        let unfit =
            |problem: &String| format!("Imported: the function cannot run at the sizes {point:?}: {problem}");
        let graph = trace::checked(instance.0.as_ref().map_err(unfit));
        let scalars =
            trace::checked(program.scalars_at(&self.graph, &point).map_err(|problem| unfit(&problem)));
        let arguments = self.arguments(graph, inputs, caches);
        let mut results = Tensor::replay_with(graph, &Vec::from_iter(&arguments), |_, op, x| match op {
            Op::Scalar(number, ty) => Tensor::splat(scalars[*number], ty),
            op => Tensor::apply(op.clone(), x),
        });
        for (cache, &count) in caches.iter_mut().zip(&program.caches).rev() {
            *cache = KvCache::holding(capacity, end, &results.split_off(results.len() - count as usize));
        }
        results.truncate(program.result_count(graph).expect("it was checked"));
        results
    }

    /// Most programs have the position only in their run-time scalars, and so one graph for all positions.
    fn key_at(&self, point: &[usize]) -> Fingerprint {
        let axes = self.program.axes.len();
        let has_position = self.program.substitutions.iter().any(|it| it.formula.uses(axes));
        Fingerprint::of(&(self.key, if has_position { point } else { &point[..axes] }))
    }

    /// The size of each axis.
    #[track_caller]
    fn sizes_of(&self, inputs: &[&Tensor]) -> Vec<usize> {
        let Program { axes, inputs: declared, .. } = &self.program;
        let names = Vec::from_iter(self.input_names());
        assert!(inputs.len() == names.len(), "Imported: needs the inputs {names:?}, got {}", inputs.len());
        let mut sizes = Vec::new();
        for (number, Axis { name, least, greatest }) in (0..).zip(axes) {
            let mut uses = declared
                .iter()
                .zip(inputs)
                .flat_map(|(declared, input)| declared.axes.iter().zip(input.shape()));
            let size = uses.find(|&(&axis, _)| axis == number).map_or(*least, |(_, &size)| size as u64);
            assert!(
                (*least..=*greatest).contains(&size),
                "Imported: `{name}` must be from {least} to {greatest}, got {size}"
            );
            sizes.push(size as usize);
        }
        sizes
    }

    /// One for each of the graph's inputs.
    #[track_caller]
    fn arguments(&self, graph: &Graph, inputs: &[&Tensor], caches: &[KvCache]) -> Vec<Tensor> {
        let types = graph.types_of(graph.inputs());
        let mut arguments = self.weights.clone();
        for input in inputs {
            arguments.push(input.detach());
        }
        if self.program.takes_key {
            arguments.push(keys::next_key());
        }
        for (cache, &count) in caches.iter().zip(&self.program.caches) {
            let held = cache.tensors();
            let own = &types[arguments.len()..][..count as usize];
            assert!(
                held.is_empty() || held.len() == own.len(),
                "Imported: a cache has been used by another function"
            );
            arguments.extend(if held.is_empty() {
                own.iter().map(|&ty| Tensor::repeating(0, ty.clone())).collect()
            } else {
                held
            });
        }
        if let Some(number) = (0..arguments.len()).find(|&number| arguments[number].ty() != types[number]) {
            let name = &self.program.parameter_names()[number];
            panic!("Imported: `{name}` must be {}, got {}", types[number], arguments[number].ty());
        }
        arguments.extend(self.constants.iter().cloned());
        arguments
    }
}

const DAMAGED: &str = "it is damaged, or is not a program that markstep exported";

fn decode(bytes: &[u8]) -> Result<(Program, Graph), String> {
    let program = Program::decode(bytes).map_err(|_| DAMAGED)?;
    if program.format > FORMAT {
        return Err(format!(
            "it has export format {}, and this release of markstep reads up to {FORMAT}",
            program.format
        ));
    }
    if program.format == 0 || program.checksum != program.checksum() {
        return Err(DAMAGED.into());
    }
    let graph: Graph = program.graph.parse().map_err(|problem| format!("{DAMAGED}: {problem}"))?;
    let is_recordable = |op: &Op| !matches!(op, Op::Collective(_) | Op::Kernel(_) | Op::Scalars(..));
    let is_whole = graph.iter().all(|(_, node)| is_recordable(&node.op))
        && graph.scalar_count() <= program.scalars.len()
        && program.caches.iter().all(|count| (2..=3).contains(count))
        && program.result_count(&graph).is_some();
    if is_whole { Ok((program, graph)) } else { Err(DAMAGED.into()) }
}

impl fmt::Debug for Imported {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Imported")
            .field("inputs", &Vec::from_iter(self.input_names()))
            .finish_non_exhaustive()
    }
}
