"""The package installs from a wheel and from a git URL, and works outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
USAGE_SCRIPT = """
import torch, fused_softmax as fs, fused_softmax_kernels as kernels
assert "site" in fs.__file__.split("/") and "site" in kernels.__file__.split("/")
x = torch.randn(40, 1000)
torch.testing.assert_close(fs.softmax(x), x.softmax(1))
"""


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_installed_package_works(tmp_path, kind):
    def run_python(*arguments, **environment):
        command, environment = [sys.executable, *arguments], os.environ | environment
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)

    source = f"git+{ROOT.as_uri()}"
    if kind == "wheel":
        run_python("-m", "uv", "build", "--quiet", "--out-dir", tmp_path, ROOT)
        (source,) = tmp_path.glob("*.whl")
    elif not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    run_python("-m", "pip", "install", "--quiet", "--no-deps", "--target", "site", source)
    assert (tmp_path / "site/fused_softmax/py.typed").exists()
    run_python("-c", USAGE_SCRIPT, PYTHONPATH=str(tmp_path / "site"))
