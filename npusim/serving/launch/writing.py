"""The script that starts a deployment for real: a line for each server, or for each host of one that spans several."""

import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from compiler.ir import ceil_div
from npusim.runs.models import model_file
from npusim.serving.deployment import Deployment
from npusim.serving.launch.hub import is_hub_name
from npusim.serving.launch.spelling import environment_of, sglang_words, transfer_words, vllm_words

_FIRST_PORT, _FIRST_MEETING_PORT = 8000, 13_000


class _Part(NamedTuple):
    """What one server has on one host."""

    chips: int
    words: list[str]


def launch_script(model: Any, deployment: Deployment) -> str:
    """A built-in model's name stands for its checkpoint. Servers fill the hosts in turn."""
    host_chips, checkpoint = deployment.system.chips_per_server, _checkpoint(model, deployment)
    servers = [pool for pool in deployment.pools.values() for _ in range(pool.serving.replicas)]
    lines: dict[int, list[str]] = {}
    host = used = 0
    for number, pool in enumerate(servers):
        if used and used + pool.layout.chips > host_chips:
            host, used = host + 1, 0
        is_sglang = pool.engine.scheduler.prefills_first
        words = (sglang_words if is_sglang else vllm_words)(checkpoint, pool)
        if len(deployment.pools) > 1:
            words += transfer_words(deployment, pool, number)
        if len(servers) > 1:
            words += ["--port", str(_FIRST_PORT + number)]
        for at, part in enumerate(_parts(pool, f"$HOST_{host}", _FIRST_MEETING_PORT + number)):
            host, used = (host + 1, 0) if at else (host, used)
            environment = environment_of(pool)
            if len(servers) > 1:
                environment["ASCEND_RT_VISIBLE_DEVICES"] = ",".join(map(str, range(used, used + part.chips)))
            settings = (f"{name}={value}" for name, value in environment.items())
            lines.setdefault(host, []).append(" ".join([*settings, shlex.join(words), *part.words]))
            used += part.chips
    if len(servers) == 1 and not host:
        return lines[0][0]
    return "\n".join(_script(lines, deployment))


def _script(lines: dict[int, list[str]], deployment: Deployment) -> Iterator[str]:
    if any("$HOST_" in line for own in lines.values() for line in own):
        yield "# Set HOST_N to the address of host N, and run each host's lines on it."
    if len(deployment.pools) > 1:
        yield "# Put the engine's proxy for separate prefill and decode pools in front of these servers."
    elif deployment.serving.replicas > 1:
        yield f"# Put a {deployment.serving.router} router in front of these servers."
    for host, own in lines.items():
        yield f"# Host {host}"
        yield from (f"{line} &" for line in own)


def _parts(pool: Deployment, address: str, port: int) -> list[_Part]:
    """Their words are for the shell as they stand. vLLM spreads whole data-parallel ranks if a host can hold one."""
    layout, host_chips = pool.layout, pool.system.chips_per_server
    if layout.chips <= host_chips:
        return [_Part(layout.chips, [])]
    rank_chips, is_sglang = layout.tp * layout.pp, pool.engine.scheduler.prefills_first
    parts = []
    if rank_chips <= host_chips and not is_sglang:
        for first in range(0, layout.dp, host_chips // rank_chips):
            ranks = min(host_chips // rank_chips, layout.dp - first)
            words = ["--data-parallel-size-local", str(ranks), "--data-parallel-address", f'"{address}"']
            words += ["--data-parallel-rpc-port", str(port)]
            words += ["--headless", "--data-parallel-start-rank", str(first)] if first else []
            parts.append(_Part(ranks * rank_chips, words))
        return parts
    hosts = next(own for own in range(ceil_div(layout.chips, host_chips), layout.chips + 1) if not layout.chips % own)
    for host in range(hosts):
        words = ["--nnodes", str(hosts), "--node-rank", str(host)]
        if is_sglang:
            words += ["--dist-init-addr", f'"{address}:{port}"']
        else:
            words += ["--master-addr", f'"{address}"', "--master-port", str(port), *["--headless"] * bool(host)]
        parts.append(_Part(layout.chips // hosts, words))
    return parts


def _checkpoint(model: Any, deployment: Deployment) -> str:
    if is_hub_name(model):
        return str(model)
    path = model_file(model)
    return str(path.parent if path and path.name == "config.json" else path or deployment.decoder.name)
