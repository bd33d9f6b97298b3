import numpy as np
import pytest

import adats_jax
from adats_jax.torch import collect

pytestmark = pytest.mark.external


def test_a_vision_model_is_read_in_evaluation_mode_and_left_as_it_was():
    import torch
    from torch import nn

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(6, 3)  # Registered before a layer that runs earlier.
            self.body = nn.Sequential(
                nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(16, 6)
            )

        def forward(self, images):
            return self.fc(self.body(images))

    torch.manual_seed(0)
    model, images, labels = Network(), torch.randn(50, 3, 4, 4), torch.randint(3, (50,))
    model.body[2].eval()
    batches = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, labels), 16)
    outputs = collect(model, batches)
    assert collect(model, batches, layer="body.4")["features"].shape == (50, 16)
    with pytest.raises(RuntimeError):
        collect(model, [(images[:, :2], labels)])
    assert model.training and not model.body[2].training and model.body[1].num_batches_tracked == 0
    assert not any(module._forward_pre_hooks for module in model.modules())
    np.testing.assert_allclose(outputs["features"], model.eval().body(images).detach(), atol=1e-6)
    assert adats_jax.fit(**outputs, method="temperature").summary.rows == 50


@pytest.mark.parametrize("task", ["Sequence", "Token"])
def test_a_hugging_face_classifier(task):
    import torch
    import transformers

    config = transformers.BertConfig(
        vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, num_labels=3
    )
    model = getattr(transformers, f"BertFor{task}Classification")(config)
    batches = [
        {"input_ids": torch.randint(20, (4, length)), "labels": torch.randint(3, (4, length)[: 1 + (task == "Token")])}
        for length in (5, 7)
    ]
    outputs = collect(model, batches)
    kept = outputs["labels"] != -100
    assert kept.sum() == (48 if task == "Token" else 8)
    np.testing.assert_allclose(
        model.classifier(torch.tensor(outputs["features"][kept])).detach(), outputs["logits"][kept], atol=1e-6
    )
