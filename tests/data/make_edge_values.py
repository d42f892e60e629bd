"""Writes edge_values.safetensors: PyTorch's values and gradients at edge values, for tests/suite/tensor/edge_values.rs.

Each family has inputs for each float dtype. Each op has, for each dtype, two rows of results: as PyTorch computes them
in at least f32, and as it does in f64. A row is the output and then each input's gradient, flattened and rounded to
the dtype.

Needs torch and safetensors. The stored file was made with PyTorch 2.9.0.
"""

import math
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional

Op = Callable[..., Tensor]
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}
INF, NAN = math.inf, math.nan


def wave(seed: float, *shape: int) -> Tensor:
    return (seed + torch.arange(math.prod(shape), dtype=torch.float64)).sin().reshape(shape)


def columns(*axes: list[float]) -> list[Tensor]:
    """Every combination, with one number in each row."""
    grids = torch.meshgrid([torch.tensor(axis, dtype=torch.float64) for axis in axes], indexing="ij")
    return [grid.reshape(-1, 1) for grid in grids]


def numbers(info: torch.finfo) -> list[Tensor]:
    sizes = [0, 4 * info.tiny, info.tiny**0.4, 0.0005, 0.05, 1 - info.eps, 1, 3, 12, 1000, info.max**0.6, info.max, INF]
    return columns([*sizes, *(-float(size) for size in sizes), NAN])


def pairs(info: torch.finfo) -> list[Tensor]:
    axis = [0, 0.05, -1, 3, 200, info.tiny**0.6, -(info.max**0.6), INF, NAN]
    return columns(axis, axis)


def probabilities(info: torch.finfo) -> list[Tensor]:
    return columns([0, 4 * info.tiny, 1e-20, 1e-7, 0.3, 1 - info.eps, 1], [0, 0.3, 1])


def rows(info: torch.finfo) -> list[Tensor]:
    x, ones = wave(0, 12), torch.ones(12, dtype=torch.float64)
    # In f64 PyTorch is the only reference, so the offset is one that its own formulas can bear.
    large, spread = (1024, 0.01) if info.bits == 64 else (min(1000000.3, info.max / 2), 64 * info.eps)
    outlier = torch.cat([ones[:1] * 3000, x[1:]])
    return [torch.stack([x, x * 300, x * 0.001, ones * 0, ones * large, (1 + x * spread) * large, outlier])]


def extremes(info: torch.finfo) -> list[Tensor]:
    x = wave(0, 6)
    scaled = [x * info.max**0.7, x * info.tiny**0.7, x.sign() * info.max / 2]
    return [torch.stack([*scaled, *(x.index_fill(0, torch.tensor(0), value) for value in [INF, -INF, NAN])])]


