"""The user's own small JSON object, which is saved with a model."""

import json
import math
from typing import Any

from streamblr.errors import UsageError

MOST_BYTES, DEEPEST = 64 << 10, 32


def _copied(value: object, name: str, depth: int) -> Any:
    """Only what JSON gives back as it was. Each container is listed in one step, since a thread may be changing it."""
    if depth > DEEPEST:
        raise UsageError(f"The metadata is nested more than {DEEPEST} deep, or holds itself. Flatten it.")
    if isinstance(value, dict):
        items = value.copy().items()
        if others := [key for key, _ in items if not isinstance(key, str)]:
            raise UsageError(f"{name} has the key {others[0]!r:.60}, and JSON's keys are text. Convert it with str().")
        return {key: _copied(item, f"{name}[{key!r:.60}]", depth + 1) for key, item in items}
    if isinstance(value, list):
        return [_copied(item, f"{name}[{i}]", depth + 1) for i, item in enumerate(value.copy())]
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise UsageError(
        f"{name} is {value!r:.60}, which is not JSON. Use a str, int, finite float, bool, None, list or dict."
    )


def as_text(metadata: object) -> str:
    if not isinstance(metadata, dict):
        raise UsageError(f"The metadata must be a dict, not {metadata!r:.60}.")
    text = json.dumps(_copied(metadata, "metadata", 1), separators=(",", ":"))
    if len(text) > MOST_BYTES:
        raise UsageError(
            f"The metadata takes {len(text):,} bytes as JSON, and the limit is {MOST_BYTES >> 10} KiB. Keep the rest "
            f"in a file of its own."
        )
    return text


def checked(metadata: object) -> dict[str, Any]:
    """A copy as it would come back from a checkpoint."""
    return dict(json.loads(as_text(metadata)))
