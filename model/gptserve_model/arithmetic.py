"""Whole-number arithmetic that Python has no operator for."""


def ceil_div(a: int, b: int) -> int:
    """`a / b` rounded up, with no float in between."""
    return (a + b - 1) // b


def round_up(size: int, multiple: int) -> int:
    """The smallest multiple of `multiple` that is at least `size`."""
    return ceil_div(size, multiple) * multiple
