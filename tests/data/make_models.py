"""Writes models.json: small models of each kind, the shapes of their tensors, and what `transformers` makes of them.

The weights and the inputs come from formulas that the tests repeat. The stored file was made with `transformers` 5.17.
"""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

Json = dict[str, Any]

ENCODER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {"vocab_size": 40, "max_position_embeddings": 64}
LLAMA = TEXT | ENCODER | {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": 7}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"type": "linear", "factor": 4.0}
WHISPER = {
    **{f"{side}_{key}": 2 for side in ["encoder", "decoder"] for key in ["layers", "attention_heads"]},
    **{f"{kind}_token_id": 7 for kind in ["bos", "eos", "pad", "decoder_start"]},
    "vocab_size": 40,
    "d_model": 16,
    "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 24,
    "num_mel_bins": 8,
    "max_source_positions": 10,
    "max_target_positions": 16,
}
RESNET = {"model_type": "resnet", "embedding_size": 4, "hidden_sizes": [8, 16], "depths": [2, 1], "num_labels": 3}
GENERATIONS: dict[str, Json] = {
    "greedy": {},
    "penalized": {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 4},
    "beams": {"num_beams": 3, "length_penalty": 0.5, "repetition_penalty": 1.3},
}
PROMPTS = [[9, 12, 30, 5, 21], [17], [8, 33, 14]]


def formula(seed: int, *shape: int) -> Tensor:
    positions = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return (positions * positions % 1009 + seed).sin().float().view(shape)


def weight(seed: int, name: str, shape: list[int]) -> Tensor:
    is_scale = len(shape) == 1 and not name.endswith(("bias", "mean"))
    return formula(seed, *shape) * 0.4 + is_scale


def numbers(x: Tensor) -> list[float]:
    return [float(f"{number:.7g}") for number in x.flatten().tolist()]


def language(model: nn.Module) -> Json:
    tokens = (torch.arange(24) ** 2 % 37).unsqueeze(0)
    results: Json = {"loss": model(tokens, labels=tokens).loss.item()}
    for name, options in GENERATIONS.items():
        # One at a time, since `transformers` would count a batch's padding as repetition.
        rows = [model.generate(torch.tensor([it]), max_new_tokens=12, **options)[0, len(it) :] for it in PROMPTS]
        results[name] = [[token for token in row.tolist() if token != 7] for row in rows]
    return results


def text(model: nn.Module) -> Json:
    ids = torch.tensor([[2, 9, 12, 30, 3], [2, 17, 3, 1, 1]])
    output = model(ids, attention_mask=ids != 1, output_hidden_states=True)
    return {"logits": numbers(output.logits), "mean": numbers(output.hidden_states[-1][1, :3].mean(0))}


def speech(model: nn.Module) -> Json:
    extractor = transformers.WhisperFeatureExtractor(feature_size=8)
    features = extractor(formula(0, 2500).numpy(), sampling_rate=16000, max_length=3200, return_tensors="pt")
    logits = model(features.input_features, decoder_input_ids=torch.tensor([[9, 12, 30]])).logits
    return {"features": numbers(features.input_features[..., ::6]), "logits": numbers(logits[0, -1])}


def vision(model: nn.Module) -> Json:
    return {"logits": numbers(model(formula(0, 2, 3, 16, 16)).logits)}


KINDS: list[tuple[Callable[[nn.Module], Json], str, list[Json]]] = [
    (
        language,
        "AutoModelForCausalLM",
        [
            LLAMA | {"model_type": "llama", "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32}},
            LLAMA | {"model_type": "mistral", "sliding_window": 4, "max_position_embeddings": 1024},
            LLAMA | {"model_type": "qwen2", "tie_word_embeddings": True, "rope_scaling": LINEAR},
            LLAMA | {"model_type": "qwen3", "head_dim": 16, "rms_norm_eps": 0.1, "rope_theta": 50.0},
            {
                "model_type": "gpt2",
                "vocab_size": 40,
                "n_positions": 30,
                "n_embd": 16,
                "n_layer": 2,
                "n_head": 2,
                "eos_token_id": 7,
            },
        ],
    ),
    (
        text,
        "AutoModelForSequenceClassification",
        [
            TEXT | ENCODER | {"model_type": "bert"},
            TEXT | ENCODER | {"model_type": "roberta", "type_vocab_size": 1},
            TEXT | {"model_type": "distilbert", "dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": 2},
        ],
    ),
    (speech, "AutoModelForSpeechSeq2Seq", [WHISPER | {"model_type": "whisper"}]),
    (
        vision,
        "AutoModelForImageClassification",
        [ENCODER | {"model_type": "vit", "image_size": 16, "patch_size": 8}, RESNET, RESNET | {"layer_type": "basic"}],
    ),
]


def case(run: Callable[[nn.Module], Json], auto: str, config: Json) -> Json:
    maker = getattr(transformers, auto)
    with tempfile.TemporaryDirectory() as folder:
        maker.from_config(transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))).save_pretrained(folder)
        file = Path(folder) / "model.safetensors"
        shapes = {name: list(x.shape) for name, x in sorted(load_file(file).items()) if x.is_floating_point()}
        save_file({name: weight(seed, name, shape) for seed, (name, shape) in enumerate(shapes.items())}, file)
        results = run(maker.from_pretrained(folder))
    return {"kind": run.__name__, "config": config, "shapes": shapes, **results}


if __name__ == "__main__":
    cases = [case(run, auto, config) for run, auto, configs in KINDS for config in configs]
    lines = ",\n".join(json.dumps(case, separators=(",", ":")) for case in cases)
    Path(__file__).with_name("models.json").write_text(f"[{lines}]\n")
