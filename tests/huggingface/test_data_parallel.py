"""`token_stats=` under DDP and FSDP2, on two gloo processes."""

import copy
import importlib.util
import os
import sys
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import fused_softmax as fs
from support.tiny_models import compute_expected_stats, make_batch, make_tiny_model

RANK_COUNT = 2


def shard_model(model, shard_head=False, **options):
    for module in *model.get_decoder().layers, *[model.lm_head] * shard_head:
        fully_shard(module)
    return fully_shard(model, **options)


WRAPPERS = {
    "DDP": DistributedDataParallel,
    "DDP, unused parameters": lambda m: DistributedDataParallel(m, find_unused_parameters=True),
    "DDP, static graph": lambda model: DistributedDataParallel(model, static_graph=True),
    "FSDP2": shard_model,
    "FSDP2, resharded root": lambda model: shard_model(model, reshard_after_forward=True),
    "FSDP2, separate head": lambda model: shard_model(model, shard_head=True),
}


def make_models():
    yield "plain", make_tiny_model("granite")
    if importlib.util.find_spec("peft"):
        import peft

        config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
        yield "LoRA", peft.get_peft_model(make_tiny_model("granite"), config)


def compute_fused_stats(model, inputs):
    output = model(**inputs, use_cache=False, token_stats={"entropy": True, "temperature": 0.8})
    assert output.logits is None
    return output.token_stats.log_probs, output.token_stats.entropy


def compute_original_stats(model, inputs):
    logits = model(inputs["input_ids"], use_cache=False).logits
    return compute_expected_stats(logits, inputs["labels"], 1, 0.8)[:2]


def train_model(model, compute_stats, inputs):
    """Runs two steps, each with a reference pass between forward and backward, as DPO may have."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, results = torch.optim.SGD(parameters, 0.1), []
    for _ in range(2):
        optimizer.zero_grad()
        log_probs, entropy = compute_stats(model.train(), inputs)
        with torch.no_grad():
            results.append(compute_stats(getattr(model, "module", model).eval(), inputs))
        (log_probs.sin().mean() + 0.1 * entropy.mean()).backward()
        grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
        results.append([g.full_tensor() if isinstance(g, DTensor) else g.clone() for g in grads])
        optimizer.step()
    return results


def run_rank(rank, store_path):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "the patched|FSDP2-wrapped module .*CausalLM.* view")
    dist.init_process_group("gloo", f"file://{store_path}", timedelta(minutes=2), RANK_COUNT, rank)
    torch.manual_seed(0)
    inputs = [make_batch() for _ in range(RANK_COUNT)][rank]
    for model_name, original in make_models():
        ddp = DistributedDataParallel(copy.deepcopy(original), find_unused_parameters=True)
        expected = train_model(ddp, compute_original_stats, inputs)
        for name, wrap in WRAPPERS.items():
            with fs.backend("torch"):  # so that the ranks compile no kernels
                model = fs.patch(wrap(copy.deepcopy(original)))
                results = train_model(model, compute_fused_stats, inputs)
            case = f"{model_name}, {name}: {{}}".format
            assert_close(results, expected, rtol=1e-4, atol=1e-5, msg=case)
    dist.destroy_process_group()


def test_stats_and_gradients_match_unpatched_ddp(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), RANK_COUNT)
