"""Four gloo processes on loopback. Each `check_` function is a test that all of them run."""

import copy
import importlib.util
import multiprocessing
import os
import sys
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import fused_softmax as fs
from support.reference import as_stats_tuple, make_logits, make_targets

RANK_COUNT = 4
OPTIONS = {"label_smoothing": 0.1, "softcap": 9.0, "z_loss": 0.01}


def assert_matches_single_process(function, mesh, tensors, placements):
    """Compares results and gradients. A tensor whose placements are None is not distributed."""

    def gather_tensor(t):
        return t.full_tensor() if isinstance(t, DTensor) else t

    def run_function(leaves):
        results = function(*leaves)
        results = [gather_tensor(t) for t in (results if isinstance(results, tuple) else [results])]
        total = sum(t.sin().sum() for t in results if t.requires_grad)
        return results, [
            gather_tensor(g)
            for g in torch.autograd.grad(total, [t for t in leaves if t.requires_grad])
        ]

    distributed = [
        t if p is None else distribute_tensor(t.detach(), mesh, p).requires_grad_(t.requires_grad)
        for t, p in zip(tensors, placements, strict=True)
    ]
    with fs.backend("torch"):  # or every rank would compile the same kernels
        expected = run_function(tensors)
    assert_close(run_function(distributed), expected, equal_nan=True)


def generate_layouts(mesh_1d, mesh_2d):
    """Yields each mesh with the placements of `(rows, classes)` logits.

    Each shard shape compiles a new kernel, so the row-sharded layouts use the torch backend.
    """
    yield mesh_1d, [Shard(1)]
    with fs.backend("torch"):
        yield mesh_1d, [Shard(0)]
        yield mesh_2d, [Shard(0), Shard(1)]


def check_losses(mesh_1d, mesh_2d):
    def select_backend(class_count, reduction="mean"):
        """The collectives are the same on every backend, so only one case compiles kernels."""
        return nullcontext() if (class_count, reduction) == (38, "mean") else fs.backend("torch")

    for mesh, placements in generate_layouts(mesh_1d, mesh_2d):
        for class_count in 38, 3:  # uneven; with 3, one of four shards is empty
            x = make_logits(7, class_count).double().requires_grad_()
            weight, temperature = (
                torch.rand(class_count).double(),
                torch.tensor(1.3).double().requires_grad_(),
            )
            for target in make_targets(x), torch.rand_like(x).requires_grad_():
                for reduction in "mean", "sum", "none":
                    with select_backend(class_count, reduction):
                        assert_matches_single_process(
                            lambda x, t, w, T, r=reduction: fs.cross_entropy(
                                x, t, w, temperature=T, reduction=r, **OPTIONS
                            ),
                            mesh,
                            [x, target, weight, temperature],
                            [placements, None, None, None],
                        )
                with select_backend(class_count):
                    assert_matches_single_process(
                        fs.softmax_with_cross_entropy, mesh, [x, target], [placements, None]
                    )


def check_other_functions(mesh_1d, mesh_2d):
    x, mask = make_logits(7, 38).double().requires_grad_(), torch.rand(7, 38) < 0.7
    mask[:, :10], mask[0], target = False, False, torch.tensor([-100, *[20] * 6])
    mask[1:, 20] = True
    functions = [
        lambda x: fs.softmax(x, mask=mask, temperature=2.0),
        lambda x: fs.log_softmax(x, 0),
        lambda x: fs.logsumexp(x, 1, keepdim=True),
        lambda x: tuple(fs.topk(x)),
        lambda x: tuple(fs.topk(x, 3)),
        lambda x: (x.sum(), *fs.sample(x, top_k=1, mask=mask | ~mask.any(1, True))),
        lambda x: as_stats_tuple(fs.token_stats)(x, target, mask=mask, temperature=0.7),
        lambda x: as_stats_tuple(fs.token_stats)(x, target, mask=mask, temperature=0.7)[1].mul_(2),
    ]
    for mesh, placements in generate_layouts(mesh_1d, mesh_2d):
        for function in functions:
            assert_matches_single_process(function, mesh, [x], [placements])


