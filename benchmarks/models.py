"""A training step of GPT-2, before and after `accelerate`. It needs transformers."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from benchmarks.shapes import Row
from benchmarks.timing import call_times
from gemm_core.torch import accelerate


class _Trainer:
    def __init__(self, model: Any, batches: Any, compiled: bool = False) -> None:
        self.forward = torch.compile(model) if compiled else model
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
        self.batches = batches

    def step(self, number: int) -> Any:
        """Every model sees the same batch, and the same dropout, at the same step."""
        torch.manual_seed(number)
        words = self.batches[number % len(self.batches)]
        loss = self.forward(input_ids=words, labels=words).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


def _compare(vocabulary: int, compiled: bool) -> Iterator[Row]:
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("cuda"):
        original = (
            GPT2LMHeadModel(GPT2Config(vocab_size=vocabulary, use_cache=False)).bfloat16().train()
        )
        # Skewed, so that there is something to learn.
        batches = (torch.rand(20, 16, 1024) ** 8 * 50257).long()
    faster = copy.deepcopy(original)
    layers = accelerate(faster).layers
    trainers = {"eager": _Trainer(original, batches), "accelerate": _Trainer(faster, batches)}
    if compiled:
        trainers["torch.compile"] = _Trainer(copy.deepcopy(original), batches, compiled=True)

    losses, peaks = {}, {}
    for name, trainer in trainers.items():
        losses[name] = torch.stack([trainer.step(number) for number in range(20)]).double()
        torch.cuda.reset_peak_memory_stats()
        trainer.step(0)
        peaks[name] = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    times = call_times({name: partial(each.step, 0) for name, each in trainers.items()}, 2, 8)
    for name, time in times.items():
        yield {
            "vocabulary": vocabulary,
            "way": f"{name} ({', '.join(layers) or 'no layer'})" if name == "accelerate" else name,
            "ms": time / 1e3,
            "speed-up": times["eager"] / time,
            "loss": f"{losses[name][0]:.2f} to {losses[name][-1]:.2f}",
            "largest gap in loss": f"{(losses[name] / losses['eager'] - 1).abs().max():.3%}",
            "peak memory, MiB more": round((peaks[name] - peaks["eager"]) / 2**20),
        }


def gpt2() -> Iterator[Row]:
    yield from _compare(50257, compiled=True)
    yield from _compare(50304, compiled=False)
