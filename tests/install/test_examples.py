"""The examples, and every Python snippet in the manual, run. See also test_recipes.py."""

import math
import re
import runpy
import sys
from pathlib import Path

import pytest

import fused_softmax as fs
from support.tiny_models import make_batch, make_tiny_model

ROOT = Path(__file__).parents[2]
PAGES = [
    page
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if "```python" in page.read_text() and page.name not in ("recipes.md", "huggingface.md")
]


def test_demo_matches_pytorch_accuracy(capsys):
    runpy.run_path(str(ROOT / "examples/demo.py"), run_name="__main__")
    output = capsys.readouterr().out
    fused_accuracy, torch_accuracy = map(float, re.findall(r"([\d.]+)% with", output))
    assert fused_accuracy > 95 and fused_accuracy == pytest.approx(torch_accuracy, abs=0.5)
    assert output.count("x\n") == 5


def test_demo_trains_through_the_compiled_triton_kernels(simulator):
    demo, initial_launch_count = runpy.run_path(str(ROOT / "examples/demo.py")), simulator.launches
    with fs.backend("triton"):
        fused_accuracy = demo["compute_accuracy"](
            demo["train_classifier"](fs.softmax_with_cross_entropy)
        )
    torch_accuracy = demo["compute_accuracy"](
        demo["train_classifier"](demo["compute_pytorch_output"])
    )
    assert fused_accuracy > 0.95 and fused_accuracy == pytest.approx(torch_accuracy, abs=0.005)
    assert (
        simulator.launches - initial_launch_count == 3 * 200 + 2
    )  # only the loss has a backward pass


def test_calibration_example_learns_temperature_and_saves_plot(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "plot.png")])
    assert runpy.run_path(str(ROOT / "examples/probabilities.py"))["temperature"] > 1
    assert (tmp_path / "plot.png").stat().st_size > 10_000


def test_trainer_follows_the_unpatched_model():
    names = runpy.run_path(str(ROOT / "examples/finetune.py"))
    assert names["patched"].shape == (3, 2)
    assert names["patched"].allclose(names["original"], rtol=1e-3)


def test_distillation_matches_pytorch_loss():
    compare_losses = runpy.run_path(str(ROOT / "examples/distil.py"))["compare_losses"]
    results = compare_losses(
        make_tiny_model("gpt2"), make_tiny_model("llama"), make_batch()["input_ids"]
    )
    assert results["fused"][0] == pytest.approx(results["PyTorch"][0], rel=1e-4)
    assert results["fused"][0][-1] < results["fused"][0][0]


def test_generation_draws_from_the_nucleus():
    compare_sampling = runpy.run_path(str(ROOT / "examples/generate.py"))["compare_sampling"]
    model = make_tiny_model().eval()
    tokens = compare_sampling(model, make_batch()["input_ids"], 3)["fused"]
    logits = model(tokens).logits[:, 11:-1]
    logits[..., model.config.eos_token_id] = -math.inf  # min_new_tokens masks it
    probabilities = fs.softmax(logits, -1, temperature=0.8, top_p=0.9)
    assert tokens.shape == (4, 15) and probabilities.gather(-1, tokens[:, 12:, None]).all()


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_page_snippets_run(page):
    """A page's snippets share one namespace, as in one program."""
    snippets, namespace = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), {}
    for snippet in snippets:
        exec(compile(snippet, page.name, "exec"), namespace)
    assert "fs" in namespace
