"""benches/models/research.rs in eager PyTorch.

Where the Rust has a loop that PyTorch's users would not write, this has what they use instead: nn.GRU for `gru`, and
torch.func.vmap for the samples of `dpsgd` and the tasks of `maml`.
"""

import re
from collections.abc import Callable, Sequence

import batches
import torch
import torch_unet
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss
from torch_trainer import Trainer, initial, mlp, through, through_weights
from torch_workloads import gpt_loss, gpt_model

RATE = 1e-3


def text_model(rnn: nn.RNNBase) -> nn.ModuleDict:
    return nn.ModuleDict({"emb": nn.Embedding(64, 64), "rnn": rnn, "out": nn.Linear(256, 64)})


def text_loss(model: nn.ModuleDict, symbols: Tensor, labels: Tensor) -> Tensor:
    states, _ = model.rnn(model.emb(symbols))
    return cross_entropy(model.out(states).flatten(0, 1), labels.flatten())


def lstm(lengths: int) -> Trainer:
    return Trainer(initial(text_model(nn.LSTM(64, 256, batch_first=True))), batches.text(lengths), text_loss, RATE)


def gru() -> Trainer:
    def name_in_rust(name: str) -> str:
        return re.sub(r"rnn\.(weight|bias)_(ih|hh)_l0", r"\2.\1", name)

    model = text_model(nn.GRU(64, 256, batch_first=True))
    return Trainer(initial(model, name_in_rust), batches.text(1), text_loss, RATE)


