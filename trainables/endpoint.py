"""The client for OpenAI-compatible endpoints, such as Ollama, vLLM, llama.cpp and hosted APIs.

    endpoint = Endpoint(endpoint="http://localhost:11434/v1", model="qwen3:8b")
    replies = endpoint.ask([[{"role": "user", "content": "Hello"}]], cache=folder / "calls.jsonl")

Requests go to the address that is named and to no other. The key is read from the environment for each batch
of requests, and is never kept.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from trainables.errors import InputError, without_secrets
from trainables.fields import Checked, Count
from trainables.storage.cache import content_key

if TYPE_CHECKING:
    from openai import OpenAI

Messages = Sequence[Mapping[str, Any]]

RETRIES = 5  # the client backs off from half a second to eight, or waits as long as the server asks
GIVE_UP_AFTER = 16  # failures in a row, after which the endpoint is taken to be down
_TIMEOUT_SECONDS = 300
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True)
class Reply:
    """What an endpoint answered. If the call failed, `text` is None and `error` says why."""

    text: str | None
    finish_reason: str | None = None
    error: str | None = None


class Endpoint(Checked):
    """A model behind an OpenAI-compatible API. Settings that name one may inherit from this."""

    endpoint: str
    model: Annotated[str, Field(min_length=1)]
    api_key_env: str | None = None
    concurrency: Annotated[Count, Field(le=256)] = 8

    @field_validator("endpoint")
    @classmethod
    def _plain_address(cls, address: str) -> str:
        parts = urlsplit(address)
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError(
                "must hold no password and no query, because it is stored. "
                "Put the key in an environment variable, and name that in api_key_env"
            )
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must be an address such as http://localhost:11434/v1")
        return address.rstrip("/")

    @field_validator("api_key_env")
    @classmethod
    def _name_not_key(cls, name: str | None) -> str | None:
        if name is not None and not (name.isidentifier() and name.isupper()):
            raise ValueError("must be the name of an environment variable, such as MY_API_KEY, not the key")
        return name

    @property
    def is_openai(self) -> bool:
        parts = urlsplit(self.endpoint)
        return (parts.scheme, parts.hostname) == ("https", "api.openai.com")

    @property
    def key_variable(self) -> str | None:
        """The environment variable that holds the key. Only OpenAI's own address has one by default."""
        return self.api_key_env or ("OPENAI_API_KEY" if self.is_openai else None)

    def key(self) -> str | None:
        """Read the key, and raise `InputError` if it is needed and not set."""
        if self.key_variable is None:
            return None
        key = os.environ.get(self.key_variable, "").strip()
        if not (key and key.isascii() and key.isprintable()):
            raise InputError(f"{self.endpoint} needs a key. Set {self.key_variable} to it.")
        return key

    def check(self) -> None:
        """Ask for a few tokens, and raise `InputError` if the address, the key or the model is wrong."""
        (reply,) = self.ask([[{"role": "user", "content": "Say yes."}]], max_tokens=16, retries=2)
        if reply.error:
            raise InputError(f"{self.model} at {self.endpoint} did not answer: {reply.error}")

    def ask(
        self,
        conversations: Sequence[Messages],
        *,
        cache: Path | None = None,
        max_tokens: int | None = None,
        options: Mapping[str, Any] | None = None,
        usable: Callable[[str], bool] = lambda text: True,
        on_reply: Callable[[], object] = lambda: None,
        retries: int = RETRIES,
    ) -> list[Reply]:
        """Get a reply to each conversation, at temperature 0, several at a time.

        Equal conversations are asked once. Each reply is added to the file `cache` as it arrives, and is not
        asked for again. A call that fails, or whose text is not `usable`, is left out of the cache.
        `options` are further fields of the request. `on_reply` is called once for each call that is made.
        """
        fields = {"model": self.model, "temperature": 0, **(options or {})}
        if max_tokens:
            fields["max_completion_tokens" if self.is_openai else "max_tokens"] = max_tokens
        requests = [{**fields, "messages": [dict(turn) for turn in turns]} for turns in conversations]
        keys = [content_key(self.endpoint, request) for request in requests]
        replies = _cached(cache)
        missing = {key: request for key, request in zip(keys, requests, strict=True) if key not in replies}
        if not missing:
            return [replies[key] for key in keys]

        lock, failures = Lock(), list[Reply]()

        def call(key: str) -> None:
            with lock:
                if len(failures) >= GIVE_UP_AFTER:
                    replies[key] = failures[-1]
                    return
            reply, endpoint_failed = self._call(client, missing[key])
            if reply.text is not None and not usable(reply.text):
                reply = Reply(None, error=f"its reply could not be read: {reply.text[:200]!r}")
            with lock:
                replies[key] = reply
                failures[:] = [*failures, reply] if endpoint_failed else []
                if cache and reply.error is None:
                    _append(cache, key, reply)
                on_reply()

        with self._client(retries) as client:
            pool = ThreadPoolExecutor(self.concurrency)
            try:
                list(pool.map(call, missing))
            finally:
                pool.shutdown(wait=False, cancel_futures=True)  # so that Ctrl-C starts no more calls
        return [replies[key] for key in keys]

    def _client(self, retries: int) -> "OpenAI":
        import openai

        key = self.key() or "none"  # the client wants one even where the server does not
        http = openai.DefaultHttpxClient(
            follow_redirects=False,
            trust_env=urlsplit(self.endpoint).hostname not in _THIS_MACHINE,  # no proxy to this machine
        )
        with _hidden([] if self.is_openai else [name for name in os.environ if name.startswith("OPENAI_")]):
            return openai.OpenAI(
                base_url=self.endpoint,
                api_key=key,
                max_retries=retries,
                timeout=openai.Timeout(_TIMEOUT_SECONDS, connect=10),
                http_client=http,
            )

    def _call(self, client: "OpenAI", request: dict[str, Any]) -> tuple[Reply, bool]:
        """Make one call. Also say whether it failed in a way that is no fault of this request."""
        import openai

        try:
            choice = client.chat.completions.create(**request).choices[0]
            return Reply(self._without_key(choice.message.content or ""), choice.finish_reason), False
        except openai.BadRequestError as error:
            if error.param == "temperature" and "temperature" in request:  # reasoning models take none
                return self._call(client, {k: v for k, v in request.items() if k != "temperature"})
            return self._failure(str(error)), False
        except openai.APIStatusError as error:
            return self._failure(f"HTTP {error.status_code}: {error.body or ''}"), True
        except openai.OpenAIError as error:
            return self._failure(f"{error} {error.__cause__ or ''}"), True
        except (AttributeError, IndexError, TypeError, ValueError):  # the client does not check a reply
            return self._failure("its reply is no chat completion. Does the address end in /v1?"), True

    def _failure(self, message: str) -> Reply:
        return Reply(None, error=" ".join(without_secrets(self._without_key(message)).split())[:300])

    def _without_key(self, text: str) -> str:
        """Servers may repeat the key that they were sent. A short stand-in, like "ollama", is no secret."""
        key = self.key() or ""
        return text.replace(key, "***") if len(key) >= 8 else text


@contextmanager
def _hidden(names: Sequence[str]) -> Iterator[None]:
    """A new client reads keys, an organization and headers from OPENAI_*, and would send them anywhere."""
    values = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(values)


def _cached(cache: Path | None) -> dict[str, Reply]:
    replies = {}
    for line in cache.read_bytes().splitlines() if cache and cache.exists() else []:
        with suppress(ValueError, KeyError, TypeError):  # a line that a kill cut short
            stored = json.loads(line)
            replies[stored["key"]] = Reply(stored["text"], stored["finish_reason"])
    return replies


def _append(cache: Path, key: str, reply: Reply) -> None:
    """Each entry begins a new line, so that one cut short spoils no other."""
    cache.parent.mkdir(parents=True, exist_ok=True)
    with cache.open("ab", buffering=0) as file:
        entry = {"key": key, "text": reply.text, "finish_reason": reply.finish_reason}
        file.write(f"\n{json.dumps(entry)}".encode())
