import re
import socket
import subprocess
import sys
from http.client import HTTPConnection

import pytest

_UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "A" * 22 + "==",
}


def ask(port, method, path, headers):
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request(method, path, headers=headers)
    with connection.getresponse() as response:
        connection.close()
        return response.status, response.getheader("set-cookie", "")


@pytest.mark.slow
def test_every_route_needs_the_token():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "ding_llm", "studio", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            token = re.search(r"/\?token=(\w+)$", process.stdout.readline())[1]
            status, cookie = ask(port, "GET", f"/?token={token}", {})
            assert status == 200 and f"ding-llm-studio-{port}={token}; Path=/; HttpOnly" in cookie
            right, wrong = ({"Cookie": f"ding-llm-studio-{port}={value}"} for value in (token, token[:-1]))
            routes = [("GET", path, {}) for path in ("/", "/runs", "/_stcore/health", "/media/a", "/favicon.png")]
            for method, path, headers in [*routes, ("PUT", "/_stcore/upload_file/a/b", {})]:
                for query, sent in [("", {}), ("?token=", {}), ("?token=%C3%A9", {}), ("", wrong)]:
                    assert ask(port, method, path + query, headers | sent) == (403, "")
            assert ask(port, "GET", "/_stcore/health", right)[0] == 200
            sockets = [ask(port, "GET", "/_stcore/stream", _UPGRADE | sent)[0] for sent in ({}, wrong, right)]
            assert sockets == [403, 403, 101]
        finally:
            process.kill()
