"""CPU times taken inside a process: python -m benchmarks.probes NAME [ARGUMENT...] prints the seconds."""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable


def yardstick() -> float:
    """One million bare SimPy timeouts."""
    import simpy

    env = simpy.Environment()
    env.process(env.timeout(1) for _ in range(1_000_000))
    return _seconds(env.run)


def sweep_point(path: str, shapes: str) -> float:
    """What a sweep adds for each further point. The points differ in L1, so no tiling or timing can be reused."""
    from npusim.batch.process import tune_process
    from npusim.cli import main

    def sweep(folder: str, sizes: Iterable[int]) -> None:
        axis = "core.l1_bytes=" + ",".join(f"{size}KiB" for size in sizes)
        try:
            main(["sweep", path, "--input-shape", shapes, "--vary", axis, "--workers", "0", "--out", folder])
        except SystemExit as ending:
            if ending.code:
                raise

    tune_process()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        sweep(f"{folder}/first", [384, 392])
        few = _seconds(lambda: sweep(f"{folder}/few", [400, 408]))
        many = _seconds(lambda: sweep(f"{folder}/many", range(416, 512, 8)))
    return (many - few) / 10


def onnxruntime(path: str) -> float:
    """One inference on one thread, in a session that is already loaded and warm. A free dimension is 1."""
    import numpy as np
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    inputs = {
        entry.name: np.ones(
            [size if isinstance(size, int) else 1 for size in entry.shape],
            np.int64 if entry.type == "tensor(int64)" else np.float32,
        )
        for entry in session.get_inputs()
    }
    return statistics.median(_seconds(lambda: session.run(None, inputs)) for _ in range(5))


def _seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


PROBES: dict[str, Callable[..., float]] = {probe.__name__: probe for probe in (yardstick, sweep_point, onnxruntime)}

if __name__ == "__main__":
    print(PROBES[sys.argv[1]](*sys.argv[2:]))
