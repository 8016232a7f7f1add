"""Each state in which a kill could leave a folder, from one run that is not killed.

SIGKILL runs no code and flushes no buffer, so it leaves what is on the disk at that instant.
"""

import os
import shutil
import sys
import threading
from pathlib import Path

from tests.support.runs import is_file_operation


class Kills:
    """Notes the folder before each of Python's file operations in it, from `start` to `stop`.

    Iterating puts each distinct state in place. Python can't remove the hook, so use it in a
    forked test.
    """

    def __init__(self, folder):
        self._folder, self._states = Path(folder), []
        self._is_on, self._lock = False, threading.RLock()
        sys.addaudithook(self._hear)

    def start(self, **_):
        self._is_on = True

    def stop(self, **_):
        self._note()
        self._is_on = False

    def _hear(self, event, arguments):
        if is_file_operation(event, arguments, self._folder.name):
            self._note()

    def _note(self):
        with self._lock:
            if self._is_on:
                self._is_on = False  # Reading the folder is a file operation too.
                if (state := self._read()) not in self._states:
                    self._states.append(state)
                self._is_on = True

    def _read(self):
        state, first_names = {}, {}
        for path in sorted(self._folder.rglob("*")):
            if path.is_symlink():
                state[path] = Path.symlink_to, os.readlink(path)
            elif path.is_dir():
                state[path] = (Path.mkdir,)
            elif (first := first_names.setdefault(path.stat().st_ino, path)) != path:
                state[path] = Path.hardlink_to, first
            else:
                state[path] = Path.write_bytes, path.read_bytes()
        return state

    def __iter__(self):
        self.stop()
        assert len(self._states) > 5
        for state in self._states:
            shutil.rmtree(self._folder)
            self._folder.mkdir()
            for path, (make, *content) in state.items():
                make(path, *content)
            yield
