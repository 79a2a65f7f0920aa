"""Every number that the planner goes by, with what it rests on.

"Measured" is one request of 8,192 + 256 tokens on an H100, on the shapes of Qwen3.6 35B-A3B (the
MoE) and Llama 3.1 8B (the dense model). docs/performance.md has the build and the method.
"""

K = 1024

# Context. A slot gets the first number if it fits, and no less than the second while anything else
# can give way. A coding agent's instructions alone can take 20k.
CONTEXT = {"chat": (16 * K, 8 * K), "agent": (64 * K, 32 * K)}
SHORTEST_SLOT = 2 * K  # where the profile asks for many slots
SHORTEST_IN_RAM = 4 * K  # with no card of its own, there are no layers to move instead
# Beyond that, the context grows into spare memory, up to the model's own length or these.
LONGEST_CONTEXT = 128 * K
LONGEST_IN_RAM = 4  # times the first number
GROWTH_IN_RAM = 0.5  # the share of the spare RAM that it may take, as other programs need it too
GROWTH_IN_ROUTER = 0.5  # the share that all of a router's models may take together
CONTEXT_STEP = K

# Slots. They share one context, as llama.cpp's own four do, so that one request can use all of it.
SLOTS = 4
# A datacenter card gets more, each with a context of its own. Measured with 16 clients on the dense
# model: 19.5 s with 16 such slots, 23.8 s with 8, and 38.5 s with 16 that share.
LARGE_CARD_MIB = 40_000
LARGE_CARD_SLOTS = (16, 8)
LARGE_CARD_GROWTH = 0.75

# Batches, best first. Measured with every weight on the GPU: 2048 is 4% faster than 1024 on the
# MoE and within 2% of the best on the dense model, and 4096 gains nothing.
UBATCHES = (2048, 1024, 512)
# Experts in RAM cross the bus once for each batch, so a larger one can be worth the layers that it
# displaces: with 6 GB free, 6.3 s at 4096 and 7.0 s at 2048. 8192 gains nothing.
UBATCHES_WITH_EXPERTS_IN_RAM = (4096, *UBATCHES)
UBATCH_IN_RAM = 512  # llama.cpp's own; on a CPU no other size was faster

# The KV cache is f16 while that fits, and never below q8_0. Measured: q8_0 costs the dense model
# 14% of its generation speed, and the MoE 2% of its time.
SMALL_CACHE = "q8_0"
SMALL_CACHE_COST = 1.02
SMALL_CACHE_HEAD_SIZES = (64, 128, 256, 512)  # those that CUDA's attention is sure to take it for

# Drafting with a model's own MTP head, only while every weight is on the GPU. This is not measured,
# since random weights say nothing of acceptance. Others report losses on models below 4B
# parameters, on MLA models and with experts in RAM, and gains elsewhere.
MTP_ARCHITECTURES = ("qwen35", "qwen35moe")
MTP_SMALLEST_MIB = 2000
MTP_TOKENS = 2

# Weights that stay in RAM beside a card are read into pinned memory, from which the GPU copies
# faster. Measured on the MoE with 12 GB free: 6.1 s against 9.1 s with a mapped file.
LOAD_MODE_BESIDE_CARD = "none"
# The expert cache is never chosen: at 6, 12 and 18 GB it was no faster than whole layers.
# `gpu_sampling` is chosen for chat. Measured: it takes 10% off the MoE's time and 7% off the dense.

# The prompt cache. An agent's holds this many full slots, so that a side request costs no turn.
# Many slots for chat need none, and saving a slot to it delayed the next request by 0.4 s. Nor
# do a few that share a hybrid model's context on a card: saving took 5% of the MoE's time, and
# leaving the other slots' tokens in its few layers of attention took 1%.
AGENT_CACHED_SLOTS = 2
FEWEST_CHECKPOINTS = 2  # with none, a hybrid model reads the whole prompt again at each turn

# An input to embed or rerank must fit in one batch, whose buffers can be larger than the model.
EMBEDDING_LENGTHS = (8 * K, 4 * K, 2 * K, K, 512)
EMBEDDING_LENGTH_UNESTIMATED = 2 * K
EMBEDDING_GROWTH = 0.5  # such a model seldom has the machine to itself

# The rough speed that batches and quants are compared by. A card's size stands in for its kind.
GPU_BANDWIDTH_PER_GB, GPU_BANDWIDTH_RANGE = 35, (200, 2000)  # in GB/s
SHARED_BANDWIDTH = 100
CORE_BANDWIDTH, CPU_BANDWIDTH = 8, 35
BUS_BANDWIDTH = 25
SECONDS_PER_LAYER = 8e-5
TYPICAL_PROMPT, TYPICAL_ANSWER = 8 * K, 256
