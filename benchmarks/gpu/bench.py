"""The GPU workloads of `make bench`, which has no deadline."""

import math
import sys
from argparse import Namespace

from . import markdown
from .children import Children
from .results import OURS, PEERS, Plan
from .suite import Suite

_LIMIT_S = 3600


def compare(names: list[str], args: Namespace) -> bool:
    """Print the tables of these workloads. Returns whether our side ran well."""
    plan = Plan(
        peer_python=args.peer_python,
        vllm_python=args.vllm_python,
        workloads=tuple(names),
        sides=(OURS,) if args.alone else (OURS, *PEERS),
        warmup_steps=3,
        timed_steps=args.steps,
        device=args.device,
        shape=args.shape,
        peer_rows_per_pass=args.peer_microbatch,
        overrides=tuple(args.set),
    )
    suite = Suite(plan, Children(total_s=math.inf, limit_s=_LIMIT_S))
    for part in suite.run(test_paths=[]):
        print(f"  {part}", file=sys.stderr, flush=True)
    print(f"\n{markdown.benchmark(suite.results)}", flush=True)
    return not suite.results.failed
