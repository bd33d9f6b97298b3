"""A stand-in for gcsfs: flat objects that appear when they are closed, with no folders and no renaming."""

import io

import fsspec


class _Upload(io.BytesIO):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def close(self):
        if not self.closed:
            content = self.getvalue()
            super().close()  # First, or the garbage collector would finish a broken upload.
            ObjectStore.before_upload(self.path)
            ObjectStore.objects[self.path] = content


class ObjectStore(fsspec.AbstractFileSystem):
    protocol = ("gs", "gcs")
    cachable = False
    objects = {}

    @staticmethod
    def before_upload(path):
        """A test replaces this to break an upload."""

    def info(self, path, **options):
        path = self._strip_protocol(path)
        if path in self.objects:
            return {"name": path, "type": "file", "size": len(self.objects[path])}
        if any(name.startswith(f"{path}/") for name in list(self.objects)):
            return {"name": path, "type": "directory", "size": 0}
        raise FileNotFoundError(path)

    def ls(self, path, detail=True, **options):
        prefix = f"{self._strip_protocol(path)}/"
        names = {
            prefix + name.removeprefix(prefix).split("/")[0] for name in list(self.objects) if name.startswith(prefix)
        }
        return [self.info(name) if detail else name for name in sorted(names)]

    def _open(self, path, mode="rb", **options):
        if "r" in mode:
            return io.BytesIO(self.objects[self.info(path)["name"]])
        return _Upload(path)

    def rm_file(self, path):
        self.objects.pop(self._strip_protocol(path), None)

    def mv(self, *arguments, **options):
        raise AssertionError("an object store cannot rename")
