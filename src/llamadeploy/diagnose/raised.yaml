# The causes that llamadeploy finds by its own checks and that causes.yaml lacks: what each means.

archive-damaged: A llama.cpp archive has the wrong hash, or holds a path that it may not.
certificate-invalid: The gateway's TLS certificate has expired, or is not valid yet.
deployment-busy: Another command holds the deployment's lock.
docker-desktop: Docker Desktop has no GPU for containers, except on Windows with WSL2.
docker-installing: JetPack's own service is replacing Docker in the background.
docker-remote: DOCKER_HOST or Docker's context names another machine, which can't mount this one's weights.
download-failed: A llama.cpp archive is missing, was cut short, or its server can't be reached.
drift: "`apply --check` found deployments that differ from their file."
driver-not-loaded: NVIDIA's driver is installed, but its kernel module is not loaded.
engine-error: Docker refused a request, or was restarted in mid-switch.
file-changed: A file that the running server opened has been changed or replaced since.
file-error: A file could not be read or written.
internal-error: A bug in llamadeploy. LLAMADEPLOY_DEBUG=1 shows the traceback.
interrupted: Ctrl-C or a signal ended the command.
invalid-config: The config file or a file of deployments is wrong, or a variable is, such as a LLAMADEPLOY_ one, HF_ENDPOINT or SSL_CERT_FILE.
invalid-profile: The profile is missing or wrong.
invalid-usage: The command line is wrong.
jetpack-too-old: The Jetson runs JetPack 5 or older.
no-gpu: A GPU is required, and the machine has none, or not the one named.
no-way-back: The running server could not be restored, and the new one has no room to be tried beside it.
not-running: The deployment has no server, or no log.
nothing-to-roll-back: No earlier plan was proven.
push-failed: The registry did not take the image.
quant-ambiguous: The source matches several files.
request-refused: The server answered a probe with an HTTP error.
server-crashed: The server exited, and its log shows no known cause.
server-hung: The server did not answer in time.
server-open: The server should ask for a key, and lets a client in without one.
server-stuck: The server's process survives SIGKILL.
speed-collapse: The server runs at under a quarter of its proven speed.
state-damaged: A stored file of the deployment, such as its state or its keys, can't be used.
state-too-new: A newer llamadeploy wrote the saved state.
too-slow: The server is slower than the profile's `min_tok_s`.
upgrade-worse: The new llama.cpp works, but is over 5% worse than the running one.
wrong-answer: The model failed one of the profile's probes, or embeds or ranks texts wrongly.
template-lacks-tools: The chat template does not show tools to the model.
tool-result-lost: The chat template refuses or drops a tool's result.
system-message-lost: The chat template or an API refuses or drops a system message that is not the first message.
tool-call-unparsed: A tool call came back as text or malformed, so the template or llama.cpp's parser does not suit the model.
model-too-weak: The template passes tools on, and the model does not call one, gives a wrong argument or ignores the result.
schema-ignored: An answer did not keep to its JSON schema.
cache-not-reused: An agent's second turn was read from the start, and not from the prompt cache.
api-broken: The server lacks one of the APIs that agents use, or streams it in a form that clients can't read.
consent-needed: Provisioning or uninstalling had changes to make, and neither --yes nor an answer allowed them.
docker-config: Docker's daemon.json is not valid, so nothing can be merged into it.
package-conflict: Installing Docker would remove packages that may be in use.
package-lock: Another program held the package manager's lock for 15 minutes.
provision-failed: A provisioning command or download failed. The same command goes on from there.
restart-refused: Docker or an LXC must be restarted under other people's work, and nobody agreed.
root-needed: A step needs root, and sudo is missing or refused.
unsupported-host: Provisioning does not cover this distribution or Proxmox version.
client-missing: The agent that `launch` should run is not on PATH.
crash-loop: The watchdog found the server crashing again and again.
rebooted: The watchdog found a native server that has not been started since the machine was.
switch-cut-off: The watchdog found a switch that a kill or a power cut had left unfinished.
systemd-missing: The watchdog's timer needs systemd.
watchdog-install: The watchdog's units could not be installed or removed.
gateway-down: The gateway does not run, or does not pass requests on.
gateway-missing: Caddy could not be installed, or is too old.
no-such-key: The deployment has no API key of that name.
slots-unavailable: The server was started with no folder for slots, or its build can't save them with an mmproj.
unmeasurable: The server that `bench` measures does not stream its answers, or they are too short to time.
memory-leak: The watchdog found a router holding memory that its loaded models don't account for.
model-crashed: The process of one of a router's models exited, and its log shows no known cause.
model-not-routed: The router was not given this model.
model-withdrawn: One of a router's models failed its proof, and is kept from clients until it passes one.
not-a-router: The deployment serves one model, with no router, or another server answers on its port.
router-busy: Clients keep a router's loaded models busy, so there is no room for another.
bundle-busy: Another command is loading a bundle or pruning.
bundle-damaged: The bundle is truncated or altered, or holds a path or a kind of file that it may not.
bundle-too-new: A newer llamadeploy made the bundle, in a format that this one can't read.
profile-exists: A bundle's profile has the name of one of your own.
connection-lost: The ssh connection ended in mid-command. A change that had begun goes on, on the box.
host-failed: The command failed on a box of a group, whose own error is printed above.
remote-failed: A box let ssh in, but llamadeploy did not run there, or died without a result.
remote-python: A box has no Python 3.10 or later.
setup-failed: llamadeploy's virtual environment could not be made, most often for lack of a network.
ssh-config: ssh refuses its own config file.
ssh-host-key-changed: A box's host key is not the one that ssh has on record.
ssh-host-key-unknown: ssh has no host key on record for a box, and could not ask about it.
ssh-login-refused: A box accepted none of ssh's keys.
ssh-missing: This machine has no ssh client.
ssh-unreachable: ssh could not connect to a box.
transfer-damaged: A file that was sent to a box does not match its hash.
kubectl-missing: The Kubernetes runtime needs kubectl on PATH.
cluster-unreachable: kubectl has no such context, the context now means another cluster, or the cluster does not answer.
cluster-refused: The cluster refused a request or a pod, for lack of a right or a namespace, or by a quota or a policy.
name-taken: An object that the deployment would make is already there, and is somebody else's.
unschedulable: No node can take the pod.
pod-stuck: The pod's node could not set it up, or evicted it.
