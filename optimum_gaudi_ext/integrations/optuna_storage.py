"""Opens or makes a sweep's study, and checks that it is the sweep that was asked for."""

import importlib.util
import json
import shlex
import sqlite3
import time
import uuid
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import optuna
from optuna.exceptions import DuplicatedStudyError, ExperimentalWarning, StorageInternalError
from sqlalchemy.engine import URL, make_url
from sqlalchemy.exc import SQLAlchemyError

from optimum_gaudi_ext.integrations.optuna import SweepStudy, queue_retry
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.secrets import command_without_secrets

FORMAT = 1  # Of the study's attribute `gaudi_sweep`. Every later release reads this one.
HEARTBEAT_GRACE_SECONDS = 120  # After which a silent worker's trials go to the others.


@contextmanager
def opened_study(where: str | Path, name: str, definition: dict[str, Any]) -> Iterator[SweepStudy]:
    """`where` is a URL, or a SQLite file that only this process writes to.

    `definition` is what makes trials comparable: the space, job, metric and direction.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    shared = isinstance(where, str)
    url = _checked_url(str(where)) if shared else URL.create("sqlite", database=str(where))
    shown = url.set(query={}).render_as_string(hide_password=True) if shared else str(where)
    try:
        with warnings.catch_warnings(), ExitStack() as cleanup:
            warnings.simplefilter("ignore", ExperimentalWarning)
            warnings.filterwarnings("ignore", "Heartbeat of storage")  # We record the heartbeats.
            storage = _connect(url, shown)
            cleanup.callback(storage.engine.dispose)
            study = _create_or_load(storage, name, definition)
            _require_the_same_sweep(study, definition, shared)
            yield SweepStudy(study, storage, shared)
    except (SQLAlchemyError, StorageInternalError) as error:
        cause = error.__cause__ or error
        text = " ".join(str(getattr(cause, "orig", cause)).split())
        raise GaudiError(f"The study in {shown} can't be used: {text}") from None


def _checked_url(text: str) -> URL:
    try:
        url = make_url(text)
    except (SQLAlchemyError, ValueError):
        url = None
    # Part of a password with an @ in it would be taken for the host, and be printed as that.
    if url is None or "@" in f"{url.host}{url.database if url.host else ''}":
        raise GaudiError(
            "--storage must be a database URL, such as postgresql://user@host/database. In a "
            "password, write @ as %40; or leave it out, and set PGPASSWORD."
        )
    if url.drivername in ("postgres", "postgresql"):  # SQLAlchemy's default differs by release.
        driver = "psycopg2" if importlib.util.find_spec("psycopg2") else "psycopg"
        url = url.set(drivername=f"postgresql+{driver}")
    return url


def _connect(url: URL, shown: str, attempts: int = 4) -> optuna.storages.RDBStorage:
    options: dict[str, Any] = {"pool_pre_ping": True}
    if url.get_backend_name() == "sqlite" and not url.query:
        # SQLAlchemy 2.0 cuts a path at a question mark. The timeout is for the dashboard's reads.
        path = url.database or ":memory:"
        options["creator"] = lambda: sqlite3.connect(path, timeout=60, check_same_thread=False)
    try:
        return optuna.storages.RDBStorage(
            url.render_as_string(hide_password=False),
            options,
            heartbeat_interval=2,
            grace_period=HEARTBEAT_GRACE_SECONDS,
            heartbeat_stale_trial_callback=queue_retry,
        )
    except ImportError as error:
        package = "'psycopg[binary]'" if url.get_backend_name() == "postgresql" else "its package"
        raise GaudiError(
            f"--storage {shown} needs a database driver ({error.__cause__ or error}). Install "
            f"{package} with pip."
        ) from None
    except RuntimeError as error:  # Optuna's tables are of another release. It names the fix.
        raise GaudiError(f"The study in {shown} can't be used: {error}") from None
    except (SQLAlchemyError, StorageInternalError):
        if attempts == 1:
            raise
    time.sleep(0.3)  # Workers that start together all try to make the tables.
    return _connect(url, shown, attempts - 1)


def _create_or_load(storage: Any, name: str, definition: dict[str, Any]) -> optuna.Study:
    direction = definition["direction"]
    try:
        study = optuna.create_study(storage=storage, study_name=name, direction=direction)
    except DuplicatedStudyError:
        study = optuna.load_study(storage=storage, study_name=name)
        if "gaudi_sweep" not in study.user_attrs:
            time.sleep(2)  # Its maker is about to describe it, or was killed first.
    if "gaudi_sweep" not in study.user_attrs:
        if study.trials or study.direction.name.lower() != direction:
            raise GaudiError(f"The study {name!r} is not from a sweep. Name another --study_name.")
        study.set_user_attr("gaudi_sweep", {"format": FORMAT, "id": uuid.uuid4().hex, **definition})
    return study


def _require_the_same_sweep(study: optuna.Study, asked: dict[str, Any], shared: bool) -> None:
    stored = study.user_attrs["gaudi_sweep"]
    if stored["format"] > FORMAT:
        raise GaudiError("This study is from a later release of optimum-gaudi-ext. Upgrade.")
    if (job := command_without_secrets(stored["job"])) != stored["job"]:  # 0.1.0 stored some.
        study.set_user_attr("gaudi_sweep", stored := {**stored, "job": job})
    if part := next((part for part in asked if stored[part] != asked[part]), None):
        show = shlex.join if part == "job" else json.dumps
        raise GaudiError(
            f"This study has another {part}, so its trials would not compare.\n"
            f"  then: {show(stored[part])}\n  now:  {show(asked[part])}\n"
            f"Go back to that, or name another --output_dir{' and --study_name' if shared else ''}."
        )
