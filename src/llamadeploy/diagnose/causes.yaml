# One entry for each cause. Order is rank: a root cause stands above the symptoms that it brings,
# and what kills a server above what it can live with. After a change, remake the page:
#   python -m llamadeploy.diagnose.page docs/troubleshooting.md
#
# signs    Regular expressions in lower case, sought within each line. Put any `|` inside brackets.
# hints    The same, but only suggestive. They count when no cause has a sign, and not
#          if the server then started and never died.
# example  A line that shows the cause.
# fix_on   Takes the place of `fix` on a jetson, lxc or wsl2 host.
# effect   fallback: the server may go on, on the CPU. retried: llama.cpp may get past it unaided.
#          harmless: it explains no failure.

- id: docker-permission
  summary: This user may not use the Docker socket.
  fix: Run `sudo usermod -aG docker $USER`, then log in again.
  example: permission denied while trying to connect to the docker API
  signs:
    - permission denied while trying to connect to the docker
    - error while fetching server api version.*permission ?(denied|error)
    - (docker|podman|containerd)\.sock.*(permission denied|eacces)
    - (permission denied|eacces).*(docker|podman|containerd)\.sock
    - error during connect.*pipe.*access is denied

- id: docker-not-running
  summary: The Docker engine is not running.
  fix: Start it with `sudo systemctl start docker`. If that fails, see `journalctl -u docker`.
  fix_on:
    wsl2: Start Docker Desktop with WSL integration on, or run `sudo service docker start`.
    lxc: Run `sudo systemctl start docker`. The LXC needs the features nesting=1 and keyctl=1.
  example: Cannot connect to the Docker daemon
  signs:
    - error during connect.*pipe.*docker
    - error while fetching server api version.*(no such file|refused)
    - failed to start (docker.service - )?docker application container engine
    - (cannot|can't|couldn't|could not|unable to|failed to) connect to (the )?(docker|podman)
    - docker (daemon |engine |desktop |service )?(is not|isn't|not) (running|started)
    - is (the )?docker (daemon )?running\?
    - (docker|podman|containerd)\.sock.*(no such file|connection refused)
    - (enoent|econnrefused).*(docker\.sock|docker_engine)
    - error while fetching server api version.*(filenotfound|createfile)
    - 'pipe/docker\w*: the system cannot find'
    - job for docker\.service failed
    - 'failed to start daemon:'
    - docker desktop is (unable to start|manually paused)
  hints:
    - 'error during connect:'

- id: compose-missing
  summary: Docker has no Compose plugin.
  fix: Run `llamadeploy provision`, or install docker-compose-plugin.
  example: "docker: unknown command: docker compose"
  signs:
    - compose' is not a docker command
    - 'unknown command: docker compose'
    - 'docker-compose: (command )?not found'

- id: docker-snap
  summary: Docker is the snap, which can't read files outside your home or start a hardened container.
  fix: >-
    Pass --runtime native. Or run `sudo snap remove docker`, which takes its containers and images
    with it, and then `llamadeploy provision`.
  example: "open /var/lib/snapd/void/compose.yaml: no such file or directory"
  signs:
    - /var/lib/snapd/void/\S+ no such file

- id: iptables-raw
  summary: Docker 28 and later need iptables' `raw` table for a bridge network, and the kernel has none.
  fix: >-
    Run `llamadeploy up` with --network host, or install the kernel's iptable_raw module. Don't set
    DOCKER_INSECURE_NO_IPTABLES_RAW, which lets other machines reach ports published on loopback.
  example: "iptables v1.8.7 (legacy): can't initialize iptables table `raw': Table does not exist"
  signs:
    - can't initialize ip6?tables table .raw.. table does not exist
    - unable to enable direct access filtering

- id: lxc-apparmor
  summary: The AppArmor profile of an older LXC stops a current runc from starting containers.
  fix: >-
    On the LXC's host, upgrade to lxc-pve 6.0.0-2 (Proxmox VE 8), lxc-pve 6.0.5-2 (Proxmox VE 9),
    LXC 6.0.6 or Incus 6.19, and restart the LXC. Until then, pass --runtime native.
  example: "open sysctl net.ipv4.ip_unprivileged_port_start file: reopen fd 8: permission denied"
  signs:
    - 'open sysctl \S+ file: reopen fd \d+: permission denied'

- id: disk-full
  summary: The disk is full.
  fix: Free some space (`llamadeploy prune`, `docker system prune`), or move HF_HOME to a larger disk.
  example: no space left on device
  signs:
    - no space left on device
    - disk quota exceeded
    - not enough (space on the disk|free disk space)
    - (enospc|errno 28|os error (28|112))\b
    - (not enough|insufficient|out of) (free )?(disk|storage) space
    - 'low on resource: ephemeral-storage'

- id: jetson-runtime
  summary: A Jetson needs the nvidia runtime, not a GPU request.
  fix: 'Use `runtime: nvidia` (or --runtime=nvidia) in place of --gpus or a device reservation.'
  example: invoking the NVIDIA Container Runtime Hook directly
  signs:
    - invoking the nvidia container runtime hook directly
    - use the nvidia container runtime.*instead
    - csv mode.*not supported

- id: lxc-cgroups
  summary: The NVIDIA toolkit may not set device rules, as inside an LXC or with a rootless engine.
  fix: Run `sudo nvidia-ctk config --set nvidia-container-cli.no-cgroups --in-place`.
  example: "nvidia-container-cli: mount error: failed to add device rules"
  signs:
    - bpf_prog_query\(bpf_cgroup_device\)
    - failed to add device rules
    - nvidia-container-cli.*devices\.allow
    - nvidia-container-cli.*(error|failed).*(cgroup|device filter)
    - (bpf_prog_(query|attach|load)|device filters?).*(not permitted|permission denied)
    - devices\.allow.*(not permitted|permission denied|no such file|read-only)

- id: cdi-stale
  summary: The CDI spec names files that are gone, as after an upgrade of the driver or the toolkit.
  fix: >-
    Run `sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`, and recreate the container.
    If nvidia-ctk itself is missing, run `llamadeploy provision`.
  example: "cannot stat `/usr/lib/libcuda.so.550.54.14`: No such file or directory"
  signs:
    - (cannot stat|error mounting|failed to stat|failed to fulfil mount).*(firmware/nvidia|wsl/drivers)/.*no such file
    - failed to stat cdi host device
    - '(cannot stat|error mounting|failed to (stat|fulfil mount|mount)|error (stat''ing|opening)).*(nvidia|libcuda|libnv|libglx)[^:]*: ?no such file'
    - (oci runtime|crun|runc).*lib(nv|cuda|\w*_nvidia)[\w.-]*\.so\.\d+\.\d.*no such file
    - (error (running|executing)|fork/exec).*nvidia-(cdi-hook|ctk).*no such file
    - nvidia-container-cli.*open failed.*\.so\.\d+\.\d.*no such file

- id: image-not-found
  summary: There is no such image or tag.
  fix: >-
    Check the name (upstream's is ghcr.io/ggml-org/llama.cpp), log in if it is private, or make
    one with `llamadeploy build`.
  example: "Error response from daemon: manifest unknown"
  signs:
    - manifest unknown
    - manifest for \S+ not found
    - failed to resolve (reference|source metadata).*not found
    - pull access denied
    - no such image
    - requested access to the resource is denied
    - 'error response from daemon: .*/manifests/.*(denied|unauthorized)'
    - /v2/\S+/manifests/\S+:? (denied|unauthorized|not found|40[134])
    - 'error (response from daemon|from registry): (denied|unauthorized|not found)'
    - (pull|unpack|resolve) (and unpack )?image.*(not found|notfound|denied|unauthorized|403 forbidden)
    - failed to (authorize|resolve reference).*(40[13] |denied)
    - (manifest_unknown|name_unknown|errimageneverpull|invalidimagename)
    - (image not known|name unknown:|repository does not exist or)
    - (error|docker).*(repository|image|tag) \S+ not found
    - short-name.*did not resolve
    - invalid reference format
  hints:
    - (errimagepull|imagepullbackoff)

- id: platform-mismatch
  summary: The program is built for another CPU architecture.
  fix: Use an image or a binary for this machine's CPU, or run `llamadeploy build` here.
  fix_on:
    jetson: A Jetson needs an arm64 build for its JetPack; `llamadeploy build` makes one here.
  example: exec format error
  signs:
    - exec format error
    - no matching manifest for
    - no match for platform in manifest
    - no image found in (manifest list|image index) for architecture
    - cannot execute binary file
    - (bad cpu type in executable|not a valid win32 application|wrong architecture)
    - image.*(was found but|does not (match|provide)).*specified platform
    - '(qemu-\w+: could not open|rosetta error).*(ld-linux|ld-musl|elf)'
    - incompatible architecture \(have
  hints:
    - image's platform .* does not match the (detected host|expected) platform
    - image platform .* does not match the expected platform

- id: illegal-instruction
  summary: The build uses an instruction that this CPU lacks.
  fix: Build on this machine with `llamadeploy build`. In a virtual machine, pass the host's CPU type.
  example: Illegal instruction (core dumped)
  signs:
    - illegal (hardware )?instruction(?! was encountered)
    - exit(ed with|ed)? ?(code|status)?[":= (]+132\b
    - sigill\b
    - status=4/ill
    - 'trap invalid opcode'
    - '0xc000001d'
    - (exit|code|status|error).*(3221225501|1073741795)\b
    - (signal|exit code|return ?code)[:= ]+(-4|4 \(ill)\b
    - (terminated|killed|died|exited) (by|with|on) signal 4\b
    - (illegal_instruction|exc_bad_instruction|ill_illop)
    - (error|fatal).*(cpu|processor) (does not|doesn't) (support|have).*(avx|fma|f16c|sse)
    - (instruction non permise|ung\S+ltiger maschinenbefehl|instrucci\S+ ilegal)

- id: server-missing
  summary: There is no llama-server to run.
  fix: Check --server-bin or the image; upstream's keeps it at /app/llama-server, which is not on PATH.
  example: "llama-server: command not found"
  signs:
    - 'llama-server\\?"?:? (command not found|binary not found|executable file not found|not found|no such file)'
    - (spawn|starting|exec).*llama[_. -](cpp )?server.*(executable file not found|not? such file)

- id: image-broken
  summary: The image or binary lacks one of its own libraries.
  fix: Pin another tag, or run `llamadeploy build`. If the library lies beside the binary, put that folder in LD_LIBRARY_PATH.
  example: "error while loading shared libraries: libmtmd.so.0"
  signs:
    - 'error while loading shared libraries: (?!$|libcuda\.so|libnvidia-|libnv(rm|dla|os))'
    - version .(glibc|glibcxx|cxxabi)_[\d.]+. not found
    - 'symbol lookup error: .*undefined symbol'
    - no (backends are loaded|cpu backend found)
    - lib(llama|ggml|mtmd|cudart|cublas|gomp|curl|nccl|ssl|crypto|stdc|openblas|vulkan|mkl|omp)[\w.+-]*:? cannot open shared object
    - 'library not loaded: \S*lib(llama|ggml|mtmd)'
    - error (loading shared library|relocating) (?!libcuda\.|libnvidia)
    - (llama|ggml|cudart|cublas)[\w-]*\.dll.*(not found|is missing)
    - failed to load shared library(?!.*(libcuda\.so|libnvidia-))
    - 'lib(llama|ggml|mtmd)[\w.-]*: undefined symbol'
    - lib(llama|ggml|mtmd|cudart|cublas|gomp)[\w.-]* => not found
    - (0xc0000135|0xc0000139|3221225781|1073741515)\b
    - failed to initialize backend.*incompatible api version
    - shared library .*(llama|ggml|mtmd)\S* not found
  hints:
    - llama.*(terminated|exited).*(status|code) 127\b

- id: port-in-use
  summary: The port is taken.
  fix: Stop what holds it (`sudo ss -ltnp` shows what), or choose another --port.
  fix_on:
    wsl2: Choose another --port. Windows may hold or reserve this one; see `netstat -ano` there.
  example: "bind: address already in use"
  signs:
    - address already in use
    - port is already allocated
    - couldn't bind (to |http )server socket
    - ports are not available
    - only one usage of each socket address
    - (eaddrinuse|address in use|errno (98|10048)\b)
    - (bind|listen).*socket in a way forbidden
    - didn't have free ports
    - port (\S+ )?(is already|already|is) (in use|taken|bound|occupied|being used)
  hints:
    - (failed to|could not|cannot|unable to) bind
    - (eacces.*listen|listen eacces)

- id: hub-auth
  summary: The repository is gated or private, and no valid token was given.
  fix: Check the name. Accept the model's terms on its page, and set HF_TOKEN.
  example: "GET failed (401): Invalid username or password."
  signs:
    - (get|head) failed \(40[13]\)
    - 'pull model manifest: 40[13]'
    - gatedrepoerror
    - cannot access gated repo
    - access to model \S+ is restricted
    - model is private or does not exist
    - 40[13] (client error|unauthorized|forbidden).*(huggingface|hf)\.co
    - download.*(status|code)[a-z :]*40[13]\b
    - hf api.*40[13]\b
    - '(huggingface|hf)\.co.*/resolve/.*" 40[13]\b'
    - (trying to access|access to) a gated repo
    - (repo|model) \S+ is gated
    - (not in the authorized list|awaiting a review from the repo)
    - invalid (user token|credentials in authorization header)
    - localtokennotfounderror
    - (huggingface|hf)\.co.*(40[13] (unauthorized|forbidden)|(status|code|http|error)[a-z :(=]*40[13]\b)
    - (status|code|http|error)[a-z :(=]*40[13]\b.*(huggingface|hf)\.co
    - '(hfhubhttperror|repositorynotfounderror): 40[13]'
    - enable access to public gated repositories
    - 'failed to get docker (manifest|registry token), http code: 40[13]'
  hints:
    - (invalid username or password|username/password authentication failed)
    - (pull|manifest|download).*(unauthorized|forbidden)
    - (fetch|download).*40[13] (unauthorized|forbidden)
    - 40[13] (unauthorized|forbidden).*(fetch|download)

- id: hub-not-found
  summary: There is no such repository, file or quant.
  fix: Check the source against the repository's list of files; it may have been renamed or removed.
  example: "GET failed (404): Repository not found"
  signs:
    - (get|head) failed \(404\)
    - 'pull model manifest: (file does not exist|40[04])'
    - no gguf files found in repository
    - file '.*' not found in repository
    - model does not have gguffile
    - 404 (client error|not found).*(huggingface|hf)\.co
    - error from hf api.*40[04]\b
    - (repository|(?<!local)entry|revision)notfounderror
    - (repository|entry|revision) not found for url
    - is not a (local folder and is not a )?valid model identifier
    - (tag is not available in the repository|tag is not a valid quantization|repository is not gguf)
    - no (file found in \S+ that match|gguf layer found)
    - 'failed to get docker manifest, http code: 404'
    - (hfvalidationerror|repo id must (be in the form|use alphanumeric))
  # llama.cpp also asks for optional files, and the network may be what failed.
  hints:
    - download.*(status|code)[a-z :]*404\b
    - (huggingface|hf)\.co.*(404 not found|(status|code|http|error)[a-z :(=]*404\b)
    - (status|code|http|error)[a-z :(=]*404\b.*(huggingface|hf)\.co
    - does not appear to have a file named
    - (entry|repository|revision) not found
    - no compatible download.*hugging ?face

- id: mount-permission
  summary: The server may not read or write one of its files.
  fix: >-
    Make the file accessible to the server's user. Under SELinux, add `:z` to the mount, or label
    the file with `chcon -t container_file_t`.
  fix_on:
    lxc: Make the file accessible to the server's user. An unprivileged LXC's uid 0 is 100000 on its host.
  example: failed to open GGUF file '/models/a.gguf' (Permission denied)
  signs:
    - (cannot|can't|failed to|unable to|could not) (open|create|access)(?!.*/dev/).*permission denied
    - (open|mkdir|stat|exec:?) "?/(?!dev/|sys/|proc/)\S+ permission denied
    - permissionerror.*errno 13
    - filesystem error.*permission denied
    - 'avc: +denied.*container_t'
    - (error|failed|cannot).*(\.gguf|/models?\b|/blobs|\.cache|\.ollama).*(permission denied|access is denied|read-only file system)
    - permission denied.*(\.gguf|/models?\b|\.cache)
    - '(mkdir|chown|touch|ls): .*(permission denied|read-only file system)'
    - '(eacces: permission denied|permission denied \(os error 13)'
    - (mounts denied|selinux is preventing)
    - error while creating mount source path
  hints:
    - failed to create cache directory

- id: bad-flag
  summary: This llama-server refuses one of its arguments.
  fix: >-
    Correct it (see `extra_args` and `llama-server --help`), or use a build that has it. A flag
    that has gained a value, as --flash-attn has, swallows the next argument.
  example: "error: invalid argument: --no-such-flag"
  signs:
    - '(?<!cuda )error: (invalid|unknown) argument:'
    - 'error: invalid parameter for argument'
    - 'error while handling (argument|environment variable)(?!.*(invalid device: cuda|failed to open file|chat template))'
    - invalid hf repo format
    - unk?n?own value for --
    - 'invalid value for main_gpu(?!.*devices: 0)'
    - expected value for argument
    - 'error: invalid value for n_parallel'
  hints:
    - --model (or -hf )?is required
    - 'error while handling argument(?!.*invalid device: cuda)'
    - 'what\(\): +sto(i|f|ul)\b'
    - (unknown|unrecognized|unrecognised|invalid|unexpected) (argument|option|parameter)s?:? ['"`]?--?[a-z]
    - flag provided but not defined
    - 'error: argument --'

- id: mmproj-mismatch
  summary: The mmproj belongs to another model, or is given as the model.
  fix: Use the mmproj published with this very model, or remove `mmproj`.
  example: mismatch between text model (n_embd = 896) and mmproj (n_embd = 576)
  signs:
    - mismatch between text model
    - you may be using wrong mmproj
    - mmproj embedding size \d+ does not match
    - embedding dim of the multimodal projector .* is not equal
    - clip cannot be used as main model
    - "unknown model architecture: 'clip'"
    - (mmproj|projector).*(does not match|doesn't match|incompatible with|mismatch).*(model|n_embd)
    - tensor \S+ is missing from the mmproj
    - 'unsupported model architecture: .?clip\b'
  hints:
    - '(clip_init|clip_model_load).*key (not found: )?clip\.'

- id: embedding-model
  summary: This is an embedding model, and it was asked to generate text.
  fix: "Set `embeddings: true` in its profile, and send it requests at /v1/embeddings."
  example: the current context does not logits computation. skipping
  signs:
    - current context does not (support )?logits computation

- id: model-unsupported
  summary: This build of llama.cpp does not know the model's architecture or format.
  fix: Use a newer one with --llama-ref, --image or --server-bin. For a retired format, take a newer GGUF.
  example: "unknown model architecture: 'future'"
  signs:
    - (unknown|unsupported) (model architecture|pre-tokenizer type|projector type)
    - invalid ggml type
    - this software only supports up to version
    - ggufv1 is no longer supported
    - type_\w+ removed, use
    - model is not supported by your version
    - don't support projector
    # The magic is GGUF's or one of its forerunners', so the file is whole.
    - 'magic.{0,40}(46554747|6767(6a74|6d6c|6d66)|tjgg|lmgg|fmgg)'
    - (unknown|unsupported) (architecture|model type|tokenizer|minicpmv version|vocab type|tensor type|ggml type)(:| ['"\\])
    - (model|architecture) .*(not supported yet|not yet supported|requires a newer version|may be incompatible with your version)
    - requires a newer version of ollama
    - (unknown|unsupported|invalid) (gguf|ggjt|file) version
    - invalid model file.*too old
    - (invalid|unknown) (tensor )?type \d+
    - this format is no longer supported
    - error.*unsupported (architecture|projector)
  hints:
    - wrong number of tensors; expected
    - error loading model.*(missing tensor|key not found in model|wrong (shape|array length|type))
    - error loading model (hyperparameters|vocabulary)
    - (could not|failed to) load .*ggml.*\.bin\b
    - (missing tensor|unable to find tensor) .?\w+\.
    - 'check_tensor_dims: tensor'
    - error loading model.*(unknown|unsupported|not supported|invalid n_rot)
    - ggml_assert.*ggml_type_count

- id: model-corrupt
  summary: The model file is truncated, damaged or not a GGUF.
  fix: Download it again, and compare its SHA-256 with the publisher's.
  example: "invalid magic characters: '<!DO', expected 'GGUF'"
  signs:
    - model is corrupted or incomplete
    - not within the file bounds
    - (invalid|bad|failed to read) (file )?magic
    - unknown \(magic, version\) combination
    - unexpectedly reached end of file
    - gguf_init.*(failed to read|bad_alloc|length_error|exceeds remaining file size)
    - 'corrupted model: \d+ tensors expected'
    - found tensors with invalid data
    - digest mismatch, file must be downloaded again
    - (tensor|offset|data).*exceeds (the )?file size
    - (not a valid|invalid|corrupt(ed)?) gguf (file|header|magic|model)
    - gguf magic (invalid|mismatch)
    - gguf_init.*(has offset|duplicate|invalid (number|gguf type)|failed to seek|string length)
    - tensor '\S+' (has invalid data|is duplicated|has wrong size)
    - 'error loading model.*read error(?!: is a dir)'
    - 'consistency check failed: file should be'
  hints:
    - (file|model|gguf).*(is|be|appears) (corrupt|truncated|incomplete)
    - error.*unexpected eof
    - (bus error|sigbus)
    - (sha-?256|checksum|digest) (mismatch|verification failed|does not match)

- id: hub-unreachable
  summary: The download could not reach the Hub.
  fix: Check the network, DNS, any proxy and its certificates, and HF_ENDPOINT; then try again.
  example: "HTTPLIB failed: Could not establish connection"
  signs:
    - httplib failed
    - cannot make get request
    - curl_easy_perform\(\) failed
    - (get|head) failed \((429|5\d\d)\)
    - required file is not available in cache
    - (huggingface|hf)\.co.*(no such host|name resolution|i/o timeout|certificate|max retries)
    - (localentrynotfounderror|offlinemodeisenabled)
    - couldn't connect to .https://huggingface
    - pull model manifest.*(dial tcp|timeout|certificate|connection re)
  effect: retried
  hints:
    - max retries exceeded

- id: model-missing
  summary: The model file is not where the server looks.
  fix: Check the path, that a symlink's target exists where the server runs, and that every shard is there.
  example: failed to open GGUF file '/models/a.gguf' (No such file or directory)
  signs:
    - failed to open gguf file
    - failed to load gguf split
    - bind source path does not exist
    - failed to open .*\.(gguf|bin)\b.*no such file
    - model path does not exist
    - model must be loaded with the first split
    - invalid split (count|file)
    - failed to load clip model.*does (the|this) file exist
    - (no such file|does not exist|not found|cannot find|could not find|enoent)[^/]{0,40}\S*\.gguf\b
    - model (file|path) (\S+ )?(not found|does not exist|doesn't exist|is missing)
    - (gguf_init\w*|llama_model_load\w*|error loading model):.*failed to open
    - '(incomplete model: \d+ split|illegal split file idx|list of splits is empty)'
    - (model|gguf).*(is a directory|too many levels of symbolic links)
    - (\.gguf|/blobs/sha256\S+)[\\'"`:]* (\(errno )?\(?(no such file|does not exist|doesn't exist|(was |is )?not found|the system cannot find)
  hints:
    - model \S+ not found
    - error loading model.*no such file
    - /models?/\S+ no such file

- id: kv-cache-type
  summary: The KV cache's type does not suit the model or the attention in use.
  fix: 'Set `flash_attention: on`. If the model or GPU can''t use it, set `cache_type_k` and `cache_type_v` to f16.'
  example: quantized V cache requires flash_attn to be enabled
  signs:
    - v cache quantization requires flash
    - quantized v cache.*requires flash
    - cache type \S+ with block size \d+ does not divide
    - does not support different k \(\S+ and v
    - unsupported kv type combination
    - (quantized|quantised) (k?v|k/v)[ -]cache.*(requires|needs|not supported|without)
    - (k?v|k/v)[ -]cache quantization.*(requires|needs|not supported)
    - unsupported (kv )?cache type
    - (fp8 cache|kv cache type) (is )?not supported
  hints:
    - 'fattn[\w-]*\.cuh?:\d+: fatal error'
    - ggml_assert.*n_embd_head_[kv] % ggml_blck_size

- id: driver-library-mismatch
  effect: fallback
  summary: The loaded kernel module and the driver's libraries are different versions.
  fix: Reboot. If it stays, reinstall the driver, and drop any CUDA compat libraries from the image.
  fix_on:
    lxc: >-
      Install here the very driver version that `cat /proc/driver/nvidia/version` shows, with
      --no-kernel-modules. If the host's driver was just upgraded, reboot the host first.
    wsl2: Remove any NVIDIA driver installed in Linux, then run `wsl --shutdown` in Windows.
    jetson: Use an image built for this L4T release; `llamadeploy build` makes one. After an upgrade, reboot.
  example: "Failed to initialize NVML: Driver/library version mismatch"
  signs:
    - unsupported display driver / cuda driver combination
    - forward compatibility was attempted on non supported hw
    - 'nvrm: api mismatch'
    - cuda_?error_?(system_?driver_?mismatch|compat_?not_?supported)
    - (cuda|cuinit).*(failure|error|err|code)[:= ]+80[34]\b
    - (nvml_error_lib_rm_version_mismatch|nvmlerror_librmversionmismatch|rm has detected an nvml/rm version mismatch)
    - nvml.*(failure|error|err|code)[:= (]+18\b
    - kernel version \S+ does not match dso version
    - 'error 80[34]:'
    - driver( ?/ ?| and )library version mismatch
  hints:
    - nvidia-persistenced/socket.*no such file

- id: fabric-manager
  effect: fallback
  summary: This NVSwitch host has no working Fabric Manager, so CUDA can't start.
  fix: >-
    On the host, install nvidia-fabricmanager at exactly the driver's version and start its
    service (`llamadeploy provision` does both). Then restart the server.
  fix_on:
    lxc: On the LXC's host, install nvidia-fabricmanager at exactly the driver's version, and start it.
  example: "failed to initialize CUDA: system not yet initialized"
  signs:
    - system not yet initialized
    - cuda_?error_?system_?not_?ready
    - (cuda|cuinit).*(failure|error|err|code)[:= ]+802\b
    - fabric manager .*interface version .*match
    - failed to start .*fabric manager
    - fabric ?manager.*(not (running|installed|started)|failed to)
    - system not yet ready
    - nvidia-fabricmanager(\.service)?:? (failed|is not running)

- id: driver-missing
  effect: fallback
  summary: No NVIDIA driver is loaded.
  fix: >-
    Install it and reboot; `llamadeploy provision` prints the commands. After a kernel upgrade,
    check `dkms status` and Secure Boot.
  fix_on:
    lxc: Load the driver on the LXC's host, and pass each /dev/nvidia* node in; see `llamadeploy provision proxmox`.
    wsl2: Update the driver in Windows and run `wsl --shutdown`. Install none in Linux.
    jetson: The driver comes with L4T; reinstall nvidia-jetpack, or flash the board again.
  example: "nvml error: driver not loaded"
  signs:
    - 'nvml.*driver not loaded'
    - couldn't communicate with the nvidia driver
    - wsl environment detected but no adapters were found
    - module nvidia not found
    - 'nvidia-container-cli: initialization error: driver (rpc )?error: failed to process request'
    - (nvml_error_driver_not_loaded|nvmlerror_drivernotloaded|nvidia driver is not loaded)
    - nvml.*(failure|error|err|code)[:= (]+9\b
    - (could not insert 'nvidia|found no nvidia driver|failed to load the nvidia kernel module)
    - nvidia-smi has failed because
    - 'driver (rpc )?error: timed out'

- id: driver-too-old
  effect: fallback
  summary: The driver is older than this build's CUDA needs.
  fix: >-
    Upgrade the driver, or run `llamadeploy build`, which takes the oldest CUDA that knows the GPU.
    A container that was given no GPU says "insufficient" too; `llamadeploy doctor` tells which.
  fix_on:
    wsl2: Update the driver in Windows, not in Linux, and run `wsl --shutdown`.
    lxc: Upgrade the driver on the LXC's host and then here, or run `llamadeploy build` for an older CUDA.
    jetson: 'The driver comes with L4T. Use `runtime: nvidia`, and a build for this JetPack from `llamadeploy build`.'
  example: CUDA driver version is insufficient for CUDA runtime version
  signs:
    - 'unsatisfied condition: (cuda|driver)'
    - cuda driver version is insufficient
    - ptx was compiled with an unsupported toolchain
    - cuda_?error_?(insufficient_?driver|unsupported_?ptx_?version)
    - api call is not supported in the installed cuda driver
    - (requirements? not met|requirement error).*(cuda|driver)
    - (unsupported \.version|unsupported ptx version)
    - 'libcuda\.so\S* undefined symbol: cu'
    - cuda error (35|36|222)\b
    - driver (version )?(\S+ )?(is )?too old
    - please (update|upgrade) your (nvidia |gpu )?driver
    - driver on your system is too old
  hints:
    - (cudart|cuinit|cudagetdevicecount|cudasetdevice).*(failure|error|err|code|returned)[:= (]+35\b

- id: toolkit-missing
  effect: fallback
  summary: The container gets no GPU or driver libraries, for want of NVIDIA's container toolkit.
  fix: >-
    Run `llamadeploy provision`; or install nvidia-container-toolkit, run
    `sudo nvidia-ctk runtime configure --runtime=docker`, and restart Docker. The container must
    also ask for the GPU.
  fix_on:
    jetson: 'Run `llamadeploy provision`, or install nvidia-container-toolkit from L4T''s repository. Use `runtime: nvidia`.'
    lxc: Install the host's driver version here with --no-kernel-modules, then run `llamadeploy provision`.
    wsl2: With Docker Desktop, turn on its WSL 2 backend; else run `llamadeploy provision`. Install no driver in Linux.
  example: could not select device driver "nvidia"
  signs:
    - could not select device driver
    - unknown (or invalid )?runtime (name:|specified) nvidia
    - unresolvable cdi devices
    - failed to discover gpu vendor from cdi
    - 'lib(cuda|nvidia-ml|nvrm\w*|nvdla\w*)\.so[.1]*: ?cannot open shared object'
    - nvidia-container-cli.*cannot open shared object
    - nvidia-container-(runtime|cli|toolkit).*(executable file not found|fork/exec)
    - 'fork/exec \S*nvidia-container\S* no such file'
    - the nvidia driver was not detected
    - no runtime for \S*nvidia\S* is configured
    - runtime ?(class|handler)? \S*nvidia\S* not found
    - (unknown|invalid) runtime.*nvidia
    - (could not|couldn't|failed to|unable to) (load|find) (the )?(nvml (shared )?library|libnvidia-ml)
    - (nvml shared library not found|error_library_not_found|nvmlerror_librarynotfound)
    - couldn't find binary nvidia-container
    - stat nvidia\.com/gpu=\S+ no such file
    - (no known gpu vendor found|could not find any cdi|cdi device injection failed)
    - 'exec: \S*nvidia-smi\S* executable file not found'
    - 'lib(cuda|nvidia-ml)\.so\.1( => not found|: no such file|, needed by)'
    - nvcuda\.dll.*(not found|missing)
    - nvidia-container-[\w-]+[\\'":]* (no such file|(command )?not found)
    - 'load library failed: lib(nvidia|cuda)'
  hints:
    - insufficient nvidia\.com/gpu

- id: gpu-permission
  effect: fallback
  summary: The server may not open the GPU's device nodes.
  fix: >-
    Join the group that owns /dev/nvidia*, usually `video`. Under SELinux, run
    `sudo setsebool -P container_use_devices on`.
  fix_on:
    jetson: Give the server's user the `video` and `render` groups (`group_add` in Compose).
  example: "Failed to initialize NVML: Insufficient Permissions"
  signs:
    - nvml.*insufficient permissions
    - nvrmmeminitnvmap failed with permission denied
    - /dev/nvidia.*permission denied
    - (nvml_error_no_permission|nvmlerror_nopermission|gpu access blocked by the operating system)
    - nvml.*(failure|error|err|code)[:= (]+4\b

- id: gpu-lost
  effect: fallback
  summary: The GPU has gone away, as it can after `systemctl daemon-reload` or a suspend.
  fix: >-
    Recreate the server with `llamadeploy down` and `up`. If the host has lost the GPU too, reload
    nvidia_uvm or reboot. If CUDA never worked here, `llamadeploy doctor` checks the driver.
  fix_on:
    lxc: On the LXC's host, run `nvidia-modprobe -u -c0`, check that /dev/nvidia-uvm is passed in, and restart the LXC.
    wsl2: Run `wsl --shutdown` in Windows, and start the server again.
    jetson: Recreate the server with `llamadeploy down` and `up`. If it stays, reboot.
  example: "Failed to initialize NVML: Unknown Error"
  signs:
    - 'nvml( error)?: unknown error'
    - 'failed to initialize cuda: (unknown|initialization) error'
    - (cuda|cuinit).*(failure|error|err|code)[:= ]+999\b
    - cuda unknown error
    - fallen off the bus
    - gpu is lost
    - unable to determine the device handle for gpu
    - (nvml_error_(unknown|gpu_is_lost|reset_required)|nvmlerror_(unknown|gpuislost))
    - nvml.*(failure|error|err|code)[:= (]+(15|999)\b
    - (cuinit|cudagetdevicecount).*(unknown error|error_unknown)
    - 'xid.*: (79|119|120|154),'
    - (gpu requires reset|rminitadapter failed)
  hints:
    - 'cuda error: unknown error'
    - (cudart|cuinit|cuda driver library).*(failure|error|err|code)[:= (]+3\b
    - cuda_?error_?unknown
    - can't initialize nvml
    - is/are busy or unavailable

- id: gpu-hidden
  effect: fallback
  summary: CUDA started but was shown no GPU.
  fix: >-
    Check CUDA_VISIBLE_DEVICES, NVIDIA_VISIBLE_DEVICES and --gpus against `nvidia-smi -L`. A
    container that had the GPU until now has lost it, and must be recreated.
  fix_on:
    lxc: 'On the LXC''s host, add each /dev/nvidia* node: `pct set ID --dev0 /dev/nvidia0`.'
  example: no CUDA-capable device is detected
  signs:
    - no cuda-capable device is detected
    - 'nvidia-container-cli: device error.*unknown device'
    - cuda_?error_?no_?device
    - no cuda gpus are available
    - cuda.*invalid device ordinal
    - error gathering device information.*/dev/nvidia
  hints:
    - (cudart|cuinit|cuda driver library).*(failure|error|err|code)[:= (]+100\b
    - no devices were found

- id: cuda-stub
  effect: fallback
  summary: The server loaded CUDA's stub library in place of the driver.
  fix: Take the `stubs` folder out of LD_LIBRARY_PATH and ld.so.conf.
  example: CUDA driver is a stub library
  signs:
    - cuda driver is a stub library
    - (cuda_?error_?stub_?library|libnvidia-ml\.so in gdk package is a stub)

- id: cuda-address-space
  summary: CUDA could not reserve 32 GiB of addresses for llama.cpp's memory pool. Memory itself may be plentiful.
  fix: >-
    Run `llamadeploy up` without --image, --server-bin or --llama-ref, since the default llama.cpp
    reserves less where it must. Check too that `ulimit -v` is unlimited. A smaller `context` won't help.
  fix_on:
    jetson: >-
      Run `llamadeploy up` without --image, --server-bin or --llama-ref, since the default llama.cpp
      reserves less where it must. Or run `llamadeploy build`, whose builds for Orin have no such pool. A
      smaller `context` won't help.
  example: cuMemAddressReserve(&pool_addr, CUDA_POOL_VMM_MAX_SIZE, 0, 0, 0)
  signs:
    - cumemaddressreserve\(&pool_addr

- id: vram-oom
  effect: retried
  summary: The GPU's memory ran out.
  fix: >-
    Lower `context` or `ubatch`, quantize the KV cache, keep experts on the CPU (`experts: cpu`),
    or take a smaller model. `nvidia-smi` shows what else holds memory.
  fix_on:
    jetson: >-
      The GPU shares the RAM. Free the page cache (`sudo sysctl -w vm.drop_caches=3`), stop the
      desktop, lower `context`, or take a smaller model. L4T 36.4.7 is reported to refuse large
      allocations; try another release. If memory is plentiful and cuBLAS is what fails, the build
      is not for this JetPack: run `llamadeploy build`.
  example: "cudaMalloc failed: out of memory"
  signs:
    - 'cudamalloc\w* failed: out of memory'
    - 'cuda error: out of memory'
    - 'cuda error \d.*: out of memory'
    - cuda out of memory
    - cuda_?error_?(out_?of_?memory|memory_?allocation)
    - nvmapmemalloc.*error 12
    - cublas_status_(alloc_failed|not_initialized)
    - 'cuda error: the (resource allocation failed|library was not initialized)'
    - (failed|unable) to allocate cuda\d+ buffer
    - erroroutofdevicememory
    - (failed|unable) to allocate (metal|vulkan\d|rocm\d) buffer
    - (cuda|cumem|hip|rocm|gpu|vram)(?!_host|mallochost).*(error|fail).*out of memory
    - allocating \S+ mi?b on device.*out of memory
    - out of (gpu|device|video) memory
    - (not enough|insufficient) (free )?(vram|(gpu|device|video) memory)
    - (device memory allocation of size \d+ failed|error_out_of_device_memory|commandbuffercallbackerroroutofmemory)
    - (failed|unable) to allocate (cuda|sycl|mtl)\d*(_split)? buffer
    - (cudamalloc failed|nvmapmemhandlealloc.*error)
    - nv_err_no_memory
  hints:
    - (memory layout cannot be allocated|unable to allocate backend buffer)
    - failed to allocate (compute (\w+ )?buffers|buffer for (kv|rs) cache|graph(?!, reserving)|backend buffer)

- id: arch-mismatch
  summary: The build holds no code that this GPU can run.
  fix: Run `llamadeploy build` on this machine, and leave out --image or --server-bin.
  fix_on:
    jetson: >-
      Generic arm64 images lack Orin's sm_87 and Thor's sm_110, which needs CUDA 13. Run
      `llamadeploy build` on the board, and leave out --image or --server-bin.
  example: no kernel image is available for execution on the device
  signs:
    - no kernel image is available
    - has no device code compatible with cuda arch
    - 'cuda error: (invalid device function|named symbol not found|device kernel image is invalid)'
    - requires an architectural feature absent
    - cublas_status_arch_mismatch
    - cuda_?error_?no_?(kernel_?image|binary)
    - ggml was not compiled with any cuda arch
    - unsupported gpu architecture
    # With memory and the driver ruled out above, cuBLAS fails to start on a GPU it doesn't know.
    - cublascreate_v2\(
    - (sm_\d+|cuda capability \S+) is not compatible with
    - cuda error \d+.*(invalid device function|named symbol not found)
    - (ptx jit compilation (failed|was disabled)|ptx jit compiler library not found|device kernel image is invalid)
    - cuda_?error_?invalid_?(ptx|device_?function|kernel_?image)
    - cuda error (98|209)\b
    - (gpu is too old|compute capability \S+ is (too old|not supported|unsupported))
    - value 'sm_\w+' is not defined
  hints:
    - 'cuda error: an internal operation failed'
    - cublas_status_not_supported
    - 'cuda error: the requested functionality is not supported'

- id: host-oom
  summary: The machine's RAM ran out.
  fix: >-
    Lower `cache_ram` (8192 MiB by default) and `context`, set `load_mode: mmap`, raise the
    container's memory limit, or take a smaller model.
  fix_on:
    lxc: Raise the LXC's limit on its host (`pct set ID --memory MIB`), or lower `cache_ram` and `context`.
    wsl2: Raise `memory` in .wslconfig and run `wsl --shutdown`, or lower `cache_ram` and `context`.
    jetson: The GPU shares the RAM. Lower `cache_ram` and `context`, stop the desktop, or take a smaller model.
  example: "Out of memory: Killed process 4242 (llama-server)"
  signs:
    - oomkilled(?!\\?"?[:=] ?false)(?!}})
    - 'out of memory: kill(ed)? process'
    - (invoked|killed by the) oom.killer
    - result 'oom-kill'
    - std::bad_alloc
    - ggml_aligned_malloc.*insufficient memory
    - ggml_backend_cpu_buffer_type_alloc_buffer.*failed to allocate
    - (failed|unable) to allocate (cpu\w*|cuda_host) buffer
    - 'mmap failed: (cannot allocate|out of) memory'
    - model requires more system memory
    - '(memory cgroup out of memory|oom-kill:constraint|oom_kill event|systemd-oomd killed|low on resource: memory)'
    - (failed to|cannot|can't|unable to) allocate (\S+ )?(host|system) memory
    - '(runtime: out of memory|defaultcpuallocator.*(allocate|not enough) memory|paging file is too small)'
    - ggml_assert.*mem_buffer != null
    - (not enough|insufficient) (system memory|ram)\b
  # SIGKILL has other senders.
  hints:
    - exit(ed with|ed)? ?(code|status)?[":= (]+137\b
    - 'signal: killed'
    - status=9/kill
    - killed(?<![^\n .|\]]killed)(?<![a-z] killed)( {2,}\S.*| *)$
    - (sigkill|(by|with|on) signal 9\b)
    - (exit code|return ?code|exited with code|status)[:= ]+-9\b
    - (error|failed)(?!.*(mlock|buffer \(after)).*cannot allocate memory
    - \d+ killed +\S
    - memoryerror$

- id: chat-template
  effect: retried
  summary: The chat template is invalid, or rejects the messages.
  fix: >-
    Send one system message, first, and then user and assistant in turn; or give a more tolerant
    `chat_template_file`. Tools need `jinja: true`.
  example: "Jinja Exception: Conversation roles must alternate"
  signs:
    - jinja exception
    - chat template (parsing )?error
    - the supplied chat template is not supported
    - this custom template is not supported
    - failed to (apply|parse|initialize) (the )?(chat )?template
    - unable to generate parser for this template
    - (error|exception|what\(\))(?!.*raise_exception).*roles must alternate
    - while executing \w+ at line \d+, column
    - (error|exception|what\(\)).* at row \d+, column \d+
    - param requires --jinja
    - (error|exception|500)(?!.*raise_exception).*system message must be at the beginning
    - '(^|error: |: )you have passed a message containing .* tags'
    - error while handling argument .*chat.template
    - 'at row \d+, column \d+:'
    - (templateerror|templatesyntaxerror|jinja2\.exceptions|error rendering (prompt with jinja|(the )?(chat )?template))
    - (error|exception|400|500)(?!.*raise_exception).*(no user query found|system role not supported|only user(,| and) |unexpected (message )?role|tool call ids should be|must alternate)
    - (failed|unable) to (render|load|compile|parse|apply) (the )?(jinja|chat)[ _]template
    - cannot have 2 or more assistant messages
    - is not supported by the chat template
    - assistant response prefill is incompatible
    - 'template: :?\S*\d+: (function|unexpected|executing)'
    - unexpected role \S+ after role
  hints:
    - chat template that comes with this model is not yet supported

- id: mmproj-missing
  summary: An image or a sound was sent, but no projector is loaded.
  fix: Add the model's `mmproj` to the profile.
  example: image input is not supported
  signs:
    - (image|audio) input is not supported
    - model does not support multimodal requests
    - missing data required for image input
    - (video input is not supported|may need to provide the mmproj|no mmproj model loaded)
    - (model|server) does not support (image|vision|audio input|multimodal)
    - (requires --mmproj|without an mmproj|multimodal (is )?not (supported|enabled))
    - (missing|no) (--)?mmproj (file|argument|provided|specified)

- id: context-overflow
  summary: The request does not fit the context.
  fix: Raise `context` (each of `parallel` slots gets its share), or shorten the prompt.
  example: request (9000 tokens) exceeds the available context size
  signs:
    - exceeds the available context size
    - exceed_context_size_error
    - context size has been exceeded
    - is larger than the max context size
    - requested tokens .*exceed context window
    - prompt is too long \(\d+ tokens
    - input length exceeds (the|maximum) context length
    - 'error.*context shift is disabled'
    - (exceeds?|exceeded|exceeding|(larger|longer|greater) than) (the |its |this )?(model.?s? )?(max(imum)? |available |configured )?context (length|size|window|limit)
    - (context_length_exceeded|contextwindowexceeded|contextoverflow|maximum context length is)
    - context (length|size|window|limit) (was |is )?exceeded
    - (prompt|input) (is )?too (long|big|large)(?! to process)
    - (nokvslot|could not find a kv slot|does not fit in the slot context)
    - '(initial prompt is greater than|when context the overflows|n_keep: \d+ ?>= n_ctx)'
  hints:
    - (truncating input prompt|input truncated|context full and context shift is disabled)
    - (llama_decode returned|failed to decode, ret =) 1\b
    - failed to find free space in the kv cache(?!, retrying.*n_batch = (?![01]\b))
    - tokenize.*too many tokens
    - max_tokens must be at least 1, got -

- id: batch-overflow
  summary: The input does not fit one batch, as an embedding's must.
  fix: Raise `ubatch` and `batch` to the longest input, or split the input.
  example: input is too large to process. increase the physical batch size
  signs:
    - increase the physical batch size
    - non-causal attention requires n_ubatch
    - (encoder requires n_ubatch|> n_ubatch = \d+, increase|n_tokens_all <= cparams\.n_batch)

- id: gibberish-output
  summary: The server answers with garbage.
  fix: >-
    Restart the server. If it returns, check the model's hash, and try another quant or llama.cpp
    build (--llama-ref). Builds on CUDA 13.2 are reported to garble IQ quants.
  example: '"content":"????????????????????????"'
  signs:
    - 'content\\?["'']: ?\\?["''].{0,40}?(\?{16}|g{16}|@{16}|!{24}|/{24}|(\xef\xbf\xbd){8}|(<unused\d+>){4})'
    - 'response\\?["'']: ?\\?["''](\?{16}|g{16}|@{16}|!{24})'
    - '(content|response|text)\\?["'']: ?\\?["''].{0,40}?(#{24}|3{24}|0{48}|(\\ufffd){8}|(<unk>|<pad>|\[pad\d+\]){4})'
  hints:
    - gggggggggggggggg
    - <unused\d+>(<unused\d+>){4}
    - (prediction aborted, token repeat limit|probability tensor contains either)
    - (<unk><unk>|<pad><pad>)(<unk>|<pad>){4}
    - \[pad\d+\](\[pad\d+\]){4}
    - \[unk_byte_\S+\]\[unk_byte_
    - \xef\xbf\xbd(\xef\xbf\xbd){15}
    - \xe2\x96\x85(\xe2\x96\x85){15}
    - \x3f\x3f\x3f{30}  # ???
    - \x40\x40\x40{14}  # @@@

# Above the next, since a build that tried to start CUDA has a CUDA backend.

- id: cpu-fallback
  effect: fallback
  summary: The model runs on the CPU, though a GPU was expected.
  fix: Run `llamadeploy doctor`, and check `gpu_layers` and the GPU's free memory.
  example: "failed to initialize CUDA: operation not supported"
  signs:
    - 'failed to initialize cuda:'
  hints:
    - inference compute.*library=cpu
    - no compatible gpus were discovered

- id: cpu-only-build
  effect: fallback
  summary: This llama-server has no working CUDA backend.
  fix: Use a CUDA image or binary; `llamadeploy build` makes one for this GPU.
  example: "warning: no usable GPU found, --gpu-layers option will be ignored"
  signs:
    - no usable gpu found
    - not compiled with (gpu offload|cuda) support
    - compiled without (support for gpu|gpu support|cuda)
    - 'invalid device: cuda\d'
    - (not (built|compiled) with|built without) (cuda|gpu|cublas)
  hints:
    - compiled without (cublas|llama_cu)
    - llama_supports_gpu_offload.*false

- id: benign-shutdown
  effect: harmless
  summary: CUDA was already unloading when the program freed its memory at exit. No answer was affected.
  fix: Nothing is broken. In your own program, free contexts and models before exit, not in static destructors.
  example: "CUDA error: driver shutting down"
  signs:
    - cuda_?error_?(cudart_?unloading|deinitialized)
    - (cuda|cublas).*driver shutting down

- id: memlock-limit
  effect: harmless
  summary: The weights could not be locked in RAM, so they may be paged out.
  fix: 'Lift the memlock limit (`ulimits` in Compose, LimitMEMLOCK=infinity in a unit), or set `load_mode: mmap`.'
  fix_on:
    lxc: 'Set `load_mode: mmap`, or add `lxc.prlimit.memlock: unlimited` to the LXC''s config on its host.'
  example: "warning: failed to mlock 4096-byte buffer"
  signs:
    - failed to (mlock|virtuallock)
    - try increasing rlimit_memlock
    - (mlock(all)?(\(\))? failed|(unable|failed) to lock (\w+ )?memory)
  hints:
    - error setting rlimit.*type 8\b
    - (rlimit_memlock|memlock (rlimit|limit)).*(not permitted|too (low|small))
    - failed to (set|remove|increase).*memlock
