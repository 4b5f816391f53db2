"""Pickles of each earlier format still load. Each format's own commit writes its file."""

import subprocess

import pytest
import torch
from torch.testing import assert_close

import fused_softmax as fs
from support import reference
from support.processes import ROOT, run_python_script
from support.tiny_models import assert_models_match, make_batch, run_forward_backward

COMMIT_BY_FORMAT = {1: "742f880", 2: "10723e1", 3: "e6a181c"}
PATCH_OPTIONS = {"label_smoothing": 0.2, "z_loss": 0.01}
EXCLUDED_NAMES = ("special", "Sampler")  # a module cannot be pickled, and `Sampler` does not load
SAVE_SCRIPT = """
import copy, torch, fused_softmax as fs
from torch import nn
from support.tiny_models import make_tiny_model

assert fs.__file__.startswith({directory!r})
x, target = torch.randn(6, 8), torch.randint(5, (6,))
options = dict(label_smoothing=0.1, softcap=9.0, z_loss=0.01, ignore_index=2)
modules = [
    (fs.Softmax(1, temperature=nn.Parameter(torch.tensor(2.0))), (x,)),
    (nn.Sequential(nn.Linear(8, 4), fs.LogSoftmax(temperature=torch.tensor(0.5))), (x,)),
    (fs.CrossEntropyLoss(torch.rand(8), **options), (x, target)),
    (fs.LinearCrossEntropyLoss(8, 5, bias=True, chunk_size=4, **options), (x, target)),
]
holder = nn.Module()
holder.names = {{name: getattr(fs, name) for name in fs.__all__ if name not in {excluded_names!r}}}
holder.special, holder.backend = fs.special.softmax, fs.backend("torch")
holder.stats = fs.token_stats(x, target)
original, model_with_options = make_tiny_model(), None
if {format_version} >= 2:
    modules.append((fs.DivergenceLoss(beta=0.3, temperature=2.0, softcap=4.0), (x, x.flip(0))))
    model_with_options = fs.patch(copy.deepcopy(original), evaluation=True, **{patch_options!r})
torch.save(
    dict(
        modules=[(m, m.state_dict(), inputs, m(*inputs).detach()) for m, inputs in modules],
        holder=holder,
        models=(fs.patch(copy.deepcopy(original)), original),
        model_with_options=model_with_options,
    ),
    {directory!r} + "/stored.pt",
)
"""


@pytest.fixture(scope="module")
def pickle_paths():
    """Caches the path of each format's pickle."""
    return {}


@pytest.fixture(params=COMMIT_BY_FORMAT, ids="format_{}".format)
def format_version(request):
    return request.param


@pytest.fixture
def loaded(format_version, pickle_paths, tmp_path_factory):
    if format_version not in pickle_paths:
        directory = tmp_path_factory.mktemp(f"format_{format_version}")
        command = ["git", "archive", COMMIT_BY_FORMAT[format_version]]
        archive = subprocess.run(command, cwd=ROOT, capture_output=True)
        if archive.returncode:
            pytest.skip("needs the project's git history")
        subprocess.run(["tar", "-x"], cwd=directory, input=archive.stdout, check=True)
        script = SAVE_SCRIPT.format(
            excluded_names=EXCLUDED_NAMES,
            directory=str(directory),
            format_version=format_version,
            patch_options=PATCH_OPTIONS,
        )
        run_python_script(script, [directory / "python", directory / "kernels", ROOT / "tests"])
        pickle_paths[format_version] = directory / "stored.pt"
    return torch.load(pickle_paths[format_version], weights_only=False)


def test_modules_and_state_dicts_load(loaded, format_version):
    assert len(loaded["modules"]) == (4 if format_version == 1 else 5)
    for module, state, inputs, expected in loaded["modules"]:
        assert_close(module(*inputs), expected)
        assert_close(module.state_dict(), state)


def test_module_that_stores_public_names_loads(loaded):
    holder = loaded["holder"]
    assert holder.names == {name: getattr(fs, name) for name in holder.names}
    assert holder.special is fs.special.softmax and isinstance(holder.stats, fs.TokenStats)
    assert isinstance(holder.backend, fs.backend) and holder.backend.name == "torch"


def test_patched_model_loads(loaded, format_version):
    """Format 1 did not store the patch, so its model must be patched again."""
    model, original = loaded["models"]
    assert_models_match(model, original, fused=format_version >= 2)
    assert_models_match(fs.patch(model), original)
    assert_models_match(fs.unpatch(model), original, fused=False)
    assert vars(model).keys() == vars(original).keys()
    assert not (model._forward_pre_hooks or model._forward_hooks)


@pytest.mark.parametrize("format_version", [2, 3])
def test_patched_model_keeps_its_options(loaded):
    model, original, inputs = loaded["model_with_options"], loaded["models"][1], make_batch()
    output, grads = run_forward_backward(model, **inputs)
    logits, labels = original(inputs["input_ids"]).logits[:, :-1], inputs["labels"][:, 1:]
    loss = reference.cross_entropy(logits, labels, dim=-1, **PATCH_OPTIONS)
    expected = loss, torch.autograd.grad(loss, list(original.parameters())), None
    assert_close((output.loss, grads, output.logits), expected, rtol=1e-4, atol=1e-5)
    output = model.eval()(**inputs)
    assert_close((output.loss, output.logits), (original.eval()(**inputs).loss, None))
