"""The names of element types in a recording, their sizes, and Kineto's spellings of them."""

ELEMENT_BYTES = {
    **dict.fromkeys(("bool", "int8", "uint8"), 1),
    **{f"float8_{form}": 1 for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
    **dict.fromkeys(("float16", "bfloat16", "int16", "uint16"), 2),
    **dict.fromkeys(("float32", "int32", "uint32"), 4),
    **dict.fromkeys(("float64", "int64", "uint64", "complex64"), 8),
    "complex128": 16,
}
# Kineto writes the C++ type of an input, and the `ScalarType` of a collective.
_SPELLINGS = {
    "float16": ["half"],
    "float32": ["float"],
    "float64": ["double"],
    "int8": ["char", "signed char"],
    "int16": ["short", "short int"],
    "int32": ["int"],
    "int64": ["long", "long int", "long long", "__int64"],
    "uint8": ["byte", "unsigned char"],
    "uint16": ["short unsigned int"],
    "uint32": ["unsigned int"],
    "uint64": ["long unsigned int"],
    "complex64": ["complexfloat", "complex<float>"],
    "complex128": ["complexdouble", "complex<double>"],
}
_DTYPES = {text: name for name in ELEMENT_BYTES for text in (name, *_SPELLINGS.get(name, ()))}


def dtype_of(spelled: object) -> str:
    return _DTYPES.get(str(spelled).lower().rpartition("::")[2], "")


def tensor_dtype(spelled: object) -> str:
    """Empty for what is not a tensor: `Int` and `Bool` are Python's, `int` and `bool` tensors."""
    return "" if str(spelled)[:1].isupper() else dtype_of(spelled)
