"""The backend for Kubernetes, where the servers are the pods of a Deployment."""

from llamadeploy.deploy.choose_backend import BackendInfo
from llamadeploy.settings import ClusterChoices

INFO = BackendInfo(
    backend=f"{__name__}.backend:KubernetesBackend",
    state_file="cluster.json",
    place="Kubernetes",
    own_settings=frozenset(ClusterChoices.model_fields),
    instead_of={
        "router": "Run a deployment for each model, each with a name of its own.",
        "key": "Its keys are the lines of the file that `status` names: `down`, edit it, and `up`.",
        "slots": "A slot belongs to one replica; reach that with `kubectl port-forward`.",
        "tune": "Tune on one machine with the same GPU, and deploy the profile that it writes.",
        "bench": "Reach it with `kubectl port-forward`, and pass --url and --key-file.",
        "watchdog": "The kubelet restarts its pods; `llamadeploy verify` proves them again.",
    },
)
