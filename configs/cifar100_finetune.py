"""The paper's experiment on a laptop: an ImageNet ResNet50, fine-tuned on CIFAR-100.

python -m adats_jax.main --config=configs/cifar100_finetune.py

On 15,000 of the training images it reaches 71% in half an hour on two cores; all 50,000 take about two hours.
docs/results.md has its tables.
"""

from ml_collections import ConfigDict

from adats_jax.experiment import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.name = "cifar100"
    config.model.initial_weights = "timm/resnet50.a1_in1k"
    config.model.input_size = 64  # The 224 pixels that these weights were trained on cost twelve times as much.
    config.train.optimiser = "adamw"
    config.train.learning_rate = 1e-3
    config.train.weight_decay = 0.05
    config.train.schedule = "cosine"
    config.train.warmup = 0.1
    config.train.epochs = 5
    config.train.batch_size = 64
    config.evaluate.corrupted = "synthetic"
    config.evaluate.severities = (1, 3, 5)
    config.evaluate.corrupted_images = 12_000
    config.evaluate.adapted = True
    return config
