"""Each `model_type` that is built without torch: its defaults, and the mapping from its config to blocks."""

from workloads.llm.families import dense, encoders, gemma4, indexed, latent, linear, nemotron, sparse
from workloads.llm.families.common import Family

FAMILIES: dict[str, Family] = dense.FAMILIES | sparse.FAMILIES | latent.FAMILIES | linear.FAMILIES | encoders.FAMILIES
FAMILIES |= gemma4.FAMILIES | indexed.FAMILIES | nemotron.FAMILIES
