"""Converts DTensor arguments to each rank's local tensors, and local results to DTensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from fused_softmax_kernels.signatures import Role, RowStats, get_roles

from ..ops.vocab_parallel import ALL_CLASSES, ClassShard


def _get_sharded_axis(placement: Placement, ndim: int) -> int | None:
    return placement.dim % ndim if type(placement) is Shard else None


def replicate_tensor(t: Tensor) -> Tensor:
    assert isinstance(t, DTensor)
    return t.redistribute(placements=[Replicate()] * t.device_mesh.ndim)


class Shards:
    """The placement of the logits, which a linear function never materializes.

    Mesh dimension `i` shards dimension `axes[i]` of the logits, or none if that is None. The first
    of `tensors` is the logits, or the input of the layer that has `linear_weight`. A plain tensor
    counts as replicated.
    """

    def __init__(
        self,
        tensors: Sequence[Any],
        dim: int,
        linear_weight: Tensor | None = None,
        gather_classes: bool = False,
    ) -> None:
        self.mesh: DeviceMesh = next(t for t in tensors if isinstance(t, DTensor)).device_mesh
        self.dim = dim
        x = self._to_dtensor(tensors[0])
        self.shape = list(x.shape)
        self.axes = [_get_sharded_axis(placement, x.ndim) for placement in x.placements]
        if linear_weight is not None:
            weight = self._to_dtensor(linear_weight)
            self.shape[dim] = weight.shape[0]
            self.axes = [
                dim if _get_sharded_axis(placement, 2) == 0 else None if axis == dim else axis
                for axis, placement in zip(self.axes, weight.placements, strict=True)
            ]
        # Statistics are exchanged in one process group, so further class sharding is gathered.
        class_dims = [i for i, axis in enumerate(self.axes) if axis == dim]
        self.class_mesh_dim = None if gather_classes or not class_dims else class_dims.pop(0)
        self.axes = [None if i in class_dims else axis for i, axis in enumerate(self.axes)]

    def get_class_shard(self) -> ClassShard:
        if self.class_mesh_dim is None:
            return ALL_CLASSES
        class_count, group = self.shape[self.dim], self.mesh.get_group(self.class_mesh_dim)
        shard_size = -(-class_count // self.mesh.size(self.class_mesh_dim))
        first_class = min(shard_size * self.mesh.get_local_rank(self.class_mesh_dim), class_count)
        return ClassShard(group.group_name, first_class, class_count)

    def to_local[AnyRecord: tuple[Any, ...]](self, record: AnyRecord) -> AnyRecord:
        cls: Any = type(record)
        fields = zip(record, get_roles(cls).values(), strict=True)
        return cls(*[None if t is None else self._to_local_tensor(t, role) for t, role in fields])

    def wrap_elements(self, t: Tensor) -> Tensor:
        """Wraps a result that has the logits' dimensions."""
        shape = list(self.shape)
        if self.class_mesh_dim is None:
            shape[self.dim] = t.shape[self.dim]
        return self._from_local(t, self._get_placements(Role.ELEMENT), shape)

    def wrap_rows(self, t: Tensor) -> Tensor:
        """Wraps a result that has one value per row, or several in a last dimension."""
        rows = self.shape[: self.dim] + self.shape[self.dim + 1 :]
        return self._from_local(t, self._get_placements(Role.ROW), [*rows, *t.shape[len(rows) :]])

    def wrap_stats(self, stats: RowStats) -> RowStats:
        """The scalar fields of `stats` must be sums over rows."""

        def wrap_field(t: Tensor | None, role: Role) -> Any:
            if t is None:
                return None
            return self.sum_over_rows(t) if role is Role.SCALAR else self.wrap_rows(t)

        return RowStats(*map(wrap_field, stats, get_roles(RowStats).values()))

    def sum_over_classes(self, t: Tensor) -> Tensor:
        """Sums `t`, which has size 1 in the class dimension, over the class shards."""
        shape = list(self.shape)
        shape[self.dim] = self.mesh.size(self.class_mesh_dim)
        partial_sums = self._from_local(t, self._get_placements(Role.ELEMENT), shape)
        return self._to_local_tensor(partial_sums.sum(self.dim), Role.ROW).unsqueeze(self.dim)

    def sum_over_rows(self, t: Tensor) -> Tensor:
        """Sums the scalar `t` over the ranks that have different rows."""
        row_dims = [i for i, axis in enumerate(self.axes) if axis not in (None, self.dim)]
        placements = [Shard(i) if i in row_dims else Replicate() for i in range(self.mesh.ndim)]
        shape = [size if i in row_dims else 1 for i, size in enumerate(self.mesh.shape)]
        partial_sums = self._from_local(t.reshape([1] * len(shape)), placements, shape)
        return replicate_tensor(partial_sums).sum()

    def _to_dtensor(self, t: Tensor) -> DTensor:
        if isinstance(t, DTensor):
            return t
        return DTensor.from_local(t, self.mesh, [Replicate()] * self.mesh.ndim, run_check=False)

    def _get_placements(self, role: Role) -> list[Placement]:
        def get_placement(axis: int | None) -> Placement:
            if axis is None:
                return Replicate()
            if role is Role.ELEMENT:
                return Shard(axis)
            if role is Role.CLASS:
                return Shard(0) if axis == self.dim else Replicate()
            return Replicate() if axis == self.dim else Shard(axis - (axis > self.dim))

        return [get_placement(axis) for axis in self.axes]

    def _to_local_tensor(self, t: Tensor, role: Role) -> Tensor:
        """An input that is replicated where the logits are sharded has a partial gradient."""
        redistributed = self._to_dtensor(t).redistribute(placements=self._get_placements(role))
        return redistributed.to_local(
            grad_placements=[
                Partial() if axis is not None and placement.is_replicate() else placement
                for axis, placement in zip(self.axes, redistributed.placements, strict=True)
            ]
        )

    def _from_local(self, t: Tensor, placements: Sequence[Placement], shape: list[int]) -> DTensor:
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(
            t, self.mesh, placements, run_check=False, shape=torch.Size(shape), stride=stride
        )
