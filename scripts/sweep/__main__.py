"""Verify a tiny checkpoint of every family in the installed libraries, and write docs/families.md.

uv run python -m scripts.sweep [[LIBRARY/]FAMILY ...]

With no names, it tries the families that the page lacks. So it resumes where it was stopped, and
starts anew after a library is upgraded or the page is deleted. It fails if any family is wrong.
"""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from scripts.sweep import families, table, trial

_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "MLX_ENABLE_TF32": "0",
    "PYTHONWARNINGS": "ignore",
    "TRANSFORMERS_VERBOSITY": "error",
}


def in_own_process(family):
    """Try a family apart from the others, since importing one patches transformers."""
    # A fork skips the slow imports, but Metal does not survive one.
    context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    with ProcessPoolExecutor(1, context) as pool:
        try:
            return pool.submit(trial.try_family, family).result()
        except BrokenProcessPool:
            return table.Outcome("wrong", note="its process crashed")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="FAMILY", help="try only these, again")
    parser.add_argument("--jobs", type=int, default=2, help="how many to try at once")
    parser.add_argument("--page", type=Path, default=table.PAGE, help="where to keep the results")
    arguments, installed = parser.parse_args(), families.installed()
    outcomes = table.read(arguments.page)
    names = set(arguments.names)
    if unknown := names.difference(*({family.name, family.key} for family in installed)):
        parser.error(f"neither library has {', '.join(sorted(unknown))}")
    named = [family for family in installed if names & {family.name, family.key}]
    wanted = named or [family for family in installed if family not in outcomes]
    os.environ |= _ENVIRONMENT
    multiprocessing.set_forkserver_preload([trial.__name__])
    with ThreadPoolExecutor(arguments.jobs) as threads:
        for family, outcome in zip(wanted, threads.map(in_own_process, wanted), strict=True):
            if outcome:
                print(family.key, *outcome, flush=True)
                outcomes[family] = outcome
                table.write(outcomes, arguments.page)
    return any(outcome.status == "wrong" for outcome in outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
