//! A class for each picture.

use std::path::Path;

use super::documents::Documents;
use super::images::Preparation;
use super::labels::Labels;
use super::networks::module_of_variants;
use super::networks::resnet::ResNet;
use super::networks::vit::{self, Vit};
use super::published::{self, WeightFile, renamed};
use super::{Image, Prediction, Source, refuse};
use crate::checkpoint::Weights;
use crate::module;
use crate::module::Module;
use crate::nn::{Linear, Setting};
use crate::tensor::Tensor;
use crate::types::Result;

#[derive(Clone, Debug)]
enum Network {
    Vit(Vit),
    ResNet(ResNet),
}
module_of_variants!(Network: Vit, ResNet);

module! {
    /// A vision transformer or a ResNet, with a head that classifies a picture. It reads timm's plain ResNets too.
    ///
    /// ```no_run
    /// # use markstep::models::{Image, ImageClassifier};
    /// let classes = ImageClassifier::load("microsoft/resnet-50")?.classify(&Image::open("cat.jpg")?)?;
    /// println!("{}", classes[0].label);
    /// # Ok::<(), markstep::Error>(())
    /// ```
    #[derive(Clone, Debug)]
    pub struct ImageClassifier {
        network: Network,
        classifier: Linear,
        labels: Setting<Labels>,
        preparation: Setting<Preparation>,
        documents: Setting<Documents>,
    }
}

impl ImageClassifier {
    /// One that has been trained to classify, from a name on the hub or a folder.
    pub fn load(source: impl Into<Source>) -> Result<ImageClassifier> {
        source.into().load(|documents, weights| ImageClassifier::build(documents, weights, false))
    }

    /// To fine-tune on these classes. Its head is new and random, unless it has these labels already.
    pub fn load_with_labels(
        source: impl Into<Source>,
        labels: &[impl AsRef<str>],
    ) -> Result<ImageClassifier> {
        source.into().load(|mut documents, weights| {
            let needs_head = Labels::replace(&mut documents, labels)?;
            ImageClassifier::build(documents, weights, needs_head)
        })
    }

    fn build(documents: Documents, weights: Weights, needs_head: bool) -> Result<ImageClassifier> {
        let config = documents.config()?;
        let (network, preparation) = if config["model_type"].is_null() && config["architecture"].is_string() {
            (Network::ResNet(ResNet::of_timm(&config)?), Preparation::of_timm(&config)?)
        } else if config.model_type(&["vit", "resnet"])? == "vit" {
            (Network::Vit(Vit::new(&config)?), Preparation::of(&documents, true)?)
        } else {
            (Network::ResNet(ResNet::new(&config)?), Preparation::of(&documents, false)?)
        };
        let width = match &network {
            Network::Vit(network) => network.width(),
            Network::ResNet(network) => network.width,
        };
        let labels = Labels::of(&config)?;
        let mut model = ImageClassifier {
            network,
            classifier: labels.head(width),
            labels: Setting(labels),
            preparation: Setting(preparation),
            documents: Setting(documents),
        };
        let file = WeightFile::new(weights);
        let naming = model.naming();
        if !needs_head && !file.contains(&naming("classifier.weight")) {
            return refuse("it has no head that classifies; give it one with load_with_labels");
        }
        file.fill(&mut model, |name| {
            (!(needs_head && name.starts_with("classifier."))).then(|| naming(name))
        })?;
        Ok(model)
    }

    /// Writes a folder that [`load`](ImageClassifier::load) reads, and so does the library that it came from.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        published::save(folder.as_ref(), &self.documents, published::tensors(self, self.naming()))
    }

    fn naming(&self) -> fn(&str) -> String {
        match &self.network {
            Network::Vit(_) => |name| renamed(name, &[vit::PARTS]),
            Network::ResNet(network) => network.naming(),
        }
    }

    /// The name of each class.
    pub fn labels(&self) -> &[String] {
        &self.labels.names
    }

    /// All the classes, from the likeliest down. It changes no running statistics.
    pub fn classify(&self, image: &Image) -> Result<Vec<Prediction>> {
        let mut model = self.clone();
        model.set_training(false);
        let logits = model.forward(&self.prepare(std::slice::from_ref(image)));
        Ok(self.labels.ranked(&self.labels.probabilities(&logits))?.swap_remove(0))
    }

    /// The pictures as `[batch, 3, side, side]`, cropped and scaled as the model expects.
    pub fn prepare(&self, images: &[Image]) -> Tensor {
        self.preparation.apply(images)
    }

    /// From [prepared](ImageClassifier::prepare) pictures to `[batch, classes]` logits.
    #[track_caller]
    pub fn forward(&mut self, images: &Tensor) -> Tensor {
        let features = self.features(images);
        self.classifier.forward(&features)
    }

    /// The `[batch, width]` that the head is given.
    #[track_caller]
    pub fn features(&mut self, images: &Tensor) -> Tensor {
        match &mut self.network {
            Network::Vit(network) => network.forward(images),
            Network::ResNet(network) => network.forward(images),
        }
    }
}
