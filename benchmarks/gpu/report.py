"""Runs the CUDA tests and the GPU workloads within a deadline, and writes one file that is safe to send."""

import argparse
import signal
import sys
from pathlib import Path

from . import markdown
from .children import Children
from .results import OURS, PEERS, Plan
from .suite import Suite
from .workloads import SHAPES, WORKLOADS

_CLEAN_UP_S = 15
_LONGEST_PART = 0.4  # As a share of all the time.


def main(argv: list[str] | None = None) -> int:
    args = _parse(argv)
    plan = Plan(
        peer_python=sys.executable,
        vllm_python=str(args.vllm_python.absolute()) if args.vllm_python.exists() else sys.executable,
        workloads=tuple(dict.fromkeys(args.workload or WORKLOADS)),
        sides=(OURS,) if args.alone else (OURS, *(side for side in PEERS if not args.peer or PEERS[side] in args.peer)),
        shape=args.shape,
        overrides=tuple(args.set),
    )
    seconds = args.minutes * 60
    children = Children(total_s=seconds - _CLEAN_UP_S, limit_s=seconds * _LONGEST_PART)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: children.stop())

    suite = Suite(plan, children)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    for part in suite.run(args.tests):
        args.out.write_text(markdown.report(suite.results), encoding="utf-8")
        print(f"  {part}", file=sys.stderr, flush=True)

    args.out.write_text(markdown.report(suite.results), encoding="utf-8")
    print(f"\n{markdown.benchmark(suite.results)}")
    print(f"{'Something of ours failed. ' if suite.results.failed else ''}The whole report is in {args.out}.")
    return int(suite.results.failed)


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make gpu-report", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-report.md"))
    parser.add_argument("--minutes", type=float, default=10, help="the deadline")
    parser.add_argument("--workload", choices=WORKLOADS, action="append", help="may be repeated; by default, all")
    parser.add_argument("--shape", choices=SHAPES, help="the model's; by default, by the device")
    parser.add_argument("--alone", action="store_true", help="leave TRL out")
    parser.add_argument("--peer", choices=PEERS.values(), action="append", help="TRL's sampler; by default, all")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a config key for our side")
    parser.add_argument("--tests", nargs="*", default=["tests"], metavar="PATH", help="where the CUDA tests are")
    parser.add_argument("--vllm-python", type=Path, default=Path(".venv-vllm/bin/python"), help="used if it exists")
    args = parser.parse_args(argv)
    if not args.minutes > 0:
        parser.error("--minutes must be above 0.")
    return args


if __name__ == "__main__":
    sys.exit(main())
