//! What each pass makes of small graphs. `tests/data/passes` has a file for each.
//!
//! A case is a line `== title`, a graph, a line `--`, and what the pass gives. The title may start with `gpu:`, for an H100 in place of
//! the CPU. To write the present results into the files, set `UPDATE_PASSES=1`, and then read the difference.
//!
//! In a graph, `for N {` and `}` repeat the lines between them. There `$i` counts from 1, and `$h` is one less. Inputs are numbered for you.

use std::fmt::Write;
use std::path::Path;

use markstep::RewriteLevel;
use markstep::internals::*;

/// A test for each file, with the pass that it is for.
macro_rules! passes {
    ($($name:ident: $pass:expr;)*) => {$(
        #[test]
        fn $name() {
            check(stringify!($name), |graph, target| ($pass)(graph, target).to_string());
        }
    )*};
}

passes! {
    checks: |graph, _| with_lowered_checks(graph);
    inlining: |graph, _| inline(graph, &|_| false);
    pruning: |graph, _| prune(graph).0;
    rolling: rolled;
    hoisting: hoist;
    padding: |graph, _| padded(graph);
    canonical_forms: |graph, target| prune(&canonicalize(graph, RewriteLevel::Default, target)).0;
    tiling: |graph, target| tile(graph, target, 1).map_or(graph.clone(), |tiled| prune(&tiled).0);
    splitting: |graph, target: &Target| segments(graph, *target);
    splitting_at_the_limit: |graph, target: &Target| segments(graph, Target { parameter_limit: 8, ..*target });
    splitting_between_sizes: between_sizes;
    rewriting: |graph, target| rewrite(graph, RewriteLevel::Default, target).0;
    quotients: |graph: &Graph, target| round_exactly(graph.clone(), target);
    selecting: |graph, target| prune(&select_kernels(graph, target)).0;
    vectorizing: |graph, target| store_split(&store_repeated(graph, target), target).into_owned();
    rematerializing: rematerialize;
    epilogues: |graph, target: &Target| fuse_epilogues(graph, target, target.fusion_limits.unwrap());
    rows: |graph, target: &Target| fuse_rows(graph, target, target.fusion_limits.unwrap());
    in_place: |graph, _| read_before_updating(graph);
    lookups: |graph, _| store_lookups(graph);
}

/// A check has no text form, so each `stop_gradient` stands for one that its operand is an index below 10.
fn with_lowered_checks(graph: &Graph) -> Graph {
    let check = Check { op: "index", requirement: Requirement::Index { size: 10 }, site: None };
    let checked = graph.map_nodes(|new, id, renamed| match graph[id].op {
        Op::StopGradient => new.push(Op::Check(check), &[renamed[graph[id].operands[0]]]),
        _ => new.push_renamed(&graph[id], renamed),
    });
    prune(&lower_checks(&checked).graph).0
}

/// With the choices as comments, and without the inputs that have become rows.
fn rolled(graph: &Graph, target: &Target) -> String {
    let mut notes = Default::default();
    let rolled = roll(&step_of(graph), target, &mut notes).map(|it| prune(&it.graph).0);
    let mut text = choices(notes.keys());
    let Some(rolled) = rolled else { return text + "unchanged" };
    let readers = rolled.reader_counts();
    let unread = Vec::from_iter(
        rolled.inputs().iter().filter(|&&id| readers[id] == 0).map(|id| format!("{id} = input")),
    );
    let printed = rolled.to_string();
    let (functions, main) = printed.rsplit_once("\n\n").expect("it has a scan");
    let main = main.lines().filter(|line| !unread.iter().any(|start| line.starts_with(start)));
    write!(text, "{functions}\n\n{}", Vec::from_iter(main).join("\n")).unwrap();
    text
}

/// Without their places and their estimates.
fn choices<'a>(notes: impl Iterator<Item = &'a String>) -> String {
    let choice = |note: &String| {
        let words = note.split(": ").next().unwrap().split(' ');
        format!(
            "// {}\n",
            Vec::from_iter(words.filter(|word| !word.contains(".rs:"))).join(" ").replace(" at was", " was")
        )
    };
    notes.map(choice).collect()
}

