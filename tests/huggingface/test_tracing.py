"""A call that the patch does not change is exported and compiled as the unpatched model's is."""

import copy
import pickle
from types import MethodType

import pytest
import torch
import transformers
from torch.testing import assert_close

import fused_softmax as fs
from support.tiny_models import assert_models_match, make_batch, make_tiny_model

pytestmark = pytest.mark.filterwarnings("error:the patched")


def remove_wrapper(model):
    """Leaves only the hooks, as loading a pickle of format 2 does."""
    model.forward = MethodType(type(model).forward, model)
    return model


VARIANTS = {
    "default": fs.patch,
    "options": lambda model: fs.patch(model, evaluation=True, z_loss=0.1),
    "unpickled": lambda model: pickle.loads(pickle.dumps(fs.patch(model))),
    "hooks": lambda model: remove_wrapper(fs.patch(model)),
}


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("variant", "strict", "training"),
    [
        *((variant, strict, False) for variant in ("default", "hooks") for strict in (False, True)),
        *(("options", strict, True) for strict in (False, True)),
        ("unpickled", False, True),
    ],
)
def test_export_without_labels(variant, strict, training):
    original = make_tiny_model().train(training)
    model = VARIANTS[variant](copy.deepcopy(original))
    args, kwargs = (make_batch()["input_ids"],), {"use_cache": False}
    program = torch.export.export(model, args, kwargs, strict=strict)
    assert program.state_dict.keys() == original.state_dict().keys()
    assert program.graph_signature.user_inputs[0] == "input_ids"
    args = (make_batch()["input_ids"],)
    assert_close(program.module()(*args, **kwargs).logits, original(*args, **kwargs).logits)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_labels_returns_the_original_loss(strict):
    original, inputs = make_tiny_model(), make_batch() | {"use_cache": False}
    program = torch.export.export(fs.patch(copy.deepcopy(original)), (), inputs, strict=strict)
    assert_close(dict(program.module()(**inputs)), dict(original(**inputs)))


def test_export_with_labels_does_not_drop_z_loss():
    with pytest.raises(RuntimeError, match=r"z_loss.*torch.export"):
        torch.export.export(
            fs.patch(make_tiny_model(), z_loss=0.1), (), make_batch() | {"use_cache": False}
        )


@pytest.mark.parametrize("variant", ["default", "options", "hooks"])
def test_generate_with_fullgraph(variant):
    original, prompts, graphs = make_tiny_model().eval(), make_batch()["input_ids"], []
    model = VARIANTS[variant](copy.deepcopy(original))

    def record_graph(graph, example_inputs, **options):
        graphs.append(graph)
        return graph

    config = transformers.CompileConfig(fullgraph=True, backend=record_graph, mode=None)
    config._compile_all_devices = True  # otherwise generate compiles only on an accelerator
    options = {"max_new_tokens": 4, "cache_implementation": "static"}
    output = model.generate(prompts, compile_config=config, **options)
    assert graphs and torch.equal(output, original.generate(prompts, **options))


@pytest.mark.parametrize("target", ["model", "forward"])
def test_fullgraph_in_training_without_labels(target):
    original, tokens = make_tiny_model(), make_batch()["input_ids"]
    model = fs.patch(copy.deepcopy(original))
    function = model if target == "model" else model.forward
    compiled = torch.compile(function, fullgraph=True, backend="eager")
    assert_close(compiled(tokens).logits, original(tokens).logits)
    assert_models_match(model, original)


def test_fullgraph_in_evaluation_with_labels():
    original, inputs = make_tiny_model().eval(), make_batch() | {"use_cache": False}
    compiled = torch.compile(fs.patch(copy.deepcopy(original)), fullgraph=True, backend="eager")
    assert_close(dict(compiled(**inputs)), dict(original(**inputs)))
