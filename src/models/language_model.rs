//! Models that continue a text.

use std::path::Path;

use super::documents::{Documents, token_ids};
use super::generation::{Decoder, Session};
use super::networks::gpt2::Gpt2;
use super::networks::llama::{self, Llama};
use super::networks::module_of_variants;
use super::networks::projection::{ADAPTER, Projection};
use super::published::{self, WeightFile, widened};
use super::{Generation, Source, Tokenizer, refuse};
use crate::module::{self, Module, Structure};
use crate::nn::cross_entropy;
use crate::tensor::{Tensor, require};
use crate::types::{DType, Quantization, Result};

#[derive(Clone, Debug)]
enum Network {
    Llama(Llama),
    Gpt2(Gpt2),
}
module_of_variants!(Network: Llama, Gpt2);

/// How a [`LanguageModel`] holds its matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Storage {
    /// As floats of this dtype.
    Floats(DType),
    /// In this format. As in llama.cpp, the tables of tokens keep more bits, and so do rows that are not whole blocks.
    Quantized(Quantization),
}

impl Storage {
    fn convert(self, matrix: &Tensor, is_table: bool) -> Result<Tensor> {
        let wanted = match self {
            Storage::Floats(DType::F32) => return widened(matrix),
            Storage::Floats(dtype) => return Ok(matrix.cast(dtype)),
            Storage::Quantized(format) if is_table && format != Quantization::Q8_0 => Quantization::Q6K,
            Storage::Quantized(format) => format,
        };
        let fits = |format: &Quantization| matrix.size(-1).is_multiple_of(format.block_len());
        [wanted, Quantization::Q8_0]
            .into_iter()
            .find(fits)
            .map_or(Ok(matrix.clone()), |format| matrix.quantize(format))
    }
}

/// GPT-2, or a model of the Llama family: Llama 1 to 3, Mistral, SmolLM, and Qwen 2 and 3.
///
/// Its matrices stay as the file has them, in half precision or [quantized](Tensor::quantize), and it computes in `f32`.
///
/// ```no_run
/// # use markstep::models::LanguageModel;
/// let model = LanguageModel::load("HuggingFaceTB/SmolLM2-135M-Instruct")?;
/// println!("{}", model.chat().say("What is the capital of France?")?);
/// # Ok::<(), markstep::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct LanguageModel {
    network: Network,
    tokenizer: Tokenizer,
    generation: Generation,
    documents: Documents,
    has_adapters: bool,
    /// Whether it came from a GGUF file whose rotary scaling no `config.json` can give.
    has_rotary_table: bool,
}

impl LanguageModel {
    /// From a name on the hub, a folder or a GGUF file.
    pub fn load(source: impl Into<Source>) -> Result<LanguageModel> {
        source.into().load(|documents, weights| {
            let config = documents.config()?;
            let has_rotary_table = weights.contains(llama::GGUF_DIVISORS);
            let network = match config.model_type(&[&llama::FAMILY[..], &["gpt2"]].concat())? {
                "gpt2" => Network::Gpt2(Gpt2::load(&config, weights)?),
                _ => {
                    Network::Llama(Llama::load(&config, &WeightFile::new(weights).keeping_half_precision())?)
                }
            };
            let tokenizer = Tokenizer::new(&documents, None)?;
            let generation = Generation::of(&documents, tokenizer.end_token())?;
            Ok(LanguageModel {
                network,
                tokenizer,
                generation,
                documents,
                has_adapters: false,
                has_rotary_table,
            })
        })
    }

