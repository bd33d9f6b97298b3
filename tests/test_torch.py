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
    assert model.training
    assert not model.body[2].training
    assert model.body[1].num_batches_tracked == 0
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


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", ["GPT2", "Qwen2"])
def test_a_decoder_gives_the_features_of_the_token_that_it_pools(family, side):
    import torch
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = getattr(transformers, f"{family}Config")(vocab_size=20, num_labels=3, pad_token_id=0, **sizes)
    model, batches = getattr(transformers, f"{family}ForSequenceClassification")(config), []
    for length in (5, 7):
        is_token = torch.arange(length) < torch.tensor([[2], [length], [3]])
        is_token = is_token.flip(1) if side == "left" else is_token
        batches.append({"input_ids": torch.randint(1, 20, (3, length)) * is_token, "attention_mask": is_token})
    for layer in (None, "score"):
        outputs = collect(model, batches, layer)
        assert outputs["features"].shape == (6, 8)
        np.testing.assert_allclose(
            model.score(torch.tensor(outputs["features"])).detach(), outputs["logits"], atol=1e-6
        )
    with pytest.raises(adats_jax.InputError, match="another shape in each batch"):
        collect(model, batches, "transformer.ln_f" if family == "GPT2" else "model.norm")


def test_other_heads_give_their_pooled_input_or_are_refused():
    import torch
    from torch import nn

    torch.manual_seed(0)
    images, pool = torch.randn(6, 3, 5, 5), [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    # The linear layer, as in a squeeze-and-excitation block, is the last one but is not the head.
    body, head = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Linear(3, 3)), nn.Conv2d(8, 4, 1)
    maps = body(images).detach()
    for tail in ([pool[0], head, pool[1]], [head, *pool], [head, nn.ReLU(inplace=True), *pool]):
        features = collect(nn.Sequential(body, *tail), [images])["features"]
        np.testing.assert_allclose(features, maps.mean((2, 3)), atol=1e-6)
    for after in (nn.LogSoftmax(1), nn.Softmax(1), nn.Tanh()):
        assert collect(nn.Sequential(body, *pool, nn.Linear(8, 4), after), [images])["features"].shape == (6, 8)
    segmented = collect(nn.Sequential(body, head), [(images, torch.randint(4, (6, 1, 3, 3)))])
    np.testing.assert_allclose(segmented["features"], maps, atol=1e-6)
    assert adats_jax.fit(**segmented, class_axis=1, method="temperature").feature_width == 8
    with pytest.raises(adats_jax.InputError, match="features are not known"):
        collect(nn.Sequential(body, head, nn.AdaptiveMaxPool2d(1), nn.Flatten()), [images])


def test_a_compiled_model_that_has_run():
    import torch
    from torch import nn

    model, rows = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 3)).eval(), torch.randn(4, 5)
    compiled = torch.compile(model, backend="eager")
    with torch.no_grad():
        compiled(rows)
    for layer in (None, "2"):
        np.testing.assert_allclose(collect(compiled, [rows], layer)["features"], model[:2](rows).detach(), atol=1e-6)


def test_an_offset_an_enlarged_map_and_multiple_choice():
    import torch
    from torch import nn

    class Around(nn.Module):
        def __init__(self, head, after):
            super().__init__()
            self.head, self.after = head, after

        def forward(self, rows):
            return self.after(self.head, rows)

    torch.manual_seed(0)
    rows, prior = torch.randn(9, 5), torch.tensor([0, -1.0, -2])
    with_prior = Around(nn.Linear(5, 3), lambda head, rows: head(rows) + prior)
    np.testing.assert_array_equal(collect(with_prior, rows.split(8))["features"], rows)
    choices = Around(nn.Linear(5, 1), lambda head, rows: head(rows.flatten(0, 1)).view(-1, 3))
    np.testing.assert_array_equal(collect(choices, [rows.view(3, 3, 5)])["features"], rows.view(3, 15))
    enlarge = nn.Upsample(scale_factor=2, mode="bilinear")
    segmenter = Around(nn.Conv2d(3, 2, 1), lambda head, images: {"out": enlarge(head(images))})
    batches = [(torch.randn(1, 3, size, size), torch.rand(1, 2 * size, 2 * size) > 0.5) for size in (4, 6)]
    outputs = collect(segmenter, batches)
    np.testing.assert_allclose(outputs["features"][1:], enlarge(batches[1][0]), atol=1e-6)
    assert adats_jax.fit(**outputs, class_axis=1, method="temperature").summary.rows == 8 * 8 + 12 * 12
    with pytest.raises(adats_jax.InputError, match="returns scores, and none"):
        collect(Around(nn.Linear(5, 3), lambda head, rows: {"scores": head(rows)}), [rows])


def test_a_batch_with_more_in_it_is_read_or_gets_a_message():
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
    images, labels, index = torch.randn(4, 5), torch.tensor([0, 1, 2, 0]), torch.arange(4)
    expected = collect(model, [(images, labels)])
    found = collect(model, [{"image": images, "label": labels}])
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array)
    for batch in ((images, labels, index), {"image": images, "label": labels, "index": index}):
        with pytest.raises(adats_jax.InputError, match=r"give each as \(inputs, labels\)"):
            collect(model, [batch])


@pytest.mark.parametrize("pooling", ["enlarged", "mean of pixels", "mean of tokens"])
def test_a_head_that_rounds_its_input_to_tf32_as_a_gpu_does(pooling):
    import torch
    from torch import nn

    def round_to_tf32(head):
        forward = head.forward
        head.forward = lambda given: forward(given.half().float())  # Both keep ten bits of the mantissa.
        return head

    class MeanOfTokens(nn.Module):
        def forward(self, tokens):
            return tokens.mean(1)

    torch.manual_seed(0)
    head, pool = {
        "enlarged": (nn.Conv2d(16, 5, 1), nn.Upsample(scale_factor=4, mode="bilinear")),
        "mean of pixels": (nn.Conv2d(16, 5, 1), nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())),
        "mean of tokens": (nn.Linear(16, 5), MeanOfTokens()),
    }[pooling]
    given = 30 * torch.randn((8, 4, 16) if pooling == "mean of tokens" else (8, 16, 4, 4))
    outputs = collect(nn.Sequential(round_to_tf32(head), pool), [given])
    np.testing.assert_allclose(outputs["features"], pool(given), atol=1e-5)


def test_a_head_that_skips_pixels_is_not_given_the_mean_of_them_all():
    import torch
    from torch import nn

    model = nn.Sequential(nn.Conv2d(3, 4, 1, stride=2), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    with pytest.raises(adats_jax.InputError, match="features are not known"):
        collect(model, [torch.randn(6, 3, 4, 4)])
