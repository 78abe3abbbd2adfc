"""The command line: `python -m benchmarks [NAME...]`."""

import os
import platform
import sys

from benchmarks import bucket, encryption, large_files, parts, scaling, startup, whole_zips

# The docstring of each function is printed as the heading of its results.
BENCHMARKS = {
    "weights": whole_zips.benchmark_weights,
    "large": whole_zips.benchmark_large_weights,
    "files": whole_zips.benchmark_small_files,
    "runs": scaling.benchmark_many_runs,
    "updates": parts.benchmark_updates,
    "shards": parts.benchmark_shards,
    "large-shards": parts.benchmark_large_shards,
    "runs-in-parts": parts.benchmark_many_runs,
    "fine-tune": large_files.benchmark_fine_tune,
    "shifted": large_files.benchmark_shifted_tensors,
    "log": large_files.benchmark_log_appends,
    "full-fine-tune": large_files.benchmark_full_fine_tune,
    "one-file": large_files.benchmark_one_file,
    "one-large-file": large_files.benchmark_one_large_file,
    "folder": large_files.benchmark_local_destination,
    "lost-piece": large_files.benchmark_recovery,
    "bucket": bucket.benchmark_shaped_link,
    "bucket-unshaped": bucket.benchmark_unshaped_link,
    "encrypted": encryption.benchmark_encryption,
    "huge": scaling.benchmark_huge_run,
    "min-free": scaling.benchmark_min_free,
    "start": startup.benchmark_startup,
}


def main(names: list[str]) -> None:
    """Run the benchmarks in `names`, or all of them if it is empty."""
    unknown_names = [name for name in names if name not in BENCHMARKS]
    if unknown_names:
        sys.exit(f"No such benchmark: {', '.join(unknown_names)}. There are: {', '.join(BENCHMARKS)}.")
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    for name in names or BENCHMARKS:
        run_benchmark = BENCHMARKS[name]
        print(f"\n{name}: {run_benchmark.__doc__}", flush=True)
        run_benchmark()


if __name__ == "__main__":
    main(sys.argv[1:])
