"""Reference counting alone frees a patched model, as it does an unpatched one."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

import fused_softmax as fs
from support.tiny_models import (
    assert_models_match,
    make_batch,
    make_tiny_model,
    run_forward_backward,
)


@pytest.fixture
def disable_cycle_collector():
    gc.disable()
    yield
    gc.enable()


def run_training_step(model, **options):
    run_forward_backward(model, **make_batch(), **options)
    return model


def run_generation(model):
    model.eval().generate(make_batch()["input_ids"], max_new_tokens=2, do_sample=True)
    return model


def run_evaluation(model):
    with torch.no_grad():
        model.eval()(**make_batch(), skip_logits=True)
    return model


USES = {
    "unused": lambda model: model,
    "patched twice": fs.patch,
    "trained": run_training_step,
    "trained with logits": lambda model: run_training_step(model, skip_logits=False),
    "evaluated": run_evaluation,
    "generated": run_generation,
    "copied": copy.deepcopy,
    "unpickled": lambda model: run_training_step(pickle.loads(pickle.dumps(model))),
    "unpatched": lambda model: fs.unpatch(run_training_step(model)),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", ["gemma2", "BartForConditionalGeneration"])
@pytest.mark.usefixtures("disable_cycle_collector")
def test_weights_are_freed_with_the_last_reference(name, use):
    # The first iteration imports and compiles, and tracebacks from that refer to the model.
    for _ in range(2):
        with fs.backend("numba"):
            model = USES[use](fs.patch(make_tiny_model(name), z_loss=0.1, sampling=True))
        references = [weakref.ref(value) for value in (model, *model.parameters())]
        del model
    assert [reference() for reference in references if reference() is not None] == []


def test_copy_outlives_the_original():
    original = make_tiny_model()
    model = copy.deepcopy(fs.patch(copy.deepcopy(original)))
    gc.collect()
    assert_models_match(model, original)


def test_forward_of_a_deleted_model_raises():
    forward = fs.patch(make_tiny_model()).forward
    gc.collect()
    with pytest.raises(ReferenceError, match="keep a reference to the model"):
        forward(**make_batch())


def test_unpickled_model_is_fused_when_forward_is_called_directly():
    """PEFT calls `forward`, which runs no hooks."""
    model, inputs = fs.patch(make_tiny_model(), z_loss=0.1), make_batch()
    loaded = pickle.loads(pickle.dumps(model))
    assert (output := loaded.forward(**inputs)).logits is None
    assert output.loss.item() == pytest.approx(model(**inputs).loss.item())
