"""Networks that were trained for long, on which one temperature is far from the ECE floor.

python -m benchmarks.long_trained FOLDER

FOLDER is as for benchmarks.quality, but needs no features.

The published networks of Mukhoti et al. were trained for 350 epochs, and the ResNet-56 for 200. Half of their 10,000
test rows are calibrated on.
"""

import argparse
import warnings
from pathlib import Path

import adats_jax as adats
from benchmarks.measuring import print_table, read_sets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    warnings.simplefilter("ignore", adats.CalibrationWarning)
    for name, splits in read_sets(folder).items():
        comparison = adats.compare(splits["calibration"], splits["test"], methods=["temperature-ece", "adats", "auto"])
        lines = []
        for row in comparison.rows:
            percentages = (f"{100 * row[score]:.2f}" for score in ("accuracy", "ece", "ece_if_calibrated"))
            lines.append([row["method"], *percentages, f"{row['nll']:.4f}"])
        print_table(name, ["method", "accuracy %", "ECE %", "ECE floor %", "NLL"], lines)


if __name__ == "__main__":
    main()
