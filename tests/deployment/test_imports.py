import runpy
import subprocess
import sys
from asyncio import sslproto
from importlib import import_module


def run(program):
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_server_leaves_the_tls_buffers_of_other_code_alone():
    import_module("hushfed.deployment.coordinator.server")
    untouched = runpy.run_path(sslproto.__file__, run_name="asyncio.copy")["SSLProtocol"]
    assert sslproto.SSLProtocol.max_size == untouched.max_size


def test_withdrawal_and_identity_need_no_torch_and_no_server():
    run(
        "import sys, hushfed; hushfed.withdraw\n"
        "from hushfed.deployment.client.membership import identity\n"
        "assert not {'torch', 'aiohttp'} & set(sys.modules)"
    )
