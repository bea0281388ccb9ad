"""Compressed bodies, decoded no further than a limit."""

import zlib

_ZLIB_OR_GZIP = zlib.MAX_WBITS | 32


class UnknownEncoding(Exception):
    pass


def decompress(body: bytes, encoding: bytes, limit: int) -> bytes:
    """Raises OverflowError past the limit, and ValueError if the body is not what its header says."""
    encoding = encoding.strip().lower()
    if encoding in (b"", b"identity"):
        return body
    if encoding in (b"gzip", b"x-gzip", b"deflate"):
        decoder = zlib.decompressobj(_ZLIB_OR_GZIP)
        try:
            plain = decoder.decompress(body, limit + 1)
        except zlib.error as error:
            raise ValueError(error) from None
    elif encoding == b"zstd":
        import zstandard

        try:
            plain = zstandard.ZstdDecompressor().stream_reader(body, read_across_frames=True).read(limit + 1)
        except zstandard.ZstdError as error:
            raise ValueError(error) from None
    else:
        raise UnknownEncoding
    if len(plain) > limit:
        raise OverflowError
    return plain
