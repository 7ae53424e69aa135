"""The long mode: PYTHONPATH=src:tests python -m fuzz vulkan simulated --count 5000 --jobs 16"""

import argparse
import faulthandler
import itertools
import os
import subprocess
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor


def work(target, seeds, deadline, patience):
    """Says what it starts before it does, so that a crash or a hang can be blamed on a seed."""
    from fuzz import mutations, trials

    for seed in itertools.takewhile(lambda _: time.time() < deadline, seeds):
        print(f"start {seed}", flush=True)
        faulthandler.dump_traceback_later(patience, exit=True)
        try:
            mutations.trial(seed) if target == "mutated" else trials.trial(seed, target)
            print("passed", flush=True)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            text = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            where = f"{os.path.basename(place.filename)}:{place.lineno}"
            # A scatter over many pieces may not fit the cramped device, which then says so.
            cramped = trials.settings(seed, target).get("profile") == "cramped"
            word = "refused" if cramped and "that the device binds" in text else "failed"
            print(f"{word} {target} {seed} at {where}: {text}", flush=True)


def supervise(target, seeds, *times):
    counts = Counter()
    while seeds:
        bounds = map(str, (seeds.start, seeds.stop, seeds.step, *times))
        command = [sys.executable, "-m", "fuzz", "--worker", target, *bounds]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
            current = None
            for line in worker.stdout:
                word, *rest = line.split() or [""]
                counts[target, word] += 1
                current = int(rest[0]) if word == "start" else current
                if word in ("failed", "refused"):
                    print(line, end="", flush=True)
        if not worker.returncode:
            break
        counts[target, "failed"] += 1
        print(f"crashed or hung {target} {current}: status {worker.returncode}", flush=True)
        seeds = range(0) if current is None else seeds[seeds.index(current) + 1 :]
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+", help="a name in CONFIGS, simulated, host or mutated")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=5000, help="seeds for each target")
    parser.add_argument("--jobs", type=int, default=1, help="processes for each target")
    parser.add_argument("--seconds", type=float, default=1e9, help="start no seed after this")
    parser.add_argument("--patience", type=float, default=300, help="seconds for one seed")
    given = parser.parse_args()
    os.environ |= {"TEXELRT_CACHE_DIR": "", "OPENBLAS_NUM_THREADS": "1"}
    seeds = range(given.start, given.start + given.count)
    times = time.time() + given.seconds, given.patience
    shares = [(t, seeds[i :: given.jobs], *times) for t in given.targets for i in range(given.jobs)]
    with ThreadPoolExecutor(len(shares)) as pool:
        counts = sum(pool.map(lambda share: supervise(*share), shares), Counter())
    for target in given.targets:
        outcomes = (f"{counts[target, word]} {word}" for word in ("passed", "refused", "failed"))
        print(f"{target}: {', '.join(outcomes)}")
    return any(word == "failed" for _, word in counts)


if sys.argv[1:2] == ["--worker"]:
    work(sys.argv[2], range(*map(int, sys.argv[3:6])), *map(float, sys.argv[6:]))
else:
    sys.exit(main())
