"""Calibrate a Hugging Face PyTorch classifier: take its features, fit, compare, export, and serve by ONNX.

pip install torch transformers onnxruntime
python examples/hugging_face.py OUTPUT_FOLDER [reviews.csv]

reviews.csv has the columns text and label (0 negative, 1 positive). Without it, the example makes up
reviews from templates. They show the steps, and say nothing about how well the method works on real text.
"""

import csv
import itertools
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import adats_jax as adats
from adats_jax.torch import collect

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def made_up_reviews() -> tuple[list[str], list[int]]:
    subjects = ["the film", "the plot", "the acting", "the ending", "the script", "the music", "the sequel"]
    words = [["dull", "clumsy", "thin", "forgettable", "slow"], ["moving", "sharp", "funny", "memorable", "fresh"]]
    agreeing = ["{} is {}", "i found {} rather {}", "say what you like, {} is {}", "no one can deny that {} is {}"]
    denying = ["{} is not {}", "{} is anything but {}", "{} is hardly {}", "i was wrong to expect {} to be {}"]
    rows = [
        (template.format(subject, word), int(positive != (template in denying)))
        for subject, template, positive in itertools.product(subjects, agreeing + denying, (0, 1))
        for word in words[positive]
    ]
    return [text for text, _ in rows], [label for _, label in rows]


def read_reviews(path: str) -> tuple[list[str], list[int]]:
    with open(path, encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [int(row["label"]) for row in rows]


def classify(model: Any, tokenizer: Any, texts: list[str]) -> dict[str, np.ndarray]:
    """The logits, and as features the input of the last linear layer."""
    options = {"padding": True, "truncation": True, "return_tensors": "pt"}
    return collect(model, (tokenizer(texts[start : start + 64], **options) for start in range(0, len(texts), 64)))


def main(folder: Path, reviews: str | None) -> None:
    texts, labels = read_reviews(reviews) if reviews else made_up_reviews()
    model = AutoModelForSequenceClassification.from_pretrained(MODEL).eval()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    outputs = classify(model, tokenizer, texts) | {"labels": np.array(labels)}
    halves = np.array_split(np.random.default_rng(0).permutation(len(texts)), 2)
    calibration, test = ({name: array[rows] for name, array in outputs.items()} for rows in halves)

    print(adats.compare(calibration, test, methods=["adats"]))
    calibrator = adats.fit(calibration["logits"], calibration["labels"], features=calibration["features"])
    calibrator.export_onnx(folder / "calibrator.onnx")

    # Serving is another process, to show that it needs neither JAX nor this package.
    new = classify(model, tokenizer, ["the finale is hardly dull", "the dialogue is rather thin"])
    np.savez(folder / "new.npz", logits=new["logits"], features=new["features"])
    server = Path(__file__).with_name("serve_onnx.py")
    subprocess.run(
        [sys.executable, server, folder / "calibrator.onnx", folder / "new.npz", folder / "served.npy"], check=True
    )
    served = np.load(folder / "served.npy")
    np.testing.assert_allclose(served, calibrator.predict_proba(new["logits"], new["features"]), atol=1e-5)
    print("Served probabilities of positive:", served[:, 1])


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else None)
