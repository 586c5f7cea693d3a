"""Imports vLLM once, and then runs each program that forked_vllm.py asks for in a fork of itself."""

import gc
import os
import runpy
import sys
import tempfile
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

gc.disable()
import vllm.model_executor.models.llama  # noqa: E402
import vllm.v1.engine.llm_engine  # noqa: E402
import vllm.v1.worker.cpu_worker  # noqa: E402

gc.freeze()
gc.enable()
gc.unfreeze = lambda: None  # Or each shutdown would go through all that was imported.
# It would import itself once more, to inspect an architecture that is not in its cache.
vllm.model_executor.models.registry._run_in_subprocess = lambda inspect: inspect()


def leave_experts_unadapted():
    """0.36 does so by itself. For a model with any adapter, 0.32 picks expert kernels that no CPU has."""
    from vllm.model_executor.layers.fused_moe import layer

    make_config = layer.FusedMoEConfig
    layer.FusedMoEConfig = lambda **fields: make_config(**fields | {"is_lora_enabled": False})


def keep_parameters():
    """As on a GPU. A CPU kernel would take a linear layer's weight away once it has packed it."""
    utils = vllm.model_executor.layers.utils
    pack = utils.dispatch_cpu_unquantized_gemm
    utils.dispatch_cpu_unquantized_gemm = lambda layer, remove_weight: pack(layer, False)


def run(program, environment, folder, process_group, connection_fd, output_fd):
    os.setpgid(0, process_group)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    os.dup2(output_fd, 1)
    os.dup2(output_fd, 2)
    if "TEST_UNADAPTED_EXPERTS" in environment:
        leave_experts_unadapted()
    if "TEST_KEPT_PARAMETERS" in environment:
        keep_parameters()
    sys.argv = [program, str(connection_fd)]
    runpy.run_path(program, run_name="__main__")


def serve(parent):
    while True:
        command, argument = parent.recv()
        if command == "poll":
            pid, status = os.waitpid(argument, os.WNOHANG)
            parent.send(os.waitstatus_to_exitcode(status) if pid else None)
            continue
        fds = recv_handle(parent), recv_handle(parent)
        if not (pid := os.fork()):
            parent.close()
            try:
                run(*argument, *fds)
            finally:
                os._exit(1)
        for fd in fds:
            os.close(fd)
        parent.send(pid)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
