"""The server as a real process."""

import http.client
import json
import os
import re
import subprocess
import sys
from contextlib import closing

from prometheus_client.parser import text_string_to_metric_families


class Server:
    """`streamblr serve` in a process of its own, on a free loopback port."""

    def __init__(self, path, *options, env=None, **how):
        self.path = path
        command = [sys.executable, "-m", "streamblr", "serve", str(path), "--port", "0", *options]
        env = os.environ | {"STREAMBLR_TOKEN": ""} | (env or {})
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env, **how)
        line = self.process.stderr.readline()
        found = re.search(r"http://127\.0\.0\.1:(\d+)", line)
        assert found, line
        self.port = int(found[1])

    def call(self, path, body=None, headers=None, method=None):
        """The status and the answer. A dict is sent as JSON, and an iterator in chunks."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            headers = {"Content-Type": "application/json"} | (headers or {})
            connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
            response = connection.getresponse()
            text = response.read().decode()
            return response.status, json.loads(text) if "json" in response.getheader("Content-Type") else text

    def update(self, rows, key=None):
        return self.call("/update", {"rows": rows}, None if key is None else {"Idempotency-Key": key})

    def put(self, data, headers=None):
        return self.call("/model", data, {"Content-Type": "application/octet-stream"} | (headers or {}), "PUT")

    def metrics(self):
        """By name, followed by the values of any labels."""
        return {
            " ".join([sample.name.removeprefix("streamblr_"), *sample.labels.values()]): sample.value
            for family in text_string_to_metric_families(self.call("/metrics")[1])
            for sample in family.samples
        }

    def summary(self):
        return self.call("/summary")[1]

    def stop(self, number):
        self.process.send_signal(number)
        self.log = self.process.communicate(timeout=30)[1]
        assert "Traceback" not in self.log
        return self.process.returncode
