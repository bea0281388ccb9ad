"""`airlock start` as a real process: signals, restarts, workers, TLS and proxies."""

import asyncio
import json
import os
import signal
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import apsw
import httpx2
import pytest
import trustme

from airlock import ConfigError
from airlock.config.load import Setup
from airlock.config.schema import Config
from airlock.http.background import Background
from airlock.server.start import check_exposure
from tests.gateway.test_admin import metrics
from tests.harness import KEYS, Caller, cli, config, entry, error, eventually, statuses, with_lease, write_config

ONE_DOLLAR = {"monthly_system_max_usd": 1}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_restart_loses_no_spend(spawn, provider, tmp_path, number):
    write_config(tmp_path, config(provider.url, budgets=ONE_DOLLAR))
    first = spawn(program=with_lease(2))
    for _ in range(7):
        first.call()
    with ThreadPoolExecutor() as pool:
        eighth = pool.submit(first.call, stream=True, simulate={"seconds": 1})
        eventually(lambda: provider.running)
        status = first.stop(number)
    second = spawn()
    row = second.budget()
    if number == signal.SIGTERM:
        assert (status, eighth.result().text[-8:], row["spent_usd"], row["held_usd"]) == (0, "[DONE]\n\n", 0.8, 0)
    assert row["spent_usd"] + row["held_usd"] >= 0.8
    second.burst(10)
    assert provider.bill <= second.settled() + 1e-9 <= 1


def test_sigterm_ends_streams_that_outlast_the_drain_and_turns_the_queue_away(spawn, provider, tmp_path):
    write_config(tmp_path, config(provider.url, timeouts={"drain_seconds": 0.5}, params={"max_parallel_requests": 1}))
    gateway = spawn()
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(gateway.call, stream=True, simulate={"seconds": 20})
        eventually(lambda: provider.running)
        queued = pool.submit(gateway.call)
        eventually(lambda: gateway.admin("/limits").json()["queued"])
        assert gateway.stop(signal.SIGTERM) == 0
    assert ("shutting_down" in stream.result().text, queued.result().status_code) == (True, 503)
    [row] = spawn().admin("/spend").json()["spend"]
    assert row["spent_usd"] == row["estimated_usd"] > 0.14


def test_a_quarantine_and_a_dead_nodes_slot_outlive_sigkill(spawn, provider, tmp_path):
    write_config(tmp_path, config(provider.url, params={"max_parallel_requests": 1}))
    first = spawn(program=with_lease(3))
    first.call(simulate={"status": 429})
    with first.open(who="bob", simulate={"seconds": 5}):
        first.stop()
    second = spawn()
    assert error(second.call())["code"] == "provider_blocked"
    assert second.call(who="bob").status_code == 200  # it waits for the lease to lapse


def test_sighup_reloads_without_dropping_a_stream_and_a_bad_file_changes_nothing(spawn, provider, tmp_path):
    path = write_config(tmp_path, config(provider.url, budgets=ONE_DOLLAR))
    gateway = spawn()
    with gateway.open(simulate={"seconds": 1.5}) as stream:
        write_config(
            tmp_path,
            config(
                provider.url, budgets={"monthly_system_max_usd": 7}, models=[entry("new", "openai/m", provider.url)]
            ),
        )
        gateway.process.send_signal(signal.SIGHUP)
        eventually(lambda: gateway.budget()["limit_usd"] == 7)
        assert stream.read().endswith(b"[DONE]\n\n")
    path.write_text("airlock_settings: {budgets: {monthly_system_max: 9}}")
    gateway.process.send_signal(signal.SIGHUP)
    eventually(lambda: "not reloaded" in gateway.log())
    assert (gateway.budget()["limit_usd"], gateway.call(model="new").status_code) == (7, 200)


def test_workers_share_the_cap_the_metrics_and_the_keys(spawn, provider, tmp_path, store_url):
    write_config(tmp_path, config(provider.url, budgets=ONE_DOLLAR, store=store_url))
    gateway = spawn("--workers", 3)
    key = gateway.act("/keys", name="temp")["key"]
    assert statuses(gateway.burst(60, who=key, simulate={"seconds": 0.1})) == [200] * 9 + [429] * 51
    eventually(lambda: sum(s.value for s in metrics(Caller(gateway.url)) if s.name == "airlock_calls_total") == 60)
    gateway.admin("/keys/temp", "DELETE")
    time.sleep(1)
    assert statuses(gateway.burst(30, who=key)) == [401] * 30

    def workers():
        return set(Path(f"/proc/{gateway.process.pid}/task/{gateway.process.pid}/children").read_text().split())

    before = workers()
    os.kill(int(min(before)), signal.SIGKILL)
    eventually(lambda: len(workers() - before) == 1)
    last = workers()
    gateway.stop()
    eventually(lambda: not any(Path(f"/proc/{pid}/fd/0").exists() for pid in last))


