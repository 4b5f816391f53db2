"""The sampling baselines draw from the same classes as `sample`, so their times are comparable."""

import pytest
import torch

from bench.harness.workload import Case
from bench.workloads.cases import SAMPLING_FILTERS
from bench.workloads.implementations import make_workload

# Every filter removes some classes. The least likely class is expected 39 times in 20,000 draws.
LOGITS = torch.linspace(0, -2.4, 80)


@pytest.mark.parametrize("filter_name", SAMPLING_FILTERS)
def test_baselines_keep_the_same_classes(filter_name):
    pytest.importorskip("transformers")
    workload = make_workload(Case("sampling", f"{filter_name}, randn", (1, len(LOGITS))))
    warpers = workload.third_party_factories["transformers"]()
    x = LOGITS.repeat(20_000, 1)
    ours, *baselines = (f(x=x).unique() for f in (*workload.implementations.values(), warpers))
    assert (len(ours) == len(LOGITS)) == (filter_name == "no filter")
    assert [drawn.tolist() for drawn in baselines] == [ours.tolist()] * 2
