"""`results.json`: the rows of scores, and enough of the plan to find what they came from."""

import dataclasses
import json
from typing import Any

from etils import epath

from adats_jax.errors import InputError, check_version
from adats_jax.experiment import remote
from adats_jax.experiment.code import commit, current_code
from adats_jax.experiment.config import convert
from adats_jax.experiment.plan import Member, Plan, SetSpec
from adats_jax.experiment.settings import Settings
from adats_jax.report.environment import describe_environment

RESULTS = "results.json"
VERSION = 1


def write_results(workdir: epath.Path, rows: list[dict[str, Any]], **details: Any) -> None:
    results = {"format": "adats-results", "version": VERSION, **details, "environment": describe_environment()}
    remote.write_json(workdir / RESULTS, results | {"rows": rows})


def describe_code(settings: Settings) -> dict[str, str | None]:
    """The commit and each stage's digest, for results.json.

    Each backbone also names the code that trained it, which may differ from this if `model.trained_by` is set.
    """
    return {"commit": commit(), **current_code(settings)._asdict()}


def _describe_member(member: Member) -> dict[str, Any]:
    described = {name: getattr(member, name) for name in ("seed", "backbone", "trained_by", "extracted_by")}
    return {"folder": member.folder.name, **described}


def _read_member(workdir: epath.Path, entry: dict[str, Any], settings: Settings) -> Member:
    """A member from its entry in results.json. Only the folder and the seed are sure to be there."""
    return Member(
        folder=workdir / "backbones" / entry["folder"],
        seed=entry["seed"],
        backbone=entry.get("backbone", settings.model.label),
        fit_seed=entry["seed"],
        trained_by=entry.get("trained_by", ""),
        extracted_by=entry.get("extracted_by", ""),
    )


def describe_plan(plan: Plan) -> dict[str, Any]:
    return {
        "config": dataclasses.asdict(plan.settings),
        "train_rows": plan.train_rows,
        "calibration_rows": plan.calibration_rows,
        "sets": [dataclasses.asdict(spec) for spec in plan.sets],
        "backbones": list(map(_describe_member, plan.members)),
    }


def read_plan(workdir: epath.Path) -> Plan | None:
    """The plan of the last run that finished evaluating in `workdir`."""
    if not remote.exists(workdir / RESULTS):
        return None
    try:
        results = json.loads((workdir / RESULTS).read_text())
        check_version(results["version"], VERSION, workdir / RESULTS)
        sets = tuple(SetSpec(**spec) for spec in results["sets"])
        settings = convert(Settings, results["config"], "config")
        members = tuple(_read_member(workdir, entry, settings) for entry in results["backbones"])
        return Plan(workdir, settings, sets, members, results["train_rows"], results["calibration_rows"])
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{workdir / RESULTS} is damaged ({error!r}); run that job again to rewrite it") from error


def has_current_features(workdir: epath.Path, settings: Settings) -> bool:
    """Whether the features behind the results in `workdir` are those that today's code would give."""
    results = json.loads((workdir / RESULTS).read_text())
    code = current_code(settings)
    if "code" not in results:  # Features that name no code are right only in float32.
        precision = results["config"]["model"]["precision"]
        return precision == "float32" or (precision == "auto" and results["environment"]["devices"].endswith("cpu"))
    trained_by = "" if settings.model.weights else settings.model.trained_by or code.train
    is_trained_alike = all(entry["trained_by"] == trained_by for entry in results["backbones"])
    return is_trained_alike and results["code"]["extract"] == code.extract
