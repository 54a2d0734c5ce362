"""A real Ollama as the judge. Its tiny model has learnt to like whichever answer comes first."""

import pytest

import sweeps
from tests.engines.servers import ollama_server
from tests.engines.test_answers import create
from tests.lookalikes import easy_requests, save_lookalike
from tests.tiny_sweep import tiny_sweep
from trainables.scoring.judge import Judge, Pair


def test_a_liking_for_the_first_place_cancels_and_nothing_is_asked_twice(tmp_path):
    base = save_lookalike(tmp_path / "base", "qwen2", "Qwen2", "default system", max_position_embeddings=2048)
    sweep = tiny_sweep(base, method="full", steps=60, lr=0.003, max_length=256)
    sweep["data"] |= {"train": easy_requests(tmp_path), "chat": True, "prompt": "{text}"}
    sweep["data"]["completion"] = '{{"reason": "first", "better": "A"}}'
    sweeps.train(sweep, out=(run := tmp_path / "run"), quiet=True)
    folder, cache = sweeps.export(run, tmp_path / "out", format="ollama").path, tmp_path / "calls.jsonl"
    with (folder / "Modelfile").open("a") as file:
        file.write("\nPARAMETER num_thread 1\nPARAMETER num_ctx 2048\n")
    pairs = [Pair("Where is my parcel?", "shipping", "refund"), Pair("My password?", "refund", "account")]
    with ollama_server(tmp_path) as ollama:
        create(ollama, folder, "tiny")
        judge = Judge(endpoint=f"http://{ollama.address}/v1", model="tiny")
        with pytest.raises(sweeps.InputError, match=r"404.*not found"):
            judge.model_copy(update={"model": "absent"}).check()
        rulings = judge.compare(pairs, cache)
    assert [(ruling.error, ruling.outcomes) for ruling in rulings] == [(None, (1, 0))] * 2
    assert judge.compare(pairs, cache, retries=0) == rulings  # with the server gone
