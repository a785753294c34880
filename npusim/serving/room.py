"""What a server's chips have left for its cache, and whether a load's requests fit in that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from compiler.errors import LimitError, OptionError
from compiler.ir import ceil_div
from compiler.ir.ranks import Shard
from npusim.results.units import size
from npusim.serving.footprints import exact_footprint, padded_footprint
from npusim.serving.pages import Footprint
from npusim.serving.request_files import Request

if TYPE_CHECKING:
    from npusim.serving.deployment import Deployment
    from workloads.llm import Decoder


class NoRoom(LimitError):
    """The weights, or a request's cache, do not fit in the chips."""


class Room(NamedTuple):
    footprint: Footprint
    cache_bytes: int
    """For all of a rank's sequences."""


def footprint_on(deployment: Deployment, shard: Shard) -> Footprint:
    decoder, limits = deployment.decoder, deployment.engine.scheduler
    caches = decoder.caches(shard, deployment.has_predictor)
    if drafter := _drafter_on(deployment, shard):
        caches += drafter.caches(_drafter_shard(deployment))
    page_tokens, states = decoder.page_size or 1, 1 + deployment.serving.num_speculative_tokens
    if not (caches and deployment.engine.memory.equal_pages):
        return exact_footprint(caches, page_tokens, states)
    return padded_footprint(caches, page_tokens, states + limits.enable_prefix_caching, limits.max_num_batched_tokens)


def room_of(deployment: Deployment, working_bytes: int = 0) -> Room:
    """On the stage that has room for the fewest tokens. `working_bytes` are those of a full step."""
    layout, tokens = deployment.layout, deployment.serving.kv_cache_tokens
    rooms = [_room_on(deployment, shard, working_bytes) for shard in layout.first_ranks()]
    footprint, nbytes = min(rooms, key=lambda room: room.cache_bytes / max(1, room.footprint.first_page_bytes))
    if not tokens:
        return Room(footprint, nbytes)
    asked = max(footprint.of(tokens), ceil_div(tokens, footprint.page_tokens) * footprint.page_bytes)
    if asked > nbytes and not deployment.settings.options.allow_oversize:
        raise NoRoom(
            f"--kv-cache-tokens {tokens} takes {size(asked)} on a chip, and with {layout} {size(nbytes)} "
            "are free. Lower it, or add --allow-oversize."
        )
    return Room(footprint, asked)


def checked_room(deployment: Deployment, requests: Sequence[Request], working_bytes: int = 0) -> Room:
    """Raises if the server would not start, or some request could never be served."""
    serving, decoder, layout = deployment.serving, deployment.decoder, deployment.layout

    def tokens(request: Request) -> int:
        return request.input_tokens + (0 if deployment.role == "prefill" else request.output_tokens - 1)

    footprint, nbytes = room = room_of(deployment, working_bytes)
    longest = max(requests, key=tokens)
    remedy = "--kv-cache-tokens" if serving.kv_cache_tokens else "--tp, --pp or --gpu-memory-utilization"
    held = f"and with {layout} there is {size(nbytes)}, for {footprint.tokens_in(nbytes):,} tokens"
    if (needed := footprint.while_prefilling(tokens(longest) + serving.num_speculative_tokens)) > nbytes:
        raise NoRoom(
            f"{deployment.named(longest, requests)} can never fit: its {longest.input_tokens:,} input and "
            f"{longest.output_tokens:,} output tokens need {size(needed)} of KV cache on a chip, {held}. "
            f"Raise {remedy}."
        )
    if serving.max_model_len and (needed := footprint.while_prefilling(serving.max_model_len)) > nbytes:
        raise NoRoom(
            f"The server would not start: a request of --max-model-len {serving.max_model_len} needs {size(needed)} "
            f"of KV cache on a chip, {held}. Lower that length, or raise {remedy}."
        )
    if decoder.learned_positions and tokens(longest) > decoder.max_positions:
        raise OptionError(
            f"{deployment.named(longest, requests)} can never fit: it takes {tokens(longest):,} positions, and "
            f"{decoder.name} has learned {decoder.max_positions:,}."
        )
    return room


def _room_on(deployment: Deployment, shard: Shard, working_bytes: int) -> Room:
    decoder, chip, layout = deployment.decoder, deployment.chip, deployment.layout
    share = deployment.engine.scheduler.gpu_memory_utilization
    memory = decoder.memory(shard, deployment.system, deployment.has_predictor, working_bytes)
    weights = memory.weights_bytes
    if drafter := _drafter_on(deployment, shard):
        weights += drafter.weight_bytes(_drafter_shard(deployment))
    others = memory.total_bytes - memory.weights_bytes + _engine_buffer_bytes(deployment)
    if (seeing := deployment.seeing) and not shard.index("pp"):
        step_tokens = deployment.engine.scheduler.max_num_batched_tokens
        weights += seeing.weight_bytes()
        is_used = bool(working_bytes and deployment.serving.images)
        others += max(0, seeing.working_bytes(step_tokens, is_used) - working_bytes)
    elif not (shard.index("pp") or deployment.serving.language_model_only):
        weights += decoder.dtype.nbytes(decoder.unbuilt_parameters) // layout.tp
    allowed = int(chip.dram.usable_bytes * share) - others
    if weights > allowed and not (deployment.settings.options.allow_oversize and deployment.serving.kv_cache_tokens):
        raise NoRoom(
            f"{decoder.name} does not fit with {layout}: a chip's weights take {size(weights)}, and "
            f"{chip.name} has {size(max(0, allowed))} for them at --gpu-memory-utilization {share:g}. "
            "Raise --tp or --pp, or quantise it with --param quant=w8a8; `npusim capacity` finds a layout."
        )
    return Room(footprint_on(deployment, shard), allowed - weights)


def _engine_buffer_bytes(deployment: Deployment) -> int:
    """What its HCCL buffers take beyond one of the usual size for each group that a layer uses."""
    memory, layout, usual = deployment.engine.memory, deployment.layout, deployment.system.buffer_bytes
    linked = layout.chips if deployment.steps_together else layout.tp * layout.pp
    nbytes = memory.other_groups * usual if linked > 1 else 0
    if deployment.decoder.has_experts and layout.size("ep") > 1:
        nbytes += memory.expert_buffer_bytes + usual * bool(memory.other_groups)  # they have a usual group too
    if deployment.steps_together and memory.replica_buffer_bytes:
        nbytes += memory.replica_buffer_bytes - usual
    return nbytes


def _drafter_on(deployment: Deployment, shard: Shard) -> Decoder | None:
    """The last stage holds one that is no part of the model."""
    is_last = shard.index("pp") == shard.parallelism.pp - 1
    return deployment.drafter if is_last and not deployment.has_predictor else None


def _drafter_shard(deployment: Deployment) -> Shard:
    assert deployment.drafter
    return Shard(deployment.probed(deployment.drafter))
