"""What the IR raises."""


class InvalidIRError(Exception):
    """The IR breaks one of its rules, or its text does not parse."""
