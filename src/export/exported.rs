//! A recorded export, and the forms that it can be written in.

use std::fmt;
use std::io::Write;
use std::path::Path;

use prost::Message;

use super::formula::Samples;
use super::jax;
use super::program::{PROGRAM_FILE, Program, WEIGHTS_FILE};
use super::record::check_length;
use super::stablehlo::{self, Translation};
use crate::checkpoint::{self, replace::replace};
use crate::hlo;
use crate::ir::Graph;
use crate::module::Module;
use crate::passes::tile::tile;
use crate::target::Target;
use crate::transform::{inline, prune, spoil_results_of_bad_data};
use crate::types::{Error, Literal, Result};

/// A function that [`export`](crate::export()) or an [`Export`](crate::Export) has recorded.
#[derive(Clone)]
pub struct Exported {
    program: Program,
    /// The program's, at the first of the samples.
    graph: Graph,
    samples: Samples,
    parameter_names: Vec<String>,
    /// Unless something varies.
    hlo: Option<Vec<u8>>,
}

impl Exported {
    pub(super) fn new(program: Program, graph: Graph, samples: Samples) -> Result<Exported> {
        let mut exported =
            Exported { parameter_names: program.parameter_names(), program, graph, samples, hlo: None };
        if exported.is_fixed() {
            let hlo = hlo::lower_for(&exported.plain_graph(&[])?, &[], &Target::EXPORT);
            let hlo = hlo::bind(
                &hlo::without_metadata(&hlo),
                &exported.parameter_names,
                &Vec::from_iter(&exported.constants()),
            );
            check_length(hlo.len())?;
            exported.hlo = Some(hlo);
        }
        Ok(exported)
    }

    fn is_fixed(&self) -> bool {
        self.program.axes.is_empty() && self.program.caches.is_empty()
    }

    fn constants(&self) -> Vec<Literal> {
        self.program.constants(&self.graph).expect("they were recorded with the graph")
    }

    /// With nothing but primitives, for a runtime that cannot report bad data.
    fn plain_graph(&self, point: &[usize]) -> Result<Graph> {
        let graph = self.program.graph_at(&self.graph, point).map_err(Error::Compile)?;
        let scalars = self.program.scalars_at(&self.graph, point).map_err(Error::Compile)?;
        // A spoilt position keeps a cache from being used, and spares a copy of it.
        let spoilt = graph.outputs.len() - self.program.cache_names().count();
        // The guards of the lowering look no further than their own graph.
        let graph =
            prune(&inline(&spoil_results_of_bad_data(&graph, spoilt), &|_| false)).0.with_scalars(&scalars);
        Ok(self.is_fixed().then(|| tile(&graph, &Target::ACCELERATOR, 1)).flatten().unwrap_or(graph))
    }

    /// The program as a serialized `HloModuleProto`, to write to a file.
    ///
    /// # Panics
    /// If it has axes that vary, or caches. Only StableHLO can express those.
    #[track_caller]
    pub fn hlo_proto(&self) -> &[u8] {
        self.hlo
            .as_deref()
            .expect("hlo_proto: an export with axes or caches has no HLO; use `to_stablehlo` or `save`")
    }

    /// The name of each of the HLO program's parameters, in order.
    pub fn parameter_names(&self) -> &[String] {
        &self.parameter_names
    }

    fn translate(&self) -> Result<Translation> {
        let target = Target { knows_sizes: false, ..Target::EXPORT };
        let mut lowerings = Vec::new();
        for point in &self.samples.points {
            lowerings.push(hlo::without_metadata(&hlo::lower_for(&self.plain_graph(point)?, &[], &target)));
        }
        stablehlo::translate(&self.program, &lowerings, &self.samples, &self.constants()).map_err(|problem| {
            Error::Compile(format!("the function cannot be written as StableHLO: {problem}"))
        })
    }

    /// The program as the text of a StableHLO module, with a dynamic size for each axis that varies. `main` takes its parameters in the order
    /// of their names, each of which is its location. It gives the results, and then any caches in the order of their names.
    ///
    /// # Errors
    /// If an op cannot vary as it does, such as the padding of a convolution.
    pub fn to_stablehlo(&self) -> Result<String> {
        Ok(self.translate()?.text)
    }

    /// Writes the program and the weights of `model` into `folder`, which it makes if need be.
    ///
    /// | File | Is for |
    /// |---|---|
    /// | `weights.safetensors` | any of the programs |
    /// | `program.mlir` | a compiler of [StableHLO](Exported::to_stablehlo) |
    /// | `program.jax` | `jax.export.deserialize` |
    /// | `program.markstep` | [`Imported::load`](crate::Imported::load) |
    ///
    /// # Errors
    /// As [`to_stablehlo`](Exported::to_stablehlo) and [`checkpoint::save`] do, and if the model's tensors are not those of the one that was
    /// recorded, but for their values. A file is replaced whole, or not at all.
    #[track_caller]
    pub fn save(&self, folder: impl AsRef<Path>, model: &(impl Module + ?Sized)) -> Result<()> {
        let folder = folder.as_ref();
        let failed = |problem: String| Error::Checkpoint(format!("{}: {problem}", folder.display()));
        let named = model.named_tensors();
        let expected = self.program.weights.iter().zip(self.graph.types_of(self.graph.inputs()));
        if !named.iter().map(|(name, tensor)| (name, tensor.ty())).eq(expected) {
            return Err(failed(
                "the model's tensors differ in their names or types from those that were exported".into(),
            ));
        }
        let translation = self.translate()?;
        let program = Program { checksum: self.program.checksum(), ..self.program.clone() }.encode_to_vec();
        let for_jax = jax::serialize(&self.program, &translation)?;
        std::fs::create_dir_all(folder).map_err(|cause| failed(format!("cannot make it: {cause}")))?;
        checkpoint::save(folder.join(WEIGHTS_FILE), model)?;
        for (name, bytes) in [
            ("program.mlir", translation.text.as_bytes()),
            ("program.jax", &for_jax),
            (PROGRAM_FILE, &program),
        ] {
            replace(&folder.join(name), |mut file| file.write_all(bytes))
                .map_err(|cause| failed(format!("cannot write {name}: {cause}")))?;
        }
        Ok(())
    }

    /// The program for the `xla` crate, which can run it, or print it as HLO text. Needs the feature `xla-rs`.
    ///
    /// # Panics
    /// As [`hlo_proto`](Exported::hlo_proto) does.
    #[cfg(feature = "xla-rs")]
    pub fn to_xla_computation(&self) -> Result<xla::XlaComputation> {
        crate::backend::xla_rs::computation(self.hlo_proto())
    }
}

impl fmt::Debug for Exported {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Exported").field("parameter_names", &self.parameter_names).finish_non_exhaustive()
    }
}
