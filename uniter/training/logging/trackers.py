"""The experiment trackers that `report_to` names, behind one interface."""

import importlib
import json
import os
import re
import time
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from uniter_data import InputError

_PROJECT = "uniter"


class Tracker:
    """One tracked run. It is given only the steps after `step`, in order, each once."""

    module: ClassVar[str]
    id: str | None = None  # by which a later launch finds it again
    step: int = 0

    def __init__(
        self, run: Path, config: Mapping[str, Any], id: str | None, sent: int, resumed_at: int
    ) -> None:
        """`id` and `sent` are from earlier launches. A killed one may have sent more than that."""

    def log(self, step: int, values: Mapping[str, float]) -> None:
        raise NotImplementedError

    def flush(self) -> None:
        """Return once all that was logged would survive a kill."""

    def close(self, is_finished: bool) -> None:
        pass


class TensorBoard(Tracker):
    module = "torch.utils.tensorboard"

    def __init__(
        self, run: Path, config: Mapping[str, Any], id: str | None, sent: int, resumed_at: int
    ) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.step = min(sent, resumed_at)  # it alone can forget steps
        self._board = SummaryWriter(run / "tensorboard", purge_step=self.step + 1, flush_secs=10)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._board.add_scalar(name, value, step)

    def flush(self) -> None:
        self._board.flush()

    def close(self, is_finished: bool) -> None:
        self._board.close()


class Wandb(Tracker):
    module = "wandb"

    def __init__(
        self, run: Path, config: Mapping[str, Any], id: str | None, sent: int, resumed_at: int
    ) -> None:
        import wandb

        self.id = id or uuid.uuid4().hex[:12]
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", run.resolve().name),
            id=self.id,
            resume="allow",
            dir=os.environ.get("WANDB_DIR", run),
            reinit="create_new",
            settings=wandb.Settings(console="off"),
        )
        self._run.config.update(dict(config), allow_val_change=True)
        # Offline, there is no server to say how far the run has come.
        self.step = sent if self._run.offline else self._run.step - 1

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log(dict(values), step=step, commit=True)

    def close(self, is_finished: bool) -> None:
        self._run.finish(exit_code=0 if is_finished else 1)


class Mlflow(Tracker):
    module = "mlflow"

    def __init__(
        self, run: Path, config: Mapping[str, Any], id: str | None, sent: int, resumed_at: int
    ) -> None:
        from mlflow import MlflowClient

        self._client = MlflowClient()
        tracked = self._earlier(id) or self._client.create_run(
            self._experiment(), run_name=run.resolve().name
        )
        self.id = tracked.info.run_id
        self.step = max((metric.step for metric in tracked.data.to_proto().metrics), default=0)
        self._client.update_run(self.id, "RUNNING")
        self._describe(config, tracked.data.params)

    def _earlier(self, id: str | None) -> Any:
        """Find an earlier launch's run; None if it has been deleted, or is in another store."""
        from mlflow import MlflowException

        try:
            tracked = self._client.get_run(id) if id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return tracked if tracked and tracked.info.lifecycle_stage == "active" else None

    def _experiment(self) -> str:
        if chosen := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return chosen
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name)

    def _describe(self, config: Mapping[str, Any], known: Mapping[str, str]) -> None:
        """A parameter cannot change, so a key that has changed on resuming becomes a tag."""
        from mlflow.entities import Param, RunTag

        texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in config.items()}
        params = [Param(key, text) for key, text in texts.items() if key not in known]
        tags = [RunTag(key, text) for key, text in texts.items() if known.get(key, text) != text]
        self._client.log_batch(self.id, params=params, tags=tags, synchronous=True)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = round(1000 * time.time())
        metrics = [Metric(re.sub(r"[^\w/ -]", "_", n), v, now, step) for n, v in values.items()]
        self._client.log_batch(self.id, metrics, synchronous=True)

    def close(self, is_finished: bool) -> None:
        self._client.set_terminated(self.id, "FINISHED" if is_finished else "KILLED")


TRACKERS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "wandb": Wandb, "mlflow": Mlflow}


def check_installed(names: Iterable[str]) -> None:
    """Import the trackers now, as a thread must not be importing when the loader's workers fork."""
    for name in filter(TRACKERS.__contains__, names):
        try:
            importlib.import_module(TRACKERS[name].module)
        except ImportError as error:
            raise InputError(
                f"report_to names {name}, which cannot be imported ({error}). "
                f"Run `pip install {name}`, or leave it out."
            ) from None
