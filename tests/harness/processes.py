"""Two processes on loopback for `jax.distributed`, each with two CPU devices."""

import os
import socket
import subprocess
import sys


def outputs_of_two(command, timeout, cwd=None, **environment):
    """Runs `command(address, index)` twice, and returns what each printed. Both must succeed."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment |= {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_COORDINATOR_BIND_ADDRESS": address,
    }
    options = dict(cwd=cwd, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    processes = [subprocess.Popen(command(address, i), text=True, **options) for i in range(2)]
    try:
        outputs = [process.communicate(timeout=timeout)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], outputs
    return outputs


def outputs_of_script(path, **environment):
    """Runs a test file twice as a script, with the address and the index as its arguments."""
    command = lambda address, index: [sys.executable, path, address, str(index)]
    return outputs_of_two(command, 300, PYTHONPATH=os.pathsep.join(sys.path), **environment)
