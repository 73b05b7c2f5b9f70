"""gemm-core inside PyTorch models. Importing this imports PyTorch."""

from gemm_core.torch.experts import register_experts
from gemm_core.torch.layers import Acceleration, accelerate, linear

__all__ = ["Acceleration", "accelerate", "linear", "register_experts"]
