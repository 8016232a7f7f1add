"""Opens or makes a sweep's study, and checks that it is the sweep that was asked for."""

import importlib.util
import json
import shlex
import sqlite3
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from optuna.exceptions import DuplicatedStudyError, StorageInternalError
from sqlalchemy import MetaData
from sqlalchemy.engine import URL, make_url
from sqlalchemy.exc import SQLAlchemyError

from optimum_gaudi_ext.integrations.optuna import Direction, Space, SweepStudy
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.secrets import command_without_secrets

ATTRIBUTE = "gaudi_sweep"
FORMAT = 1  # Of that attribute, and of those of the trials. Every later release reads this one.
_TRIAL_TABLES = (
    *("trial_params", "trial_values", "trial_intermediate_values", "trial_heartbeats"),
    *("trial_user_attributes", "trial_system_attributes", "trials"),
)


@dataclass(frozen=True)
class Definition:
    """What makes the trials of a study comparable."""

    space: Space
    job: list[str]
    metric: str
    direction: Direction


@contextmanager
def opened_study(
    where: str | Path, name: str, definition: Definition, expected_id: str | None
) -> Iterator[SweepStudy]:
    """`where` is a URL, or a SQLite file that only this process writes to."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    alone = isinstance(where, Path)
    url = URL.create("sqlite", database=str(where)) if alone else _checked_url(str(where))
    shown = url.database if alone else url.set(query={}).render_as_string(hide_password=True)
    another = GaudiError(
        f"--output_dir holds the trials of another study than {name!r} in {shown}. Give the "
        "--storage and --study_name that it was made with, or name another folder."
    )
    if expected_id and alone and not Path(where).exists():
        raise another
    try:
        storage = _connect(url, shown)
        try:
            if expected_id and name not in optuna.get_all_study_names(storage):
                raise another
            study = _made_or_loaded(storage, name, definition)
            if expected_id not in (None, study.user_attrs[ATTRIBUTE]["id"]):
                raise another
            stored = study.user_attrs[ATTRIBUTE]
            if stored["format"] > FORMAT:
                raise GaudiError(
                    "This study is from a later release of optimum-gaudi-ext. Upgrade."
                )
            if (job := command_without_secrets(stored["job"])) != stored["job"]:
                study.set_user_attr(ATTRIBUTE, stored := {**stored, "job": job})
            asked = {**stored, **vars(definition)}
            found = SweepStudy(study, storage, stored, alone)
            if (asked != stored or found.finished()) and found.has_nothing_to_keep():
                _empty(storage, name, definition.direction)
                study = optuna.load_study(storage=storage, study_name=name)  # Without its cache.
                study.set_user_attr(ATTRIBUTE, asked)
            _require_the_same_sweep(study, definition, "--output_dir" if alone else "--study_name")
            yield SweepStudy(study, storage, study.user_attrs[ATTRIBUTE], alone)
        finally:
            storage.engine.dispose()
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


def _connect(url: URL, shown: str | None, attempts: int = 4) -> optuna.storages.RDBStorage:
    options: dict[str, Any] = {"pool_pre_ping": True}
    if url.get_backend_name() == "sqlite" and not url.query:
        # SQLAlchemy 2.0 cuts a path at a question mark. The timeout is for the dashboard's reads.
        options["creator"] = lambda: sqlite3.connect(url.database or ":memory:", timeout=60)
    try:
        return optuna.storages.RDBStorage(url.render_as_string(hide_password=False), options)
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


def _made_or_loaded(storage: Any, name: str, definition: Definition) -> optuna.Study:
    try:
        study = optuna.create_study(
            storage=storage, study_name=name, direction=definition.direction
        )
    except DuplicatedStudyError:
        study = optuna.load_study(storage=storage, study_name=name)
        if ATTRIBUTE not in study.user_attrs:
            time.sleep(2)  # Its maker is about to describe it, or was killed first.
    if ATTRIBUTE not in study.user_attrs:
        if study.trials or study.direction.name.lower() != definition.direction:
            raise GaudiError(f"The study {name!r} is not from a sweep. Name another --study_name.")
        stored = {"format": FORMAT, "id": uuid.uuid4().hex, **vars(definition)}
        study.set_user_attr(ATTRIBUTE, stored)
    return study


def _empty(storage: Any, name: str, direction: Direction) -> None:
    """Optuna can only delete a whole study, which a kill or another worker would find missing."""
    study_id, schema = storage.get_study_id_from_name(name), MetaData()
    trials = storage.get_all_trials(study_id)
    ids = [storage.get_trial_id_from_study_id_trial_number(study_id, t.number) for t in trials]
    with storage.engine.begin() as connection:
        schema.reflect(connection, only=[*_TRIAL_TABLES, "study_directions"])
        for table in map(schema.tables.__getitem__, _TRIAL_TABLES):
            connection.execute(table.delete().where(table.c.trial_id.in_(ids)))
        directions = schema.tables["study_directions"]
        ours = directions.update().where(directions.c.study_id == study_id)
        connection.execute(ours.values(direction=direction.upper()))


def _require_the_same_sweep(study: optuna.Study, definition: Definition, flag: str) -> None:
    stored, asked = study.user_attrs[ATTRIBUTE], vars(definition)
    if changed := [part for part in asked if stored[part] != asked[part]]:
        show = shlex.join if changed[0] == "job" else json.dumps
        raise GaudiError(
            f"This study has another {changed[0]}, so its trials would not compare.\n"
            f"  then: {show(stored[changed[0]])}\n  now:  {show(asked[changed[0]])}\n"
            f"Go back to that, or name another {flag}."
        )
