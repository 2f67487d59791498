"""A forked worker does not use an HTTP connection that it has inherited."""

import http.client
import http.server
import socket
import threading

import pytest
from support.data import Items

from shmloader import make_loader


class Echo(http.server.BaseHTTPRequestHandler):
    """Answers with the path and the client's port."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        body = f"{self.path[1:]} {self.client_address[1]}".encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def address():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def with_requests(address):
    session = pytest.importorskip("requests").Session()
    session.trust_env = False
    return session, lambda path: session.get(f"http://{address}/{path}").text


def with_httpx(address):
    client = pytest.importorskip("httpx").Client(trust_env=False)
    return client, lambda path: client.get(f"http://{address}/{path}").text


def with_http_client(address):
    connection = http.client.HTTPConnection(address)

    def get(path):
        connection.request("GET", f"/{path}")
        return connection.getresponse().read().decode()

    return connection, get


@pytest.mark.parametrize("connect", [with_requests, with_httpx, with_http_client])
def test_each_worker_has_one_connection_and_the_trainer_keeps_its_own(connect, address):
    client, get = connect(address)
    trainers = get("").strip()
    replies = [it.split() for it in make_loader(Items(get, 200), None, num_workers=4, timeout=30)]
    assert [int(path) for path, _ in replies] == list(range(200))
    assert len({port for _, port in replies} - {trainers}) == 4
    assert get("").strip() == trainers
    client.close()


def test_other_sockets_are_left_alone():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert list(make_loader(Items(lambda _: theirs.send(b"x"), 1), None, num_workers=1)) == [1]
        assert ours.recv(1) == b"x"
