"""Times one workload by the method of benches/workloads.rs, and prints the same line of JSON."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from time import perf_counter
from typing import Protocol

BUDGET_S = 5.0
FEWEST_SAMPLES, MOST_SAMPLES = 5, 2_000
# Their sizes or their wiring change at every step, and the steps that are timed are 100 to 200.
CHANGING = "moe_routed gnn_var gpt_var adapters tree ragged modules dropped".split()
CHANGING_STEPS = 100
# The peers follow markstep's settings, so that all run on one device and round alike.
PLATFORM = os.environ.get("MARKSTEP_PLATFORM") or "cpu"
KEEPS_F32 = (os.environ.get("MARKSTEP_MATMUL_PRECISION") or "f32") == "f32"


class Training(Protocol):
    def step(self) -> float:
        """Takes one step, and returns its loss. The update may still be running."""

    def wait(self) -> None:
        """Returns once the weights and the data can be read."""


def peak_mb() -> int:
    # getrusage would also count what the parent held when it started this process.
    words = Path("/proc/self/status").read_text().split()
    return int(words[words.index("VmHWM:") + 1]) // 1024


def start_up(training: Training, is_changing: bool) -> dict[str, object]:
    training.wait()
    start = perf_counter()
    losses = [training.step() for _ in range(3)]
    training.wait()
    cold_s = perf_counter() - start
    for _ in range(CHANGING_STEPS - 4 if is_changing else 0):
        training.step()
    return {"cold_s": cold_s, "losses": losses}


def time_steps(training: Training, budget_s: float, is_changing: bool) -> dict[str, object]:
    # A step waits for the end of the one before, so the first to be timed must follow another.
    training.step()
    fewest, most = (CHANGING_STEPS, CHANGING_STEPS) if is_changing else (FEWEST_SAMPLES, MOST_SAMPLES)
    samples: list[float] = []
    spent_s = 0.0
    while len(samples) < fewest or (spent_s < budget_s and len(samples) < most):
        start = perf_counter()
        training.step()
        samples.append(perf_counter() - start)
        spent_s += samples[-1]
    return {
        "step_ms": sorted(samples)[len(samples) // 2] * 1e3,
        "mean_ms": spent_s / len(samples) * 1e3,
        "peak_mb": peak_mb(),
    }


def main(peer: str, workloads: Mapping[str, Callable[[], Training]]) -> None:
    parser = argparse.ArgumentParser(description=f"Times a training step on {peer}, and prints a line of JSON.")
    parser.add_argument("workload", choices=list(workloads))
    parser.add_argument("--seconds", type=float, default=BUDGET_S, help="how long to time for (default: %(default)s)")
    parser.add_argument("--on-cue", action="store_true", help="print `ready`, then time once for each line of input")
    options = parser.parse_args()
    training, is_changing = workloads[options.workload](), options.workload in CHANGING
    start = {"peer": peer, "workload": options.workload, **start_up(training, is_changing)}
    if options.on_cue:
        print("ready", flush=True)
    for _ in sys.stdin if options.on_cue else range(1):
        print(json.dumps(start | time_steps(training, options.seconds, is_changing)), flush=True)
