"""What both ends of any streaming call need."""

import asyncio
from collections.abc import AsyncIterator

import grpc

from peer.transport.messages import MalformedError

# Writing to a call that has ended raises InvalidStateError.
CALL_FAILURES = (grpc.aio.AioRpcError, asyncio.InvalidStateError, TimeoutError, MalformedError)


async def next_message[Message](messages: AsyncIterator[Message], timeout_s: float) -> Message:
    async with asyncio.timeout(timeout_s):
        if (message := await anext(messages, None)) is None:
            raise EOFError
        return message
