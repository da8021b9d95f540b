"""Runs `vllm serve` on loopback, and times streamed answers. The benchmarks use it too."""

import contextlib
import json
import math
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from http.client import HTTPResponse
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

_HOST = "127.0.0.1"
_START_SECONDS, _STOP_SECONDS, _ANSWER_SECONDS = 1800, 30, 600
_LOG_LINES_SHOWN = 30
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class ServerError(Exception):
    """The server did not start, or did not answer."""


@dataclass(frozen=True)
class Timing:
    """One answer, as its client saw it."""

    first_token_seconds: float
    later_seconds: float
    tokens: int

    @property
    def seconds_per_token(self) -> float:
        """The time between tokens, after the first."""
        return self.later_seconds / max(self.tokens - 1, 1)


class Server:
    """A `vllm serve` process, which ends with the `with` block."""

    def __init__(
        self,
        model: str,
        flags: Sequence[str],
        log: Path,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        with socket.socket() as probe:
            probe.bind((_HOST, 0))
            port = probe.getsockname()[1]
        self.url, self.log = f"http://{_HOST}:{port}", log
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
        # vLLM finds its build tools, such as ninja, on the PATH of an activated environment.
        path = os.pathsep.join(
            [str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]
        )
        own = {
            "PATH": path,
            "VLLM_HOST_IP": _HOST,
            "VLLM_NO_USAGE_STATS": "1",
            "PYTHONUNBUFFERED": "1",
        }
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [*command, "--host", _HOST, "--port", str(port), *flags],
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, **own, **(environment or {})},
                start_new_session=True,
            )
        self._started = time.monotonic()
        self.ready_seconds = math.nan

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # any worker that is left
        self._process.wait()

    def log_lines(self) -> list[str]:
        """Return what the server has printed so far."""
        return self.log.read_text(errors="replace").splitlines()

    def _failure(self, what: str) -> ServerError:
        tail = "\n".join(self.log_lines()[-_LOG_LINES_SHOWN:])
        return ServerError(f"the server {what}. Its log, {self.log}, ends:\n{tail}")

    def wait_until_ready(
        self, on_tick: Callable[[float], object] = lambda seconds: None, tick_seconds: float = 1
    ) -> None:
        """Poll the server, passing the seconds since its start to `on_tick`."""
        while self._process.poll() is None:
            with contextlib.suppress(OSError), _direct.open(f"{self.url}/health", timeout=5):
                self.ready_seconds = time.monotonic() - self._started
                return
            if (waited := time.monotonic() - self._started) > _START_SECONDS:
                raise self._failure(f"was not ready after {_START_SECONDS} s")
            on_tick(waited)
            time.sleep(tick_seconds)
        raise self._failure(f"stopped with status {self._process.returncode}")

    @contextlib.contextmanager
    def _response(self, path: str, body: Mapping[str, Any] | None) -> Iterator[HTTPResponse]:
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, data, headers)
        try:
            with _direct.open(request, timeout=_ANSWER_SECONDS) as response:
                yield response
        except HTTPError as error:
            reason = error.read().decode(errors="replace")
            raise self._failure(f"answered {error.code}: {reason}") from error
        except OSError as error:
            raise self._failure(f"did not answer: {error}") from error

    def fetch(self, path: str, body: Mapping[str, Any] | None = None) -> str:
        """Return the whole answer to a POST of `body`, or to a GET without one."""
        with self._response(path, body) as response:
            return response.read().decode()

    def stream(
        self,
        path: str,
        body: Mapping[str, Any],
        on_choice: Callable[[Any], object] = lambda choice: None,
    ) -> Timing:
        """Request a greedy completion, pass each streamed choice to `on_choice`, and time it."""
        usage = {"include_usage": True, "continuous_usage_stats": True}
        body = {"temperature": 0, "stream": True, "stream_options": usage, **body}
        arrivals: dict[int, float] = {}
        start = time.perf_counter()
        with self._response(path, body) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        raise self._failure(f"failed: {event['error']}")
                    if tokens := event["usage"]["completion_tokens"]:
                        arrivals.setdefault(tokens, time.perf_counter())
                    for choice in event["choices"]:
                        on_choice(choice)
        if not arrivals:
            raise self._failure("sent no token")
        first, last = min(arrivals.values()), max(arrivals.values())
        return Timing(first - start, last - first, max(arrivals))
