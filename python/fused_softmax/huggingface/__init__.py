"""The fused loss and sampling for Hugging Face's language models."""

from .patch import PatchState, patch, unpatch

__all__ = ["patch", "unpatch"]

_Patch = PatchState  # its name in pickles of format 1
