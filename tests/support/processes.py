"""Runs a script in a new Python process."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


ASSERT_MATCHES_TORCH = """
import torch, fused_softmax as fs
dtypes = torch.float32, torch.bfloat16, torch.float16
for dtype, shape in zip(dtypes, [(40, 1031), (4001, 10), (19, 21, 99)]):
    x, t = torch.randn(shape).to(dtype), torch.randint(10, shape[:1] + shape[2:])
    torch.testing.assert_close(fs.softmax(x, 1), x.softmax(1))
torch.testing.assert_close(fs.cross_entropy(x, t), torch.nn.functional.cross_entropy(x.float(), t))
"""


def run_python_script(script, path=(ROOT / "python", ROOT / "kernels"), **environment):
    environment = os.environ | environment | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=300)
