import json
import pathlib
import socket
import subprocess
import sys

import numpy as np

from examples import two_processes


def test_two_processes_match_one():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "examples.two_processes", "--port", str(port), "--process"]
    root = pathlib.Path(__file__).parents[1]
    processes = [
        subprocess.Popen([*command, rank], cwd=root, stdout=subprocess.PIPE, text=True) for rank in "01"
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    alone = two_processes.train()
    assert alone[-1] < alone[0] / 10
    for output in outputs:
        np.testing.assert_allclose(json.loads(output.splitlines()[-1]), alone, rtol=1e-3)
