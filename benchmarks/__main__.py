"""Run every benchmark, or the named ones: python -m benchmarks [NAME ...]"""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

names = sys.argv[1:] or sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
print(f"torch {version('torch')}, Python {sys.version.split()[0]}, {os.cpu_count()} cores", flush=True)
# A process each, so that one benchmark's threads and allocator state don't reach the next.
sys.exit(max(subprocess.call([sys.executable, "-W", "ignore", "-m", f"benchmarks.bench_{name}"]) for name in names))
