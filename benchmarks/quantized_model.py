"""A real model's loss with 4-bit weights: `python -m benchmarks.quantized_model`. A CPU will do."""

import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gemm_core import Int4Matrix, gemm

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PARAGRAPH = (
    "The river rises in the hills north of the town, and for most of the year it is shallow enough "
    "to cross on foot. In spring the melting snow fills it to the top of its banks, and farmers "
    "move their sheep to higher ground. A stone bridge was built there in the eighteenth century, "
    "after the wooden one had been swept away for the third time. It still carries the only road "
    "to the coast, although heavy lorries must now take turns to cross it."
)


class Int4Linear(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, linear: Any, group: int | None) -> None:
        super().__init__()
        self.weight, self.bias = Int4Matrix.quantize(linear.weight.T, group), linear.bias

    def forward(self, x: Any) -> Any:
        return gemm(x, self.weight, bias=self.bias)


def quantized(model: Any, group: int | None) -> Any:
    """All linear layers but the output one, which shares its weight with the embedding."""
    model = copy.deepcopy(model)
    for name, layer in list(model.model.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            model.model.set_submodule(name, Int4Linear(layer, group))
    return model


def main() -> None:
    original = AutoModelForCausalLM.from_pretrained(_MODEL, dtype=torch.float32)
    words = AutoTokenizer.from_pretrained(_MODEL)(_PARAGRAPH, return_tensors="pt").input_ids
    with torch.no_grad():
        print(f"{words.numel()} tokens, original: {original(words, labels=words).loss:.3f}")
        for group in (32, 64, 128, None):
            print(f"group {group}: {quantized(original, group)(words, labels=words).loss:.3f}")


main()
