"""The benchmarks' models in PyTorch, under SparseAdam (which is lazy) or fused dense Adam. No TensorFlow is needed."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.click_data import FIELD_ROWS, HIDDEN, NUMBERS, WIDTH

Step = Callable[..., Any]


def single_table_step(rows: int, sparse: bool, device: str = "cpu") -> Step:
    """Without clipping, which SparseAdam cannot do."""
    table = _table(rows, 64, sparse, device)

    def loss(ids: Any, targets: Any) -> Any:
        return (table(ids).tanh().sum((1, 2)) - targets).square().mean()

    return _step(loss, [table.weight], [], sparse)


def click_step(sparse: bool, device: str = "cpu", rows: tuple[int, ...] = FIELD_ROWS, l2: float = 0.0) -> Step:
    vectors, weights = ([_table(n, width, sparse, device) for n in rows] for width in (WIDTH, 1))
    sizes = itertools.pairwise((len(rows) * WIDTH + NUMBERS, *HIDDEN))
    hidden = [layer for size in sizes for layer in (torch.nn.Linear(*size), torch.nn.ReLU())]
    deep = torch.nn.Sequential(*hidden, torch.nn.Linear(HIDDEN[-1], 1)).to(device)
    linear = torch.nn.Linear(NUMBERS, 1).to(device)

    def loss(ids: Any, numbers: Any, clicks: Any) -> Any:
        v, w = (torch.stack([table(ids[:, i]) for i, table in enumerate(kind)], 1) for kind in (vectors, weights))
        pairs = (v.sum(1).square() - v.square().sum(1)).sum(1, keepdim=True)
        logit = w.sum(1) + linear(numbers) + 0.5 * pairs + deep(torch.cat([v.flatten(1), numbers], 1))
        return torch.nn.functional.binary_cross_entropy_with_logits(logit, clicks)

    tables = [table.weight for table in (*vectors, *weights)]
    return _step(loss, tables, [*deep.parameters(), *linear.parameters()], sparse, l2)


def _table(rows: int, width: int, sparse: bool, device: str) -> Any:
    start = torch.empty(rows, width, device=device).uniform_(-0.05, 0.05)
    return torch.nn.Embedding.from_pretrained(start, freeze=False, sparse=sparse)


def _step(loss_of: Step, tables: list[Any], others: list[Any], sparse: bool, l2: float = 0.0) -> Step:
    if sparse:
        optimizers = [torch.optim.SparseAdam(tables, eps=1e-7)]
    else:  # the gradient of l2 * sum(w ** 2) is what PyTorch calls a weight decay of 2 * l2
        optimizers = [torch.optim.Adam(tables, eps=1e-7, weight_decay=2 * l2, fused=True)]
    optimizers += [torch.optim.Adam(others, eps=1e-7, fused=True)] if others else []

    def step(*batch: Any) -> Any:
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss = loss_of(*batch)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        return loss.detach()

    return step