def affine(norm: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Op:
    """With a weight and a bias for each element of a row, which every dtype holds."""
    return lambda x: norm(x, torch.arange(12).to(x) * 7 + 1, torch.arange(12).to(x) * -3)


def atan2(y: Tensor, x: Tensor) -> Tensor:
    """With gradient 0 at the origin, where PyTorch 2.9 has NaN."""
    is_origin = (x == 0) & (y == 0)
    return torch.where(is_origin, y.atan2(x).detach(), y.atan2(x.masked_fill(is_origin, 1)))


def logsumexp(x: Tensor) -> Tensor:
    """Shifted first, or PyTorch's gradient does not sum to 1 where a large maximum absorbs the logarithm."""
    peak = x.detach().amax(-1, keepdim=True).nan_to_num(0, 0, 0)
    return (x - peak).logsumexp(-1, keepdim=True) + peak


SPREADS: dict[str, Op] = {
    "var": lambda x: x.var(-1, keepdim=True),
    "std": lambda x: x.std(-1, keepdim=True),
    "max": lambda x: x.amax(-1, keepdim=True),
    "logsumexp": logsumexp,
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
}

FAMILIES: dict[Callable[[torch.finfo], list[Tensor]], dict[str, Op]] = {
    numbers: {
        **{
            name: getattr(torch, name)
            for name in "exp expm1 log log1p log2 log10 sqrt rsqrt sin cos tan tanh erf sigmoid reciprocal".split()
        },
        **{name: getattr(functional, name) for name in ["relu", "silu", "gelu"]},
        "log_sigmoid": functional.logsigmoid,
        "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
        "elu": lambda x: functional.elu(x, 1.7),
        "leaky_relu": lambda x: functional.leaky_relu(x, 0.01),
        "softplus": lambda x: functional.softplus(x, 100, 20),
        "clamp": lambda x: x.clamp(-1, 3),
        "power_0": lambda x: x**0,
        "power_3": lambda x: x**3,
        "power_-2": lambda x: x**-2,
        "power_-5": lambda x: x**-5,
        "power_1001": lambda x: x**1001,
        "power_2.5": lambda x: x**2.5,
        "times_scalar": lambda x: x * 100000,
        "over_scalar": lambda x: x / 100000,
        "remainder_number": lambda x: x % 70000,
        "floor_div_number": lambda x: x.div(70000, rounding_mode="floor"),
    },
    pairs: {
        **{name: getattr(torch, name) for name in ["div", "pow", "remainder", "maximum"]},
        "atan2": atan2,
        "floor_div": lambda a, b: a.div(b, rounding_mode="floor"),
        "huber_loss": lambda a, b: functional.huber_loss(a, b, reduction="none", delta=2.5),
        "smooth_l1_loss": lambda a, b: functional.smooth_l1_loss(a, b, reduction="none", beta=1e20),
    },
    probabilities: {
        "binary_cross_entropy": lambda p, target: functional.binary_cross_entropy(p, target, reduction="none"),
    },
    rows: {
        **SPREADS,
        "mean": lambda x: x.mean(-1, keepdim=True),
        "norm": lambda x: x.norm(dim=-1, keepdim=True),
        "layer_norm": affine(lambda x, weight, bias: functional.layer_norm(x, [12], weight, bias)),
        "group_norm": affine(lambda x, weight, bias: functional.group_norm(x, 2, weight, bias)),
        "rms_norm": affine(lambda x, weight, _: functional.rms_norm(x, [12], weight, 1e-5)),
        "batch_norm": lambda x: functional.batch_norm(x.T, None, None, training=True).T,
        "cross_entropy": lambda x: functional.cross_entropy(
            x, torch.eye(7, 12).to(x), reduction="none", label_smoothing=0.1
        )[:, None],
    },
    extremes: SPREADS,
}


def results(op: Op, inputs: list[Tensor], dtype: torch.dtype, *, is_exact: bool) -> Tensor:
    leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
    y = op(*leaves)
    cotangent = (torch.arange(y.numel()) % 3 + 1).to(dtype).reshape(y.shape) / 2
    gradients = list(torch.autograd.grad(y, leaves, cotangent))
    if is_exact:
        # Whether the gradient of a NaN is infinite or NaN is an accident of the formula.
        gradients = [part.masked_fill(y.isnan().any(-1, keepdim=True) & part.isinf(), NAN) for part in gradients]
    return torch.cat([part.flatten() for part in [y.detach(), *gradients]])


def main() -> None:
    stored: dict[str, Tensor] = {}
    for family, ops in FAMILIES.items():
        for name, dtype in DTYPES.items():
            # Nothing wider tells the right answer where PyTorch's own steps overflow in f64.
            info = torch.finfo(torch.float32 if name == "f64" and family in [pairs, extremes] else dtype)
            inputs = [x.to(dtype).contiguous() for x in family(info)]
            stored |= {f"{family.__name__}.{name}.{index}": x for index, x in enumerate(inputs)}
            for op_name, op in ops.items():
                own = results(op, inputs, torch.promote_types(dtype, torch.float32), is_exact=False)
                exact = results(op, inputs, torch.float64, is_exact=True)
                stored[f"{family.__name__}.{name}.{op_name}"] = torch.stack([own.to(dtype), exact.to(dtype)])
    save_file(stored, Path(__file__).with_name("edge_values.safetensors"))


if __name__ == "__main__":
    main()
