"""The time and memory that `adats` takes on files that are awkward, or past a limit.

python -m benchmarks.files

Each command runs in a new process, whose data may not pass 2 GB. A figure is a median, and includes starting Python.
"""

import gzip
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.measuring import print_table

_CAP_BYTES = 2 * 10**9
_REPEATS = 5
_ROWS = b"label,logit\n0,-1\n1,2\n"


def _written(path: Path, content: bytes) -> Path:
    path.write_bytes(content)
    return path


def long_cell(folder: Path) -> Path:
    rows = np.arange(50_000)
    notes = [f"n{row}" for row in rows]
    towns = ["Oslo"] * len(rows)
    notes[7] = towns[7] = "x" * 20_000
    table = pa.table({"label": rows % 2, "logit": np.sin(rows), "note": notes, "town": towns})
    pyarrow.csv.write_csv(table, folder / "long.csv")
    return folder / "long.csv"


def new_keys(folder: Path) -> Path:
    rows = ({"label": row % 2, "logit": row % 7 - 3, "meta": {f"k{row}": 1}} for row in range(8000))
    return _written(folder / "keys.jsonl", "\n".join(map(json.dumps, rows)).encode())


def _many_rows(folder: Path) -> Path:
    """One small row group, which the footer lists 400 times."""
    path = folder / "rows.parquet"
    zeros = pa.array(np.zeros(2**20, np.float32)).dictionary_encode()
    pyarrow.parquet.write_table(pa.table(dict.fromkeys(["label", *(f"logit_{one}" for one in range(20))], zeros)), path)
    footer = pyarrow.parquet.read_metadata(path)
    group = pyarrow.parquet.read_metadata(path)
    data = path.read_bytes()
    for _ in range(399):
        footer.append_row_groups(group)
    footer.write_metadata_file(path)
    return _written(path, data[: -8 - group.serialized_size] + path.read_bytes()[4:])


def _deep_manifest(folder: Path) -> Path:
    (folder / "cache").mkdir()
    return _written(folder / "cache" / "manifest.json", b"[" * 10**6).parent


def _wide_header(folder: Path) -> Path:
    noise = np.random.default_rng(0).bytes(30_000).hex().encode()  # It keeps the file within the limit of expansion.
    return _written(folder / "wide.csv.gz", gzip.compress(noise + b",a" * 4_000_000 + b"\n1\n", 1))


# For each file: what writes it, and part of the message that refuses it.
PAST_A_LIMIT: dict[str, tuple[Callable[[Path], Path], str]] = {
    "a footer of 419 million rows": (_many_rows, "past the limit of 16 GiB"),
    "4 GB of gzipped empty lines": (
        lambda folder: _written(folder / "empty.csv.gz", gzip.compress(_ROWS) + 1000 * gzip.compress(b"\n" * 2**22)),
        "limit of 200 times its size",
    ),
    "a gzipped header of 4 million columns": (_wide_header, "columns, past the limit"),
    "a number of 20,000 digits": (
        lambda folder: _written(folder / "number.csv", _ROWS + b"1," + b"1" * 20_000 + b" 1\n"),
        "line 4: the cell in column logit",
    ),
    "a manifest nested a million deep": (_deep_manifest, "manifest.json"),
    "a row nested a million deep": (
        lambda folder: _written(folder / "deep.jsonl", b'{"label": 0, "logit": ' + b"[" * 10**6),
        "not valid JSON Lines",
    ),
    "99 titles above the header": (
        lambda folder: _written(folder / "titles.csv", b"A title\n" * 99 + _ROWS),
        "limit of the first 59 lines",
    ),
}


def _measure(folder: Path, *arguments: object) -> tuple[float, ...]:
    start = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, "-m", "adats_jax.cli", *map(str, arguments)],
        cwd=folder,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (_CAP_BYTES, _CAP_BYTES)),
    )
    _, status, usage = os.wait4(child.pid, 0)
    return os.waitstatus_to_exitcode(status), time.perf_counter() - start, usage.ru_maxrss / 1024


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        fit = ("fit", "--method", "temperature", "-o", "model.adats")
        long = long_cell(folder)
        apply = ("apply", "model.adats")
        commands = {
            "none: only starting, and importing JAX": ("evaluate", "absent.csv"),
            "one long cell, not used": (*fit, long),
            "the same, as `--groups`": (*fit, long, "--groups", "note"),
            "the same, as a label": ("evaluate", long, "--labels", "town", "--class-names", "Oslo,Rome"),
            "the same, kept in Parquet": (*apply, long, "-o", "out.parquet", "--keep", "note"),
            "the same, kept in `.npz`": (*apply, long, "-o", "out.npz", "--keep", "note"),
            "a new key in each of 8,000 rows": (*fit, new_keys(folder)),
            **{name: ("evaluate", write(folder)) for name, (write, _) in PAST_A_LIMIT.items()},
        }
        runs = [[_measure(folder, *command) for command in commands.values()] for _ in range(_REPEATS)]
    medians = zip(commands, np.median(runs, axis=0), strict=True)
    rows = [[name, f"{status:.0f}", f"{seconds:.1f}", f"{peak:.0f}"] for name, (status, seconds, peak) in medians]
    print_table("Awkward files", ["file", "exit status", "seconds", "peak MiB"], rows)


if __name__ == "__main__":
    main()
