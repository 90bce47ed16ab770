"""One message for an input that cannot be read, whichever library found out."""

import lzma
import os
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from streamblr.design.labels import printable
from streamblr.errors import DataError, StreamblrError
from streamblr.io.uris import is_remote


class Unreadable(DataError):
    """An input that is damaged, cut short or changing, as one is while it is still being written."""


class NotData(DataError):
    """A file among the sources that is to be passed over. The message is one sentence that names it and says why."""


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Turn whatever a damaged or missing input raises into one message that names it."""
    try:
        yield
    except (StreamblrError, MemoryError):
        raise
    except (OSError, EOFError, pa.ArrowException, lzma.LZMAError, UnicodeDecodeError) as error:
        reason, way_out = " ".join(str(error).split())[:300], "It may be damaged or cut short: repair or remove it"
        if isinstance(error, OSError) and error.errno:
            reason, way_out = os.strerror(error.errno), "Check that it exists and may be read"
        elif isinstance(error, OSError) and is_remote(path):  # a refused request and a damaged page raise alike
            way_out = "Check that it exists, may be read and is whole"
        raise Unreadable(f"{path} cannot be read: {printable(reason).rstrip('.')}. {way_out}, and run again.") from None
