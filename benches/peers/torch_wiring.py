"""benches/models/wiring.rs in eager PyTorch, one sample at a time as it is there. It has no twin of `tree_by_hand`."""

from collections.abc import Callable
from itertools import count

import measure
import torch
from hashed import floats, indices
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch_trainer import Trainer, initial, mlp, through

RATE = 1e-3
SAMPLES, WIDTH, WORDS, CLASSES = 16, 128, 1000, 5

# A word, or two subtrees.
Tree = int | tuple["Tree", "Tree"]


class Draws:
    def __init__(self, seed: int) -> None:
        self.state = seed

    def below(self, limit: int) -> int:
        self.state = (self.state * 6_364_136_223_846_793_005 + 1_442_695_040_888_963_407) % 2**64
        return (self.state >> 33) % limit

    def tensor_below(self, limit: int, size: int = 1) -> Tensor:
        return torch.tensor([self.below(limit) for _ in range(size)], device=measure.PLATFORM)

    def tree(self, leaves: int) -> Tree:
        if leaves == 1:
            return self.below(WORDS)
        left = 1 + self.below(leaves - 1)
        return self.tree(left), self.tree(leaves - left)


def drawing(model: nn.Module, loss: Callable[[nn.Module, Draws], Tensor]) -> Trainer:
    steps = count()
    return Trainer(initial(model), iter([()]), lambda model: loss(model, Draws(next(steps))), RATE)


def with_words(**modules: nn.Module) -> nn.ModuleDict:
    return nn.ModuleDict({"emb": nn.Embedding(WORDS, WIDTH), **modules, "out": nn.Linear(WIDTH, CLASSES)})


def constant(name: str, shape: list[int], classes: int | None = None) -> Tensor:
    array = floats(name, shape, 1) if classes is None else indices(name, shape, classes)
    return torch.from_numpy(array).to(measure.PLATFORM)


def tree() -> Trainer:
    def state(model: nn.Module, node: Tree) -> tuple[Tensor, Tensor]:
        if isinstance(node, int):
            gate, memory = model.leaf(model.emb(torch.tensor([node], device=measure.PLATFORM))).chunk(2, 1)
            return gate.sigmoid() * memory.tanh(), memory
        (left, left_memory), (right, right_memory) = (state(model, child) for child in node)
        write, candidate, keep_left, keep_right, read = model.inner(torch.cat([left, right], 1)).chunk(5, 1)
        memory = write.sigmoid() * candidate.tanh() + keep_left.sigmoid() * left_memory
        memory = memory + keep_right.sigmoid() * right_memory
        return read.sigmoid() * memory.tanh(), memory

    def loss(model: nn.Module, draws: Draws) -> Tensor:
        trees = [draws.tree(8 + draws.below(32)) for _ in range(SAMPLES)]
        roots = torch.cat([state(model, root)[0] for root in trees])
        return cross_entropy(model.out(roots), draws.tensor_below(CLASSES, SAMPLES))

    return drawing(with_words(leaf=nn.Linear(WIDTH, 2 * WIDTH), inner=nn.Linear(2 * WIDTH, 5 * WIDTH)), loss)


def ragged() -> Trainer:
    def loss(model: nn.Module, draws: Draws) -> Tensor:
        total = torch.zeros((), device=measure.PLATFORM)
        for _ in range(SAMPLES):
            state = total.new_zeros(1, WIDTH)
            for _ in range(8 + draws.below(32)):
                state = model.cell(model.emb(draws.tensor_below(WORDS)), state)
                total = total + cross_entropy(model.out(state), draws.tensor_below(CLASSES))
        return total / SAMPLES

    return drawing(with_words(cell=nn.GRUCell(WIDTH, WIDTH)), loss)


def modules() -> Trainer:
    def evaluate(model: nn.Module, depth: int, draws: Draws) -> Tensor:
        if depth == 0:
            return model.emb(draws.tensor_below(WORDS))
        choice = draws.below(len(model.unary) + len(model.binary))
        first = evaluate(model, depth - 1, draws)
        if choice < len(model.unary):
            return model.unary[choice](first).relu()
        return model.binary[choice - len(model.unary)](torch.cat([first, evaluate(model, depth - 1, draws)], 1)).tanh()

    def loss(model: nn.Module, draws: Draws) -> Tensor:
        losses = [cross_entropy(model.out(evaluate(model, 5, draws)), draws.tensor_below(CLASSES)) for _ in range(64)]
        return torch.stack(losses).mean()

    binary = nn.ModuleList(nn.Linear(2 * WIDTH, WIDTH) for _ in range(2))
    return drawing(with_words(unary=mlp(*[WIDTH] * 5), binary=binary), loss)


def dropped() -> Trainer:
    inputs, labels = constant("x", [256, WIDTH]), constant("y", [256], WIDTH)

    def loss(blocks: nn.Module, draws: Draws) -> Tensor:
        x = inputs
        for block in blocks.children():
            if draws.below(4) > 0:
                x = x + through(block, x)
        return cross_entropy(x, labels)

    return drawing(nn.ModuleList(mlp(WIDTH, 2 * WIDTH, WIDTH) for _ in range(24)), loss)


def adapters() -> Trainer:
    x, labels = constant("x", [64, 32, WIDTH]), constant("y", [64 * 32], CLASSES)

    def loss(model: nn.Module, draws: Draws) -> Tensor:
        owners, y = draws.tensor_below(len(model.down), len(x)), model.base(x)
        for number, (down, up) in enumerate(zip(model.down, model.up, strict=True)):
            rows = owners.eq(number).nonzero().squeeze(1)
            y.index_add_(0, rows, up(down(x.index_select(0, rows))), alpha=2.0)
        return cross_entropy(model.out(y.relu()).flatten(0, 1), labels)

    def layers(inputs: int, outputs: int) -> nn.ModuleList:
        return nn.ModuleList(nn.Linear(inputs, outputs, bias=False) for _ in range(16))

    base, out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)
    return drawing(nn.ModuleDict({"base": base, "down": layers(WIDTH, 8), "up": layers(8, WIDTH), "out": out}), loss)


WORKLOADS: dict[str, Callable[[], Trainer]] = {
    "tree": tree,
    "ragged": ragged,
    "modules": modules,
    "dropped": dropped,
    "adapters": adapters,
}
