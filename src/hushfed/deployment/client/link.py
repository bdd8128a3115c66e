"""A client's HTTPS connection to its coordinator. It only dials out, through any proxy."""

import ipaddress
import random
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import chain
from threading import Event, Thread

import httpx
import tenacity

from hushfed.deployment.protocol import wire
from hushfed.deployment.protocol.invitation import Invitation, parse_address
from hushfed.deployment.protocol.wire import Buffer, CheatError, DeniedError, WireError
from hushfed.deployment.tls import client_context
from hushfed.errors import HushfedError, InputError, RunError, first_line
from hushfed.runs.folder import digest

CHUNK = 1 << 18
FIRST_DELAY, LONGEST_DELAY = 0.05, 10.0
FIRST_IDLE = 10.0  # Until the coordinator has named its own.
PASSING = (408, 429, 500, 502, 503, 504)  # From the coordinator, or a proxy before it.
OUTAGES = (OSError, httpx.TransportError)
CLOCK_FAULTS = {9: "behind", 10: "ahead, or the certificate has run out"}  # By OpenSSL's code.


class OutageError(RunError):
    """The coordinator has not answered within the client's patience."""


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
        self._patience, self._tell, self._is_over = patience, tell, is_over
        try:
            tls = client_context(invitation.certificate, invitation.authority)
        except (ssl.SSLError, TypeError, ValueError):
            raise InputError("The invitation's certificate is damaged. Copy it again.") from None
        self._new_session = partial(_Session, invitation, tls, credential)
        self._session = self._new_session()
        self._idle, self._reached, self._asked = FIRST_IDLE, 0.0, 0.0

    def close(self) -> None:
        self._session.close()

    def send(
        self, message: wire.Up, payload: Buffer = b"", most: int = 0, patience: float | None = None
    ) -> tuple[wire.Down, bytearray]:
        """`most` is the longest payload that the answer may have."""
        seconds = self._patience if patience is None else patience
        try:
            return self._retrying(seconds)(self._once, self._session, message, payload, most)
        except OUTAGES as error:
            raise OutageError(
                f"The coordinator has not answered for {seconds:g} seconds "
                f"({first_line(error)}). Run the same command again when it is back."
            ) from None

    def fetch(self, file: wire.Listed, most: int) -> bytes:
        content = bytes(self.send(wire.Fetch(file.sha256), most=min(file.size, most))[1])
        if digest(content) != file.sha256:
            raise CheatError(f"sends another file than the {file.name[:40]!r} that it listed")
        return content

    @contextmanager
    def staying_alive(self) -> Iterator[None]:
        """Tells the coordinator that this client is there, while it trains or a model travels."""
        over = Event()

        def beat() -> None:
            while not over.wait(self._idle / 10):
                if time.monotonic() - self._asked > self._idle * 0.4:
                    with closing(self._new_session()) as session, suppress(*OUTAGES, HushfedError):
                        self._once(session, wire.Alive(), b"", 0)

        Thread(target=beat, name="hushfed-alive", daemon=True).start()
        try:
            yield
        finally:
            over.set()

    def _retrying(self, patience: float) -> tenacity.Retrying:
        """Patience runs from the first failure, and starts again when a heartbeat gets through."""
        began, warned = 0.0, False
        backoff = tenacity.wait_exponential(FIRST_DELAY, min(LONGEST_DELAY, self._idle / 5), 1.5)

        def gives_up(attempt: tenacity.RetryCallState) -> bool:
            nonlocal began, warned
            began = began or time.monotonic()
            waited = time.monotonic() - max(began, self._reached)
            # The first failure may be no more than a connection that was closed while idle.
            if (attempt.attempt_number > 1 and waited >= patience) or self._is_over():
                return True
            if waited > 1 and not warned:
                self._tell(f"No answer; trying again for up to {patience:g} seconds.")
                warned = True
            return False

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(OUTAGES),
            # tenacity's own jitter would draw from the generator that a model may have seeded.
            wait=lambda attempt: backoff(attempt) * random.SystemRandom().uniform(0.5, 1),
            stop=gives_up,
            reraise=True,
        )

    def _once(
        self, session: "_Session", message: wire.Up, payload: Buffer, most: int
    ) -> tuple[wire.Down, bytearray]:
        self._asked = time.monotonic()
        answer, body = session.exchange(message, payload, most, timeout=self._idle + 1)
        if isinstance(answer, wire.Refusal):
            reason = " ".join(answer.reason.split())
            raise DeniedError(f"The coordinator refuses: {reason}", answer.code)
        if isinstance(answer, wire.Noted):
            self._idle = answer.idle_seconds
        self._reached = time.monotonic()
        return answer, body


