"""The options of a comparison, which are checked before any work."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from adats_jax.errors import InputError, check_whole_number
from adats_jax.files.loading import Data
from adats_jax.inputs.arrays import Values
from adats_jax.inputs.per_class import Costs
from adats_jax.limits import MAX_BINS, MAX_SEED
from adats_jax.runtime.atomic import check_output

FilePath = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Options:
    """As for `compare`."""

    methods: Sequence[str] | None
    augmented: Data | None
    report: FilePath | None
    save: FilePath | None
    latents: bool
    bins: int
    seed: int
    target_accuracy: float | None
    ood: Data | None
    figures: FilePath | None
    predictions: Mapping[str, Values] | None
    costs: Costs | None
    store_features: bool

    def check(self, inputs: Sequence[Data | None]) -> None:
        check_whole_number(self.bins, "bins", 1, MAX_BINS)
        check_whole_number(self.seed, "seed", 0, MAX_SEED)
        if self.target_accuracy is not None and not 0 < self.target_accuracy < 1:
            raise InputError(f"the target accuracy is {self.target_accuracy}, but must be a fraction such as 0.95")
        outputs = [Path(path) for path in (self.report, self.save) if path is not None]
        if self.figures is not None:
            outputs.append(Path(self.figures, "reliability.pdf"))
        for output in outputs:
            check_output(output, (data for data in inputs if isinstance(data, str | os.PathLike)))
        names = [Path(path).resolve() for path in (self.report, self.save, self.figures) if path is not None]
        if len(set(names)) < len(names):
            raise InputError("the report, the saved calibrator and the figures need different names")
        if not isinstance(self.predictions, Mapping | None):
            raise InputError('predictions must be a mapping from a name to probabilities, as {"theirs": array}')