def every_expert(experts: nn.ModuleList, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    gates, mixed = x.new_zeros(len(x), len(experts)).scatter_add(1, chosen, weights), torch.zeros_like(x)
    for expert, gate in zip(experts, gates.split(1, 1), strict=True):
        mixed += through(expert, x) * gate
    return mixed


def routed(experts: nn.ModuleList, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    counts = chosen.flatten().bincount(minlength=len(experts)).tolist()
    weights, mixed = weights.view(-1, 1), torch.zeros_like(x)
    for expert, places in zip(experts, chosen.flatten().argsort(stable=True).split(counts), strict=True):
        rows = places // 2
        mixed.index_add_(0, rows, through(expert, x.index_select(0, rows)) * weights.index_select(0, places))
    return mixed


def moe(mix: Callable[[nn.ModuleList, Tensor, Tensor, Tensor], Tensor]) -> Trainer:
    def loss(model: nn.ModuleDict, tokens: Tensor, targets: Tensor) -> Tensor:
        x = model.inp(tokens)
        best, chosen = model.gate(x).topk(2, -1)
        return mse_loss(mix(model.experts, x, chosen, best.softmax(-1)), targets)

    experts = nn.ModuleList(mlp(128, 256, 128) for _ in range(32))
    model = nn.ModuleDict({"inp": nn.Linear(128, 128), "gate": nn.Linear(128, 32), "experts": experts})
    return Trainer(initial(model), batches.moe(), loss, RATE)


class PrivateTrainer(Trainer):
    """Clips each sample's gradient. Its loss takes the list of parameters, and one sample."""

    def differentiate(self, batch: Sequence[Tensor]) -> Tensor:
        parameters = list(self.model.parameters())
        weights = [parameter.detach() for parameter in parameters]
        gradients, losses = torch.vmap(lambda *sample: torch.func.grad_and_value(self.loss)(weights, *sample))(*batch)
        rows = [gradient.flatten(1) for gradient in gradients]
        norms = sum(torch.linalg.vector_norm(row, dim=1).square() for row in rows).sqrt()
        scales = (norms + 1e-6).reciprocal().clamp_max(1.0)
        for parameter, row in zip(parameters, rows, strict=True):
            total = (scales @ row).view_as(parameter)
            # The noise is drawn, but has a scale of 0 so that losses can be compared.
            parameter.grad = total.add_(torch.randn_like(total), alpha=0.0).div_(len(losses))
        return losses.mean()


def dpsgd() -> Trainer:
    def sample_loss(weights: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
        return cross_entropy(through_weights(weights, x.unsqueeze(0)), y.unsqueeze(0))

    return PrivateTrainer(initial(mlp(784, 128, 10)), batches.dpsgd(), sample_loss, RATE)


def maml() -> Trainer:
    def error(weights: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
        return (through_weights(weights, x) - y).square().mean()

    def adapted_error(weights: list[Tensor], support: Sequence[Tensor], query: Sequence[Tensor]) -> Tensor:
        for _ in range(5):
            gradients = torch.func.grad(error)(weights, *support)
            weights = [weight.sub(gradient, alpha=0.01) for weight, gradient in zip(weights, gradients, strict=True)]
        return error(weights, *query)

    def loss(layers: nn.ModuleList, *tasks: Tensor) -> Tensor:
        return torch.vmap(adapted_error, (None, 0, 0))(list(layers.parameters()), tasks[:2], tasks[2:]).mean()

    return Trainer(initial(mlp(1, 40, 40, 1)), batches.maml(), loss, RATE)


class AveragingTrainer(Trainer):
    """Also keeps a running average of the weights."""

    def __init__(self, model: nn.Module, data: batches.Batches, loss: Callable[..., Tensor], rate: float) -> None:
        super().__init__(model, data, loss, rate)
        self.weights = [parameter.detach() for parameter in model.parameters()]
        self.average = [weight.clone() for weight in self.weights]
        self.update_average = torch.optim.swa_utils.get_ema_multi_avg_fn(0.999)

    def step(self) -> float:
        loss = super().step()
        self.update_average(self.average, self.weights, None)
        return loss


def unet() -> Trainer:
    return AveragingTrainer(initial(torch_unet.model()), batches.unet(), torch_unet.loss, RATE)


def gnn(is_changing: bool) -> Trainer:
    def loss(model: nn.Module, x: Tensor, labels: Tensor, sources: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        if is_changing:
            sources, targets = sources % len(x), targets % len(x)
        for own, message in zip(model.own, model.msg, strict=True):
            # In place, since the messages take 26 MB.
            messages = message(x).index_select(0, sources).mul_(weights)
            x = own(x).index_add_(0, targets, messages).relu_()
        return cross_entropy(model.out(x), labels)

    model = nn.ModuleDict({"own": mlp(64, 64, 64, 64), "msg": mlp(64, 64, 64, 64), "out": nn.Linear(64, 8)})
    return Trainer(initial(model), batches.gnn_var() if is_changing else batches.gnn(), loss, RATE)


def gpt_var() -> Trainer:
    def name_in_rust(name: str) -> str:
        name = re.sub(r"(in|out)_proj", r"attention.\1_proj", name).replace("in_proj.", "in_proj_")
        return name.replace("positions.weight", "positions")

    return Trainer(initial(gpt_model(), name_in_rust), batches.gpt_var(), gpt_loss, RATE)


def rec() -> Trainer:
    def loss(model: nn.ModuleDict, users: Tensor, items: Tensor, ratings: Tensor) -> Tensor:
        return mse_loss((model.user(users) * model.item(items)).sum(-1), ratings)

    model = nn.ModuleDict({"user": nn.Embedding(1_000_000, 32), "item": nn.Embedding(10_000, 32)})
    return Trainer(initial(model), batches.rec(), loss, RATE)


WORKLOADS: dict[str, Callable[[], Trainer]] = {
    "lstm": lambda: lstm(1),
    "lstm_var": lambda: lstm(64),
    "gru": gru,
    "moe": lambda: moe(every_expert),
    "moe_routed": lambda: moe(routed),
    "dpsgd": dpsgd,
    "maml": maml,
    "unet": unet,
    "gnn": lambda: gnn(is_changing=False),
    "gnn_var": lambda: gnn(is_changing=True),
    "gpt_var": gpt_var,
    "rec": rec,
}
