"""From the body of a request to a model that is ready to be served."""

from __future__ import annotations

import asyncio
import mmap
import os
import tempfile
from typing import IO

import pyarrow as pa
from fastapi import Request

from streamblr.checkpoint import Stored
from streamblr.checkpoint.reader import failing
from streamblr.errors import StreamblrError
from streamblr.model import Model
from streamblr.server.bodies import Refusal, pieces
from streamblr.server.columns import warmed


def _loaded(file: IO[bytes]) -> Model:
    """The file is mapped, so its bytes take no memory that the system cannot have back."""
    file.flush()
    data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.tell() else b""
    try:
        return warmed(Model.from_checkpoint(Stored.of(pa.py_buffer(data), "The upload")))
    except StreamblrError as error:
        raise Refusal(422, str(error), "bad_checkpoint") from None


async def received_model(request: Request, checkpoint: str, most_bytes: int, loading: asyncio.Lock) -> Model:
    """The body goes to a file without a name, on the checkpoint's disk. Uploads take turns only at `loading`."""
    with (
        failing("store", "the upload", "Make room beside the checkpoint, and send it again."),
        tempfile.TemporaryFile(dir=os.path.dirname(checkpoint)) as file,
    ):
        async for piece in pieces(request, most_bytes, "max_model_bytes"):
            await asyncio.to_thread(file.write, piece)
        async with loading:
            return await asyncio.to_thread(_loaded, file)
