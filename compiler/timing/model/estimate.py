"""The cost model on one chip: the predicted time of a kernel, a phase, or one core's work."""

from collections.abc import Sequence

from compiler.ir.program import Blocks, Body, Buffer, Engine, Phase, TileProgram, Transfer, instructions
from compiler.target import Chip
from compiler.timing.model import formula
from compiler.timing.model.coefficients import Coefficients
from compiler.timing.model.features import Traffic, phase_features
from compiler.timing.model.file import coefficients_for


class CostModel:
    def __init__(self, chip: Chip, coefficients: Coefficients | None = None) -> None:
        self.chip = chip
        self.coefficients = coefficients or coefficients_for(chip)[0]

    def launch_us(self, cores: int, uses_cube: bool, on_aicpu: bool = False) -> float:
        """From a kernel's start until its cores run their first instruction."""
        return float(formula.launch_us(self.coefficients, cores, uses_cube, on_aicpu))

    def phases_us(self, program: TileProgram, traffic: Traffic) -> float:
        """A kernel's time, less its launch."""
        c = self.coefficients
        times = [formula.phase_us(c, phase_features(phase, traffic, self.chip)) for phase in program.phases]
        return sum(times) + c.barrier_us * (len(times) - 1)

    def terms(self, program: TileProgram, traffic: Traffic) -> dict[str, float]:
        """A kernel's time by term, without those that are nothing."""
        terms = dict.fromkeys(formula.TERMS, 0.0)
        phases = [phase_features(phase, traffic, self.chip) for phase in program.phases]
        for classes in phases:
            for term, time_us in formula.phase_terms(self.coefficients, classes).items():
                terms[term] += time_us
        uses_cube = any(features["cube"] for classes in phases for features in classes)
        terms["launch"] += self.launch_us(program.cores, uses_cube, program.engine is Engine.AI_CPU)
        terms["between_cores"] += self.coefficients.barrier_us * (len(phases) - 1)
        return {term: round(time_us, 4) for term, time_us in terms.items() if time_us >= 5e-5}

    def body_us(
        self, body: Body, buffers: Sequence[Buffer], engine: Engine, cores: int = 1, miss_share: float = 0.0
    ) -> float:
        """One core's time for a body, while `cores` in all run the like and this share of their loads miss L2."""
        transfers = (instruction for instruction, _ in instructions(body) if isinstance(instruction, Transfer))
        operands = 1 + max((part.operand for transfer in transfers for part in transfer.parts), default=0)
        phase = Phase(engine, tuple(buffers), (Blocks(cores, body),))
        return formula.phase_us(self.coefficients, phase_features(phase, Traffic([miss_share] * operands), self.chip))
