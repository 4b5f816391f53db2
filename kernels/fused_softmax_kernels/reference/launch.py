"""The decompositions as the "torch" backend: each result is copied into the kernel's output."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import signatures
from ..signatures import CompileFlags, Kernel, Record, RequestedStats, RowStats, SavedStats, Scalars
from . import divergence, row_stats, select, softmax, weighted_sum


class Launch:
    checks_targets = checks_settings = False
    scratch: Sequence[tuple[int, torch.dtype]] = ()

    def __init__(
        self, kernel: Kernel, dim: int, records: Sequence[Any], flags: CompileFlags
    ) -> None:
        self.kernel, self.dim, self.flags = kernel, dim, flags
        self.presence = [[t is not None for t in record] for record in records]
        self.decomposition = {
            signatures.SOFTMAX_FORWARD: self._softmax_forward,
            signatures.SOFTMAX_BACKWARD: self._softmax_backward,
            signatures.ROW_STATS_FORWARD: self._row_stats_forward,
            signatures.ROW_STATS_BACKWARD: self._row_stats_backward,
            signatures.DIVERGENCE_FORWARD: self._divergence_forward,
            signatures.DIVERGENCE_BACKWARD: self._divergence_backward,
            signatures.LOSS_AND_GRADS: self._loss_and_grads,
            signatures.DIVERGENCE_AND_GRADS: self._divergence_and_grads,
            signatures.TOPK: self._topk,
            signatures.SAMPLE: self._sample,
            signatures.FILTERED_SOFTMAX: self._filtered_softmax,
            signatures.WEIGHTED_SUM: self._weighted_sum,
        }[kernel]

    def run(self, tensors: Sequence[Tensor], scalars: Scalars) -> None:
        operands = iter(tensors)
        records: list[Any] = [
            record(*[next(operands) if is_present else None for is_present in fields])
            for record, fields in zip(self.kernel.records.values(), self.presence, strict=True)
        ]
        for out, result in zip(records[-1], self.decomposition(records, scalars), strict=True):
            if out is not None:
                out.copy_(result)

    def _softmax_forward(self, records: Sequence[Any], scalars: Scalars) -> Record:
        logits, out = records
        return (softmax.softmax_forward(logits, self.dim, scalars, self.flags.log, out.y.dtype),)

    def _softmax_backward(self, records: Sequence[Any], scalars: Scalars) -> Record:
        return softmax.softmax_backward(records[0], self.dim, scalars, self.flags.log)

    def _row_stats_forward(self, records: Sequence[Any], scalars: Scalars) -> Record:
        logits, labels, out = records
        requested_stats = RequestedStats._make(
            getattr(out, name) is not None for name in RequestedStats._fields
        )
        return row_stats.row_stats_forward(
            logits, labels, self.dim, scalars, requested_stats, self.flags
        )

    def _row_stats_backward(self, records: Sequence[Any], scalars: Scalars) -> Record:
        logits, labels, stats, grads, _ = records
        return row_stats.row_stats_backward(
            logits, labels, stats, grads, self.dim, scalars, self.flags
        )

    def _loss_and_grads(self, records: Sequence[Any], scalars: Scalars) -> Record:
        logits, labels, grads, out = records
        stats = RowStats._make(self._row_stats_forward((logits, labels, out), scalars))
        saved = SavedStats(stats.max_logit, stats.sum_exp_m1, stats.target_prob_sum)
        return *self._row_stats_backward((logits, labels, saved, grads, out), scalars), *stats

    def _divergence_and_grads(self, records: Sequence[Any], scalars: Scalars) -> Record:
        pair, grads, out = records
        stats = divergence.divergence_forward(pair, self.dim, scalars)
        return *self._divergence_backward((pair, stats, grads, out), scalars), stats.divergence

    def _divergence_forward(self, records: Sequence[Any], scalars: Scalars) -> Record:
        return divergence.divergence_forward(records[0], self.dim, scalars, records[1])

    def _divergence_backward(self, records: Sequence[Any], scalars: Scalars) -> Record:
        pair, stats, grads, _ = records
        return divergence.divergence_backward(pair, stats, grads.divergence, self.dim, scalars)

    def _topk(self, records: Sequence[Any], scalars: Scalars) -> Record:
        return select.topk(records[0], scalars)

    def _sample(self, records: Sequence[Any], scalars: Scalars) -> Record:
        logits, filters, random, _ = records
        return select.sample(logits, filters, random, scalars)

    def _filtered_softmax(self, records: Sequence[Any], scalars: Scalars) -> Record:
        logits, filters, out = records
        return (select.filtered_softmax(logits, filters, scalars, self.flags.log, out.y.dtype),)

    def _weighted_sum(self, records: Sequence[Any], scalars: Scalars) -> Record:
        return weighted_sum.weighted_sum(records[0], self.dim)
