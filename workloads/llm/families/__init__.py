"""Each `model_type` that is built without torch: its defaults, and the mapping from its config to blocks."""

from workloads.llm.families import dense, latent, linear, sparse
from workloads.llm.families.common import Family

FAMILIES: dict[str, Family] = dense.FAMILIES | sparse.FAMILIES | latent.FAMILIES | linear.FAMILIES
