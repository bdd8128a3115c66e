"""The coordinator's line to its helper."""

import ssl
from collections.abc import Callable
from pathlib import Path

import httpx
import msgspec
import tenacity

from hushfed.deployment.helper import files
from hushfed.deployment.protocol.invitation import parse_address
from hushfed.deployment.tls import client_context
from hushfed.errors import InputError, RunError, first_line
from hushfed.secagg.helper import SEALED_SEED_BYTES, BadSeeds, Batch, Masks
from hushfed.secagg.messages import PeerError

LOOPBACK = ("localhost", "127.0.0.1", "::1")
TIMEOUT = httpx.Timeout(600.0, connect=10.0)  # A large batch takes the helper minutes.


class HelperLink:
    """The helper repeats its answer to the same batch, so whatever fails is simply sent again."""

    def __init__(
        self,
        path: Path,
        tell: Callable[[str], None] = lambda _: None,
        gives_up: Callable[[], bool] = lambda: False,
    ) -> None:
        """`path` is the helper's coordinator.json. It waits out an outage until `gives_up`."""
        self._path, self._tell, self._gives_up = path, tell, gives_up
        self.access = files.read_access(path)
        self._address = parse_address(self.access.address)
        try:
            self._tls = client_context(self.access.certificate or "none", None)
        except (ssl.SSLError, TypeError, ValueError):
            raise InputError(f"The certificate in {path} is damaged. Copy it again.") from None

    def check(self) -> None:
        """Waits until the helper is there, and accepts the token."""
        self._send("GET", b"")

    def ask(self, batch: Batch) -> Masks | BadSeeds:
        content = self._send("POST", msgspec.msgpack.encode(batch))
        try:
            reply: Masks | BadSeeds = msgspec.msgpack.decode(content, type=Masks | BadSeeds)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise PeerError(f"The helper's answer is malformed ({first_line(error)}).") from None
        seeds = len(batch.seeds) // SEALED_SEED_BYTES
        if isinstance(reply, BadSeeds) and not (
            reply.places and all(0 <= place < seeds for place in reply.places)
        ):
            raise PeerError("The helper names seeds that are not in the batch.")
        return reply

    def _send(self, method: str, content: bytes) -> bytes:
        def warn(attempt: tenacity.RetryCallState) -> None:
            if attempt.attempt_number == 4:
                self._tell(f"Waiting for the helper at {self.access.address}, at no cost in ε.")

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(ConnectionError),
            wait=tenacity.wait_exponential(0.05, 2.0),
            stop=lambda _: self._gives_up(),
            before_sleep=warn,
            reraise=True,
        )
        try:
            return retrying(self._once, method, content)
        except ConnectionError as error:
            raise RunError(
                f"The helper at {self.access.address} does not answer ({error}). "
                "Run the same command again when it is back."
            ) from None

    def _once(self, method: str, content: bytes) -> bytes:
        try:
            response = httpx.request(
                method,
                self._address.geturl().rstrip("/") + files.BATCH_ROUTE,
                content=content,
                headers={"Authorization": f"Bearer {self.access.token.hex()}"},
                verify=self._tls,
                timeout=TIMEOUT,
                trust_env=self._address.hostname not in LOOPBACK,  # A proxy's is another machine.
            )
        except httpx.TransportError as error:
            if "CERTIFICATE_VERIFY_FAILED" not in str(error):
                raise ConnectionError(first_line(error)) from None
            raise RunError(
                f"{self.access.address} has another certificate than {self._path} names, so "
                "nothing was sent. Ask the helper's operator for its current coordinator.json."
            ) from None
        if response.is_server_error:
            raise ConnectionError(f"HTTP status {response.status_code}")
        if not response.is_success:
            raise RunError(f"The helper refuses: {' '.join(response.text[:300].split())}")
        return response.content
