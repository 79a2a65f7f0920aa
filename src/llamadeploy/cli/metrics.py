"""A deployment's status in Prometheus's text format."""

from collections.abc import Iterator

from llamadeploy.deploy.results import Status


def exposition(status: Status) -> str:
    lines = []
    for name, meaning, value in _figures(status):
        kind = "counter" if name.endswith("_total") else "gauge"
        lines += [
            f"# HELP llamadeploy_{name} {meaning}",
            f"# TYPE llamadeploy_{name} {kind}",
            f'llamadeploy_{name}{{deployment="{status.name}"}} {float(value)}',
        ]
    return "".join(f"{line}\n" for line in lines)


def _figures(status: Status) -> Iterator[tuple[str, str, float]]:
    yield "up", "Whether it takes requests.", status.phase in ("serving", "sleeping")
    yield "sleeping", "Whether every loaded model sleeps.", status.phase == "sleeping"
    yield "problem", "Whether status names a problem.", bool(status.problem)
    yield "unproven", "Whether it is served with no probes.", status.unproven
    if (proof := status.proof) and not status.unproven:
        yield "proven_timestamp_seconds", "When it was last proven.", proof.at.timestamp()
    if memory := status.memory:
        yield "ram_bytes", "Its resident memory.", memory.ram_mib << 20
        if memory.gpu_mib is not None:
            yield "gpu_bytes", "Its memory on the GPU.", memory.gpu_mib << 20
    if load := status.load:
        yield "requests_in_flight", "Requests being answered.", load.requests_in_flight
        yield "requests_queued", "Requests waiting for a slot.", load.requests_queued
        yield "tokens_generated_total", "Tokens generated.", load.tokens_generated
        yield "generating_seconds_total", "Time spent generating them.", load.generating_s
