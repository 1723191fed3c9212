"""Below the provider: sockets, TLS and proxies."""

import asyncio
import gzip
import socket
import ssl

import pytest
import trustme
from helpers import QUICK
from wires import ANSWER, NO_RETRY, STREAM_HEAD, framed, read_request, socket_server

from turnwheel import Agent, Extension, Model
from turnwheel.models import endpoint
from turnwheel.net.routes import proxy_for

WHOLE = STREAM_HEAD + framed(ANSWER) + framed(b"")
GZIP_HEAD = STREAM_HEAD.replace(b"\r\n\r\n", b"\r\ncontent-encoding: gzip\r\n\r\n")
UNENDED_GZIP = gzip.compress(ANSWER)[:-8]  # without its checksum


def model(port, host="127.0.0.1", scheme="http", **settings):
    return Model("openai-chat:m", base_url=f"{scheme}://{host}:{port}/v1", **{"retry": NO_RETRY} | settings)


def replying(*responses, then_hang=False):
    """One response for each connection."""
    left = list(responses)

    async def handle(reader, writer):
        await read_request(reader)
        writer.write(left.pop(0))
        if then_hang:
            await reader.read()

    return handle


async def test_a_refused_connection_is_not_retried_and_names_the_url():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port = deaf.getsockname()[1]
        error = (await Agent(model(port, retry=QUICK)).run("Go.")).error
    assert (error.code, error.attempts) == ("unreachable", 1)
    assert f"http://127.0.0.1:{port}/v1/chat/completions" in error.message


@pytest.mark.parametrize("broken", [b"", b"nonsense\r\n\r\n", STREAM_HEAD + framed(ANSWER)[:40]])
async def test_a_broken_connection_is_retried(broken):
    async with socket_server(replying(broken, WHOLE)) as port:
        assert (await Agent(model(port, retry=QUICK)).run("Go.")).text == "Hi."


@pytest.mark.parametrize(
    "response",
    [
        b"HTTP/1.0 200 OK\r\n\r\n" + ANSWER,
        b"HTTP/1.1 103 Early Hints\r\nlink: x\r\n\r\n" + WHOLE,
        GZIP_HEAD + framed(gzip.compress(ANSWER)),
        GZIP_HEAD + framed(UNENDED_GZIP) + framed(b"\xff damage after the reply") + framed(b""),
        STREAM_HEAD + framed(ANSWER),  # and never the end of the body
    ],
)
async def test_other_ways_to_frame_a_body(response):
    async with socket_server(replying(response, then_hang=True)) as port:
        assert (await Agent(model(port)).run("Go.")).text == "Hi."


async def test_a_connection_is_used_again():
    served = []

    async def handle(reader, writer):
        while await read_request(reader):
            served.append(writer)
            writer.write(WHOLE)

    async with socket_server(handle) as port, Agent(model(port)) as agent:
        for _ in range(3):
            await agent.run("Go.")
    assert (len(served), len(set(served))) == (3, 1)


@pytest.mark.parametrize("keepalive", [None, b": still here\n\n", b'data: {"type": "ping"}\n\n'])
async def test_a_stream_that_makes_no_progress_stalls(keepalive):
    async def handle(reader, writer):
        await read_request(reader)
        writer.write(STREAM_HEAD)
        while not reader.at_eof():
            writer.write(framed(keepalive) if keepalive else b"")
            await asyncio.sleep(0.01)

    async with socket_server(handle) as port:
        assert (await Agent(model(port, timeout=0.1)).run("Go.")).error.code == "stream_stalled"


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (b'[{"error": {"message": "In an array"}}]', "In an array"),
        (b'{"object": "error", "message": "Flat"}', "Flat"),
        (b'{"error": {"message": "Upstream", "metadata": {"raw": "the cause"}}}', "the cause"),
        (b"<html><h1>Bad  gateway</h1>", "Bad gateway"),
    ],
)
async def test_an_error_body_of_any_shape_is_read_even_if_it_never_ends(body, said, monkeypatch):
    monkeypatch.setattr(endpoint, "ERROR_BODY_SECONDS", 0.1)
    async with socket_server(replying(STREAM_HEAD.replace(b"200", b"400") + framed(body), then_hang=True)) as port:
        assert said in (await Agent(model(port)).run("Go.")).error.message


