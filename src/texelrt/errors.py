"""The errors that a user can cause."""


class TexelError(Exception):
    """The base of every error that a user can cause."""


class ModelError(TexelError):
    """The model cannot be read, or breaks the rules of ONNX."""


class UnsupportedError(TexelError):
    """The model is valid, but asks for something that cannot be done here."""


class InputError(TexelError):
    """The values given to a run do not suit the model."""


class OptionError(TexelError):
    """An argument or a flag has a wrong name or value."""


class DeviceError(TexelError):
    """There is no such device, or it ran out of memory, was lost or refused a shader."""
