"""Prints one table: architectures by precisions as rows, and instruction sets, threads and ranks as columns.

Each cell is a digest of tokens and logprobs from the real engine. The exit status is 0 only if every row has one digest
throughout, and it is the one that the tests have stored. Finished cells are reused until the code changes.

On x86, run scripts/setup-arm once for the NEON columns.
"""

import argparse
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

from perf.same_bits.cells import FAILED, compute_cells, saved_cell
from perf.same_bits.columns import COLUMNS
from perf.same_bits.rows import STORED_DIGESTS, Row, all_rows, store_digests, stored_digests
from steadylm.config.arithmetic import ARITHMETIC_VERSION

Table = dict[Row, dict[str, str]]
"""The digests of each row, by column."""

_STORED, _SHOWN_DIGITS = "stored", 8


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m perf same_bits",
        description=__doc__,
        epilog="columns:\n" + "\n".join(f"  {name:15}{column}" for name, column in COLUMNS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    defaults = [name for name, column in COLUMNS.items() if column.is_default]
    parser.add_argument("--rows", nargs="+", default=["*"], metavar="GLOB", help="such as llama/int4 or '*/float32'")
    parser.add_argument(
        "--columns", nargs="+", default=defaults, choices=COLUMNS, metavar="NAME", help=f"default: {' '.join(defaults)}"
    )
    parser.add_argument("--jobs", type=int, default=2, help="the columns to compute at a time (default: 2)")
    parser.add_argument("--fresh", action="store_true", help="compute finished cells again")
    parser.add_argument(
        "--record", action="store_true", help="store the digests of rows that have none for this arithmetic version"
    )
    arguments, rows = parser.parse_args(), all_rows()
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    for pattern in arguments.rows:
        if not any(fnmatchcase(str(row), pattern) for row in rows):
            models = " ".join(dict.fromkeys(row.model for row in rows))
            parser.error(f"no row matches {pattern!r}. A row is MODEL/PRECISION, and the models are: {models}")
    arguments.rows = [row for row in rows if any(fnmatchcase(str(row), pattern) for pattern in arguments.rows)]
    arguments.rows = [row for row in arguments.rows if any(COLUMNS[name].applies_to(row) for name in arguments.columns)]
    if not arguments.rows:
        parser.error("none of these columns applies to any of these rows")
    try:
        for name in arguments.columns:
            COLUMNS[name].python()
    except FileNotFoundError as error:
        parser.error(str(error))
    return arguments


def fill_table(rows: list[Row], columns: list[str], jobs: int, fresh: bool) -> Table:
    from perf.same_bits.checkpoints import write_checkpoint  # imports torch, which --help need not wait for

    table: Table = {row: {} for row in rows}

    def fill_column(column: str) -> None:
        files = {row: saved_cell(column, row) for row in rows if COLUMNS[column].applies_to(row)}
        for row, file in files.items():
            if not fresh and file.exists() and (digest := file.read_text()):
                table[row][column] = digest
        for row, digest in compute_cells(column, [row for row in files if column not in table[row]], Path(folder)):
            print(f"{column:15}{row!s:32}{digest}", file=sys.stderr)
            table[row][column] = digest
            files[row].write_text("" if digest == FAILED else digest)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(jobs) as executor:
        for model in {row.model for row in rows}:
            write_checkpoint(model, Path(folder, model))
        slowest_first = sorted(columns, key=lambda name: COLUMNS[name].instruction_set != "neon")
        list(executor.map(fill_column, slowest_first))
    return table


def is_uniform(cells: dict[str, str]) -> bool:
    return len(set(cells.values())) == 1 and FAILED not in cells.values()


def print_table(table: Table, columns: list[str]) -> None:
    print("| Model | Precision | " + " | ".join([*columns, _STORED]) + " | Same |")
    print("|---" * (len(columns) + 4) + "|")
    for row, cells in table.items():
        shown = [cells.get(column, "-")[:_SHOWN_DIGITS] for column in (*columns, _STORED)]
        print("| " + " | ".join([row.model, row.precision, *shown, "yes" if is_uniform(cells) else "**NO**"]) + " |")
    print()
    for column in columns:
        print(f"- `{column}`: {COLUMNS[column]}")
    print(f"- `{_STORED}`: what the tests hold for version {ARITHMETIC_VERSION} of the arithmetic")
    print("- A dash: `ep_size` needs experts, and an embedding model or a reranker runs on one rank\n")


def main() -> None:
    arguments = parse_arguments()
    columns = list(dict.fromkeys(arguments.columns))
    table, stored = fill_table(arguments.rows, columns, arguments.jobs, arguments.fresh), stored_digests()
    num_cells = sum(map(len, table.values()))
    if arguments.record:
        agreed = {str(row): next(iter(cells.values())) for row, cells in table.items() if is_uniform(cells)}
        store_digests(stored := agreed | stored)
    for row, cells in table.items():
        cells[_STORED] = stored.get(str(row), "missing")
    print_table(table, columns)
    if differing := [str(row) for row, cells in table.items() if not is_uniform(cells)]:
        sys.exit(
            f"{len(differing)} of {len(table)} rows differ: {' '.join(differing)}\n"
            f"If bits were meant to move, raise ARITHMETIC_VERSION, and update {STORED_DIGESTS.name} with --record."
        )
    print(f"Each of the {len(table)} rows has one digest, over {num_cells} cells.")


if __name__ == "__main__":
    main()
