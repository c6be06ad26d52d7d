"""The TRAINMON tab's routes. An import error here would stop TensorBoard, so the analysis is imported on use."""

from importlib import resources
from pathlib import Path
from typing import Any

from tensorboard.backend.http_util import Respond
from tensorboard.plugins import base_plugin
from werkzeug.wrappers import Request


class TrainmonPlugin(base_plugin.TBPlugin):
    plugin_name = "trainmon"

    def __init__(self, context: Any) -> None:
        self._logdir = Path(context.logdir).expanduser() if context.logdir else None

    def is_active(self) -> bool:
        """Called at every reload, so it looks at names only."""
        from trainmon.store.names import RANK_FOLDER

        try:
            folders = [self._logdir, *self._logdir.iterdir()] if self._logdir else []
        except OSError:
            return False
        return any(RANK_FOLDER.fullmatch(folder.name) for folder in folders)

    def frontend_metadata(self) -> Any:
        return base_plugin.FrontendMetadata(es_module_path="/static/index.js", tab_name="trainmon")

    def get_plugin_apps(self) -> dict[str, Any]:
        return {
            "/static/index.js": Request.application(self._script),
            "/incidents": Request.application(self._incidents),
        }

    def _script(self, request: Request) -> Any:
        script = resources.files("trainmon_tb").joinpath("static/index.js").read_bytes()
        return Respond(request, script, "text/javascript")

    def _incidents(self, request: Request) -> Any:
        """What `trainmon anomaly-analyse --json` prints. `run` is a run's id or name."""
        from trainmon.detect.analysis import analyse
        from trainmon.errors import InputError

        try:
            if self._logdir is None:
                raise InputError("trainmon needs TensorBoard to be started with --logdir")
            content, status = analyse(self._logdir, request.args.get("run")).to_dict(), 200
        except (InputError, OSError) as error:
            content, status = {"error": str(error)}, 400
        return Respond(request, content, "application/json", code=status)