    /// Writes a folder that `transformers` and [`load`](LanguageModel::load) read. Adapters are added into their weights there, and
    /// quantized weights become `f32`.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        if self.has_rotary_table {
            return refuse(
                "a config.json cannot give this GGUF file's rotary scaling; save its adapters with checkpoint::save",
            );
        }
        let mut merged = self.clone();
        merged.projections().into_iter().for_each(Projection::merge_adapter);
        let tensors = match &merged.network {
            Network::Llama(network) => published::tensors(network, Llama::published_name),
            Network::Gpt2(network) => network.published_tensors(),
        };
        published::save(folder.as_ref(), &self.documents, tensors)
    }

    /// Its tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The settings that it was published with.
    pub fn generation(&self) -> Generation {
        self.generation.clone()
    }

    /// The most tokens that a prompt and its answer may have.
    pub fn context(&self) -> usize {
        self.decoder().context()
    }

    /// How many logits a position has.
    pub fn vocabulary(&self) -> usize {
        self.decoder().vocabulary()
    }

    /// From `[batch, length]` tokens to `[batch, length, vocabulary]` logits. Padding at the end of a row changes nothing before it.
    #[track_caller]
    pub fn forward(&self, tokens: &Tensor) -> Tensor {
        self.decoder().logits(&self.decoder().read(tokens))
    }

    /// The mean loss of predicting each of the `[batch, length]` tokens but the first.
    #[track_caller]
    pub fn loss(&self, tokens: &Tensor) -> Tensor {
        require!(
            tokens.rank() == 2 && tokens.size(1) > 1,
            [tokens],
            "loss: needs [batch, length], with at least two tokens"
        );
        let states = self.decoder().read(&tokens.i((.., ..tokens.size(1) - 1)));
        cross_entropy(&self.decoder().logits(&states.flatten(0, 1)), &tokens.i((.., 1..)).flatten(0, 1))
    }

    /// The text that follows each prompt. They run as one batch, and may differ in length.
    pub fn generate(&self, prompts: &[impl AsRef<str>], options: &Generation) -> Result<Vec<String>> {
        let prompts =
            prompts.iter().map(|prompt| self.prompt(prompt.as_ref())).collect::<Result<Vec<_>>>()?;
        let answers = self.generate_tokens(&prompts, options)?;
        let text = |(prompt, answer): (&Vec<u32>, Vec<u32>)| {
            answer.into_iter().map(self.tokenizer.decoder_after(prompt)?).collect()
        };
        prompts.iter().zip(answers).map(text).collect()
    }

    /// As [`generate`](LanguageModel::generate), from tokens to tokens. The one that stops an answer is left out.
    pub fn generate_tokens(&self, prompts: &[Vec<u32>], options: &Generation) -> Result<Vec<Vec<u32>>> {
        Session::new(self.decoder()).generate(prompts, options, &mut |_, _| Ok(true))
    }

    /// The text that follows `prompt`. `each` is given every piece of it as it comes, and ends it by returning false.
    pub fn stream(
        &self,
        prompt: &str,
        options: &Generation,
        each: impl FnMut(&str) -> bool,
    ) -> Result<String> {
        self.stream_in(&mut Session::new(self.decoder()), self.prompt(prompt)?, options, each)
    }

    pub(super) fn stream_in(
        &self,
        session: &mut Session,
        prompt: Vec<u32>,
        options: &Generation,
        mut each: impl FnMut(&str) -> bool,
    ) -> Result<String> {
        let mut decode = self.tokenizer.decoder_after(&prompt)?;
        let mut text = String::new();
        session.generate(&[prompt], options, &mut |_, token| {
            let piece = decode(token)?;
            text += &piece;
            Ok(piece.is_empty() || each(&piece))
        })?;
        Ok(text)
    }

    /// An empty one is the token that texts start with.
    fn prompt(&self, text: &str) -> Result<Vec<u32>> {
        let tokens = self.tokenizer.encode(text)?;
        Ok(if tokens.is_empty() { token_ids(&self.documents.config()?["bos_token_id"]) } else { tokens })
    }

    /// Gives each projection of attention an adapter of this rank (LoRA), and freezes all else. At first they change nothing.
    /// `Trainable(&mut model)` then saves and loads only them.
    ///
    /// # Panics
    /// If it has adapters already.
    #[track_caller]
    pub fn add_adapters(&mut self, rank: usize) {
        assert!(!self.has_adapters, "add_adapters: the model has adapters already");
        for projection in self.projections() {
            projection.add_adapter(rank);
        }
        self.has_adapters = true;
    }

    /// Converts its matrices, but for those of adapters.
    #[track_caller]
    pub fn store_as(&mut self, storage: Storage) -> Result<()> {
        let is_computable = !matches!(storage, Storage::Floats(dtype) if dtype.widened() != DType::F32);
        assert!(is_computable, "store_as: needs f32, f16, bf16 or a quantized format, got {storage:?}");
        let mut outcome = Ok(());
        self.network.visit_mut(&mut module::Path::default(), &mut |path, tensor| {
            if tensor.rank() == 2 && !is_of_adapter(path) && outcome.is_ok() {
                let is_table = path.name().split('.').count() == 2;
                outcome = storage.convert(tensor, is_table).map(|converted| tensor.assign(converted));
            }
        });
        outcome?;
        Tensor::evaluate(
            module::tensors_of(&self.network).iter().filter(|it| it.quantization().is_none()),
            "store_as",
        )
    }

    pub(super) fn decoder(&self) -> &dyn Decoder {
        match &self.network {
            Network::Llama(network) => network,
            Network::Gpt2(network) => network,
        }
    }

    fn projections(&mut self) -> Vec<&mut Projection> {
        match &mut self.network {
            Network::Llama(network) => network.projections(),
            Network::Gpt2(network) => network.projections(),
        }
    }
}

fn is_of_adapter(path: &module::Path) -> bool {
    path.name().split('.').nth_back(2) == Some(ADAPTER)
}

/// Calls `visit` with `path`, which leads through a [`Frozen`](crate::nn::Frozen) if adapters train in place of its tensor.
fn frozen_beside_adapters(has_adapters: bool, path: &module::Path, visit: impl FnOnce(&module::Path)) {
    if has_adapters && !is_of_adapter(path) { path.clone().frozen(|path| visit(path)) } else { visit(path) }
}

impl Module for LanguageModel {
    fn visit(&self, path: &mut module::Path, visitor: &mut dyn FnMut(&module::Path, &Tensor)) {
        self.network.visit(path, &mut |path, tensor| {
            frozen_beside_adapters(self.has_adapters, path, |path| visitor(path, tensor))
        });
    }

    fn visit_mut(&mut self, path: &mut module::Path, visitor: &mut dyn FnMut(&module::Path, &mut Tensor)) {
        let has_adapters = self.has_adapters;
        self.network.visit_mut(path, &mut |path, tensor| {
            frozen_beside_adapters(has_adapters, path, |path| visitor(path, tensor))
        });
    }

    fn set_training(&mut self, training: bool) {
        self.network.set_training(training);
    }

    fn describe(&self, structure: &mut Structure) {
        self.network.describe(structure);
    }
}
