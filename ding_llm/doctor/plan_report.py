"""A plan, and how it is printed."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

from rich.console import Console, ConsoleOptions, RenderableType
from rich.table import Table
from rich.text import Text

from ding_llm.config.machine import GB, Machine
from ding_llm.policies.learner.budget import PHASES

from .layout import Layout, Place
from .printed import Printed
from .remedies import Remedy


@dataclass(frozen=True, repr=False)
class Plan(Printed):
    machine: Machine
    layout: Layout
    remedies: Sequence[Remedy]
    """If the run does not fit: changes of keys, with each of which it does."""

    @property
    def fits(self) -> bool:
        return self.layout.fits

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        layout = self.layout
        yield Text(f"Plan for {self.machine}", "bold")
        yield from map(Text, _assumptions(layout))
        yield Text()
        yield _table(layout)
        yield Text()
        for place in layout.places:
            yield Text(f"{_title(place, layout)}, in {place.fullest}: {listed(place)}.", "dim")
        yield Text()
        yield from self._verdict()

    def _verdict(self) -> Iterator[Text]:
        layout = self.layout
        if self.fits:
            idle = self.machine.gpus * self.machine.nodes - layout.gpus_needed
            notes = [f" It leaves {idle} of the GPUs idle."] if idle else []
            notes += [f" It needs {gb(layout.host.peak)} of RAM."] if self.machine.ram_gb is None else []
            yield Text("".join(["It fits, by these estimates.", *notes]), "bold green")
            return
        yield Text("It does not fit.", "bold red")
        yield from map(Text, layout.obstacles)
        for place in layout.places:
            if place.usable and not place.fits:
                need = f"{place.fullest} takes {gb(place.peak)}, and {gb(place.usable)} are usable"
                yield Text(f"{_title(place, layout)}: {need}.")
        if not self.remedies:
            yield Text("No change of a few keys makes it fit. It takes more memory, or a smaller model.", "cyan")
            return
        yield Text("It fits with any one of these lines:", "cyan")
        for remedy in self.remedies:
            yield Text(f"  {remedy}", "cyan")


def gb(size: float) -> str:
    return f"{size / GB:,.1f} GB"


def listed(place: Place) -> str:
    """The GB of the parts that matter in its fullest phase."""
    parts = sorted(place.phases[place.fullest].items(), key=lambda part: -part[1])
    return ", ".join(f"{name} {size / GB:,.1f}" for name, size in parts if size >= 0.01 * place.peak)


def _title(place: Place, layout: Layout) -> str:
    return place.name if place is layout.host else f"GPU of {place.name}"


def _assumptions(layout: Layout) -> Iterator[str]:
    budget, vllm = layout.budget, layout.vllm
    policy, work = budget.policy, budget.work
    helpers = "".join(f", and a {role}" for role in budget.models if role != "policy")
    yield f"A model of {_count(policy.parameters.total)} parameters with {_count(policy.trained)} trained{helpers}."
    if work.prompt:
        longest = f", and an episode of {work.longest_episode:,}" if work.longest_episode else ""
        yield (
            f"Each step is taken to have {work.episodes:,.0f} replies of {work.rest:,.0f} tokens to prompts of "
            f"{work.prompt:,.0f}{longest}. data.max_prompt_tokens and rollout.max_episode_tokens set other lengths."
        )
    else:
        yield f"Each step is taken to have {work.episodes:,.0f} rows of {work.rest:,.0f} tokens, or of data.max_tokens."
    sizes = asdict(layout.sizes)
    if all(model.dtype == "float32" for model in budget.models.values()):
        del sizes["frozen_dtype"]
    yield f"Sizes: {', '.join(f'{name}={str(value).lower()}' for name, value in sizes.items())}."
    if vllm:
        split = f" split over {vllm.gpus} GPUs," if vllm.gpus > 1 else ""
        yield f"vLLM samples,{split} with a cache of {vllm.cached_tokens:,.0f} tokens. It has to be installed."
    elif budget.engine:
        yield "The built-in engine samples."


def _table(layout: Layout) -> Table:
    table = Table("GB", box=None, padding=(0, 2, 0, 0), header_style="bold")
    for heading in (*PHASES, "usable"):
        table.add_column(heading, justify="right")
    for place in layout.places:
        totals = [place.total(phase) for phase in PHASES]
        cells = [Text(f"{total / GB:,.1f}", "" if place.holds(total) else "bold red") for total in totals]
        table.add_row(_title(place, layout), *cells, f"{place.usable / GB:,.1f}" if place.usable else "")
    return table


def _count(parameters: int) -> str:
    return f"{parameters / 1e9:,.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:,.1f}M"
