"""A server on loopback that speaks OpenAI's and Anthropic's APIs, and does as a script says."""

import json
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FINISHES = {
    "openai": {"done": "stop", "cut_off": "length", "refused": "content_filter"},
    "anthropic": {"done": "end_turn", "cut_off": "max_tokens", "refused": "refusal"},
}


class Server(ThreadingHTTPServer):
    """`answer(text, schema)` gives the values. `fault(text, earlier)` may give something else:
    a status, `hang`, `cut_off`, `refused` or `malformed`.
    """

    request_queue_size = 256

    def __init__(self, answer, fault=lambda text, earlier: None, latency=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.fault, self.latency = answer, fault, latency
        self.asked, self.requests, self.tokens = Counter(), [], 0
        self.under_way = self.most_under_way = 0
        self.lock = threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients hang up when they time out or are killed."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        server, size = self.server, int(self.headers["content-length"])
        body = json.loads(self.rfile.read(size))
        api = {"/v1/chat/completions": "openai", "/v1/messages": "anthropic"}.get(self.path)
        text = body["messages"][-1]["content"]
        with server.lock:
            fault = server.fault(text, server.asked[text]) if api else 404
            server.asked[text] += 1
            server.requests.append((time.monotonic(), dict(self.headers), body))
            server.under_way += 1
            server.most_under_way = max(server.most_under_way, server.under_way)
        time.sleep(3 if fault == "hang" else server.latency)
        with server.lock:
            server.under_way -= 1
            server.tokens += 0 if isinstance(fault, int) else size // 4 + 10
        if isinstance(fault, int):
            key = self.headers["x-api-key"] or self.headers["authorization"]
            return self._send(fault, {"error": {"message": f"No, {key}"}})
        form = body.get("response_format", {}).get("json_schema")
        schema = (form or body.get("output_config", {}).get("format", {})).get("schema")
        reply = "Sure!" if fault == "malformed" else json.dumps(server.answer(text, schema))
        finish = FINISHES[api].get(fault) or FINISHES[api]["done"]
        if api == "openai":
            choice = {"message": {"role": "assistant", "content": reply}, "finish_reason": finish}
            return self._send(200, {"choices": [choice], "usage": {"total_tokens": size // 4 + 10}})
        usage = {"input_tokens": size // 4, "output_tokens": 10}
        content = [{"type": "text", "text": reply}]
        return self._send(200, {"content": content, "stop_reason": finish, "usage": usage})

    def _send(self, status, content):
        encoded = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(encoded)))
        self.send_header("retry-after", "0.01")
        self.send_header("location", "/elsewhere")
        self.end_headers()
        self.wfile.write(encoded)

    def log_message(self, *arguments):
        pass
