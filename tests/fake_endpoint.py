"""An OpenAI-compatible server on loopback, which can be slow, busy and biased.

    with fake_endpoint(lambda messages: messages[-1]["content"].upper(), busy=2) as server:
        Endpoint(endpoint=server.url, model="any").ask(...)
        assert len(server.answered) == 3

`answer` gets a request's messages. It returns the text, or an HTTP status with which to fail. A biased model
is an `answer` that is biased.
"""

import json
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FakeEndpoint(ThreadingHTTPServer):
    """It is `busy` for the first so many tries of each request, which get a 429.

    It is slow if `together` is set: it answers nothing until that many calls have been waiting at once.
    """

    request_queue_size = 128

    def __init__(self, answer, *, busy=0, together=1):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.answer, self.busy, self.together = answer, busy, together
        self.headers, self.answered = [], []  # of every try, and the requests that got a 200
        self.tries, self.waiting, self.most_at_once = Counter(), 0, 0
        self.changed = threading.Condition()

    def respond(self, headers, body):
        with self.changed:
            self.headers.append({name.lower(): value for name, value in headers.items()})
            self.tries[body] += 1
            if self.tries[body] <= self.busy:
                return 429, {"error": {"message": "Too many requests"}}
            self.waiting += 1
            self.most_at_once = max(self.most_at_once, self.waiting)
            self.changed.notify_all()
            self.changed.wait_for(lambda: self.most_at_once >= self.together, timeout=30)
            self.waiting -= 1
        request = json.loads(body)
        text = self.answer(request["messages"])
        if isinstance(text, int):
            return text, {"error": {"message": f"Refused {headers.get('Authorization')}"}}
        self.answered.append(request)
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
        return 200, {"object": "chat.completion", "model": request["model"], "choices": [choice]}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        found = self.path == "/v1/chat/completions"
        status, content = self.server.respond(self.headers, body) if found else (404, {})
        reply = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.send_header("Retry-After-Ms", "1")
        self.send_header("Location", f"{self.server.url}/elsewhere")
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


@contextmanager
def fake_endpoint(answer, **behaviour):
    with FakeEndpoint(answer, **behaviour) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
