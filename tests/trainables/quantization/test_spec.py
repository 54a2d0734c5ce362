import os
import subprocess
import sys

from trainables.models.quantization.spec import Quantization
from trainables.settings import Settings


def of(**settings):
    return Quantization.of(Settings(**settings))


def test_options_that_a_format_does_not_use_make_no_difference():
    assert len({of(), of(group_size=32, double_quantization=False), Quantization()}) == 1
    assert of(quantization="nf4", figquant_mode="fast") == Quantization(format="nf4")
    assert of(quantization="figquant", double_quantization=False) == Quantization(format="figquant")


def test_options_that_it_uses_are_kept_and_survive_json():
    for format, option in [("fp4", {"double_quantization": False}), ("figquant", {"group_size": 32})]:
        changed = of(quantization=format, **option)
        assert changed != of(quantization=format)
        assert Quantization.model_validate_json(changed.model_dump_json()) == changed


def test_int8_is_refused_on_mps_only():
    assert "MPS" in of(quantization="int8").refusal("mps")
    assert of(quantization="int8").refusal("cpu") is None
    assert of(quantization="figquant").refusal("mps") is None


def test_specs_load_no_torch_and_bitsandbytes_loads_no_hub_kernel(tmp_path):
    (tmp_path / "kernels.py").write_text("print('kernels was imported')")
    program = """
import sys
import trainables.backends.spec
from trainables.models.quantization.bnb_import import import_bitsandbytes
assert "torch" not in sys.modules
import_bitsandbytes()
print("bitsandbytes" in sys.modules)
import kernels
"""
    path = os.pathsep.join([str(tmp_path), *sys.path])
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("True\nkernels was imported\n", "")
