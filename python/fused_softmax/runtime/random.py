"""Takes the random numbers for `sample` from a PyTorch generator."""

import threading
from typing import Any

import torch
from torch import Tensor

from fused_softmax_kernels.compile_lock import call_with_lock
from fused_softmax_kernels.signatures import RANDOM_BITS

_OUTPUTS_PER_COUNTER = 4  # of Philox. A CUDA generator's offset counts outputs.
_generator_lock = threading.RLock()


def draw_random_bits(x: Tensor, generator: torch.Generator | None) -> Tensor:
    """Returns one integer of `RANDOM_BITS` bits per row of `x`."""
    # torch.compile rejects a `generator` argument, even one that is None.
    source: dict[str, Any] = {} if generator is None else {"generator": generator}
    if x.is_cpu or x.is_cuda:
        return torch.randint(1 << RANDOM_BITS, x.shape[:-1], device=x.device, **source)
    # Another device's `randint` may have only 32 bits, as that of MPS does.
    high, low = torch.randint(1 << 27, (2, *x.shape[:-1]), device=x.device, **source)
    return (high << (RANDOM_BITS - 27)) ^ low


def is_capturing(x: Tensor) -> bool:
    """Whether a CUDA graph is being captured. The generator's state is then not on the host."""
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def reserve_counter(x: Tensor, generator: torch.Generator | None) -> tuple[int, int]:
    """Advances a CUDA generator by one Philox counter. Returns its key and that counter."""
    generator = generator or torch.cuda.default_generators[x.get_device()]
    offset = call_with_lock(_generator_lock, _advance_offset, generator)
    signed_seed = (generator.initial_seed() + 2**63) % 2**64 - 2**63
    return signed_seed, offset // _OUTPUTS_PER_COUNTER


def _advance_offset(generator: torch.Generator) -> int:
    offset = generator.get_offset()
    generator.set_offset(offset + _OUTPUTS_PER_COUNTER)
    return offset
