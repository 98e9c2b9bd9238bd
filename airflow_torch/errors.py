"""Every error that this package raises on purpose. Retry policies can match on these types."""


class AirflowTorchError(Exception):
    """The base of all errors below."""


class ConfigurationError(AirflowTorchError, ValueError):
    """An argument or the environment is wrong. Operators fail on it at once, without retries."""


class DataError(AirflowTorchError, ValueError):
    """The data cannot be used as it is: it is empty, say, or holds a value that has no encoding."""


class DamagedDataError(DataError):
    """A stored file is missing, or differs from what was written."""


class UserCodeError(AirflowTorchError):
    """The user's script or function raised an exception, or exited with a code other than 0."""


class NonFiniteLossError(UserCodeError):
    """The loss or the weights became NaN or infinite. The last good checkpoint is kept."""


class OutOfMemoryError(AirflowTorchError):
    """A rank ran out of GPU or host memory."""


class SignalError(AirflowTorchError):
    """Training was stopped or killed from outside, or crashed in native code."""


class HangError(AirflowTorchError):
    """No rank made progress for `hang_timeout` seconds."""


class NodeLostError(AirflowTorchError):
    """A node, its agent or the network between the ranks went away."""


class GpusBusyError(AirflowTorchError):
    """There are enough GPUs, and others hold them now."""


class TooFewGpusError(ConfigurationError):
    """The hosts have too few healthy GPUs of that size, free or not."""
