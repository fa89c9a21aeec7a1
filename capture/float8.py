"""Linear layers that multiply in float8, scaled per token and per output channel."""

import torch
from torch import Tensor, nn

from chiscope.configs.errors import UserError

_FLOAT8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_FLOAT8).max


class Float8Linear(nn.Module):
    weight: Tensor
    scale: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight, scale = _quantize(linear.weight)
        self.register_buffer("weight", weight)
        self.register_buffer("scale", scale.view(1, -1))
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        rows, scale = _quantize(x.reshape(-1, x.shape[-1]))
        if x.is_cuda:
            y = torch._scaled_mm(rows, self.weight.T, scale, self.scale, out_dtype=torch.bfloat16)
        else:  # the same rounding with no gain in speed, to see the drift without a GPU
            y = (rows.float() @ self.weight.float().T * scale * self.scale).bfloat16()
        y = y.to(x.dtype).view(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias


def use_float8(blocks: nn.Module, device: torch.device) -> None:
    """Replaces the linear layers whose shapes the float8 kernels take."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise UserError(f"precision: {torch.cuda.get_device_name(device)} has no float8 units.")
    names = [
        name
        for name, module in blocks.named_modules()
        if type(module) is nn.Linear and module.in_features % 16 == module.out_features % 16 == 0
    ]
    if not names:
        raise UserError("precision: this model has no linear layer that can run in float8.")
    for name in names:  # one at a time, so that each original is freed before the next
        blocks.set_submodule(name, Float8Linear(blocks.get_submodule(name)))  # type: ignore[arg-type]


def _quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    scale = rows.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / _LARGEST
    return (rows.float() / scale).clamp(-_LARGEST, _LARGEST).to(_FLOAT8), scale
