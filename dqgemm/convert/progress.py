"""Progress bars for people who are watching."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm


def progress_bar(items: Iterable[Any] | None = None, *, show: bool = True, **options: Any) -> Any:
    """A tqdm bar that is drawn only in a terminal or a notebook, and only while transformers' own bars are on."""
    switch = sys.modules.get("transformers.utils.logging")  # a program without transformers has no switch to follow
    is_wanted = show and (switch is None or switch.is_progress_bar_enabled())
    return tqdm(items, disable=None if is_wanted else True, **options)  # None keeps it out of files and pipes
