"""Changes that an interrupt cannot leave half made.

KeyboardInterrupt can strike between any two lines, and so can whatever a signal handler raises.
"""

from collections.abc import Callable
from typing import ParamSpec

P = ParamSpec("P")


def finish(step: Callable[P, object], *arguments: P.args, **keywords: P.kwargs) -> None:
    """Run `step` to its end even if it is interrupted. It may start twice, so it should only assign."""
    try:
        step(*arguments, **keywords)
    except BaseException:
        step(*arguments, **keywords)
        raise
