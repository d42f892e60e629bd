//! What must hold on a mesh: however a program's values are spread, it computes the same.

use std::sync::LazyLock;

use markstep::{BackendKind, RewriteLevel, Runtime};

use super::generate::{Generator, Program, Values};
use super::generate_ops::MESH_THEMES;
use super::generate_shardings::{DEVICES, MESH_SIZES, Sharded};
use super::oracle::expose_inexact_ops;
use super::packs::{Coverage, check, check_pack, unpack};
use super::properties::runtime;

/// A program for a mesh compiles more slowly, so its pack is smaller.
const PROGRAMS: usize = 16;

static XLA: LazyLock<Runtime> = LazyLock::new(|| xla(RewriteLevel::Default));
static EXACT_XLA: LazyLock<Runtime> = LazyLock::new(|| xla(RewriteLevel::Exact));

fn xla(level: RewriteLevel) -> Runtime {
    runtime(BackendKind::Pjrt, |config| {
        config.cpu_devices = DEVICES;
        config.rewrite = level;
        config.cache_entries = 4;
    })
}

/// Programs for one mesh, each as it is judged and as it runs.
pub struct Pack {
    pub values: Values,
    pub runtime: &'static Runtime,
    pub plain: Vec<Program>,
    pub sharded: Vec<Sharded>,
}

impl Pack {
    pub fn new(bytes: &[u8]) -> Pack {
        let sources = unpack(bytes);
        let mut choices = Generator::new(&sources[PROGRAMS], Values::Any);
        let (values, runtime) = match choices.below(3) {
            0 => (Values::Finite, &*XLA),
            _ => (Values::Any, &*EXACT_XLA),
        };
        let mesh = runtime.enter(|| choices.mesh());
        let plain = Vec::from_iter(sources[..PROGRAMS].iter().map(|bytes| program(bytes, values)));
        let spread = |(program, bytes): (&Program, &[Vec<u8>])| {
            Generator::new(&bytes.concat(), values).spread(program, &mesh)
        };
        let sharded = plain.iter().zip(sources[PROGRAMS + 1..].chunks(3)).map(spread).collect();
        Pack { values, runtime, plain, sharded }
    }
}

fn program(bytes: &[u8], values: Values) -> Program {
    let mut generator = Generator::new(bytes, values);
    generator.kinds = generator.pick(MESH_THEMES);
    generator.sizes = MESH_SIZES;
    let mut program = generator.step();
    if values == Values::Any {
        expose_inexact_ops(&mut program.graph);
    }
    program
}

/// Random graphs, with their gradients, loops and branches, give on a random mesh what they give on the interpreter.
pub fn sharded_equals_the_interpreter(bytes: &[u8]) -> Coverage {
    let Pack { values, runtime, plain, sharded } = Pack::new(bytes);
    let mut whole = Sharded::default();
    for program in &sharded {
        whole.append(program);
    }
    check_pack(&plain, values, &whole.run(runtime)).unwrap_or_else(|(index, error)| {
        let (plain, sharded) = (&plain[index], &sharded[index]);
        let alone = if check(plain, values, &sharded.run(runtime)).is_err() { "also" } else { "not" };
        panic!("{error}, {alone} when run alone, in\n{}\nwhich ran as\n{sharded}", plain.graph)
    })
}
