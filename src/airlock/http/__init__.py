"""HTTP/1.1 connections on asyncio, with llhttp (httptools) as the parser and the event loop's TLS.

These thin protocols stand in for a web framework and an HTTP client because those two alone use up the whole time
that Airlock allows itself per call (docs/architecture.md has the figures). Nothing here knows about budgets.
"""
