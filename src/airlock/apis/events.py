"""Watches a stream of server-sent events go by, and decodes only those that can matter."""

from airlock.apis.base import Api, Reading

MAX_LINE = 128 * 2**20


class EventScanner:
    __slots__ = ("_api", "_hid", "_hide_usage", "_partial", "_partial_size", "reading")

    def __init__(self, api: Api, reading: Reading, hide_usage: bool) -> None:
        self._api, self.reading, self._hide_usage = api, reading, hide_usage
        self._partial: list[bytes] = []
        self._partial_size = 0
        self._hid = False

    def feed(self, chunk: bytes) -> bytes:
        """What to pass on: every whole line, at once. No client can use part of a line, so that waits for its end."""
        end = chunk.rfind(b"\n") + 1
        if not end:
            self._partial.append(chunk)
            self._partial_size += len(chunk)
            if self._partial_size > MAX_LINE:
                raise OverflowError(f"an event is larger than {MAX_LINE >> 20} MiB")
            return b""
        lines, rest = chunk[:end], chunk[end:]
        if self._partial:
            lines = b"".join((*self._partial, lines))
        self._partial, self._partial_size = [rest] if rest else [], len(rest)
        return self._scan(lines)

    def finish(self) -> bytes:
        """The stream ended cleanly, perhaps without a last line end."""
        rest, self._partial = b"".join(self._partial), []
        return self._scan(rest + b"\n")[:-1] if rest else b""

    def _scan(self, lines: bytes) -> bytes:
        if self._hid:  # the blank line that ended the hidden event
            lines, self._hid = lines.removeprefix(b"\r\n" if lines[0] == 13 else b"\n"), False
        spans = set()
        for marker in self._api.markers:
            found = lines.find(marker)
            while found >= 0:
                end = lines.index(b"\n", found) + 1
                spans.add((lines.rfind(b"\n", 0, found) + 1, end))
                found = lines.find(marker, end)
        if not spans:
            return lines
        kept, kept_from = [], 0
        for start, end in sorted(spans):
            if lines.startswith(b"data:", start) and self._read(lines[start + 5 : end].strip()) and self._hide_usage:
                kept.append(lines[kept_from:start])
                kept_from = end + (2 if lines.startswith(b"\r\n", end) else lines.startswith(b"\n", end))
                self._hid = end == len(lines)
        return b"".join((*kept, lines[kept_from:])) if kept else lines

    def _read(self, data: bytes) -> bool:
        try:
            return self._api.read_event(data, self.reading)
        except (ValueError, RecursionError):
            return False  # not ours to judge; if it held the usage, the call is charged its hold
