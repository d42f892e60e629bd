"""benches/sizes.rs in eager PyTorch. Usage: torch_sizes.py serve|fine-tune"""

import argparse
import json
from collections.abc import Callable, Sequence
from statistics import median
from time import perf_counter

import torch
from torch import Tensor, nn

VOCABULARY, WIDTH = 30_522, 384


class Encoder(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(512, WIDTH))
        self.norm = nn.LayerNorm(WIDTH)
        layers = (
            nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, activation="gelu", batch_first=True) for _ in range(6)
        )
        self.layers = nn.Sequential(*layers)

    def forward(self, rows: int, length: int) -> Tensor:
        ids = (torch.arange(rows * length) * 7919 % VOCABULARY).view(rows, length)
        return self.layers(self.norm(self.tokens(ids) + self.positions[:length])).mean(1)


def measure(sizes: Sequence[tuple[int, int]], work: Callable[[int, int], object]) -> dict[str, float]:
    samples = []
    for rows, length in sizes:
        start = perf_counter()
        work(rows, length)
        samples.append(perf_counter() - start)
    return {"total_s": sum(samples), "median_ms": median(samples) * 1e3}


def serve() -> dict[str, float]:
    requests = [(1 + it * it // 7 % 2, 4 + (it * 7 + it // 19 + 5) % 19) for it in range(5_000)]
    with torch.inference_mode():
        return measure(requests, Encoder().eval())


def fine_tune() -> dict[str, float]:
    encoder, head, labels = Encoder(), nn.Linear(WIDTH, 2), torch.arange(16) % 2
    optimizer = torch.optim.AdamW([*encoder.parameters(), *head.parameters()], 2e-5, fused=True)

    def step(rows: int, length: int) -> float:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(head(encoder(rows, length)), labels)
        loss.backward()
        optimizer.step()
        return float(loss.item())

    return measure([(16, 12 + (it * 11 + 9) % 29) for it in range(20)], step)


if __name__ == "__main__":
    cases = {"serve": serve, "fine-tune": fine_tune}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=list(cases))
    print(json.dumps(cases[parser.parse_args().case]()))
