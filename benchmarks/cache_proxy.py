"""A proxy on loopback that holds each HTTP request back for a while, as a distant store would."""

import asyncio
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from urllib.parse import urlsplit

_HOST = "127.0.0.1"


@contextmanager
def delaying_proxy(endpoint: str, seconds: float) -> Iterator[str]:
    """Its endpoint. It runs in a process of its own, away from the loader's GIL, and suits reads only."""
    command = [sys.executable, __file__, str(urlsplit(endpoint).port), str(seconds)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as proxy:
        assert proxy.stdout is not None
        yield f"http://{_HOST}:{int(proxy.stdout.readline())}"


async def _forward(port: int, seconds: float, ask: asyncio.StreamReader, tell: asyncio.StreamWriter) -> None:
    replies, store = await asyncio.open_connection(_HOST, port, limit=1 << 20)

    async def copy_replies() -> None:
        with suppress(ConnectionError):
            while content := await replies.read(1 << 20):
                tell.write(content)
                await tell.drain()
        tell.close()

    copying = asyncio.create_task(copy_replies())
    with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
        while request := await ask.readuntil(b"\r\n\r\n"):
            await asyncio.sleep(seconds)
            store.write(request)
    copying.cancel()
    store.close()


async def _serve(port: int, seconds: float) -> None:
    server = await asyncio.start_server(partial(_forward, port, seconds), _HOST, 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # until the benchmark ends, however it does


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1]), float(sys.argv[2])))
