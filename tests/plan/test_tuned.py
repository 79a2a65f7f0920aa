"""What `tune` keeps of the planner's choice."""

import pytest
from rig.planning import GEMMA, QWEN, chosen, machine

from llamadeploy.ops.tune.profiles import Origin, pinned, save
from llamadeploy.plan import dialect
from llamadeploy.plan.flags import write_flags
from llamadeploy.plan.plan import Device


@pytest.mark.usefixtures("among_the_shapes")
@pytest.mark.parametrize(
    ("spec", "build"),
    [
        ("llama3-8b.gguf", "b12651"),
        ("llama3-8b.gguf", "b9222"),  # which is not given all that was chosen
        ("qwen3.6-35b-a3b.gguf use=agent", "b12651"),
        (QWEN, "b12651"),
        pytest.param(f"{QWEN} use=agent", "b12651", marks=pytest.mark.slow),
        pytest.param(GEMMA, "b12651", marks=pytest.mark.slow),
    ],
)
def test_trials_and_the_saved_profile_keep_what_the_planner_chose(tmp_path, spec, build):
    def flags(choice):
        profile, device = choice.profile_for(spelling), Device(count=len(host.gpus))
        return write_flags(profile, spelling, files={}, alias="m", device=device, cores=8)

    def saved(changes):
        (path := tmp_path / "saved.yaml").unlink(missing_ok=True)
        save(path, Origin(name, overrides), {**pinned(first, spelling), **changes}, [])
        return chosen(str(path), host, force=True)

    (name, *overrides), spelling = spec.split(), dialect.for_ref(build)
    sizes = {"context", "parallel", "shared_context", "cache_type_k", "cache_type_v", "gpu_layers"}
    for host in (machine(5000), machine(7000), machine(81559), machine()):
        first = chosen(spec, host)
        assert flags(saved({})) == flags(first)
        hungry = saved({"ubatch": 8192, "batch": 8192}).profile
        assert hungry.model_dump(include=sizes) == first.profile.model_dump(include=sizes)


@pytest.mark.usefixtures("among_the_shapes")
def test_trials_keep_the_threads_that_a_variable_gives():
    origin = Origin("llama3-8b.gguf", ["env.LLAMA_ARG_THREADS=3"])
    first = chosen(" ".join([origin.spec, *origin.overrides]), machine())
    assert origin.load(pinned(first, dialect.ANY)).profile.threads == 3
