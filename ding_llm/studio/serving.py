"""Serves the studio from this process, to this machine alone and to whoever has its token."""

import os
import secrets
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

from ding_llm.config.loading import read_tree
from ding_llm.errors import InputError, import_extra

_ADDRESS = "127.0.0.1"
_PROTECTIONS = {
    "server.address": _ADDRESS,
    # A page of another site could otherwise reach the studio under a name of its own.
    "server.allowedHosts": [_ADDRESS, "localhost"],
    "server.enableCORS": True,
    "browser.gatherUsageStats": False,
}
_OPTIONS = _PROTECTIONS | {
    "server.headless": True,
    "server.fileWatcherType": "none",
    "server.maxUploadSize": 1,
    "client.toolbarMode": "viewer",
    "client.showErrorLinks": False,
    "global.developmentMode": False,
    "global.disableWidgetStateDuplicationWarning": True,
    "logger.level": "warning",
    "runner.postScriptGC": False,  # With torch imported, a full collection takes longer than the page.
    "theme.light.primaryColor": "#2563eb",
    "theme.dark.primaryColor": "#3b82f6",
    "theme.baseFontSize": 15,
}


def launch(paths: Sequence[str] = (), port: int = 8501) -> int:
    """Serve until Ctrl-C or SIGTERM, and return 0. `paths` are at most one config file, and folders of runs."""
    config, folders = _config_and_folders(paths)
    import_extra("streamlit", "studio", "The studio")
    with _listening(port) as listener:
        import streamlit
        import uvicorn

        from .token_gate import TokenGate

        port = listener.getsockname()[1]
        _isolate_streamlit(port)

        def page() -> None:
            from .app import show

            show(config, folders)

        token = secrets.token_hex(24)
        settings = uvicorn.Config(
            TokenGate(streamlit.App(page), token, port), log_level="warning", timeout_graceful_shutdown=3
        )
        with _until_stopped():
            print(f"The studio is at http://{_ADDRESS}:{port}/?token={token}\nCtrl-C ends it.", flush=True)
            uvicorn.Server(settings).run([listener])
    return 0


def _config_and_folders(paths: Sequence[str]) -> tuple[str | None, list[str]]:
    """Tell the config file from the folders of runs. A folder need not exist yet, as a run's first step makes it."""
    files: list[str] = []
    folders: list[str] = []
    for name in map(os.fspath, paths):
        path = Path(name).expanduser()
        is_config = path.is_file() or (path.suffix.lower() in (".yaml", ".yml") and not path.is_dir())
        if is_config:
            files.append(name)
        else:
            folders.append(name)
    if len(files) > 1:
        raise InputError(f"The studio opens one config, but {files[0]} and {files[1]} are files. Name runs by folder.")
    config = files[0] if files else None
    if config:
        read_tree(config)  # A file that cannot be read is reported here. Wrong values are mended in the form.
    return config, folders or ["runs"]


@contextmanager
def _listening(port: int) -> Iterator[socket.socket]:
    if not 0 <= port <= 65535:
        raise InputError(f"{port} is no port. Choose one up to 65535.")
    try:
        listener = socket.create_server((_ADDRESS, port))
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise InputError(f"Cannot serve on port {port}: {cause}. Choose another with --port.") from None
    with listener:
        yield listener


def _isolate_streamlit(port: int) -> None:
    """Keep Streamlit to this machine, and from the user's settings, which could open it to others or fetch a theme."""
    import streamlit

    for name in list(os.environ):
        if name.startswith("STREAMLIT_"):
            del os.environ[name]
    try:
        from streamlit import config, net_util

        _patch(config, "get_config_files", lambda file_name: [])
        # Streamlit would ask an outside service for this machine's address, to compare a foreign page's origin with it.
        _patch(net_util, "get_external_ip", lambda: None)
        _patch(net_util, "get_internal_ip", lambda: None)
        options = config.get_config_options(force_reparse=True, options_from_flags=_OPTIONS | {"server.port": port})
        # Streamlit only warns of an option that it no longer has.
        if lost := [key for key, value in _PROTECTIONS.items() if key not in options or options[key].value != value]:
            raise AttributeError(f"it does not take {', '.join(lost)}")
        if read := [option.where_defined for option in options.values() if option.where_defined.endswith(".toml")]:
            raise AttributeError(f"it reads {read[0]}")
    except (ImportError, AttributeError, TypeError) as error:
        raise InputError(
            f"The studio cannot keep Streamlit {streamlit.__version__} to this machine: {error}. "
            'Run: pip install "streamlit==1.69.*"'
        ) from error


def _patch(module: ModuleType, name: str, function: Callable[..., object]) -> None:
    getattr(module, name)  # These are not public. Setting one that is gone would succeed, and protect nothing.
    setattr(module, name, function)


@contextmanager
def _until_stopped() -> Iterator[None]:
    """End quietly on Ctrl-C or SIGTERM, which uvicorn raises again once it has shut down."""
    on_main = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, signal.default_int_handler) if on_main else None
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        if before is not None:
            signal.signal(signal.SIGTERM, before)
