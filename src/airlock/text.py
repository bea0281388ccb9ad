"""Ids and names come from users, and stay text wherever they go."""

import re
from collections.abc import Iterable

MAX_ID_LENGTH = 256
MOST_COMPARED = 200

_NOT_IN_IDS = re.compile("[\0\t\n\r\ud800-\udfff]")


def check_id(value: str, name: str) -> str:
    """Tabs and line ends separate the parts of store keys, so no id holds one."""
    if not isinstance(value, str) or not 0 < len(value) <= MAX_ID_LENGTH:
        raise ValueError(f"{name} must be text of 1 to {MAX_ID_LENGTH} characters")
    if not value.isprintable() and _NOT_IN_IDS.search(value):
        raise ValueError(f"{name} must be valid UTF-8 with no tab, line end or NUL")
    return value


def plain(value: object) -> str:
    """Spell out anything that a terminal would obey instead of print."""
    text = str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def nearest(word: str, names: Iterable[str], likeness: float = 0.5) -> str:
    """A suggestion to end an error message with."""
    from difflib import get_close_matches

    likely = list(names)
    for length in range(1, len(word) + 1):  # comparing is slow, and a slip leaves one end of a name as it was
        if len(likely) <= MOST_COMPARED:
            break
        starts, end = (word[:length], word[:length].lower()), word[-length:].lower()
        likely = [name for name in likely if name.startswith(starts) or name.endswith(end)]
    return "".join(f" Did you mean '{name}'?" for name in get_close_matches(word.lower(), likely, 1, likeness))
