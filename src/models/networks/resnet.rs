//! ResNet (He, Zhang, Ren and Sun, 2015), from the files of `transformers` or of timm.

use crate::models::documents::Config;
use crate::models::published::{Parts, renamed};
use crate::models::refuse;
use crate::module;
use crate::nn::{BatchNorm, Conv};
use crate::tensor::{ConvOptions, PoolOptions, Tensor};
use crate::types::Result;

/// A bottleneck is this many times narrower inside.
const EXPANSION: usize = 4;

const PARTS: &Parts = &[
    ("network", "resnet"),
    ("stem", "embedder.embedder"),
    ("stages", "encoder.stages"),
    ("blocks", "layers"),
    ("units", "layer"),
    ("conv", "convolution"),
    ("norm", "normalization"),
    ("classifier", "classifier.1"),
];

module! {
    #[derive(Clone, Debug)]
    pub struct ResNet { stem: Unit, stages: Vec<Stage>, pub width: usize, is_of_timm: bool }

    #[derive(Clone, Debug)]
    struct Stage { blocks: Vec<Block> }

    #[derive(Clone, Debug)]
    struct Block { units: Vec<Unit>, shortcut: Option<Unit> }

    #[derive(Clone, Debug)]
    struct Unit { conv: Conv, norm: BatchNorm }
}

impl Unit {
    fn new(inputs: usize, outputs: usize, size: usize, stride: usize) -> Unit {
        let conv = Conv::new(inputs, outputs, [size; 2], ConvOptions::new().stride(stride).padding(size / 2));
        Unit { conv: conv.without_bias(), norm: BatchNorm::new(outputs) }
    }

    fn forward(&mut self, x: &Tensor) -> Tensor {
        self.norm.forward(&self.conv.forward(x))
    }
}

impl Block {
    fn new(inputs: usize, outputs: usize, stride: usize, is_bottleneck: bool) -> Block {
        let inner = outputs.div_ceil(EXPANSION);
        let units = if is_bottleneck {
            vec![
                Unit::new(inputs, inner, 1, 1),
                Unit::new(inner, inner, 3, stride),
                Unit::new(inner, outputs, 1, 1),
            ]
        } else {
            vec![Unit::new(inputs, outputs, 3, stride), Unit::new(outputs, outputs, 3, 1)]
        };
        Block {
            units,
            shortcut: (inputs != outputs || stride > 1).then(|| Unit::new(inputs, outputs, 1, stride)),
        }
    }

    fn forward(&mut self, x: &Tensor) -> Tensor {
        let mut y = self.units[0].forward(x);
        for unit in &mut self.units[1..] {
            y = unit.forward(&y.relu());
        }
        match &mut self.shortcut {
            Some(shortcut) => (y + shortcut.forward(x)).relu(),
            None => (y + x).relu(),
        }
    }
}

impl ResNet {
    pub fn new(config: &Config) -> Result<ResNet> {
        config.one_of("hidden_act", &["relu"])?;
        config.require_flag("downsample_in_first_stage", false)?;
        config.require_flag("downsample_in_bottleneck", false)?;
        let depths = config.small_sizes("depths")?;
        let widths = config.sizes("hidden_sizes")?;
        if depths.len() != widths.len() {
            return refuse("its config.json must have as many depths as hidden_sizes");
        }
        let is_bottleneck = config.one_of("layer_type", &["bottleneck", "basic"])? == "bottleneck";
        Ok(ResNet::build(config.size("embedding_size")?, &depths, &widths, is_bottleneck))
    }

    pub fn of_timm(config: &Config) -> Result<ResNet> {
        let (depths, is_bottleneck) = match config
            .one_of("architecture", &["resnet18", "resnet34", "resnet50", "resnet101", "resnet152"])?
        {
            "resnet18" => ([2, 2, 2, 2], false),
            "resnet34" => ([3, 4, 6, 3], false),
            "resnet50" => ([3, 4, 6, 3], true),
            "resnet101" => ([3, 4, 23, 3], true),
            _ => ([3, 8, 36, 3], true),
        };
        let widths = [64, 128, 256, 512].map(|width| if is_bottleneck { EXPANSION * width } else { width });
        Ok(ResNet { is_of_timm: true, ..ResNet::build(64, &depths, &widths, is_bottleneck) })
    }

    fn build(stem_width: usize, depths: &[usize], widths: &[usize], is_bottleneck: bool) -> ResNet {
        let mut stages = Vec::new();
        let mut width = stem_width;
        for (&depth, &outputs) in depths.iter().zip(widths) {
            let stride = if stages.is_empty() { 1 } else { 2 };
            let mut blocks = vec![Block::new(width, outputs, stride, is_bottleneck)];
            blocks.extend((1..depth).map(|_| Block::new(outputs, outputs, 1, is_bottleneck)));
            stages.push(Stage { blocks });
            width = outputs;
        }
        ResNet { stem: Unit::new(3, stem_width, 7, 2), stages, width, is_of_timm: false }
    }

    /// From `[batch, 3, height, width]` to `[batch, features]`.
    pub fn forward(&mut self, images: &Tensor) -> Tensor {
        let mut x = self.stem.forward(images).relu().max_pool2d(&PoolOptions::new(3).stride(2).padding(1));
        for block in self.stages.iter_mut().flat_map(|stage| &mut stage.blocks) {
            x = block.forward(&x);
        }
        x.mean([2, 3])
    }

    /// For the tensors of an image classifier that has this as its network.
    pub fn naming(&self) -> fn(&str) -> String {
        if self.is_of_timm { timm_name } else { |name| renamed(name, &[PARTS]) }
    }
}

/// timm counts stages and units from 1.
fn timm_name(name: &str) -> String {
    let from_one = |number: &str| number.parse::<usize>().expect("it is a position") + 1;
    let layer = |kind: &str| if kind == "conv" { "conv" } else { "bn" };
    match Vec::from_iter(name.split('.'))[..] {
        ["network", "stem", kind, tensor] => format!("{}1.{tensor}", layer(kind)),
        ["network", "stages", stage, "blocks", block, "units", unit, kind, tensor] => {
            format!("layer{}.{block}.{}{}.{tensor}", from_one(stage), layer(kind), from_one(unit))
        }
        ["network", "stages", stage, "blocks", block, "shortcut", kind, tensor] => {
            format!("layer{}.{block}.downsample.{}.{tensor}", from_one(stage), u8::from(kind == "norm"))
        }
        _ => name.replace("classifier", "fc"),
    }
}
