"""Where silicon should land, around the figures of a serving run."""

from collections.abc import Sequence

from npusim.results.evidence import Evidence, Trust, unlike_silicon
from npusim.serving.deployment import Deployment
from npusim.serving.engines import engine_presets
from npusim.serving.server import Benchmark
from npusim.serving.steps import StepSeries, typical_of


def trust_in(deployment: Deployment, benchmark: Benchmark) -> tuple[Trust, Trust]:
    """In the first token's time, and in the other times.

    An engine's errors on whole benchmarks include those of the kernels and links that it ran on. On another
    architecture or on changed links, the evidence for a typical step widens them.
    """
    trust, engine, system = of_engine(deployment), deployment.engine, deployment.system
    is_like = engine.checked.architecture == deployment.chip.architecture
    if trust.reason or (is_like and not set(system.overridden) - {"hccl.vector"}):
        return trust, trust
    history = benchmark.history.steps
    prefills = _evidence(deployment, benchmark, [steps for steps in history if steps.prefilling])
    decodes = _evidence(deployment, benchmark, [steps for steps in history if not steps.prefilling])
    return _widened(trust, prefills.trust(deployment.chip)), _widened(
        trust, (prefills + decodes).trust(deployment.chip)
    )


def of_engine(deployment: Deployment) -> Trust:
    checked, name = deployment.engine.checked, deployment.engine.name
    linked = deployment.layout.chips > 1 or len(deployment.pools) > 1
    low, high = (checked.linked_low, checked.linked_high) if linked else (checked.low, checked.high)
    reason = unlike_silicon(deployment.chip)
    if not reason and (deployment.serving.images or deployment.serving.runner == "pooling"):
        reason = f"no server {'with pictures' if deployment.serving.images else 'of embeddings or scores'} was measured"
    elif not reason and checked.misfit_percent:
        reason = f"the fit of the engine {name} left it up to {checked.misfit_percent:.0f}% off its own benchmarks"
    elif not reason and not high:
        reason = f"the engine {name} was never measured with these costs on {'several chips' if linked else 'one chip'}"
    return Trust(0.0, None, None, None, reason) if reason else Trust(0.0, None, low, high, None)


def unmeasured_in(deployment: Deployment) -> list[str]:
    """What it has that none of the servers behind the built-in engines' range had."""
    if deployment.engine.checked not in [engine.checked for engine in engine_presets().values()]:
        return []
    pools = deployment.pools.values()
    has = {
        "separate pools": len(pools) > 1,
        "a pipeline": any(pool.layout.pp > 1 for pool in pools),
        "overlapped experts": any(pool.serving.fused_experts or pool.serving.overlap_shared_expert for pool in pools),
        "sequence parallelism": any(pool.serving.sequence_parallel for pool in pools),
        "collectives off the vector cores": deployment.layout.tp > 1 and not deployment.system.hccl.vector,
    }
    return [name for name, is_there in has.items() if is_there]


def _widened(trust: Trust, of_kernels: Trust) -> Trust:
    if not (trust.low and trust.high and of_kernels.low and of_kernels.high):
        return of_kernels
    return trust._replace(low=min(trust.low, of_kernels.low), high=max(trust.high, of_kernels.high))


def _evidence(deployment: Deployment, benchmark: Benchmark, history: Sequence[StepSeries]) -> Evidence:
    """That of the step in the middle of their time, for all of their time on the device."""
    if not history:
        return Evidence()
    typical = typical_of(history)
    evidence = deployment.pools[benchmark.replicas[typical.replica][0]].timer.model.outcome(typical.cost.batch).evidence
    return evidence * (sum(steps.end_us - steps.start_us for steps in history) / evidence.total_us)