def test_the_log_is_json_lines_with_no_key_or_control_code(spawn, provider, tmp_path):
    write_config(tmp_path, config(provider.url))
    gateway = spawn()
    gateway.call(headers={"x-airlock-task": "\u009b2J".encode()})
    gateway.act("/keys", name="\x1b[31m")
    gateway.stop(signal.SIGTERM)
    lines = {
        line["event"]: line for line in map(json.loads, filter(lambda text: text[0] == "{", gateway.log().splitlines()))
    }
    assert (lines["call"]["task"], lines["call"]["cost_usd"], lines["admin"]["name"]) == ("\u009b2J", 0.1, "\x1b[31m")
    assert not any(secret in gateway.log() for secret in ("\x1b", "\u009b", "sk-", "wordword"))


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (("--config", "absent.yaml"), {}, "absent.yaml"),
        ((), {"AIRLOCK_SSL_CERTFILE": "x"}, "or neither"),
        (("--workers", 2), {"AIRLOCK_STORE": "memory://"}, "cannot share"),
        ((), {"AIRLOCK_STORE": "sqlite:////dev/null/x.db"}, "/dev/null/x.db"),
    ],
)
def test_start_up_stops_with_a_reason(tmp_path, arguments, variables, message):
    result = cli(tmp_path, "start", "--port", 0, *arguments, **variables)
    assert (result.returncode, message in result.stderr, "Traceback" in result.stderr) == (1, True, False)


def test_with_no_keys_only_loopback_is_allowed():
    setup = Setup(Config(), {})
    check_exposure(setup, "::1", has_keys=False)
    with pytest.raises(ConfigError, match="AIRLOCK_MASTER_KEY"):
        check_exposure(setup, "0.0.0.0", has_keys=False)


def test_losing_the_config_does_not_lose_the_caps(spawn, provider, tmp_path):
    path = write_config(tmp_path, config(provider.url, budgets=ONE_DOLLAR))
    assert "$1.00 for the system" in spawn().log()
    path.unlink()
    assert "--no-limits" in cli(tmp_path, "start", "--port", 0).stderr
    assert (
        spawn("--no-limits").call(model="simulated", who="any", simulate={"status": 429}).headers["x-airlock-cost-usd"]
        == "0.0125"
    )


def test_with_its_store_locked_a_gateway_fails_closed_and_streams_flow(serve, provider):
    gateway = serve()
    with gateway.open(simulate={"seconds": 0.5}) as stream:
        holder = apsw.Connection(gateway.gateway.engine.store.name)
        holder.set_busy_timeout(5000)
        holder.execute("BEGIN IMMEDIATE")
        assert stream.read().endswith(b"[DONE]\n\n")
    refused = gateway.call()
    assert (refused.status_code, error(refused)["code"], refused.headers["retry-after"]) == (
        503,
        "store_unavailable",
        "1",
    )
    assert (gateway.http.get("/readyz").status_code, gateway.http.get("/livez").status_code) == (503, 200)
    holder.close()
    assert (gateway.settled(), provider.calls) == (0.1, 1)


@pytest.fixture
def secure(spawn, provider, tmp_path):
    """A gateway behind TLS from a private CA. It also serves as an https provider for another."""
    authority, folder = trustme.CA(), tmp_path
    certificate = authority.issue_cert("localhost")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    write_config(folder, config(provider.url, store="sqlite:///secure.db"))
    gateway = spawn(AIRLOCK_SSL_CERTFILE="cert.pem", AIRLOCK_SSL_KEYFILE="key.pem")
    gateway.models = [entry("m", "openai/m", gateway.url.replace("127.0.0.1", "localhost"), api_key=KEYS["bob"])]
    return gateway


def test_tls_in_both_directions(secure, serve, tmp_path):
    trust = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    assert (
        httpx2.get(secure.url.replace("127.0.0.1", "localhost") + "/livez", verify=trust, trust_env=False).status_code
        == 200
    )
    assert cli(tmp_path, "status").returncode == 0
    assert "certificate" in error(serve(models=secure.models).call())["message"]
    trusting = serve(models=secure.models, variables={"SSL_CERT_FILE": str(tmp_path / "ca.pem")})
    assert (trusting.call(stream=True).status_code, trusting.settled()) == (200, 0.1)
    assert trusting.call(prompt="word" * 100_000).headers["x-airlock-cost-usd"] == "1.09"


def test_https_goes_through_a_proxy(secure, serve, tmp_path, stack):
    heads = []

    async def pump(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def tunnel(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", int(secure.url.rpartition(":")[2]))
        writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    background = Background()
    stack.callback(background.close)
    port = background.submit(asyncio.start_server(tunnel, "127.0.0.1", 0)).result().sockets[0].getsockname()[1]
    variables = {"SSL_CERT_FILE": str(tmp_path / "ca.pem"), "HTTPS_PROXY": f"http://user:pass@127.0.0.1:{port}"}
    gateway = serve(models=secure.models, variables=variables)
    assert [gateway.call().status_code for _ in range(2)] == [200, 200]
    assert serve(models=secure.models, variables=variables | {"NO_PROXY": "localhost"}).call().status_code == 200
    [head] = heads
    assert head.startswith(b"CONNECT localhost:") and b"Basic dXNlcjpwYXNz" in head
