"""A trio service that answers each request with tensor work, under a deadline.

A request is a line with a number of steps, and the answer is a line with the largest
eigenvalue of a fixed matrix after that many steps of power iteration. The service listens
on the loopback interface only. By default it sends itself a few requests and ends.
"""

from functools import partial
from typing import Annotated

import numpy as np
import trio
import typer

import runnext

LOOPBACK = "127.0.0.1"
SIZE = 1000
MAX_DIGITS = 9
MAX_LINE_BYTES = 80
STEPS_PER_WAIT = 16  # awaiting this often limits how many ops one request can have queued


async def largest_eigenvalue(ex, matrix, steps):
    # If the deadline passes, the group cancels this request's queued ops.
    async with ex.group():
        vector = ex.tensor(np.ones(SIZE))
        for step in range(steps):
            vector = matrix @ vector
            length = np.sqrt((vector * vector).sum())
            vector = vector / length
            if step % STEPS_PER_WAIT == 0:
                await length
        return await length


async def answer(ex, matrix, request):
    digits = request.strip()
    if not digits.isdigit() or len(digits) > MAX_DIGITS or int(digits) == 0:
        return f"error: send a number of steps, from 1 to {'9' * MAX_DIGITS}"
    return f"{await largest_eigenvalue(ex, matrix, int(digits)):.3f}"


async def receive_line(stream):
    line = b""
    async for data in stream:
        line += data
        if b"\n" in line or len(line) > MAX_LINE_BYTES:
            break
    return line.partition(b"\n")[0]


async def handle(ex, matrix, deadline, stream):
    try:
        reply = "error: the deadline passed"
        with trio.move_on_after(deadline):
            reply = await answer(ex, matrix, await receive_line(stream))
        await stream.send_all(f"{reply}\n".encode())
    except trio.BrokenResourceError:
        pass  # the client has gone


async def ask(port, request):
    async with await trio.open_tcp_stream(LOOPBACK, port) as stream:
        await stream.send_all(f"{request}\n".encode())
        print(f"{request} -> {(await receive_line(stream)).decode()}")


async def run(port, deadline):
    async with runnext.Executor() as ex, trio.open_nursery() as nursery:
        noise = ex.tensor(np.random.default_rng(0).random((SIZE, SIZE)))
        handler = partial(handle, ex, noise + noise.T, deadline)
        listeners = await nursery.start(partial(trio.serve_tcp, host=LOOPBACK), handler, port or 0)
        bound = listeners[0].socket.getsockname()[1]
        print(f"listening on {LOOPBACK}:{bound}", flush=True)
        if port is None:
            async with trio.open_nursery() as clients:
                for request in (100_000_000, 20, "many"):
                    clients.start_soon(ask, bound, request)
            nursery.cancel_scope.cancel()


def main(
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Serve on this port until Ctrl-C.")
    ] = None,
    deadline: Annotated[float, typer.Option(min=0, help="Seconds for each request.")] = 0.5,
):
    """Answer requests for power iteration. One that runs out of time delays no other."""
    try:
        trio.run(run, port, deadline)
    except* KeyboardInterrupt:
        print("stopped")


if __name__ == "__main__":
    typer.run(main)