def check_edge_cases(mesh_1d, mesh_2d):
    x = torch.full((5, 8), -torch.inf)
    x[0, [0, 7]], x[1, [2, 5]], x[2], x[3, 6] = torch.tensor([20.0, 0]), 1e8, torch.nan, 1
    target = torch.tensor([0, 5, -100, 0, 1])
    sharded = distribute_tensor(x, mesh_1d, [Shard(1)]).requires_grad_()
    loss = fs.cross_entropy(sharded, target, reduction="none").full_tensor()
    expected = torch.tensor([2.0611536e-9, 0.6931472, 0, torch.inf, torch.nan])
    assert_close(loss, expected, rtol=1e-6, atol=0, equal_nan=True)
    grad = torch.autograd.grad(loss.sum(), sharded)[0].full_tensor()
    expected = torch.autograd.grad(fs.cross_entropy(x.requires_grad_(), target, reduction="sum"), x)
    assert_close(grad, expected[0], rtol=1e-6, atol=0, equal_nan=True)
    with pytest.raises(IndexError, match="target 8 "):
        fs.cross_entropy(sharded, torch.full((5,), 8))


def check_linear(mesh_1d, mesh_2d):
    hidden, projection, bias = (
        torch.randn(shape).double().requires_grad_() for shape in ((3, 5, 6), (38, 6), (38,))
    )
    target, weight = make_targets(hidden, 2) * 1, torch.rand(38).double()
    target = target.where(target < 0, target * 7)
    functions = [
        lambda h, w, b, r=r: fs.linear_cross_entropy(
            h, w, target, linear_bias=b, weight=weight, chunk_size=4, reduction=r, **OPTIONS
        )
        for r in ("mean", "none")
    ]
    functions.append(
        lambda h, w, b: as_stats_tuple(fs.linear_token_stats)(h, w, target, linear_bias=b)
    )
    for mesh, placements in [
        (mesh_1d, [None, [Shard(0)], [Shard(0)]]),
        (mesh_1d, [[Shard(1)], [Shard(0)], None]),
        (mesh_1d, [[Shard(0)], None, None]),
        (mesh_2d, [[Shard(0), Replicate()], *[[Replicate(), Shard(0)]] * 2]),
    ]:
        for function in functions:
            with nullcontext() if placements[0] is None else fs.backend("torch"):
                assert_matches_single_process(
                    function, mesh, [hidden, projection, bias], placements
                )


def check_low_rank(mesh_1d, mesh_2d):
    shapes = (3, 5, 6), (38, 6), (3, 5, 2), (38, 2)
    tensors = [torch.randn(shape).double().requires_grad_() for shape in shapes]
    tensors[1].requires_grad_(False)
    target = torch.randint(38, (3, 5)).masked_fill(torch.rand(3, 5) < 0.25, -100)
    functions = [
        lambda h, w, *pair: fs.linear_cross_entropy(h, w, target, low_rank=pair, chunk_size=4),
        lambda h, w, *pair: as_stats_tuple(fs.linear_token_stats)(h, w, target, low_rank=pair),
    ]
    for mesh, placements in [
        (mesh_1d, [None, [Shard(0)]] * 2),
        (mesh_1d, [None, [Shard(0)], None, None]),
        (mesh_1d, [None, None, [Shard(2)], [Shard(1)]]),
        (mesh_2d, [[Shard(0), Replicate()], [Replicate(), Shard(0)]] * 2),
    ]:
        for function in functions:
            with fs.backend("torch"):
                assert_matches_single_process(function, mesh, tensors, placements)


def check_distillation(mesh_1d, mesh_2d):
    for mesh, placements in generate_layouts(mesh_1d, mesh_2d):
        for class_count in 38, 3:
            x, teacher = (make_logits(7, class_count).double().requires_grad_() for _ in range(2))
            where, multiple_targets = torch.arange(7) != 2, torch.randint(class_count, (7, 4))
            multiple_targets[0], multiple_targets[1, 0] = -100, -100
            temperature = torch.tensor(1.3).double().requires_grad_()
            functions = [
                lambda x, y, T, where=where: fs.divergence(x, y, temperature=T, where=where),
                lambda x, y, T: fs.divergence(x, y, temperature=T, beta=0.3, reduction="none"),
                lambda x, y, T, t=multiple_targets: as_stats_tuple(fs.token_stats)(
                    x + y, t, temperature=T
                ),
                lambda x, y, T: fs.softmax(x, temperature=T, bias=y),
            ]
            for index, function in enumerate(functions):
                with nullcontext() if (class_count, index) == (38, 0) else fs.backend("torch"):
                    assert_matches_single_process(
                        function, mesh, [x, teacher, temperature], [placements, placements, None]
                    )

    shapes = (7, 6), (38, 6), (7, 4), (38, 4)
    heads = [torch.randn(shape).double().requires_grad_() for shape in shapes]
    functions = [
        lambda *a: fs.linear_divergence(*a, beta=0.5, where=where, chunk_size=4),
        lambda *a: fs.linear_divergence(*a, beta=1, reduction="none"),
        lambda h, w, *a: (
            fs.linear_token_stats(h, w, multiple_targets).log_probs
            + 0 * fs.linear_divergence(h, w, *a)
        ),
    ]
    for placements in (
        [None, [Shard(0)]] * 2,
        [[Shard(0)], None] * 2,
        [None, None, None, [Shard(0)]],
    ):
        for function in functions[: 2 + (placements[0] != placements[1])]:
            with fs.backend("torch"):
                assert_matches_single_process(function, mesh_1d, heads, placements)


