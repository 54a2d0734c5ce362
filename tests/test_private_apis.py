"""Everything that we use of a library and that it does not promise to keep.

`make test` looks for each name in the newest releases, and `make test-lowest` in the oldest.
"""

import ast
import importlib
import re
import tomllib
from importlib import metadata
from operator import attrgetter

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.commands import ROOT
from trainables.models.adapters import import_peft

# The library, the module, the name in it, and why nothing public will do.
PRIVATE = [
    ("ray", "ray._private.node", "Node.start_monitor", "ray.init has no switch for the autoscaler"),
    ("ray", "ray._private.node", "Node.start_api_server", "nor for the dashboard's head"),
    ("ray", "ray._private.parameter", "RayParams", "ray.init takes no port for an agent"),
    ("ray", "ray._private.node", "Node.start_raylet", "it would wait only 15 s for the dashboard's agent"),
    ("ray", "ray._private.services", "start_ray_process", "nor can that agent be switched off"),
    ("ray", "ray._private.utils", "get_dashboard_dependency_error", "it imports that agent's libraries"),
    (
        "ray",
        "ray._private.node",
        "Node.kill_all_processes",
        "ray.shutdown would wait a second for the raylet",
    ),
    ("ray", "ray._raylet", "persist_port", "tells it not to wait"),
    ("ray", "ray.train._internal.storage", "StorageContext", "ExperimentAnalysis needs one in each trial"),
    ("ray", "ray.tune.experiment", "Trial.get_json_state", "the format that ExperimentAnalysis reads"),
    ("ray", "ray.tune.result", "AUTO_RESULT_KEYS", "names that a user's metric must not take"),
    ("ray", "ray.tune.experiment.trial", "_TemporaryTrialState", "its ray_actor is told the pruning bars"),
    ("ray", "ray.train.torch", "TorchTrainer._create_default_callbacks", "one of them needs the dashboard"),
    ("ray", "ray._private.runtime_env.constants", "RAY_JOB_CONFIG_JSON_ENV_VAR", "tells that this is a job"),
    ("torch", "torch._dynamo.callback", "on_compile_start", "times the compiling of backward graphs"),
    ("torch", "torch._inductor", "compile", "our own backend counts a graph's products"),
    ("torch", "torch.fx.experimental._config", "use_duck_shape", "equal sizes must not be tied together"),
    ("torch", "torch.utils._python_dispatch", "TorchDispatchMode", "routes products to an outside library"),
    ("torch", "torch", "ops.aten._softmax_backward_data", "one kernel for softmax's gradient"),
    ("torch", "torch", "_foreach_add_", "adds a pass's gradients in a few kernels"),
    ("transformers", "transformers", "PreTrainedConfig._attn_implementation", "switched for each pass"),
    ("transformers", "transformers", "PreTrainedModel._no_split_modules", "the blocks that FSDP shards"),
    ("transformers", "transformers", "PreTrainedModel._get_dtype_plan", "the tensors that stay fp32"),
    ("transformers", "transformers.utils.chat_template_utils", "_compile_jinja_template", "renders sooner"),
    ("transformers", "transformers.integrations.moe", "_grouped_mm", "picks the kernel that a device has"),
    (
        "transformers",
        "transformers.models.gpt_oss.modeling_gpt_oss",
        "GptOssExperts._apply_gate",
        "each family's own",
    ),
    (
        "transformers",
        "transformers.integrations.moe",
        "use_experts_implementation",
        "its flags tell a stack's layout",
    ),
    ("peft", "peft.tuners.lora.layer", "ParamWrapper", "routed.py reads its matrices"),
    ("peft", "peft.tuners.tuners_utils", "BaseTuner.forward", "a method that overrides it changes the loss"),
    ("peft", "peft.tuners.lora", "LoraLayer", "fused_lora.py reads its matrices, scaling and variant"),
    (
        "bitsandbytes",
        "bitsandbytes.backends.cpu.ops",
        "logger",
        "it is silenced, and its 4-bit kernel repaired",
    ),
    ("mlflow", "mlflow.store.tracking.dbmodels.models", "SqlLoggedModel.artifact_location", "follows a move"),
    ("torch", "torch._subclasses.fake_tensor", "FakeTensorMode", "writes a checkpoint with holes, to fill"),
    ("torch", "torch", "UntypedStorage._checkpoint_offset", "where each of those holes is"),
    ("transformers", "transformers.modeling_utils", "convert_and_load_state_dict_in_model", "run by block"),
    ("transformers", "transformers.modeling_utils", "safe_open", "it has no option to read without mapping"),
    ("transformers", "transformers.core_model_loading", "revert_weight_conversion", "saves block by block"),
    ("peft", "peft.tuners.tuners_utils", "BaseTunerLayer.merge", "merges one layer at a time"),
]
# Underscores that are public, or ours.
PUBLIC = {"_repr_mimebundle_", "_asdict", "_replace", "_fields", "_exit", "_fetch_small_files", "_cache"}
OF_NEWER_MODELS = {"_apply_post_expert_norm"}  # called only where capabilities.ends_in_norm says so


@pytest.mark.parametrize(("module", "name"), [entry[1:3] for entry in PRIVATE])
def test_it_is_still_there(module, name):
    import_peft()
    attrgetter(name)(importlib.import_module(module))


def test_the_lowest_versions_that_are_tested_are_the_lower_ends_of_the_ranges():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    ranges = {one.name: one.specifier for one in map(Requirement, declared)}
    pins = dict(re.findall(r"^(\S+)==(\S+)", (ROOT / "constraints-lowest.txt").read_text(), re.MULTILINE))
    assert {entry[0] for entry in PRIVATE} <= pins.keys()
    for name, version in pins.items():
        assert [Version(end.version) for end in ranges[name] if end.operator == ">="] == [Version(version)]
        assert Version(metadata.version(name)) in ranges[name]


def private_words(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from re.findall(r"\w+", ast.unparse(node))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            yield str(getattr(node.args[1], "value", ""))


def test_the_source_uses_no_other():
    paths = [
        path for name in ("search_spaces", "sweeps", "trainables") for path in (ROOT / name).rglob("*.py")
    ]
    used = {word for path in paths for word in private_words(path.read_text()) if re.match("_[a-zA-Z]", word)}
    listed = {word for _, module, name, _ in PRIVATE for word in f"{module}.{name}".split(".")}
    assert "_private" in used
    assert used - listed - PUBLIC - OF_NEWER_MODELS == set()
