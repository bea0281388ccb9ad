"""A TCP relay in front of PostgreSQL that loses the answers to some commits."""

import asyncio
import contextlib

from airlock.http.background import Background


@contextlib.contextmanager
def losing_commits(url, port, every):
    """Yields the URL to use, and a list that gains an item for each answer lost."""
    commits, lost = [], []

    async def connection(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        doomed = False

        async def up():
            nonlocal doomed
            while data := await reader.read(65536):
                if b"COMMIT" in data:
                    commits.append(1)
                    doomed = len(commits) % every == 0
                far_writer.write(data)
            far_writer.close()

        async def down():
            while (data := await far_reader.read(65536)) and not doomed:
                writer.write(data)
            lost.extend([1] * doomed)
            writer.close()

        await asyncio.gather(up(), down(), return_exceptions=True)

    with contextlib.closing(Background()) as background:
        server = background.submit(asyncio.start_server(connection, "127.0.0.1", 0)).result()
        yield url.replace(f":{port}/", f":{server.sockets[0].getsockname()[1]}/"), lost
