"""The Python process behind one context. The guest passes this file to the image's Python, 3.7 or later.

Cells arrive on a socket, and reports go back on it as `berth.guest.v1.KernelReport` messages. Whatever a cell or its
subprocesses print goes to this process's own stdout and stderr, which the guest reads.
"""

from __future__ import annotations

import sys

# A file of the user's, such as `json.py`, must not take the place of a module that the kernel needs.
sys.path = [folder for folder in sys.path if folder]

import ast
import base64
import importlib
import io
import json
import linecache
import os
import signal
import site
import struct
import subprocess
import threading
import traceback
import types
from contextlib import suppress
from typing import Any

SOCKET_FD = 9
# These two repeat the limits in `berth_proto::limits`.
RESULT_BYTES = 8 << 20
ERROR_BYTES = 4 << 20
TRACEBACK_BYTES = 64 << 10
MOST_TABLE_VALUES = 100_000
PLOT_BACKEND = "berth_plots"

# The field numbers of `KernelReport`.
READY, RESULT, ERROR, DONE, DROPPED, WAITING = 1, 2, 3, 4, 5, 6
# The field numbers of `CellResult`, besides those in FORMATS.
IS_MAIN, EXTRA = 1, 13
TABLE = "application/vnd.berth.table+json"
# Each format has its field in `CellResult`, and the method with which an object offers it.
FORMATS = {
    "text/plain": (2, ""),
    "text/html": (3, "_repr_html_"),
    "text/markdown": (4, "_repr_markdown_"),
    "image/svg+xml": (5, "_repr_svg_"),
    "text/latex": (6, "_repr_latex_"),
    "application/javascript": (7, "_repr_javascript_"),
    "application/json": (8, "_repr_json_"),
    "image/png": (9, "_repr_png_"),
    "image/jpeg": (10, "_repr_jpeg_"),
    "application/pdf": (11, "_repr_pdf_"),
    TABLE: (12, ""),
}
BINARY = ("image/png", "image/jpeg", "application/pdf")


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number: int, value: int | bytes | str) -> bytes:
    """Encodes one field of a protobuf message. An image need not have the protobuf library."""
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    data = value.encode(errors="backslashreplace") if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(data)) + data


def shortened(text: str, most_bytes: int) -> str:
    data = text.encode(errors="backslashreplace")
    if len(data) <= most_bytes:
        return text
    half = most_bytes // 2 - 20
    return (data[:half] + b"\n[... shortened ...]\n" + data[-half:]).decode(errors="ignore")


class Guest:
    """The socket to the guest, and the interrupts that come from it."""

    def __init__(self) -> None:
        # The copy is closed in subprocesses.
        self._socket = os.dup(SOCKET_FD)
        os.close(SOCKET_FD)
        self._reader = os.fdopen(self._socket, "rb")
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self._is_sending = False
        self._has_interrupt_waiting = False
        self.is_in_cell = False

    def interrupt(self, *_: object) -> None:
        if self._is_sending:
            self._has_interrupt_waiting = True
        elif self.is_in_cell:
            raise KeyboardInterrupt

    def is_forked_child(self) -> bool:
        return os.getpid() != self._pid

    def receive(self) -> list[str]:
        """Returns the next cell's code, followed by its variables as NAME=VALUE."""
        header = self._reader.read(4)
        if len(header) < 4:
            os._exit(0)
        return self._reader.read(struct.unpack("<I", header)[0]).decode().split("\0")

    def send(self, kind: int, value: int | bytes) -> None:
        if self.is_forked_child():
            return
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        report = field(kind, value)
        rest = memoryview(struct.pack("<I", len(report)) + report)
        # An interrupt waits until the report is whole, since half of one would end the context.
        with self._lock:
            self._is_sending = threading.current_thread() is threading.main_thread()
            while rest:
                rest = rest[os.write(self._socket, rest) :]
            if kind == WAITING:
                self._reader.read(1)
            self._is_sending = False
        if self._has_interrupt_waiting:
            self._has_interrupt_waiting = False
            self.interrupt()


guest = Guest()


