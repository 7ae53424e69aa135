"""Headless Chromium, driven through its debugging pipe."""

import base64
import json
import os
import select
import shutil
import subprocess
import tempfile
import time
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from benchmarks.workloads import Array

# WebGPU and WebGL take the machine's GPU if it has one, and else SwiftShader.
SWITCHES = (
    "--headless",
    "--no-sandbox",  # which cannot start as root
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--disable-gpu-watchdog",  # a software GPU is slow
    "--enable-unsafe-webgpu",
    "--enable-unsafe-swiftshader",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",
)
# Pages get these, to move arrays to and from Python.
HELPERS = """
globalThis.decode = ({ bytes, kind, shape }) => {
  const data = Uint8Array.from(atob(bytes), (letter) => letter.charCodeAt(0));
  return { data: new globalThis[kind](data.buffer), shape };
};
globalThis.encode = ({ data, shape }) => {
  const bytes = new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
  let text = "";
  for (let at = 0; at < bytes.length; at += 8192) {
    text += String.fromCharCode(...bytes.subarray(at, at + 8192));
  }
  return { bytes: btoa(text), kind: data.constructor.name, shape };
};
globalThis.each = (values, change) =>
  Object.fromEntries(Object.entries(values).map(([name, value]) => [name, change(value)]));
"""


class PageError(Exception):
    """What a page's script threw."""


def encoded(arrays: Mapping[str, Array]) -> dict[str, Any]:
    def encode(array: Array) -> dict[str, Any]:
        name = array.dtype.name.replace("bool", "uint8")
        kind = f"{'Big' * name.endswith('int64')}{name.capitalize()}Array"
        data = base64.b64encode(array.tobytes()).decode()
        return {"bytes": data, "kind": kind, "shape": array.shape}

    return {name: encode(np.asarray(array)) for name, array in arrays.items()}


def decoded(value: Mapping[str, Any]) -> Array:
    dtype = value["kind"].removeprefix("Big").removesuffix("Array").lower()
    return np.frombuffer(base64.b64decode(value["bytes"]), dtype).reshape(value["shape"])


class Browser:
    """One page, in a new profile."""

    def __init__(self, *switches: str, timeout: float = 600) -> None:
        program = shutil.which("chromium") or shutil.which("google-chrome")
        assert program, "Chromium is not on the path; scripts/dev.py installs it"
        self._profile = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        # It brings its own drivers, which those that the tests choose would displace.
        env = {k: v for k, v in os.environ.items() if not k.startswith(("VK_", "LD_LIBRARY"))}
        command = [program, *SWITCHES, *switches, f"--user-data-dir={self._profile.name}"]
        self._process = subprocess.Popen(
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=env,
        )
        self._timeout, self._buffer, self._count = timeout, bytearray(), 0
        self._session: dict[str, str] = {}
        self.console: list[str] = []
        target = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", **target, flatten=True)
        self.send("Runtime.enable")
        self.send("Page.enable")
        self.send("Page.addScriptToEvaluateOnNewDocument", source=HELPERS)

    def send(self, method: str, **parameters: Any) -> Any:
        assert self._process.stdin
        self._count += 1
        message = {"id": self._count, "method": method, "params": parameters, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while (reply := self._receive()).get("id") != self._count:
            pass
        if "error" in reply:
            raise RuntimeError(f"{method}: {reply['error']}")
        return reply["result"]

    def _receive(self) -> Any:
        assert self._process.stdout
        searched, pipe = 0, self._process.stdout.fileno()
        while (end := self._buffer.find(0, searched)) < 0:
            searched = len(self._buffer)
            if not select.select([pipe], [], [], self._timeout)[0]:
                raise TimeoutError("Chromium did not answer")
            if not (data := os.read(pipe, 2**20)):
                raise RuntimeError("Chromium has ended")
            self._buffer += data
        message = json.loads(self._buffer[:end])
        del self._buffer[: end + 1]
        if message.get("method") == "Runtime.consoleAPICalled":
            self.console.append(" ".join(str(x.get("value")) for x in message["params"]["args"]))
        return message

    def visit(self, url: str) -> None:
        self.send("Page.navigate", url=url)
        self.until("document.readyState === 'complete'")

    def call(self, function: str, *arguments: Any) -> Any:
        """Calls a JavaScript function in the page, and awaits it. Values travel as JSON."""
        expression = f"({function})(...{json.dumps(arguments)})"
        reply = self.send(
            "Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True
        )
        if details := reply.get("exceptionDetails"):
            raise PageError(details.get("exception", {}).get("description") or details["text"])
        return reply["result"].get("value")

    def until(self, condition: str) -> None:
        pause = "await new Promise((resolve) => setTimeout(resolve, 20))"
        self.call(f"async () => {{ while (!(await ({condition}))) {pause}; }}")

    def cpu_seconds(self) -> float:
        """Of all its processes so far. Unlike the clock's time, other programs add little to it."""
        session, self._session = self._session, {}  # which addresses the browser, not its page
        try:
            return sum(x["cpuTime"] for x in self.send("SystemInfo.getProcessInfo")["processInfo"])
        finally:
            self._session = session

    def wait_until_idle(self) -> None:
        """A new browser is busy with its profile for a second or two."""
        for _ in range(20):
            before = self.cpu_seconds()
            time.sleep(0.5)
            if self.cpu_seconds() - before < 0.03:
                return

    def close(self) -> None:
        try:
            self._process.communicate(timeout=10)  # it ends when its pipe does
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._profile.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
