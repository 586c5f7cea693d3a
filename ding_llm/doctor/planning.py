"""Plans a run's memory on paper: for any machine, and without weights or data."""

from ding_llm.config import ConfigLike, load_config
from ding_llm.config.machine import Machine
from ding_llm.errors import InputError
from ding_llm.model.config_source import ConfigSource
from ding_llm.model.lora import check_lora
from ding_llm.model.source import named_path
from ding_llm.preflight.algorithm import unloaded_policy

from .layout import Run, lay_out
from .plan_report import Plan
from .remedies import refusals, remedies


def plan(cfg: ConfigLike, machine: Machine | str) -> Plan:
    """Each phase's memory on a machine, which may be given as GPUs: `"8x80"`. It reads only the models' configs."""
    cfg = load_config(cfg)
    machine = Machine.of(machine) if isinstance(machine, str) else machine
    if cfg.model.device != "auto" and (cfg.model.device == "cpu") == bool(machine.gpus):
        raise InputError(f"model.device={cfg.model.device} does not go with a plan for {machine}. Unset it.")
    if refused := refusals(cfg):
        raise InputError(min(refused))
    source = ConfigSource(named_path(cfg))
    check_lora(cfg.lora, source)
    run = Run(source, unloaded_policy(cfg).models.helpers)
    layout = lay_out(cfg, run, machine)
    return Plan(machine, layout, [] if layout.fits else remedies(cfg, run, machine))
