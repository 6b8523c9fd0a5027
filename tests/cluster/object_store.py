"""A FUSE mount with an object store's limits. Debian's Python runs it, with a folder, a mount point and the limits.

The limits are any of: `rename`, `map`, `overwrite` (of a file or a part of one, and appending), `read-open` (a file
cannot be read until it is closed), and `delete`. Modes, links and locks are always refused.
"""

import errno
import os
import sys

from fusepy import FUSE, FuseOSError, Operations

STAT = ("st_mode", "st_nlink", "st_size", "st_uid", "st_gid", "st_atime", "st_mtime", "st_ctime")
STATVFS = ("f_bsize", "f_frsize", "f_blocks", "f_bfree", "f_bavail", "f_namemax")


class ObjectStore(Operations):
    def __init__(self, folder, limits):
        self.folder, self.limits, self.writing = folder, limits, {}

    def __call__(self, operation, path, *arguments):
        return super().__call__(operation, self.folder + path, *arguments)

    def refuse(self, limit, number=errno.EPERM):
        if limit in self.limits:
            raise FuseOSError(number)

    def getattr(self, path, file=None):
        facts = os.lstat(path)
        return {name: getattr(facts, name) for name in STAT}

    def statfs(self, path):
        return {name: getattr(os.statvfs(path), name) for name in STATVFS}

    def readdir(self, path, file):
        return [".", "..", *os.listdir(path)]

    def mkdir(self, path, mode):
        os.mkdir(path)

    def rmdir(self, path):
        os.rmdir(path)

    def unlink(self, path):
        self.refuse("delete")
        os.unlink(path)

    def rename(self, path, new):
        self.refuse("rename", errno.ENOSYS)
        os.rename(path, self.folder + new)

    def create(self, path, mode):
        self.writing[file := os.open(path, os.O_RDWR | os.O_CREAT)] = path
        return file

    def open(self, path, flags):
        if flags & os.O_ACCMODE != os.O_RDONLY:
            self.refuse("overwrite")
        elif path in self.writing.values():
            self.refuse("read-open")
        return os.open(path, flags)

    def truncate(self, path, length, file=None):
        self.refuse("overwrite")
        os.truncate(path, length)

    def read(self, path, size, offset, file):
        return os.pread(file, size, offset)

    def write(self, path, content, offset, file):
        if offset != os.fstat(file).st_size:
            self.refuse("overwrite", errno.EINVAL)
        return os.pwrite(file, content, offset)

    def flush(self, path, file):
        self.writing.pop(file, None)

    def release(self, path, file):
        os.close(file)


if __name__ == "__main__":
    folder, mount, *limits = sys.argv[1:]
    store = ObjectStore(folder, limits)
    FUSE(store, mount, foreground=True, nothreads=True, hard_remove=True, big_writes=True, direct_io="map" in limits)
