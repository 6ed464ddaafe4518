"""A real HTTP/2 proxy. It answers pings itself, and gives each call to the next upstream."""

import os
import shutil
import socket

import pytest

from tests.support.harness import free_port, wait_until


def start_nginx(lab, *upstreams, address=None, directives=""):
    """Returns its address."""
    if not (program := shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip("nginx isn't installed")
    address = address or f"127.0.0.1:{free_port()}"
    servers = "".join(f"server {each} max_fails=0; " for each in upstreams)
    kinds = ("client_body", "fastcgi", "proxy", "scgi", "uwsgi")
    scratch = "".join(f"{kind}_temp_path nginx-{kind}; " for kind in kinds)
    config = lab.write(
        "nginx.conf",
        f"""
        daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            access_log off; {scratch}
            upstream coordinators {{ {servers} }}
            server {{
                listen {address} http2;
                location / {{ grpc_pass grpc://coordinators; {directives} }}
            }}
        }}
        """,
    )
    nginx = lab.start(program, "-e", "stderr", "-p", lab.folder, "-c", config)

    def listens():
        host, port = address.split(":")
        with socket.socket() as probe:
            return probe.connect_ex((host, int(port))) == 0

    wait_until(listens, "nginx", nginx.__str__)
    return address