def publish(formats: dict[str, Any], *, is_main: bool = False) -> None:
    """Reports one result, which is given by media type."""
    result = field(IS_MAIN, int(is_main))
    extra = {}
    for media_type, value in formats.items():
        if media_type not in FORMATS:
            extra[media_type] = base64.b64encode(value).decode() if isinstance(value, bytes) else value
            continue
        if media_type in BINARY:
            value = base64.b64decode(value) if isinstance(value, str) else value
        elif isinstance(value, bytes):
            value = value.decode(errors="replace")
        elif not isinstance(value, str):
            value = json.dumps(value, default=str)
        result += field(FORMATS[media_type][0], value)
    if extra:
        result += field(EXTRA, json.dumps(extra, default=str))
    if len(result) > RESULT_BYTES:
        guest.send(DROPPED, 1)
        return
    guest.send(RESULT, result)
    # Output travels apart from results, so what the cell prints next could otherwise overtake this one.
    if not is_main and guest.is_in_cell and threading.current_thread() is threading.main_thread():
        guest.send(WAITING, 1)


def is_instance(value: object, module: str, name: str) -> bool:
    """Tests for a library's class, without importing that library."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def further_formats(value: Any) -> dict[str, Any]:
    """Returns the formats of figures, tables and plain data, which those objects do not offer themselves."""
    if is_instance(value, "matplotlib.figure", "Figure"):
        png = io.BytesIO()
        value.savefig(png, format="png", bbox_inches="tight")
        if "matplotlib.pyplot" in sys.modules:
            sys.modules["matplotlib.pyplot"].close(value)
        return {"image/png": png.getvalue()}
    # A value that JSON cannot hold still has its text.
    with suppress(TypeError, ValueError, OverflowError, RecursionError):
        if is_instance(value, "pandas", "DataFrame") and value.size <= MOST_TABLE_VALUES:
            columns = (
                f"{json.dumps(str(name))}:{column.to_json(orient='values', date_format='iso', double_precision=15)}"
                for name, column in value.items()
            )
            return {TABLE: "{" + ",".join(columns) + "}"}
        if isinstance(value, (dict, list)) and len(value) <= MOST_TABLE_VALUES:
            return {"application/json": json.dumps(value, allow_nan=False)}
    return {}


class PlainShell:
    """Runs cells where there is no IPython."""

    def __init__(self) -> None:
        # Pickle and multiprocessing look for a cell's functions in the module `__main__`.
        self._own_module = sys.modules["__main__"]
        sys.modules["__main__"] = types.ModuleType("__main__")
        self._variables = vars(sys.modules["__main__"])
        self._variables["display"] = self.display

    def display(self, *values: object) -> None:
        for value in values:
            publish(self._formats(value))

    def _formats(self, value: Any) -> dict[str, Any]:
        formats = {"text/plain": repr(value)}
        for media_type, (_, method) in FORMATS.items():
            shown = getattr(value, method)() if method and hasattr(type(value), method) else None
            if shown is not None:
                formats[media_type] = shown[0] if isinstance(shown, tuple) else shown
        return {**formats, **further_formats(value)}

    def run(self, code: str, count: int) -> BaseException | None:
        name = f"<cell {count}>"
        linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
        tree = ast.parse(code, name)
        last = tree.body[-1] if tree.body else None
        if isinstance(last, ast.Expr):
            tree.body.pop()
        exec(compile(tree, name, "exec", dont_inherit=True), self._variables)  # noqa: S102
        if isinstance(last, ast.Expr):
            value = eval(
                compile(ast.Expression(last.value), name, "eval", dont_inherit=True), self._variables
            )
            if value is not None:
                self._variables["_"] = value
                publish(self._formats(value), is_main=True)
        return None


class IPythonShell:
    """Runs cells in IPython, which adds magics, `!` commands and `await`."""

    def __init__(self) -> None:
        ipython: Any = importlib.import_module("IPython.core.interactiveshell")
        config = importlib.import_module("traitlets.config").Config()
        config.HistoryManager.enabled = False
        # Old results would otherwise stay in memory for good.
        config.InteractiveShell.cache_size = 0
        self._own_module = sys.modules["__main__"]
        shell = self._shell = ipython.InteractiveShell.instance(config=config)
        shell.colors = "nocolor"
        own_format = shell.display_formatter.format

        def format_value(value: object, *args: Any, **options: Any) -> tuple[dict[str, Any], Any]:
            formats, metadata = own_format(value, *args, **options)
            return {**formats, **further_formats(value)}, metadata

        def ignore(*_: object, **__: object) -> None:
            pass

        shell.display_formatter.format = format_value
        shell.displayhook.write_output_prompt = ignore
        shell.displayhook.write_format_data = lambda formats, *_: publish(formats, is_main=True)
        shell.display_pub.publish = lambda data, *_, **__: publish(data)
        shell.display_pub.clear_output = ignore
        # An error is reported as such, and not printed as well.
        shell.showtraceback = shell.showsyntaxerror = shell.showindentationerror = ignore
        shell.enable_gui = ignore
        shell.system = self._system

    def _system(self, command: str) -> None:
        script = self._shell.var_expand(command, depth=1)
        sys.stdout.flush()
        self._shell.user_ns["_exit_code"] = subprocess.call([os.environ.get("SHELL", "sh"), "-c", script])
        importlib.invalidate_caches()

    def display(self, *values: object) -> None:
        importlib.import_module("IPython.display").display(*values)

    def run(self, code: str, _: int) -> BaseException | None:
        result = self._shell.run_cell(code, store_history=True)
        error: BaseException | None = result.error_before_exec
        return result.error_in_exec if error is None else error


def make_shell() -> PlainShell | IPythonShell:
    try:
        return IPythonShell()
    except ImportError:
        return PlainShell()


class Plots:
    """Makes `plt.show()` and the end of a cell report the open figures, unless the code chooses another backend."""

    def __init__(self, shell: PlainShell | IPythonShell) -> None:
        self._shell = shell

    def find_spec(self, name: str, *_: object) -> None:
        """Python calls this for every import. A variable such as MPLBACKEND would reach subprocesses too."""
        if name != "matplotlib.pyplot":
            return
        settings = sys.modules["matplotlib"].rcParams
        if not isinstance(dict.get(settings, "backend"), str):
            backend = sys.modules[PLOT_BACKEND] = types.ModuleType(PLOT_BACKEND)
            agg = vars(importlib.import_module("matplotlib.backends.backend_agg"))
            vars(backend).update({key: agg[key] for key in agg if not key.startswith("__")}, show=self.show)
            settings["backend"] = f"module://{PLOT_BACKEND}"

    def show(self, *_: object, **__: object) -> None:
        pyplot = sys.modules.get("matplotlib.pyplot")
        if pyplot and pyplot.get_fignums() and pyplot.get_backend() == f"module://{PLOT_BACKEND}":
            try:
                self._shell.display(*map(pyplot.figure, pyplot.get_fignums()))
            finally:
                pyplot.close("all")


def report_error(error: BaseException) -> None:
    frames = error.__traceback__
    # The frames above the cell's own code are the kernel's and IPython's.
    while frames and frames.tb_frame.f_globals is not vars(sys.modules["__main__"]):
        frames = frames.tb_next
    value = "<the error has no text>"
    with suppress(Exception):
        value = str(error)
    lines = "".join(traceback.format_exception(type(error), error, frames))
    texts = (type(error).__name__[:1000], shortened(value, ERROR_BYTES), shortened(lines, TRACEBACK_BYTES))
    guest.send(ERROR, b"".join(field(number, text) for number, text in enumerate(texts, 1)))


def run_cell(shell: PlainShell | IPythonShell, plots: Plots, code: str, count: int) -> BaseException | None:
    error = None
    try:
        try:
            guest.is_in_cell = True
            error = shell.run(code, count)
        finally:
            # The figures of a cell that has failed must not end up in the next one's results.
            plots.show()
            guest.is_in_cell = False
    except BaseException as raised:  # noqa: BLE001
        guest.is_in_cell = False
        return raised if error is None else error
    return error


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(
                encoding="utf-8", errors="backslashreplace", line_buffering=True, write_through=False
            )
    # Python leaves the user's own packages out of its path if there were none yet when it started.
    own_packages = site.getusersitepackages()
    if site.ENABLE_USER_SITE and own_packages not in sys.path:
        shared = [index for index, folder in enumerate(sys.path) if folder.endswith("-packages")]
        sys.path.insert(min(shared, default=len(sys.path)), own_packages)
    shell = make_shell()
    plots = Plots(shell)
    sys.meta_path.insert(0, plots)
    sys.path.insert(0, "")
    signal.signal(signal.SIGINT, guest.interrupt)
    guest.send(READY, 1)
    count = 0
    while True:
        code, *pairs = guest.receive()
        variables = dict(pair.split("=", 1) for pair in pairs)
        earlier = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        # A command may have installed something since the last cell.
        if "import" in code:
            importlib.invalidate_caches()
        count += 1
        error = run_cell(shell, plots, code, count)
        if guest.is_forked_child():
            os._exit(int(error is not None))
        signal.signal(signal.SIGINT, guest.interrupt)
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(earlier)
        if error is not None:
            report_error(error)
        guest.send(DONE, count)


main()
