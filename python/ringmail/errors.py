"""What loads and runs raise. The first eight kinds have the names that ONNX Runtime gives them."""


class Error(Exception):
    """The base of them all. Its message names the file, op, blob or device."""


class Fail(Error):
    """A failure of no other kind."""


class InvalidArgument(Error, ValueError):
    """An input, a name or an option is wrong."""


class NoSuchFile(Error, FileNotFoundError):
    """The model's file is not there."""


class InvalidGraph(Error):
    """The model cannot be loaded."""


class InvalidProtobuf(InvalidGraph):
    """The model's file cannot be read, or needs something that ringmail lacks."""


class NotImplemented(Error, NotImplementedError):
    """ringmail does not have this part of ONNX Runtime."""


class RuntimeException(Fail):
    """An op has failed."""


class EPFail(Fail):
    """A device is not there, or has been lost."""


class OutOfMemory(Fail, MemoryError):
    """There is no memory for the run."""


class Overloaded(Fail):
    """The queue of runs is full."""


class DeadlineExceeded(Fail, TimeoutError):
    """The run has not ended within its `RunOptions.timeout`."""


class Cancelled(Fail):
    """The run was ended through `RunOptions.terminate`."""
