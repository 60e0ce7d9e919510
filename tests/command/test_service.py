"""One `byways serve`, and its tenants."""

import json
import os
import queue
import re
import signal
import subprocess
import sys
import time

import grpc
import pytest
from typer.testing import CliRunner

from byways import BywaysError
from byways._cli import app
from byways._launcher.serve import exposure_warning
from byways.programs.protocol.messages import SERVICE, message_type
from byways.programs.protocol.side_channel import encode_call

BYWAYS = [sys.executable, "-m", "byways"]


class Service:
    def __init__(self, run, script):
        self.run, self.script, self.tenants = run, script, []
        self.variables = dict(re.findall(r"export (\w+)=(\S+)", run.stdout))
        self.address = self.variables["JAX_BACKEND_TARGET"].removeprefix("grpc://")

    def tenant(self, *options):
        """With no options, plain Python and the variables that the service printed."""
        prefix = (
            [*BYWAYS, "run", "--server", self.address, *options] if options else [sys.executable]
        )
        environment = os.environ | ({} if options else self.variables)
        environment["PYTHONPATH"] = str(self.script.parents[2] / "support")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self.tenants.append(subprocess.Popen([*prefix, self.script], env=environment, **pipes))
        return self.tenants[-1]

    def status(self, until=lambda _: True):
        while True:  # pytest's timeout ends this wait
            [status] = json.loads(command("status", "--server", self.address, "--json"))
            if until(status):
                return status
            time.sleep(0.05)


def command(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def answer(tenant, expression=None):
    if expression:
        print(expression, file=tenant.stdin)
    return tenant.stdout.readline().strip()


@pytest.fixture(scope="module")
def server(byways, scripts):
    fleet = ("--tpu", "v5e-1", "--slices", 2, "--set", "tenants.max_upload_bytes=1MiB")
    fault = ("--fault", "link-slow spine=3 factor=2")
    run = byways("serve", "--port", 0, *fleet, *fault).until_printed("=true")
    yield Service(run, scripts / "tenant.py")
    run.process.send_signal(signal.SIGTERM)
    assert run.finish().summary["fleet_error"] is None


@pytest.fixture
def service(server):
    yield server
    while server.tenants:
        (tenant := server.tenants.pop()).kill()
        tenant.communicate()
    server.status(until=lambda status: not status["tenants"])


def test_four_tenants_get_right_answers_and_their_weighted_shares(service):
    tenants = [service.tenant(), *(service.tenant("--weight", weight) for weight in "248")]
    assert {answer(tenant) for tenant in tenants} == {"[(0, 0), (1, 1)]"}
    for number, tenant in enumerate(tenants):
        print(f"(ones * {number}).sum()", file=tenant.stdin)
    assert list(map(answer, tenants)) == [str(65536.0 * number) for number in range(4)]
    for tenant in tenants:
        answer(tenant, "(result := backlog(400)).shape")
    before = service.status(until=lambda status: status["devices"][0]["pending"] > 1500)
    assert answer(tenants[3], "result.block_until_ready().shape") == "(256, 256)"
    shares = [
        (now["device_seconds"] - then["device_seconds"]) / now["weight"]
        for then, now in zip(before["tenants"], service.status()["tenants"], strict=True)
    ]
    assert shares == pytest.approx([shares[0]] * 4, rel=0.05)
    assert shares[0] > 30


def test_a_killed_tenants_slices_and_memory_go_to_the_next_in_the_queue(service):
    first = service.tenant("--slices", "1", "--exclusive")
    assert answer(first) == "[(0, 0)]"
    second = service.tenant("--slices", "1", "--exclusive")
    assert answer(second) == "[(1, 0)]"
    third = service.tenant("--slices", "1")
    answer(second, "(result := backlog(50)).shape")
    second.send_signal(signal.SIGSTOP)
    status = service.status(until=lambda status: status["queue"])
    assert status["devices"][1]["running"] == "jit_long_work"
    assert status["devices"][1]["hbm_bytes"] >= 2**19
    shown = command("status")  # which finds the service by itself
    assert re.search(
        r"tenant.py \(pid \d+\) +1 +exclusive.*Waiting for slices: \S*tenant.py", shown, re.S
    )
    assert "Links: link-slow spine=3" in shown
    second.kill()
    assert answer(third) == "[(1, 0)]"
    device = service.status()["devices"][1]
    assert (device["pending"], device["hbm_bytes"]) == (0, 2**18)  # the third's own


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--slices 3", "3 slices, and the pool has 2"),
        ("--tpu v6e-4", "are v5e-1"),
        ("--weight 0", "0.001"),
    ],
)
def test_what_can_never_fit_is_refused(options, message, service):
    with pytest.raises(BywaysError, match=message):
        command("run", "--server", service.address, *options.split(), str(service.script))


