"""`python -m perf` lists the benchmarks, and `python -m perf NAME [ARGS]` runs one."""

import os
import sys

from perf.catalog import BENCHMARKS


def main() -> None:
    name, *args = sys.argv[1:] or ["--help"]
    for benchmark in BENCHMARKS:
        if benchmark.name == name:
            os.execv(sys.executable, [sys.executable, "-m", benchmark.module, *args])
    listing = "\n".join(f"  {benchmark.name:22}{benchmark.summary}" for benchmark in BENCHMARKS)
    usage = f"Usage: python -m perf NAME [ARGS]\n\n{listing}\n\nscripts/gpu-check checks and measures a GPU."
    if name not in ("-h", "--help"):
        sys.exit(f"There is no benchmark named {name!r}.\n\n{usage}")
    print(usage)


if __name__ == "__main__":
    main()
