"""How the benchmarks validate and time their implementations."""

from unittest import mock

import pytest
import torch

from bench.harness import validation
from bench.harness.records import Failure, Measurement, ResultLog, SkippedBaseline
from bench.harness.runner import BenchmarkRunner
from bench.harness.timing import RoundRobinTimer, Schedule, repeat_rounds
from bench.harness.workload import Case, Workload
from bench.scripts import test_speed as suite

CASE = Case("small", "softmax", (4, 8))


def make_runner(function, inputs, copy_count):
    runner = BenchmarkRunner(function, inputs, copy_count)
    runner.warm_up()
    return runner


def test_implementations_have_their_own_inputs_and_rotate_their_order():
    inputs, calls = {"x": torch.randn(4)}, []
    runners = {
        name: make_runner(lambda x, name=name: calls.append((name, x.data_ptr())), inputs, 2)
        for name in "abc"
    }
    timer, orders = RoundRobinTimer(runners, Schedule()), []
    for _ in range(4):
        start = len(calls)
        timer.run_round()
        orders.append("".join(dict.fromkeys(name for name, _ in calls[start:])))
    assert orders == ["abc", "bca", "cab", "abc"]
    addresses = {address for _, address in calls}
    assert len(addresses) == len(set(calls)) == 6 and inputs["x"].data_ptr() not in addresses


def test_in_place_implementation_is_never_timed_on_overwritten_input():
    inputs, is_intact = {"x": torch.randn(4)}, []

    def overwrite_input(x):
        is_intact.append(torch.equal(x, inputs["x"]))
        return x.zero_()

    timer = RoundRobinTimer({"ours": make_runner(overwrite_input, inputs, 3)}, Schedule())
    repeat_rounds(timer.run_round, 3)
    assert len(is_intact) > 3 and all(is_intact) and inputs["x"].all()


def test_inputs_are_restored_after_the_measurement():
    runner = make_runner(lambda x: x.mul_(2), {"x": torch.ones(4)}, 1)
    x, measured_x = runner.measure_batch(lambda call, _: (x := call(), x.clone()), 1)
    assert measured_x.tolist() == [2] * 4 and x.tolist() == [1] * 4


def compute_softmax(x):
    return x.softmax(1)


def raise_error(**_):
    raise RuntimeError("an illegal memory access was encountered")


@pytest.fixture
def log(tmp_path):
    return ResultLog(tmp_path / "results.jsonl")


def run_case(log, implementations, third_party_factories=None):
    inputs, factories = {"x": torch.randn(CASE.shape)}, third_party_factories or {}
    workload = Workload(inputs, implementations, factories, reference=compute_softmax)
    with mock.patch.object(suite, "make_workload", return_value=workload):
        suite.test_speed(mock.Mock(pedantic=repeat_rounds), CASE, log)


def test_our_incorrect_output_fails_the_case_and_skips_no_baseline(log):
    with pytest.raises(AssertionError, match="against float64"):
        run_case(log, {"ours": lambda x: x.softmax(0), "PyTorch": compute_softmax})
    assert [type(record) for record in log.read_records(Failure, SkippedBaseline)] == [Failure]


def test_failing_baselines_are_skipped_and_the_others_are_timed(log):
    factories = {
        "unavailable": raise_error,
        "unsupported": lambda: raise_error,
        "incorrect": lambda: lambda x: x.softmax(0),
        "correct": lambda: compute_softmax,
    }
    run_case(log, {"ours": compute_softmax}, factories)
    *skipped, measurement = log.read_records(SkippedBaseline, Measurement)
    assert [r.status for r in skipped] == [r.baseline for r in skipped] == list(factories)[:3]
    assert list(measurement.ratios) == ["correct"]


def test_baseline_that_corrupts_the_cuda_context_ends_the_process(monkeypatch, log):
    for module in validation, suite:
        monkeypatch.setattr(module, "synchronize", raise_error)
    with pytest.raises(pytest.exit.Exception, match="the CUDA context failed"):
        run_case(log, {"ours": compute_softmax, "compiled": raise_error})
    log.record_crash()
    records = log.read_records(Failure, SkippedBaseline)
    assert [record[:3] for record in records] == [(CASE, "compiled", "crashed")]


def test_tuning_sweep_varies_only_existing_fields():
    pytest.importorskip("triton")
    from bench.scripts.tuning_sweep import ALTERNATIVES, Tuning

    assert ALTERNATIVES.keys() <= set(Tuning._fields)
