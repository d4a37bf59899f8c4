"""The one error that building and loading raise."""


class BuildError(RuntimeError):
    """The native extension could not be built or loaded. The message names the fix."""
