import subprocess
import sys

import pytest
import torch

from trainables import gpu_check
from trainables.errors import InputError
from trainables.forward import head_loss


def test_it_passes_on_the_cpu_without_ray_mlflow_or_the_hub(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    script = (
        "import runpy, sys; sys.modules.update(ray=None, mlflow=None);"
        "runpy.run_module('trainables.gpu_check', run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", script, "--device", "cpu"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("| not checked | ok |") == 4 * 2 * 3
    assert "tokens/s" in done.stdout


@pytest.mark.parametrize("fault", [1.2, torch.nan])
def test_a_wrong_gradient_fails_in_every_precision(monkeypatch, capsys, fault):
    right = head_loss.summed_loss

    def wrong(hidden, *rest):
        hidden.register_hook(lambda gradient: gradient * fault)
        return right(hidden, *rest)

    monkeypatch.setattr(head_loss, "summed_loss", wrong)
    monkeypatch.setattr(gpu_check, "_ARCHITECTURES", {"llama": {}})
    monkeypatch.setattr(gpu_check, "_TIMED_STEPS", 1)
    assert not gpu_check.check("cpu")
    assert "6 checks FAILED" in capsys.readouterr().out


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_it_refuses_without_a_gpu():
    with pytest.raises(InputError, match=r"no CUDA GPU.*--device cpu"):
        gpu_check.check("cuda")
