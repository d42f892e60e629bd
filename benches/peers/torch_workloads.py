"""benches/models/workloads.rs in eager PyTorch."""

from collections.abc import Callable

import batches
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, gelu, scaled_dot_product_attention
from torch_trainer import Trainer, initial, mlp, through

RATE = 1e-4


def mlp_loss(layers: nn.ModuleList, x: Tensor, y: Tensor) -> Tensor:
    return cross_entropy(through(layers, x), y)


def classifier(batch: int, *widths: int) -> Trainer:
    return Trainer(initial(mlp(*widths)), batches.labelled(batch, widths[0], widths[-1]), mlp_loss, RATE)


def ensemble() -> Trainer:
    def loss(members: nn.ModuleList, x: Tensor, y: Tensor) -> Tensor:
        return sum(mlp_loss(member, x, y) for member in members)

    members = nn.ModuleList(mlp(32, 64, 64, 8) for _ in range(256))
    return Trainer(initial(members), batches.labelled(64, 32, 8), loss, RATE)


def rollout() -> Trainer:
    def loss(policy: nn.Linear, features: Tensor, returns: Tensor) -> Tensor:
        action, total = returns.new_full([12], 1 / 12), returns.new_zeros([])
        for seen, earned in zip(features, returns, strict=True):
            weights = policy(torch.cat([seen, action])).tanh()
            weights = weights / weights.abs().sum()
            total = total + 1e-4 * (weights - action).abs().sum() - weights.dot(earned)
            action = weights
        return total

    return Trainer(initial(nn.Linear(524, 12)), batches.rollout(), loss, RATE)


def gpt_block() -> nn.ModuleDict:
    norms = {"norm1": nn.LayerNorm(256), "norm2": nn.LayerNorm(256)}
    widths = {"in_proj": (256, 768), "out_proj": (256, 256), "up": (256, 1024), "down": (1024, 256)}
    return nn.ModuleDict(norms | {field: nn.Linear(*pair) for field, pair in widths.items()})


def gpt_loss(model: nn.ModuleDict, ids: Tensor, labels: Tensor) -> Tensor:
    x = model.tokens(ids) + model.positions.weight[: ids.size(1)]
    for block in model.blocks:
        heads = block.in_proj(block.norm1(x)).unflatten(-1, (12, 64)).transpose(1, 2)
        attended = scaled_dot_product_attention(*heads.chunk(3, 1), is_causal=True)
        x = x + block.out_proj(attended.transpose(1, 2).flatten(2))
        x = x + block.down(gelu(block.up(block.norm2(x)), approximate="tanh"))
    return cross_entropy(model.head(model.norm(x)).flatten(0, 1), labels.flatten())


def gpt_model() -> nn.ModuleDict:
    layers = {
        "tokens": nn.Embedding(4096, 256),
        "positions": nn.Embedding(128, 256),
        "blocks": nn.ModuleList(gpt_block() for _ in range(4)),
        "norm": nn.LayerNorm(256),
        "head": nn.Linear(256, 4096),
    }
    return nn.ModuleDict(layers)


def gpt() -> Trainer:
    return Trainer(initial(gpt_model()), batches.gpt(), gpt_loss, RATE)


def resnet50() -> Trainer:
    # Imported here so that it adds nothing to the peak memory of the others.
    import torchvision

    def loss(model: nn.Module, images: Tensor) -> Tensor:
        logits = model(images)
        return (logits @ logits.T).sum()

    return Trainer(initial(torchvision.models.resnet50(num_classes=16)), batches.resnet50(), loss, RATE)


WORKLOADS: dict[str, Callable[[], Trainer]] = {
    "tiny": lambda: classifier(8, 16, 32, 4),
    "mlp": lambda: classifier(128, 784, 512, 256, 10),
    "gpt": gpt,
    "resnet50": resnet50,
    "ensemble": ensemble,
    "rollout": rollout,
}
