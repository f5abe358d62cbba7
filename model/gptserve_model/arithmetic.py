"""Whole-number arithmetic that Python has no operator for."""


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
