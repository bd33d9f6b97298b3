"""The calibrate stage: every method, fitted to each network's outputs."""

import contextlib
import logging

from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.calibrators.fitting import fit_sets
from adats_jax.calibrators.formats.adats import to_bytes
from adats_jax.experiment import remote
from adats_jax.experiment.plan import Member, MethodSpec, Plan
from adats_jax.experiment.stages import announce_stage
from adats_jax.experiment.training import cluster
from adats_jax.experiment.training.logs import Logs
from adats_jax.inputs.record import CalibrationSet

_logger = logging.getLogger(__name__)


def _calibration_set(plan: Plan, member: Member, method: MethodSpec) -> CalibrationSet:
    clean, *augmented = (member.outputs(spec) for spec in plan.calibration_sets(method.augmented))
    return CalibrationSet.of(clean, *augmented)


def _calibrator(plan: Plan, member: Member, method: MethodSpec) -> Calibrator:
    if method.is_stored:
        return member.calibrator(method)
    key = (member.folder, member.fit_seed, method.label)
    if key not in plan.unstored:
        rows = _calibration_set(plan, member, method)
        (plan.unstored[key],) = fit_sets([rows], [member.fit_seed], method.method)
    return plan.unstored[key]


def load_calibrators(plan: Plan, member: Member) -> dict[str, Calibrator]:
    return {method.label: _calibrator(plan, member, method) for method in plan.methods}


def _log_curves(member: Member, method: MethodSpec) -> None:
    summary = member.calibrator(method).summary
    if not summary.elbo:
        return
    folder = member.folder / "tensorboard" / member.calibrator_path(method).stem
    with contextlib.closing(Logs(folder)) as logs:
        for epoch, (elbo, cross_entropy) in enumerate(zip(summary.elbo, summary.cross_entropy, strict=True), 1):
            logs.write(epoch, {"elbo": elbo, "cross_entropy": cross_entropy})


def _is_fitted(job: tuple[MethodSpec, tuple[Member, ...]]) -> bool:
    method, group = job
    return all(remote.exists(member.calibrator_path(method)) for member in group)


def calibrate(plan: Plan, ensemble: Member | None = None) -> None:
    """Fit and store the calibrators that are missing.

    The seeds of one network are fitted together. Processes share out the fits, and each uses its own devices.
    """
    groups = [group for one in plan.by_backbone() for group in one.repeats()]
    if ensemble is not None:
        groups.append((ensemble,))
    wanted = [(method, group) for method in plan.methods if method.is_stored for group in groups]
    # A group that was cut short is fitted again as a whole, since `vmap` may round differently for fewer members.
    missing = cluster.pending(wanted, _is_fitted)
    announce_stage("calibrate", len(missing), len(wanted))
    for method, group in cluster.my_share(missing):
        sets = [_calibration_set(plan, member, method) for member in group]
        fitted = fit_sets(sets, [member.fit_seed for member in group], method.method, **method.options)
        for member, calibrator in zip(group, fitted, strict=True):
            account = " ".join(calibrator.summary.findings.splitlines())
            repeat = f", fit seed {member.fit_seed}" if member.fit_seed != member.seed else ""
            _logger.info("%s, seed %d%s: %s", member.backbone, member.seed, repeat, account)
            if not remote.exists(member.calibrator_path(method)):
                remote.write_file(member.calibrator_path(method), to_bytes(calibrator.state))
    cluster.barrier("calibrated")
    if cluster.is_leader():
        for method, group in missing:
            for member in group:
                _log_curves(member, method)
