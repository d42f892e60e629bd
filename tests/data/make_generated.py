"""Writes generated.safetensors: PyTorch's values and gradients for generated cases of many ops, edge values included.

Needs torch and safetensors. The stored file was made with PyTorch 2.10.0.
"""

import json
import math
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, linalg
from torch.nn import functional

NAN, INF = math.nan, math.inf
stored: dict[str, Tensor] = {}
cases: list[list[object]] = []


def parts(z: Tensor) -> tuple[Tensor, Tensor]:
    return z.real, z.imag


def sign_of_largest(vectors: Tensor) -> Tensor:
    return vectors.gather(-2, vectors.abs().argmax(-2, keepdim=True)).sign().detach()


def eigh(a: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = linalg.eigh(a)
    return values, vectors * sign_of_largest(vectors)


def svd(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    u, s, vh = linalg.svd(a, full_matrices=False)
    signs = sign_of_largest(vh.mT if a.shape[-2] >= a.shape[-1] else u)
    return u * signs, s, vh * signs.mT


def stft(x: Tensor, size: int, hop: int, window: int, padding: str, normalized: bool) -> tuple[Tensor, Tensor]:
    hann = torch.hann_window(window).to(x.dtype)
    return parts(x.stft(size, hop, window, hann, bool(padding), padding, normalized, return_complex=True))


def interpolate(x: Tensor, goal: list[Any], mode: str, aligns: bool, antialias: bool = False) -> Tensor:
    mode = ["linear", "bilinear", "trilinear"][x.dim() - 3] if mode == "linear" else mode
    size, scale = (goal, None) if isinstance(goal[0], int) else (None, goal)
    return functional.interpolate(x, size, scale, mode, aligns or None, antialias=antialias)


def bag(table: Tensor, indices: Tensor, offsets: Tensor, mode: str) -> Tensor:
    return functional.embedding_bag(indices, table, offsets if indices.dim() == 1 else None, mode=mode, padding_idx=1)


def ctc_loss(x: Tensor, targets: Tensor, frames: Tensor, labels: Tensor, blank: int, how: str, zeroes: bool) -> Tensor:
    return functional.ctc_loss(x.log_softmax(-1), targets, frames, labels, blank, how, zeroes)


def distribution(value: Tensor, *rest: Any) -> tuple[Tensor, ...]:  # noqa: ANN401
    """`rest` is the parameters of two distributions, and then the name of their family."""
    *parameters, name = rest
    family = getattr(torch.distributions, name)
    half = len(parameters) // 2
    has_logits = name in ["Categorical", "Bernoulli"]
    p, q = (family(logits=own[0]) if has_logits else family(*own) for own in [parameters[:half], parameters[half:]])
    return p.log_prob(value), p.entropy(), torch.distributions.kl_divergence(p, q)


OPS: dict[str, Callable[..., Any]] = {
    "scatter": lambda x, i, s, axis: x.scatter(axis, i, s),
    "scatter_number": lambda x, i, axis: x.scatter(axis, i, 7),
    "scatter_reduce": lambda x, i, s, axis, how, own: x.scatter_reduce(axis, i, s, how, include_self=own),
    "index_put": lambda x, i, j, values, adds: x.index_put((i, j), values, adds),
    "searchsorted": lambda x, values, side: torch.searchsorted(x, values, side=side),
    "bincount": lambda x, weights, size: (x.bincount(None, size), x.bincount(weights.detach(), size)),
    "unfold2d": functional.unfold,
    "interpolate": interpolate,
    "grid_sample": functional.grid_sample,
    "embedding_bag": bag,
    "solve_triangular": lambda a, b, upper, unit: linalg.solve_triangular(a, b, upper=upper, unitriangular=unit),
    "cholesky_solve": lambda b, a: torch.cholesky_solve(b, linalg.cholesky(a)),
    "eigh": eigh,
    "eigvalsh": linalg.eigvalsh,
    "svd": svd,
    "svdvals": linalg.svdvals,
    "lstsq": lambda a, b: linalg.lstsq(a, b, driver="gelsd").solution,
    "fft": lambda a, b, axis: parts(torch.fft.fft(torch.complex(a, b), dim=axis)),
    "ifft": lambda a, b, axis: parts(torch.fft.ifft(torch.complex(a, b), dim=axis)),
    "rfft": lambda x, axis: parts(torch.fft.rfft(x, dim=axis)),
    "irfft": lambda a, b, size, axis: torch.fft.irfft(torch.complex(a, b), size, axis),
    "polar": lambda a, b: (torch.complex(a, b).abs(), torch.complex(a, b).angle()),
    "stft": stft,
    "fft_with": lambda a, b, size, norm: (
        *parts(torch.fft.fft(torch.complex(a, b), size, norm=norm)),
        *parts(torch.fft.ifft(torch.complex(a, b), size, norm=norm)),
        *parts(torch.fft.rfft(a, size, norm=norm)),
        torch.fft.irfft(torch.complex(a, b), size, norm=norm),
    ),
    "quantile_with": lambda x, q, method: torch.quantile(x, q.detach(), 1, interpolation=method),
    "pinv_with_cutoff": lambda a, cutoff: linalg.pinv(a, rtol=cutoff),
    "lstsq_with_cutoff": lambda a, b, cutoff: linalg.lstsq(a, b, cutoff, driver="gelsd").solution,
    "qr_complete": lambda a: linalg.qr(a, "complete"),
    "meshgrid": lambda *vectors: torch.meshgrid(vectors, indexing="ij"),
    "linspace": lambda x, start, end: torch.linspace(start, end, len(x)) + x,
    "baddbmm": lambda x, a, b, beta, alpha: torch.baddbmm(x, a, b, beta=beta, alpha=alpha),
    "index_copy": lambda x, i, s, axis: x.index_copy(axis, i, s),
    "bucketize": lambda x, boundaries, side: torch.bucketize(x, boundaries, right=side == "right"),
    "ctc_loss": ctc_loss,
    "distribution": distribution,
    **{name: getattr(functional, name) for name in "glu hardswish hardsigmoid adaptive_avg_pool1d".split()},
    "cdist": lambda a, b, p: torch.cdist(a, b, float(p)),
    "unfold": Tensor.unfold,
    **{name: getattr(linalg, name) for name in "cholesky solve inv det slogdet qr pinv".split()},
}


def case(op: str, *arguments: object, differentiates: bool = True) -> None:
    """The gradients are those of the sum of each float result times `sin(its number + each element's)`."""
    given = [x.clone() for x in arguments if isinstance(x, Tensor)]
    options = list(arguments[len(given) :])
    floats = [x.requires_grad_() for x in given if x.is_floating_point()]
    results = (OPS.get(op) or getattr(torch, op))(*given, *options)
    results = [results] if isinstance(results, Tensor) else list(results)
    terms = [
        (y * (number + torch.arange(y.numel())).double().sin().view(y.shape)).sum()
        for number, y in enumerate(results)
        if y.requires_grad and differentiates
    ]
    gradients = torch.autograd.grad(sum(terms), floats, materialize_grads=True) if terms else []
    for kind, tensors in {"x": given, "y": results, "g": gradients}.items():
        for number, tensor in enumerate(tensors):
            stored[f"{len(cases)}.{kind}{number}"] = tensor.detach().clone(memory_format=torch.contiguous_format)
    cases.append([op, *options])


def scatters() -> None:
    randn, tensor = torch.randn, torch.tensor
    case("scatter", randn(3, 5), torch.rand(2, 5).argsort(1)[:, :3], randn(2, 3), 1)
    case("scatter", randn(4, 2, 2), torch.rand(4, 2, 2).argsort(0), randn(4, 2, 2), 0)
    case("scatter", tensor([INF, NAN, 1]), tensor([1, 0, 1]), tensor([2, NAN, -INF]), 0, differentiates=False)
    case("scatter", randn(3), torch.zeros(0).long(), randn(0), 0, differentiates=False)
    case("scatter_number", torch.zeros(2, 3).int(), tensor([[2], [0]]), -1)
    for how, own in product(["sum", "prod", "mean", "amax", "amin"], [True, False]):
        case("scatter_reduce", randn(4, 3), torch.randint(3, (5, 2)), randn(5, 2), 0, how, own)
        places, odd = tensor([0, 0, 1, 1, 2, 2]), tensor([NAN, 1, -INF, -INF, INF, 0])
        case("scatter_reduce", randn(4), places, odd, 0, how, own, differentiates=False)
        case("scatter_reduce", tensor([5, -7, 1, 9]), places, tensor([-3, -4, 2, 9, 0, 1]), 0, how, own)
        case("scatter_reduce", tensor([2.0, 3, 4, 5]), places, tensor([0.0, 0, 0, 6, 7, 7]), 0, how, own)
    case("index_put", randn(3, 4, 2), tensor([[0], [-1]]), tensor([3, 0, -2]), randn(2), False)
    case("index_put", randn(3, 4), tensor([0, 2, 0]), tensor([1, 1, 1]), randn(3), True)
    case("index_put", torch.zeros(2, 2).bool(), tensor([0, 1]), tensor([1]), tensor(True), False)
    case("bincount", torch.randint(5, (12,)), randn(12), 7)
    for mode in ["sum", "mean", "max"]:
        case("embedding_bag", randn(6, 2), tensor([0, 2, 1, 5, 1, 4, 3]), tensor([0, 3, 3, 4, 5]), mode)
        case("embedding_bag", randn(6, 2), tensor([[0, 2], [1, 1], [1, 5]]), tensor(0), mode)


def statistics() -> None:
    randn, tensor = torch.randn, torch.tensor
    odd = tensor([[1, NAN, 3, NAN], [2, 2, -INF, 2], [INF, 0, 0, 1]])
    for side in ["left", "right"]:
        case("searchsorted", tensor([-INF, 1, 1, 2, 5, INF]), tensor([[1, 0, 5], [INF, -INF, NAN]]), side)
        case("searchsorted", torch.randint(6, (2, 8)).sort()[0], torch.randint(-1, 7, (2, 5)), side)
        case("searchsorted", randn(0), randn(2), side)
    for op in ["cumprod", "cummax", "cummin", "median"]:
        case(op, randn(2, 5, 2), 1)
        case(op, tensor([[3, -2, 3, 1]]).int(), -1)
        case(op, tensor(2.0), 0)
        case(op, odd, 1, differentiates=op != "cumprod")
    case("cumprod", tensor([[2.0, 0, 3, 0, 5], [1, 2, 3, 0, 4]]), 1)
    case("cumprod", tensor([0, 1e30, 1e30, 1e30]), 0, differentiates=False)
    case("cumprod", randn(2, 0), 1)
    case("quantile", randn(3, 6), tensor([0, 0.3, 0.5, 1]), 1, True)
    case("quantile", randn(5, 2), tensor(0.8), 0, False)
    case("quantile", odd, tensor([0.5]), 1, False, differentiates=False)
    for p, width in [(0, 3), (0.5, 3), (1, 3), (2, 3), (2, 9), (3, 3), ("inf", 3)]:
        a, b = randn(2, 3, width), randn(2, width)
        b[0] = a[0, 0]
        case("cdist", a, b, p, differentiates=p != 0)
    case("cdist", randn(26, 9), randn(2, 9), 2)
    points = [-7.5, -2.25, -0.999, -1e-3, 1e-20, 0.3, 0.5, 1, 1.0001, 1.4616, 2, 7.9, 8, 31.7, 1e6, 1e30]
    for op, dtype in product(["lgamma", "digamma"], [torch.float32, torch.float64]):
        case(op, tensor(points[:2] + points[5:], dtype=dtype))
        case(op, tensor([*points[2:5], 0.0, -0.0, -1, -20, INF, -INF, NAN], dtype=dtype), differentiates=False)
    for dtype in [torch.float32, torch.float64]:
        case("erfinv", tensor([-0.999, -0.5, 0, 1e-20, 1e-4, 0.3, 0.9], dtype=dtype))
        case("erfinv", tensor([-1, 1, 1.5, -INF, NAN], dtype=dtype), differentiates=False)
    case("erfinv", tensor([1 - 2**-24]))
    case("lgamma", torch.arange(5))


def images() -> None:
    randn, tensor = torch.randn, torch.tensor
    for axis, size, step in [(1, 3, 2), (1, 2, 5), (1, 10, 1), (1, 11, 4), (0, 0, 1)]:
        case("unfold", randn(2, 11), axis, size, step)
    case("unfold2d", randn(1, 2, 4, 5), [2, 3], [2, 1], [1, 0], [1, 2])
    case("pixel_shuffle", randn(8, 2, 3), 2)
    case("pixel_unshuffle", randn(1, 2, 2, 4), 2)
    modes = [("nearest", False), ("nearest-exact", False), *product(["linear", "bicubic"], [False, True])]
    for (mode, aligns), goal in product(modes, [[7, 3], [2.0, 1.7], [1, 5]]):
        case("interpolate", randn(1, 1, 3, 5), goal, mode, aligns)
    case("interpolate", randn(2, 2, 1), [3], "linear", False)
    case("interpolate", randn(1, 1, 2, 2, 3), [3, 1, 4], "linear", True)
    case("interpolate", tensor([[[[1, INF], [NAN, 2]]]]), [3, 3], "nearest", False)
    for options in product(["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"], [False, True]):
        grid = randn(1, 2, 4, 2) * 1.5
        grid[0, 0, 0] = tensor([-1.0, 1.0])
        case("grid_sample", randn(1, 2, 3, 5), grid, *options)
    case("grid_sample", randn(2, 1, 2, 1, 3), randn(2, 1, 2, 2, 3), "bilinear", "reflection", True)


def matrices() -> None:
    tensor = torch.tensor
    for dtype, shape in [(torch.float32, (2, 4, 4)), (torch.float64, (5, 5)), (torch.float32, (1, 1))]:
        noise, b = torch.randn(shape, dtype=dtype), torch.randn(shape[-1], 2, dtype=dtype)
        a, definite = noise + 2 * torch.eye(shape[-1]).roll(1, 0), noise @ noise.mT + torch.eye(shape[-1])
        for op in ["inv", "det", "slogdet", "qr", "eigh", "svd"]:
            case(op, a)
        case("cholesky", definite + torch.full(shape, NAN).triu(1))
        case("cholesky_solve", b, definite)
        case("solve", a, b)
        case("solve", a, b[:, 0])
        for options in product([False, True], repeat=2):
            case("solve_triangular", definite, b, *options)
    for shape in [(2, 5, 3), (2, 4)]:
        for op in ["qr", "svd", "pinv"]:
            case(op, torch.randn(shape))
        case("lstsq", torch.randn(shape), torch.randn(*shape[:-1], 2))
    case("solve", torch.randn(3, 3) + 2 * torch.eye(3), torch.randn(2, 3, 1))
    singular = tensor([[1.0, 2, 3], [2, 4, 6], [1, 0, 1]])
    case("det", singular)
    case("slogdet", singular, differentiates=False)
    case("lstsq", singular, torch.randn(3, 1), differentiates=False)
    case("qr", tensor([[0.0, 1], [0, 2], [0, 3]]), differentiates=False)
    case("eigvalsh", tensor([[2.0, 0, 0], [0, -1, 0], [0, 0, 2]]), differentiates=False)
    case("pinv", torch.eye(3)[:, :2])
    for op, a in product(["svdvals", "pinv"], [singular, torch.zeros(3, 2)]):
        case(op, a, differentiates=False)
    for op in ["qr", "eigh", "svd", "slogdet"]:
        case(op, torch.randn(3, 3) * 1e25, differentiates=False)
    for op, empty in product(["cholesky", "inv", "det", "qr", "eigvalsh", "svdvals"], [(0, 0), (0, 2, 2)]):
        case(op, torch.zeros(empty), differentiates=False)


def signals() -> None:
    randn = torch.randn
    for shape, axis, dtype in [((2, 6), 1, torch.float32), ((7, 2), 0, torch.float64), ((1,), 0, torch.float32)]:
        a, b = randn(shape, dtype=dtype), randn(shape, dtype=dtype)
        case("fft", a, b, axis)
        case("ifft", a, b, axis)
        case("rfft", a, axis)
        for size in [5, 16]:
            case("irfft", a, b, size, axis)
    case("rfft", randn(70), 0)
    case("polar", torch.tensor([3, -1, 1e30, 0.5]), torch.tensor([4, 0, 1e30, -2]))
    case("stft", randn(2, 21), 8, 3, 8, "reflect", False)
    case("stft", randn(20), 7, 2, 4, "", True)
    case("stft", randn(6), 8, 4, 1, "constant", False)


def elementwise() -> None:
    tensor = torch.tensor
    for op in "asin acos atan sinh cosh asinh acosh atanh sinc hardswish hardsigmoid".split():
        inside = [1.001, 1.5, 30] if op == "acosh" else [-0.99, -0.3, 0, 1e-20, 1e-2, 0.7]
        outside = [] if op in ["asin", "acos", "atanh", "acosh"] else [-3.5, -2.5, 1.25, 4]
        case(op, tensor(inside + outside))
        case(op, tensor([x for x in inside + outside if x != 1e-20], dtype=torch.float64))
        odd = [-INF, -89.0, -3, -1, 1, 3, 89, INF, NAN] + ([] if op == "sinc" else [-1e30, 1e30])
        case(op, tensor(odd), differentiates=False)
    case("xlogy", tensor([0.0, 2, -1]), tensor([[3.0], [0.5]]))
    case("xlogy", tensor([0.0, 0, 0, 0, 1]), tensor([0, -1, INF, NAN, 0]), differentiates=False)
    case("logaddexp", tensor([0.0, 200, -200]), tensor([[1.0], [-INF]]))
    case("logaddexp", tensor([-INF, INF, NAN]), tensor([-INF, INF, 0]), differentiates=False)
    case("nan_to_num", tensor([NAN, INF, -INF, 2]), 0.5, 7.0, -8.0)
    case("nan_to_num", tensor([NAN, INF, -INF, 2]).half(), 0.0, None, None, differentiates=False)
    case("glu", torch.randn(4, 3), 0)
    case("full_like", torch.zeros(2, 1).int(), 7)


def arrangements() -> None:
    randn, tensor = torch.randn, torch.tensor
    case("meshgrid", randn(2), randn(3), randn(1))
    for count in [1, 2, 7]:
        case("linspace", randn(count), -1.5, 4.0)
    for parts_or_positions in [3, 9, [2, 1, -2, 20]]:
        case("tensor_split", randn(2, 7), parts_or_positions, 1)
    for times in [0, 1, 2, 5]:
        case("diff", randn(4, 2), times, 0)
    case("diff", tensor([True, True, False]), 1, 0)
    case("histc", tensor([-2, -1, 0, 0.2, 0.6, 1, 2, NAN]), 4, -1.0, 1.0, differentiates=False)
    case("histc", randn(3, 9), 5, 0.0, 0.0, differentiates=False)
    case("histc", torch.ones(3), 3, 0.0, 0.0, differentiates=False)
    case("baddbmm", randn(4), randn(2, 3, 5), randn(2, 5, 4), 0.5, -2.0)
    case("baddbmm", tensor(NAN), randn(1, 2, 2), randn(1, 2, 2), 0.0, 1.0, differentiates=False)
    case("index_copy", randn(2, 5), tensor([4, 0, 2]), randn(2, 3), 1)
    case("isin", tensor([[1, NAN, 3], [9, -INF, 0]]), tensor([3, NAN, -0.0, 1, 1]))
    case("isin", torch.arange(4), torch.arange(0))
    for side in ["left", "right"]:
        case("bucketize", tensor([[0, 1], [3, 9]]), tensor([1, 3, 5]), side)
    for size in [1, 3, 4]:
        case("adaptive_avg_pool1d", randn(1, 2, 8), size)


def options() -> None:
    randn, tensor = torch.randn, torch.tensor
    for size, norm in [(4, "forward"), (9, "ortho"), (6, "backward")]:
        case("fft_with", randn(2, 6), randn(2, 6), size, norm)
    for method in ["lower", "higher", "nearest", "midpoint"]:
        case("quantile_with", randn(2, 5), tensor([0, 0.125, 0.3, 0.375, 0.5, 1]), method)
    for mode, aligns, goal in product(["linear", "bicubic"], [False, True], [[3, 13], [0.3, 0.6]]):
        case("interpolate", randn(1, 1, 10, 7), goal, mode, aligns, True)
    graded = linalg.qr(randn(5, 3))[0] * tensor([3, 1, 1e-3])
    case("pinv_with_cutoff", graded, 0.01, differentiates=False)
    case("pinv_with_cutoff", randn(2, 4), 1e-6)
    case("lstsq_with_cutoff", graded, randn(5, 2), 0.01, differentiates=False)
    case("qr_complete", randn(2, 5, 2), differentiates=False)
    case("qr_complete", randn(2, 3))


def probabilities() -> None:
    randn, tensor = torch.randn, torch.tensor

    def positive(*shape: int) -> Tensor:
        return torch.rand(shape, dtype=torch.float64) * 3 + 0.2

    targets = tensor([[1, 1, 2], [3, 2, 0], [0, 0, 0]])
    for how in ["none", "mean", "sum"]:
        case("ctc_loss", randn(6, 3, 4), targets, tensor([6, 4, 3]), tensor([3, 2, 0]), 0, how, False)
    case("ctc_loss", randn(5, 1, 4).double(), tensor([[0, 2]]), tensor([5]), tensor([2]), 3, "sum", False)
    too_short = [randn(4, 3, 4), targets, tensor([3, 4, 0]), tensor([3, 2, 0]), 0, "none"]
    case("ctc_loss", *too_short, True)
    case("ctc_loss", *too_short, False, differentiates=False)
    case("distribution", randn(2, 3), randn(3), positive(3).float(), randn(3), positive(1).float(), "Normal")
    case("distribution", torch.rand(3), -torch.rand(3), torch.rand(3) + 1, tensor(-2.0), tensor(3.0), "Uniform")
    case("distribution", tensor([[0, 3], [2, 2]]), randn(2, 4), randn(4), "Categorical")
    case("distribution", tensor([0.0, 1, 1]), randn(3) * 4, randn(3), "Bernoulli")
    case("distribution", positive(2, 3), positive(3), positive(3), positive(3), positive(1), "Gamma")
    case("distribution", positive(3) / 4, positive(3), positive(3), positive(3), positive(3), "Beta")
    case("distribution", positive(2, 3).softmax(-1), positive(2, 3), positive(3), "Dirichlet")


def main() -> None:
    torch.manual_seed(0)
    for group in [scatters, statistics, images, matrices, signals, elementwise, arrangements, options, probabilities]:
        group()
    save_file(stored, Path(__file__).with_name("generated.safetensors"), {"cases": json.dumps(cases)})


if __name__ == "__main__":
    main()
