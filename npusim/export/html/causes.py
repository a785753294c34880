"""How the report names, colours and explains each part of a time."""

from npusim.results.schema import PATH_COLUMNS

_LOOKS = {
    "cube": ("Cube", "#2f62d9", "multiplying, padding included"),
    "vector": ("Vector", "#17a673", "in the Vector unit"),
    "l1_feed": ("L1 feed", "#35aecb", "moving tiles from L1 to L0"),
    "port": ("Port", "#e5ac1f", "on a core's own path to memory"),
    "l2": ("L2", "#a87b00", "waiting for L2, which all cores share"),
    "dram": ("DRAM", "#e8702a", "on transfers to and from DRAM"),
    "pcie": ("PCIe", "#8a5a3a", "on copies to and from the host"),
    "scalar": ("Scalar", "#8fae2e", "in the Scalar unit"),
    "launch": ("Launch", "#9aa5b9", "starting kernels and cores"),
    "event_wait": ("Event wait", "#c3cad8", "waiting for another stream"),
    "imbalance": ("Imbalance", "#dd7fb6", "waiting for the slowest core"),
    "aicpu": ("AICPU", "#c42b3a", "in ops that no AI Core runs"),
    "link": ("Links", "#0b6e75", "exchanging data with other chips"),
    "host": ("Host", "#7d55c7", "waiting for the host's calls"),
    # The parts of a language model's step
    "weights": ("Weights", "#e8702a", "in products with weights"),
    "attention": ("Attention and cache", "#2f62d9", "in attention and its cache"),
    "rest": ("The rest", "#17a673", "in norms and other kernels"),
    # The parts of a request
    "queueing": ("Queueing", "#9aa5b9", "waiting for a place in a step"),
    "prefill": ("Prefill", "#2f62d9", "reading prompts, its own and others'"),
    "transfer": ("Transfer", "#0b6e75", "sending its cache to the decode pool"),
    "decode": ("Decode", "#e8702a", "making tokens"),
    # The parts of a training step
    "compute": ("Compute", "#2f62d9", "in the forward and backward kernels"),
    "recompute": ("Recompute", "#35aecb", "computing activations again"),
    "bubble": ("Bubble", "#9aa5b9", "waiting for other stages"),
    "optimizer": ("Optimiser", "#17a673", "updating the weights"),
}
_PLAIN = "#6b7280"


def cause_looks() -> dict[str, dict[str, str]]:
    """A cause that is not described above still gets a name and a colour."""
    plain = {cause: (cause.replace("_", " ").capitalize(), _PLAIN, f"on {cause}") for cause in PATH_COLUMNS}
    return {cause: dict(zip(("name", "colour", "meaning"), look)) for cause, look in (plain | _LOOKS).items()}
