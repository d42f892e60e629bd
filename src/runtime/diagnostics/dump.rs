//! The files that `MARKSTEP_DUMP` asks for. Each is named after the hash of its step or its program.

use crate::hlo::lower_for;
use crate::ir::{Exchange, Fingerprint, Op};
use crate::passes::segment::{Cut, Segment};
use crate::runtime::Shared;
use crate::runtime::plan::{Runnable, Source};
use crate::types::{Error, Result};

pub fn short(key: Fingerprint) -> String {
    format!("{:012x}", key.0 >> 80)
}

fn file_name(key: Fingerprint, suffix: &str) -> String {
    format!("{}.{suffix}", short(key))
}

impl Shared {
    pub(in crate::runtime) fn dump(
        &self,
        key: Fingerprint,
        suffix: &str,
        contents: impl FnOnce() -> Vec<u8>,
    ) -> Result<()> {
        let Some(folder) = &self.config.dump_dir else { return Ok(()) };
        std::fs::create_dir_all(folder)
            .and_then(|()| std::fs::write(folder.join(file_name(key, suffix)), contents()))
            .map_err(|error| Error::Config(format!("cannot write dumps to {}: {error}", folder.display())))
    }

    /// Lists the HLO file of each of a step's launches. Those are all written, since the folder may have been emptied.
    pub(in crate::runtime) fn dump_launches(
        &self,
        step: Fingerprint,
        cut: &Cut,
        runnables: &[Runnable],
    ) -> Result<()> {
        if self.config.dump_dir.is_none() {
            return Ok(());
        }
        let mut names = Vec::new();
        for (segment, runnable) in cut.segments.iter().zip(runnables) {
            let collective;
            let source = match runnable {
                Runnable::Program(program) => program.source.as_ref(),
                Runnable::Collective => {
                    collective = self.source_of_collective(segment);
                    collective.as_ref()
                }
            };
            if let Some(Source { key, hlo }) = source {
                self.dump(*key, "hlo.pb", || hlo.clone())?;
            }
            names.push(source.map(|source| file_name(source.key, "hlo.pb")));
        }
        let launches = Vec::from_iter(cut.invocations.iter().filter_map(|it| names[it.segment].as_ref()));
        self.dump(step, "launches.json", || {
            serde_json::to_vec_pretty(&launches).expect("they are only strings")
        })
    }

    /// It is compiled only once its members meet. A broadcast is a copy between devices, and has no program.
    fn source_of_collective(&self, segment: &Segment) -> Option<Source> {
        let graph = &segment.graph;
        let is_copy =
            |op: &Op| matches!(op, Op::Collective(it) if matches!(it.exchange, Exchange::Broadcast { .. }));
        if graph.iter().any(|(_, node)| is_copy(&node.op)) {
            return None;
        }
        Some(Source { key: Fingerprint::of(segment), hlo: lower_for(graph, &[], &self.target) })
    }
}
