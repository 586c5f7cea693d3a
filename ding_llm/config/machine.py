"""The hardware that a run is planned for."""

import math
import re
from dataclasses import dataclass

from ding_llm.errors import InputError

GB = 1e9
_MOST_GPUS = 4096


@dataclass(frozen=True)
class Machine:
    """So many `nodes`, each with these GPUs and this RAM. Without GPUs, the run is on the CPU."""

    gpus: int = 0
    gpu_gb: float = 0
    ram_gb: float | None = None
    """None: the RAM is worked out, but not held against a limit."""
    nodes: int = 1

    def __post_init__(self) -> None:
        if self.gpus < 0 or (self.gpus and not 0 < self.gpu_gb < math.inf):
            raise InputError("A plan needs a number of GPUs and their size in GB, both above 0, as in --gpus 8x80.")
        if self.ram_gb is not None and not 0 < self.ram_gb < math.inf:
            raise InputError(f"The RAM is given in GB, above 0, as in --ram 256, not as {self.ram_gb:g}.")
        if self.nodes < 1:
            raise InputError(f"A plan needs at least one machine, as in --nodes 2, not {self.nodes}.")
        if self.nodes * max(self.gpus, 1) > _MOST_GPUS:
            raise InputError(f"A plan is for at most {_MOST_GPUS:,} GPUs. Lower --gpus or --nodes.")

    @classmethod
    def of(cls, gpus: str | None, ram_gb: float | None = None, nodes: int | None = None) -> "Machine":
        """From the command's options. `gpus` is their number and size, such as `8x80` or `1x24GB`."""
        if gpus is None:
            if nodes is not None:
                raise InputError("--nodes counts machines with GPUs. Give those of each too, as in --gpus 8x80.")
            return cls(ram_gb=ram_gb)
        found = re.fullmatch(r"(\d{1,6})\s*[x*\u00d7]\s*(\d+(?:\.\d+)?)\s*(?:gb?)?", gpus.strip().lower())
        if not found or not int(found[1]):
            raise InputError(
                f"--gpus takes their number and the GB of each, such as 8x80 or 1x24, not {gpus!r}. "
                "For a run on the CPU, give --ram alone."
            )
        return cls(int(found[1]), float(found[2]), ram_gb, 1 if nodes is None else nodes)

    def __str__(self) -> str:
        ram = f" with {self.ram_gb:g} GB of RAM" if self.ram_gb else ""
        one = f"{self.gpus} x {self.gpu_gb:g} GB{ram}" if self.gpus else f"a CPU{ram}"
        return f"{self.nodes} machines of {one}" if self.nodes > 1 else one
