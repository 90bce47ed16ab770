"""Work on a large model in a process of its own, where it does not compete with requests for the GIL.

The child only reads files, and sends its result down a pipe. So nothing is ever written in a dead server's name.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Literal

from streamblr.checkpoint import container, read
from streamblr.checkpoint.places import place_of
from streamblr.checkpoint.reader import read_for_replica
from streamblr.errors import CheckpointError, StreamblrError
from streamblr.model import Model

# Up to these sizes, copying a model and saving the copy in a thread takes the interpreter only milliseconds.
_MOST_GROUPS, _MOST_BYTES = 1_000, 4 << 20
_PIECE_BYTES = 1 << 20
_NICENESS = 10


def is_large(model: Model, checkpoint_bytes: int) -> bool:
    return checkpoint_bytes > _MOST_BYTES or (model.settings.by is not None and len(model.groups) > _MOST_GROUPS)


class Child:
    """One job on the checkpoint at `path`. One thread reads its `output`, and any may `kill` it."""

    def __init__(self, job: Literal["fold", "summary"], path: str) -> None:
        self._job, self._path = job, path
        self._process: subprocess.Popen[bytes] | None = None
        self.killed = False

    def output(self) -> Generator[bytes, None, None]:
        """In pieces. It ends in a CheckpointError unless it is whole."""
        command = [sys.executable, "-P", "-W", "ignore", "-m", __name__, self._job, self._path]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment) as process:
            assert process.stdout is not None and process.stderr is not None
            self._process = process
            if self.killed:
                process.kill()
            if hasattr(os, "setpriority"):
                os.setpriority(os.PRIO_PROCESS, process.pid, os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS)
            yield from iter(partial(process.stdout.read, _PIECE_BYTES), b"")
            complaints = process.stderr.read().decode(errors="replace").splitlines()
            if status := process.wait():
                cause = complaints[-1] if complaints else f"It ended with status {status}."
                raise CheckpointError(f"The process that makes the {self._job} failed. {cause}")

    def kill(self) -> None:
        self.killed = True
        if self._process is not None:
            self._process.kill()


def folded(output: Iterator[bytes]) -> tuple[int, Iterator[bytes]]:
    """From a fold's output: the last record in the new checkpoint, and that checkpoint's bytes."""
    last, _, start = next(output).partition(b"\n")
    return int(last), chain([start], output)


def _fold(path: str) -> Iterator[bytes]:
    checkpoint = Model.from_checkpoint(read(path)).to_checkpoint()
    if (position := checkpoint.journal) is None:
        raise CheckpointError(f"{path} is not the server's own checkpoint.")
    yield b"%d\n" % position.last
    yield from container.encode(replace(checkpoint, journal=position._replace(serving=True)))


def _summary(path: str) -> Iterator[bytes]:
    model = Model.from_checkpoint(read_for_replica(place_of(path))[0])
    yield json.dumps(model.summary().to_dict(), separators=(",", ":")).encode()


def _end_with_the_server() -> None:
    """Nothing is sent to our standard input, and it closes when the server ends, however that happens."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _main(job: str, path: str) -> None:
    for number in signal.SIGINT, signal.SIGTERM:  # sent to the whole group, they are the server's to act on
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_the_server, daemon=True).start()
    try:
        sys.stdout.buffer.writelines({"fold": _fold, "summary": _summary}[job](path))
    except StreamblrError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main(*sys.argv[1:])
