"""A stand-in for gcsfs: flat objects that appear when they are closed, with no folders and no renaming."""

import io
import threading

import fsspec
from gcsfs.retry import GenerationMismatchError


class _Upload(io.BytesIO):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def close(self):
        if not self.closed:
            content = self.getvalue()
            super().close()  # First, or the garbage collector would finish a broken upload.
            ObjectStore().pipe_file(self.path, content)


class ObjectStore(fsspec.AbstractFileSystem):
    protocol = ("gs", "gcs")
    cachable = False
    objects, generations, _writing = {}, {}, threading.Lock()

    @staticmethod
    def before_upload(path):
        """A test replaces this to break an upload."""

    def info(self, path, **options):
        path = self._strip_protocol(path)
        if path in self.objects:
            return {
                "name": path,
                "type": "file",
                "size": len(self.objects[path]),
                "generation": str(self.generations.get(path, 1)),
            }
        if any(name.startswith(f"{path}/") for name in list(self.objects)):
            return {"name": path, "type": "directory", "size": 0}
        raise FileNotFoundError(path)

    def ls(self, path, detail=True, **options):
        prefix = f"{self._strip_protocol(path)}/"
        names = {
            prefix + name.removeprefix(prefix).split("/")[0] for name in list(self.objects) if name.startswith(prefix)
        }
        # The placeholder "folder/" is listed as a child of that folder, as gcsfs lists it.
        return [self.info(name) if detail else name for name in sorted(names)]

    def pipe_file(self, path, value, if_generation_match=None, **options):
        path = self._strip_protocol(path)
        ObjectStore.before_upload(path)
        with self._writing:
            current = self.generations.get(path, 1) if path in self.objects else 0
            if if_generation_match not in (None, current):
                raise (
                    GenerationMismatchError(path, if_generation_match) if if_generation_match else FileExistsError(path)
                )
            self.objects[path], self.generations[path] = value, current + 1

    def cat_file(self, path, **options):
        return self.objects[self.info(path)["name"]]

    def _open(self, path, mode="rb", **options):
        if "r" in mode:
            return io.BytesIO(self.objects[self.info(path)["name"]])
        return _Upload(path)

    def rm_file(self, path):
        self.objects.pop(self._strip_protocol(path), None)

    def mv(self, *arguments, **options):
        raise AssertionError("an object store cannot rename")
