import re

import pytest

import sweeps
from search_spaces.distributions import Distribution
from sweeps.config.sweep_file import read_sweep, recipes
from trainables.errors import InputError

START = "model: m\ndata: {train: a.csv}\n"
ARM = "arms: {a: {}}\n"


@pytest.fixture
def read(tmp_path):
    def read_text(text, *overrides, encoding="utf-8"):
        (tmp_path / "s.yaml").write_bytes(text.encode(encoding))
        return read_sweep(tmp_path / "s.yaml", overrides).sweep

    return read_text


def test_values_take_the_type_of_their_key(read):
    sweep = read(
        START + "revision: 695e0514\nname: no\nsearch: {prune: off}\n"
        "arms: {007: {lr: 1e-4, quantization: None, clip: none, tokens: 2e6, rank: {choice: [4, 8]}}}"
    )
    assert (sweep.revision, sweep.name, sweep.search.prune) == ("695e0514", "no", False)
    assert sweep.arms == {
        "007": {
            "lr": 1e-4,
            "quantization": "none",
            "clip": None,
            "tokens": 2_000_000,
            "rank": {"choice": [4, 8]},
        }
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(read, encoding):
    text = START + "name: café\n" + ARM
    assert read(text.replace("\n", "\r\n"), encoding=encoding) == read(text)


def test_an_arm_overrides_train_and_merged_keys(read):
    sweep = read(
        START + "train: {steps: 5, seed: 2}\narms:\n  a: &a {epochs: 1, lr: 1}\n  b: {<<: *a, lr: 2}"
    )
    assert sweep.space("b").given == {"seed": 2, "epochs": 1, "lr": 2}


def test_overrides_replace_by_dotted_path(read):
    sweep = read(
        START + "train: {epochs: 2}\narms: {a: {lr: 1}, b: {}}",
        *("train.steps=20", "arms.a.lr={loguniform: [1e-5, 1e-3]}", "arms.b=null", "data.limit.train=9"),
        *("data.prompt={text}: x", 'data.completion="\\n{y}"'),
    )
    assert list(sweep.arms) == ["a"]
    assert sweep.space("a").given == {"steps": 20, "lr": Distribution("loguniform", (1e-5, 1e-3))}
    assert (sweep.data.prompt, sweep.data.completion, sweep.data.limit.train) == ("{text}: x", "\n{y}", 9)


def test_a_path_typed_in_the_shell_is_found_from_there(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.csv").touch()
    assert read_sweep("quickstart", ["data.train=mine.csv"]).sweep.data.train == str(tmp_path / "mine.csv")


def test_python_values_mean_what_yaml_does(read):
    content = {
        "name": "s",
        "model": "m",
        "data": {"train": "a.csv"},
        "arms": {"a": {"lr": 1e-5, "betas": (0.8, 0.9)}},
    }
    overrides = {"search.prune": False, "train.clip": None, "data.completion": '"{y}" 😀'}
    same = read(
        START + "arms: {a: {lr: 1e-5, betas: [0.8, 0.9]}}",
        *("search.prune=no", "train.clip=none", "data.completion='\"{y}\" 😀'"),
    )
    assert read_sweep(content, overrides).sweep == same


def test_an_option_is_a_number_or_a_switch_only_if_it_looks_like_one_and_has_no_quotes(read):
    written = "{a: 1e-4, b: 3, c: True, d: '3', e: 007, f: gelu, g: [1, .5], h: null, steps: 'no', i: nan}"
    expected = {"a": 1e-4, "b": 3, "c": True, "d": "3", "e": "007", "f": "gelu", "g": (1, 0.5), "h": None}
    expected |= {"steps": "no", "i": "nan"}
    sweep = read(START + f"train: {{options: {written}}}\narms: {{a: {{}}}}", "train.options.epochs=2")
    assert repr(sweep.train["options"]) == repr(expected | {"epochs": 2})
    content = {"model": "m", "data": {"train": "a.csv"}, "arms": {"a": {"options": expected}}}
    again = read_sweep(content, {"arms.a.options.b": "4"}).sweep
    assert repr(again.arms["a"]["options"]) == repr(expected | {"b": "4"})


def test_an_arms_options_are_laid_over_the_shared_ones_and_searched_like_settings(read):
    shared = "train: {options: {x: {uniform: [0, 1]}, y: 1, n: {int: [2, 4]}}}\n"
    sweep = read(START + shared + "arms: {a: {options: {y: 2}, baseline: {options: {x: 9}}}}")
    ranges = {"options.x": Distribution("uniform", (0.0, 1.0)), "options.n": Distribution("int", (2, 4))}
    assert sweep.space("a").given == ranges | {"options.y": 2}
    assert sweep.baseline("a") == {"options.x": 9}


BOMB = "a: &a [x, x, x, x, x, x, x, x]\n" + "".join(
    f"{new}: &{new} [{', '.join([f'*{old}'] * 8)}]\n"
    for old, new in zip("abcdefghij", "bcdefghijk", strict=True)
)
MISTAKES = [
    ("arms:\n  lora:\n    rnak: 4", "s.yaml:5: arms.lora.rnak is not a setting. Did you mean rank?"),
    ("arms:\n  a:\n    lr: 1\n    lr: 2", "s.yaml:6: arms.a.lr is given twice; first at s.yaml:5"),
    (ARM + "serch: {trials: 2}", "s.yaml:4: serch is not a key here. Did you mean search?"),
    (ARM + "search:\n  trails: 2", "s.yaml:5: search.trails is not a key here. Did you mean trials?"),
    (ARM + "steps: 2", "Put it under train or an arm"),
    (ARM + "search: {trials: 0}", "search.trials is '0'; it should be greater than or equal to 1"),
    (ARM + "search: {objective: exact_match}", "must be listed under metrics"),
    (ARM + "metrics: [exact_mach]", "Did you mean exact_match?"),
    (ARM + "task: pretrain", "s.yaml:1: model is for fine-tuning"),
    ("", "arms is missing"),
    ("arms: {a: {options: {bias: no}}}", "s.yaml:3: arms.a.options.bias is no. Write true or false"),
    ("arms: {a: {options: {d: {a: 1, b: 2}}}}", "arms.a.options.d should be a value, or one of"),
    ("arms: {a: {options: 3}}", "should hold names and values"),
    ("arms: {a: {options: {a.b: 3}}}", "cannot name an option"),
    ("arms: {a: {baseline: {options: {d: {int: [1, 2]}}}}}", "a baseline is a single trial"),
    (ARM + "metrics: [{name: bleu, direction: max}]", "bleu is not a metric"),
    ("arms: {a: {lr: fast}}", "arms.a.lr is 'fast'; it should be a valid number"),
    ("arms: {a: {lr: .nan}}", "arms.a.lr is '.nan'"),
    ("arms: {a: {lr: -1}}", "should be greater than 0"),
    ("arms: {a: {method: qlora}}", "should be 'full', 'lora'"),
    ("arms: {a: {rank: [4, 8]}}", "write {choice: [...]}"),
    ("arms: {a: {rank: {uniform: [4, 8]}}}", "takes int or choice"),
    ("arms: {a: {lr: {loguniform: [1e-2, 1e-4]}}}", "needs low below high"),
    ("arms: {a: {lr: {log_uniform: [1, 2]}}}", "Did you mean loguniform?"),
    ("arms: {a: {precision: {choice: [fp32, fp8]}}}", "arms.a.precision is 'fp8'"),
    ("arms: {a: {steps: 1, epochs: 1}}", "Keep one"),
    ("arms: {a: {layers: 2}}", "no meaning for task: finetune"),
    ("arms: {a: {baseline: {lr: {choice: [1]}}}}", "a baseline is a single trial"),
    ("arms: {../up: {}}", "names folders too"),
    ("arms:\n\ta: {}", "s.yaml:4: not valid YAML"),
    ("arms: !!python/object/apply:os.getcwd []", "means nothing here"),
    ("arms: &loop {a: *loop}", "limits for a sweep file"),
    (BOMB, "limits for a sweep file"),
    ("arms: " + "[" * 5000, "nested over 20 levels"),
    ("#" * 300_000, "over 256 KiB"),
]


@pytest.mark.parametrize(("text", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_mistake_is_named_with_its_place(read, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(START + text)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stps=2", "command line: train.stps is not a setting. Did you mean steps?"),
        ("arms.b.lr=1", "there is no arm b"),
        ("steps", "Write key=value"),
        ("model.x=1", "model has no keys under it"),
    ],
)
def test_a_wrong_override_is_named(read, override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(START + ARM, override)


@pytest.mark.parametrize("name", recipes())
def test_a_recipe_reads_the_same_when_copied(name, tmp_path):
    copied, *_ = sweeps.init(name, to=tmp_path)
    assert read_sweep(copied).sweep == read_sweep(name).sweep


def test_copying_a_recipe_brings_its_data_and_overwrites_nothing(tmp_path):
    assert [path.name for path in sweeps.init("quickstart", to=tmp_path)] == [
        "quickstart.yaml",
        "support-requests.csv",
    ]
    (tmp_path / "quickstart.yaml").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        sweeps.init("quickstart", to=tmp_path)
    assert (tmp_path / "quickstart.yaml").read_text() == "mine"


@pytest.mark.parametrize("order", [1, -1])
def test_unsetting_one_budget_leaves_the_other_in_either_order(read, order):
    sweep = read(START + ARM + "train: {epochs: 2}", *["train.steps=780", "train.epochs=null"][::order])
    assert (sweep.values_of("steps"), sweep.train.get("epochs")) == ([780], None)
