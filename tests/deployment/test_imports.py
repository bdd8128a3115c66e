import subprocess
import sys


def run(program):
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_server_leaves_the_tls_buffers_of_other_code_alone():
    run(
        "from asyncio.sslproto import SSLProtocol; before = SSLProtocol.max_size\n"
        "import hushfed.deployment.coordinator.server\n"
        "assert SSLProtocol.max_size == before"
    )


def test_withdrawal_and_identity_need_no_torch_and_no_server():
    run(
        "import sys, hushfed; hushfed.withdraw\n"
        "from hushfed.deployment.client.membership import identity\n"
        "assert not {'torch', 'aiohttp'} & set(sys.modules)"
    )
