"""The one error that the interpreter raises."""


class Fault(Exception):
    """The kernel or its launch is wrong, or uses something that is not modelled."""
