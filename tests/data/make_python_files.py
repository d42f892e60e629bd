"""Writes python/: the same tensors in each of the ways that PyTorch and NumPy save them, and in safetensors.

Needs torch, numpy and safetensors. The stored files were made with PyTorch 2.9.
"""

import argparse
import io
from collections import Counter, OrderedDict, UserDict, defaultdict, deque
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from zipfile import ZipFile

import numpy
import torch
from safetensors.torch import save_file


class Trap:
    def __reduce__(self) -> tuple[object, tuple[str, str]]:
        return open, ("made_by_a_pickle", "w")


class Pair(NamedTuple):
    first: torch.Tensor
    second: int


@dataclass(slots=True)
class Slotted:
    held: torch.Tensor


# Made without a source, which the legacy format would store with its path.
Loss = type("Loss", (torch.nn.CrossEntropyLoss,), {})


def save_objects(folder: Path) -> None:
    """Each tensor has one element, and they count from 1 in the order that they are written here."""
    numbers = iter(range(1, 100))

    def tensor() -> torch.Tensor:
        return torch.tensor([float(next(numbers))])

    shared = {"w": tensor()}
    child = argparse.Namespace(held=tensor())
    child.parent = argparse.Namespace(child=child)
    objects = {
        "first": shared,
        "second": shared,
        "child": child,
        "pair": Pair(tensor(), 7),
        "user": UserDict(w=tensor()),
        "default": defaultdict(list, {0: tensor()}),
        "queue": deque([tensor()], maxlen=3),
        "slotted": Slotted(tensor()),
        "loss": Loss(weight=tensor()),
        "keyed": {(0, 1): tensor()},
        "a.b": tensor(),
        "a": {"b": tensor()},
        "array": numpy.array([next(numbers)], ">i4"),
        "ragged": numpy.array([None, {"w": numpy.array([next(numbers)], "f2")}], object),
        "columns": numpy.asfortranarray(numpy.arange(6.0).reshape(2, 3)),
        "rate": numpy.float64(0.25),
        "step": numpy.int64(7),
        "best": float("inf"),
        "seed": 2**64 - 1,
        "flag": True,
        "counts": Counter({3: 1}),
        "tags": {"x"},
        "none": [],
        "dtype": torch.float16,
        "raw": b"\xff",
        "file": "\udcff",
    }
    for protocol in [1, 2, 5]:
        # Protocol 1 cannot hold an object with slots.
        held = objects | {"slotted": argparse.Namespace(held=torch.tensor([7.0]))} if protocol == 1 else objects
        torch.save(held, folder / f"objects_{protocol}.pt", pickle_protocol=protocol)
    torch.save(objects, folder / "objects_legacy.pth", _use_new_zipfile_serialization=False)


def save_models(folder: Path) -> None:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    save_file(model.state_dict(), folder / "module.safetensors")
    torch.save(model, folder / "module.pt")
    script = io.BytesIO()
    torch.jit.save(torch.jit.script(model), script)
    # Its code is PyTorch's own, so that is left out.
    with ZipFile(script) as whole, ZipFile(folder / "script.pt", "w") as kept:
        for name in whole.namelist():
            if "/code/" not in name:
                kept.writestr(name, whole.read(name))
    torch.serialization.set_crc32_options(False)
    torch.save(model.state_dict(), folder / "no_checksums.pt")
    torch.serialization.set_crc32_options(True)


def main() -> None:
    folder = Path(__file__).with_name("python")
    folder.mkdir(exist_ok=True)
    base = torch.arange(24.0).view(2, 3, 4) - 5
    tensors = OrderedDict(
        whole=base,
        tied=base,
        permuted=base.permute(2, 0, 1),
        part=base[1, ::2, 1:],
        repeated=torch.arange(3).expand(2, 3),
        scalar=torch.tensor(2.5, dtype=torch.float64),
        empty=torch.zeros(0, 3),
        mask=base[0] > 0,
        **{name: base[0, 1].to(getattr(torch, name)) for name in ["int8", "int16", "int32", "uint8", "float16"]},
    )
    save_file({name: x.contiguous().clone() for name, x in tensors.items()}, folder / "expected.safetensors")
    torch.save(tensors, folder / "plain.pt")
    torch.save(tensors, folder / "legacy.pth", _use_new_zipfile_serialization=False)
    torch.save({**tensors, "whole": torch.nn.Parameter(base)}, folder / "protocol_5.bin", pickle_protocol=5)
    arrays = {name: x.numpy() for name, x in tensors.items()}
    numpy.savez(folder / "plain.npz", **arrays)
    swapped = {name: numpy.array(x, x.dtype.newbyteorder(">"), order="F") for name, x in arrays.items()}
    numpy.savez_compressed(folder / "swapped.npz", **swapped)
    numpy.save(folder / "whole.npy", arrays["whole"])
    numpy.save(folder / "objects.npy", numpy.array([{}]))
    odd = {"complex": torch.ones(2) * 1j, "sparse": torch.eye(2).to_sparse(), "trap": Trap()}
    nested = {
        "state_dict": torch.nn.Linear(3, 2).bfloat16().state_dict(),
        "moments": [{7: base[1, 0].to(torch.uint32)}],
        "epoch": 3,
        "seed": -(2**40),
        "note": "größe",
        "arguments": argparse.Namespace(rate=0.1),
    }
    torch.save(nested | odd, folder / "nested.pt")
    save_objects(folder)
    save_models(folder)


if __name__ == "__main__":
    main()
