//! Shows what the compiler did: why steps were new, the counters, a profile, dumps, a picture and a timeline.
//!
//! It writes to the folder given as its argument, or else to `target/explain`.

use std::path::PathBuf;

use anyhow::Result;
use markstep::prelude::*;
use markstep::{Config, Runtime, assert_no_recompile};
use tracing_subscriber::prelude::*;

fn main() -> Result<()> {
    let folder = std::env::args_os().nth(1).map_or("target/explain".into(), PathBuf::from);
    std::fs::create_dir_all(&folder)?;
    let timeline = std::fs::File::create(folder.join("timeline.json"))?;
    let (layer, _flushes_on_drop) =
        tracing_chrome::ChromeLayerBuilder::new().writer(timeline).include_args(true).build();
    tracing_subscriber::registry().with(layer).init();

    let mut config = Config::from_env()?;
    config.dump_dir = Some(folder.clone());
    let runtime = Runtime::new(config)?;
    runtime.make_default();

    let mut members: Vec<_> = (0..101).map(|_| (Linear::new(64, 32), Linear::new(32, 10))).collect();
    let mut optimizer = AdamW::new(1e-3);
    let mut train = |batch: usize| {
        let (x, y) = (Tensor::ones([batch, 64]), Tensor::full(batch, 3i64));
        let (_loss, mut grads) = value_and_grad(&mut members, |members| {
            members
                .iter()
                .map(|(hidden, out)| cross_entropy(&out.forward(&hidden.forward(&x).relu()), &y))
                .sum()
        });
        grads.scale(1.0 / batch as f64);
        optimizer.step(&mut members, grads);
        mark_step()
    };
    train(12)?;
    assert_no_recompile(|| train(12))?;
    let (outcome, profile) = markstep::profile(|| train(12))?;
    outcome?;
    train(13)?;

    runtime.recompiles().iter().for_each(|recompile| println!("{recompile}\n"));
    println!("{}\n", runtime.metrics());
    println!("{profile}\n");
    println!("{} holds:", folder.display());
    println!("  *.step.dot     each new step, to draw with `dot -Tsvg`");
    println!("  *.ir           each step, and each segment before and after rewriting");
    println!("  *.hlo.pb       what XLA was given");
    println!("  timeline.json  the spans, to open in Perfetto");
    Ok(())
}
