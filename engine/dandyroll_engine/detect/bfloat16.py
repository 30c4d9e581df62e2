"""Matrix products in bfloat16, which a processor with the instructions for it does four times as fast."""

import torch


class _Linear(torch.nn.Module):
    """Takes and gives float32, so that rounding errors do not add up from layer to layer."""

    def __init__(self, exact: torch.nn.Linear) -> None:
        super().__init__()
        self._weight, self._bias = exact.weight.detach().bfloat16(), exact.bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs = torch.nn.functional.linear(inputs.bfloat16(), self._weight).float()
        return outputs if self._bias is None else outputs + self._bias


def multiply_in_bfloat16(network: torch.nn.Module) -> None:
    """Does nothing where the processor would have to emulate it."""
    if torch.cpu._is_avx512_bf16_supported():
        for parent in list(network.modules()):
            for name, child in parent.named_children():
                if isinstance(child, torch.nn.Linear):
                    setattr(parent, name, _Linear(child))
