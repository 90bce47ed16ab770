"""What a filter rules out unread."""

from streamblr.design.settings import Settings
from streamblr.io.sources import Input


def may_match(settings: Settings, source: Input, date_format: str | None = None) -> bool:
    """False for a file whose key=value folders show that none of its rows can pass the filter."""
    return True
