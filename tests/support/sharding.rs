//! What must hold on a mesh: however a program's values are spread, it computes the same.

use std::sync::LazyLock;

use markstep::{BackendKind, RewriteLevel, Runtime};

use super::generate::{Generator, Program, Values};
use super::generate_ops::MESH_THEMES;
use super::generate_shardings::{DEVICES, MESH_SIZES, Sharded};
use super::oracle::expose_inexact_ops;
use super::packs::{Coverage, check, check_pack, unpack};
use super::properties::{Match, agree, runtime};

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
struct Pack {
    values: Values,
    runtime: &'static Runtime,
    plain: Vec<Program>,
    sharded: Vec<Sharded>,
}

impl Pack {
    fn new(bytes: &[u8]) -> Pack {
        let sources = unpack(bytes);
        let mut choices = Generator::new(&sources[PROGRAMS], Values::Any);
        let (values, runtime) = match choices.below(3) {
            0 => (Values::Finite, &*XLA),
            _ => (Values::Any, &*EXACT_XLA),
        };
        let mesh = runtime.enter(|| choices.mesh());
        // Without control flow, nothing but XLA orders the collectives.
        let is_straight = choices.below(4) == 3;
        let plain =
            Vec::from_iter(sources[..PROGRAMS].iter().map(|bytes| program(bytes, values, is_straight)));
        let spread = |(program, bytes): (&Program, &[Vec<u8>])| {
            let bytes = bytes.concat();
            let mut generator = Generator::new(&bytes, values);
            let program =
                if !is_straight && generator.below(4) == 3 { &generator.enclosed(program) } else { program };
            generator.spread(program, &mesh)
        };
        let sharded = plain.iter().zip(sources[PROGRAMS + 1..].chunks(3)).map(spread).collect();
        Pack { values, runtime, plain, sharded }
    }
}

fn program(bytes: &[u8], values: Values, is_straight: bool) -> Program {
    let mut generator = Generator::new(bytes, values);
    generator.kinds = generator.pick(&MESH_THEMES[..MESH_THEMES.len() - usize::from(is_straight)]);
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
    let actual = whole.run(runtime);
    // A run costs little beside its compile, and the devices' threads may race.
    for _ in 0..2 {
        let is_same =
            whole.run(runtime).iter().zip(&actual).all(|(again, first)| agree(again, first, Match::Bits));
        assert!(is_same, "two runs differ, of\n{whole}");
    }
    check_pack(&plain, values, &actual).unwrap_or_else(|(index, error)| {
        let (plain, sharded) = (&plain[index], &sharded[index]);
        let alone = if check(plain, values, &sharded.run(runtime)).is_err() { "also" } else { "not" };
        panic!("{error}, {alone} when run alone, in\n{}\nwhich ran as\n{sharded}", plain.graph)
    })
}
