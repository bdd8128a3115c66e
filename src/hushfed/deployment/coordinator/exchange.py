"""The one route that clients use. Nothing large is read from a sender who is not expected."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from aiohttp import web

from hushfed.deployment.coordinator.hub import Hub, Step
from hushfed.deployment.coordinator.places import Places
from hushfed.deployment.coordinator.registry import Member, Registry, require_unit
from hushfed.deployment.protocol import wire
from hushfed.deployment.protocol.wire import Buffer, DeniedError, VersionError, WireError
from hushfed.runs.folder import digest

CHUNK = 1 << 16
HEAD_SECONDS = 10.0
SLOWEST = 4096  # Bytes a second.


class TooLargeError(WireError):
    pass


STATUS = {
    DeniedError: 403,
    TooLargeError: 413,
    WireError: 400,
    VersionError: 400,
    TimeoutError: 408,
}


@dataclass(frozen=True, kw_only=True)
class Offer:
    """What the coordinator has for every client."""

    terms: bytes
    files: dict[str, bytes]
    needs_unit: str | None
    most_payload: int


class Exchange:
    def __init__(
        self,
        hub: Hub,
        places: Places | None,
        registry: Registry,
        offer: Offer,
        count_refusal: Callable[[int], None],
    ) -> None:
        """Only a run of check-in rounds has `places`."""
        self._places, self._terms = places, digest(offer.terms)
        hub.files |= {digest(content): content for content in offer.files.values()}
        self._hub, self._registry, self._offer = hub, registry, offer
        self._count_refusal, self._idle = count_refusal, hub.timers.idle_seconds
        self._noted = wire.Noted(self._idle)

    async def handle(self, request: web.Request) -> web.StreamResponse:
        try:
            message, size = await self._read_head(request)
            answer, payload = await self._answer(request, message, size)
        except (DeniedError, WireError, TimeoutError) as error:
            self._count_refusal(status := STATUS[type(error)])
            if isinstance(error, VersionError) and error.version == 1:
                notice = wire.upgrade_notice()
                return web.Response(body=notice, status=status, content_type=wire.MEDIA_TYPE)
            code: wire.Code = "malformed" if isinstance(error, WireError) else "slow"
            code = error.code if isinstance(error, DeniedError) else code
            refusal = wire.Refusal(str(error) or "The request came too slowly.", code)
            return await self._send(request, refusal, b"", status, last=True)
        # TLS keeps its buffers at their largest while a connection lasts, so an upload ends it.
        return await self._send(request, answer, payload, last=size > CHUNK)

    async def _read_head(self, request: web.Request) -> tuple[wire.Up, int]:
        _credential(request)
        if (declared := request.content_length or 0) > self._offer.most_payload + wire.MOST_HEADER:
            raise TooLargeError(f"No message of this run has {declared:,} bytes.")
        try:
            async with asyncio.timeout(min(HEAD_SECONDS, self._idle)):
                header, size = wire.lengths(await request.content.readexactly(wire.PREFIX.size))
                if wire.PREFIX.size + header + size != declared:
                    raise WireError("The message's lengths do not add up to its Content-Length.")
                return wire.decode(await request.content.readexactly(header), wire.UP), size
        except asyncio.IncompleteReadError:
            raise WireError("The message is cut short.") from None

    async def _answer(
        self, request: web.Request, message: wire.Up, size: int
    ) -> tuple[wire.Down, Buffer]:
        credential, hub = _credential(request), self._hub
        if size and not isinstance(message, wire.Update | wire.Answer | wire.Secure):
            raise WireError("This message takes no payload.")
        if isinstance(message, wire.Join):
            hub.hear(self._registry.redeem(message, credential, self._offer.needs_unit))
            return self._noted, self._offer.terms
        hub.hear(member := self._registry.holder_of(credential))
        if not isinstance(message, wire.Withdraw):  # It may have joined in an earlier run.
            require_unit(member, self._offer.needs_unit)
        read, places = partial(self._read, request, member, size), self._places
        if getattr(message, "terms", None) not in (None, self._terms):
            await read(None)
            return wire.ComeBack("other-run", 0.1), b""
        match message:
            case wire.CheckIn() if places:
                return await places.check_in(member, message)
            case wire.Answer() if places:
                return await places.answer(member, message, size, read), b""
            case wire.Poll() if not places:
                task = await hub.task_for(member, message)
                self._registry.holder_of(credential)  # It may have been revoked while it waited.
                if task and hub.step:
                    hub.step.sent += len(task[1])
                return task or (self._noted, b"")
            case wire.CheckIn() | wire.Answer() | wire.Poll():
                raise WireError("This message belongs to another kind of round than this run's.")
            case wire.Fetch():
                if message.file not in hub.files:
                    raise WireError("The coordinator has no file with this hash.")
                return self._noted, hub.files[message.file]
            case wire.Withdraw():
                self._registry.remove(member.client, "withdrawn")
                hub.forget(member.client)
                if places:
                    places.forget(member.client)
            case wire.Accept() if places:
                places.forget(member.client)
            case wire.Accept() | wire.Decline() | wire.Update() | wire.Secure():
                await self._take(request, member, message, size)
        return self._noted, b""

    async def _take(
        self, request: web.Request, member: Member, reply: wire.Reply, size: int
    ) -> None:
        """A late or repeated answer is acknowledged like any other, and counts for nothing."""
        step, client = self._hub.step, member.client
        if step and step.awaits(client, reply.turn):
            if isinstance(reply, wire.Decline):
                return step.drop(client)
            if not isinstance(reply, step.expects) or size not in step.sizes:
                self._registry.log(client, "sent an answer of the wrong kind or size")
                step.drop(client)
                fault = TooLargeError if size >= step.sizes.stop else WireError
                raise fault(f"The round expects no {type(reply).__name__} of {size:,} bytes.")
            return await self._take_in(request, member, reply, size, step)
        return await self._read(request, member, size, None)

    async def _take_in(
        self, request: web.Request, member: Member, reply: wire.Reply, size: int, step: Step
    ) -> None:
        client = member.client
        if earlier := step.uploading.get(client):  # Its sender has given up on it.
            earlier.cancel()
        task, kept = asyncio.current_task(), False
        assert task
        step.uploading[client] = task
        try:
            await step.room.acquire()
            try:
                payload = bytearray(size) if step.awaits(client, reply.turn) else None
                await self._read(request, member, size, payload)
                if kept := payload is not None and step.awaits(client, reply.turn):
                    assert payload is not None
                    step.received += size
                    step.answers.put((client, reply, payload))
                    step.drop(client)
            finally:
                if not kept:
                    step.room.release()
        finally:
            if step.uploading.get(client) is task:
                del step.uploading[client]

    async def _read(
        self, request: web.Request, member: Member, size: int, into: bytearray | None
    ) -> None:
        began, got = time.monotonic(), 0
        while got < size:
            behind = time.monotonic() - began - got / SLOWEST
            async with asyncio.timeout(self._idle - max(behind, 0)):
                chunk = await request.content.readany()
            if not chunk:
                raise WireError("The message is cut short.")
            if into is not None:
                into[got : got + len(chunk)] = chunk
            got += len(chunk)
            self._hub.hear(member)

    async def _send(
        self,
        request: web.Request,
        message: wire.Down,
        payload: Buffer,
        status: int = 200,
        last: bool = False,
    ) -> web.StreamResponse:
        head, view = wire.head_of(message, len(payload)), memoryview(payload)
        whole = len(view) <= CHUNK
        response = web.Response(body=head + view) if whole else web.StreamResponse()
        response.set_status(status)
        response.content_type = wire.MEDIA_TYPE
        if last:
            response.force_close()
        if not whole and (transport := request.transport):
            response.content_length = len(head) + len(view)
            transport.set_write_buffer_limits(CHUNK)
            with suppress(ConnectionError, TimeoutError):
                await response.prepare(request)
                await response.write(head)
                for first in range(0, len(view), CHUNK):
                    async with asyncio.timeout(self._idle + 2 * CHUNK / SLOWEST):
                        await response.write(view[first : first + CHUNK])
                    await asyncio.sleep(0)  # A fast link must not keep the loop to itself.
                return response
            transport.abort()
        return response


def _credential(request: web.Request) -> bytes:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    with suppress(ValueError):
        if scheme == "Bearer" and len(credential := bytes.fromhex(token)) == 32:
            return credential
    raise DeniedError("The request has no credential. Join with an invitation.")
