"""Checks markstep's published models against `transformers`, and times the two in turn.

`transformers` loads each model twice: as published, and as markstep saved it. It runs in f32, as markstep does.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor

Json = dict[str, Any]
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": "embed",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "classify",
    "distilbert/distilgpt2": "generate",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "generate",
    "openai/whisper-tiny": "transcribe",
    "microsoft/resnet-50": "recognize",
    "google/vit-base-patch16-224": "recognize",
}


@dataclass
class Twin:
    """What to time, the tensor to compare, and the tokens or the text that must be the same."""

    work: Callable[[], object]
    output: Tensor
    same: Json = field(default_factory=dict)


def embed(source: str, ours: Json, _: dict[str, Tensor]) -> Twin:
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModel.from_pretrained(source)

    def work() -> Tensor:
        batch = tokenizer(ours["texts"], padding=True, return_tensors="pt")
        states = model(**batch).last_hidden_state * batch.attention_mask.unsqueeze(-1)
        return torch.nn.functional.normalize(states.sum(1))

    return Twin(work, work())


def classify(source: str, ours: Json, _: dict[str, Tensor]) -> Twin:
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source)

    def work() -> Tensor:
        return model(**tokenizer(ours["texts"], padding=True, return_tensors="pt")).logits

    return Twin(work, work())


def generate(source: str, ours: Json, _: dict[str, Tensor]) -> Twin:
    prompt = transformers.AutoTokenizer.from_pretrained(source)(ours["texts"], return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)

    def work(count: int = 64, beams: int = 1) -> list[int]:
        row = model.generate(**prompt, max_new_tokens=count, num_beams=beams, do_sample=False)[0]
        return [token for token in row[prompt.input_ids.shape[1] :].tolist() if token != model.config.eos_token_id]

    return Twin(work, model(**prompt).logits, {"greedy": work(), "beams": work(16, 4)})


def transcribe(source: str, _: Json, tensors: dict[str, Tensor]) -> Twin:
    processor = transformers.AutoProcessor.from_pretrained(source)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(source)

    def features() -> Tensor:
        return processor(tensors["input"].numpy(), sampling_rate=16000, return_tensors="pt").input_features

    def work() -> str:
        return str(processor.decode(model.generate(features())[0], skip_special_tokens=True)).strip()

    return Twin(work, model(features(), decoder_input_ids=tensors["tokens"]).logits, {"text": work()})


def recognize(source: str, _: Json, tensors: dict[str, Tensor]) -> Twin:
    model = transformers.AutoModelForImageClassification.from_pretrained(source)
    return Twin(lambda: model(tensors["input"]), model(tensors["input"]).logits)


TWINS = {twin.__name__: twin for twin in [embed, classify, generate, transcribe, recognize]}


def milliseconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(6):
        start = time.perf_counter()
        work()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def compare(command: list[str], name: str, task: str, runs: int) -> Json:
    with tempfile.TemporaryDirectory() as folder:

        def run_ours() -> Json:
            result: Json = json.loads(subprocess.check_output([*command, task, name, folder]).splitlines()[-1])
            return result

        ours = run_ours()
        tensors = load_file(Path(folder) / "run.safetensors")
        published, saved = (TWINS[task](source, ours, tensors) for source in [name, folder])
        pairs = [(run_ours()["ms"] if run else ours["ms"], milliseconds(published.work)) for run in range(runs)]
    return {
        "model": name,
        "difference": (tensors["output"] - published.output).abs().max().item(),
        "largest": published.output.abs().max().item(),
        "same": {key: ours[key] == value for key, value in published.same.items()},
        "saved_difference": (saved.output - published.output).abs().max().item(),
        "ms": [statistics.median(side) for side in zip(*pairs, strict=True)],
        "ratio": statistics.median(own / other for own, other in pairs),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", help="a WAV file of up to 30 s of English")
    parser.add_argument("models", nargs="*", help="parts of the names of the models to run [default: all]")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--binary", help="a build of benches/published.rs [default: cargo makes one]")
    options = parser.parse_args()
    command = [options.binary] if options.binary else "cargo bench --quiet --bench published --".split()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    for name, task in MODELS.items():
        if any(part in name for part in options.models or [""]):
            print(json.dumps(compare([*command, "--audio", options.audio], name, task, options.runs)), flush=True)


if __name__ == "__main__":
    main()
