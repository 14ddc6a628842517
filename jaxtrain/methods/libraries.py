"""The optional libraries whose kernels compete with jaxtrain's own."""

import importlib.util


def lacks_tokamax() -> str | None:
    if importlib.util.find_spec("tokamax"):
        return None
    return "needs the tokamax extra: pip install '.[tokamax]' in jaxtrain's folder, with Python 3.12 or later"