def test_callbacks_need_byways_in_the_tenants_process(service):
    stock, ours = service.tenant(), service.tenant("--slices", "1")
    call = "jax.jit(lambda x: jax.pure_callback(np.negative, x, x))(np.float32(2))"
    assert all([answer(stock), answer(ours)])
    assert "byways run --server" in answer(stock, call)
    assert answer(ours, call) == "-2.0"


def test_other_addresses_need_a_flag_and_get_a_warning():
    with pytest.raises(BywaysError, match=r"no authentication.*--allow-remote"):
        exposure_warning("0.0.0.0", allow_remote=False)
    assert "no authentication" in exposure_warning("0.0.0.0", allow_remote=True)
    assert exposure_warning("::1", allow_remote=False) is None


class RawClient:
    """Speaks the protocol by hand."""

    def __init__(self, address, **wish):
        data = {"attributes": {"byways": {"string_value": json.dumps(wish).encode()}}}
        greeting = message_type("ifrt.proxy.GrpcIfrtSessionMetadata")(initialization_data=data)
        header = [("ifrt-proxy-grpc-ifrt-session-metadata-bin", greeting.SerializeToString())]
        self.channel, self._requests = grpc.insecure_channel(address), queue.SimpleQueue()
        stream = self.channel.stream_stream(f"/{SERVICE}/IfrtSession")
        self._responses = stream(iter(self._requests.get, None), timeout=60, metadata=header)

    def send_bytes(self, data):
        self._requests.put(data)
        return message_type("ifrt.proxy.IfrtResponse").FromString(next(self._responses))

    def error(self, kind, **fields):
        request = message_type("ifrt.proxy.IfrtRequest")(**{f"{kind}_request": fields})
        return self.send_bytes(request.SerializeToString()).response_metadata.status.message


def test_bad_messages_get_errors_and_leave_other_tenants_running(service):
    neighbour = service.tenant("--slices", "1", "--exclusive")
    answer(neighbour)
    assert "the pool has 2" in RawClient(service.address, slices=9).error("init")
    raw = RawClient(service.address, slices=1)
    assert "no slices yet" in raw.error("check_value_ready", value_handles=[1])
    assert raw.error("init") == ""
    for handle in (*range(1, 20), *range(2**62, 2**62 + 20)):  # among them, the neighbour's
        assert "deleted" in raw.error("copy_to_host_buffer", array_handle=handle)
    sharding = message_type("ifrt.SingleDeviceShardingProto")(device_id=0).SerializeToString()
    theirs = {
        "serialized_sharding": {"type_name": "xla::ifrt::SingleDeviceSharding", "data": sharding}
    }
    stolen = {"dtype": {"kind": "KIND_F32"}, "sharding": theirs}
    assert "not this client's" in raw.error("reshard_arrays", array_specs=[stolen])
    assert raw.error("compile", program={"type_name": "XlaProgram", "data": b"\xff" * 99})
    for call in (
        {"kind": "begin", "name": "x", "labels": "{"},
        {"kind": "sleep", "duration_ns": "x"},
    ):
        assert "cannot read" in raw.error("get_default_layout", dims=encode_call(call))
    for data, reason in ((b"\xff\xff\xff", "deserializing"), (bytes(257 * 2**20), "larger|ancel")):
        with pytest.raises((grpc.RpcError, StopIteration)) as refusal:
            RawClient(service.address).send_bytes(data)
        assert re.search(reason, str(refusal.value))
    raw.channel.close()
    assert "tenants.max_upload_bytes" in answer(
        neighbour, "jax.device_put(np.ones(2**20)).block_until_ready()"
    )
    assert answer(neighbour, "backlog(2).sum()") == "65536.0"
