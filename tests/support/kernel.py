"""A real kernel in a scratch folder, seen as a front end sees it."""

import ast
import contextlib
import json
import os
import queue
import subprocess
import sys
import time
from dataclasses import dataclass, field

import psutil
import pytest
from jupyter_client import KernelManager

WIDGET = "application/vnd.jupyter.widget-view+json"


@dataclass
class Result:
    status: str = "running"  # then ok, error or died
    error: str = ""  # "Name: message"
    traceback: str = ""
    value: str | None = None
    stdout: str = ""
    stderr: str = ""
    displays: list = field(default_factory=list)  # mime bundles, updates included
    messages: list = field(default_factory=list)

    @property
    def shown(self):
        """The plain text of all that nbmem displayed."""
        return "\n".join(bundle.get("text/plain", "") for bundle in self.displays if WIDGET not in bundle)

    def take(self, message):
        self.messages.append(message)
        kind, content = message["msg_type"], message["content"]
        if kind == "stream":
            setattr(self, content["name"], getattr(self, content["name"]) + content["text"])
        elif kind == "execute_result":
            self.value = content["data"]["text/plain"]
        elif kind in ("display_data", "update_display_data"):
            self.displays.append(content["data"])
        elif kind == "error":
            self.traceback += "\n".join(content["traceback"])


def wait_for(condition, patience=60):
    """Poll until `condition()` is true. The limit only ends a test that would otherwise hang."""
    deadline = time.monotonic() + patience
    while not (answer := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return answer


def private_shm(size):
    """A command prefix that gives a process its own /dev/shm, or a skip where that is not allowed."""
    prefix = ["unshare", "-m", "sh", "-c", f'mount -t tmpfs -o size={size} none /dev/shm && exec "$@"', "-"]
    if sys.platform != "linux" or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("a private /dev/shm needs Linux and the right to mount")
    return prefix


class Kernel:
    def __init__(self, folder, *, shm=None, env=None):
        self.folder = folder
        self.env = {
            **os.environ,
            "IPYTHONDIR": str(folder / ".ipython"),
            "NBMEM_HOME": str(folder / ".nbmem"),
            "JPY_SESSION_NAME": str(folder / "test.ipynb"),
            **(env or {}),
        }
        # With this set, ipykernel would leave native output alone, unlike a user's kernel.
        self.env.pop("PYTEST_CURRENT_TEST", None)
        self._prefix = private_shm(shm) if shm else []
        self._start()

    def _start(self, tries=3):
        self.manager = KernelManager()
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager.kernel_spec.argv = [*self._prefix, *command]
        with open(self.folder / ".kernel.log", "ab") as log:
            self.manager.start_kernel(cwd=str(self.folder), env=self.env, stdout=log, stderr=log)
        self.client = self.manager.client()
        self.client.start_channels()
        try:
            self.client.wait_for_ready(60)
        except RuntimeError:
            # Ports are chosen before they are bound, so a kernel that starts beside this one may take one.
            self.client.stop_channels()
            self.manager.shutdown_kernel(now=True)
            if tries == 1:
                raise
            self._start(tries - 1)
        else:
            self.process = psutil.Process(self.manager.provisioner.pid)

    def attempt(self, source, *, interrupt_on=None, patience=150):
        """Run a cell that may fail or kill the kernel. It is interrupted once it prints `interrupt_on`."""
        result, deadline = Result(), time.monotonic() + patience
        request = self.client.execute(source, stop_on_error=False)
        while True:
            assert time.monotonic() < deadline, f"the cell hung:\n{source}\n{result.stderr}"
            if interrupt_on and interrupt_on in result.stdout + result.shown:
                interrupt_on = None
                # The kernel's flush waits on a `threading.Event`, which turns an interrupt that lands as
                # the wait ends into a RuntimeError.
                time.sleep(0.1)
                self.manager.interrupt_kernel()
            try:
                message = self.client.get_iopub_msg(timeout=0.2)
            except queue.Empty:
                if self.manager.is_alive():
                    continue
                result.status = "died"
                return result
            if message["parent_header"].get("msg_id") == request:
                result.take(message)
                if message["content"].get("execution_state") == "idle":
                    return self._finished(request, result)

    def _finished(self, request, result):
        reply = self.client.get_shell_msg(timeout=60)
        while reply["parent_header"]["msg_id"] != request:
            reply = self.client.get_shell_msg(timeout=60)
        result.status = reply["content"]["status"]
        if result.status == "error":
            result.error = "{ename}: {evalue}".format(**reply["content"])
        # IPython only prints a hook's failure, so a test would otherwise miss it.
        assert "Error in callback" not in result.stdout + result.stderr, result.traceback
        return result

    def run(self, source, **options):
        """Run a cell that must succeed."""
        result = self.attempt(source, **options)
        assert result.status == "ok", f"{source}\n{result.error}\n{result.traceback}\n{result.stderr}"
        return result

    def value(self, expression):
        """The JSON value of an expression, read without running a cell."""
        wanted = {"it": f"__import__('json').dumps({expression})"}
        reply = self.client.execute("", silent=True, user_expressions=wanted, reply=True, timeout=120)
        answer = reply["content"]["user_expressions"]["it"]
        assert answer["status"] == "ok", answer
        return json.loads(ast.literal_eval(answer["data"]["text/plain"]))

    def reports(self):
        return self.value("[report.to_dict() for report in __import__('nbmem').history()]")

    def report(self):
        return self.value("__import__('nbmem').last().to_dict()")

    def findings(self, rule=None):
        """The latest report's findings."""
        return [finding for finding in self.report()["findings"] if rule in (None, finding["rule"])]

    def forget(self):
        """Unload nbmem and drop all variables, which is much quicker than importing torch again."""
        self.run("get_ipython().config.pop('NbMem', None);")
        # %reset collects twice by itself, which would be most of the time of many tests.
        reset = "with __import__('unittest.mock').mock.patch('gc.collect'):\n    %reset -f"
        self.attempt(f"%unload_ext nbmem\n{reset}\n__import__('gc').collect();")
        self.run("__spec__ = None")  # %reset takes it too, and spawn workers cannot start without it

    def restart(self):
        self.close(orderly=True)
        self._start()

    def close(self, *, orderly=False):
        """An orderly exit takes a second once torch is imported."""
        children = []
        with contextlib.suppress(psutil.Error):
            children = self.process.children(recursive=True)
        self.client.stop_channels()
        # Only an orderly exit removes the semaphores and shared memory of workers.
        self.manager.shutdown_kernel(now=not (orderly or children))
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()
