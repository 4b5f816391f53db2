"""Patching, wrapping and unwrapping work in any order."""

import copy
import itertools

import pytest
import torch
from torch.testing import assert_close

import fused_softmax as fs
from support.tiny_models import assert_models_match, make_batch, make_tiny_model

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("error:the patched")


@pytest.fixture
def accelerator():
    accelerate.state.AcceleratorState._reset_state(True)  # a Trainer may have set it
    yield accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    accelerate.state.AcceleratorState._reset_state(True)


@pytest.mark.parametrize("wrapper", ["mixed precision", "device hooks"])
def test_patch_and_wrap_in_any_order(accelerator, wrapper):
    steps = {"patch": fs.patch, "unpatch": fs.unpatch}
    if wrapper == "mixed precision":
        steps["wrap"] = accelerator.prepare
        steps["unwrap"] = lambda model: accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    else:
        hook = accelerate.hooks.AlignDevicesHook("cpu", io_same_device=True)
        steps["wrap"] = lambda model: accelerate.hooks.add_hook_to_module(model, hook)
        steps["unwrap"] = accelerate.hooks.remove_hook_from_module
    original, inputs = make_tiny_model(), make_batch()
    losses = {
        False: original(**inputs).loss,
        True: steps["wrap"](copy.deepcopy(original))(**inputs).loss,
    }
    for order in itertools.permutations(steps):
        model, patched, wrapped = copy.deepcopy(original), False, False
        for name in *order, "patch", "unwrap", "unpatch":
            model = steps[name](model)
            patched = {"patch": True, "unpatch": False}.get(name, patched)
            wrapped = {"wrap": True, "unwrap": False}.get(name, wrapped)
            output = accelerator.pad_across_processes(model(**inputs, use_cache=False))
            assert ("logits" not in output) == patched, (order, name)
            assert_close(output["loss"], losses[wrapped], msg=str((order, name)))


@pytest.mark.parametrize("patched_first", [True, False])
def test_loss_is_fused_under_device_map(patched_first, tmp_path):
    def dispatch_model(model, head="cpu"):
        device_map = {"model": "cpu", "lm_head": head}
        return accelerate.dispatch_model(model, device_map, offload_dir=tmp_path, force_hooks=True)

    def make_model(**options):
        model = copy.deepcopy(original)
        if patched_first:
            return dispatch_model(fs.patch(model, evaluation=True), **options)
        return fs.patch(dispatch_model(model, **options), evaluation=True)

    original, inputs = make_tiny_model(), make_batch()
    assert_models_match(make_model(), original)
    with torch.no_grad():
        output = make_model(head="disk").eval()(**inputs)
    assert_close((output.loss, output.logits), (original(**inputs).loss, None))


@pytest.mark.parametrize("patched_first", [True, False])
def test_token_stats_under_mixed_precision(accelerator, patched_first):
    model, inputs = make_tiny_model(), make_batch()
    with torch.autocast("cpu"):
        expected = fs.patch(copy.deepcopy(model))(**inputs, token_stats=True).token_stats
    prepare = accelerator.prepare
    model = prepare(fs.patch(model)) if patched_first else fs.patch(prepare(model))
    assert_close(model(**inputs, token_stats=True).token_stats.log_probs, expected.log_probs)


def test_lora_head_is_fused_under_device_map():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    model = make_tiny_model()
    original = peft.get_peft_model(copy.deepcopy(model), config)
    model = accelerate.dispatch_model(model, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)
    model = peft.get_peft_model(model, config)
    model.load_state_dict(original.state_dict())
    assert_models_match(fs.patch(model), original)
