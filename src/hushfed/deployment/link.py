"""A client's line to its coordinator. It only dials out, and needs the standard library alone."""

import random
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.client import HTTPException, HTTPResponse, HTTPSConnection, IncompleteRead
from threading import Event, Thread

from hushfed.deployment import wire
from hushfed.deployment.certificates import client_context
from hushfed.deployment.invitation import Invitation, parse_address
from hushfed.deployment.wire import Buffer, WireError
from hushfed.errors import HushfedError, InputError, RunError, first_line

CHUNK = 1 << 18
FIRST_DELAY, LONGEST_DELAY = 0.05, 10.0
FIRST_IDLE = 10.0  # Until the coordinator has named its own.
PASSING = (408, 429, 500, 502, 503, 504)  # From the coordinator, or a proxy before it.


class Link:
    """Every message may be sent twice, so whatever fails is simply tried again."""

    def __init__(
        self,
        invitation: Invitation,
        credential: bytes,
        patience: float,
        tell: Callable[[str], None],
        is_over: Callable[[], bool] = lambda: False,
    ) -> None:
        self._invitation, self._patience, self._tell = invitation, patience, tell
        try:
            tls = client_context(invitation.certificate, invitation.authority)
        except (ssl.SSLError, TypeError, ValueError):
            raise InputError("The invitation's certificate is damaged. Copy it again.") from None
        self._new_line = partial(_Line, invitation, tls, credential)
        self._line, self._is_over = self._new_line(), is_over
        self._idle, self._reached, self._asked = FIRST_IDLE, 0.0, 0.0

    def close(self) -> None:
        self._line.close()

    def send(
        self, message: wire.Up, payload: Buffer = b"", most: int = 0, patience: float | None = None
    ) -> tuple[wire.Down, bytearray]:
        """`most` is the longest payload that the answer may have."""
        delay, began, warned = 0.0, None, False
        patience = self._patience if patience is None else patience
        while True:
            try:
                return self._once(self._line, message, payload, most)
            except ssl.SSLCertVerificationError as error:
                raise RunError(
                    f"{self._invitation.current_address()} has a certificate that the invitation "
                    f"does not vouch for ({error.verify_message}), so nothing was sent. Check the "
                    "address with the operator."
                ) from None
            except (OSError, HTTPException) as error:
                self._line.close()
                began = began or time.monotonic()
                waited = time.monotonic() - max(began, self._reached)
                # The first failure may be no more than a connection that was closed while idle.
                if (delay and waited >= patience) or self._is_over():
                    raise RunError(
                        f"The coordinator has not answered for {patience:g} seconds "
                        f"({first_line(error)}). Run the same command again when it is back."
                    ) from None
                if waited > 1 and not warned:
                    self._tell(f"No answer; trying again for up to {patience:g} seconds.")
                    warned = True
            time.sleep(delay * random.SystemRandom().uniform(0.5, 1))
            delay = min(max(1.5 * delay, FIRST_DELAY), LONGEST_DELAY, self._idle / 5)

    @contextmanager
    def staying_alive(self) -> Iterator[None]:
        """Tells the coordinator that this client is there, while it trains or a model travels."""
        over = Event()

        def beat() -> None:
            while not over.wait(self._idle / 10):
                if time.monotonic() - self._asked > self._idle * 0.4:
                    line = self._new_line()
                    with closing(line), suppress(OSError, HTTPException, HushfedError):
                        self._once(line, wire.Alive(), b"", 0)

        Thread(target=beat, name="hushfed-alive", daemon=True).start()
        try:
            yield
        finally:
            over.set()

    def _once(
        self, line: "_Line", message: wire.Up, payload: Buffer, most: int
    ) -> tuple[wire.Down, bytearray]:
        self._asked = time.monotonic()
        answer, body = line.exchange(message, payload, most, timeout=self._idle + 1)
        if isinstance(answer, wire.Refusal):
            raise RunError(f"The coordinator refuses: {' '.join(answer.reason.split())}")
        if isinstance(answer, wire.Noted):
            self._idle = answer.idle_seconds
        self._reached = time.monotonic()
        return answer, body


class _Line:
    """One connection, for one thread."""

    def __init__(self, invitation: Invitation, tls: ssl.SSLContext, credential: bytes) -> None:
        self._invitation, self._tls, self._path = invitation, tls, ""
        self._headers = {
            "Authorization": f"Bearer {credential.hex()}",
            "Content-Type": wire.MEDIA_TYPE,
        }
        self._connection: HTTPSConnection | None = None

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def exchange(
        self, message: wire.Up, payload: Buffer, most: int, timeout: float
    ) -> tuple[wire.Down, bytearray]:
        connection = self._connection = self._connection or self._dial()
        connection.timeout = timeout
        if connection.sock:
            connection.sock.settimeout(timeout)
        head, view = wire.head_of(message, len(payload)), memoryview(payload)
        parts = (view[first : first + CHUNK] for first in range(0, len(view), CHUNK))
        headers = self._headers | {"Content-Length": str(len(head) + len(view))}
        connection.request("POST", self._path, [head, *parts], headers)
        with connection.getresponse() as response:
            return _read(response, most)

    def _dial(self) -> HTTPSConnection:
        if (address := self._invitation.current_address()) is None:
            raise ConnectionError("it has not been started yet")
        parts = parse_address(address)
        self._path = parts.path.rstrip("/") + wire.ROUTE
        return HTTPSConnection(parts.hostname or "", parts.port or 443, context=self._tls)


def _read(response: HTTPResponse, most: int) -> tuple[wire.Down, bytearray]:
    if response.status in PASSING:
        raise ConnectionError(f"HTTP status {response.status}")
    if response.getheader("Content-Type") != wire.MEDIA_TYPE:
        raise WireError(
            f"The address answers with HTTP status {response.status} and no hushfed message. "
            "The operator should check it, and any proxy's path and size limit."
        )
    header, size = wire.lengths(_exactly(response, wire.PREFIX.size))
    if size > most:
        raise WireError(f"The coordinator sends {size:,} bytes, and the plan allows {most:,}.")
    message, payload = wire.decode(_exactly(response, header), wire.DOWN), _exactly(response, size)
    if response.read(1):
        raise WireError("The coordinator sends more than its message declares.")
    return message, payload


def _exactly(response: HTTPResponse, size: int) -> bytearray:
    view, got = memoryview(content := bytearray(size)), 0
    while got < size:
        if not (count := response.readinto(view[got : got + CHUNK])):
            raise IncompleteRead(b"")
        got += count
    return content