def check_collectives_send_only_row_statistics(mesh_1d, mesh_2d):
    x = distribute_tensor(make_logits(7, 4000), mesh_1d, [Shard(1)]).requires_grad_()
    target = torch.randint(4000, (7,))
    with torch.profiler.profile(record_shapes=True) as profile:
        probabilities, loss = fs.softmax_with_cross_entropy(x, target, label_smoothing=0.1)
        loss.backward()
    sent_shapes = [e.input_shapes[0] for e in profile.events() if e.name.startswith("gloo:")]
    assert sent_shapes and max(torch.Size(shape).numel() for shape in sent_shapes) < 10 * 7
    assert probabilities.placements == x.grad.placements == (Shard(1),)


def check_compiled(mesh_1d, mesh_2d):
    x = make_logits(8, 40).double().requires_grad_()
    compiled = torch.compile(fs.cross_entropy, backend="aot_eager")
    assert_matches_single_process(compiled, mesh_1d, [x, make_targets(x)], [[Shard(1)], None])


def check_patched_model_under_ddp_and_fsdp2(mesh_1d, mesh_2d):
    if not importlib.util.find_spec("transformers"):
        return
    from torch.distributed.fsdp import fully_shard

    from support.tiny_models import make_batch, make_tiny_model, run_forward_backward

    def shard_model(model, shard_head_separately=False):
        for part in *model.model.layers, *[model.lm_head] * shard_head_separately, model:
            fully_shard(part, mesh=mesh_1d)
        return model

    def shard_like_accelerate(model):
        tied = [model.model.embed_tokens] * model.config.tie_word_embeddings
        fully_shard(
            [model.model.norm, *tied, model.lm_head], mesh=mesh_1d, reshard_after_forward=False
        )
        return shard_model(model)

    def train_model(model):
        """Evaluates between two steps, which would expose stale or freed weights."""
        optimizer, results = torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(2):
            output, grads = run_forward_backward(model.train(), **inputs)
            results += [output.loss, *(getattr(g, "_local_tensor", g).clone() for g in grads)]
            optimizer.step()
            with torch.no_grad():
                results.append(model.eval()(**inputs).loss)
        return output.logits, results

    inputs = [make_batch() for _ in range(RANK_COUNT)][dist.get_rank()]
    for name, wrap in [
        ("llama", torch.nn.parallel.DistributedDataParallel),
        ("llama", shard_model),
        ("llama", lambda model: shard_model(model, shard_head_separately=True)),
        ("llama", shard_like_accelerate),
        ("qwen3", shard_like_accelerate),
    ]:
        original = make_tiny_model(name)
        models = [fs.patch(wrap(copy.deepcopy(original)), evaluation=True), wrap(original)]
        with fs.backend("torch"):  # forced, or this small head would be unfused
            (logits, actual), (_, expected) = map(train_model, models)
        assert logits is None
        assert_close(actual, expected, rtol=1e-4, atol=1e-5)


CHECKS = [value for name, value in list(globals().items()) if name.startswith("check_")]
meshes = []  # in each rank's process


def init_process(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(minutes=2), RANK_COUNT, rank)
    meshes.extend([init_device_mesh("cpu", (RANK_COUNT,)), init_device_mesh("cpu", (2, 2))])


def run_check(check):
    torch.manual_seed(0)
    check(*meshes)
    return dist.get_rank()


@pytest.fixture(scope="module")
def pools_by_rank():
    """One single-process pool per rank, created by the first test and shared by the rest."""
    pools = []
    yield pools
    for pool in pools:
        pool.terminate()


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_across_processes(pools_by_rank, tmp_path, check):
    spawn = multiprocessing.get_context("spawn")
    if not pools_by_rank:
        pools_by_rank.extend(
            spawn.Pool(1, init_process, (rank, tmp_path / "store")) for rank in range(RANK_COUNT)
        )
    try:
        results = [pool.apply_async(run_check, (check,)) for pool in pools_by_rank]
        assert [result.get(timeout=600) for result in results] == list(range(RANK_COUNT))
    except BaseException:  # the ranks may be desynchronized, so the next test starts new ones
        while pools_by_rank:
            pools_by_rank.pop().terminate()
        raise