@pytest.fixture
def tls(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost", "model.invalid").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return context


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
async def test_a_private_authority_is_trusted_only_when_named(tls, tmp_path, monkeypatch, variable):
    async with socket_server(replying(WHOLE, then_hang=True), tls) as port:
        assert (await Agent(model(port, "localhost", "https")).run("Go.")).error.code == "tls"
        monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))
        assert (await Agent(model(port, "127.0.0.1", "https")).run("Go.")).error.code == "tls"  # not its name
        assert (await Agent(model(port, "localhost", "https")).run("Go.")).text == "Hi."


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_the_proxy_variables_are_honoured(tls, tmp_path, monkeypatch, scheme):
    heads = []

    async def proxy(reader, writer):
        heads.append(await read_request(reader))
        if heads[-1].startswith("CONNECT"):
            writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            await writer.start_tls(tls)
            heads.append(await read_request(reader))
        writer.write(WHOLE)
        await reader.read()

    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    async with socket_server(proxy) as port, socket_server(replying(WHOLE)) as direct:
        for name in ("HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://me:p%40ss@127.0.0.1:{port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert (await Agent(model(8443, "model.invalid", scheme)).run("Go.")).text == "Hi."
        assert (await Agent(model(direct)).run("Go.")).text == "Hi."
    assert heads[0].startswith(
        "CONNECT model.invalid:8443 " if scheme == "https" else "POST http://model.invalid:8443/v1/"
    )
    assert ["bWU6cEBzcw==" in head for head in heads] == [True, False][: 1 + (scheme == "https")]


@pytest.mark.parametrize(
    "proxy", ["http://localhost:hunter2/x@127.0.0.1:{}", "http://127.0.0.1:{}0000", "http://[::1:{}"]
)
async def test_a_malformed_proxy_is_named_and_not_quoted(monkeypatch, proxy):
    async with socket_server(replying(WHOLE)) as port:
        monkeypatch.setenv("http_proxy", proxy.format(port))
        monkeypatch.setenv("no_proxy", "a.invalid")
        error = (await Agent(model(port)).run("Go.")).error
    assert (error.code, "HTTP_PROXY" in error.message, "hunter2" in error.message) == ("unreachable", True, False)


@pytest.mark.parametrize(
    ("no_proxy", "exempt", "proxied"),
    [
        ("127.0.0.0/8", "127.0.0.2:81", "localhost"),
        ("a.invalid, ::1", "[::1]:81", "127.0.0.1"),
        ("::/127", "[::1]:81", "127.0.0.1"),
        ("127.0.0.1:81", "127.0.0.1:81", "127.0.0.1:82"),
        (".a.invalid", "a.invalid", "nota.invalid"),
        ("A.invalid", "b.a.invalid:81", "a.invalid.b.invalid"),
    ],
)
def test_no_proxy_takes_names_addresses_and_networks(monkeypatch, no_proxy, exempt, proxied):
    monkeypatch.setenv("ALL_PROXY", "127.0.0.1:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert [proxy_for(f"http://{host}/v1") for host in (exempt, proxied)] == [None, "http://127.0.0.1:3128"]


@pytest.mark.parametrize("server", ["llama.cpp", "other"])
async def test_no_request_goes_to_a_connection_that_the_server_closes_unannounced(server):
    sockets = []

    async def answer_once(reader, writer):
        await read_request(reader)
        sockets.append(writer.get_extra_info("socket"))
        writer.write(WHOLE.replace(b"\r\n", f"\r\nserver: {server}\r\n".encode(), 1))
        await reader.read(1)  # llama.cpp may close as late as this

    class CloseUnseen(Extension):
        async def before_model(self, turn):
            if sockets and server == "other":
                sockets.pop().shutdown(socket.SHUT_RDWR)

    async with socket_server(answer_once) as port, Agent(model(port), extensions=[CloseUnseen()]) as agent:
        assert [(await agent.run("Go.")).text for _ in range(2)] == ["Hi.", "Hi."]
