"""What one llama.cpp context allocates: its caches, and the buffers that it computes in."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from llamadeploy.plan.memory.arguments import CACHE_BYTES, Arguments
from llamadeploy.plan.memory.layout import RAM, Layout
from llamadeploy.plan.memory.model import Layer, Model

_FLOAT = 4
_PIPELINE_COPIES = 4  # of the inputs, where several GPUs work on successive batches
_FEWEST_TO_OFFLOAD = 32  # tokens in a batch, below which weights in RAM are used where they are


@dataclass(frozen=True)
class LlamaContext:
    """One llama.cpp context. Every size is in bytes, counted by place."""

    model: Model
    layers: range  # those that it runs: the trunk, or an MTP head
    arguments: Arguments
    layout: Layout

    @cached_property
    def stream_cells(self) -> int:
        whole = _padded(self.arguments.context or self.model.trained_context)
        return _padded(max(whole // self.arguments.streams, 1))

    @cached_property
    def tokens(self) -> int:
        return min(self.arguments.ubatch, self.stream_cells * self.arguments.streams)

    def kv_cache(self) -> Counter[int]:
        sizes: Counter[int] = Counter()
        for layer, place in self._placed:
            if layer.cached:
                sizes[self._cache_place(place)] += self._kv_bytes(layer, self._all_cells(layer))
        return sizes

    def recurrent_state(self) -> Counter[int]:
        # With MTP it keeps a copy for each drafted token, to go back to if that is rejected.
        copies = 1 + (self.arguments.draft_tokens if self.arguments.mtp else 0)
        sizes: Counter[int] = Counter()
        for layer, place in self._placed:
            sizes[self._cache_place(place)] += layer.state * _FLOAT * self.arguments.slots * copies
        return sizes

    def checkpoint(self) -> int:
        """One slot's copy of the caches that can't be wound back."""
        window = 0 if self.arguments.swa_full else min(self.model.window, self.stream_cells)
        return sum(
            layer.state * _FLOAT + self._kv_bytes(layer, window * (layer.sliding and layer.cached))
            for layer, _ in self._placed
        )

    def compute(self) -> Counter[int]:
        """The compute buffers. Each is reused, so it holds the inputs and the largest step."""
        model, arguments = self.model, self.arguments
        outputs = self.tokens if arguments.embeddings else arguments.slots
        logits = 0 if model.encoder else outputs * model.vocabulary * _FLOAT
        peaks: Counter[int] = Counter({RAM: 0})
        for layer, place in self._placed:
            for worker, size in self._steps(layer, place):
                peaks[worker] = max(peaks[worker], size)
        last = self._worker(self.layout.output)
        peaks[last] = max(peaks[last], logits)
        copies = _PIPELINE_COPIES if self._pipelined else 1
        further = model.per_layer_width + model.deepstack_width
        inputs = self._masks + self._rows(2 * model.width + 2 * further)
        held = inputs * copies + self._rows(2 * model.width)
        sizes = Counter({place: held + peak for place, peak in peaks.items()})
        for _, place in self._placed:
            if place not in (RAM, self.layout.layers[0], self.layout.main):
                sizes[place] += self._rows(model.per_layer_width) * copies  # each takes them all
        sizes[RAM] += logits  # the copy that is sampled from
        return sizes

    def scratch(self) -> Counter[int]:
        """CUDA's pool, where a product's input is converted. It fills at the first long prompt."""
        sizes: Counter[int] = Counter()
        for layer, place in self._placed:
            widest = max(layer.feed_forward, self._used(layer) * self.model.width, layer.query)
            size = self.tokens * widest * 9 // 8
            if not (self._flash or layer.state):  # its scores, copied as f16
                size = max(size, self._rows(self._cells(layer) * layer.heads) // 2)
            if (worker := self._worker(place)) != RAM:
                sizes[worker] = max(sizes[worker], size)
        return sizes

    def cublas_users(self) -> set[int]:
        """The GPUs that multiply plain floats, for which ggml has no kernels of its own."""
        return {
            self._worker(place)
            for layer, place in self._placed
            if layer.unquantized or not self._flash
        } - {RAM}

    @cached_property
    def _placed(self) -> list[tuple[Layer, int]]:
        return [(self.model.layers[n], self.layout.layers[n]) for n in self.layers]

    @cached_property
    def _flash(self) -> bool:
        """Whether it uses flash attention. Left to itself, it does without if a GPU can't."""
        possible = self.model.cuda_flash_attention or not self.layout.gpus
        return self.arguments.flash_attention and possible

    @cached_property
    def _masks(self) -> int:
        windows = {self._cells(layer) for layer, _ in self._placed if not layer.state}
        return sum(windows) * self.tokens * (2 if self._flash else _FLOAT)

    @property
    def _pipelined(self) -> bool:
        places, arguments = set(self.layout.layers), self.arguments
        whole = RAM not in places and not arguments.overrides and arguments.kv_offload
        return whole and len(places) > 1

    def _worker(self, place: int) -> int:
        """Where a place's layers are computed. The main GPU borrows weights that are in RAM."""
        borrows = self.arguments.op_offload and self.tokens >= _FEWEST_TO_OFFLOAD
        return self.layout.main if place == RAM and borrows else place

    def _cache_place(self, place: int) -> int:
        return place if self.arguments.kv_offload else RAM

    def _steps(self, layer: Layer, place: int) -> Iterator[tuple[int, int]]:
        """Where each of a layer's large steps is computed, and its size."""
        yield self._worker(place), sum(self._attention(layer, place))
        borrowed = self._in_ram(layer, place) if self._worker(RAM) != RAM else []
        if self.layers.start:
            # Past its attention, an MTP head works on one token, in the room that the mask had.
            if borrowed:
                yield self.layout.main, sum(borrowed[:2]) - self._masks
            return
        used, width = self._used(layer), self.model.width
        widest = max(3 * layer.feed_forward, used * max(3 * layer.expert, 2 * width))
        yield self._worker(place), self._rows(widest)
        if borrowed:
            # One matrix at a time would do, but it seldom fits the gap that another, or a copy of
            # the cache, has left.
            working = self._rows(used * (width + layer.expert) or widest)
            size = borrowed[0] + max(working, self._cache_copies, *borrowed[1:2])
            # In a large batch, the experts' output outgrows those gaps and needs room of its own.
            # The copies of a quantized cache can then spoil one more gap.
            if (output := self._rows(used * width)) > self._largest_borrowed:
                size += output + borrowed[0] * bool(self._cache_copies)
            yield self.layout.main, size

    def _attention(self, layer: Layer, place: int) -> tuple[int, int]:
        """What it works in, and its copies of the KV cache."""
        if layer.state:
            return self._rows(4 * layer.recurrent_width), 0
        # A hybrid's query has a gate, and MLA's is put together from two parts.
        size = self._rows(layer.query * (5 if self.model.hybrid else 3 if layer.latent else 2))
        if not self._flash:
            size += self._rows(self._cells(layer) * layer.heads)
            # Values are transposed first, unless the cache was laid out for this.
            untransposed = layer.latent or layer.value * self.arguments.flash_attention
            size += 2 * self._all_cells(layer) * untransposed
        if self._worker(place) == RAM:
            return size, 0
        cells, copies = self._all_cells(layer), 0
        if self._cache_place(place) == RAM:
            copies += self._kv_bytes(layer, cells)
        if self._flash:  # CUDA's kernels for prompts read only f16
            copies += 2 * cells * layer.key * (self.arguments.cache_type_k != "f16")
            copies += 2 * cells * layer.value * (self.arguments.cache_type_v != "f16")
        return size, copies

    @cached_property
    def _cache_copies(self) -> int:
        return max(self._attention(layer, place)[1] for layer, place in self._placed)

    @cached_property
    def _largest_borrowed(self) -> int:
        return max(size for layer, place in self._placed for size in self._in_ram(layer, place))

    def _in_ram(self, layer: Layer, place: int) -> list[int]:
        """The sizes of the weights that a GPU must borrow, largest first."""
        in_ram = [name for name in layer.tensors if self.layout.place(name, place) == RAM]
        return sorted((layer.tensors[name] for name in in_ram), reverse=True)

    def _used(self, layer: Layer) -> int:
        return self.model.experts_used if layer.expert else 0

    def _rows(self, width: int) -> int:
        return self.tokens * width * _FLOAT

    def _cells(self, layer: Layer) -> int:
        arguments = self.arguments
        if not layer.sliding or arguments.swa_full:
            return self.stream_cells
        windows = self.model.window * arguments.slots // arguments.streams
        return _padded(min(self.stream_cells, windows + self.tokens))

    def _all_cells(self, layer: Layer) -> int:
        return self._cells(layer) * self.arguments.streams

    def _kv_bytes(self, layer: Layer, cells: int) -> int:
        key, value = self.arguments.cache_type_k, self.arguments.cache_type_v
        return int(cells * (layer.key * CACHE_BYTES[key] + layer.value * CACHE_BYTES[value]))


def _padded(cells: int) -> int:
    return cells + -cells % 256
