"""Errors that the user can fix. Each ends a command with its message and exit code 2.

    InputError
    ├── PlanError       the plan is malformed, or blocked by its scope
    ├── CorpusError     a case or an imported file is malformed
    ├── RunFolderError  a stored run cannot be read or written
    └── TargetError     the target, a hook or a port is not as the plan says

A fault in the target's controls is never an exception: it is a finding.
"""


class InputError(Exception):
    """The message names the file or address, the key and the fix."""


class PlanError(InputError):
    pass


class CorpusError(InputError):
    pass


class RunFolderError(InputError):
    pass


class TargetError(InputError):
    pass
