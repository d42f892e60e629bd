"""Runs an export in JAX, for tests/suite/export/jax.rs.

Usage: run_export.py FOLDER INPUT. It calls the program with each tensor of calls.safetensors as INPUT, and writes the
first result of each call to results.safetensors.
"""

import sys
from pathlib import Path

import jax
import numpy
from safetensors.numpy import load_file, save_file


def main(folder: Path, input_name: str) -> None:
    program = jax.export.deserialize(bytearray((folder / "program.jax").read_bytes()))
    weights = load_file(folder / "weights.safetensors")
    calls = load_file(folder / "calls.safetensors")
    (parameters,), _ = program.in_tree.unflatten(program.in_avals)
    state = {}
    for name, parameter in parameters.items():
        if name.startswith("cache."):
            shape = [size if isinstance(size, int) else len(calls["0"]) for size in parameter.shape]
            state[name] = numpy.zeros(shape, parameter.dtype)
    firsts = {}
    for number in sorted(calls, key=int):
        results = program.call({**weights, **state, input_name: calls[number]})
        if state:
            results, state = results
        firsts[number] = numpy.asarray(results[0])
    save_file(firsts, folder / "results.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
