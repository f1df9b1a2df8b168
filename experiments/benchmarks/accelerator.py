"""The tests' core, the accuracy cases and the main benchmarks on JAX's default device, in ten minutes.

It prints a report, and writes the same to results/accelerator.txt.
"""

import os
import pathlib
import signal
import subprocess
import sys
import time

SECONDS = 600
REPORT = pathlib.Path("results/accelerator.txt")
DEVICE = "import jax; d = jax.devices()[0]; print(d.platform, d.device_kind, 'with jax', jax.__version__)"
CORE = [
    "tests/on_device.py",
    "tests/core/test_bare_calls.py",
    "tests/fisher/test_kronecker.py",
    "tests/risk/test_linear.py",
    "tests/train/test_streams.py",
    "-k",
    "not split_as_the_parameters",  # That needs four devices.
]
ACCURACY = ["tests/information/test_accuracy.py", "tests/losses", "tests/likelihoods", "-k", "exact or keeps"]
BENCHMARKS = [
    ["losses"],
    ["linear_losses", "cross_entropy", "each_token"],
    ["curvature", "growth_with_the_batch", "transformer"],
    ["training", "speeds", "5"],
    ["optimizers", "classifier"],
]


def run(arguments: list[str], seconds: float, **settings: str) -> tuple[bool, str]:
    """Whether Python with these arguments ended well and in time, and what it printed."""
    # Several processes may share a card, and the tests must not lean on the CPU's extra devices.
    settings |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_NUM_CPU_DEVICES": "1"}
    process = subprocess.Popen(
        [sys.executable, "-u", *arguments],
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        output = process.communicate(timeout=max(seconds, 0))[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return False, process.communicate()[0] + "\nOut of time."
    except KeyboardInterrupt:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    return process.returncode == 0, output


def main(seconds: float = SECONDS) -> None:
    end = time.monotonic() + seconds
    found, device = run(["-c", DEVICE], seconds)
    if not found:
        sys.exit(device)
    platform = device.splitlines()[-1].split()[0]
    workers = 0 if platform == "tpu" else min(os.cpu_count() or 1, 8)  # A TPU serves one process.
    pytest = ["-m", "pytest", "-q", "--tb=short", "-n", str(workers), "--dist", "worksteal"]
    # The tests' own reference products must not be rounded, and a card compiles as it does for users.
    testing = {"JAX_DEFAULT_MATMUL_PRECISION": "highest"} | ({} if platform == "cpu" else {"XLA_FLAGS": ""})
    stages = [("the core", pytest + CORE, testing), ("accuracy", pytest + ACCURACY, testing)]
    stages += [(name, ["-m", f"experiments.benchmarks.{name}", *parts], {}) for name, *parts in BENCHMARKS]

    REPORT.parent.mkdir(exist_ok=True)
    failed = []
    with REPORT.open("w", encoding="utf-8") as report:

        def say(text: str) -> None:
            for stream in sys.stdout, report:
                print(text.rstrip(), file=stream, flush=True)

        say(device)
        for name, arguments, settings in stages:
            began = time.monotonic()
            say(f"\n== {name}")
            passed, output = run(arguments, min(end - began, seconds / 2), **settings)
            say(f"{output.rstrip()}\n{time.monotonic() - began:.0f} s")
            failed += [] if passed else [name]
        say(f"\nFailed: {', '.join(failed)}." if failed else "\nAll passed.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
