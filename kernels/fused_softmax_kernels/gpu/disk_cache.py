"""Finds our entries in Triton's disk cache that are truncated, for example by a full disk."""

import json
import shutil
import struct
from pathlib import Path

import triton

# The offsets of a 64-bit ELF file's two header tables, then each table's entry size and count.
_ELF_HEADER = struct.Struct("<32x2Q6x4H")


def check_cubin(cubin: bytes) -> None:
    """The driver takes no length, so it would read past the end of a truncated binary."""
    program_offset, section_offset, program_size, program_count, section_size, section_count = (
        _ELF_HEADER.unpack_from(cubin.ljust(_ELF_HEADER.size, b"\xff"))
    )
    size = max(
        program_offset + program_size * program_count, section_offset + section_size * section_count
    )
    if len(cubin) < size:
        raise ValueError(f"a cached kernel binary is truncated to {len(cubin)} bytes")


def remove_damaged_entries(kernel_name: str) -> bool:
    """Deletes the damaged entries of `kernel_name`, and returns whether there were any."""
    has_removed = False
    for binary in Path(triton.knobs.cache.dir).glob(f"*/{kernel_name}.cubin"):
        try:
            check_cubin(binary.read_bytes())
            for metadata in binary.parent.glob("*.json"):
                json.loads(metadata.read_bytes())
        except ValueError:
            shutil.rmtree(binary.parent, ignore_errors=True)
            has_removed = True
    return has_removed
