import os

import pytest
from pydantic import ValidationError

from tests.fake_endpoint import fake_endpoint
from trainables.endpoint import GIVE_UP_AFTER, Endpoint
from trainables.errors import InputError

KEY = "sk-made-up-for-this-test"


def said(*texts):
    return [[{"role": "user", "content": text}] for text in texts]


def shout(messages):
    return messages[-1]["content"].upper()


def test_a_slow_and_busy_server_is_asked_each_thing_once_and_several_at_a_time(tmp_path):
    cache = tmp_path / "calls.jsonl"
    with fake_endpoint(shout, busy=2, together=3) as server:
        endpoint = Endpoint(endpoint=server.url, model="m", concurrency=3)
        assert [reply.text for reply in endpoint.ask(said(*"abacd"), cache=cache)] == list("ABACD")
        assert (len(server.answered), server.most_at_once) == (4, 3)
        with cache.open("a") as file:
            file.write('\n{"key": "cut sho')
        for _ in range(2):
            assert [reply.text for reply in endpoint.ask(said(*"dea"), cache=cache)] == list("DEA")
        assert len(server.answered) == 5


def test_a_failed_call_comes_back_as_a_failure_and_is_asked_again(tmp_path):
    cache = tmp_path / "calls.jsonl"
    with fake_endpoint(lambda messages: {"a": 500, "b": "?", "c": "C"}[messages[0]["content"]]) as server:
        endpoint = Endpoint(endpoint=server.url, model="m")
        a, b, c = endpoint.ask(said(*"abc"), cache=cache, usable=str.isalpha)
        assert (a.text, b.text, c.text) == (None, None, "C")
        assert "500" in a.error
        server.answer = lambda messages: "mended"
        assert [reply.text for reply in endpoint.ask(said(*"abc"), cache=cache)] == ["mended", "mended", "C"]


def test_a_server_that_refuses_everything_is_not_asked_everything():
    with fake_endpoint(lambda messages: 401) as server:
        replies = Endpoint(endpoint=server.url, model="m", concurrency=1).ask(said(*map(str, range(99))))
    assert all("401" in reply.error for reply in replies)
    assert len(server.headers) == GIVE_UP_AFTER


def test_a_redirect_is_not_followed():
    with fake_endpoint(lambda messages: 307) as server, pytest.raises(InputError, match="307"):
        Endpoint(endpoint=server.url, model="m").check()


def test_openais_variables_are_sent_to_no_other_host(monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Team: {KEY}\nAuthorization: Bearer {KEY}")
    with fake_endpoint(shout) as server:
        Endpoint(endpoint=server.url, model="m").check()
    assert KEY not in str(server.headers)
    assert os.environ["OPENAI_API_KEY"] == KEY
    assert Endpoint(endpoint="https://api.openai.com/v1", model="m").key() == KEY
    assert Endpoint(endpoint="https://api.openai.com.example/v1", model="m").key() is None


def test_the_named_key_is_sent_and_kept_nowhere(tmp_path, monkeypatch):
    with fake_endpoint(lambda messages: 401 if messages[0]["content"] == "a" else KEY) as server:
        endpoint = Endpoint(endpoint=server.url, model="m", api_key_env="MADE_UP_KEY")
        with pytest.raises(InputError, match="Set MADE_UP_KEY"):
            endpoint.check()
        monkeypatch.setenv("MADE_UP_KEY", KEY)
        replies = endpoint.ask(said(*"ab"), cache=tmp_path / "calls.jsonl")
    assert {headers["authorization"] for headers in server.headers} == {f"Bearer {KEY}"}
    assert KEY not in f"{replies} {endpoint!r} {(tmp_path / 'calls.jsonl').read_text()}"


@pytest.mark.parametrize(
    "settings",
    [
        {"endpoint": "localhost:11434"},
        {"endpoint": "http://me:secret@localhost/v1"},
        {"endpoint": "http://localhost/v1?key=secret"},
        {"endpoint": "http://localhost/v1", "api_key_env": KEY},
    ],
)
def test_a_wrong_address_or_a_key_in_the_settings_is_refused(settings):
    with pytest.raises(ValidationError):
        Endpoint(model="m", **settings)