/// Every size of 5 is padded to 8.
fn padded(graph: &Graph) -> Graph {
    let quantities = Form::of(graph, Fingerprint(0)).quantities;
    let bucket =
        |quantity: &Quantity| (quantity.size() == Some(5)).then_some(Bucket { class: 0, capacity: 8 });
    pad_to(graph, &Vec::from_iter(quantities.iter().map(bucket))).unwrap().graph
}

/// The choices, the order of the invocations, and each segment with the inputs that it overwrites.
fn segments(graph: &Graph, target: Target) -> String {
    let mut pipeline = Pipeline::new(&target, RewriteLevel::Off);
    let cut = pipeline.on_step(&mut step_of(graph));
    choices(pipeline.repeats().iter()) + &described(&cut)
}

/// In the step before, the lengths 5 and 11 were 50 and 110.
fn between_sizes(graph: &Graph, target: &Target) -> String {
    let earlier = graph
        .to_string()
        .replace("[5", "[50")
        .replace("11]", "110]")
        .replace("[11,", "[110,")
        .parse()
        .unwrap();
    described(&cut_in_turn(&[earlier, graph.clone()], target).unwrap())
}

fn described(cut: &Cut) -> String {
    let mut text = String::new();
    for run in cut.invocations.chunk_by(|a, b| a.segment == b.segment) {
        writeln!(text, "// run segment {} × {}", run[0].segment, run.len()).unwrap();
    }
    for (number, Segment { graph, donations }) in cut.segments.iter().enumerate() {
        writeln!(text, "// segment {number}, with the donations {donations:?}").unwrap();
        match graph.len() {
            ..=20 => writeln!(text, "{graph}"),
            len => writeln!(text, "// {len} nodes"),
        }
        .unwrap();
    }
    text
}

fn graph_of(text: &str) -> Graph {
    let mut lines = text.lines();
    let mut unrolled = Vec::new();
    while let Some(line) = lines.next() {
        let Some(count) = line.strip_prefix("for ").and_then(|rest| rest.strip_suffix(" {")) else {
            unrolled.push(line.to_owned());
            continue;
        };
        let body = Vec::from_iter(lines.by_ref().take_while(|&line| line != "}"));
        for i in 1..=count.parse::<usize>().unwrap() {
            unrolled.extend(
                body.iter().map(|it| it.replace("$i", &i.to_string()).replace("$h", &(i - 1).to_string())),
            );
        }
    }
    let mut inputs = 0;
    for line in &mut unrolled {
        if line.starts_with("return") {
            inputs = 0;
        } else if line.contains("= input :") {
            *line = line.replace("= input", &format!("= input number={inputs}"));
            inputs += 1;
        }
    }
    unrolled.join("\n").parse().unwrap_or_else(|problem| panic!("{problem} in\n{text}"))
}

fn check(name: &str, pass: fn(&Graph, &Target) -> String) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/data/passes/{name}.ir"));
    let expected = std::fs::read_to_string(&path).unwrap();
    let mut cases = Vec::new();
    for case in expected.strip_prefix("== ").expect("a file starts with a case").split("\n== ") {
        let (title, rest) = case.split_once('\n').unwrap();
        let (input, _) = rest.split_once("\n--\n").unwrap_or_else(|| panic!("`{title}` has no `--`"));
        let target = if title.starts_with("gpu:") { Target::gpu([9, 0]) } else { Target::CPU.with_kernels() };
        cases.push(format!("== {title}\n{input}\n--\n{}\n", pass(&graph_of(input), &target).trim_end()));
    }
    let actual = cases.join("\n");
    if std::env::var_os("UPDATE_PASSES").is_some() {
        return std::fs::write(path, actual).unwrap();
    }
    assert!(actual == expected, "{} should be\n{expected}\nbut is\n{actual}", path.display());
}
