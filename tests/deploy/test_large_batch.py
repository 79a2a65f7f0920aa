"""A start on a GPU sends a prompt that fills its batch. A CPU's server stands in for the GPU's."""

from types import SimpleNamespace

import httpx
import pytest
from rig import llama, scripted
from rig.servers import serving

from llamadeploy.deploy.proof.prover import Prover
from llamadeploy.errors import Failure
from llamadeploy.plan import dialect
from llamadeploy.plan.make import Site, make_plan
from llamadeploy.plan.plan import Device, Endpoint, Server
from llamadeploy.profile.schema import Profile
from llamadeploy.report import SILENT
from llamadeploy.settings import Settings

GPU = Device(target="sm_86", count=1)
LOADED = "load_tensors:        CUDA0 model buffer size =   136.49 MiB"
NO_ROOM = "ggml_backend_cuda_buffer_type_alloc_buffer: allocating 900.00 MiB on device 0: "
NO_ROOM += "cudaMalloc failed: out of memory"


def plan_for(device=GPU, **keys):
    server, endpoint = Server(runtime="native", location="x"), Endpoint(bind="127.0.0.1", port=1)
    site = Site("default", server, device, endpoint, None)
    return make_plan("m", Profile(model="/m.gguf", **keys), [], site, dialect.ANY)


@pytest.mark.parametrize(
    ("keys", "filled"),
    [
        ({"ubatch": 1024}, 1024),
        ({"ubatch": 512}, None),
        ({"ubatch": 1024, "auto": False}, None),
        ({"ubatch": 1024, "device": Device()}, None),
        ({"ubatch": 1024, "use": "embeddings"}, None),
        ({"ubatch": 1024, "probes": []}, None),
    ],
)
def test_which_starts_fill_one(keys, filled):
    assert plan_for(**keys).expectations.ubatch == filled


def test_that_makes_no_new_server_of_one_that_runs():
    assert plan_for(ubatch=1024).digest == plan_for(ubatch=1024, auto=False).digest


def test_the_prompt_fills_it_within_the_context_and_a_lack_of_room_fails_the_start(tmp_path):
    model = scripted.write(tmp_path / "model.gguf", scripted.agent(), "chatml")
    log, lengths = [LOADED], []

    def note(reply):
        if reply.url.path == "/completion":
            reply.read()
            lengths.append(reply.json()["timings"]["prompt_n"])

    def run_out(request):
        if request.url.path == "/completion":
            log.append(NO_ROOM)
            raise httpx.ReadError("The server died.")

    def start(ubatch):
        lengths.clear()
        target = SimpleNamespace(
            plan=plan_for(ubatch=ubatch),
            client=client,
            log=lambda tail=None: log,
            props=lambda: client.get("/props"),
            require_alive=lambda: None,
            has_served=lambda: False,
        )
        Prover(target, Settings(), SILENT).prove_new()
        return lengths[0]

    with serving(llama.november(), model, "-c", 2048, "-np", 1, "-t", 1) as client:
        client.http.event_hooks["response"].append(note)
        assert 1024 <= start(1024) < 1100
        assert 2000 < start(4096) < 2048
        client.http.event_hooks["request"].append(run_out)
        with pytest.raises(Failure) as caught:
            start(1024)
    assert caught.value.cause == "vram-oom"
