"""One training run: its settings, data, model, loop and scores."""

import os
import platform
import sys

# Read once, at torch's first use of each, so they are set before anything of ours can use it.
# Every packed length is a new matrix shape, and oneDNN keeps a kernel of about 1 MB for each of the last
# 1,024. They would grow a trial's peak memory step by step, and carry over to the next trial.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "48")
os.environ.setdefault("LRU_CACHE_CAPACITY", "48")
# By default an idle OpenMP thread spins a hundred times as long. On a busy machine that keeps the core from
# the very thread that it waits for. Not spinning at all slows a quiet machine by half.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
# Huge pages make the page faults of large CPU tensors cheap.
if sys.platform == "linux":
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

# Packed passes differ in length, which fragments CUDA's fixed segments. WSL's driver cannot grow a segment.
if "PYTORCH_ALLOC_CONF" not in os.environ and "microsoft" not in platform.release().lower():
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")

# For a process that trains. glibc's per-thread cache pins small blocks between freed tensors.
HEAP_SETTINGS = {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0")}
