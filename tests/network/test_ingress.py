"""Reaching a guest's own servers through E2B's listener."""

import gzip
import os
import ssl
import subprocess
import sys
from pathlib import Path

import aiohttp
import httpx
import pytest
from e2b import Sandbox

from keiki.cli.tls import make_site
from keiki.network.authority import Authority
from tests.harness import wait_until
from tests.harness.server import keiki


def start_app(sandbox, internet):
    sandbox.files.write("/tmp/app.js", Path(__file__).with_name("guest_app.js").read_text())
    sandbox.files.write("/tmp/server.pem", internet.authority.issue(["anything.test"]))
    sandbox.commands.run("node /tmp/app.js", background=True)
    wait_until(lambda: sandbox.files.exists("/tmp/ready"))
    return sandbox


@pytest.fixture(scope="module")
def template(online, internet):
    source = start_app(Sandbox.create(**online.sdk), internet)
    snapshot = source.create_snapshot()
    source.kill()
    return snapshot.snapshot_id


@pytest.fixture
def app(create, template):
    return lambda **options: create(template=template, **options)


@pytest.fixture
def web(online):
    with httpx.Client(base_url=online.url, timeout=60, verify=False) as client:
        yield client


def at(sandbox, port=8000):
    return {"Host": f"{port}-{sandbox.sandbox_id}.localhost"}


def by_headers(sandbox, port=8000):
    return {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(port)}


def test_requests_reach_servers_on_any_guest_address_unchanged(app, web):
    sandbox = app(network={"https_ports": [8443]})
    for port in 8000, 8001, 8002, 8443:
        reply = web.get("/v2/sandboxes/%2e%2E//a%20b?q=%2F+", headers=at(sandbox, port))
        assert reply.json()["url"] == "/v2/sandboxes/%2e%2E//a%20b?q=%2F+"
        assert reply.json()["headers"]["host"] == at(sandbox, port)["Host"]
    assert reply.headers.get_list("Set-Cookie") == ["a=1", "b=2"]
    assert web.head("/", headers=at(sandbox)).status_code == 200
    assert web.options("/health", headers={**at(sandbox), "Origin": "http://a"}).json()["url"]

    body = gzip.compress(os.urandom(5_000_000), 1)
    packed = {**at(sandbox), "Content-Encoding": "gzip"}
    for content in body, iter([body[:10], body[10:]]):
        reply = web.post("/echo", content=content, headers=packed)
        assert reply.content == body and "Content-Type" not in reply.headers


def test_failures_say_what_is_wrong(app, web):
    sandbox = app(network={"https_ports": [8002]})
    for headers, path, status, words in (
        (at(sandbox, 9), "/", 502, "port 9 is not open"),
        (at(sandbox, 8002), "/", 502, "does not speak TLS"),
        (at(sandbox), "/garbage", 502, "no whole HTTP reply"),
        (at(sandbox, 70000), "/", 400, "65535"),
        (by_headers(sandbox, "x"), "/", 400, "65535"),
        ({"Host": "80-nosuchsandbox.localhost"}, "/", 502, "not found"),
    ):
        reply = web.get(path, headers=headers)
        assert reply.status_code == status and words in reply.json()["message"]
    with pytest.raises(httpx.TransportError):
        web.get("/cut", headers=at(sandbox))


def test_a_stream_is_passed_on_as_it_comes_and_ends_with_its_client(app, web):
    sandbox = app()
    with web.stream("GET", "/stream", headers=at(sandbox)) as reply:
        lines = reply.iter_lines()
        assert next(lines) == "first"
        (copy,) = sandbox.fork(count=1, timeout=300)
        web.get("/more", headers=at(sandbox))
        assert next(lines) == "second"
        wait_until(lambda: copy.files.exists("/tmp/closed"))
        assert not sandbox.files.exists("/tmp/closed")
    wait_until(lambda: sandbox.files.exists("/tmp/closed"))


async def test_websockets_pass_and_end_with_a_pause(app, online):
    sandbox = app(network={"https_ports": [8443]})
    async with aiohttp.ClientSession(online.url) as http:
        with pytest.raises(aiohttp.WSServerHandshakeError, match="404"):
            await http.ws_connect("/missing", headers=at(sandbox))
        sockets = [await http.ws_connect("/socket", headers=at(sandbox, p)) for p in (8000, 8443)]
        for socket in sockets:
            assert await socket.receive_str() == "hello"
            await socket.send_str("again")
            assert await socket.receive_str() == "again"
        sandbox.pause()
        for socket in sockets:
            assert (await socket.receive(timeout=20)).type == aiohttp.WSMsgType.CLOSED


def test_a_private_sandbox_wakes_for_its_token_only_and_never_sees_it(app, web):
    network = {"allow_public_traffic": False, "mask_request_host": "masked.test:${PORT}"}
    sandbox = app(network=network, lifecycle={"on_timeout": "pause", "auto_resume": True})
    tokens = {
        "E2B-Traffic-Access-Token": sandbox.traffic_access_token,
        "X-Access-Token": sandbox._envd_access_token,
    }
    assert web.get("/", headers=at(sandbox) | tokens).status_code == 200
    sandbox.pause()
    assert web.get("/", headers=at(sandbox)).status_code == 403
    assert sandbox.get_info().state == "paused"
    seen = web.post("/", headers=at(sandbox) | tokens).json()["headers"]
    assert seen["host"] == "masked.test:8000"
    assert not set(tokens.values()) & set(seen.values())


