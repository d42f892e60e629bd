"""Times the step of the lora example in `transformers`, with that example's defaults. Usage: torch_lora.py [MODEL]"""

import json
import sys

import measure
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch_trainer import Trainer
from transformers import AutoModelForCausalLM

BATCH, LENGTH, RANK = 4, 128, 8


def add_adapter(layer: nn.Linear) -> None:
    down, up = nn.Linear(layer.in_features, RANK, bias=False), nn.Linear(RANK, layer.out_features, bias=False)
    nn.init.zeros_(up.weight)
    layer.adapter = nn.Sequential(down, up)
    layer.register_forward_hook(lambda layer, inputs, output: output + layer.adapter(inputs[0]))


def loss(model: nn.Module, tokens: Tensor) -> Tensor:
    logits = model(tokens[:, :-1], use_cache=False).logits
    return cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    for block in model.model.layers:
        for part in "qkvo":
            add_adapter(getattr(block.self_attn, f"{part}_proj"))
    tokens = torch.randint(model.config.vocab_size, (BATCH, LENGTH + 1)).numpy()
    trainer = Trainer(model, iter([(tokens,)]), loss, 1e-3)
    figures = measure.start_up(trainer, False) | measure.time_steps(trainer, measure.BUDGET_S, False)
    print(json.dumps({"peer": "torch-eager", "workload": "lora", **figures}))


if __name__ == "__main__":
    main()
