"""The experts of a transformers model, on `grouped_gemm`."""

from typing import Any

import torch

from gemm_core.dispatch.signature import MatmulParams
from gemm_core.torch.grouped import through_operator

_NAME = "gemm_core"
_SILUS = ("SiLU", "SiLUActivation")


def register_experts() -> str:
    """Offer `grouped_gemm` to transformers 5, and return the `experts_implementation` to name."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register(_NAME, _experts)
    return _NAME


def _has_plain_swiglu(module: Any) -> bool:
    """A model may have a gate of its own, as gpt-oss has."""
    is_default = module._apply_gate.__name__ == "_default_apply_gate"
    return is_default and type(module.act_fn).__name__ in _SILUS


def _experts(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    # An index past the last expert is another rank's. Its rows sort last, and so come out as zeros.
    experts, order = top_k_index.reshape(-1).sort(stable=True)
    numbers = torch.arange(module.num_experts, device=experts.device, dtype=experts.dtype)
    ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)

    def project(rows: Any, name: str, activation: str | None = None) -> Any:
        weight = getattr(module, name)
        weight = weight if module.is_transposed else weight.mT
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        # As transformers' own grouped experts do.
        rows = rows if torch.is_autocast_enabled(rows.device.type) else rows.to(weight.dtype)
        arrays = {"a": rows, "b": weight, "ends": ends, "bias": bias, "out": None}
        return through_operator(arrays, MatmulParams(activation=activation), None, None)

    rows = hidden_states[order // top_k_index.shape[-1]]
    if not getattr(module, "has_gate", True):
        rows = module.act_fn(project(rows, "up_proj"))
    elif _has_plain_swiglu(module):
        rows = project(rows, "gate_up_proj", "swiglu")
    else:
        rows = module._apply_gate(project(rows, "gate_up_proj"))
    rows = project(rows, "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        is_ours = (experts < module.num_experts).unsqueeze(-1)
        known = experts.clamp(max=module.num_experts - 1)
        rows = module._apply_post_expert_norm(rows, known) * is_ours
    rows = torch.empty_like(rows).index_copy(0, order, rows).unflatten(0, top_k_index.shape)
    return (rows * top_k_weights.unsqueeze(-1)).sum(dim=1).to(hidden_states.dtype)
