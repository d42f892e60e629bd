//! Whole training steps with AdamW, written with plain loops and recorded anew at every step.

#[path = "../../examples/models/gpt.rs"]
pub mod gpt2;
#[path = "large.rs"]
pub mod large;
#[path = "research.rs"]
pub mod research;
#[path = "../../examples/models/resnet.rs"]
mod resnet;
#[path = "trainer.rs"]
pub mod trainer;
#[path = "transformer.rs"]
mod transformer;
#[path = "wiring.rs"]
mod wiring;

use markstep::prelude::*;
use trainer::{State, mlp, through, trainer};
#[allow(unused_imports, reason = "each binary that includes this file uses a part")]
pub use trainer::{Timed, Workload};
use transformer::Gpt;

pub const NAMES: [&str; 15] = [
    "tiny", "mlp", "gpt", "resnet50", "ensemble", "rollout", "lstm", "lstm_var", "gru", "moe", "dpsgd",
    "maml", "unet", "gnn", "rec",
];

/// Those whose sizes or wiring change at every step, and seldom or never come back.
pub const CHANGING: [&str; 9] =
    ["moe_routed", "gnn_var", "gpt_var", "adapters", "tree", "tree_by_hand", "ragged", "modules", "dropped"];

/// `gpt-N` is `gpt` with N layers, and `scan-N` a small recurrent network over N time steps.
/// `prepare` may replace the weights and the data of the workloads in this file, which are random, before the first step.
pub fn named(name: &str, prepare: &dyn Fn(&mut dyn Module)) -> Option<Workload> {
    Some(match name {
        "tiny" => classifier(8, &[16, 32, 4], prepare),
        "mlp" => classifier(128, &[784, 512, 256, 10], prepare),
        "gpt" => gpt(4, prepare),
        "resnet50" => resnet50(prepare),
        "ensemble" => ensemble(prepare),
        "rollout" => rollout(prepare),
        _ if name.starts_with("scan-") => scanned(name["scan-".len()..].parse().ok()?, prepare),
        _ if name.starts_with("gpt-") => gpt(name["gpt-".len()..].parse().ok()?, prepare),
        _ => return research::named(name).or_else(|| wiring::named(name)),
    })
}

fn training<M: Module + Clone + 'static, D: Module + Send + Sync + 'static>(
    (mut model, mut data): (M, D),
    prepare: &dyn Fn(&mut dyn Module),
    loss: impl Fn(&mut M, &D) -> Tensor + Send + Sync + 'static,
) -> Workload {
    prepare(&mut (&mut model, &mut data));
    trainer(State::new(model, 1e-4), vec![()], move |model, ()| {
        value_and_grad(model, |model| loss(model, &data))
    })
}

fn mlp_loss(layers: &[Linear], (x, y): &(Tensor, Tensor)) -> Tensor {
    cross_entropy(&through(layers, x, Tensor::relu), y)
}

fn classifier(batch: usize, widths: &[usize], prepare: &dyn Fn(&mut dyn Module)) -> Workload {
    let data =
        (Tensor::randn([batch, widths[0]]), Tensor::randint(0..widths[widths.len() - 1] as i64, batch));
    training((mlp(widths), data), prepare, |layers, data| mlp_loss(layers, data))
}

/// 256 MLPs on one batch.
fn ensemble(prepare: &dyn Fn(&mut dyn Module)) -> Workload {
    let members: Vec<_> = (0..256).map(|_| mlp(&[32, 64, 64, 8])).collect();
    let data = (Tensor::randn([64, 32]), Tensor::randint(0..8, 64));
    training((members, data), prepare, |members, data| {
        members.iter().map(|member| mlp_loss(member, data)).sum()
    })
}

/// A trading policy unrolled over 256 time steps.
fn rollout(prepare: &dyn Fn(&mut dyn Module)) -> Workload {
    let data = (Tensor::randn([256, 512]), Tensor::randn([256, 12]));
    training((Linear::new(524, 12), data), prepare, |policy, (features, returns)| {
        let (mut action, mut total) = (Tensor::full(12, 1f32 / 12.0), Tensor::zeros(()));
        for t in 0..features.size(0) {
            let weights = policy.forward(&Tensor::cat([&features.i(t), &action], 0)).tanh();
            let weights = &weights / weights.abs().sum(..);
            total = total + 1e-4 * (&weights - action).abs().sum(..) - (&weights * returns.i(t)).sum(..);
            action = weights;
        }
        total
    })
}

fn scanned(steps: usize, prepare: &dyn Fn(&mut dyn Module)) -> Workload {
    training((Linear::new(8, 8), Tensor::randn([steps, 8])), prepare, |cell, xs| {
        markstep::scan(&Tensor::zeros(8), xs, |state, x| ((cell.forward(&state) + x).tanh(), ())).0.sum(..)
    })
}

/// On a batch of 8 by 128.
fn gpt(layers: usize, prepare: &dyn Fn(&mut dyn Module)) -> Workload {
    let (model, tokens) = (Gpt::new(layers), || Tensor::randint(0..4096, [8, 128]));
    training((model, (tokens(), tokens())), prepare, |model, (ids, labels)| model.loss(ids, labels))
}

/// 16 classes, on a batch of 4 images of 224 by 224.
fn resnet50(prepare: &dyn Fn(&mut dyn Module)) -> Workload {
    let model = resnet::ResNet::new(resnet::Architecture::Resnet50, 16);
    training((model, Tensor::randn([4, 3, 224, 224])), prepare, |model, images| {
        let logits = model.forward(images);
        logits.matmul(&logits.t()).sum(..)
    })
}