class _Session:
    """One connection, for one thread. After a failure it reads the address again."""

    def __init__(self, invitation: Invitation, tls: ssl.SSLContext, credential: bytes) -> None:
        self._invitation, self._tls = invitation, tls
        self._headers = {
            "Authorization": f"Bearer {credential.hex()}",
            "Content-Type": wire.MEDIA_TYPE,
            "Accept-Encoding": "identity",
        }
        self._client: httpx.Client | None = None

    def close(self) -> None:
        if self._client:
            self._client.close()
        self._client = None

    def exchange(
        self, message: wire.Up, payload: Buffer, most: int, timeout: float
    ) -> tuple[wire.Down, bytearray]:
        client = self._client = self._client or self._dial()
        head, view = wire.head_of(message, len(payload)), memoryview(payload)
        parts = (bytes(view[first : first + CHUNK]) for first in range(0, len(view), CHUNK))
        headers = self._headers | {"Content-Length": str(len(head) + len(view))}
        try:
            with client.stream(
                "POST", wire.ROUTE, content=chain([head], parts), headers=headers, timeout=timeout
            ) as response:
                return _read(response, most)
        except OUTAGES as error:
            self.close()
            distrust = _certificate_error(error)
            if distrust and (how := CLOCK_FAULTS.get(distrust.verify_code)):
                raise RunError(
                    f"This machine's clock says {time.strftime('%Y-%m-%d %H:%M')}, when the "
                    f"coordinator's certificate is not valid, so nothing was sent. The clock is "
                    f"{how}. Set the clock, and if it is right, tell the operator."
                ) from None
            if distrust:
                raise RunError(
                    f"{self._invitation.current_address()} has a certificate that the invitation "
                    f"does not vouch for ({distrust.verify_message}), so nothing was sent. Check "
                    "the address with the operator. A proxy must pass TLS through, not end it."
                ) from None
            raise

    def _dial(self) -> httpx.Client:
        if (address := self._invitation.current_address()) is None:
            raise ConnectionError("it has not been started yet")
        parts = parse_address(address)
        # A proxy's loopback is another machine's.
        by_proxy = not _is_loopback(parts.hostname or "")
        try:
            return httpx.Client(base_url=parts.geturl(), verify=self._tls, trust_env=by_proxy)
        except (httpx.InvalidURL, ImportError, ValueError):
            raise InputError(
                f"{address} or a proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY is no address that "
                "this client can use. Write a proxy as http://host:port."
            ) from None


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _certificate_error(error: BaseException | None) -> ssl.SSLCertVerificationError | None:
    """httpx has one error for every connection that fails, with the reason among its causes."""
    if error is None or isinstance(error, ssl.SSLCertVerificationError):
        return error
    return _certificate_error(error.__cause__ or error.__context__)


def _read(response: httpx.Response, most: int) -> tuple[wire.Down, bytearray]:
    if response.status_code in PASSING:
        raise ConnectionError(f"HTTP status {response.status_code}")
    if response.headers.get("Content-Type") != wire.MEDIA_TYPE:
        raise WireError(
            f"The address answers with HTTP status {response.status_code} and no hushfed message. "
            "The operator should check it, and any proxy's path and size limit."
        )
    chunks, rest = response.iter_raw(), b""

    def exactly(size: int) -> bytearray:
        nonlocal rest
        content, got = bytearray(size), 0
        while got < size:
            if not (rest := rest or next(chunks, b"")):
                raise ConnectionError("its answer is cut short")
            part, rest = rest[: size - got], rest[size - got :]
            content[got : got + len(part)] = part
            got += len(part)
        return content

    header, size = wire.lengths(exactly(wire.PREFIX.size))
    if size > most:
        raise WireError(f"The coordinator sends {size:,} bytes, and the plan allows {most:,}.")
    message, payload = wire.decode(exactly(header), wire.DOWN), exactly(size)
    if rest or any(chunks):
        raise WireError("The coordinator sends more than its message declares.")
    return message, payload