def test_a_paused_sandbox_without_auto_resume_stays_paused(app, web):
    (sandbox := app()).pause()
    assert "paused" in web.get("/", headers=at(sandbox)).json()["message"]


def test_loopback_servers_can_be_kept_in(app, web):
    sandbox = app(network={"expose_localhost_ports": False})
    statuses = [web.get("/", headers=at(sandbox, port)).status_code for port in (8000, 8001, 8002)]
    assert statuses == [502, 502, 200]


def test_a_guests_pages_and_the_api_never_share_an_origin(app, web, online):
    sandbox = app()
    reply = web.get("/", headers={**by_headers(sandbox), "X-API-Key": online.key, "Cookie": "c=3"})
    assert not {"x-api-key", "cookie"} & reply.json()["headers"].keys()
    assert "sandbox" in reply.headers["Content-Security-Policy"] and not reply.cookies
    browser = {"Sec-Fetch-Site": "same-origin"}
    assert web.get("/", headers=by_headers(sandbox) | browser).status_code == 403
    escape = {**at(sandbox), **browser, "E2b-Sandbox-Port": "49983", "X-API-Key": online.key}
    assert web.get("/v2/sandboxes", headers=escape).json()["url"] == "/v2/sandboxes"


def test_the_interpreters_port_needs_the_access_token(app, web):
    sandbox = app()
    headers = by_headers(sandbox, 49999)
    assert web.get("/contexts", headers=headers).status_code == 200
    assert web.post("/execute", headers=headers).status_code == 401
    reply = web.post("/execute", headers={**headers, "X-Access-Token": sandbox._envd_access_token})
    assert "x-access-token" not in reply.json()["headers"]


SDK_USER = """
import asyncio, os, aiohttp, e2b
async def talk(host):
    async with aiohttp.ClientSession() as http, http.ws_connect(f"wss://{host}/socket") as socket:
        print(await socket.receive_str())
sandbox = e2b.Sandbox.create()
sandbox.files.write("/tmp/app.js", open(os.environ["APP"]).read())
sandbox.files.write("/tmp/server.pem", os.environ["PEM"])
sandbox.commands.run("node /tmp/app.js", background=True)
sandbox.commands.run("until [ -e /tmp/ready ]; do sleep .01; done")
asyncio.run(talk(sandbox.get_host(8000)))
sandbox.kill()
"""


def test_with_tls_the_sdk_needs_only_the_domain(internet, start_server):
    server = start_server("--tls", "--domain", "keiki.test")
    variables = server.environment
    assert not [name for name in variables if name.endswith("_URL")]
    app = {
        "APP": str(Path(__file__).with_name("guest_app.js")),
        "PEM": internet.authority.issue(["anything.test"]).decode(),
    }
    done = subprocess.run(
        [sys.executable, "-c", SDK_USER], env=variables | app, capture_output=True, text=True
    )
    assert (done.stdout, done.returncode) == ("hello\n", 0), done.stderr
    trust = ssl.create_default_context(cafile=variables["SSL_CERT_FILE"])
    assert httpx.get(f"{server.crucible_url}/healthz", verify=trust).status_code == 200


def handshake(server, authority, name):
    """The certificate that a client which trusts `authority` accepts."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = ssl.create_default_context(cadata=authority).wrap_bio(down, up, server_hostname=name)
    ends = client, server.wrap_bio(up, down, server_side=True)
    for end in ends * 2:
        try:
            end.do_handshake()
        except ssl.SSLWantReadError:
            continue
    return client.getpeercert()


def test_a_given_certificate_is_served_and_its_renewal_too(tmp_path):
    authority, path = Authority(tmp_path / "ca.pem", "Test"), tmp_path / "wildcard.pem"
    path.write_bytes(authority.issue(["*.a.test"]))
    context = make_site(tmp_path, "a.test", False, path, None).context
    first = handshake(context, authority.certificate, "api.a.test")
    path.write_bytes(b"half written")
    assert handshake(context, authority.certificate, "api.a.test") == first
    (tmp_path / "new").write_bytes(authority.issue(["*.a.test", "*.b.test"]))
    wait_until(
        lambda: (
            (tmp_path / "new").touch()
            or (tmp_path / "new").stat().st_ctime_ns > path.stat().st_ctime_ns
        )
    )
    (tmp_path / "new").replace(path)
    assert handshake(context, authority.certificate, "api.b.test") != first


def test_the_local_authority_vouches_for_its_domain_only(tmp_path):
    authority = Authority(tmp_path / "ca.pem", "Test", ["a.test"])
    assert handshake(authority.server_context(["*.a.test"]), authority.certificate, "x.a.test")
    with pytest.raises(ssl.SSLCertVerificationError):
        handshake(authority.server_context(["b.test"]), authority.certificate, "b.test")


def test_listening_beyond_loopback_needs_tls_or_a_flag(data_dir):
    done = keiki("serve", "--data-dir", data_dir, "--host", "0.0.0.0", check=False)
    assert done.returncode and "--allow-plaintext" in done.stderr
