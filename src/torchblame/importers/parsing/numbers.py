"""Numbers as tools that rewrite a trace spell them: 12, 12.0, "12", "1.2e1"."""

from decimal import Decimal, InvalidOperation

_MOST_DIGITS = 19


def whole(value: object) -> int | None:
    """None for anything that is not a whole number of 63 bits."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    if not isinstance(value, int):
        try:
            number = Decimal(value)
        except InvalidOperation:
            return None
        if not number.is_finite() or number.adjusted() >= _MOST_DIGITS:
            return None
        if number != number.to_integral_value():
            return None
        value = int(number)
    return value if abs(value) < 2**63 else None


def natural(value: object, below: int = 2**62) -> int | None:
    number = whole(value)
    return number if number is not None and 0 <= number < below else None


def wholes(values: object) -> list[int] | None:
    """None unless it is a list of whole numbers."""
    if not isinstance(values, list):
        return None
    if all(type(value) is int and abs(value) < 2**63 for value in values):
        return values
    numbers = [number for value in values if (number := whole(value)) is not None]
    return numbers if len(numbers) == len(values) else None
