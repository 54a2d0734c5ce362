"""llama.cpp's server and Ollama, on loopback and with a home of their own."""

import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, Request, build_opener


class Server:
    def __init__(self, home):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self.port = free.getsockname()[1]
        self.home, self.address = home, f"127.0.0.1:{self.port}"
        self.env = {"PATH": os.environ["PATH"], "HOME": str(home), "OMP_NUM_THREADS": "1"}
        self.env |= {"OLLAMA_HOST": self.address, "OLLAMA_NO_CLOUD": "1", "OLLAMA_MAX_LOADED_MODELS": "1"}

    def ask(self, path, **content):
        body = json.dumps(content).encode() if content else None
        request = Request(f"http://{self.address}{path}", body, {"Content-Type": "application/json"})
        try:
            with build_opener(ProxyHandler({})).open(request, timeout=60) as reply:
                return json.load(reply)
        except HTTPError as error:
            error.add_note(error.read().decode())
            raise

    @contextmanager
    def running(self, command, ready_at):
        with (self.home / "server.log").open("w+") as log:
            process = subprocess.Popen(command, env=self.env, cwd=self.home, stdout=log, stderr=log)
            try:
                for _ in range(1200):
                    assert process.poll() is None, (self.home / "server.log").read_text()[-3000:]
                    with suppress(URLError, ConnectionError):
                        self.ask(ready_at)
                        break
                    time.sleep(0.05)
                yield self
            finally:
                process.terminate()
                process.wait()


def llama_server(file, home):
    """With no word on sampling or the template: the file has to bring them."""
    server = Server(home)
    options = ["--host", "127.0.0.1", "--port", str(server.port), "--threads", "1", "--parallel", "1"]
    return server.running(["llama-server", "--model", str(file), "--ctx-size", "512", *options], "/health")


def ollama_server(home):
    return Server(home).running(["ollama", "serve"], "/api/version")
