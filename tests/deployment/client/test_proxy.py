"""A client behind HTTPS_PROXY. The proxy is on loopback, and reaches one coordinator alone."""

import socket
from contextlib import closing, suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer

import pytest
from deployment.rig import WAIT, Rig, in_thread

from hushfed.deployment.coordinator.certificates import made_certificate
from hushfed.deployment.coordinator.registry import Registry
from hushfed.deployment.protocol.invitation import parse_address
from hushfed.deployment.tls import server_context

NAME, ONE_ROUND = "coordinator.invalid:8443", {"training.rounds": 1}


class Tunnel(StreamRequestHandler):
    def handle(self):
        proxy = self.server
        proxy.asked.append(self.rfile.readline().decode().strip())
        while self.rfile.readline().strip():
            pass
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        with suppress(OSError):
            if proxy.own_tls:
                with proxy.own_tls.wrap_socket(self.connection, server_side=True) as opened:
                    proxy.carried += opened.recv(4096)
                return
            with socket.create_connection(("127.0.0.1", proxy.target)) as far:
                in_thread(self.pump, far, self.connection)
                self.pump(self.connection, far)

    def pump(self, source, sink):
        while data := source.recv(8192):
            self.server.carried += data
            sink.sendall(data)
        sink.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def proxy(monkeypatch):
    def on_loopback(host, *rest, resolve=socket.getaddrinfo, **options):
        assert host == "127.0.0.1"
        return resolve(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", on_loopback)
    with ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.daemon_threads, server.asked, server.carried, server.own_tls = True, [], b"", None
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{server.server_address[1]}")
        in_thread(server.serve_forever, 0.01)
        yield server
        server.shutdown()


def test_a_client_trains_through_a_proxy_that_reads_nothing(tmp_path, proxy):
    rig = Rig(tmp_path, ONE_ROUND, clients=1).enrol(address=NAME)
    served = rig.serve()
    proxy.target = parse_address(rig.address).port
    rig.finish(served, [rig.join("0")])
    assert rig.log[0]["included"] == 1 and set(proxy.asked) == {f"CONNECT {NAME} HTTP/1.1"}
    assert proxy.carried and b"Bearer" not in proxy.carried and b"HUSH" not in proxy.carried


def test_a_proxy_that_ends_tls_is_refused_although_the_system_trusts_it(
    tmp_path, proxy, monkeypatch
):
    with closing(Registry(tmp_path / "proxy")) as registry:
        certificate, key = made_certificate(registry)
    proxy.own_tls = server_context(certificate, key)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    refusal = str(Rig(tmp_path, clients=1).enrol(address=NAME).join("0").exception(WAIT))
    assert "does not vouch for" in refusal and "A proxy must pass TLS through" in refusal
    assert (len(proxy.asked), proxy.carried) == (1, b"")


def test_a_coordinator_on_loopback_is_reached_without_the_proxy(tmp_path, proxy):
    (rig := Rig(tmp_path, ONE_ROUND, clients=1)).run()
    assert rig.log[0]["included"] == 1 and proxy.asked == []


def test_a_proxy_that_is_no_address_is_named(tmp_path, proxy, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "gopher://me:password@127.0.0.1:1")
    refusal = str(Rig(tmp_path, clients=1).enrol(address=NAME).join("0").exception(WAIT))
    assert "Write a proxy as http://host:port" in refusal and "password" not in refusal
