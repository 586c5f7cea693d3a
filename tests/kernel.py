"""A real Jupyter kernel to run cells in, and to interrupt."""

import os
import re
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager

ASK = "<interrupt me>"


@dataclass
class Output:
    text: str = ""
    error: str | None = None
    shown: list = field(default_factory=list)
    """The mime bundles that the cell is left with."""
    updates: int = 0

    @property
    def html(self):
        return "".join(each.get("text/html", "") for each in self.shown)


class Edited(str):
    """The code of a cell that has an id, as JupyterLab and VS Code give it."""

    def __new__(cls, name, code):
        cell = super().__new__(cls, code)
        cell.name = name
        return cell


class Kernel:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, *cells, error=None):
        """Returns the last cell's output. A cell that prints ASK is interrupted, as by Jupyter's button."""
        for cell in cells:
            output = self._execute(cell)
            assert output.error == error, output.text
        return output

    def value(self, expression):
        return eval(self.run(f"print(repr({expression}))").text)

    def _execute(self, cell):
        output, places = Output(), {}

        def take(message):
            kind, content = message["msg_type"], message["content"]
            key = content.get("transient", {}).get("display_id")
            if kind == "stream":
                output.text += content["text"]
                if ASK in content["text"]:
                    self.manager.interrupt_kernel()
            elif kind == "error":
                output.error = content["ename"]
                output.text += re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))
            elif kind == "update_display_data":
                output.shown[places[key]] = content["data"]
                output.updates += 1
            elif kind in ("display_data", "execute_result"):
                places[key] = len(output.shown)
                output.shown.append(content["data"])

        self.client.session.metadata = {"cellId": cell.name} if isinstance(cell, Edited) else {}
        self.client.execute_interactive(
            str(cell), output_hook=take, stop_on_error=False, allow_stdin=False, timeout=300
        )
        return output


@contextmanager
def started(folder):
    # With no folders of specs, the kernel is this interpreter.
    manager = KernelManager(
        transport="ipc", ip=str(folder / "k"), kernel_spec_manager=KernelSpecManager(kernel_dirs=[])
    )
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    own = {"PYTHONPATH": paths, "IPYTHONDIR": str(folder), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    manager.start_kernel(cwd=folder, env=os.environ | own)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        yield Kernel(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
