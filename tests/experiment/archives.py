"""Small archives in the official layouts. Each image's brightness gives away its label and severity."""

import io
import tarfile
import zipfile

import numpy as np
from PIL import Image


def images(labels, severity=0, size=32):
    noise = np.random.default_rng(severity).integers(8, size=(len(labels), size, size, 3))
    noise[:, 0, 0] = severity
    return (noise + (labels % 10 * 20)[:, None, None, None]).astype(np.uint8)


def _npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def _tar(path, files):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def _binary(rows, label_bytes):
    labels = np.arange(rows) % 10
    planes = images(labels).transpose(0, 3, 1, 2).reshape(rows, -1)
    return np.column_stack([*[labels] * label_bytes, planes]).astype(np.uint8).tobytes()


def _names(count):
    return "\n".join(f"kind{index}" for index in range(count)).encode()


def _corrupted(folder):
    labels = np.arange(20) % 10
    stacked = _npy(np.concatenate([images(labels, severity) for severity in range(1, 6)]))
    files = {f"{folder}/{name}.npy": stacked for name in ("glass_blur", "elastic_transform")}
    return files | {f"{folder}/labels.npy": _npy(np.tile(labels, 5).astype(np.uint8))}


def _tiny_imagenet(path):
    ids = [f"n{number:08}" for number in range(200, 0, -1)]

    def jpeg(index):
        buffer, image = io.BytesIO(), Image.fromarray(images(np.array([index]), size=64)[0])
        (image.convert("L") if index % 2 else image).save(buffer, "JPEG")
        return buffer.getvalue()

    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("tiny-imagenet-200/wnids.txt", "\n".join(ids))
        for index, name in enumerate(sorted(ids)):
            archive.writestr(f"tiny-imagenet-200/train/{name}/images/{name}_0.JPEG", jpeg(index))
            archive.writestr(f"tiny-imagenet-200/train/{name}/{name}_boxes.txt", "")
        for index in range(10):
            archive.writestr(f"tiny-imagenet-200/val/images/val_{index}.JPEG", jpeg(index))
        annotations = (f"val_{index}.JPEG\t{name}\t0\t0\t63\t63\n" for index, name in enumerate(sorted(ids)[:10]))
        archive.writestr("tiny-imagenet-200/val/val_annotations.txt", "".join(annotations))
        archive.writestr("tiny-imagenet-200/test/images/test_0.JPEG", jpeg(0))


def write_archives(folder):
    ten = {f"data_batch_{number}.bin": _binary(20, 1) for number in range(1, 6)}
    ten |= {"test_batch.bin": _binary(20, 1), "batches.meta.txt": _names(10)}
    _tar(folder / "cifar-10-binary.tar.gz", {f"cifar-10-batches-bin/{name}": content for name, content in ten.items()})
    hundred = {"train.bin": _binary(100, 2), "test.bin": _binary(20, 2)}
    hundred |= {"coarse_label_names.txt": _names(20), "fine_label_names.txt": _names(100)}
    _tar(folder / "cifar-100-binary.tar.gz", {f"cifar-100-binary/{name}": content for name, content in hundred.items()})
    for name in ("CIFAR-10-C", "CIFAR-100-C"):
        _tar(folder / f"{name}.tar", _corrupted(name))
    (folder / "cifar10.1_v6_data.npy").write_bytes(_npy(images(np.arange(20) % 10)))
    (folder / "cifar10.1_v6_labels.npy").write_bytes(_npy(np.arange(20, dtype=np.int32) % 10))
    _tiny_imagenet(folder / "tiny-imagenet-200.zip")
