"""The causes of failure that the code acts on. docs/troubleshooting.md lists them all.

Compare a cause only with these names. A test holds each to the catalog in `diagnose/`.
"""

ARCHIVE_DAMAGED = "archive-damaged"
CLUSTER_REFUSED = "cluster-refused"
CLUSTER_UNREACHABLE = "cluster-unreachable"
COMPOSE_MISSING = "compose-missing"
CPU_FALLBACK = "cpu-fallback"
DEPLOYMENT_BUSY = "deployment-busy"
DISK_FULL = "disk-full"
DOCKER_INSTALLING = "docker-installing"
DOCKER_NOT_RUNNING = "docker-not-running"
DOCKER_PERMISSION = "docker-permission"
DOCKER_REMOTE = "docker-remote"
DRIVER_MISSING = "driver-missing"
DRIVER_TOO_OLD = "driver-too-old"
GATEWAY_DOWN = "gateway-down"
GIBBERISH_OUTPUT = "gibberish-output"
HOST_OOM = "host-oom"
HUB_NOT_FOUND = "hub-not-found"
HUB_UNREACHABLE = "hub-unreachable"
INVALID_USAGE = "invalid-usage"
KUBECTL_MISSING = "kubectl-missing"
PROVISION_FAILED = "provision-failed"
REQUEST_REFUSED = "request-refused"
RESTART_REFUSED = "restart-refused"
SERVER_CRASHED = "server-crashed"
SERVER_HUNG = "server-hung"
SERVER_UNREACHABLE = "server-unreachable"
STATE_DAMAGED = "state-damaged"
UNKNOWN = "unknown"
VRAM_OOM = "vram-oom"

OUT_OF_MEMORY = frozenset({VRAM_OOM, HOST_OOM})
NO_ENGINE = frozenset({DOCKER_NOT_RUNNING, DOCKER_PERMISSION})
NO_CLUSTER = frozenset({CLUSTER_UNREACHABLE, CLUSTER_REFUSED, KUBECTL_MISSING})

# These say nothing about the file that was wanted.
HUB_NOT_ASKED = frozenset({HUB_UNREACHABLE, "invalid-config"})
# What a client reports when all that it knows is that a request failed.
REQUEST_FAILED = frozenset({SERVER_UNREACHABLE, SERVER_HUNG, REQUEST_REFUSED})
OF_A_BROKEN_TUNNEL = frozenset({SERVER_UNREACHABLE, CLUSTER_UNREACHABLE})
# What an empty log would also be taken for.
ALSO_OF_AN_EMPTY_LOG = frozenset({CPU_FALLBACK, SERVER_CRASHED})
# The server has answered correctly, and is better than none.
ONLY_SLOW = frozenset({"speed-collapse", "too-slow"})
MAY_COME_OF_LOAD = ONLY_SLOW | {SERVER_HUNG}
# Worse for a client than no answer.
WRONG_ANSWERS = frozenset({GIBBERISH_OUTPUT, "wrong-answer"})
WORSE_THAN_NO_SERVER = WRONG_ANSWERS | {"server-open"}
UNFIT_FOR_AGENTS = frozenset(
    {
        "api-broken",
        "cache-not-reused",
        "model-too-weak",
        "schema-ignored",
        "system-message-lost",
        "template-lacks-tools",
        "tool-call-unparsed",
        "tool-result-lost",
    }
)
# A probe has worked these out, and knows better than the words in its evidence.
VERDICTS = WRONG_ANSWERS | UNFIT_FOR_AGENTS | {"batch-overflow"}
# A router's model with one of these would still answer the clients that name it.
UNFIT_MODEL = WRONG_ANSWERS | {CPU_FALLBACK}
# With --host, these leave unknown how the host is doing.
HOST_NOT_REACHED = frozenset(
    {
        "connection-lost",
        "ssh-config",
        "ssh-host-key-changed",
        "ssh-host-key-unknown",
        "ssh-login-refused",
        "ssh-missing",
        "ssh-unreachable",
    }
)
PROVISION_MAY_MEND = NO_ENGINE | {
    COMPOSE_MISSING,
    "fabric-manager",
    "jetson-runtime",
    "lxc-cgroups",
    "toolkit-missing",
}

# Found by a dry run of `apply`, these mean that the file must be mended before anything is touched.
IN_THE_FILE = frozenset(
    {
        "bind-address",
        HUB_NOT_FOUND,
        "model-missing",
        "port-in-use",
        "quant-ambiguous",
        "server-missing",
    }
)

# Starting the same server again would meet these again.
NEW_PODS_WOULD_NOT_MEND = NO_CLUSTER | {"unschedulable", "image-not-found"}
ENDS_EVERY_TRIAL = frozenset({"server-stuck", DOCKER_NOT_RUNNING, DISK_FULL})
NEEDS_A_PERSON = frozenset(
    {
        "arch-mismatch",
        "batch-overflow",
        "certificate-invalid",
        DOCKER_PERMISSION,
        "file-changed",
        "mmproj-mismatch",
        "model-unsupported",
        STATE_DAMAGED,
    }
)
# The host's faults come and go, so these are worth a new start.
A_RESTART_MAY_MEND = frozenset(
    {
        CPU_FALLBACK,
        "cpu-only-build",
        DOCKER_NOT_RUNNING,
        "gpu-busy",
        "gpu-hidden",
        "gpu-lost",
        VRAM_OOM,
    }
)
