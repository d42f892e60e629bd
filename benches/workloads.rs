//! Times whole training steps.
//!
//! `cargo bench --bench workloads -- NAME` prints a line of JSON: `cold_s` is the first three steps together, to the end
//! of the third's update and without the disk cache, `step_ms` the median of the later ones, `mean_ms` their
//! mean, and `peak_mb` the most that the process held. If its sizes keep changing, the steps that are timed are 100 to 200.
//! `late_compiles` counts from the third step, or for those from the hundredth, and `last_early_compile` is the last step before then that may have compiled.
//!
//! Those of `models/large.rs` fill a GPU. `NAME-small` is one of them at a size for a CPU.
//!
//! `NAME --help` lists the options. Without a workload's name, criterion times the same steps under the names `step/NAME`.

#[path = "models/workloads.rs"]
mod workloads;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use criterion::Criterion;
use markstep::{Config, Runtime, mark_step};
use workloads::Timed;

const CHANGING_STEPS: usize = 100;

#[derive(Parser)]
struct Options {
    workload: String,
    /// Only print this many losses.
    #[arg(long)]
    losses: Option<usize>,
    /// Take the step under `jit_mut`.
    #[arg(long)]
    jit: bool,
    /// Print a profile of one step, between two timings of the step.
    #[arg(long)]
    profile: bool,
    /// How long to time for.
    #[arg(long, default_value_t = 5.0)]
    seconds: f64,
    /// Print `ready` after the first steps, then time once for each line of input.
    #[arg(long)]
    on_cue: bool,
    /// Cargo passes it.
    #[arg(long, hide = true)]
    bench: bool,
}

/// The seconds that each step took, in increasing order.
fn time_steps(workload: &mut dyn Timed, budget_s: f64, is_changing: bool) -> Result<Vec<f64>> {
    // A step waits for the end of the one before, so the first to be timed must follow another.
    workload.step()?;
    let [fewest, most] = if is_changing { [CHANGING_STEPS; 2] } else { [5, 2_000] };
    let mut samples = Vec::new();
    while samples.len() < fewest || (samples.iter().sum::<f64>() < budget_s && samples.len() < most) {
        let start = Instant::now();
        workload.step()?;
        samples.push(start.elapsed().as_secs_f64());
    }
    samples.sort_by(f64::total_cmp);
    Ok(samples)
}

fn compare_with_profile(workload: &mut dyn Timed, seconds: f64) -> Result<()> {
    let mut samples = time_steps(workload, seconds / 2.0, false)?;
    let (loss, profile) = markstep::profile(|| workload.step())?;
    loss?;
    samples.extend(time_steps(workload, seconds / 2.0, false)?);
    samples.sort_by(f64::total_cmp);
    let step_s = samples[samples.len() / 2];
    let lines_s: f64 = profile.lines.iter().map(|line| line.total().as_secs_f64()).sum();
    println!("{profile}");
    println!("a step takes {:.2} ms, and the lines add up to {:.2} of that", step_s * 1e3, lines_s / step_s);
    Ok(())
}

fn peak_mb() -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let mut words = status.split_whitespace().skip_while(|&word| word != "VmHWM:");
    Ok(words.nth(1).context("no VmHWM")?.parse::<u64>()? / 1024)
}

fn measure(options: &Options, mut workload: Box<dyn Timed>, runtime: &Runtime) -> Result<()> {
    // The inputs are on the device before the clock starts.
    mark_step()?;
    if let Some(count) = options.losses {
        let losses = (0..count).map(|_| workload.step());
        println!("{:?}", losses.collect::<markstep::Result<Vec<f32>>>()?);
        return Ok(());
    }
    let before = runtime.metrics();
    let start = Instant::now();
    let losses = [workload.step()?, workload.step()?, workload.step()?];
    workload.wait()?;
    let cold_s = start.elapsed().as_secs_f64();
    let is_changing = workloads::CHANGING.contains(&options.workload.as_str());
    let mut last_compile = 3;
    for step in (4..CHANGING_STEPS).filter(|_| is_changing) {
        let compiles = runtime.metrics().compiles;
        workload.step()?;
        last_compile = if runtime.metrics().compiles > compiles { step } else { last_compile };
    }
    if options.profile {
        return compare_with_profile(&mut *workload, options.seconds);
    }
    let warm = runtime.metrics();
    let mut report = || {
        let samples = time_steps(&mut *workload, options.seconds, is_changing)?;
        let after = runtime.metrics();
        let figures = serde_json::json!({
            "peer": "markstep",
            "workload": options.workload,
            "cold_s": cold_s,
            "step_ms": samples[samples.len() / 2] * 1e3,
            "mean_ms": samples.iter().sum::<f64>() / samples.len() as f64 * 1e3,
            "losses": losses,
            "peak_mb": peak_mb()?,
            "segments": after.last_step_segments,
            "compiles": after.compiles - before.compiles,
            "late_compiles": after.compiles - warm.compiles,
            "last_early_compile": last_compile,
            "rewrite_s": (after.rewrite_time - before.rewrite_time).as_secs_f64(),
            "compile_s": (after.compile_time - before.compile_time).as_secs_f64(),
        });
        println!("{figures}");
        Ok(())
    };
    if !options.on_cue {
        return report();
    }
    println!("ready");
    std::io::stdin().lines().try_for_each(|_| report())
}

fn main() -> Result<()> {
    let mut config = Config::from_env()?;
    config.cache_dir = None;
    let runtime = Runtime::new(config)?;
    runtime.make_default();
    let name = std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    if let Some(workload) = workloads::named(&name, &|_| {}) {
        let options = Options::parse();
        return measure(&options, if options.jit { workload.jitted() } else { workload }, &runtime);
    }
    if let Some(workload) = workloads::large::named(&name)? {
        let options = Options::parse();
        ensure!(!options.jit, "the large workloads have no form under jit_mut");
        return measure(&options, workload, &runtime);
    }
    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    for name in workloads::NAMES {
        // Built on first use, so that a filter skips the others' set-up too.
        let mut warm = None;
        criterion.bench_function(&format!("step/{name}"), |bencher| {
            let workload = warm.get_or_insert_with(|| {
                let mut workload = workloads::named(name, &|_| {}).expect("it is one of the names");
                workload.step().expect("the first step runs");
                workload
            });
            bencher.iter(|| workload.step().expect("the step runs"));
        });
    }
    criterion.final_summary();
    Ok(())
}
