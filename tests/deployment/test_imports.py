import subprocess
import sys


def run(program):
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_server_leaves_the_tls_buffers_of_other_code_alone():
    run(
        "from asyncio.sslproto import SSLProtocol; before = SSLProtocol.max_size\n"
        "import hushfed.deployment.listening\n"
        "assert SSLProtocol.max_size == before"
    )
